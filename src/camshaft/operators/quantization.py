"""Operators of quantised models. The forms that integer kernels can use become Quantize and Dequantize."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from camshaft.errors import UnsupportedError
from camshaft.graph.compose import cast, constant, generate, make, reshape, transpose
from camshaft.graph.extents import Shape
from camshaft.graph.functions import value_range
from camshaft.graph.quantized import Dequantize, Quantize
from camshaft.graph.scalars import BYTES, FLOAT32, INT32, UINT8, DType, Scalar, apply, select
from camshaft.graph.tensor import Tensor
from camshaft.operators.elementwise import clamp
from camshaft.operators.linear import gemm, matmul
from camshaft.operators.reductions import PLANS, reduced
from camshaft.operators.registry import OPERATORS, Node, dimension, only, operator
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


def _parameter(given: Tensor | None, x: Tensor, axis: int) -> Tensor | None:
    """As Dequantize takes it, if it has such a form."""
    if given is None or given.size == 1:
        return constant(0, INT32) if given is None else reshape(given, ())
    return given if given.shape == (x.shape[dimension(axis, x.rank)],) else None


def _dequantized(
    x: Tensor, scale: Tensor | None, zero: Tensor | None, axis: int, dtype: DType, block: int = 0
) -> Tensor:
    factor, shift = (
        _parameter(cast(scale, FLOAT32) if scale else constant(1, FLOAT32), x, axis),
        _parameter(zero, x, axis),
    )
    is_kept = x.dtype in BYTES and not block and not x.is_formula and (x.array is None or x.rank > 1)
    if is_kept and factor and shift and factor.array is not None:
        at = dimension(axis, x.rank) if factor.rank or shift.rank else 0
        return make(Dequantize(x, factor, shift, at), x.shape, dtype)
    wide = FLOAT32 if scale else dtype
    centred = generate(x.shape, lambda i: x[i].to(wide) - _along(zero and cast(zero, wide), i, axis, block))
    return generate(x.shape, lambda i: centred[i] * _along(scale, i, axis, block), dtype) if scale else centred


def _centred(x: Tensor, zero: Tensor | None, axis: int, dtype: DType) -> Tensor:
    return _dequantized(x, None, zero, axis, dtype)


def _quantized(x: Tensor, scale: Tensor, zero: Tensor | None, axis: int, dtype: DType, block: int = 0) -> Tensor:
    x, scale, zero = cast(x, FLOAT32), cast(scale, FLOAT32), zero or constant(0, dtype)
    is_fixed = scale.array is not None and zero.array is not None and scale.size == zero.size == 1
    if is_fixed and dtype in BYTES and x.array is None and not x.is_formula and 0 < only(scale).value < math.inf:
        return make(Quantize(x, only(scale).value, only(zero).value), x.shape, dtype)
    shift = cast(zero, FLOAT32)

    def element(i: Shape) -> Scalar:
        steps = apply("rint", x[i] / _along(scale, i, axis, block)) + _along(shift, i, axis, block)
        return clamp(steps, *value_range(dtype)).to(dtype)

    return generate(x.shape, element)


@operator("QuantizeLinear", "com.microsoft.QuantizeLinear")
def quantize(
    node: Node, x: Tensor, scale: Tensor, zero: Tensor | None = None,
    *, axis: int = 1, block_size: int = 0, output_dtype: int = 0, saturate: int = 1, precision: int = 0,
) -> Tensor:  # fmt: skip
    dtype = zero.dtype if zero else dtype_of(output_dtype) if output_dtype else UINT8
    return _quantized(x, scale, zero, axis, dtype, block_size)


@operator("DequantizeLinear", "com.microsoft.DequantizeLinear")
def dequantize(
    node: Node, x: Tensor, scale: Tensor, zero: Tensor | None = None,
    *, axis: int = 1, block_size: int = 0, output_dtype: int = 0,
) -> Tensor:  # fmt: skip
    return _dequantized(x, scale, zero, axis, dtype_of(output_dtype) if output_dtype else scale.dtype, block_size)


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
        return sums[i] * (first * second / _along(cast(scale, FLOAT32), i, 0))

    return _quantized(generate(sums.shape, element), constant(1, FLOAT32), zero, 0, zero.dtype)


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


@operator("com.microsoft.QGemm")
def quantized_gemm(node: Node, *inputs: Tensor, alpha: float = 1.0, transA: int = 0, transB: int = 0) -> Tensor:
    a, a_scale, a_zero, b, b_scale, b_zero, bias, scale, zero = [*inputs, None, None, None][:9]
    assert a and b and a_scale and b_scale
    a, b = (transpose(x, (1, 0)) if flipped else x for x, flipped in [(a, transA), (b, transB)])
    sums = gemm(node, _centred(a, a_zero, 0, FLOAT32), _centred(b, b_zero, 1, FLOAT32), bias and cast(bias, FLOAT32))
    y = generate(sums.shape, lambda i: sums[i] * (only(a_scale) * _along(b_scale, i, 1) * alpha))
    return _quantized(y, scale, zero, 1, zero.dtype) if scale and zero else y


@operator("com.microsoft.MatMulIntegerToFloat")
def matmul_to_float(
    node: Node, a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor,
    a_zero: Tensor | None = None, b_zero: Tensor | None = None, bias: Tensor | None = None,
) -> Tensor:  # fmt: skip
    sums = matmul(node, _centred(a, _vector(a_zero), -2, FLOAT32), _centred(b, _vector(b_zero), -1, FLOAT32))
    y = node.map(lambda total, first, second: total * (first * second), sums, a_scale, b_scale, dtype=a_scale.dtype)
    return node.map(Scalar.__add__, y, bias, dtype=y.dtype) if bias else y


@operator("com.microsoft.DynamicQuantizeMatMul")
def dynamic_matmul(
    node: Node, a: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    low, high = (reduced(a, range(a.rank), 0, PLANS[name]) for name in ("ReduceMin", "ReduceMax"))
    width = apply("max", high[()], 0) - apply("min", low[()], 0)
    scale = generate((), lambda _: select(width > 0, width / 255, 1))
    zero = generate((), lambda _: apply("rint", clamp(-low[()] / scale[()], 0, 255)).to(UINT8))
    return matmul_to_float(node, _quantized(a, scale, zero, 0, UINT8), b, scale, b_scale, zero, b_zero, bias)


def _in_floats(node: Node, triples: Sequence[Any], scale: Tensor, zero: Tensor | None = None, **given: Any) -> Tensor:
    """ONNX Runtime's QLinearX is X between conversions. `triples` has each input with its scale and zero point."""
    plain = dataclasses.replace(node, op_type=node.op_type.removeprefix("QLinear"))
    floats = [_dequantized(x, s, z, 0, FLOAT32) for x, s, z in zip(*[iter(triples)] * 3, strict=True)]
    y = OPERATORS[plain.op_type](plain, *floats, **given)
    assert isinstance(y, Tensor)
    return _quantized(y, scale, zero, 0, triples[0].dtype)


