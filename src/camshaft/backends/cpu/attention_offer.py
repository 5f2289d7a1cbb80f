"""Ranks the attention kernels."""

from camshaft.backends.cpu import bf16_attention
from camshaft.backends.cpu.attention import BlockedAttention
from camshaft.backends.cpu.flash_attention import VectorFlashAttention
from camshaft.backends.cpu.microkernel import balanced_size, microkernel_shapes
from camshaft.backends.query_rows import QueryRows, group_size
from camshaft.backends.tactic import Tactic, TacticContext
from camshaft.ir.extents import product
from camshaft.ir.indexing import axes
from camshaft.ir.layer import Layer, Operand
from camshaft.ir.primitives import Attention
from camshaft.ir.scalars import FLOAT32, INT64, lift, variables, walk
from camshaft.program.target import Feature


def offer(layer: Layer, context: TacticContext) -> list[Tactic]:
    if not isinstance(layer.op, Attention):
        return []
    grouped, by_head = (_blocked(QueryRows(layer.op, group), context) for group in (group_size(layer.op), 1))
    blocked = dict.fromkeys(tactic for pair in zip(grouped, by_head, strict=True) for tactic in pair)
    in_bf16, in_fp32 = bf16_attention.offer(layer.op, context), [*_flash(layer.op, context), *blocked]
    # Even the shortest shortlist times both precisions.
    return [*in_bf16[:1], *in_fp32[:1], *in_bf16[1:], *in_fp32[1:]]


def _flash(op: Attention[Operand], context: TacticContext) -> list[Tactic]:
    """Its keys are strided, so it is not for a target that loads whole vectors of them to multiply by their lanes."""
    target = context.target
    if target.has(Feature.FMA_BY_LANE) or {op.keys.dtype, op.values.dtype} != {FLOAT32} or _reads_by_query(op):
        return []
    tile_m, vectors = (6, 4) if target.registers > 16 else (4, 3)
    if context.hint(op.queries.shape[-2]) < vectors * target.lanes:
        return []
    return [VectorFlashAttention(tile_m, vectors, key_block) for key_block in (48, 24)]


def _reads_by_query(op: Attention[Operand]) -> bool:
    """Whether the scores read a bias or a mask by the query, which would take gathers if the lanes were queries."""
    query = variables(lift(axes((*op.queries.shape[:-1], op.keys.shape[-1]))[-2], INT64))
    return any(node.is_load and not query.isdisjoint(variables(node)) for node in walk(op.scores))


def _blocked(rows: QueryRows, context: TacticContext) -> list[Tactic]:
    target, key_length = context.target, context.hint(rows.op.keys.shape[-1])
    matrices, count, value_dim = map(context.hint, (product(rows.matrices), rows.count, rows.op.values.shape[-1]))
    if not isinstance(rows.count, int) and not context.shares_weights:
        count = max(count, 6)  # the engine will meet other sizes too
    tile_m, vectors = microkernel_shapes(target, count, -(-value_dim // target.lanes), max_rows=9)[0]
    tiles = -(-count // tile_m)
    tasks = 1 if target.units == 1 else 4 * target.units  # enough to balance the load
    sizes = (min(floats // (key_length * tile_m), tiles * matrices // tasks) for floats in (96_000, 32_000, 200_000))
    return [BlockedAttention(tile_m, vectors, balanced_size(tiles, most_tiles), rows.group) for most_tiles in sizes]
