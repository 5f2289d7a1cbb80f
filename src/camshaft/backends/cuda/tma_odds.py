"""How likely the GEMMs that use TMA are to beat those that load through pointers, which need then not be timed."""

from camshaft.backends.cuda.tma_tiling import as_tma_gemm
from camshaft.backends.gemm_problem import gemm_of
from camshaft.backends.tactic import TacticContext
from camshaft.ir.layer import Layer
from camshaft.ir.scalars import HALF_TYPES

LARGE_LAYER = 8192  # outputs for each SM; a smaller layer may need split-K to fill the GPU
LEAST_M, LEAST_N, LEAST_K = 128, 32, 256  # below which tiles are part empty, or the epilogue takes most of the time
SHORTEST_K_TILE = 32  # TMA pads each tap to whole K tiles, while pointers run on into the next tap


def favours_tma(layer: Layer, context: TacticContext) -> bool:
    gemm = as_tma_gemm(layer, context.target)
    return gemm is not None and context.hint(gemm.m * gemm.n * gemm.batch) > LARGE_LAYER * context.target.units


def is_best_by_tma(layer: Layer, context: TacticContext) -> bool:
    if not favours_tma(layer, context) or (gemm := gemm_of(layer)).x.dtype not in HALF_TYPES:
        return False
    m, n, k = map(context.hint, (gemm.m, gemm.n, gemm.k))
    return m >= LEAST_M and n >= LEAST_N and k * gemm.taps >= LEAST_K and (gemm.taps == 1 or k % SHORTEST_K_TILE == 0)
