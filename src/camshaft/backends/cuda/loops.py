"""Loop nests: maps, reductions, pooling, normalizations and depthwise convolution."""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from camshaft.backends.cuda import operations
from camshaft.backends.cuda.row_reductions import identity_tile, row_statistics
from camshaft.backends.cuda.tile import COLUMN, FLAT, ROW, Tile, TileShape, next_power_of_two
from camshaft.backends.cuda.writer import CudaWriter
from camshaft.backends.loop_nest import (
    LOOP_NEST_OPS,
    LoopNest,
    LoopTactic,
    delinearize,
    each_point,
    loop_nest_of,
    strip_positions,
    trip_count,
)
from camshaft.backends.reads import NO_OFFSET, Coordinates
from camshaft.backends.tactic import Code, Tactic, TacticContext
from camshaft.ir.extents import Extent, at_most, ceil_divide, divisor, product, substitute
from camshaft.ir.indexing import is_static, unflatten
from camshaft.ir.layer import Layer
from camshaft.ir.linear import Linear
from camshaft.ir.primitives import Contraction, Conv, Map, Primitive, Reduce
from camshaft.ir.scalars import BOOL
from camshaft.program.target import Feature, Target

MAX_ROW_IN_REGISTERS = 8192  # elements of a row that are loaded once for all of its reductions
THREADS = 128  # in a block of 4 warps
# The height, the width and the channels of the patch of outputs that one thread computes.
PATCHES = [(2, 4, 4), (2, 2, 8), (1, 4, 8), (1, 4, 4), (1, 2, 8), (2, 2, 4), (1, 2, 4), (1, 1, 8), (1, 1, 4), (1, 1, 2)]


@dataclass(frozen=True)
class Pointwise(LoopTactic):
    """A thread block computes `block` neighbouring outputs. A thread runs each output's reductions by itself."""

    block: int
    num_warps: int = 4
    patch: tuple[int, ...] = ()  # outputs per thread along the axes before the last, which share their loads
    vector: int = 1  # outputs along the last axis that share the index arithmetic of the other axes
    rolled: bool = False  # whether the window is a loop, but for the last of several axes

    def generate(self, layer: Layer, target: Target) -> Code:
        code, nest = CudaWriter(layer, target), loop_nest_of(layer)
        rank, extents = len(nest.outer), [axis.extent for axis in nest.outer]
        strip_lengths = [1] * (rank - 1 - len(self.patch)) + [*self.patch, self.vector][:rank]
        strip_counts = list(map(ceil_divide, extents, strip_lengths))
        vectors = self.block // self.vector
        grid = ceil_divide(product(strip_counts), vectors)
        shape, orientation = ((vectors, self.vector), COLUMN) if self.vector > 1 else ((vectors,), FLAT)

        flat = code.arange(code.tile_number(grid) * vectors, vectors, product(strip_counts), orientation)
        strips = unflatten(flat, strip_counts)
        positions = list(map(strip_positions, strips, strip_lengths, extents))
        if self.vector > 1:
            positions[-1] = [strips[-1] * self.vector + code.arange(0, self.vector, self.vector, ROW)]
        points: list[Coordinates] = [dict(zip(nest.outer, at, strict=True)) for at in itertools.product(*positions)]

        if target.has(Feature.PDL):
            self._read_constants(code, nest, points)
        code.pdl_wait()
        reduced = self._reduce(code, nest, points, shape)
        for inner in each_point(nest.inner if nest.writes_inner else (), code.loop):
            values = [code.value(nest.body, at | inner, done) for at, done in zip(points, reduced, strict=True)]
            for at, value in zip(points, values, strict=True):
                code.store_result(substitute(nest.address, at | inner), value, [flat], shape)
        return code.finish(grid, self.num_warps)

    def _read_constants(self, code: CudaWriter, nest: LoopNest, points: list[Coordinates]) -> None:
        """Starts the loads of the epilogue's constants, and of a filter's if they leave registers to spare."""
        for at in () if nest.writes_inner else points:
            code.read_ahead(nest.body, at, constants=True)
        is_unrolled = nest.is_unrolled and is_static(each.extent for each in nest.inner) and not self.rolled
        if is_unrolled and not self.patch and not nest.writes_inner and self.block <= 4 * THREADS:
            for inner, reduction in itertools.product(each_point(nest.inner, code.loop), nest.reductions):
                code.read_ahead(reduction.term, points[0] | inner, constants=True)

    def _reduce(
        self, code: CudaWriter, nest: LoopNest, points: list[Coordinates], shape: TileShape
    ) -> list[list[Tile]]:
        """Runs the reductions, and returns their results for each point of the patch."""
        reduced: list[list[Tile]] = [[] for _ in points]
        for reduction in nest.reductions:
            accumulators = [code.variable(identity_tile(reduction, shape)) for _ in points]
            for inner in each_point(nest.inner, code.loop, max(len(nest.inner) - 1, 1) if self.rolled else 0):
                for at, accumulator, done in zip(points, accumulators, reduced, strict=True):
                    term = code.value(reduction.term, at | inner, done)
                    code.assign(accumulator, operations.apply(reduction.combine, accumulator, term))
            for done, accumulator in zip(reduced, accumulators, strict=True):
                done.append(accumulator)
        return reduced


