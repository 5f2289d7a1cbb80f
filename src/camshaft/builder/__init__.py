"""Drives a build: chooses tactics, plans memory, verifies and reports."""