@operator("com.microsoft.QLinearAdd", "com.microsoft.QLinearMul")
def quantized_pair(node: Node, *inputs: Tensor) -> Tensor:
    return _in_floats(node, inputs[:6], *inputs[6:])


@operator(
    *(f"com.microsoft.QLinear{x}" for x in ("Sigmoid", "LeakyRelu", "Softmax", "AveragePool", "GlobalAveragePool"))
)
def quantized_single(
    node: Node, x: Tensor, *others: Tensor, channels_last: int = 0, opset: int = 13, **attributes: Any
) -> Tensor:
    x = transpose(x, (0, x.rank - 1, *range(1, x.rank - 1))) if channels_last else x
    y = _in_floats(dataclasses.replace(node, opset=opset), (x, *others[:2]), *others[2:], **attributes)
    return transpose(y, (0, *range(2, y.rank), 1)) if channels_last else y


@operator("com.microsoft.QLinearWhere")
def quantized_where(node: Node, condition: Tensor, *inputs: Any) -> Tensor:
    yes, no = (_dequantized(inputs[at], inputs[at + 1], inputs[at + 2], 0, FLOAT32) for at in (0, 3))
    return _quantized(node.map(select, condition, yes, no), inputs[6], inputs[7], 0, inputs[0].dtype)


@operator("com.microsoft.QLinearConcat")
def quantized_concat(node: Node, scale: Tensor, zero: Tensor, *inputs: Tensor, axis: int) -> Tensor:
    return _in_floats(node, inputs, scale, zero, axis=axis)
