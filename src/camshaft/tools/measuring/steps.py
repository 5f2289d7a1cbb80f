"""Looks into an engine's own steps and launches. Nothing is compiled again, so the fusion stays."""

import itertools
from collections.abc import Iterator, Sequence

from camshaft.program.program import Body, HostStep, Program, Segment
from camshaft.program.report import LayerReport, Report


def all_steps(body: Body) -> Iterator[Segment | HostStep]:
    """Yields a body's steps, each host step followed by those of its own bodies."""
    for step in body.steps:
        yield step
        for inner in step.bodies if isinstance(step, HostStep) else ():
            yield from all_steps(inner)


def layers_by_segment(program: Program, report: Report) -> dict[int, tuple[LayerReport, ...]]:
    """Returns the report's layers for each segment, by the segment's `id`, one for each of its launches."""
    layers = iter(report.layers)
    segments = [step for step in all_steps(program.body) if isinstance(step, Segment)]
    return {id(segment): tuple(itertools.islice(layers, len(segment.plans[0].launches))) for segment in segments}


def reported_layer(layers: Sequence[LayerReport], number: int, name: str) -> LayerReport:
    """The report's layer for a launch of any plan.

    The report describes a segment's first plan. Another, such as a decoder's for its prompt, may fuse differently.
    """
    same = (layer for layer in (*layers[number : number + 1], *layers) if layer.name == name)
    containing = (layer for layer in layers if name in layer.nodes)
    return next(itertools.chain(same, containing), layers[min(number, len(layers) - 1)])
