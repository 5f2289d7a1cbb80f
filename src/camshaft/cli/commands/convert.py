"""`camshaft convert`."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from camshaft.cli import flags, image_flags, printing


class Framework(StrEnum):
    TENSORFLOW = "tensorflow"


class Jetson(StrEnum):
    XAVIER = "xavier"
    ORIN = "orin"


def convert(
    model: flags.Model,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Default: the model's name with .onnx, here.")
    ] = None,
    opset: Annotated[int | None, typer.Option(min=11, help="Default: the model's own; 18 for other formats.")] = None,
    shape: flags.Shapes = None,
    inputs: flags.CutInputs = None,
    outputs: flags.CutOutputs = None,
    inputs_as_nchw: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Give this input its channels first. May be repeated.")
    ] = None,
    outputs_as_nchw: Annotated[list[str] | None, typer.Option(metavar="NAME", help="The same for an output.")] = None,
    for_dla: Annotated[Jetson | None, typer.Option(help="Rewrite it so that more of it suits this DLA.")] = None,
    calibration: flags.Calibration = None,
    calibration_method: flags.MethodFlag = flags.Method.MSE,
    resize: image_flags.ResizeFlag = image_flags.Resize.STRETCH,
    scale: image_flags.Scale = 1 / 255,
    mean: image_flags.Mean = "0",
    std: image_flags.Std = "1",
    layout: image_flags.LayoutFlag = image_flags.Layout.AUTO,
    bgr: image_flags.Bgr = False,
    weights: flags.Weights = None,
    signature: flags.Signature = None,
    plugin: flags.Plugin = None,
    verify: Annotated[bool, typer.Option(help="Run the result, and compare it with the model as read.")] = True,
    verify_on: Annotated[Path | None, typer.Option(metavar="FILE.npz", help="Real inputs to compare on.")] = None,
    expect: Annotated[
        Path | None, typer.Option(metavar="FILE.npz", help="Outputs to match; with their inputs, or --verify-on.")
    ] = None,
    against: Annotated[
        Framework | None, typer.Option(help="Also compare with this framework, which may run code from the file.")
    ] = None,
    tolerance: Annotated[float, typer.Option(min=0, help="For --expect and --against, of the largest value.")] = 1e-3,
    json: flags.Json = False,
) -> None:
    """Write a model as clean, checked ONNX for any runtime."""
    from camshaft.readers.custom import read_plugin
    from camshaft.runtime.data import read_archive
    from camshaft.runtime.files import check_writable
    from camshaft.tools import convert as tool

    if not verify and (verify_on or expect or against):
        raise typer.BadParameter("it rules out --verify-on, --expect and --against", param_hint="--no-verify")
    shapes, path = flags.parse_shapes(shape), output or Path(f"{model.resolve().stem}.onnx")
    for source in filter(None, (verify_on, expect, plugin, calibration)):
        check_writable(path, keeping=source)
    found = tool.convert(
        model, path, opset=opset, shapes=shapes, inputs=inputs or None, outputs=outputs or None,
        inputs_as_nchw=inputs_as_nchw or (), outputs_as_nchw=outputs_as_nchw or (), weights=weights,
        signature=signature, custom=read_plugin(plugin) if plugin else None,
        verify=read_archive(verify_on) if verify_on else verify, expect=read_archive(expect) if expect else None,
        for_dla=for_dla and for_dla.value, against=against and against.value, tolerance=tolerance,
        calibration=calibration, calibration_method=calibration_method.value,
        recipe=image_flags.recipe(resize, scale, mean, std, layout, bgr),
    )  # fmt: skip
    if json:
        return printing.as_json(found)
    kinds = dict.fromkeys([*found.after, *found.before])
    printing.table(
        ["Operator", ">Before", ">After"], [[k, found.before.get(k, 0), found.after.get(k, 0)] for k in kinds]
    )
    printing.fields({
        "Model": found.model,
        "Inputs": [f"{name} {kind}" for name, kind in found.inputs.items()],
        "Outputs": [f"{name} {kind}" for name, kind in found.outputs.items()],
        "Operators": f"{sum(found.before.values()):,} before, {sum(found.after.values()):,} after, opset {found.opset}",
        "Passed": found.checks,
        "DLA": found.placement,
        "Notes": found.notes,
        "Saved": [f"{name} ({printing.size(size)})" for name, size in found.files.items()],
    })  # fmt: skip
