"""Describes matrix products and convolutions as one batched, implicit GEMM.

M counts the rows of the output (pixels or tokens) and N its columns (channels). Each output sums
over the filter's taps and, within a tap, over K. A batch entry is a matrix of a batched MatMul,
a group of a convolution, or one phase of a transposed convolution.
"""

import math
from abc import ABC, abstractmethod

import numpy as np

from camshaft.backends.contractions import accumulator_type
from camshaft.backends.packing import zero_padded
from camshaft.backends.reads import Coordinates, with_reads
from camshaft.ir import scalars
from camshaft.ir.extents import Extent, Shape, as_atom, ceil_divide, product, slope, substitute
from camshaft.ir.indexing import axes, axis, bind, concrete, is_static, unflatten
from camshaft.ir.layer import Layer, Operand
from camshaft.ir.primitives import GATE_RUN, Conv, MatMul
from camshaft.ir.scalars import FLOAT8, FLOAT32, HALF_TYPES, INT8, INT8_TYPES, INT32, TRUE, Scalar, within
from camshaft.passes.orders import fills_a_vector


class GemmProblem(ABC):
    """The sizes of a GEMM, and the maps from its rows and columns to the layer's operands."""

    m_shape: Shape  # the output dimensions that M flattens
    n: Extent
    k: Extent  # within one tap
    k_stride: Extent  # in `x`
    batch: Extent = 1
    filter_shape: tuple[int, ...] = ()
    blocks: tuple[int, int] | None = None  # see `Conv`
    halves: int = 1  # 2 for a gated `MatMul`, whose N counts both
    row_sums: bool = False  # see `MatMul`
    partner: int = 0  # see `MatMul`

    def __init__(self, layer: Layer, op: Conv[Operand] | MatMul[Operand]) -> None:
        self.x, self.weights, self.result = op.x, op.weights, layer.result
        self.epilogue, self.is_exact = with_reads(op.body), op.is_exact

    @property
    def m(self) -> Extent:
        return product(self.m_shape)

    @property
    def result_n(self) -> Extent:
        return self.n // self.halves

    @property
    def taps(self) -> int:
        return math.prod(self.filter_shape)

    @property
    def is_int8(self) -> bool:
        return self.weights.dtype == INT8

    def suits_width(self, block_n: int) -> bool:
        """Whether tiles may have so many columns. With partners, each must be made of whole heads."""
        return not self.partner or (block_n % (2 * self.partner) == 0 and self.n % block_n == 0)

    def input_address(self, row: Extent, batch: Extent, tap: Shape) -> tuple[Extent, Scalar]:
        """The address in `x` of a row's first element under a tap, and the condition that it is not padding."""
        row_axes, tap_axes = axes(self.m_shape, "m"), axes(self.filter_shape, "t")
        batch_axis = axis("batch", self.batch)
        index = self.input_index(row_axes, batch_axis, tap_axes)
        in_bounds = within(index[2:], self.x.shape[2:]) & self.has_tap(batch_axis, tap_axes) if tap_axes else TRUE
        at = bind((*row_axes, batch_axis, *tap_axes), (*unflatten(row, self.m_shape), batch, *tap))
        return substitute(self.x.address(index), at), scalars.substitute(in_bounds, at)

    def has_tap(self, batch: Extent, tap: Shape) -> Scalar:
        """The condition that a tap is part of the model's filter. Another has weights of 0, and must read no NaN."""
        return TRUE

    def output_element(self, row: Shape, batch: Extent, column: Extent) -> tuple[Coordinates, Extent]:
        """An output's coordinates for the epilogue, and its address in the result."""
        index = self.output_index(row, batch, column)
        return bind(axes(self.result.shape), index), self.result.address(index)

    def output_guard(self, row: Shape, batch: Extent) -> Scalar:
        """The condition that a row of the GEMM is part of the result."""
        return TRUE

    def input_row_stride(self) -> Extent | None:
        """The leading dimension of the input, unless its rows are not evenly spaced."""
        row = axis("row", self.m)
        atom = as_atom(row)
        input_address, in_bounds = self.input_address(row, 0, (0,) * len(self.filter_shape))
        if atom is None or self.taps > 1 or in_bounds is not TRUE or self.batch != 1:
            return None
        return slope(input_address, atom)

    def row_stride_in(self, operand: Operand) -> Extent | None:
        """The leading dimension of an operand that has the result's shape, unless its rows are not evenly spaced."""
        row = axis("row", self.m)
        atom = as_atom(row)
        return slope(operand.address(self.output_index(unflatten(row, self.m_shape), 0, 0)), atom) if atom else None

    def column_stride_in(self, operand: Operand) -> Extent:
        return operand.strides[1 if self.filter_shape else -1]

    @abstractmethod
    def input_index(self, row: Shape, batch: Extent, tap: Shape) -> Shape:
        """The index in `x` of a row's first element under a tap."""

    @abstractmethod
    def output_index(self, row: Shape, batch: Extent, column: Extent) -> Shape:
        """The index of an output in the result."""

    @abstractmethod
    def weight_address(self, batch: Extent, tap: Shape, k: Extent, column: Extent) -> Extent:
        """The address of an element of weights that are not packed."""

    @abstractmethod
    def weight_matrices(self, weights: np.ndarray) -> np.ndarray:
        """The weights as [batch, tap, K, N]."""


