"""`camshaft run`."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import camshaft
from camshaft.cli import flags, image_flags, printing

if TYPE_CHECKING:
    from camshaft.tools.serving.dataset import Runner


def run(
    engine: Annotated[Path, typer.Argument(help="An engine file.")],
    input: Annotated[
        list[str] | None,
        typer.Option(
            "--input",
            "-i",
            metavar="[NAME=]FILE|FOLDER",
            help="A .npy, .npz or image file; repeat it for more inputs or a batch. Or one folder of such files.",
        ),
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE.npz|FOLDER", help="Save the outputs.")
    ] = None,
    labels: Annotated[Path | None, typer.Option(help="Class names, one a line: print the top classes.")] = None,
    top: Annotated[int, typer.Option(min=1, help="How many classes.")] = 5,
    resize: image_flags.ResizeFlag = image_flags.Resize.STRETCH,
    scale: image_flags.Scale = 1 / 255,
    mean: image_flags.Mean = "0",
    std: image_flags.Std = "1",
    layout: image_flags.LayoutFlag = image_flags.Layout.AUTO,
    bgr: image_flags.Bgr = False,
    batch_size: Annotated[int, typer.Option(min=1, help="How many of a folder's files to run at once.")] = 32,
    ray: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Run a folder on a Ray cluster: auto, local or HOST:PORT.")
    ] = None,
    workers: Annotated[int | None, typer.Option(min=1, help="With --ray. Default: as many as fit.")] = None,
    device: flags.Device = "auto",
    threads: flags.Threads = None,
    key_file: flags.KeyFile = None,
    json: flags.Json = False,
) -> None:
    """Run an engine on arrays, images or a folder of them."""
    from camshaft.runtime.data import read_files
    from camshaft.runtime.files import check_writable
    from camshaft.tools.classes import read_labels, top_classes
    from camshaft.tools.inputs import folder_among, split_input, write_archive
    from camshaft.tools.serving.dataset import FileRunner
    from camshaft.tools.serving.ray_runner import RayRunner

    recipe = image_flags.recipe(resize, scale, mean, std, layout, bgr)
    names = read_labels(labels) if labels else None
    if workers and not ray:
        raise typer.BadParameter("it needs --ray; on one machine, give --threads", param_hint="--workers")
    if folder := folder_among(input or [], engine, key_file):
        if output is None:
            raise typer.BadParameter("a folder of inputs needs a folder for the outputs", param_hint="--output")
        runner: Runner
        if ray:
            runner = RayRunner(ray, engine, recipe, device, threads or 1, workers, key_file)
        else:
            runner = FileRunner(camshaft.load(engine, device=device, threads=threads, key=key_file), recipe)
        return _run_folder(runner, folder, output, batch_size, names, top, json)
    if ray:
        raise typer.BadParameter("it needs a folder as --input", param_hint="--ray")

    loaded = camshaft.load(engine, device=device, threads=threads, key=key_file)
    files = [split_input(text, [info.name for info in loaded.inputs]) for text in input or []]
    if output:
        for kept in filter(None, [engine, labels, key_file, *(path for _, path in files)]):
            check_writable(output, keeping=kept)
    results = loaded.run(read_files(files, loaded.inputs, recipe))
    classes = top_classes(results, names, top) if names is not None else None
    if output:
        write_archive(output, results)
    printing.results(results, classes, json)


def _run_folder(
    runner: "Runner", folder: Path, output: Path, batch_size: int, labels: list[str] | None, top: int, json: bool
) -> None:
    from camshaft.cli.progress import shown_progress
    from camshaft.tools.serving.dataset import run_folder

    def report_failure(path: Path, error: Exception) -> None:
        print(f"skipped {str(path)!r}: {error}", file=sys.stderr)

    with shown_progress() as progress:
        report = run_folder(runner, folder, output, batch_size, labels, top, progress, report_failure)
    if json:
        printing.as_json(report)
    else:
        if report.classes:
            ranked = [(file, best) for file, rows in report.classes.items() for best in rows]
            rows = [[file, f"{share:.2%}", label] for file, best in ranked for label, share in best]
            printing.table(["File", ">Score", "Class"], rows)
        printing.fields({"Saved": f"the outputs of {report.written:,} files in {output}"})
    if report.failed:
        total = report.written + len(report.failed)
        raise camshaft.InputError(f"{len(report.failed):,} of {total:,} files could not be run; see above")
