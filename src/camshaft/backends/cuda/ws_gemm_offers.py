"""The warp-specialised GEMMs that are worth timing for a layer, by a model of their cycles."""

import math
from dataclasses import dataclass

from camshaft.backends.cuda.gluon import RESERVED_BYTES, WGMMA_ROWS, suits_gluon
from camshaft.backends.cuda.tensor_cores import LONGEST_FP8_SUM
from camshaft.backends.cuda.tensor_maps import ALIGNMENT, m_dimensions, result_layout
from camshaft.backends.cuda.tma_tiling import as_tma_gemm, block_k_for, box_count, box_rank, boxes_of
from camshaft.backends.cuda.ws_gemm import WarpSpecializedGemm
from camshaft.backends.gemm_problem import GemmProblem
from camshaft.backends.tactic import Tactic, TacticContext, ranked
from camshaft.ir import scalars
from camshaft.ir.layer import Layer
from camshaft.ir.scalars import FLOAT8

MOST_STAGES = 8
MOST_TIMED, WORST_TIMED = 3, 1.5  # tactics, and their estimates over the best one's
# What an SM moves in a cycle, in bytes: as operands of wgmma, from shared memory, and from L2.
SHARED_BANDWIDTH, L2_BANDWIDTH = 128, 56
BYTE_MACS = 4096  # multiplications of bytes in a cycle; 16-bit ones are half as many


@dataclass(frozen=True)
class Config:
    """A consumer's rows and columns."""

    block_m: int
    strips: tuple[int, ...]
    consumers: int
    is_ping_pong: bool = False
    swap_ab: bool = False
    blocks_per_sm: int = 1


CONFIGS = [
    *(Config(128, strips, 2, is_ping_pong=True) for strips in [(128,), (128, 32), (64, 32), (64,), (32,)]),
    *(Config(64, strips, 2, is_ping_pong=True) for strips in [(256,), (128, 64), (128,)]),
    Config(256, (64,), 2, is_ping_pong=True, swap_ab=True),
    Config(256, (32,), 2, is_ping_pong=True),
    *(Config(64, strips, 2) for strips in [(256,), (128, 64), (128,), (64, 32), (64,)]),
    *(Config(128, strips, 2) for strips in [(128,), (128, 32), (64, 32)]),
    *(Config(64, strips, 3) for strips in [(128, 64), (128,)]),
    Config(256, (64,), 2, swap_ab=True),
    *(Config(64, strips, 1, blocks_per_sm=2) for strips in [(128,), (64,), (32,), (16,)]),
]


def offer(layer: Layer, context: TacticContext) -> list[Tactic]:
    gemm = as_tma_gemm(layer, context.target)
    if gemm is None or not isinstance(gemm.k, int) or not result_layout(gemm) or not suits_gluon(layer):
        return []
    if gemm.x.dtype == FLOAT8 and gemm.taps * gemm.k > LONGEST_FP8_SUM:
        return []
    tactics = filter(None, (_tactic(config, gemm, context) for config in CONFIGS))
    costs = {tactic: _estimated_cycles(tactic, gemm, context) for tactic in tactics}
    cutoff = WORST_TIMED * min(costs.values(), default=0)
    close = {tactic: cycles for tactic, cycles in costs.items() if cycles <= cutoff}
    return ranked(close, lambda tactic: (tactic.tile_box, tactic.strips))[:MOST_TIMED]


def _tactic(config: Config, gemm: GemmProblem, context: TacticContext) -> WarpSpecializedGemm | None:
    """The configuration with its best box and as many stages as fit, or None if it does not suit the layer."""
    dimensions, block_n = list(map(context.hint, m_dimensions(gemm))), sum(config.strips)
    block_k, blocks = block_k_for(gemm, context.hint(gemm.k)), config.blocks_per_sm * context.target.units
    sharing = 1 if config.is_ping_pong else config.consumers
    stage = (sharing * config.block_m + block_n) * block_k * gemm.x.dtype.itemsize
    staging = config.consumers * config.block_m * block_n // gemm.halves * gemm.result.dtype.itemsize
    room = context.target.shared_bytes // config.blocks_per_sm - RESERVED_BYTES - staging
    stages = min(room // stage, MOST_STAGES)
    tactics = [
        WarpSpecializedGemm(box, config.strips, block_k, stages, config.consumers, blocks, along, config.swap_ab)
        for box in boxes_of(gemm, config.block_m)
        for along in ([None] if sharing == 1 else [at for at, size in enumerate(box) if size > 1])
    ]
    narrowest_store = config.strips[-1] // gemm.halves * gemm.result.dtype.itemsize
    if stages < 3 or narrowest_store < 2 * ALIGNMENT:
        return None
    return min(tactics, key=lambda tactic: box_rank(dimensions, tactic.tile_box), default=None)


def _estimated_cycles(tactic: WarpSpecializedGemm, gemm: GemmProblem, context: TacticContext) -> float:
    dimensions, block_n = list(map(context.hint, m_dimensions(gemm))), sum(tactic.strips)
    rows, tile_rows, itemsize = math.prod(tactic.box_m), math.prod(tactic.tile_box), gemm.x.dtype.itemsize
    tiles = box_count(dimensions, tactic.tile_box) * context.hint(gemm.batch) * -(-context.hint(gemm.n) // block_n)
    k_bytes = gemm.taps * -(-context.hint(gemm.k) // tactic.block_k) * tactic.block_k * itemsize

    # Each wgmma reads 64 rows of its left operand, and all of the right one.
    sides = [(width, rows) if tactic.swap_ab else (rows, width) for width in tactic.strips]
    read = sum(left // WGMMA_ROWS * (WGMMA_ROWS + right) for left, right in sides) * tile_rows // rows
    loaded = tile_rows + block_n
    limits = tile_rows * block_n / BYTE_MACS / 2, (read + loaded) / SHARED_BANDWIDTH, loaded / L2_BANDWIDTH
    main_loop = k_bytes * (max(limits) + 0.1 * sum(limits))
    instructions = sum(node.op not in ("literal", "index") for node in scalars.walk(gemm.epilogue)) + 2
    epilogue = 700 + tile_rows * block_n / gemm.halves * instructions / 100

    waves = -(-tiles // context.target.units)
    overlaps = tile_rows == rows and waves > 1  # by ping-pong, or by two blocks in an SM
    return waves * max(main_loop, (main_loop + epilogue) / 2) + epilogue if overlaps else waves * (main_loop + epilogue)
