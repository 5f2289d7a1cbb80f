"""Makes one layer of a GEMM and the layer norm or RMS norm after it, as in a post-norm transformer such as BERT."""

import dataclasses
from collections.abc import Iterator, Sequence

from camshaft.ir import compose
from camshaft.ir.extents import Shape
from camshaft.ir.indexing import axes, bind
from camshaft.ir.primitives import GemmNorm, MatMul, Normalize, loads
from camshaft.ir.scalars import FLOAT32, Scalar, accumulator, replace, substitute
from camshaft.ir.tensor import Tensor
from camshaft.passes.groups.group import FusionGroup, GroupContext, is_along_rows
from camshaft.passes.groups.moments import statistics_of

WIDEST = 1024  # columns, all of which the plainest tactic has in one tile


def propose_gemm_norm(step: Tensor, context: GroupContext, earlier: Sequence[FusionGroup]) -> Iterator[FusionGroup]:
    norm = step.op
    if not isinstance(norm, Normalize) or norm.over != (step.rank - 1,) or 0 in step.shape:
        return
    if not isinstance(n := step.shape[-1], int) or n > WIDEST:
        return
    for x in loads(norm):
        member = context.private_writer(x.value)
        if member is not x.value or x.dtype != FLOAT32 or not (first := _seen_by_norm(member, x, step.shape, context)):
            continue
        if statistics := statistics_of(norm, x, axes(step.shape)[-1], n, first_sum=1):
            fused = GemmNorm(replace(norm.body, statistics | {x: accumulator(0)}), first)
            yield context.group([member, step], Tensor(fused, step.shape, step.dtype))


def _seen_by_norm(member: Tensor, load: Scalar, shape: Shape, context: GroupContext) -> MatMul[Tensor] | None:
    """The GEMM at the norm's coordinates, if the norm loads whole rows of it. Those may be in any order."""
    op, dtype, index, column = member.op, context.half_type(member), load.position, axes(shape)[-1]
    if not dtype or not isinstance(op, MatMul) or op.is_paired or 0 in op.x.shape or load.op != "load" or not index:
        return None
    if not is_along_rows(index, column) or member.shape[-1] != shape[-1]:
        return None
    x_shape = *shape[:-1], op.x.shape[-1]
    if not (x := context.view(op.x, (*index[:-1], axes(x_shape)[-1]), x_shape)):
        return None
    body = substitute(op.body, bind(axes(member.shape), index))
    return dataclasses.replace(op, body=body, x=x, weights=compose.constant(op.weights.array, dtype))
