"""A layer is one kernel's job: a primitive whose sources and result have their strides.

It holds no names and no weights, so layers that look alike share their code and their timings.
"""

import functools
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from camshaft.ir.extents import Extent, Shape, SymbolicDim, product, total
from camshaft.ir.indexing import concrete, dot
from camshaft.ir.linear import Linear, LinearSpace
from camshaft.ir.primitives import (
    Attention,
    BackToBack,
    Contraction,
    Conv,
    ExpandedDepthwise,
    GemmNorm,
    Mlp,
    Primitive,
    Recurrent,
    Reduce,
    loads,
    sources,
    whole_sources,
)
from camshaft.ir.scalars import DType, Source

SMALL_SUM_BITS = 26  # the sign included


@dataclass(frozen=True)
class Operand(Source):
    """A kernel's pointer argument, with the shape and strides by which it is read or written."""

    slot: int  # which of the kernel's pointers; the result's is 0
    dtype: DType
    shape: Shape
    strides: Shape
    alignment: int = 16  # bytes that divide the pointer, up to 16
    is_constant: bool = False

    def address(self, index: Shape) -> Extent:
        return dot(index, self.strides)

    @property
    def span(self) -> Extent:
        """Elements from the first to past the last, when no dimension is empty or runs backwards."""
        return self.address(tuple(extent - 1 for extent in self.shape)) + 1

    @property
    def distinct(self) -> Extent:
        """The number of distinct elements, not counting those that broadcasting repeats."""
        return product(extent for extent, stride in zip(self.shape, self.strides, strict=True) if stride != 0)

    def reach(self, sizes: Mapping[int, int]) -> range:
        """The byte offsets that the operand covers. They start below 0 where a stride is negative."""
        shape = concrete(self.shape, sizes)
        size = self.dtype.itemsize
        moves = [(extent - 1) * stride for extent, stride in zip(shape, concrete(self.strides, sizes), strict=True)]
        first = sum(min(move, 0) for move in moves)
        last = sum(max(move, 0) for move in moves)
        return range(0) if 0 in shape else range(first * size, (last + 1) * size)

    def arranged(self, array: np.ndarray) -> np.ndarray:
        """A constant's elements as they lie in memory."""
        strides = concrete(self.strides)
        return np.ascontiguousarray(array.transpose(sorted(range(array.ndim), key=lambda d: -strides[d])), self.dtype)

    def __str__(self) -> str:
        return f"p{self.slot}"


@dataclass(frozen=True)
class DeviceSizes:
    """The symbolic dimensions that a GPU kernel reads from memory. It is launched for their upper bounds."""

    table: Operand  # has each value at its dimension's number
    dims: tuple[SymbolicDim, ...]
    offsets: Shape  # by slot: the elements that the kernel adds to each pointer


@dataclass(frozen=True)
class Layer:
    op: Primitive
    result: Operand
    device_sizes: DeviceSizes | None = None
    has_small_sums: bool = False  # whether an INT8 convolution's weights keep any input's sums in `SMALL_SUM_BITS`

    @functools.cached_property
    def operands(self) -> tuple[Operand, ...]:
        """The result and the sources, by slot."""
        table = [self.device_sizes.table] if self.device_sizes else []
        return (self.result, *sorted(sources(self.op), key=lambda operand: operand.slot), *table)

    @property
    def weights(self) -> Operand | None:
        """The constant that a tactic may rearrange when the engine is built."""
        if isinstance(self.op, Linear):
            return self.op.stored
        op = self.op.first if isinstance(self.op, BackToBack | GemmNorm) else self.op
        weights = op.weights if isinstance(op, Contraction | Recurrent | Mlp | ExpandedDepthwise) else None
        return weights if weights is not None and weights.is_constant else None

    @functools.cached_property
    def signature(self) -> str:
        return repr((self.op, self.operands, *filter(None, [self.device_sizes, self.has_small_sums])))

    @property
    def kind(self) -> str:
        op = self.op
        if not isinstance(op, Conv):
            return "MatMul" if isinstance(op, Linear) else type(op).__name__
        name = "ConvTranspose" if op.transposed else "Depthwise" if op.is_depthwise else "Conv"
        return f"{name} {'x'.join(map(str, op.weights.shape[2:]))}"

    @property
    def traffic(self) -> Extent:
        """The fewest bytes that the layer can move, for its roofline. A gather counts only the elements it reads."""
        visits = product(self.result.shape + (self.op.window if isinstance(self.op, Reduce) else ()))
        tables = {load.value for load in loads(self.op) if load.position is None}
        counts = {x: visits if x in tables else x.distinct for x in self.operands}
        if isinstance(self.op, Linear):  # it may use only some columns of its weights
            used = LinearSpace.valid(self.op, self.result.shape).n
            counts |= {x: x.distinct // self.op.padded_n * used for x in whole_sources(self.op)}
        return total(x.dtype.itemsize * count for x, count in counts.items())

    @property
    def operations(self) -> Extent:
        """The textbook algorithm's multiplications and additions; for maps and reductions, the terms evaluated."""
        op, count = self.op.first if isinstance(self.op, GemmNorm) else self.op, product(self.result.shape)
        if isinstance(op, Conv):
            return 2 * product(op.weights.shape[1:]) * (product(op.x.shape) if op.transposed else count)
        if isinstance(op, Contraction):
            return 2 * product(self.result.shape[:-1]) * op.weights.shape[-1] * op.x.shape[-1]
        if isinstance(op, Linear):
            space = LinearSpace.valid(op, self.result.shape)
            return 2 * space.m * space.n * product(op.window)
        if isinstance(op, Mlp):
            return 4 * count * op.weights.shape[1]
        if isinstance(op, BackToBack):
            return 2 * (count // op.second.shape[0]) * (product(op.first.weights.shape) + product(op.second.shape))
        if isinstance(op, ExpandedDepthwise):
            return 2 * (product(op.x.shape) * op.weights.shape[1] + count * product(op.filter_shape))
        if isinstance(op, Attention):
            return 2 * (count + product(op.queries.shape)) * op.keys.shape[-1]
        if isinstance(op, Recurrent):
            return 2 * count * product(op.weights.shape[1:3])
        return count * product(op.window) if isinstance(op, Reduce) else count