class MatMulProblem(GemmProblem):
    def __init__(self, layer: Layer, op: MatMul[Operand]) -> None:
        super().__init__(layer, op)
        self.batch_shape = op.weights.shape[:-2]
        self.batch = product(self.batch_shape)
        self.m_shape = op.x.shape[len(self.batch_shape) : -1]
        self.n, self.halves = op.weights.shape[-1], 1 + op.gated
        self.row_sums, self.partner = op.row_sums, op.partner
        self.k, self.k_stride = op.x.shape[-1], op.x.strides[-1]

    def input_index(self, row: Shape, batch: Extent, tap: Shape) -> Shape:
        return self.output_index(row, batch, 0)

    def output_index(self, row: Shape, batch: Extent, column: Extent) -> Shape:
        return (*unflatten(batch, self.batch_shape), *row, column)

    def weight_address(self, batch: Extent, tap: Shape, k: Extent, column: Extent) -> Extent:
        return self.weights.address((*unflatten(batch, self.batch_shape), k, column))

    def weight_matrices(self, weights: np.ndarray) -> np.ndarray:
        runs = weights.reshape(len(weights), 2, -1, GATE_RUN).swapaxes(1, 2) if self.halves == 2 else weights
        return runs.reshape(-1, 1, *weights.shape[-2:])


class ConvProblem(GemmProblem):
    def __init__(self, layer: Layer, op: Conv[Operand]) -> None:
        super().__init__(layer, op)
        samples, channels, *spatial = layer.result.shape
        self.groups, self.strides, self.dilations, self.pads = op.groups, op.strides, op.dilations, op.pads
        self.filter_shape = concrete(op.weights.shape[2:])
        self.batch, self.blocks = op.groups, op.blocks
        self.m_shape = (samples, *spatial)
        self.n = channels // op.groups
        self.k, self.k_stride = op.x.shape[1] // op.groups, op.x.strides[1]

    def input_index(self, row: Shape, batch: Extent, tap: Shape) -> Shape:
        dimensions = zip(row[1:], tap, self.strides, self.dilations, self._pads_of(batch), strict=True)
        pixel = [out * stride + offset * dilation - pad for out, offset, stride, dilation, pad in dimensions]
        return (row[0], batch % self.groups * self.k, *pixel)

    def _pads_of(self, batch: Extent) -> Shape:
        return self.pads

    def output_index(self, row: Shape, batch: Extent, column: Extent) -> Shape:
        return (row[0], batch * self.n + column, *row[1:])

    def weight_address(self, batch: Extent, tap: Shape, k: Extent, column: Extent) -> Extent:
        return self.weights.address((batch * self.n + column, k, *tap))

    def weight_matrices(self, weights: np.ndarray) -> np.ndarray:
        return weights.reshape(self.groups, -1, weights.shape[1], self.taps).transpose(0, 3, 2, 1)


