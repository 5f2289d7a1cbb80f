"""The commands. Each imports what it needs when it runs, so that `--help` is quick."""

from pathlib import Path
from typing import Annotated, Any

import typer

import camshaft
from camshaft.cli import flags, printing


def _build(model: Path, **options: Any) -> Any:
    from camshaft.cli.progress import shown_progress

    with shown_progress() as progress:
        return camshaft.build(model, progress=progress, **options)


def _is_engine(path: Path) -> bool:
    from camshaft.runtime.container import is_container

    return is_container(path)


def build(
    model: Annotated[Path, typer.Argument(help="An ONNX file.")],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Default: the model's name with .engine, here.")
    ] = None,
    device: flags.Device = "auto",
    precision: flags.PrecisionFlag = flags.Precision.FP32,
    shape: flags.Shapes = None,
    inputs: Annotated[
        list[str] | None, typer.Option(metavar="TENSOR", help="Start at this tensor. May be repeated.")
    ] = None,
    outputs: Annotated[
        list[str] | None, typer.Option(metavar="TENSOR", help="End at this tensor. May be repeated.")
    ] = None,
    effort: flags.Effort = 2,
    threads: flags.Threads = None,
    fallback: Annotated[bool, typer.Option(help="Let ONNX Runtime run the nodes that have no kernel.")] = True,
    verify: Annotated[bool, typer.Option(help="Compare the engine with ONNX Runtime.")] = True,
    verify_on: Annotated[Path | None, typer.Option(metavar="FILE.npz", help="Real inputs to compare on.")] = None,
    plugin: Annotated[
        Path | None, typer.Option(metavar="FILE.py", help="Defines custom operators in a dict CUSTOM.")
    ] = None,
    source: Annotated[
        bool, typer.Option(help="Keep the model in the file, so that other machines can rebuild it.")
    ] = True,
    json: flags.Json = False,
) -> None:
    """Compile a model into a tuned, verified engine."""
    from camshaft.readers.custom import read_plugin
    from camshaft.runtime.files import check_writable
    from camshaft.tools.inputs import read_archive

    shapes, path = flags.parse_shapes(shape), output or Path(f"{model.stem}.engine")
    check_writable(path, keeping=model)
    engine = _build(
        model, device=device, precision=precision.value, shapes=shapes, inputs=inputs or None, outputs=outputs or None,
        effort=effort, threads=threads, fallback=fallback, verify=read_archive(verify_on) if verify_on else verify,
        custom=plugin and read_plugin(plugin),
    )  # fmt: skip
    engine.save(path, source=source)
    if json:
        return printing.as_json(
            {"engine": str(path), "inputs": engine.inputs, "outputs": engine.outputs, "report": engine.report}
        )
    printing.report(engine.report, engine.inputs, engine.outputs)
    printing.fields({"Saved": f"{path} ({printing.size(path.stat().st_size)})"})


def run(
    engine: Annotated[Path, typer.Argument(help="An engine file.")],
    input: flags.Inputs = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", metavar="FILE.npz", help="Save the outputs.")] = None,
    labels: Annotated[Path | None, typer.Option(help="Class names, one a line: print the top classes.")] = None,
    top: Annotated[int, typer.Option(min=1, help="How many classes.")] = 5,
    resize: Annotated[flags.Resize, typer.Option(help="crop keeps an image's proportions.")] = flags.Resize.STRETCH,
    scale: Annotated[float, typer.Option(show_default="1/255", help="Floats get (pixel * scale - mean) / std.")] = 1
    / 255,
    mean: Annotated[str, typer.Option(help="One number, or one for each channel.")] = "0",
    std: Annotated[str, typer.Option(help="One number, or one for each channel.")] = "1",
    layout: Annotated[flags.Layout, typer.Option(help="Where the input has its channels.")] = flags.Layout.AUTO,
    bgr: Annotated[bool, typer.Option("--bgr", help="Blue first, as OpenCV has it.")] = False,
    device: flags.Device = "auto",
    threads: flags.Threads = None,
    json: flags.Json = False,
) -> None:
    """Run an engine on arrays or images."""
    from camshaft.runtime.files import check_writable
    from camshaft.tools.classes import read_labels, top_classes
    from camshaft.tools.inputs import ImageRecipe, read_inputs, write_archive

    recipe = ImageRecipe(
        resize.value, scale, flags.parse_numbers(mean, "--mean"), flags.parse_numbers(std, "--std"), layout.value, bgr
    )
    if output:
        check_writable(output, keeping=engine)
    loaded = camshaft.load(engine, device=device, threads=threads)
    results = loaded.run(read_inputs(input or [], loaded.inputs, recipe))
    classes = top_classes(results, read_labels(labels), top) if labels else None
    if output:
        write_archive(output, results)
    printing.results(results, classes, json)


def bench(
    file: Annotated[Path, typer.Argument(metavar="ENGINE_OR_MODEL", help="A model is built first.")],
    input: flags.Inputs = None,
    shape: flags.Shapes = None,
    duration: Annotated[float, typer.Option(min=0, help="Seconds to measure for.")] = 2.0,
    layers: Annotated[int, typer.Option(min=0, help="How many of the slowest layers to list.")] = 20,
    device: flags.Device = "auto",
    precision: Annotated[flags.Precision | None, typer.Option(help="For a model. Default: fp32.")] = None,
    effort: flags.Effort = 2,
    threads: flags.Threads = None,
    json: flags.Json = False,
) -> None:
    """Measure latency, throughput and the time of each layer."""
    from camshaft.tools.bench import measure, sample_inputs
    from camshaft.tools.inputs import ImageRecipe, read_inputs

    shapes = flags.parse_shapes(shape)
    if not _is_engine(file):
        engine, shapes = (
            _build(
                file, device=device, precision=str(precision or "fp32"), shapes=shapes, effort=effort, threads=threads
            ),
            {},
        )
    elif precision or any(".." in text.rpartition("=")[2] for text in shape or []):
        raise typer.BadParameter(
            "an engine keeps the precision and the ranges that it was built with; give the model instead"
        )
    else:
        engine = camshaft.load(file, device=device, threads=threads)
    inputs = read_inputs(input, engine.inputs, ImageRecipe()) if input else sample_inputs(engine, shapes)
    measurement = measure(engine, inputs, duration)
    printing.as_json(measurement) if json else printing.measurement(measurement, layers)


def inspect(
    file: Annotated[Path, typer.Argument(metavar="MODEL_OR_ENGINE")],
    shape: flags.Shapes = None,
    tactics: Annotated[
        bool, typer.Option("--tactics", help="For an engine, list every tactic that was tried.")
    ] = False,
    json: flags.Json = False,
) -> None:
    """List a model's nodes, or an engine's layers and tactics."""
    if not _is_engine(file):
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
