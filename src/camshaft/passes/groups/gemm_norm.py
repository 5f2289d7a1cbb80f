"""Makes one layer of a GEMM and the layer norm or RMS norm after it, as in a post-norm transformer such as BERT."""

import dataclasses
from collections.abc import Iterator, Sequence

from camshaft.ir import compose
from camshaft.ir.indexing import axes
from camshaft.ir.primitives import GemmNorm, MatMul, Normalize, loads
from camshaft.ir.scalars import FLOAT32, accumulator, replace
from camshaft.ir.tensor import Tensor
from camshaft.passes.groups.group import FusionGroup, GroupContext
from camshaft.passes.groups.moments import statistics_of

WIDEST = 1024  # columns, all of which the plainest tactic has in one tile


def propose_gemm_norm(step: Tensor, context: GroupContext, earlier: Sequence[FusionGroup]) -> Iterator[FusionGroup]:
    norm, here = step.op, axes(step.shape)
    if not isinstance(norm, Normalize) or norm.over != (step.rank - 1,) or 0 in step.shape:
        return
    if not isinstance(n := step.shape[-1], int) or n > WIDEST:
        return
    for x in loads(norm):
        member = context.private_writer(x.value)
        if member is not x.value or member.shape != step.shape or x is not member[here] or x.dtype != FLOAT32:
            continue
        first, dtype = member.op, context.half_type(member)
        if not dtype or not isinstance(first, MatMul) or first.is_paired or 0 in first.x.shape:
            continue
        if statistics := statistics_of(norm, x, here[-1], n, first_sum=1):
            first = dataclasses.replace(first, weights=compose.constant(first.weights.array, dtype))
            fused = GemmNorm(replace(norm.body, statistics | {x: accumulator(0)}), first)
            yield context.group([member, step], Tensor(fused, step.shape, step.dtype))
