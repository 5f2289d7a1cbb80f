"""Makes one layer of a GEMM with few columns and the pointwise one after it, where launches cost more than work.

Such pairs are the two dense layers of a squeeze-excite block, and the end of a bottleneck at a small batch.
"""

import dataclasses
from collections.abc import Iterator, Sequence

from camshaft.ir import compose
from camshaft.ir.primitives import BackToBack, Contraction, Conv, MatMul
from camshaft.ir.tensor import Tensor
from camshaft.passes.groups.group import FusionGroup, GroupContext, as_matrix

WIDEST = 128  # hidden units, all of which one tile holds
MOST_OUTPUTS = 1 << 21  # beyond which a launch is little of the time, so the group is not worth compiling


def propose_back_to_back(step: Tensor, context: GroupContext, earlier: Sequence[FusionGroup]) -> Iterator[FusionGroup]:
    second, dtype, found = step.op, context.half_type(step), as_matrix(step)
    if not dtype or not found or not isinstance(second, Contraction):
        return
    member, (matrix, channel_axis) = context.private_writer(second.x), found
    if not member or member is not second.x or context.half_type(member) != dtype:
        return
    first = member.op
    if not isinstance(first, Contraction) or type(first) is not type(second) or not _is_plain(first, channel_axis):
        return
    if 1 < len(matrix) <= WIDEST and 0 < context.hint(step.size) <= MOST_OUTPUTS:
        first = dataclasses.replace(first, weights=compose.constant(first.weights.array, dtype))
        fused = BackToBack(second.body, first, compose.constant(matrix.T, dtype))
        yield context.group([member, step], Tensor(fused, step.shape, step.dtype))


def _is_plain(op: Contraction[Tensor], channel_axis: int) -> bool:
    """Whether it is a single GEMM with a fixed K, each of whose columns is one of the result's."""
    if not isinstance(op.x.shape[channel_axis], int) or 0 in op.x.shape:
        return False
    if isinstance(op, Conv):
        return op.groups == 1 and not op.transposed and not op.blocks
    return isinstance(op, MatMul) and not op.is_paired
