"""`camshaft inspect`."""

from pathlib import Path
from typing import Annotated

import typer

import camshaft
from camshaft.cli import flags, printing


def inspect(
    file: Annotated[Path, typer.Argument(metavar="MODEL_OR_ENGINE")],
    shape: flags.Shapes = None,
    tactics: Annotated[
        bool, typer.Option("--tactics", help="For an engine, list every tactic that was tried.")
    ] = False,
    json: flags.Json = False,
) -> None:
    """List a model's nodes, or an engine's layers and tactics."""
    from camshaft.runtime.container import is_container

    if not is_container(file):
        from camshaft.readers import read_model
        from camshaft.tools.summary import summarize

        summary = summarize(read_model(file), flags.parse_shapes(shape))
        return printing.as_json(summary) if json else printing.model(summary)
    from camshaft.runtime import engine_file

    stored = engine_file.read(file)
    if stored.compiled is None:
        raise camshaft.EngineFileError(f"{file} was built by another version; load and save it to rebuild it")
    program, report = stored.compiled
    inputs, outputs = ([program.describe(port) for port in side] for side in (program.inputs, program.outputs))
    if json:
        return printing.as_json({"target": stored.target, "inputs": inputs, "outputs": outputs, "report": report})
    printing.layers(report, tactics)
    printing.report(report, inputs, outputs)
