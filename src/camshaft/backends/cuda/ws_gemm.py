"""A persistent, warp-specialised GEMM for Hopper: a producer warp feeds warpgroups of consumers through TMA."""

import math
from dataclasses import dataclass

import numpy as np

from camshaft.backends.cuda.gemm_parts import pack_k_major, tiles_overhang
from camshaft.backends.cuda.gluon import WIDEST_SWIZZLE, GluonWriter, SharedTile, SharedTiles
from camshaft.backends.cuda.mbarriers import Barriers, Pipeline
from camshaft.backends.cuda.tensor_cores import Math
from camshaft.backends.cuda.tile import Tile
from camshaft.backends.cuda.tma_tiling import Box, TmaTiling
from camshaft.backends.cuda.ws_epilogue import Epilogue
from camshaft.backends.cuda.ws_row_sums import SharedRowSums
from camshaft.backends.gemm_problem import GemmProblem, gemm_of
from camshaft.backends.tactic import Code, Tactic
from camshaft.ir.extents import Extent, Shape, ceil_divide, minimum, product
from camshaft.ir.indexing import concrete
from camshaft.ir.layer import Layer
from camshaft.ir.scalars import BOOL, INT8, UINT8
from camshaft.program.target import Target

SMALL_TILE = 64 * 192  # outputs, up to which two consumers have registers to spare for the epilogue's constants
SMALL_TILE_WITH_NORM = 64 * 128  # a norm brings one more constant for each column


def strips_of(block_n: int) -> range:
    """Where each strip of a tile's columns starts. Triton's widths are powers of two, so 192 columns are 3 x 64."""
    return range(0, block_n, block_n & -block_n)


@dataclass(frozen=True)
class WarpSpecializedGemm(Tactic):
    """A consumer sums the rows in `box_m` by `block_n` columns, `block_k` at a time.

    Cooperative consumers share a tile, and so its weights. In ping-pong, two have a tile each and take turns on the
    tensor cores, so that one's epilogue hides behind the other's main loop.
    """

    box_m: Box
    block_n: int
    block_k: int
    num_stages: int
    consumers: int
    blocks: int  # in the grid, unless there are fewer tiles
    cooperate_along: int | None = None  # the dimension of M along which the consumers' boxes lie; None for ping-pong
    swap_ab: bool = False  # whether the transpose is computed, so that the rows are the tensor cores' wide side
    prefetch: bool = False  # whether the blocks fetch all the weights into L2 before the PDL wait

    @property
    def tile_box(self) -> Box:
        return tuple(size * (self.consumers if at == self.cooperate_along else 1) for at, size in enumerate(self.box_m))

    @property
    def strips(self) -> range:
        return strips_of(self.block_n)

    def generate(self, layer: Layer, target: Target) -> Code:
        return GemmGenerator(self, gemm_of(layer), GluonWriter(layer, target)).write()

    def pack(self, layer: Layer, target: Target, weights: np.ndarray) -> np.ndarray:
        return pack_k_major(gemm_of(layer), weights, self.block_n, self.block_k, split_k=1, has_flat_k=False)

    def pads_weights(self, layer: Layer) -> bool:
        return tiles_overhang(gemm_of(layer), self.block_n, self.block_k)