class TransposedConvProblem(ConvProblem):
    """A transposed convolution by sub-pixel decomposition: each phase of the stride is a small stride-1 convolution.

    With `aligned`, all phases read the same input windows, at the cost of one more output in each dimension.
    """

    def __init__(self, layer: Layer, op: Conv[Operand], aligned: bool) -> None:
        super().__init__(layer, op)
        self.upsampling, self.crops, self.aligned = op.strides, op.pads, aligned
        self.filter_shape = tuple(-(-taps // s) for taps, s in zip(self.filter_shape, op.strides, strict=True))
        self.strides = (1,) * len(self.filter_shape)
        self.batch = op.groups * math.prod(op.strides)
        dimensions = zip(layer.result.shape[2:], op.pads, op.strides, strict=True)
        per_phase = [ceil_divide(size + (crop % stride if aligned else 0), stride) for size, crop, stride in dimensions]
        self.m_shape = (self.m_shape[0], *per_phase)
        self.pads = self._pads_of(0)

    def _phase_origins(self, batch: Extent) -> list[tuple[Extent, Extent]]:
        """For each dimension, the phase and the input position under the last tap of the first window."""
        phases = unflatten(batch // self.groups, self.upsampling)
        return [
            (phase, crop // stride if self.aligned else ceil_divide(crop - phase, stride))
            for phase, crop, stride in zip(phases, self.crops, self.upsampling, strict=True)
        ]

    def _pads_of(self, batch: Extent) -> Shape:
        dimensions = zip(self.filter_shape, self._phase_origins(batch), strict=True)
        return tuple(taps - 1 - origin for taps, (_, origin) in dimensions)

    def output_index(self, row: Shape, batch: Extent, column: Extent) -> Shape:
        dimensions = zip(row[1:], self._phase_origins(batch), self.upsampling, self.crops, strict=True)
        pixel = [(out + origin) * stride + phase - crop for out, (phase, origin), stride, crop in dimensions]
        return (row[0], batch % self.groups * self.n + column, *pixel)

    def has_tap(self, batch: Extent, tap: Shape) -> Scalar:
        phases = unflatten(batch // self.groups, self.upsampling)
        dimensions = zip(self.filter_shape, tap, self.upsampling, phases, strict=True)
        return within(
            [(taps - 1 - at) * stride + phase for taps, at, stride, phase in dimensions], self.weights.shape[2:]
        )

    def output_guard(self, row: Shape, batch: Extent) -> Scalar:
        return within(self.output_index(row, batch, 0)[2:], self.result.shape[2:])

    def weight_matrices(self, weights: np.ndarray) -> np.ndarray:
        # Each dimension of the filter splits into [tap, phase].
        splits = list(zip(self.filter_shape, self.upsampling, strict=True))
        padded = zero_padded(weights, [*weights.shape[:2], *(taps * phases for taps, phases in splits)])
        split = padded.reshape(self.groups, -1, weights.shape[1], *(size for pair in splits for size in pair))
        tap_axes = tuple(range(3, split.ndim, 2))
        phase_axes = tuple(range(4, split.ndim, 2))
        ordered = np.flip(split, tap_axes).transpose(*phase_axes, 0, *tap_axes, 1, 2)
        return ordered.reshape(-1, self.taps, *ordered.shape[-2:])


def as_gemm(layer: Layer, aligned: bool = False) -> GemmProblem | None:
    """The layer as a GEMM of floats or of INT8, or None if it is not one or is better off as a loop nest."""
    op = layer.op
    if not isinstance(op, Conv | MatMul) or 0 in op.x.shape + op.weights.shape:
        return None
    is_int8 = accumulator_type(op) == INT32 and op.weights.dtype == INT8
    if op.x.dtype not in (INT8_TYPES if is_int8 else (FLOAT32, *HALF_TYPES, FLOAT8)):
        return None
    if isinstance(op, MatMul):
        return MatMulProblem(layer, op)
    if not is_static([op.x.shape[1]]) or op.is_depthwise:
        return None
    if layer.weights is None and (op.transposed or is_int8 or op.weights.shape[0] // op.groups in range(4)):
        return None
    if layer.result.shape[1] == 1 and op.x.strides[1] != 1 and fills_a_vector(op.x.shape[1]):
        return None  # one filter over planes, which the layout leaves so that vectors can run along their rows
    if op.transposed:
        return TransposedConvProblem(layer, op, aligned) if set(op.dilations) == {1} else None
    return ConvProblem(layer, op)


def gemm_of(layer: Layer) -> GemmProblem:
    """The GEMM of a layer that is known to be one, because a GEMM tactic was offered for it."""
    gemm = as_gemm(layer)
    assert gemm is not None
    return gemm
