"""`camshaft calibrate`."""

from pathlib import Path
from typing import Annotated

import typer

import camshaft
from camshaft.cli import flags, image_flags, printing


def calibrate(
    model: flags.Model,
    data: Annotated[Path, typer.Option(metavar="FOLDER", help="Of images, .npy or .npz files, each a sample.")],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Default: the model's name with .cache, here.")
    ] = None,
    method: flags.MethodFlag = flags.Method.MSE,
    shape: flags.Shapes = None,
    inputs: flags.CutInputs = None,
    outputs: flags.CutOutputs = None,
    weights: flags.Weights = None,
    signature: flags.Signature = None,
    plugin: flags.Plugin = None,
    resize: image_flags.ResizeFlag = image_flags.Resize.STRETCH,
    scale: image_flags.Scale = 1 / 255,
    mean: image_flags.Mean = "0",
    std: image_flags.Std = "1",
    layout: image_flags.LayoutFlag = image_flags.Layout.AUTO,
    bgr: image_flags.Bgr = False,
    key_file: flags.KeyFile = None,
    json: flags.Json = False,
) -> None:
    """Find the ranges for INT8, and save them as a calibration cache in TensorRT's format."""
    from camshaft.cli.progress import shown_progress
    from camshaft.readers.custom import read_plugin
    from camshaft.runtime.files import check_writable

    path, recipe = output or Path(f"{model.stem}.cache"), image_flags.recipe(resize, scale, mean, std, layout, bgr)
    check_writable(path, keeping=model)
    with shown_progress() as progress:
        found = camshaft.calibrate(
            model, data, method=method.value, recipe=recipe, shapes=flags.parse_shapes(shape), inputs=inputs or None,
            outputs=outputs or None, weights=weights, signature=signature,
            custom=read_plugin(plugin) if plugin else None, key=key_file, progress=progress,
        )  # fmt: skip
    found.save(path)
    if json:
        return printing.as_json({"cache": str(path), "scales": found.scales})
    printing.fields({"Tensors": str(len(found.scales)), "Saved": str(path)})
