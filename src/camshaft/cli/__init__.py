"""The command line: argument parsing and printing only."""

from camshaft.cli.app import main

__all__ = ["main"]
