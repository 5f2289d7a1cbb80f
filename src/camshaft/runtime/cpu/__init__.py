"""The CPU: its instruction sets, linking, and the threads."""
