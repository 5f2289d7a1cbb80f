"""A persistent, warp-specialised GEMM for Hopper: a producer warp feeds warpgroups of consumers through TMA."""

import copy
import dataclasses
import itertools
import math
from dataclasses import dataclass

import numpy as np

from camshaft.backends.cuda.gemm_parts import pack_k_major, tiles_overhang
from camshaft.backends.cuda.gluon import Barriers, GluonWriter, Pipeline, SharedTile, SharedTiles
from camshaft.backends.cuda.tensor_cores import Math
from camshaft.backends.cuda.tensor_maps import Descriptor, result_layout
from camshaft.backends.cuda.tile import Tile
from camshaft.backends.cuda.tma_tiling import Box, TmaTiling
from camshaft.backends.gemm_problem import GemmProblem, gemm_of
from camshaft.backends.reads import read
from camshaft.backends.tactic import Code, Tactic
from camshaft.ir import scalars
from camshaft.ir.extents import Extent, Shape, ceil_divide, minimum, product
from camshaft.ir.indexing import affine, axes, concrete
from camshaft.ir.layer import Layer, Operand
from camshaft.ir.scalars import BOOL, HALF_TYPES, INT8, UINT8
from camshaft.program.target import Target


@dataclass(frozen=True)
class WarpSpecializedGemm(Tactic):
    """A consumer sums the rows in `box_m` by the columns of all `strips`, `block_k` at a time.

    Cooperative consumers share a tile, and so its weights. In ping-pong, two have a tile each and take turns on the
    tensor cores, so that one's epilogue hides behind the other's main loop.
    """

    box_m: Box
    strips: tuple[int, ...]  # a wgmma's width is a power of two, so 192 columns are 128 and 64
    block_k: int
    num_stages: int
    consumers: int
    blocks: int  # in the grid, unless there are fewer tiles
    cooperate_along: int | None = None  # the dimension of M along which the consumers' boxes lie; None for ping-pong
    swap_ab: bool = False  # whether the transpose is computed, so that the rows are the tensor cores' wide side

    @property
    def tile_box(self) -> Box:
        return tuple(size * (self.consumers if at == self.cooperate_along else 1) for at, size in enumerate(self.box_m))

    def generate(self, layer: Layer, target: Target) -> Code:
        return _Generator(self, gemm_of(layer), GluonWriter(layer, target)).write()

    def pack(self, layer: Layer, target: Target, weights: np.ndarray) -> np.ndarray:
        return pack_k_major(gemm_of(layer), weights, sum(self.strips), self.block_k, split_k=1, has_flat_k=False)

    def pads_weights(self, layer: Layer) -> bool:
        return tiles_overhang(gemm_of(layer), sum(self.strips), self.block_k)


@dataclass(frozen=True)
class _Strip:
    """Some columns of a tile, with what they need in shared memory."""

    start: int
    width: int
    weights: Descriptor
    b: SharedTiles  # by stage
    result: Descriptor
    residual: Descriptor | None
    staging: SharedTiles  # by consumer: first the residual, then the outputs


