"""GEMMs and convolutions that multiply in 16 bits on the vector unit: BF16 with AVX512-BF16, and FP16 on Arm.

Either does twice as many products in an instruction as FP32 does, and reads half as many bytes of weights.
"""

from dataclasses import dataclass

import numpy as np

from camshaft.backends.cpu.memory import Pointer
from camshaft.backends.cpu.microkernel import Bf16Microkernel, Microkernel, PanelPrefetch, microkernel_shapes, packed_b
from camshaft.backends.cpu.staged_gemm import StagedGemm, StagedGenerator, TilePosition, blockings, can_stage, in_panels
from camshaft.backends.cpu.staged_rows import Microtile
from camshaft.backends.cpu.writer import CpuWriter
from camshaft.backends.gemm_problem import as_gemm, gemm_of
from camshaft.backends.tactic import Code, Tactic, TacticContext
from camshaft.ir.extents import Extent
from camshaft.ir.layer import Layer
from camshaft.ir.scalars import BFLOAT16, FLOAT16, FLOAT32
from camshaft.program.target import Feature, Target

FP16_TERMS = 32  # the most that are summed in FP16 before the sum moves to FP32
FEWEST_AMX_ROWS = 16  # with fewer, the vector unit may beat the matrix unit


@dataclass(frozen=True, kw_only=True)
class HalfGemm(StagedGemm):
    tile_m: int
    vectors: int
    math: str  # `fp16` or `bf16`

    def generate(self, layer: Layer, target: Target) -> Code:
        generator = _Fp16Generator if self.math == "fp16" else _Bf16Generator
        tile = _tile(self.math, self.tile_m, self.vectors, target)
        return generator(self, tile, gemm_of(layer), CpuWriter(layer, target)).write()

    def precision(self, layer: Layer) -> str:
        return self.math

    def pack(self, layer: Layer, target: Target, weights: np.ndarray) -> np.ndarray:
        tile = _tile(self.math, self.tile_m, self.vectors, target)
        return in_panels(gemm_of(layer), weights, tile, tile.dtype, per_step=2 if self.math == "bf16" else 1)


def _tile(math: str, rows: int, vectors: int, target: Target) -> Microtile:
    if math == "fp16":
        return Microtile(rows, vectors * 2 * target.lanes, 2 * target.lanes, FLOAT16)
    return Microtile(rows, vectors * target.lanes, 2, BFLOAT16)


class _Bf16Generator(StagedGenerator):
    def compute(self, at: TilePosition, m_tile: Extent) -> None:
        code, tile, panel = self.code, self.tile, self.weights(at).of(FLOAT32)
        prefetch = PanelPrefetch.for_tile(panel, tile.n, self.padded_k // 2, m_tile, self.tactic.m_tiles)
        kernel = Bf16Microkernel(code, tile.m, tile.n // code.lanes)
        for rows, first_k in self.runs(at, m_tile):
            words, load_b = [row.of(FLOAT32) for row in rows], packed_b(panel + first_k // 2 * tile.n, tile.n)
            ahead = prefetch.after(first_k // 2) if self.tactic.weight_stationary else None
            kernel.multiply(self.rows.run_length // 2, words, load_b, prefetch=ahead)
        kernel.store(self.sums, tile.n)
        self.epilogue(at)


class _Fp16Microkernel(Microkernel):
    dtype = FLOAT16

    def add_to(self, sums: Pointer, pitch: int) -> None:
        """Adds the accumulators to a matrix of FP32 in memory."""
        code = self.code
        for row, accumulators in enumerate(self.accumulators):
            for vector, accumulator in enumerate(accumulators):
                at = sums + (row * pitch + vector * self.lanes)
                at.set(at.unaligned(FLOAT32, self.lanes) + code.convert("fpext", accumulator.get(), FLOAT32))


class _Fp16Generator(StagedGenerator):
    """Arm's FMLAL would sum in FP32 at once, but it is no faster than FP32, and few boards have it."""

    def compute(self, at: TilePosition, m_tile: Extent) -> None:
        code, tile, panel = self.code, self.tile, self.weights(at).of(FLOAT16)
        code.require(Feature.ARM_FP16)
        prefetch = PanelPrefetch.for_tile(panel.of(FLOAT32), tile.n // 2, self.padded_k, m_tile, self.tactic.m_tiles)
        for start in range(0, tile.m * tile.n, code.lanes):
            (self.sums + start).store(code.zeros())
        for rows, first_k in self.runs(at, m_tile):
            for k, terms in code.panels(self.rows.run_length, FP16_TERMS):
                kernel = _Fp16Microkernel(code, tile.m, tile.n // (2 * code.lanes))
                halves, load_b = [row.of(FLOAT16) + k for row in rows], packed_b(panel + (first_k + k) * tile.n, tile.n)
                ahead = prefetch.after(first_k + k) if self.tactic.weight_stationary else None
                kernel.multiply(terms, halves, load_b, prefetch=ahead)
                kernel.add_to(self.sums, tile.n)
        self.epilogue(at)


def offer(layer: Layer, context: TacticContext) -> list[Tactic]:
    gemm, target, math = as_gemm(layer), context.target, context.precision
    is_available = {"fp16": target.has(Feature.ARM_FP16), "bf16": target.has(Feature.AVX512_BF16)}.get(math)
    if gemm is None or not is_available or gemm.x.dtype != FLOAT32 or layer.weights is None:
        return []
    m, n, k = map(context.hint, (gemm.m, gemm.n, gemm.k))
    if n < 8 or k < 8 or not can_stage(gemm) or (target.has(Feature.AMX) and m >= FEWEST_AMX_ROWS):
        return []
    if not isinstance(gemm.m, int):
        m = max(m, 6)  # the engine will meet other sizes too
    ranks = []
    for shape_rank, (rows, vectors) in enumerate(_shapes(target, m, n, math)[:2]):
        for blocking_rank, blocking in enumerate(blockings(gemm, _tile(math, rows, vectors, target), context)):
            ranks.append(
                (blocking_rank + 1.5 * shape_rank, HalfGemm(**blocking, tile_m=rows, vectors=vectors, math=math))
            )
    return [tactic for _, tactic in sorted(ranks, key=lambda pair: pair[0])]


def _shapes(target: Target, m: int, n: int, math: str) -> list[tuple[int, int]]:
    """The last panel is padded, so those shapes come first whose panels waste less than an eighth."""
    n_vectors = -(-n // _tile(math, 1, 1, target).n)
    return sorted(microkernel_shapes(target, m, n_vectors), key=lambda shape: -n_vectors % shape[1] * 8 > n_vectors)
