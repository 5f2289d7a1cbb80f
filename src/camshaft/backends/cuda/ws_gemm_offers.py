"""The warp-specialised GEMMs that are worth timing for a layer, by a model of their cycles."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from camshaft.backends.cuda.gluon import RESERVED_BYTES, WGMMA_ROWS, WIDEST_SWIZZLE, suits_gluon
from camshaft.backends.cuda.tensor_cores import LONGEST_FP8_SUM
from camshaft.backends.cuda.tensor_maps import ALIGNMENT, m_dimensions, result_layout
from camshaft.backends.cuda.tma_tiling import as_tma_gemm, block_k_for, box_count, box_rank, boxes_of
from camshaft.backends.cuda.ws_epilogue import is_staged
from camshaft.backends.cuda.ws_gemm import WarpSpecializedGemm, strips_of
from camshaft.backends.cuda.ws_halo import HALO, SHORTEST_LINE, TAPS, HaloGemm, can_reuse_lines
from camshaft.backends.gemm_problem import GemmProblem
from camshaft.backends.tactic import Tactic, TacticContext, ranked
from camshaft.ir import scalars
from camshaft.ir.layer import Layer
from camshaft.ir.scalars import FLOAT8

FEWEST_STAGES, MOST_STAGES = 3, 8
MOST_TIMED, WORST_TIMED = 5, 1.3  # tactics, and their estimates over the best one's
PREFETCHED_BYTES = range(1 << 17, 1 << 24)  # of weights; fewer come with the first stages, and more would flood L2
# What an SM does in a cycle: the bytes that wgmma reads from shared memory, those from L2, and products of bytes.
SHARED_BANDWIDTH, L2_BANDWIDTH, BYTE_MACS = 128, 64, 4096
SHORTEST_STEP = 250  # cycles, of the main loop with its barriers


@dataclass(frozen=True)
class Config:
    """A consumer's rows and columns. One consumer leaves room for a second block in its SM."""

    block_m: int
    block_n: int
    consumers: int = 2
    is_cooperative: bool = False
    swap_ab: bool = False
    has_halo: bool = False
    k_factor: int = 1  # by which its K tiles are longer than a swizzled row
    fewest_waves: int = 1  # of tiles, with which it hides enough of its epilogues


CONFIGS = [
    *(Config(128, block_n) for block_n in (128, 160, 96, 64, 32)),
    Config(128, 192, fewest_waves=3),
    *(Config(64, block_n) for block_n in (192, 128)),
    Config(256, 64, swap_ab=True),
    Config(256, 32),
    *(Config(64, block_n, is_cooperative=True) for block_n in (256, 192, 64)),
    Config(128, 128, is_cooperative=True),
    *(Config(64, block_n, 3, is_cooperative=True) for block_n in (192, 128)),
    *(Config(64, block_n, 1) for block_n in (128, 64, 32, 16)),
    *(Config(64, block_n, 1, k_factor=2) for block_n in (64, 32, 16)),
    Config(256, 64, swap_ab=True, has_halo=True),
    *(Config(*tile, has_halo=True) for tile in [(256, 32), (128, 128), (128, 64), (128, 32)]),
]


def offer(layer: Layer, context: TacticContext) -> list[Tactic]:
    return [*best_of(CONFIGS, layer, context)]


def best_of(configs: Sequence[Config], layer: Layer, context: TacticContext) -> list[WarpSpecializedGemm]:
    gemm = as_tma_gemm(layer, context.target)
    if gemm is None or not isinstance(gemm.k, int) or not suits_gluon(layer):
        return []
    if gemm.x.dtype == FLOAT8 and gemm.taps * gemm.k > LONGEST_FP8_SUM:
        return []
    tactics = filter(None, (_tactic(config, gemm, gemm.k, context) for config in configs))
    costs = {tactic: _estimated_cycles(tactic, gemm, gemm.k, context) for tactic in tactics}
    cutoff = WORST_TIMED * min(costs.values(), default=0)
    close = {tactic: cycles for tactic, cycles in costs.items() if cycles <= cutoff}
    return ranked(close, lambda tactic: (type(tactic), tactic.tile_box, tactic.block_n))[:MOST_TIMED]


