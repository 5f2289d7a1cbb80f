"""Makes a map or a small depthwise convolution the prologue of the narrow GEMM after it.

The wide tensor between them then never reaches memory: the scaled image of a squeeze-excite block, or the result of a
depthwise convolution that a pointwise one projects.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from camshaft.ir import compose
from camshaft.ir.extents import Atom, Shape, as_atom, slope
from camshaft.ir.indexing import axes, bind, concrete, dot, replaced
from camshaft.ir.linear import Linear
from camshaft.ir.primitives import Contraction, Conv, Map
from camshaft.ir.scalars import FLOAT32, Scalar, accumulator, literal, rewrite, substitute, walk
from camshaft.ir.tensor import Tensor
from camshaft.passes.groups.group import FusionGroup, GroupContext, as_matrix, index_in

WIDEST = 256  # columns; a wider GEMM would repeat the prologue for each of its tiles
FEWEST_ROWS = 16  # of an MMA
MOST_TAPS = 9  # since neighbouring pixels share no loads here


def propose_prologue(step: Tensor, context: GroupContext, earlier: Sequence[FusionGroup]) -> Iterator[FusionGroup]:
    op, dtype, found = step.op, context.half_type(step), as_matrix(step)
    if not dtype or not found or not isinstance(op, Contraction) or not (member := context.private_writer(op.x)):
        return
    matrix, channel_axis = found
    window, here = matrix.shape[:1], axes(step.shape)
    (k,), n = axes(window, "r"), matrix.shape[1]
    if not (along := as_atom(k)) or not 1 < n <= WIDEST or context.hint(step.size) < FEWEST_ROWS * n:
        return
    element, index = _element(member), index_in(member, op.x)
    if not index or not element or element.dtype != FLOAT32:
        return
    x = substitute(element, bind(axes(member.shape), index))
    x = substitute(x, bind(axes(op.x.shape), replaced(here, channel_axis, k)))
    if _runs_along(x, along, context):
        linear = Linear(op.body, x, (), window, compose.constant(matrix, dtype), (here[channel_axis],))
        yield context.group([member, step], Tensor(linear, step.shape, step.dtype))


def _element(member: Tensor) -> Scalar | None:
    """One element of the member as a single expression, if it has a short one."""
    op = member.op
    if isinstance(op, Map):
        return op.body
    if not isinstance(op, Conv) or op.transposed or op.is_exact or op.weights.array is None:
        return None
    filter_shape, (sample, channel, *pixel) = concrete(op.weights.shape[2:]), axes(member.shape)
    is_float = op.x[axes(op.x.shape)].dtype == FLOAT32
    if not is_float or not op.is_depthwise or member.shape[1] != op.groups or math.prod(filter_shape) > MOST_TAPS:
        return None

    def source(tap: Shape) -> Shape:
        dimensions = zip(pixel, tap, op.strides, op.dilations, op.pads, strict=True)
        return (sample, channel, *(out * stride + at * dilation - pad for out, at, stride, dilation, pad in dimensions))

    weights = compose.constant(np.ascontiguousarray(op.weights.array.reshape(op.groups, -1).T, FLOAT32).ravel())
    taps = enumerate(np.ndindex(filter_shape))
    products = (op.x.padded(source(tap), 0) * weights[number * op.groups + channel,] for number, tap in taps)
    return rewrite(op.body, {accumulator(0): sum(products, literal(0, FLOAT32))}.get)


def _runs_along(x: Scalar, k: Atom, context: GroupContext) -> bool:
    """Whether each load of an activation is contiguous along K, or the same all along it."""
    places, reads = context.layout.places, [node for node in walk(x) if node.is_load]
    return all(
        node.position is not None
        and (node.value not in places or slope(dot(node.position, places[node.value].strides), k) in (0, 1))
        for node in reads
    )
