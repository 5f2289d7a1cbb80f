"""Upsampling and 1x1 convolutions commute, so the convolution runs on the smaller image, as in a feature pyramid."""

import functools

import numpy as np

from camshaft.ir import compose, extents, scalars
from camshaft.ir.extents import Extent
from camshaft.ir.indexing import axes, concrete, is_static, replaced
from camshaft.ir.primitives import Concat, Contraction, Conv, Map, MatMul, View
from camshaft.ir.scalars import FLOAT32, Scalar, accumulator, rewrite, walk
from camshaft.ir.tensor import Tensor
from camshaft.passes.driver import RewriteContext, Rule
from camshaft.passes.rewrites.pooling import is_pointwise

FEWEST_CHANNELS = 16  # with fewer, the products cost no more than the upsampling


def upsampling_rule(has_cheap_copies: bool) -> Rule:
    """With `has_cheap_copies`, as on a GPU, a nearest upsampling stays in a concatenation that has other parts."""
    return lambda tensor, context: _convolve_before_upsampling(tensor, context, has_cheap_copies)


def _convolve_before_upsampling(tensor: Tensor, context: RewriteContext, has_cheap_copies: bool) -> Tensor | None:
    """Splits a 1x1 convolution of an upsampled image, or of a concatenation that has some, into a sum of its parts."""
    op = tensor.op
    if not isinstance(op, Conv) or op.is_exact or op.weights.array is None or op.weights.dtype != FLOAT32:
        return None
    if not is_pointwise(tensor, op) or op.x.dtype != FLOAT32 or not context.has_one_reader(op.x):
        return None
    parts = op.x.op.parts if isinstance(op.x.op, Concat) and op.x.op.axis == 1 else (op.x,)
    widths = [part.shape[1] for part in parts]
    upsampled = [part for part in parts if _is_upsampled(part, context)]
    if not is_static(widths) or not upsampled:
        return None
    if has_cheap_copies and len(upsampled) < len(parts) and all(map(_is_copy, upsampled)):
        return None
    matrix = op.weights.array.reshape(op.weights.array.shape[:2])
    summands, kept = list[Tensor](), list[tuple[Tensor, np.ndarray]]()
    for part, weights in zip(parts, np.split(matrix, np.cumsum(concrete(widths))[:-1], 1), strict=True):
        if part in upsampled:
            summands.append(_resampled_like(part, _convolved(part.inputs[0], weights, context)))
        else:
            kept.append((part, weights))
    if kept:
        others, weights = compose.concat([part for part, _ in kept], 1), np.hstack([each for _, each in kept])
        summands.append(_convolved(others, weights, context))
    total = functools.reduce(Scalar.__add__, [each[axes(tensor.shape)] for each in summands])
    return compose.make(Map(rewrite(op.body, {accumulator(0): total}.get)), tensor.shape, tensor.dtype)


def _is_upsampled(x: Tensor, context: RewriteContext) -> bool:
    """Whether each pixel is a weighted sum of some pixels of a smaller image, with the same weights in all channels."""
    if not isinstance(x.op, Map | View) or len(x.inputs) != 1 or x.shape[1] in range(FEWEST_CHANNELS):
        return False
    (source,), channel = x.inputs, axes(x.shape)[1]
    if source.shape[:2] != x.shape[:2] or (source.rank, source.dtype) != (x.rank, x.dtype):
        return False

    def is_weight(node: Scalar) -> bool:
        return not any(each.is_load for each in walk(node)) and extents.as_atom(channel) not in scalars.variables(node)

    def is_linear(node: Scalar) -> bool:
        if node.op == "load":
            return node.args[:2] == source[axes(source.shape)].args[:2] and all(map(is_weight, node.args[2:]))
        if node.op == "mul":
            return any(is_linear(a) and is_weight(b) for a, b in (node.args, node.args[::-1]))
        return node.op == "add" and all(map(is_linear, node.args))

    return 2 * context.hint(source.size) <= context.hint(x.size) and is_linear(compose.element_of(x, axes(x.shape)))


def _is_copy(x: Tensor) -> bool:
    return compose.element_of(x, axes(x.shape)).is_load


def _resampled_like(upsampled: Tensor, image: Tensor) -> Tensor:
    """The same upsampling of an image with other channels."""
    shape = replaced(upsampled.shape, 1, image.shape[1])
    element = compose.element_of(upsampled, axes(upsampled.shape))
    body = rewrite(element, lambda node: image[(*axes(shape)[:2], *node.args[2:])] if node.is_load else None)
    return compose.make(Map(body), shape, image.dtype)


def _convolved(x: Tensor, weights: np.ndarray, context: RewriteContext) -> Tensor:
    """A 1x1 convolution by a matrix of [filters, channels]. It takes in a linear projection before it, if that pays."""
    shape, body = replaced(x.shape, 1, len(weights)), accumulator(0)
    if projection := _projection_of(x, context):
        source, first, bias = projection
        if first.shape[1] * len(weights) < first.size + weights.size:
            x, body = source, body + compose.constant(weights @ bias)[axes(shape)[1],]
            weights = weights @ first
    ones = (1,) * (x.rank - 2)
    conv = Conv(body, x, compose.constant(weights.reshape(*weights.shape, *ones)), ones, ones, (0,) * len(ones))
    return compose.make(conv, shape, FLOAT32)


def _projection_of(x: Tensor, context: RewriteContext) -> tuple[Tensor, np.ndarray, np.ndarray] | None:
    """An image, a matrix and a bias that give `x`, if it comes from a 1x1 convolution or a dense layer alone."""
    layer = x.op.source if isinstance(x.op, View) else x
    op, index = layer.op, x.op.index if isinstance(x.op, View) else axes(x.shape)
    if not isinstance(op, Contraction) or op.is_exact or not all(map(context.has_one_reader, (x, layer))):
        return None
    if op.weights.array is None or (op.x.dtype, op.weights.dtype, layer.dtype) != (FLOAT32,) * 3:
        return None
    if not (op.weights.rank == 2 if isinstance(op, MatMul) else isinstance(op, Conv) and is_pointwise(layer, op)):
        return None
    at, channel = layer.rank - 1 if isinstance(op, MatMul) else 1, axes(x.shape)[1]
    pixel = replaced(index, at, 0)
    keeps_channels = index[at] == channel and layer.shape[at] == x.shape[1]
    if not keeps_channels or any(extents.as_atom(channel) in extents.variables(each) for each in pixel):
        return None
    matrix = op.weights.array.T if isinstance(op, MatMul) else op.weights.array.reshape(op.weights.array.shape[:2])
    if (bias := _bias_of(op.body, axes(layer.shape)[at], len(matrix))) is None:
        return None
    shape = replaced(x.shape, 1, matrix.shape[1])
    return compose.view(op.x, shape, replaced(index, at, axes(shape)[1])), matrix, bias


def _bias_of(epilogue: Scalar, channel: Extent, channels: int) -> np.ndarray | None:
    """The constant that an epilogue adds to each channel, if that is all that it does."""
    if epilogue is accumulator(0):
        return np.zeros(channels, FLOAT32)
    if epilogue.op != "add" or epilogue.args[0] is not accumulator(0):
        return None
    load = epilogue.args[1]
    is_bias = load.op == "load" and load.position == (channel,) and load.value.shape == (channels,)
    return load.value.array if is_bias else None
