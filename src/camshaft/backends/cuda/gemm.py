"""Implicit GEMM, for matrix products and convolutions, with operands loaded through pointers."""

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from camshaft.backends.cuda.gemm_parts import RowSums, epilogue, pack_k_major, start_epilogue_loads, tiles_overhang
from camshaft.backends.cuda.tensor_cores import Math, TensorCoreTactic, dot
from camshaft.backends.cuda.tile import (
    COLUMN,
    ROW,
    Orientation,
    Tile,
    arange,
    elementwise,
    next_power_of_two,
    strided_offsets,
    where,
    zeros,
)
from camshaft.backends.cuda.tma_odds import is_best_by_tma
from camshaft.backends.cuda.writer import BYPASS_L1, CACHE_LINE_BYTES, COUNTERS, WORKSPACE, CudaWriter, pointer_to
from camshaft.backends.gemm_problem import GemmProblem, gemm_of
from camshaft.backends.tactic import Code, TacticContext
from camshaft.ir.extents import Extent, Shape, ceil_divide
from camshaft.ir.indexing import concrete, round_up, unflatten
from camshaft.ir.layer import Layer
from camshaft.ir.scalars import INT32, TRUE, Scalar, within
from camshaft.program.target import Feature, Target

MAX_PREFETCHED_LINES = 2048
SMALL_TILE = 1024  # outputs for each warp


@dataclass(frozen=True)
class Gemm(TensorCoreTactic):
    """A thread block computes `block_m` by `block_n` outputs, `block_k` of the sum at a time.

    With split-K, `split_k` blocks share the sum of one tile.
    """

    block_m: int
    block_n: int
    block_k: int
    num_warps: int
    num_stages: int
    math: Math = Math.FP16
    split_k: int = 1
    prefetch: bool = False  # whether the block's weights are fetched into L2 before the PDL wait

    def generate(self, layer: Layer, target: Target) -> Code:
        return PointerGemmGenerator(self, gemm_of(layer), CudaWriter(layer, target)).write()

    def pack(self, layer: Layer, target: Target, weights: np.ndarray) -> np.ndarray:
        gemm = gemm_of(layer)
        return pack_k_major(gemm, weights, self.block_n, self.block_k, self.split_k, has_flat_k(gemm, self.block_k))

    def pads_weights(self, layer: Layer) -> bool:
        return tiles_overhang(gemm_of(layer), self.block_n, self.block_k * self.split_k)

    def is_outclassed(self, layer: Layer, context: TacticContext) -> bool:
        return is_best_by_tma(layer, context)


