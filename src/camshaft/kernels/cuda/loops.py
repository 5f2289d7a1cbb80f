"""Plain loops: maps, reductions, pooling, norms and depthwise convolution."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from camshaft.graph.extents import Extent, at_most, ceil_divide, product, substitute
from camshaft.graph.functions import neutral
from camshaft.graph.indexing import unflatten
from camshaft.graph.layer import Layer
from camshaft.graph.primitives import Contraction, Stage
from camshaft.graph.scalars import BOOL
from camshaft.kernels.cuda import operations
from camshaft.kernels.cuda.writer import Writer, power_of_two
from camshaft.kernels.nest import (
    NESTED,
    UNROLLED,
    At,
    LoopTactic,
    Nest,
    count_of,
    each_point,
    nest_of,
    spread,
    strip_of,
)
from camshaft.kernels.tactic import Code, Machine, Tactic

LONGEST_HELD = 8192  # elements of a row that stay in registers between its stages


def _start(stage: Stage, shape: Sequence[int]) -> str:
    nothing = operations.number(neutral(stage.combine, stage.term.dtype), stage.term.dtype)
    return f"tl.broadcast_to({nothing}, {list(shape)})"


@dataclass(frozen=True)
class Across(LoopTactic):
    """A block of neighbouring results. Each thread also does a `patch` of rows, which share what they read."""

    block: int
    warps: int = 4
    patch: tuple[int, ...] = ()

    def generate(self, layer: Layer, target: str) -> Code:
        code, nest = Writer(layer, target), nest_of(layer)
        steps = [1] * (len(nest.outer) - 1 - len(self.patch)) + [*self.patch, 1][: len(nest.outer)]
        extents = [axis.extent for axis in nest.outer]
        counts = list(map(ceil_divide, extents, steps))
        tasks = ceil_divide(product(counts), self.block)
        flat = code.span(code.task(tasks) * self.block, self.block, product(counts))
        choices = [strip_of(*each) for each in zip(unflatten(flat, counts), steps, extents, strict=True)]
        points: list[At] = [dict(zip(nest.outer, point, strict=True)) for point in itertools.product(*choices)]
        code.await_inputs()
        partials: list[list[str]] = [[] for _ in points]
        for stage in nest.stages:
            totals = [code.snapshot(_start(stage, [self.block])) for _ in points]
            for inner in each_point(nest.inner, code.loop):
                for point, total, done in zip(points, totals, partials, strict=True):
                    term = code.value(stage.term, point | inner, done)
                    code.write(f"{total} = {operations.apply(stage.combine, stage.term.dtype, total, term)}")
            partials = [[*done, total] for done, total in zip(partials, totals, strict=True)]
        code.release_next()
        for inner in each_point(nest.inner if nest.spreads else (), code.loop):
            values = [code.value(nest.body, point | inner, done) for point, done in zip(points, partials, strict=True)]
            for point, value in zip(points, values, strict=True):
                code.put(substitute(nest.address, point | inner), value, [flat], [self.block])
        return code.finish(tasks, self.warps)


@dataclass(frozen=True)
class Along(LoopTactic):
    """A block holds some rows, and reduces each together, `length` elements at a time."""

    rows: int
    length: int
    warps: int = 4

    def generate(self, layer: Layer, target: str) -> Code:
        code, nest, shape = Writer(layer, target), nest_of(layer), (self.rows, self.length)
        tasks, extent = ceil_divide(count_of(nest.outer), self.rows), count_of(nest.inner)
        row = code.span(code.task(tasks) * self.rows, self.rows, count_of(nest.outer), "[:, None]")
        held = (
            code.span(0, self.length, extent, "[None, :]", extent != self.length)
            if at_most(extent, self.length)
            else None
        )

        def sweep() -> Iterator[tuple[At, Extent]]:
            with code.loop(ceil_divide(extent, self.length) if held is None else 1) as piece:
                column = code.span(piece * self.length, self.length, extent, "[None, :]") if held is None else held
                yield spread(row, nest.outer) | spread(column, nest.inner), column

        code.await_inputs()
        partials: list[str] = []
        for stage in nest.stages:
            start = code.let(_start(stage, shape))
            total = code.snapshot(start)
            for at, column in sweep():
                term, mask = code.value(stage.term, at, partials), code.mask_of(column)
                term = code.let(f"tl.where({mask}, {term}, {start})") if mask else term
                code.write(f"{total} = {operations.apply(stage.combine, stage.term.dtype, total, term)}")
            reducer = {"add": "tl.sum"}.get(stage.combine, f"tl.{stage.combine}")
            partials.append(
                code.let(f"{reducer}({total}, 1, keep_dims=True).to({operations.type_name(stage.term.dtype)})")
            )
        code.release_next()
        if nest.spreads:
            for at, column in sweep():
                code.put(substitute(nest.address, at), code.value(nest.body, at, partials), [row, column], shape)
        else:
            at = spread(row, nest.outer)
            code.put(substitute(nest.address, at), code.value(nest.body, at, partials), [row], (self.rows, 1))
        return code.finish(tasks, self.warps)


def offer(layer: Layer, machine: Machine) -> list[Tactic]:
    if not isinstance(layer.op, NESTED):
        return []
    nest = nest_of(layer)
    results, terms = machine.usually(count_of(nest.outer)), machine.usually(count_of(nest.inner))
    plain = Across(1024 if results >= 1024 * machine.units else 256 if results >= 128 * machine.units else 128)
    if isinstance(layer.op, Contraction) and not at_most(count_of(nest.inner), UNROLLED):
        return [plain]
    can_share = nest.inner and all(stage.combine != "mul" and stage.term.dtype != BOOL for stage in nest.stages)
    if can_share and not nest.slides and (nest.is_contiguous_inside() or terms > 16):
        return _along(nest, results, terms, machine)
    if nest.slides and len(nest.outer) > 2 and at_most(count_of(nest.inner), UNROLLED):
        return [*_patches(nest, results, terms, machine), plain]
    return [plain]


def _along(nest: Nest, results: int, terms: int, machine: Machine) -> list[Tactic]:
    is_held = isinstance(count_of(nest.inner), int) and terms <= LONGEST_HELD
    length = max(power_of_two(terms), 2 if is_held else 32)
    if not nest.is_contiguous_inside():  # neighbouring rows lie side by side, as in global pooling
        return list(
            dict.fromkeys(Along(min(rows, power_of_two(results)), min(length, 4096 // rows)) for rows in (32, 64, 16))
        )
    length = length if is_held else min(length, 2048)
    found = []
    for each, warps in (16, 4), (8, 1), (8, 4), (32, 4):  # elements for a thread
        rows = max(min(each * 32 * warps // length, power_of_two(results // machine.units)), 1)
        found.append(Along(rows, length, min(max(rows * length // (32 * each), 1), 16)))
    return list(dict.fromkeys(found))


def _patches(nest: Nest, results: int, terms: int, machine: Machine) -> list[Tactic]:
    """The larger a patch, the fewer loads, but there must be threads enough left to fill the GPU."""
    height, width = (machine.usually(axis.extent) for axis in nest.outer[-3:-1])
    threads = machine.units * 128
    options = [
        (2, 4, 4),
        (2, 2, 8),
        (1, 4, 8),
        (1, 4, 4),
        (1, 2, 8),
        (2, 2, 4),
        (1, 2, 4),
        (1, 1, 8),
        (1, 1, 4),
        (1, 1, 2),
    ]
    fitting = [o for o in options if o[0] <= height and o[1] <= width and o[0] * o[1] * terms <= 110]
    busy = [o for o in fitting if results // math.prod(o) >= threads] or fitting[::-1]
    return [Across(128 * each, 4, (rows, columns) if rows * columns > 1 else ()) for rows, columns, each in busy[:3]]