class GemmGenerator:
    def __init__(self, tactic: WarpSpecializedGemm, gemm: GemmProblem, code: GluonWriter, outermost: int = 0) -> None:
        is_one_panel = tactic.block_k * gemm.x.dtype.itemsize <= WIDEST_SWIZZLE
        assert len(tactic.strips) == 1 or (is_one_panel and not tactic.swap_ab), "the wgmmas could not be merged"
        self.tactic, self.gemm, self.code, self.math = tactic, gemm, code, Math.of(gemm.x.dtype, code.target)
        self.tiling = TmaTiling(code, gemm, tactic.tile_box, tactic.block_n, tactic.block_k, outermost)
        self.tiles, (self.k_tiles,) = product(self.tiling.counts), concrete([self.tiling.k_tiles])
        self.is_ping_pong = tactic.cooperate_along is None and tactic.consumers > 1
        self.readers = 1 if self.is_ping_pong else tactic.consumers  # of a stage

        self.input = self.tiling.input_descriptor(tactic.box_m, self.math.operand_type)
        self.weights = self.tiling.weight_descriptor(tactic.strips.step)
        self.a = self._input_stages()
        self.b = SharedTiles(code, "b", tactic.num_stages * len(tactic.strips), self.weights.dtype, self.weights.box)
        self.pipeline = Pipeline(code, tactic.num_stages, self.readers)
        self.turns = Barriers(code, "turn", tactic.consumers) if self.is_ping_pong else None
        self.epilogue = self._epilogue()

    def _epilogue(self) -> Epilogue:
        return Epilogue(self.code, self.gemm, self.tiling, self.tactic.box_m, self.tactic.strips, self.tactic.consumers)

    def _weights_in(self, stage: Extent) -> list[SharedTile]:
        """A stage's strips. They follow each other, so that one wgmma can read them all."""
        count = len(self.tactic.strips)
        return [self.b[stage * count + number] for number in range(count)]

    def _input_stages(self) -> list[SharedTiles]:
        """Each reader's tiles of the input, which share the stages of the weights."""
        code, stages, box = self.code, self.tactic.num_stages, self.input.box
        return [SharedTiles(code, "a", stages, self.input.dtype, box) for _ in range(self.readers)]

    def write(self) -> Code:
        code = self.code
        if self.math.operand_type == INT8:
            unsigned = "s8.u8" if self.tactic.swap_ab else "u8.s8"
            code.use_int8_mma(unsigned if self.gemm.x.dtype == UINT8 else "")
        for consumer in range(self.tactic.consumers):
            with code.partition("consumer"):
                self._consume(consumer)
        with code.partition("producer"):
            self._produce()
        grid = minimum(self.tiles, self.tactic.blocks)
        return code.finish_partitions(grid, self.epilogue.counters, len(self.tactic.strips))

    def _box_origin(self, origin: Shape, consumer: int) -> Shape:
        dimensions = enumerate(zip(origin, self.tactic.box_m, strict=True))
        return tuple(start + consumer * size * (at == self.tactic.cooperate_along) for at, (start, size) in dimensions)

    def _produce(self) -> None:
        """Fills the stages. The first weights are on their way before the PDL wait."""
        code, tiling, tactic = self.code, self.tiling, self.tactic
        first, count = code.own_tiles(self.tiles, tactic.blocks)
        _, batch, column = tiling.place(first)
        with code.loop(min(tactic.num_stages, self.k_tiles)) as step:
            self._load_weights(step, batch, column, step)
        if tactic.prefetch:
            code.prefetch_share(self.gemm.weights, tiling.weight_bytes, minimum(self.tiles, tactic.blocks))
        code.pdl_wait()
        with code.loop(count) as number:
            self._load_tile(number * self.k_tiles, *tiling.place(first + number * tactic.blocks))

    def _is_due(self, iteration: Extent) -> Tile:
        """The condition that an iteration's weights were not among the first."""
        return self.code.let(Tile(f"{self.code.index(iteration)} >= {min(self.tactic.num_stages, self.k_tiles)}", BOOL))

    def _load_tile(self, first_iteration: Extent, origin: Shape, batch: Extent, column: Extent) -> None:
        with self.code.loop(self.k_tiles) as k_tile:
            iteration = first_iteration + k_tile
            barrier = self._load_weights(iteration, batch, column, k_tile, self._is_due(iteration))
            for consumer, a in enumerate(self.a):
                start = self.tiling.input_origin(self._box_origin(origin, consumer), batch, k_tile)
                self.code.load_async(self.input, start, a[self.pipeline.stage(iteration)], barrier)

    def _k_tile(self, step: Extent) -> Extent:
        """Which of the weights' K tiles a step of the main loop takes."""
        return step

    def _load_weights(
        self, iteration: Extent, batch: Extent, column: Extent, step: Extent, when: Tile | None = None
    ) -> str:
        """Acquires a stage and loads its weights. Returns its barrier, which also expects the stage's input."""
        stage = self.pipeline.stage(iteration)
        strips = self._weights_in(stage)
        barrier = self.pipeline.acquire(iteration, [*(a[stage] for a in self.a), *strips], when)
        for start, strip in zip(self.tactic.strips, strips, strict=True):
            origin = self.tiling.weight_origin(batch, column + start, self._k_tile(step))
            self.code.load_async(self.weights, origin, strip, barrier, when)
        return barrier

    def _consume(self, consumer: int) -> None:
        code, tactic, rows = self.code, self.tactic, math.prod(self.tactic.box_m)
        is_small = rows * tactic.block_n <= (SMALL_TILE_WITH_NORM if self.gemm.row_sums else SMALL_TILE)
        reads_ahead = tactic.swap_ab or (tactic.consumers < 3 and is_small)
        shape = (tactic.strips.step, rows) if tactic.swap_ab else (rows, tactic.strips.step)
        first, count = code.own_tiles(self.tiles, tactic.blocks)
        code.pdl_wait()
        step, offset = (tactic.consumers, consumer) if self.is_ping_pong else (1, 0)
        with code.loop(ceil_divide(count - offset, step)) as turn:
            number = turn * step + offset
            origin, batch, column = self.tiling.place(first + number * tactic.blocks)
            origin = self._box_origin(origin, consumer)
            parts = self.epilogue.start(consumer, turn, origin, batch, column, reads_ahead)
            if self.turns:
                self.turns.wait(consumer, turn + consumer)
            sums = [code.accumulator(*shape, self.math) for _ in tactic.strips]
            row_sums = SharedRowSums(code, rows, self.math) if self.gemm.row_sums else None
            self._main_loop(consumer, number * self.k_tiles, sums, row_sums)
            if self.turns:
                self.turns.arrive(1 - consumer)
            code.wgmma_wait(sums)
            self._release((number + 1) * self.k_tiles)
            sums = [code.variable(each.transposed()) if tactic.swap_ab else each for each in sums]
            self.epilogue.finish(consumer, turn, origin, column, parts, sums, row_sums.columns() if row_sums else [])
        code.store_wait()

    def _main_loop(
        self, consumer: int, first_iteration: Extent, sums: list[Tile], row_sums: SharedRowSums | None
    ) -> None:
        """Sums a tile over K, and leaves its last products running."""
        with self.code.loop(self.k_tiles) as k_tile:
            iteration = first_iteration + k_tile
            a = self.a[consumer % self.readers][self.pipeline.stage(iteration)]
            self._multiply(a, iteration, k_tile, sums)
            if row_sums:
                row_sums.add(a)

    def _multiply(self, a: SharedTile, iteration: Extent, step: Extent, sums: list[Tile]) -> None:
        """Starts one step's products, and then waits for those of the step before."""
        code = self.code
        self.pipeline.wait(iteration)
        for weights, accumulator in zip(self._weights_in(self.pipeline.stage(iteration)), sums, strict=True):
            operands = a.as_matrix(), weights
            left, right = reversed(operands) if self.tactic.swap_ab else operands
            code.wgmma(left, right.transposed(), accumulator)
        code.wgmma_wait(sums, pending=len(sums))
        if step != 0:
            self._release(iteration, Tile(f"{code.index(step)} > 0", BOOL))

    def _release(self, ended: Extent, when: Tile | None = None) -> None:
        """Gives the producer back what the last of the `ended` iterations read."""
        self.pipeline.release(ended + self.tactic.num_stages - 1, when)
