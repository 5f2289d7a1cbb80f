"""`camshaft export`."""

from pathlib import Path
from typing import Annotated

import typer

from camshaft.cli import flags, printing


def export(
    model: flags.Model,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help="The folder to write.")],
    spec: Annotated[
        Path | None, typer.Option("--spec", "-e", help="A TAO experiment spec: adds labels and DeepStream's config.")
    ] = None,
    argmax: Annotated[bool, typer.Option("--argmax", help="Give each pixel's best class, not its scores.")] = False,
    calibration: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Images or arrays to make an INT8 calibration cache from.")
    ] = None,
    engine: Annotated[bool, typer.Option("--engine", help="Also build an engine.")] = False,
    device: flags.Device = "auto",
    precision: flags.PrecisionFlag = flags.Precision.FP32,
    effort: flags.Effort = 2,
    threads: flags.Threads = None,
    shape: flags.Shapes = None,
    opset: Annotated[int | None, typer.Option(min=11, help="Default: the model's own; 18 for other formats.")] = None,
    inputs: flags.CutInputs = None,
    outputs: flags.CutOutputs = None,
    weights: flags.Weights = None,
    signature: flags.Signature = None,
    plugin: flags.Plugin = None,
    verify: Annotated[bool, typer.Option(help="Run the result, and compare it with the model as read.")] = True,
    verify_on: Annotated[Path | None, typer.Option(metavar="FILE.npz", help="Real inputs to compare on.")] = None,
    key_file: flags.KeyFile = None,
    json: flags.Json = False,
) -> None:
    """Write a folder to deploy: ONNX, labels, DeepStream's config, and perhaps an engine."""
    from camshaft.cli.progress import shown_progress
    from camshaft.readers import Reading
    from camshaft.readers.custom import read_plugin
    from camshaft.runtime.data import read_archive
    from camshaft.tools import export as tool

    if precision != flags.Precision.FP32 and not engine:
        raise typer.BadParameter("it is the engine's; add --engine", param_hint="--precision")
    custom = read_plugin(plugin) if plugin else {}
    reading = Reading(weights, signature, inputs or None, outputs or None, flags.parse_shapes(shape), custom, key_file)
    options = {"device": device, "precision": precision.value, "effort": effort, "threads": threads} if engine else None
    wishes = tool.Wishes(spec, argmax, opset, read_archive(verify_on) if verify_on else verify, calibration, options)
    with shown_progress() as progress:
        done = tool.export(model, output, reading, wishes, progress)
    if json:
        return printing.as_json(done)
    if done.classes:
        printing.table(["Class", ">Label id", ">Train id"], [[x.name, x.label_id, x.train_id] for x in done.classes])
    found, built = done.conversion, done.engine
    printing.fields({
        "Model": f"{found.model}, {done.parameters:,} parameters",
        "Inputs": [f"{name} {kind}" for name, kind in found.inputs.items()],
        "Outputs": [f"{name} {kind}" for name, kind in found.outputs.items()],
        "Operators": f"{sum(found.before.values()):,} before, {sum(found.after.values()):,} after, opset {found.opset}",
        "Passed": found.checks,
        "Engine": f"{built.device}, {built.precision}; verification {built.verification.outcome}" if built else [],
        "Fallback": ", ".join(built.fallback_ops) if built and built.fallbacks else [],
        "Notes": found.notes + (built.notes if built else []),
        "Encrypted": [name for name in (tool.MODEL, tool.ENGINE) if done.encrypted and name in done.files],
        "Saved": [f"{output / name} ({printing.size(size)})" for name, size in done.files.items()],
    })  # fmt: skip
