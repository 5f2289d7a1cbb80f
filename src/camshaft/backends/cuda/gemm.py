"""Implicit GEMM, for matrix products and convolutions, with operands loaded through pointers."""

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from camshaft.backends.cuda.gemm_parts import RowSums, epilogue, pack_k_major, tiles_overhang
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
from camshaft.backends.cuda.tma_tiling import as_tma_gemm
from camshaft.backends.cuda.writer import BYPASS_L1, CACHE_LINE_BYTES, COUNTERS, WORKSPACE, CudaWriter, pointer_to
from camshaft.backends.gemm_problem import GemmProblem, as_gemm, gemm_of
from camshaft.backends.tactic import Code, Tactic, TacticContext, ranked
from camshaft.ir.extents import Extent, Shape, bounds, ceil_divide
from camshaft.ir.indexing import concrete, round_up, unflatten
from camshaft.ir.layer import Layer
from camshaft.ir.scalars import INT8, INT32, TRUE, Scalar, within
from camshaft.program.target import Feature, Target

MAX_PREFETCHED_LINES = 2048
LARGE_LAYER = 8192  # outputs for each SM, from which these tactics seldom beat those that use TMA
SMALL_TILE = 1024  # outputs for each warp
MAX_SPLIT_K_OUTPUTS = 1 << 23  # each split keeps a partial sum of 4 bytes for every output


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
        return _Generator(self, gemm_of(layer), CudaWriter(layer, target)).write()

    def pack(self, layer: Layer, target: Target, weights: np.ndarray) -> np.ndarray:
        gemm = gemm_of(layer)
        return pack_k_major(gemm, weights, self.block_n, self.block_k, self.split_k, _has_flat_k(gemm, self.block_k))

    def pads_weights(self, layer: Layer) -> bool:
        return tiles_overhang(gemm_of(layer), self.block_n, self.block_k * self.split_k)


class _Generator:
    def __init__(self, tactic: Gemm, gemm: GemmProblem, code: CudaWriter) -> None:
        self.tactic, self.gemm, self.code = tactic, gemm, code
        m_tiles, n_tiles = ceil_divide(gemm.m, tactic.block_m), ceil_divide(gemm.n, tactic.block_n)
        self.tiles = gemm.batch * m_tiles * n_tiles
        self.pid = code.program_id(self.tiles * tactic.split_k)
        if gemm.taps > 1:  # the phases of a transposed convolution read the same input, so they run together
            grid = (m_tiles, gemm.batch, n_tiles, tactic.split_k)
            m_tile, self.batch, n_tile, self.split = code.coordinates(self.pid, grid)
        else:
            grid = (gemm.batch, m_tiles, n_tiles, tactic.split_k)
            self.batch, m_tile, n_tile, self.split = code.coordinates(self.pid, grid)
        self.rows = code.arange(m_tile * tactic.block_m, tactic.block_m, gemm.m, COLUMN)
        self.width = tactic.block_n // gemm.halves  # of the tile in the result
        self.columns = code.arange(n_tile * self.width, self.width, gemm.result_n, ROW)

        self.iterations = ceil_divide(_k_tiles(gemm, tactic.block_k), tactic.split_k)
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
            with self.code.guarded(gemm.output_guard(row, self.batch)):
                self.code.read_ahead(gemm.epilogue, gemm.output_element(row, self.batch, self.columns)[0], constants)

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
        has_spare_tiles = _k_tiles(gemm, block_k) % self.tactic.split_k != 0
        if _has_flat_k(gemm, block_k):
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


def _has_flat_k(gemm: GemmProblem, block_k: int) -> bool:
    """Whether K tiles run on from one tap into the next, because padding each tap would waste too much."""
    if gemm.taps == 1:
        return True
    (channels,) = concrete([gemm.k])
    return round_up(channels, block_k) > 1.15 * channels


def _k_tiles(gemm: GemmProblem, block_k: int) -> Extent:
    if _has_flat_k(gemm, block_k):
        return ceil_divide(gemm.taps * gemm.k, block_k)
    return gemm.taps * ceil_divide(gemm.k, block_k)


# block_m, block_n, block_k for FP16, num_warps, num_stages
CONFIGS = [
    (16, 16, 256, 2, 4), (16, 32, 128, 4, 4), (16, 64, 128, 4, 4), (32, 32, 128, 4, 4), (32, 64, 64, 4, 4),
    (64, 16, 128, 4, 5), (64, 32, 128, 4, 5), (64, 32, 64, 4, 6), (64, 64, 128, 4, 4), (64, 64, 64, 4, 5),
    (64, 128, 64, 4, 4), (128, 16, 64, 4, 3), (128, 32, 64, 4, 3), (128, 64, 64, 4, 3), (128, 64, 32, 4, 4),
    (128, 128, 64, 8, 3), (128, 128, 32, 4, 4), (256, 64, 64, 8, 3), (128, 256, 64, 8, 3),
]  # fmt: skip
# Without tensor cores, a K tile is unrolled, so it is as short as can be whatever these say.
CUDA_CORE_CONFIGS = [
    (16, 32, 0, 2, 1), (16, 64, 0, 4, 1), (32, 32, 0, 2, 1), (32, 64, 0, 4, 1), (64, 32, 0, 4, 1), (128, 16, 0, 4, 1),
    (64, 64, 0, 4, 1), (128, 32, 0, 4, 1), (128, 64, 0, 8, 1), (64, 128, 0, 8, 1),
]  # fmt: skip


