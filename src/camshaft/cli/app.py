"""The program: its commands, and what becomes of errors and warnings."""

import sys
import warnings
from typing import Annotated

import typer

import camshaft
from camshaft.cli.commands import all_commands

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
for command in all_commands():
    app.command()(command)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"camshaft {camshaft.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
    debug: Annotated[bool, typer.Option("--debug", help="Show the traceback of an error. Allowed anywhere.")] = False,
) -> None:
    """Compiles a trained model into a verified engine for an NVIDIA GPU or a CPU."""


def main(arguments: list[str] | None = None) -> None:
    given = sys.argv[1:] if arguments is None else arguments
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print(f"warning: {message}", file=sys.stderr)
            app([argument for argument in given if argument != "--debug"], prog_name="camshaft")
    except Exception as error:
        if "--debug" in given:
            raise
        is_ours = isinstance(error, camshaft.CamshaftError)
        message = (
            error if is_ours else f"{type(error).__name__}: {error}. This is a fault in camshaft; --debug shows where"
        )
        print(f"error: {message}", file=sys.stderr)
        raise SystemExit(1) from None