def _tactic(config: Config, gemm: GemmProblem, k: int, context: TacticContext) -> WarpSpecializedGemm | None:
    """The configuration with its best box and as many stages as fit, or None if it does not suit the layer."""
    dimensions, block_n = list(map(context.hint, m_dimensions(gemm))), config.block_n
    block_k, blocks_per_sm = block_k_for(gemm, k) * config.k_factor, 2 if config.consumers == 1 else 1
    k_bytes, output_bytes = block_k * gemm.x.dtype.itemsize, gemm.result.dtype.itemsize
    if not _suits(config, gemm) or (config.k_factor > 1 and (k % block_k or k_bytes <= WIDEST_SWIZZLE)):
        return None
    staging = config.consumers * config.block_m * block_n // gemm.halves * output_bytes * is_staged(gemm)
    room = context.target.shared_bytes // blocks_per_sm - RESERVED_BYTES - staging
    prefetch = context.hint(gemm.batch * gemm.n) * gemm.taps * k * gemm.x.dtype.itemsize in PREFETCHED_BYTES

    tactics = []
    for box in boxes_of(gemm, config.block_m):
        if not config.has_halo:
            stages = room // ((config.block_m * (config.consumers if config.is_cooperative else 1) + block_n) * k_bytes)
        elif (line := config.block_m // box[-2]) >= SHORTEST_LINE and box[-2] >= 2 * HALO:
            stages = (room - TAPS * (config.block_m + HALO * line) * k_bytes) // (block_n * k_bytes)
        else:
            continue
        family, blocks = HaloGemm if config.has_halo else WarpSpecializedGemm, blocks_per_sm * context.target.units
        tactics += [
            family(
                box,
                block_n,
                block_k,
                min(stages, MOST_STAGES),
                config.consumers,
                blocks,
                along,
                config.swap_ab,
                prefetch,
            )
            for along in ([at for at, size in enumerate(box) if size > 1] if config.is_cooperative else [None])
            if stages >= FEWEST_STAGES
        ]

    def rank(tactic: WarpSpecializedGemm) -> tuple[int, ...]:
        count, *compactness = box_rank(dimensions, tactic.tile_box)
        return count, _input_rows(tactic), *compactness

    best = min(tactics, key=rank, default=None)
    return best if best and _waves(best, gemm, context) >= config.fewest_waves else None


def _waves(tactic: WarpSpecializedGemm, gemm: GemmProblem, context: TacticContext) -> int:
    m_tiles = box_count(list(map(context.hint, m_dimensions(gemm))), tactic.tile_box)
    tiles = m_tiles * context.hint(gemm.batch) * -(-context.hint(gemm.n) // tactic.block_n)
    return -(-tiles // context.target.units)


def _suits(config: Config, gemm: GemmProblem) -> bool:
    """Whether its tiles can be stored, and hold in one thread the columns that the epilogue needs together."""
    narrowest = strips_of(config.block_n).step
    keeps_partners = not config.swap_ab and all(map(gemm.suits_width, (narrowest, config.block_n)))
    if gemm.partner and not (keeps_partners and result_layout(gemm)):
        return False
    if gemm.row_sums and config.swap_ab:
        return False
    is_wide = narrowest // gemm.halves * gemm.result.dtype.itemsize >= 2 * ALIGNMENT
    return is_wide and (not config.has_halo or can_reuse_lines(gemm))


def _input_rows(tactic: WarpSpecializedGemm) -> int:
    """The rows that are loaded for each K tile, on average."""
    rows = math.prod(tactic.tile_box)
    return (rows + HALO * rows // tactic.box_m[-2]) // TAPS if isinstance(tactic, HaloGemm) else rows


def _estimated_cycles(tactic: WarpSpecializedGemm, gemm: GemmProblem, k: int, context: TacticContext) -> float:
    rows, tile_rows, block_n = math.prod(tactic.box_m), math.prod(tactic.tile_box), tactic.block_n
    k_bytes, k_tiles = tactic.block_k * gemm.x.dtype.itemsize, gemm.taps * -(-k // tactic.block_k)

    # Each wgmma reads 64 rows of its left operand, and all of the right one. TMA takes as long for a short row.
    left, right = (block_n, rows) if tactic.swap_ab else (rows, block_n)
    read = left // WGMMA_ROWS * (WGMMA_ROWS + right) * tile_rows // rows
    read += tile_rows * gemm.row_sums
    loaded = _input_rows(tactic) + block_n
    limits = [
        k_bytes * tile_rows * block_n / BYTE_MACS,
        k_bytes * (read + loaded / 2) / SHARED_BANDWIDTH,
        max(k_bytes, WIDEST_SWIZZLE) * loaded / L2_BANDWIDTH,
    ]
    main_loop = k_tiles * (max(SHORTEST_STEP, *limits) + 0.2 * sum(limits))
    instructions = sum(node.op not in ("literal", "index") for node in scalars.walk(gemm.epilogue))
    epilogue = 700 + tile_rows * block_n / gemm.halves * instructions / 100

    waves = _waves(tactic, gemm, context)
    overlaps = tile_rows == rows and waves > 1  # by ping-pong, or by two blocks in an SM
    return waves * max(main_loop, (main_loop + epilogue) / 2) + epilogue if overlaps else waves * (main_loop + epilogue)
