"""Loads and runs engines. It imports no stage of the compiler, and neither Triton nor onnx."""