class PointerGemmGenerator:
    def __init__(self, tactic: Gemm, gemm: GemmProblem, code: CudaWriter, copies: int = 1) -> None:
        """Each tile is computed by `copies` thread blocks, for an epilogue that shares out further work."""
        self.tactic, self.gemm, self.code = tactic, gemm, code
        m_tiles, n_tiles = ceil_divide(gemm.m, tactic.block_m), ceil_divide(gemm.n, tactic.block_n)
        self.tiles = gemm.batch * m_tiles * n_tiles * copies
        self.pid = code.tile_number(self.tiles * tactic.split_k)
        if gemm.taps > 1:  # the phases of a transposed convolution read the same input, so they run together
            grid = (m_tiles, gemm.batch, n_tiles, copies, tactic.split_k)
            m_tile, self.batch, n_tile, self.copy, self.split = code.coordinates(self.pid, grid)
        else:
            grid = (gemm.batch, m_tiles, n_tiles, copies, tactic.split_k)
            self.batch, m_tile, n_tile, self.copy, self.split = code.coordinates(self.pid, grid)
        self.rows = code.arange(m_tile * tactic.block_m, tactic.block_m, gemm.m, COLUMN)
        self.width = tactic.block_n // gemm.halves  # of the tile in the result
        self.columns = code.arange(n_tile * self.width, self.width, gemm.result_n, ROW)

        self.iterations = ceil_divide(k_tile_count(gemm, tactic.block_k), tactic.split_k)
        self.padded_k = self.iterations * tactic.split_k * tactic.block_k
        panel = (self.batch * n_tiles + n_tile) * tactic.block_n * self.padded_k
        self.first_weight = panel + self.split * self.iterations * tactic.block_k  # in the packed weights
        self.row_sums = RowSums(code, tactic.block_m, tactic.block_k) if gemm.row_sums else None

    def write(self) -> Code:
        tactic, code = self.tactic, self.code
        if tactic.prefetch:
            self._prefetch_weights()
        self._read_ahead(constants=True)
        code.pdl_wait()
        self._read_ahead(constants=False)
        accumulator = self._main_loop()
        if self.gemm.blocks:
            self._resum_blocks(accumulator, *self.gemm.blocks)
        if tactic.split_k == 1:
            self._store(accumulator)
            return code.finish(self.tiles, tactic.num_warps, tactic.num_stages)
        with self._split_k_reduction(accumulator) as total:
            self._store(total)
        grid = self.tiles * tactic.split_k
        workspace = grid * math.prod(accumulator.shape) * accumulator.dtype.itemsize
        return code.finish(grid, tactic.num_warps, tactic.num_stages, workspace, counters=self.tiles)

    def _read_ahead(self, constants: bool) -> None:
        """Starts the epilogue's loads ahead of the main loop, if the tile is small enough to leave them registers."""
        tactic, gemm, row = self.tactic, self.gemm, unflatten(self.rows, self.gemm.m_shape)
        if tactic.block_m * tactic.block_n <= SMALL_TILE * tactic.num_warps and self.code.target.has(Feature.PDL):
            start_epilogue_loads(self.code, gemm, row, self.batch, self.columns, constants)

    def _resum_blocks(self, accumulator: Tile, inputs: int, outputs: int) -> None:
        """A NaN may have come through the zeros around the weights' blocks. Each block is then summed alone."""
        code, has_nan = self.code, f"tl.max(({accumulator} != {accumulator}).to(tl.int32)) > 0"
        with code.block(f"if {has_nan}"), code.loop(self.gemm.n // outputs) as block:
            sums = self._main_loop(lambda channel: within([channel - block * inputs], [inputs]), "num_stages=1")
            is_own = code.value(within([self.columns - block * outputs], [outputs]))
            code.assign(accumulator, where(is_own, sums, accumulator))

    def _main_loop(self, reads: Callable[[Extent], Scalar] = lambda channel: TRUE, options: str = "") -> Tile:
        """Sums this block's part of K, over the channels that it `reads`, and returns the accumulator."""
        tactic, code = self.tactic, self.code
        accumulator = code.variable(zeros((tactic.block_m, tactic.block_n), tactic.math.accumulator_type), "acc")
        with code.loop(self.iterations, options=options) as iteration:
            k_tile = self.split * self.iterations + iteration
            a = self._load_a(k_tile, reads)
            b = self._load_b(k_tile) if code.layer.weights is None else self._load_packed_b(iteration)
            code.assign(accumulator, dot(code, a, b, accumulator, tactic.math, self.iterations * tactic.block_k))
            if self.row_sums:
                self.row_sums.add(a, accumulator)
        return accumulator

    def _k_range(self, k_tile: Extent, orientation: Orientation) -> tuple[Extent, Shape, Extent]:
        """The block of positions in a K tile, and their tap and channel."""
        gemm, code, block_k = self.gemm, self.code, self.tactic.block_k
        has_spare_tiles = k_tile_count(gemm, block_k) % self.tactic.split_k != 0
        if has_flat_k(gemm, block_k):
            k = code.arange(k_tile * block_k, block_k, gemm.taps * gemm.k, orientation, masked=has_spare_tiles or None)
            if gemm.k_stride == 1:
                *tap, channel = unflatten(k, (*gemm.filter_shape, gemm.k))
            else:
                channel, *tap = unflatten(k, (gemm.k, *gemm.filter_shape))
        else:
            assert not has_spare_tiles
            *tap, channel_tile = unflatten(k_tile, (*gemm.filter_shape, ceil_divide(gemm.k, block_k)))
            k = channel = code.arange(channel_tile * block_k, block_k, gemm.k, orientation)
        return k, tuple(tap), channel

    def _load_a(self, k_tile: Extent, reads: Callable[[Extent], Scalar]) -> Tile:
        """Gathers a tile of the input, as im2col would lay it out."""
        gemm, (k, tap, channel) = self.gemm, self._k_range(k_tile, ROW)
        start, in_bounds = gemm.input_address(self.rows, self.batch, tap)
        shape = (self.tactic.block_m, self.tactic.block_k)
        return self.code.load_tile(
            gemm.x, start + channel * gemm.k_stride, [self.rows, k], shape, in_bounds & reads(channel)
        )

    def _load_b(self, k_tile: Extent) -> Tile:
        """Loads a tile of a right operand that is no constant."""
        gemm, (k, tap, channel) = self.gemm, self._k_range(k_tile, COLUMN)
        address = gemm.weight_address(self.batch, tap, channel, self.columns)
        return self.code.load_tile(gemm.weights, address, [k, self.columns], (self.tactic.block_k, self.tactic.block_n))

    def _load_packed_b(self, iteration: Extent) -> Tile:
        tactic, code = self.tactic, self.code
        (padded_k,) = concrete([self.padded_k])
        start = pointer_to(self.gemm.weights) + code.index(self.first_weight + iteration * tactic.block_k)
        return code.let((start + strided_offsets((tactic.block_k, tactic.block_n), (1, padded_k))).load())

    def _prefetch_weights(self) -> None:
        """Fetches the first cache lines of each of the block's columns of weights into L2."""
        code, block_n = self.code, self.tactic.block_n
        padded_k, length = concrete([self.padded_k, self.iterations * self.tactic.block_k])
        per_line = CACHE_LINE_BYTES // self.gemm.weights.dtype.itemsize
        lines = min(-(-length // per_line), MAX_PREFETCHED_LINES // block_n) * block_n
        start = pointer_to(self.gemm.weights) + code.index(self.first_weight)
        numbers = arange(next_power_of_two(lines))
        line = code.variable(elementwise(f"tl.minimum({numbers}, {lines - 1})", INT32, numbers), "line")
        offsets = elementwise(f"({line} % {block_n} * {padded_k} + {line} // {block_n} * {per_line})", INT32, line)
        code.prefetch(start + offsets)

    @contextlib.contextmanager
    def _split_k_reduction(self, partial: Tile) -> Iterator[Tile]:
        """Stores this block's partial sums. The body runs in the last block to arrive, and is given the total.

        The partial sums are always added in the same order, so the result is deterministic.
        """
        code, split_k, size = self.code, self.tactic.split_k, math.prod(partial.shape)
        tile, split = code.index(self.pid // split_k), code.index(self.split)
        offsets = code.variable(strided_offsets(partial.shape, (partial.shape[1], 1)), "offsets")
        start = WORKSPACE.to(partial.dtype) + Tile(f"{tile} * {split_k * size}", INT32)
        partials = code.variable(start + offsets, "partials")
        code.store(partials + Tile(f"{split} * {size}", INT32), partial, options=BYPASS_L1)
        code.barrier()
        with code.block(f"if tl.atomic_add({COUNTERS + tile}, 1) == {split_k - 1}"):
            code.store(COUNTERS + tile, code.index(0))
            loads = [(partials + number * size).load(options=BYPASS_L1) for number in range(split_k)]
            yield code.variable(elementwise(" + ".join(map(str, loads)), partial.dtype, *loads), "total")

    def _store(self, accumulator: Tile) -> None:
        row = unflatten(self.rows, self.gemm.m_shape)
        row_sums = self.row_sums.columns() if self.row_sums else []
        output = epilogue(self.code, self.gemm, accumulator, row, self.batch, self.columns, row_sums)
        ranges, shape = [self.rows, self.columns], (self.tactic.block_m, self.width)
        self.code.store_result(output.address, output.values, ranges, shape, output.guard)


def has_flat_k(gemm: GemmProblem, block_k: int) -> bool:
    """Whether K tiles run on from one tap into the next, because padding each tap would waste too much."""
    if gemm.taps == 1:
        return True
    (channels,) = concrete([gemm.k])
    return round_up(channels, block_k) > 1.15 * channels


def k_tile_count(gemm: GemmProblem, block_k: int) -> Extent:
    if has_flat_k(gemm, block_k):
        return ceil_divide(gemm.taps * gemm.k, block_k)
    return gemm.taps * ceil_divide(gemm.k, block_k)
