"""A GEMM whose epilogue normalises its rows."""

from dataclasses import dataclass

import numpy as np

from camshaft.backends.cuda import ws_gemm_norm
from camshaft.backends.cuda.gemm import Gemm, PointerGemmGenerator
from camshaft.backends.cuda.gemm_offers import ranked_gemms
from camshaft.backends.cuda.gemm_parts import epilogue, gemm_before_norm, row_moments
from camshaft.backends.cuda.tensor_cores import Math
from camshaft.backends.cuda.tile import Tile, next_power_of_two
from camshaft.backends.cuda.writer import CudaWriter
from camshaft.backends.gemm_problem import gemm_of
from camshaft.backends.reads import with_reads
from camshaft.backends.tactic import Code, Tactic, TacticContext
from camshaft.ir.indexing import unflatten
from camshaft.ir.layer import Layer
from camshaft.ir.primitives import GemmNorm
from camshaft.program.target import Target

NARROWEST = 16  # of a dot
MOST_TIMED = 2
LARGEST_TILE = 4096  # outputs for each warp
CONFIGS = [(16, 128, 4, 3), (16, 64, 4, 4), (32, 64, 4, 4), (64, 64, 4, 3), (64, 32, 8, 4)]  # as `Gemm`'s, less block_n


@dataclass(frozen=True)
class WholeRowGemm(Gemm):
    """Its tiles are as wide as the result."""

    def generate(self, layer: Layer, target: Target) -> Code:
        return _Generator(self, gemm_of(gemm_before_norm(layer)), CudaWriter(layer, target)).write()

    def pack(self, layer: Layer, target: Target, weights: np.ndarray) -> np.ndarray:
        return super().pack(gemm_before_norm(layer), target, weights)

    def pads_weights(self, layer: Layer) -> bool:
        return super().pads_weights(gemm_before_norm(layer))


class _Generator(PointerGemmGenerator):
    def _store(self, accumulator: Tile) -> None:
        code, op, row = self.code, self.code.layer.op, unflatten(self.rows, self.gemm.m_shape)
        assert isinstance(op, GemmNorm)
        x = epilogue(code, self.gemm, accumulator, row, 0, self.columns).values
        at, address = self.gemm.output_element(row, 0, self.columns)
        values = code.value(with_reads(op.body), at, [x, *row_moments(code, [x], [self.columns])])
        code.store_result(address, values, [self.rows, self.columns], accumulator.shape)


def offer(layer: Layer, context: TacticContext) -> list[Tactic]:
    """Hopper's tactics, then those whose tiles have whole rows, and last the plainest of these."""
    if not isinstance(layer.op, GemmNorm):
        return []
    gemm = gemm_of(gemm_before_norm(layer))
    width, arithmetic = max(next_power_of_two(context.hint(gemm.n)), NARROWEST), Math.of(gemm.x.dtype, context.target)
    configs = [(m, width, k, warps, stages) for m, k, warps, stages in CONFIGS if m * width <= LARGEST_TILE * warps]
    plainest = Gemm(NARROWEST, width, NARROWEST, 4, 1, arithmetic)
    gemms = [*ranked_gemms(gemm, configs, arithmetic, context)[:MOST_TIMED], plainest]
    return [*ws_gemm_norm.offer(layer, context), *(WholeRowGemm(**vars(each)) for each in gemms)]
