"""Operators of quantised models. They are right, not quick: their products are in floats or plain loops."""

from typing import Any

import numpy as np

from camshaft.errors import UnsupportedError
from camshaft.graph.compose import cast, generate, reshape
from camshaft.graph.extents import Shape
from camshaft.graph.functions import value_range
from camshaft.graph.scalars import FLOAT32, INT32, DType, Scalar, apply
from camshaft.graph.tensor import Tensor
from camshaft.operators.elementwise import clamp
from camshaft.operators.linear import matmul
from camshaft.operators.registry import Node, dimension, operator
from camshaft.operators.types import dtype_of
from camshaft.operators.windows import conv


def _along(parameter: Tensor | None, i: Shape, axis: int, block: int = 0) -> Scalar | int:
    """A scale or zero point: one for the tensor, one for each position on an axis, or one for each block."""
    if parameter is None:
        return 0
    if parameter.size == 1:
        return parameter[(0,) * parameter.rank]
    at = dimension(axis, len(i))
    return parameter.padded((*i[:at], i[at] // block, *i[at + 1 :]) if block else (i[at],), 0)


def _centred(x: Tensor, zero: Tensor | None, axis: int, dtype: DType, block: int = 0) -> Tensor:
    return generate(x.shape, lambda i: x[i].to(dtype) - _along(zero and cast(zero, dtype), i, axis, block))


def _quantized(value: Scalar, zero: Scalar | int, dtype: DType) -> Scalar:
    shift = zero.to(FLOAT32) if isinstance(zero, Scalar) else zero
    return clamp(apply("rint", value) + shift, *value_range(dtype)).to(dtype)


@operator("QuantizeLinear")
def quantize(
    node: Node, x: Tensor, scale: Tensor, zero: Tensor | None = None,
    *, axis: int = 1, block_size: int = 0, output_dtype: int = 0, saturate: int = 1, precision: int = 0,
) -> Tensor:  # fmt: skip
    dtype = zero.dtype if zero else dtype_of(output_dtype) if output_dtype else np.dtype("u1")
    scale = cast(scale, FLOAT32)
    return generate(
        x.shape,
        lambda i: _quantized(
            x[i].to(FLOAT32) / _along(scale, i, axis, block_size), _along(zero, i, axis, block_size), dtype
        ),
    )


@operator("DequantizeLinear")
def dequantize(
    node: Node,
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    centred, dtype = (
        _centred(x, zero, axis, FLOAT32, block_size),
        dtype_of(output_dtype) if output_dtype else scale.dtype,
    )
    return generate(x.shape, lambda i: centred[i] * _along(scale, i, axis, block_size), dtype)


@operator("MatMulInteger")
def matmul_integer(
    node: Node, a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None
) -> Tensor:
    return matmul(node, _centred(a, _vector(a_zero), -2, INT32), _centred(b, _vector(b_zero), -1, INT32))


@operator("ConvInteger")
def conv_integer(
    node: Node, x: Tensor, w: Tensor, x_zero: Tensor | None = None, w_zero: Tensor | None = None, **window: Any
) -> Tensor:
    return conv(node, _centred(x, x_zero, 1, INT32), _centred(w, w_zero, 0, INT32), **window)


def _vector(parameter: Tensor | None) -> Tensor | None:
    if parameter and parameter.rank > 1 and parameter.size not in parameter.shape:
        raise UnsupportedError("its zero points differ from matrix to matrix")
    return parameter and reshape(parameter, [parameter.size])


def _requantized(sums: Tensor, factors: list[tuple[Tensor | None, int]], scale: Tensor, zero: Tensor) -> Tensor:
    def element(i: Shape) -> Scalar:
        first, second = (_along(factor and cast(factor, FLOAT32), i, axis) for factor, axis in factors)
        return _quantized(
            sums[i] * (first * second / _along(cast(scale, FLOAT32), i, 0)), _along(zero, i, 0), zero.dtype
        )

    return generate(sums.shape, element)


@operator("QLinearMatMul")
def quantized_matmul(node: Node, *inputs: Tensor) -> Tensor:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = inputs
    sums = matmul(node, _centred(a, _vector(a_zero), -2, FLOAT32), _centred(b, _vector(b_zero), -1, FLOAT32))
    return _requantized(sums, [(_vector(a_scale), -2), (_vector(b_scale), -1)], scale, zero)


@operator("QLinearConv")
def quantized_conv(node: Node, *inputs: Tensor, **window: Any) -> Tensor:
    x, x_scale, x_zero, w, w_scale, w_zero, scale, zero, *bias = inputs
    sums = conv(
        node,
        _centred(x, x_zero, 1, FLOAT32),
        _centred(w, w_zero, 0, FLOAT32),
        *(cast(b, FLOAT32) for b in bias),
        **window,
    )
    return _requantized(sums, [(x_scale, 1), (w_scale, 1)], scale, zero)
