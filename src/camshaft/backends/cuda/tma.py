"""Large GEMMs and convolutions in plain Triton, whose operands come through TMA, Hopper's tensor memory accelerator."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from camshaft.backends.cuda.gemm_parts import pack_k_major, tiles_overhang
from camshaft.backends.cuda.indexing import PROGRAM_ID
from camshaft.backends.cuda.tensor_cores import Math, dot
from camshaft.backends.cuda.tensor_maps import (
    Descriptor,
    m_dimensions,
    result_layout,
)
from camshaft.backends.cuda.tile import Tile, zeros
from camshaft.backends.cuda.tma_tiling import TmaTiling, as_tma_gemm, block_k_for, box_count, box_rank, boxes_of
from camshaft.backends.cuda.writer import CudaWriter
from camshaft.backends.gemm_problem import GemmProblem, gemm_of
from camshaft.backends.tactic import Code, Tactic, TacticContext, ranked
from camshaft.ir.extents import Extent, Shape, minimum, product
from camshaft.ir.layer import Layer
from camshaft.program.target import Target

MIN_OUTPUTS_PER_SM = 2048  # smaller layers are bound by latency, where loads through pointers do better


@dataclass(frozen=True)
class TmaGemm(Tactic):
    """A tile is the rows in `box_m` by `block_n` columns, summed `block_k` at a time."""

    box_m: tuple[int, ...]
    block_n: int
    block_k: int
    num_warps: int
    num_stages: int
    swap_ab: bool = False  # whether the transpose is computed, so that the rows are the tensor cores' wide side
    persistent: int = 0  # the blocks of a persistent kernel, which each loop over tiles; 0 for a block per tile

    def generate(self, layer: Layer, target: Target) -> Code:
        return _Generator(self, gemm_of(layer), CudaWriter(layer, target)).write()

    def pack(self, layer: Layer, target: Target, weights: np.ndarray) -> np.ndarray:
        return pack_k_major(gemm_of(layer), weights, self.block_n, self.block_k, split_k=1, has_flat_k=False)

    def pads_weights(self, layer: Layer) -> bool:
        return tiles_overhang(gemm_of(layer), self.block_n, self.block_k)


class _Generator:
    def __init__(self, tactic: TmaGemm, gemm: GemmProblem, code: CudaWriter) -> None:
        self.tactic, self.gemm, self.code = tactic, gemm, code
        self.tiling, self.block_m = (
            TmaTiling(code, gemm, tactic.box_m, tactic.block_n, tactic.block_k),
            math.prod(tactic.box_m),
        )
        self.a = self.tiling.input_descriptor(tactic.box_m, gemm.x.dtype)
        self.b = self.tiling.weight_descriptor(tactic.block_n)

    def write(self) -> Code:
        tactic, code, tiles = self.tactic, self.code, product(self.tiling.counts)
        code.pdl_wait()
        with self._each_tile(tiles) as tile:
            place = self.tiling.place(tile)
            accumulator = self._main_loop(*place)
            if not tactic.persistent:
                code.pdl_trigger()
            self._store(accumulator, *place)
        grid = minimum(tiles, tactic.persistent) if tactic.persistent else tiles
        return code.finish(grid, tactic.num_warps, tactic.num_stages)

    @contextlib.contextmanager
    def _each_tile(self, tiles: Extent) -> Iterator[Extent]:
        if self.tactic.persistent:
            with self.code.loop(tiles, PROGRAM_ID, self.tactic.persistent, "flatten=True") as tile:
                yield tile
        else:
            yield self.code.program_id(tiles)

    def _main_loop(self, origin: Shape, batch: Extent, column: Extent) -> Tile:
        """Sums over K for the box of rows at `origin`, and returns the accumulator as [M, N]."""
        tactic, gemm, code = self.tactic, self.gemm, self.code
        arithmetic = Math.of(gemm.x.dtype, code.target)
        shape = (tactic.block_n, self.block_m) if tactic.swap_ab else (self.block_m, tactic.block_n)
        accumulator = code.variable(zeros(shape, arithmetic.accumulator_type), "acc")
        with code.loop(self.tiling.k_tiles) as k_tile:
            a_box = self.a.load(*self.tiling.input_origin(origin, batch, k_tile))
            b_box = self.b.load(*self.tiling.weight_origin(batch, column, k_tile))
            a = code.variable(a_box.reshaped((self.block_m, tactic.block_k)), "a")
            b = code.variable(b_box, "b")
            left, right = (b, a) if tactic.swap_ab else (a, b)
            code.assign(accumulator, dot(code, left, right.transposed(), accumulator, arithmetic, gemm.taps * gemm.k))
        return accumulator.transposed() if tactic.swap_ab else accumulator

    def _store(self, accumulator: Tile, origin: Shape, batch: Extent, column: Extent) -> None:
        """Runs the epilogue and stores its outputs, through TMA if the result's layout allows."""
        tactic, gemm, code = self.tactic, self.gemm, self.code
        width = tactic.block_n // gemm.halves
        output, ranges = self.tiling.outputs(accumulator, origin, tactic.box_m, batch, column)
        if layout := result_layout(gemm):
            result = Descriptor(code, gemm.result, layout, (*tactic.box_m, width))
            result.store(output.values, *origin, column // gemm.halves)
        else:
            code.store_result(output.address, output.values, ranges, (self.block_m, width), output.guard)


# block_m, block_n, num_warps, num_stages, swap_ab, persistent blocks per SM, relative speed
CONFIGS = [
    (128, 256, 8, 3, False, 1, 0.95), (128, 128, 4, 3, False, 0, 0.92), (256, 128, 8, 3, True, 1, 0.97),
    (64, 256, 4, 2, False, 0, 0.8), (256, 64, 4, 2, True, 0, 0.85), (128, 128, 4, 4, False, 1, 0.85),
    (128, 64, 4, 3, True, 2, 0.75), (128, 64, 4, 3, False, 0, 0.7), (64, 128, 4, 4, False, 0, 0.7),
    (128, 128, 4, 3, True, 0, 0.9), (128, 64, 4, 3, True, 0, 0.7), (64, 128, 4, 4, True, 0, 0.65),
    (64, 64, 4, 5, True, 0, 0.48), (64, 64, 4, 5, False, 0, 0.5), (128, 32, 4, 3, False, 0, 0.42),
    (256, 32, 4, 2, False, 0, 0.44),
]  # fmt: skip


def offer(layer: Layer, context: TacticContext) -> list[Tactic]:
    gemm, sms = as_tma_gemm(layer, context.target), context.target.units
    if gemm is None:
        return []
    dimensions = list(map(context.hint, m_dimensions(gemm)))
    n, k, batch = map(context.hint, (gemm.n, gemm.k, gemm.batch))
    if math.prod(dimensions) * n * batch < MIN_OUTPUTS_PER_SM * sms:
        return []

    block_k = block_k_for(gemm, k)
    k_bytes = block_k * gemm.x.dtype.itemsize
    k_tiles = gemm.taps * -(-k // block_k)
    costs = {}
    for block_m, block_n, num_warps, stages, swap_ab, blocks_per_sm, speed in CONFIGS:
        box_m = min(boxes_of(gemm, block_m), key=lambda box: box_rank(dimensions, box))
        tiles, persistent = box_count(dimensions, box_m) * batch * -(-n // block_n), blocks_per_sm * sms
        if len(dimensions) > 1 and not swap_ab:
            continue  # Triton 3.6 takes a box of pixels as the left operand through registers: slow, and with a race
        if tiles > 2 * persistent:
            num_stages = min(stages + (k_bytes < 128), k_tiles + (3 if persistent else 1))
            tactic = TmaGemm(box_m, block_n, block_k, num_warps, num_stages, swap_ab, persistent)
            waves = -(-tiles // sms)
            costs[tactic] = waves * block_m * block_n * (k_tiles * k_bytes / 2 / speed + 250)
    return ranked(costs, lambda tactic: (tactic.box_m, tactic.block_n))[:4]
