"""`camshaft run`."""

from pathlib import Path
from typing import Annotated

import typer

import camshaft
from camshaft.cli import flags, printing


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
