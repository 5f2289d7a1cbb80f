"""The FlashAttention tactics that are worth timing for a layer."""

import dataclasses

from camshaft.backends.cuda import flash_decoding
from camshaft.backends.cuda.attention import FlashAttention
from camshaft.backends.cuda.attention_operands import head_parts, tma_layout
from camshaft.backends.cuda.gluon import RESERVED_BYTES, WGMMA_ROWS, suits_gluon
from camshaft.backends.cuda.tensor_cores import Math
from camshaft.backends.cuda.tensor_maps import ALIGNMENT
from camshaft.backends.cuda.tile import next_power_of_two
from camshaft.backends.cuda.ws_attention import QUERY_STAGES, WarpSpecializedAttention
from camshaft.backends.cuda.ws_attention_ranges import SkippingAttention
from camshaft.backends.tactic import Tactic, TacticContext
from camshaft.ir.extents import product
from camshaft.ir.indexing import concrete
from camshaft.ir.layer import Layer, Operand
from camshaft.ir.primitives import Attention
from camshaft.ir.scalars import HALF_TYPES
from camshaft.program.target import Feature, Target

_Config = tuple[int, int, int, int]  # block_m, block_n, num_warps, num_stages
# Of TMA's tactics, by the padded size of a head.
TMA_CONFIGS = {
    64: [(64, 128, 4, 2), (128, 64, 8, 3), (128, 64, 4, 3), (64, 64, 4, 3), (128, 128, 8, 3)],
    128: [(128, 128, 8, 3), (128, 64, 8, 3), (64, 64, 4, 2), (64, 64, 4, 3), (64, 128, 4, 2)],
    256: [(128, 64, 8, 2), (64, 32, 4, 3)],
}