@dataclass(frozen=True)
class RowReduction(LoopTactic):
    """A thread block reduces `block_m` rows, with its threads spread over `block_n` elements of each at a time."""

    block_m: int
    block_n: int
    num_warps: int = 4

    def generate(self, layer: Layer, target: Target) -> Code:
        code, nest = CudaWriter(layer, target), loop_nest_of(layer)
        row_count, length = trip_count(nest.outer), trip_count(nest.inner)
        grid, shape = ceil_divide(row_count, self.block_m), (self.block_m, self.block_n)
        rows = code.arange(code.tile_number(grid) * self.block_m, self.block_m, row_count, COLUMN)
        # A row that fits one tile has the same columns in every pass, so the passes share their loads.
        fits = at_most(length, self.block_n)
        whole_row = code.arange(0, self.block_n, length, ROW, masked=length != self.block_n) if fits else None

        def each_tile() -> Iterator[tuple[Coordinates, Extent]]:
            """Emits the caller's loop body for one pass over the rows."""
            with code.loop(1 if fits else ceil_divide(length, self.block_n)) as tile:
                columns = (
                    code.arange(tile * self.block_n, self.block_n, length, ROW) if whole_row is None else whole_row
                )
                yield delinearize(rows, nest.outer) | delinearize(columns, nest.inner), columns

        if whole_row is not None and nest.writes_inner and target.has(Feature.PDL):
            code.read_ahead(
                nest.body, delinearize(rows, nest.outer) | delinearize(whole_row, nest.inner), constants=True
            )
        code.pdl_wait()
        reduced = row_statistics(code, nest.reductions, shape, each_tile)
        if nest.writes_inner:
            for at, columns in each_tile():
                values = code.value(nest.body, at, reduced)
                code.store_result(substitute(nest.address, at), values, [rows, columns], shape)
        else:
            at = delinearize(rows, nest.outer)
            values = code.value(nest.body, at, reduced)
            code.store_result(substitute(nest.address, at), values, [rows], (self.block_m, 1))
        return code.finish(grid, self.num_warps)


