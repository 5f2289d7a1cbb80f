"""The textbook definitions of MatMul and Conv as reductions, from which their reference kernels are generated."""

from camshaft.ir.extents import Extent, Shape
from camshaft.ir.indexing import axes
from camshaft.ir.layer import Operand
from camshaft.ir.primitives import Contraction, Conv, MatMul, Reduce, Reduction
from camshaft.ir.scalars import INT64, DType, Scalar, computed_as, every, lift, select, walk, within


def accumulator_type(op: Contraction[Operand]) -> DType:
    """The type that the products are summed in. For INT8 it is wider than the operands'."""
    return next((node.dtype for node in walk(op.body) if node.op == "accumulator"), computed_as(op.x.dtype))


def as_reduce(op: Contraction[Operand], shape: Shape) -> Reduce:
    """The contraction as a sum of products for each element of a result of this shape."""
    assert isinstance(op, Conv | MatMul)
    return _convolution(op, shape) if isinstance(op, Conv) else _matmul(op, shape)


def in_block(blocks: tuple[int, int], k: Extent, column: Extent) -> Scalar:
    """The condition that a group's weight lies in one of the blocks on its diagonal; see `Conv`."""
    inputs, outputs = blocks
    return within([k - column // outputs * inputs], [inputs])


def _matmul(op: MatMul[Operand], shape: Shape) -> Reduce:
    window, dtype = op.x.shape[-1:], accumulator_type(op)
    *row, column = axes(shape)
    (k,) = axes(window, "r")
    weights = (op.weights[(*row[:-1], k, each)[-len(op.weights.shape) :]] for each in op.columns_of(column))
    x = op.x[*row, k].to(dtype)
    terms = [x * weight.to(dtype) for weight in weights]
    terms += [x, x * x] if op.row_sums else []
    return Reduce(op.body, window, tuple(Reduction("add", term) for term in terms))


def _convolution(op: Conv[Operand], shape: Shape) -> Reduce:
    group_inputs, group_outputs = op.x.shape[1] // op.groups, shape[1] // op.groups
    window, dtype = (*op.weights.shape[2:], group_inputs), accumulator_type(op)
    sample, channel, *pixel = axes(shape)
    *taps, k = axes(window, "r")
    input_channel = channel // group_outputs * group_inputs + k
    dimensions = list(zip(pixel, taps, op.strides, op.dilations, op.pads, strict=True))
    if op.transposed:
        upsampled = [(out + pad - tap * dilation, stride) for out, tap, stride, dilation, pad in dimensions]
        is_on_grid = every(lift(position % stride, INT64).equals(0) for position, stride in upsampled)
        input_pixel = [position // stride for position, stride in upsampled]
        value = select(is_on_grid, op.x.padded((sample, input_channel, *input_pixel), 0), 0)
        weight = op.weights[input_channel, channel % group_outputs, *taps]
    else:
        input_pixel = [out * stride + tap * dilation - pad for out, tap, stride, dilation, pad in dimensions]
        value = op.x.padded((sample, input_channel, *input_pixel), 0)
        if op.blocks:
            value = select(in_block(op.blocks, k, channel % group_outputs), value, 0)
        weight = op.weights[channel, k, *taps]
    return Reduce(op.body, window, (Reduction("add", value.to(dtype) * weight.to(dtype)),))