def offer(layer: Layer, context: TacticContext) -> list[Tactic]:
    """Tactics that load through pointers. The last of those that get timed is a variant of the first."""
    op = layer.op
    if not isinstance(op, Attention) or flash_decoding.offer(layer, context):
        return []
    arithmetic = Math.of(op.values.dtype, context.target, context.precision)
    queries, key_length = context.hint(product(layer.result.shape[:-1])), context.hint(op.keys.shape[-1])
    has_tensor_cores = arithmetic.has_tensor_cores(context.target)
    tile_elements = 8192 if has_tensor_cores and arithmetic.itemsize == 2 else 2048
    wide_n = max(min(next_power_of_two(key_length), tile_elements // _padded_head(op), 128), 16)
    narrow_n = min(wide_n, 64)
    stages = 3 if key_length > 4 * wide_n else 2
    if not has_tensor_cores:  # the dots are unrolled FMAs, whose operands must fit the registers
        configs = [(32, min(wide_n, 32), 4, 1), (16, min(wide_n, 32), 4, 1), (64, min(wide_n, 32), 8, 1)]
    elif queries >= 64 * context.target.units:
        configs = [
            (64, wide_n, 4, 2),
            (128, narrow_n, 8, stages),
            (64, narrow_n, 4, stages),
            (128, narrow_n, 4, stages),
        ]
    else:
        configs = [(16, wide_n, 4, 2), (64, wide_n, 4, 2), (32, wide_n, 4, 2), (64, narrow_n, 4, stages)]
    tactics = [_tactic(config, op, arithmetic, context) for config in configs]
    return list(dict.fromkeys([*tactics, _variant(tactics[0]), *offer_reference(layer, context)]))


def _as_tma_attention(layer: Layer, context: TacticContext) -> Attention[Operand] | None:
    """The layer's attention, if it is long enough for TMA, which can load its keys and values."""
    op = layer.op
    if not isinstance(op, Attention) or not context.target.has(Feature.TMA) or layer.device_sizes:
        return None
    is_long = context.hint(op.queries.shape[-2]) >= 64 and context.hint(op.keys.shape[-1]) >= 128
    is_16_bit = op.keys.dtype == op.values.dtype in HALF_TYPES
    return op if is_long and is_16_bit and tma_layout(op.keys, True) and tma_layout(op.values, False) else None


def offer_tma(layer: Layer, context: TacticContext) -> list[Tactic]:
    if not (op := _as_tma_attention(layer, context)):
        return []
    arithmetic = Math.of(op.values.dtype, context.target)
    tactics = (_tactic(config, op, arithmetic, context) for config in TMA_CONFIGS[max(_padded_head(op), 64)])
    return [dataclasses.replace(tactic, tma=True) for tactic in dict.fromkeys(tactics)]


def offer_warp_specialized(layer: Layer, context: TacticContext) -> list[Tactic]:
    """These move the queries and the outputs by TMA as well."""
    op, result, target = _as_tma_attention(layer, context), layer.result, context.target
    if not op or _padded_head(op) > 128 or op.queries.dtype != op.keys.dtype or not suits_gluon(layer):
        return []
    is_whole = result.shape[-1] * result.dtype.itemsize % ALIGNMENT == 0
    if not (is_whole and tma_layout(op.queries, False) and tma_layout(result, False)):
        return []
    arithmetic, split_head = Math.of(op.values.dtype, target), _can_split(op)
    keys, values = (sum(part.width for part in head_parts(x.shape[-1], split_head)) for x in (op.queries, op.values))
    family, tactics = SkippingAttention if op.key_range else WarpSpecializedAttention, list[Tactic]()
    for consumers, ping_pong in [(3, True)] * (not op.key_range) + [(2, True), (2, False)]:
        room = (
            target.shared_bytes
            - RESERVED_BYTES
            - consumers * WGMMA_ROWS * (2 * QUERY_STAGES * keys + result.dtype.itemsize * values)
        )
        stages = min(room // (2 * 128 * (keys + values)), 4)
        if stages >= 2 and (consumers == 2 or values <= 64):  # three consumers have fewer registers
            tactics.append(family(consumers, 128, stages, target.units, arithmetic, split_head, ping_pong))
    return tactics


def _can_split(op: Attention[Operand]) -> bool:
    return any(len(head_parts(x.shape[-1], True)) > 1 for x in (op.queries, op.values))


def offer_reference(layer: Layer, context: TacticContext) -> list[Tactic]:
    """The tactic that checks the others. It skips nothing, and fits any GPU at any head size."""
    if not isinstance(layer.op, Attention):
        return []
    arithmetic = Math.of(layer.op.values.dtype, context.target, context.precision)
    return [FlashAttention(16 if arithmetic.has_tensor_cores(context.target) else 4, 16, 4, 1, arithmetic)]


def _padded_head(op: Attention[Operand]) -> int:
    return next_power_of_two(max(concrete([op.queries.shape[-1], op.values.shape[-1]])))


def _tactic(config: _Config, op: Attention[Operand], arithmetic: Math, context: TacticContext) -> FlashAttention:
    block_m, block_n, num_warps, num_stages = _within_limits(config, _padded_head(op), arithmetic, context.target)
    key_blocks = context.hint(op.keys.shape[-1]) / block_n
    skips = op.key_range is not None
    has_unmasked_loop = op.key_range is not None and key_blocks >= 8
    return FlashAttention(
        block_m, block_n, num_warps, num_stages, arithmetic,
        split_head=_can_split(op), skips=skips, unmasked_loop=has_unmasked_loop,
    )  # fmt: skip


def _variant(tactic: FlashAttention) -> FlashAttention:
    """The tactic with the other choice of loops, or else with its head in one piece."""
    if tactic.skips:
        return dataclasses.replace(tactic, unmasked_loop=not tactic.unmasked_loop)
    return dataclasses.replace(tactic, split_head=False)


def _within_limits(config: _Config, head_dim: int, arithmetic: Math, target: Target) -> _Config:
    """The configuration with no pipeline that the target lacks, and with fewer queries if it surely would not fit."""
    block_m, block_n, num_warps, num_stages = config
    row_bytes, copies = head_dim * arithmetic.itemsize, 2 if arithmetic is Math.TF32X3 else 1
    columns = copies * (row_bytes // 4 + head_dim)  # of tensor memory, which has the queries and the accumulator
    if block_m >= 64 and 0 < target.tensor_memory_columns <= columns:
        block_m, num_warps = 32, 4  # Triton keeps so few rows in registers
    while (block_m + 2 * block_n) * row_bytes > target.shared_bytes and block_m > 16:
        block_m, num_warps = block_m // 2, 4
    return block_m, block_n, num_warps, num_stages if target.has(Feature.ASYNC_COPY) else 1