def offer(layer: Layer, context: TacticContext) -> list[Tactic]:
    if not isinstance(layer.op, LOOP_NEST_OPS):
        return []
    nest, sms = loop_nest_of(layer), context.target.units
    outputs, terms = context.hint(trip_count(nest.outer)), context.hint(trip_count(nest.inner))
    plain = Pointwise(1024 if outputs >= 1024 * sms else 256 if outputs >= 128 * sms else 128)

    if isinstance(layer.op, Linear):
        return [Pointwise(THREADS, rolled=True)]  # it only checks the others, so it should be quick to compile
    is_filter = nest.is_unrolled or (_has_short_window_rows(nest) and _is_channelwise(layer.op))
    if nest.is_stencil and len(nest.outer) > 2 and is_filter:
        return [*_stencil_tactics(nest, outputs, terms, context), plain]
    if isinstance(layer.op, Contraction) and not nest.is_unrolled:
        return [plain]
    if nest.inner and all(each.combine != "mul" and each.term.dtype != BOOL for each in nest.reductions):
        if not nest.is_stencil and (nest.reduces_contiguous_axis() or terms > 16):
            return _row_reductions(nest, outputs, terms, context)
        if terms >= 256 or (terms > 32 and outputs < 512 * sms):  # pointwise, each thread would have a long loop
            return [*_row_reductions(nest, outputs, terms, context), plain]
    if any(node.op == "read" and node.args[1] is not NO_OFFSET for node in nest.nodes) and nest.outer:
        # Triton cannot tell that indices which were computed in floats, as in Resize, are the same for all channels.
        vector = math.gcd(divisor(nest.outer[-1].extent), plain.block // THREADS)
        plain = dataclasses.replace(plain, vector=vector)
    is_stream = isinstance(layer.op, Map) and outputs >= 16 * plain.block * sms  # more than the GPU holds at once
    return [plain, *[dataclasses.replace(plain, block=4 * plain.block)] * is_stream]


def _is_channelwise(op: Primitive) -> bool:
    """Whether it is a pooling or a depthwise convolution, whose window stays within one channel."""
    if isinstance(op, Conv):
        return not op.transposed and op.is_depthwise
    return isinstance(op, Reduce)


def _has_short_window_rows(nest: LoopNest) -> bool:
    """Whether the window's rows are worth unrolling, and the output is wide enough to slide them along."""
    if len(nest.inner) < 2 or len(nest.outer) < 3:
        return False
    return nest.inner[-1].extent in range(3, 32) and not at_most(nest.outer[-2].extent, 3)


def _row_reductions(nest: LoopNest, rows: int, length: int, context: TacticContext) -> list[Tactic]:
    fits_registers = isinstance(trip_count(nest.inner), int) and length <= MAX_ROW_IN_REGISTERS
    block_n = max(next_power_of_two(length), 2 if fits_registers else 32)
    if not nest.reduces_contiguous_axis():  # neighbouring rows lie side by side, as in global pooling
        shapes = [(min(most, next_power_of_two(rows)), min(block_n, 4096 // most)) for most in (32, 64, 16)]
        by_row = [RowReduction(1, block_n)] if fits_registers and rows <= context.target.units else []
        return [*(RowReduction(*shape) for shape in dict.fromkeys(shapes)), *by_row]
    block_n = block_n if fits_registers else min(block_n, 2048)
    rows_per_sm = next_power_of_two(rows // context.target.units)
    tactics = []
    for per_thread, wanted_warps in (16, 4), (8, 1), (8, 4), (32, 4), (32, 1):
        block_m = max(min(per_thread * 32 * wanted_warps // block_n, rows_per_sm), 1)
        num_warps = min(max(block_m * block_n // (32 * per_thread), 1), 16)
        tactics.append(RowReduction(block_m, block_n, num_warps))
    return list(dict.fromkeys(tactics))


def _stencil_tactics(nest: LoopNest, outputs: int, terms: int, context: TacticContext) -> list[Tactic]:
    """Pointwise tactics with patches. A larger patch saves loads, but must leave enough threads to fill the GPU."""
    height, width = (context.hint(axis.extent) for axis in nest.outer[-3:-1])
    gpu_threads = context.target.units * THREADS
    fitting = [(h, w, c) for h, w, c in PATCHES if h <= height and w <= width and h * w * terms <= 110]
    filling = [patch for patch in fitting if outputs // math.prod(patch) >= gpu_threads] or fitting[::-1]
    patches = [Pointwise(THREADS * c, patch=(h, w) if h * w > 1 else ()) for h, w, c in filling[:3]]
    if terms < 25 or not _has_short_window_rows(nest):
        return [*patches]
    # With a loop over the window's rows, there are registers to spare for a long strip.
    length = min(range(4, max(min(width, 8), 4) + 1), key=lambda n: -(-width // n) * (n + 2))
    strips = [Pointwise(THREADS * channels, patch=(1, length), rolled=True) for channels in (4, 8, 2)]
    filling_strips = [each for each in strips if outputs * THREADS // (length * each.block) >= gpu_threads]
    return [*filling_strips[:2], *patches] if filling_strips else [*patches, strips[-1]]
