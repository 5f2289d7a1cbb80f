"""Rewrites the transposed convolutions, and the GEMMs by a transposed input, that the kernels would be slow on."""

import dataclasses
import math

from camshaft.ir import compose
from camshaft.ir.dtypes import is_float
from camshaft.ir.extents import Extent, Shape, at_most, product
from camshaft.ir.indexing import axes, bind, concrete, is_static
from camshaft.ir.overlap_add import Sliding, WindowElement, overlap_sum
from camshaft.ir.primitives import Conv, Map, MatMul, View
from camshaft.ir.scalars import Scalar, accumulator, rewrite, substitute
from camshaft.ir.tensor import Tensor
from camshaft.passes.driver import RewriteContext, Rule
from camshaft.passes.orders import channels_last

SHORTEST_GEMM_K = 4
MOST_IDLE_PHASES = 4  # plain loops visit every tap, of which only those of one phase count
MOST_SWAPPED_ROWS = 64


def overlap_add_rule(fewest_filters: int) -> Rule:
    """The kernels run a convolution for each phase, which needs constant weights, no dilation and so many filters."""

    def add_overlaps(tensor: Tensor, context: RewriteContext) -> Tensor | None:
        op = tensor.op
        if not isinstance(op, Conv) or not op.transposed or not is_static(op.weights.shape):
            return None
        channels, filters, *taps = concrete(op.weights.shape)
        has_phases = op.weights.array is not None and set(op.dilations) == {1}
        if not is_float(op.x.dtype) or 0 in (channels, filters) or (has_phases and filters >= fewest_filters):
            return None
        inner: Shape = ()
        if channels // op.groups >= SHORTEST_GEMM_K:
            element = (_from_gemm if op.groups == 1 else _from_batched_gemm)(tensor, op)
        elif math.prod(op.strides) > MOST_IDLE_PHASES:
            element, inner = _from_products(op), (channels // op.groups,)
        else:
            return None
        dimensions = list(map(Sliding, taps, op.strides, op.dilations, op.pads))
        total = overlap_sum(tensor.shape, dimensions, element, inner)
        return compose.make(Map(rewrite(op.body, {accumulator(0, op.x.dtype): total}.get)), tensor.shape, tensor.dtype)

    return add_overlaps


def _from_gemm(tensor: Tensor, op: Conv[Tensor]) -> WindowElement:
    """One GEMM gives each input pixel's whole window."""
    pixels, weights = (compose.transpose(x, channels_last(tensor.rank)) for x in (op.x, op.weights))
    matrix = compose.reshape(weights, (weights.shape[0], weights.size // weights.shape[0]))
    gemm = MatMul(accumulator(0, op.x.dtype), pixels, matrix)
    flat = compose.make(gemm, (*pixels.shape[:-1], matrix.shape[1]), op.x.dtype)
    flat.origins = tensor.origins
    windows = compose.reshape(flat, (*pixels.shape[:-1], *weights.shape[1:]))
    return lambda sample, channel, position, tap, _: windows.padded((sample, *position, *tap, channel), 0)


def _from_batched_gemm(tensor: Tensor, op: Conv[Tensor]) -> WindowElement:
    """The same with a GEMM for each group."""
    pixels, weights = (compose.transpose(x, channels_last(tensor.rank)) for x in (op.x, op.weights))
    count, k, filters = product(pixels.shape[:-1]), weights.shape[0] // op.groups, weights.shape[-1]
    rows = compose.transpose(compose.reshape(pixels, (count, op.groups, k)), (1, 0, 2))
    matrices = compose.reshape(weights, (op.groups, k, product(weights.shape[1:])))
    gemm = MatMul(accumulator(0, op.x.dtype), rows, matrices)
    flat = compose.make(gemm, (op.groups, count, matrices.shape[2]), op.x.dtype)
    flat.origins = tensor.origins
    windows = compose.reshape(flat, (op.groups, *pixels.shape[:-1], *weights.shape[1:]))

    def element(sample: Extent, channel: Extent, position: Shape, tap: Shape, inner: Shape) -> Scalar:
        return windows.padded((channel // filters, sample, *position, *tap, channel % filters), 0)

    return element


def _from_products(op: Conv[Tensor]) -> WindowElement:
    """Each term multiplies for itself, as a group has too few channels for a GEMM."""
    group_inputs, filters = op.weights.shape[0] // op.groups, op.weights.shape[1]
    weights = compose.transpose(op.weights, (*range(2, op.weights.rank), 0, 1))

    def element(sample: Extent, channel: Extent, position: Shape, tap: Shape, inner: Shape) -> Scalar:
        source = channel // filters * group_inputs + inner[0]
        return op.x.padded((sample, source, *position), 0) * weights.padded((*tap, source, channel % filters), 0)

    return element


def swap_operands(tensor: Tensor, context: RewriteContext) -> Tensor | None:
    """Computes a few rows times a transposed input as the transpose of a GEMM that reads that input in place.

    Batches are left alone: they are the scores of attention, which must stay recognisable.
    """
    op = tensor.op
    if not isinstance(op, MatMul) or not isinstance(op.weights.op, View) or tensor.rank != 2:
        return None
    stored, (rows, columns) = compose.matrix_transpose(op.weights), tensor.shape
    has_few_rows = at_most(rows, MOST_SWAPPED_ROWS) and 8 * context.hint(rows) <= context.hint(columns)
    if isinstance(stored.op, View) or not has_few_rows or not is_float(op.x.dtype):
        return None
    return compose.matrix_transpose(transposed_gemm(tensor, op))


def transposed_gemm(tensor: Tensor, op: MatMul[Tensor]) -> Tensor:
    """The transpose of `x @ weights` as the GEMM `weights.T @ x.T`, with the same epilogue."""
    shape = (*tensor.shape[:-2], tensor.shape[-1], tensor.shape[-2])
    *batch, column, row = axes(shape)
    body = substitute(op.body, bind(axes(tensor.shape), (*batch, row, column)))
    x, weights = compose.matrix_transpose(op.weights), compose.matrix_transpose(op.x)
    return compose.make(dataclasses.replace(op, x=x, weights=weights, body=body), shape, tensor.dtype)