def offer(layer: Layer, context: TacticContext) -> list[Tactic]:
    gemm = as_gemm(layer)
    if gemm is None or (gemm.is_int8 and not context.target.has(Feature.DP4A)):
        return []
    target, total_k = context.target, gemm.taps * context.hint(gemm.k)
    arithmetic = Math.of((gemm.x if gemm.is_int8 else gemm.weights).dtype, target, context.precision)
    if gemm.is_exact and arithmetic is Math.TF32X3:
        arithmetic = Math.FP32  # the two halves of an operand keep only 22 of its 24 bits
    configs = CONFIGS if arithmetic.has_tensor_cores(target) else CUDA_CORE_CONFIGS
    costs: dict[Gemm, float] = {}
    for block_m, block_n, fp16_block_k, num_warps, max_stages in configs:
        block_k = max(_block_k(gemm, fp16_block_k, arithmetic, total_k), arithmetic.shortest_k(target))
        k_tiles = context.hint(_k_tiles(gemm, block_k))
        prefetch = layer.weights is not None and context.hint(gemm.m) <= 8 * block_m and total_k >= 256
        for split_k in _split_k_choices(gemm, block_m * block_n, block_k, k_tiles):
            num_stages = min(max_stages, -(-k_tiles // split_k) + 1) if target.has(Feature.ASYNC_COPY) else 1
            tactic = Gemm(block_m, block_n, block_k, num_warps, num_stages, arithmetic, split_k, prefetch)
            costs[tactic] = _estimated_cycles(tactic, gemm, k_tiles, context)
    smallest = Gemm(32, 32, max(arithmetic.shortest_k(target), 32), 4, 1, arithmetic)  # fits any GPU
    costs.pop(smallest, None)
    tactics = ranked(costs, lambda tactic: (tactic.block_m, tactic.block_n))
    is_large = context.hint(gemm.m * gemm.n * gemm.batch) > LARGE_LAYER * target.units
    return [*tactics[: 2 if is_large and as_tma_gemm(layer, target) else None], smallest]


def _block_k(gemm: GemmProblem, fp16_block_k: int, arithmetic: Math, total_k: int) -> int:
    """A K tile of as many bytes as the one for FP16, within what the layer has."""
    block_k = fp16_block_k * 2 // arithmetic.itemsize
    if arithmetic.itemsize == 1:  # finding the tap of each element costs more than multiplying it, so stay within a tap
        shorter = (block_k, block_k // 2, block_k // 4)
        block_k = next((size for size in shorter if size >= 64 and not _has_flat_k(gemm, size)), block_k)
    if gemm.k_stride != 1:
        block_k = min(block_k, 32)
    if isinstance(gemm.k, int):
        block_k = min(block_k, next_power_of_two(total_k))
    return block_k


def _split_k_choices(gemm: GemmProblem, tile_size: int, block_k: int, k_tiles: int) -> list[int]:
    _, most_outputs = bounds(gemm.m * gemm.n * gemm.batch)
    if not isinstance(gemm.k, int) or most_outputs > MAX_SPLIT_K_OUTPUTS or gemm.row_sums:
        return [1]
    worthwhile = [n for n in (2, 3, 4, 6, 8) if k_tiles >= 3 * n and tile_size * n <= 16384]
    return [1, *(n for n in worthwhile if k_tiles % n == 0 or _has_flat_k(gemm, block_k))]


def _estimated_cycles(tactic: Gemm, gemm: GemmProblem, k_tiles: int, context: TacticContext) -> float:
    """A rough cost model of an SM. It only has to get the winner into the first few."""
    target, itemsize = context.target, tactic.math.itemsize
    is_tf32x3, is_split = tactic.math is Math.TF32X3, tactic.split_k > 1
    tile_size = tactic.block_m * tactic.block_n
    stage_bytes = (tactic.block_m + tactic.block_n) * tactic.block_k * itemsize
    shared_bytes = stage_bytes * tactic.num_stages
    if shared_bytes > target.shared_bytes * (0.5 if is_tf32x3 else 1):
        return math.inf

    m, n, batch = map(context.hint, (gemm.m, gemm.n, gemm.batch))
    blocks = batch * -(-m // tactic.block_m) * -(-n // tactic.block_n) * tactic.split_k
    blocks_per_sm = -(-blocks // target.units)
    threads = 32 * tactic.num_warps
    registers = (tile_size // threads + 56) * threads
    occupancy = max(min(target.shared_bytes // shared_bytes, 65536 // registers, blocks_per_sm), 1)
    waves = -(-blocks_per_sm // occupancy)

    gather = tactic.block_m * tactic.block_k / 10 if gemm.k_stride != 1 else 0
    math_cycles = 2 * tile_size * tactic.block_k / _flops_per_cycle(tactic, target)
    per_iteration = max(math_cycles, stage_bytes / 40) + gather + 20
    iterations = -(-k_tiles // tactic.split_k)
    block_work = iterations * per_iteration + tile_size / 12 + 800 * is_split
    reduction = 4000 + tile_size * tactic.split_k / 4 if is_split else 0
    load_latency = 700 / max(tactic.num_stages - 1, 1)
    block_latency = iterations * max(per_iteration, load_latency) + tile_size / 6 + 1500 + reduction
    return max(blocks_per_sm * block_work + 1500, waves * block_latency) + 0.1 * blocks_per_sm * block_work


def _flops_per_cycle(tactic: Gemm, target: Target) -> float:
    if not tactic.math.has_tensor_cores(target):
        outputs_per_thread = tactic.block_m * tactic.block_n / (32 * tactic.num_warps)
        peak = 256 * (4 if tactic.math.operand_type == INT8 else 1)
        return peak / (1 + 2 / math.sqrt(outputs_per_thread))  # a thread loads a row and a column for its FMAs
    in_fp16 = (3600 if tactic.block_m >= 64 else 2000) if target.has(Feature.AMPERE_MMA) else 1024
    return in_fp16 / (6 if tactic.math is Math.TF32X3 else tactic.math.itemsize / 2)
