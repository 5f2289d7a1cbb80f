"""What ONNX Runtime's quantisers write into models. Each is its float operator, between conversions."""

import dataclasses
from typing import Any

import numpy as np

from camshaft.errors import UnsupportedError
from camshaft.graph.compose import cast, constant, generate, narrow, reshape, transpose
from camshaft.graph.extents import Extent, Shape, ceil_divide, product
from camshaft.graph.scalars import FLOAT32, Scalar, apply, lift, select
from camshaft.graph.tensor import Tensor
from camshaft.operators.elementwise import clamp
from camshaft.operators.indexing import gather
from camshaft.operators.linear import gemm, matmul
from camshaft.operators.reductions import PLANS, reduced
from camshaft.operators.registry import OPERATORS, Node, dimension, operator


def _standard(name: str, node: Node, *inputs: Tensor | None, **attributes: Any) -> Tensor:
    result = OPERATORS[name](dataclasses.replace(node, op_type=name, wanted=[True]), *inputs, **attributes)
    assert isinstance(result, Tensor)
    return result


def _real(node: Node, x: Tensor, scale: Tensor, zero: Tensor | None = None, axis: int = 1) -> Tensor:
    return _standard("DequantizeLinear", node, x, scale, zero, axis=axis)


def _like(node: Node, x: Tensor, y: Tensor, scale: Tensor, zero: Tensor | None = None) -> Tensor:
    """`y`, quantised to the type of `x`."""
    return _standard("QuantizeLinear", node, y, scale, zero or constant(0, x.dtype))


@operator("com.microsoft.QuantizeLinear", "com.microsoft.DequantizeLinear")
def conversion(node: Node, *inputs: Tensor, axis: int = 1) -> Tensor:
    return _standard(node.op_type, node, *inputs, axis=axis)


@operator(
    *(
        f"com.microsoft.QLinear{name}"
        for name in ["Sigmoid", "LeakyRelu", "Softmax", "AveragePool", "GlobalAveragePool"]
    )
)
def of_one(
    node: Node, x: Tensor, x_scale: Tensor, x_zero: Tensor | None, scale: Tensor, zero: Tensor | None = None,
    *, channels_last: int = 0, opset: int = 13, **attributes: Any,
) -> Tensor:  # fmt: skip
    real = _real(node, x, x_scale, x_zero)
    real = transpose(real, (0, x.rank - 1, *range(1, x.rank - 1))) if channels_last else real
    y = _standard(node.op_type.removeprefix("QLinear"), dataclasses.replace(node, opset=opset), real, **attributes)
    return _like(node, x, transpose(y, (0, *range(2, x.rank), 1)) if channels_last else y, scale, zero)


@operator("com.microsoft.QLinearAdd", "com.microsoft.QLinearMul")
def of_two(node: Node, *inputs: Any) -> Tensor:
    y = _standard(node.op_type.removeprefix("QLinear"), node, _real(node, *inputs[:3]), _real(node, *inputs[3:6]))
    return _like(node, inputs[0], y, *inputs[6:])


@operator("com.microsoft.QLinearWhere")
def quantized_where(node: Node, condition: Tensor, *inputs: Any) -> Tensor:
    y = _standard("Where", node, condition, _real(node, *inputs[:3]), _real(node, *inputs[3:6]))
    return _like(node, inputs[0], y, *inputs[6:])


@operator("com.microsoft.QLinearConcat")
def quantized_concat(node: Node, scale: Tensor, zero: Tensor, *inputs: Any, axis: int) -> Tensor:
    parts = [_like(node, zero, _real(node, *inputs[at : at + 3]), scale, zero) for at in range(0, len(inputs), 3)]
    return _standard("Concat", node, *parts, axis=axis)


@operator("com.microsoft.QGemm")
def quantized_gemm(
    node: Node, a: Tensor, a_scale: Tensor, a_zero: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor,
    c: Tensor | None = None, scale: Tensor | None = None, zero: Tensor | None = None,
    *, alpha: float = 1.0, transA: int = 0, transB: int = 0,
) -> Tensor:  # fmt: skip
    b = transpose(b, (1, 0)) if transB else b
    sums = gemm(node, _centred(node, a, a_zero), _centred(node, b, b_zero), c and cast(c, FLOAT32), transA=transA)
    y = node.map(lambda total, first, second: total * (alpha * first * second), sums, a_scale, b_scale)
    return _like(node, a, y, scale, zero) if scale else y


def _centred(node: Node, x: Tensor, zero: Tensor | None) -> Tensor:
    return node.map(Scalar.__sub__, cast(x, FLOAT32), cast(zero, FLOAT32)) if zero else cast(x, FLOAT32)


