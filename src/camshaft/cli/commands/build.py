"""`camshaft build`."""

from pathlib import Path
from typing import Annotated

import typer

from camshaft.cli import flags, image_flags, printing


def build(
    model: flags.Model,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Default: the model's name with .engine, here.")
    ] = None,
    device: flags.Device = "auto",
    precision: flags.PrecisionFlag = flags.Precision.FP32,
    shape: flags.Shapes = None,
    inputs: flags.CutInputs = None,
    outputs: flags.CutOutputs = None,
    weights: flags.Weights = None,
    signature: flags.Signature = None,
    layer_precision: Annotated[
        list[str] | None, typer.Option(metavar="PATTERN=PRECISION", help="As head/*=fp32. May be repeated.")
    ] = None,
    calibration: flags.Calibration = None,
    calibration_method: flags.MethodFlag = flags.Method.MSE,
    error_budget: Annotated[
        float | None, typer.Option(help="For int8: beyond this relative error, sensitive layers stay in floats.")
    ] = None,
    resize: image_flags.ResizeFlag = image_flags.Resize.STRETCH,
    scale: image_flags.Scale = 1 / 255,
    mean: image_flags.Mean = "0",
    std: image_flags.Std = "1",
    layout: image_flags.LayoutFlag = image_flags.Layout.AUTO,
    bgr: image_flags.Bgr = False,
    cpu_layer: Annotated[
        list[str] | None, typer.Option(metavar="PATTERN", help="Run these nodes on the CPU. May be repeated.")
    ] = None,
    effort: flags.Effort = 2,
    threads: flags.Threads = None,
    fallback: Annotated[bool, typer.Option(help="Let ONNX Runtime run the nodes that have no kernel.")] = True,
    verify: Annotated[bool, typer.Option(help="Compare the engine with ONNX Runtime.")] = True,
    verify_on: Annotated[Path | None, typer.Option(metavar="FILE.npz", help="Real inputs to compare on.")] = None,
    plugin: flags.Plugin = None,
    workspace: Annotated[
        int | None, typer.Option(min=0, metavar="MiB", help="The most scratch memory that a tactic may use.")
    ] = None,
    timing_cache: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Read and add to this file of timings, to carry them along.")
    ] = None,
    source: Annotated[
        bool, typer.Option(help="Keep the model in the file, so that other machines can rebuild it.")
    ] = True,
    key_file: flags.KeyFile = None,
    json: flags.Json = False,
) -> None:
    """Compile a model into a tuned, verified engine."""
    from camshaft.cli.progress import build_with_progress
    from camshaft.readers.custom import read_plugin
    from camshaft.runtime.data import read_archive
    from camshaft.runtime.files import check_writable

    shapes, path = flags.parse_shapes(shape), output or Path(f"{model.stem}.engine")
    check_writable(path, keeping=model)
    engine = build_with_progress(
        model, device=device, precision=precision.value, shapes=shapes, inputs=inputs or None, outputs=outputs or None,
        effort=effort, threads=threads, fallback=fallback, verify=read_archive(verify_on) if verify_on else verify,
        custom=plugin and read_plugin(plugin), weights=weights, signature=signature,
        workspace=workspace and workspace << 20, timing_cache=timing_cache, key=key_file,
        layer_precisions=flags.parse_pins(layer_precision), cpu_layers=cpu_layer or (), calibration=calibration,
        calibration_method=calibration_method.value, error_budget=error_budget,
        recipe=image_flags.recipe(resize, scale, mean, std, layout, bgr),
    )  # fmt: skip
    engine.save(path, source=source)
    if json:
        return printing.as_json(
            {"engine": str(path), "inputs": engine.inputs, "outputs": engine.outputs, "report": engine.report}
        )
    printing.report(engine.report, engine.inputs, engine.outputs)
    printing.fields({"Saved": f"{path} ({printing.size(path.stat().st_size)})"})
