"""Puts an engine to work: in Triton Inference Server, on a folder of files, and on Ray."""
