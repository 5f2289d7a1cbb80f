"""The GEMMs through pointers that are worth timing for a layer, by a rough cost model."""

import math
from collections.abc import Iterable

from camshaft.backends.cuda.gemm import Gemm, has_flat_k, k_tile_count
from camshaft.backends.cuda.tensor_cores import Math
from camshaft.backends.cuda.tile import next_power_of_two
from camshaft.backends.cuda.tma_odds import favours_tma
from camshaft.backends.gemm_problem import GemmProblem, as_gemm
from camshaft.backends.tactic import Tactic, TacticContext, ranked
from camshaft.ir.extents import bounds
from camshaft.ir.layer import Layer
from camshaft.ir.scalars import INT8
from camshaft.program.target import Feature, Target

MAX_SPLIT_K_OUTPUTS = 1 << 23  # each split keeps a partial sum of 4 bytes for every output
_Config = tuple[int, int, int, int, int]  # block_m, block_n, block_k for FP16, num_warps, num_stages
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
    target = context.target
    arithmetic = Math.of((gemm.x if gemm.is_int8 else gemm.weights).dtype, target, context.precision)
    if gemm.is_exact and arithmetic is Math.TF32X3:
        arithmetic = Math.FP32  # the two halves of an operand keep only 22 of its 24 bits
    configs = CONFIGS if arithmetic.has_tensor_cores(target) else CUDA_CORE_CONFIGS
    tactics = ranked_gemms(gemm, [each for each in configs if gemm.suits_width(each[1])], arithmetic, context)
    smallest = smallest_gemm(2 * gemm.partner or 32, arithmetic, target)
    others = [tactic for tactic in tactics if tactic != smallest]
    return [*others[: 2 if favours_tma(layer, context) else None], smallest]


def ranked_gemms(gemm: GemmProblem, configs: Iterable[_Config], arithmetic: Math, context: TacticContext) -> list[Gemm]:
    """The configurations that fit, with each split of K that may pay, the most promising first."""
    target, total_k, costs = context.target, gemm.taps * context.hint(gemm.k), dict[Gemm, float]()
    for block_m, block_n, fp16_block_k, num_warps, max_stages in configs:
        block_k = max(_block_k(gemm, fp16_block_k, arithmetic, total_k), arithmetic.shortest_k(target))
        k_tiles = context.hint(k_tile_count(gemm, block_k))
        prefetch = gemm.weights.is_constant and context.hint(gemm.m) <= 8 * block_m and total_k >= 256
        for split_k in _split_k_choices(gemm, block_m * block_n, block_k, k_tiles):
            num_stages = min(max_stages, -(-k_tiles // split_k) + 1) if target.has(Feature.ASYNC_COPY) else 1
            tactic = Gemm(block_m, block_n, block_k, num_warps, num_stages, arithmetic, split_k, prefetch)
            costs[tactic] = _estimated_cycles(tactic, gemm, k_tiles, context)
    return ranked(costs, lambda tactic: (tactic.block_m, tactic.block_n))


def smallest_gemm(block_n: int, arithmetic: Math, target: Target) -> Gemm:
    """A tactic of this width that fits any GPU."""
    return Gemm(32, block_n, max(arithmetic.shortest_k(target), 32), 4, 1, arithmetic)


def _block_k(gemm: GemmProblem, fp16_block_k: int, arithmetic: Math, total_k: int) -> int:
    """A K tile of as many bytes as the one for FP16, within what the layer has."""
    block_k = fp16_block_k * 2 // arithmetic.itemsize
    if arithmetic.itemsize == 1:  # finding the tap of each element costs more than multiplying it, so stay within a tap
        shorter = (block_k, block_k // 2, block_k // 4)
        block_k = next((size for size in shorter if size >= 64 and not has_flat_k(gemm, size)), block_k)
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
    return [1, *(n for n in worthwhile if k_tiles % n == 0 or has_flat_k(gemm, block_k))]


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