class _Generator:
    def __init__(self, tactic: WarpSpecializedGemm, gemm: GemmProblem, code: GluonWriter) -> None:
        self.residual, gemm = _without_residual(gemm)
        self.tactic, self.gemm, self.code, self.math = tactic, gemm, code, Math.of(gemm.x.dtype, code.target)
        self.tiling = TmaTiling(code, gemm, tactic.tile_box, sum(tactic.strips), tactic.block_k)
        self.tiles, (self.k_tiles,) = product(self.tiling.counts), concrete([self.tiling.k_tiles])
        self.is_ping_pong = tactic.cooperate_along is None and tactic.consumers > 1
        readers = 1 if self.is_ping_pong else tactic.consumers

        self.input = self.tiling.input_descriptor(tactic.box_m, self.math.operand_type)
        self.a = [SharedTiles(code, "a", tactic.num_stages, self.input) for _ in range(readers)]
        starts = itertools.accumulate(tactic.strips, initial=0)
        self.strips = [self._strip(start, width) for start, width in zip(starts, tactic.strips, strict=False)]
        self.pipeline = Pipeline(code, tactic.num_stages, readers)
        self.turns = Barriers(code, "turn", tactic.consumers) if self.is_ping_pong else None
        self.has_residual = Barriers(code, "has_residual", tactic.consumers) if self.residual else None

    def _strip(self, start: int, width: int) -> _Strip:
        code, gemm, tactic = self.code, self.gemm, self.tactic

        def like_result(operand: Operand) -> Descriptor:
            layout = result_layout(gemm, operand)
            assert layout
            return Descriptor(code, operand, layout, (*tactic.box_m, width // gemm.halves))

        weights, result = self.tiling.weight_descriptor(width), like_result(gemm.result)
        b, staging = (
            SharedTiles(code, "b", tactic.num_stages, weights),
            SharedTiles(code, "c", tactic.consumers, result),
        )
        return _Strip(start, width, weights, b, result, like_result(self.residual) if self.residual else None, staging)

    def write(self) -> Code:
        if self.math.operand_type == INT8:
            unsigned = "s8.u8" if self.tactic.swap_ab else "u8.s8"
            self.code.use_int8_mma(unsigned if self.gemm.x.dtype == UINT8 else "")
        for consumer in range(self.tactic.consumers):
            with self.code.partition("consumer"):
                self._consume(consumer)
        with self.code.partition("producer"):
            self._produce()
        return self.code.finish_partitions(minimum(self.tiles, self.tactic.blocks))

    def _box_origin(self, origin: Shape, consumer: int) -> Shape:
        dimensions = enumerate(zip(origin, self.tactic.box_m, strict=True))
        return tuple(start + consumer * size * (at == self.tactic.cooperate_along) for at, (start, size) in dimensions)

    def _produce(self) -> None:
        """Fills the stages. The first weights are on their way before the PDL wait."""
        code, tiling = self.code, self.tiling
        first, count = code.own_tiles(self.tiles, self.tactic.blocks)
        early = min(self.tactic.num_stages, self.k_tiles)
        _, batch, column = tiling.place(first)
        with code.loop(early) as k_tile:
            self._load_weights(k_tile, batch, column, k_tile)
        code.pdl_wait()
        with code.loop(count) as number:
            origin, batch, column = tiling.place(first + number * self.tactic.blocks)
            with code.loop(self.k_tiles) as k_tile:
                iteration = number * self.k_tiles + k_tile
                is_due = code.let(Tile(f"{code.index(iteration)} >= {early}", BOOL))
                barrier = self._load_weights(iteration, batch, column, k_tile, is_due)
                for consumer, a in enumerate(self.a):
                    start = tiling.input_origin(self._box_origin(origin, consumer), batch, k_tile)
                    code.load_async(self.input, start, a[self.pipeline.stage(iteration)], barrier)

    def _load_weights(
        self, iteration: Extent, batch: Extent, column: Extent, k_tile: Extent, when: Tile | None = None
    ) -> str:
        """Acquires a stage and loads its weights. Returns its barrier, which also expects the input."""
        stage = self.pipeline.stage(iteration)
        tiles = [each[stage] for each in (*self.a, *(strip.b for strip in self.strips))]
        barrier = self.pipeline.acquire(iteration, tiles, when)
        for strip in self.strips:
            start = self.tiling.weight_origin(batch, column + strip.start, k_tile)
            self.code.load_async(strip.weights, start, strip.b[stage], barrier, when)
        return barrier

    def _consume(self, consumer: int) -> None:
        code = self.code
        first, count = code.own_tiles(self.tiles, self.tactic.blocks)
        code.pdl_wait()
        code.pdl_trigger()
        step, offset = (self.tactic.consumers, consumer) if self.is_ping_pong else (1, 0)
        with code.loop(ceil_divide(count - offset, step)) as turn:
            number = turn * step + offset
            origin, batch, column = self.tiling.place(first + number * self.tactic.blocks)
            origin = self._box_origin(origin, consumer)
            self._load_residual(consumer, origin, column)
            if self.turns:
                self.turns.wait(consumer, turn + consumer)
            accumulators = self._main_loop(consumer, number * self.k_tiles)
            if self.has_residual:
                self.has_residual.wait(consumer, turn + 1)
            else:
                code.store_wait()
            for strip, accumulator in zip(self.strips, accumulators, strict=True):
                self._store(strip, strip.staging[consumer], accumulator, origin, batch, column + strip.start)
        code.store_wait()

    def _load_residual(self, consumer: int, origin: Shape, column: Extent) -> None:
        if self.has_residual:
            self.code.store_wait()
            barrier = self.has_residual.expect(consumer, [strip.staging[consumer] for strip in self.strips])
            for strip in self.strips:
                assert strip.residual
                start = (*origin, (column + strip.start) // self.gemm.halves)
                self.code.load_async(strip.residual, start, strip.staging[consumer], barrier)

    def _main_loop(self, consumer: int, first_iteration: Extent) -> list[Tile]:
        """Sums a tile over K. Returns each strip's accumulator as [M, N]."""
        code, pipeline, swap_ab, rows = self.code, self.pipeline, self.tactic.swap_ab, math.prod(self.tactic.box_m)
        shapes = [(strip.width, rows) if swap_ab else (rows, strip.width) for strip in self.strips]
        accumulators = [code.accumulator(*shape, self.math) for shape in shapes]
        with code.loop(self.k_tiles) as k_tile:
            pipeline.wait(iteration := first_iteration + k_tile)
            a = self.a[consumer % len(self.a)][pipeline.stage(iteration)].as_matrix()
            for strip, accumulator in zip(self.strips, accumulators, strict=True):
                b = strip.b[pipeline.stage(iteration)]
                left, right = (b, a) if swap_ab else (a, b)
                code.wgmma(left, right.transposed(), accumulator)
            code.wgmma_wait(accumulators, pending=len(accumulators))
            if self.k_tiles > 1:  # the iteration before this one has ended
                pipeline.release(iteration + self.tactic.num_stages - 1, Tile(f"{code.index(k_tile)} > 0", BOOL))
        if self.turns:
            self.turns.arrive(1 - consumer)
        code.wgmma_wait(accumulators)
        pipeline.release(first_iteration + self.k_tiles - 1)
        return [code.variable(each.transposed()) if swap_ab else each for each in accumulators]

    def _store(
        self, strip: _Strip, staging: SharedTile, accumulator: Tile, origin: Shape, batch: Extent, column: Extent
    ) -> None:
        code, residual = self.code, []
        if self.residual:
            loaded = Tile(f"{staging.as_matrix()}.load({accumulator}.type.layout)", staging.dtype, accumulator.shape)
            residual.append(code.variable(loaded.to(scalars.FLOAT32), "residual"))
        output, _ = self.tiling.outputs(accumulator, origin, self.tactic.box_m, batch, column, *residual)
        code.store_async(strip.result, (*origin, column // self.gemm.halves), staging, output.values)


def _without_residual(gemm: GemmProblem) -> tuple[Operand | None, GemmProblem]:
    """Finds an operand that the epilogue reads just as it writes the result, which TMA can then fetch in advance.

    Returns it, and the GEMM with a second accumulator in the place of that read.
    """
    result = gemm.result
    for node in scalars.walk(gemm.epilogue) if gemm.halves == 1 and result.dtype in HALF_TYPES else ():
        operand = node.value
        if node.op != "read" or operand.dtype != result.dtype or node.args[1:] != read(operand, 0).args[1:]:
            continue
        found = affine(node.args[0].value, axes(result.shape))
        if (
            found
            and found[0] == 0
            and result_layout(gemm, seen := dataclasses.replace(operand, shape=result.shape, strides=found[1]))
        ):
            changed = copy.copy(gemm)
            changed.epilogue = scalars.replace(gemm.epilogue, {node: scalars.accumulator(1)})
            return seen, changed
    return None, gemm
