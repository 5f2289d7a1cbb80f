"""Makes one layer of a pointwise convolution and the depthwise one after it. The wide tensor stays in the cache."""

from collections.abc import Iterator, Sequence

import numpy as np

from camshaft.ir import compose
from camshaft.ir.indexing import axes, bind, concrete, is_static, replaced
from camshaft.ir.primitives import Contraction, Conv, ExpandedDepthwise
from camshaft.ir.scalars import FLOAT32, substitute
from camshaft.ir.tensor import Tensor
from camshaft.passes.groups.group import FusionGroup, GroupContext, as_matrix, index_in

FEWEST_CHANNELS = 32  # two of the widest vectors
LARGEST_FILTER = 7  # its rows are unrolled


def propose_expanded_depthwise(
    step: Tensor, context: GroupContext, earlier: Sequence[FusionGroup]
) -> Iterator[FusionGroup]:
    """Fuses a depthwise step with the 1x1 convolution before it, or with a GEMM whose tokens it views as an image."""
    second = step.op
    if not isinstance(second, Conv) or not _is_small_depthwise(step, second) or not _is_plain(second, context):
        return
    wide, member = second.x, context.private_writer(second.x)
    if not member or not isinstance(first := member.op, Contraction) or not _is_plain(first, context):
        return
    found, index = as_matrix(member), index_in(member, wide)
    if not found or not index or context.layout.places[step].strides[1] != 1:
        return
    matrix, channel_axis = found
    narrow_shape = replaced(wide.shape, 1, len(matrix))
    if index[channel_axis] != axes(wide.shape)[1] or matrix.shape[1] != wide.shape[1]:
        return
    x = context.view(first.x, replaced(index, channel_axis, axes(narrow_shape)[1]), narrow_shape)
    if not x or context.layout.places[x].strides[1] != 1:
        return
    taps = np.reshape(second.weights.array, (matrix.shape[1], -1)).T
    fused = ExpandedDepthwise(
        second.body,
        x,
        compose.constant(np.concatenate([matrix, taps])),
        substitute(first.body, bind(axes(member.shape), index)),
        concrete(second.weights.shape[2:]),
        second.strides,
        concrete(second.pads),
    )
    yield context.group([member, step], Tensor(fused, step.shape, step.dtype))


def _is_small_depthwise(step: Tensor, op: Conv[Tensor]) -> bool:
    if step.rank != 4 or op.transposed or set(op.dilations) != {1} or not is_static(op.pads):
        return False
    filter_shape = op.weights.shape[2:]
    fits = all(taps in range(stride, LARGEST_FILTER + 1) for taps, stride in zip(filter_shape, op.strides, strict=True))
    return fits and op.is_depthwise and step.shape[1] == op.groups >= FEWEST_CHANNELS


def _is_plain(op: Contraction[Tensor], context: GroupContext) -> bool:
    """Whether it multiplies a tensor by constants in FP32, and may round in another way."""
    has_constant_weights = op.weights.array is not None and op.weights.dtype == FLOAT32 and op.x.array is None
    return has_constant_weights and context.stored_type(op.x) == op.x.dtype == FLOAT32 and not op.is_exact
