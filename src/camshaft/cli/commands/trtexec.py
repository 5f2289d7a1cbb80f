"""`camshaft trtexec`."""

import typer


def trtexec(context: typer.Context) -> None:
    """Build and time an engine with trtexec's flags and output."""
    from camshaft.cli.trtexec.program import run

    raise typer.Exit(run(context.args, debug=bool(context.obj)))