@operator("com.microsoft.MatMulIntegerToFloat")
def matmul_to_float(
    node: Node, a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor,
    a_zero: Tensor | None = None, b_zero: Tensor | None = None, bias: Tensor | None = None,
) -> Tensor:  # fmt: skip
    sums = matmul(node, _centred(node, a, a_zero), _centred(node, b, b_zero))
    y = node.map(lambda total, first, second: total * (first * second), sums, a_scale, b_scale, dtype=a_scale.dtype)
    return node.map(Scalar.__add__, y, bias, dtype=y.dtype) if bias else y


@operator("com.microsoft.DynamicQuantizeMatMul")
def dynamic_matmul(
    node: Node, a: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    low, high = (reduced(a, range(a.rank), 0, PLANS[name]) for name in ("ReduceMin", "ReduceMax"))
    width = apply("max", high[()], 0) - apply("min", low[()], 0)
    scale = generate((), lambda _: select(width > 0, width / 255, 1))
    zero = generate((), lambda _: apply("rint", clamp(-low[()] / scale[()], 0, 255)).to(np.dtype("u1")))
    return matmul_to_float(
        node, _standard("QuantizeLinear", node, a, scale, zero), b, scale, b_scale, zero, b_zero, bias
    )


def _unpacked(packed: Tensor, bits: int, count: Extent) -> Tensor:
    """The first `count` numbers of each row of bytes, lowest bits first."""
    if bits not in (2, 4, 8) or packed.dtype != np.uint8:
        raise UnsupportedError("its numbers are not bytes that hold 2, 4 or 8 bits each")

    def number(i: Shape) -> Scalar:
        return apply("shr", packed[i[:-1]], lift(i[-1] * bits, packed.dtype)) & (2**bits - 1)

    numbers = generate((*packed.shape, 8 // bits), number)
    return narrow(reshape(numbers, (*packed.shape[:-1], packed.shape[-1] * (8 // bits))), packed.rank - 1, 0, count)


def _in_blocks(node: Node, numbers: Tensor, scales: Tensor, zeros: Tensor | None, bits: int) -> Tensor:
    """The real values of numbers whose last two dimensions are the block and the place in it."""
    blocks, shape = numbers.shape[-2], numbers.shape[:-1]

    def per_block(x: Tensor, last: Extent) -> Tensor:
        node.same(x.size, product(shape[:-1]) * last, "the number of scales or zero points and that of blocks")
        return reshape(x, (*shape[:-1], last))

    scales = per_block(scales, blocks)
    if zeros is not None and zeros.dtype.kind == "f":
        zeros = per_block(zeros, blocks)
    elif zeros is not None:
        zeros = _unpacked(per_block(zeros, ceil_divide(blocks * bits, 8)), bits, blocks)

    def element(i: Shape) -> Scalar:
        return (numbers[i].to(FLOAT32) - (zeros[i[:-1]].to(FLOAT32) if zeros else 2 ** (bits - 1))) * scales[i[:-1]]

    return generate(numbers.shape, element, scales.dtype)


@operator("com.microsoft.MatMulNBits")
def matmul_of_few_bits(
    node: Node, a: Tensor, packed: Tensor, scales: Tensor, zeros: Tensor | None = None,
    groups: Tensor | None = None, bias: Tensor | None = None,
    *, K: int, N: int, block_size: int, bits: int = 4, accuracy_level: int = 0,
) -> Tensor:  # fmt: skip
    blocks = -(-K // block_size)
    if groups or packed.size != N * blocks * block_size * bits // 8:
        raise UnsupportedError("its weights are reordered or left out")
    numbers = _unpacked(reshape(packed, (N, blocks, block_size * bits // 8)), bits, block_size)
    rows = reshape(_in_blocks(node, numbers, scales, zeros, bits), (N, blocks * block_size))
    y = matmul(node, a, transpose(narrow(rows, 1, 0, K), (1, 0)))
    return node.map(Scalar.__add__, y, bias, dtype=y.dtype) if bias else y


@operator("com.microsoft.GatherBlockQuantized")
def gather_from_blocks(
    node: Node, packed: Tensor, indices: Tensor, scales: Tensor, zeros: Tensor | None = None,
    *, bits: int = 4, block_size: int = 128, gather_axis: int = 0, quantize_axis: int = 1,
) -> Tensor:  # fmt: skip
    """Only the rows that are asked for are unpacked."""
    width, last = packed.shape[-1] * (8 // bits), packed.rank - 1
    if (dimension(gather_axis, packed.rank), dimension(quantize_axis, packed.rank)) != (
        0,
        last,
    ) or width % block_size != 0:
        raise UnsupportedError("it does not pick rows of whole blocks")
    rows, factors = (gather(node, table, indices) for table in (packed, scales))
    numbers = reshape(_unpacked(rows, bits, width), (*rows.shape[:-1], width // block_size, block_size))
    values = _in_blocks(node, numbers, factors, zeros and gather(node, zeros, indices), bits)
    return reshape(values, (*rows.shape[:-1], width))
