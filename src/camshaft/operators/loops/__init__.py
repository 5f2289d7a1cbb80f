"""Takes the turns of Loop and Scan away from Python."""
