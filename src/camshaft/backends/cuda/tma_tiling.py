"""A GEMM's tiles as boxes for TMA.

An M tile is a box of samples and pixels. TMA fills what lies outside the image with zeros, so the
padding costs nothing and the main loop does no address arithmetic. For a strided convolution it steps over pixels.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias, TypeVar

from camshaft.backends.cuda.tensor_maps import (
    LONGEST_BOX,
    Descriptor,
    TmaLayout,
    input_layout,
    m_dimensions,
    m_steps,
    pixel_of,
)
from camshaft.backends.cuda.tile import COLUMN, ROW
from camshaft.backends.cuda.writer import CudaWriter
from camshaft.backends.gemm_problem import GemmProblem, as_gemm
from camshaft.ir.extents import Extent, Shape, ceil_divide, product
from camshaft.ir.indexing import concrete, unflatten
from camshaft.ir.layer import Layer, Operand
from camshaft.ir.scalars import FLOAT8, HALF_TYPES, INT32, TRUE, DType, select
from camshaft.program.target import Feature, Target

T = TypeVar("T")
Box: TypeAlias = tuple[int, ...]  # of rows: a length along each of `m_dimensions`


def as_tma_gemm(layer: Layer, target: Target) -> GemmProblem | None:
    """The layer as a GEMM, if TMA can load both of its operands as tensor cores take them."""
    gemm = as_gemm(layer)
    if gemm is None or not target.has(Feature.TMA) or layer.weights is None or layer.device_sizes:
        return None
    is_narrow = gemm.is_int8 or gemm.x.dtype == gemm.weights.dtype in (*HALF_TYPES, FLOAT8)
    return gemm if is_narrow and not gemm.blocks and input_layout(gemm) else None


def block_k_for(gemm: GemmProblem, k: int) -> int:
    """The length of the K tiles that cover a tap of `k` channels at the least cost."""
    itemsize = gemm.x.dtype.itemsize
    choices = (128, 64, 32) if itemsize == 1 else (128, 64)
    return min(choices, key=lambda size: -(-k * itemsize // size) * (size + 24)) // itemsize


def boxes_of(gemm: GemmProblem, block_m: int) -> Iterator[Box]:
    """Yields the boxes of so many rows that TMA can load."""
    sizes = [1 << n for n in range(block_m.bit_length())]
    sides = ([size for size in sizes if size * step <= LONGEST_BOX] for step in m_steps(gemm))
    return (box for box in itertools.product(*sides) if math.prod(box) == block_m)


def box_count(dimensions: Sequence[int], box: Box) -> int:
    return math.prod(-(-extent // size) for extent, size in zip(dimensions, box, strict=True))


def box_rank(dimensions: Sequence[int], box: Box) -> tuple[int, ...]:
    """Sorts first the most compact of the boxes that waste least at the edges."""
    return box_count(dimensions, box), box[0], sum(box), -box[-1]


@dataclass(frozen=True)
class TilePart:
    """Where some of a tile's outputs are, as blocks of positions."""

    row: Shape
    batch: Extent
    column: Extent
    ranges: list[Extent]  # that have the masks


class TmaTiling:
    """Cuts a GEMM into tiles of the rows in `box_m` by `block_n` columns, which are summed `block_k` at a time.

    A box lies in shared memory with its `outermost` dimension first, and then the others in their order.
    """

    def __init__(
        self, code: CudaWriter, gemm: GemmProblem, box_m: Box, block_n: int, block_k: int, outermost: int = 0
    ) -> None:
        self._order = sorted(range(len(box_m)), key=lambda at: at != outermost)
        self._code, self._gemm, self._box_m, self._block_n, self._block_k = code, gemm, box_m, block_n, block_k
        self._n_tiles, self.k_tiles_per_tap = ceil_divide(gemm.n, block_n), ceil_divide(gemm.k, block_k)
        self.counts = (*map(ceil_divide, m_dimensions(gemm), box_m), gemm.batch, self._n_tiles)
        self.k_tiles = gemm.taps * self.k_tiles_per_tap
        self._packed_shape = gemm.batch * self._n_tiles * block_n, self.k_tiles * block_k  # as `pack_k_major` has it

    def place(self, tile: Extent) -> tuple[Shape, Extent, Extent]:
        """A tile's first row, its batch entry and its first column."""
        *box, batch, n_tile = self._code.coordinates(self._code.serpentine(tile, product(self.counts)), self.counts)
        return tuple(at * size for at, size in zip(box, self._box_m, strict=True)), batch, n_tile * self._block_n

    def ordered(self, per_dimension: Sequence[T]) -> tuple[T, ...]:
        """Values for the dimensions of M, and perhaps for the channels, in the order that descriptors have them."""
        return (*(per_dimension[at] for at in self._order), *per_dimension[len(self._order) :])

    def descriptor(self, operand: Operand, layout: TmaLayout | None, box: Box, steps: Box = ()) -> Descriptor:
        """Of an operand that is laid out as [*m_dimensions, channels]."""
        assert layout
        shape, strides = map(self.ordered, layout)
        return Descriptor(self._code, operand, (shape, strides), self.ordered(box), steps and self.ordered(steps))

    def input_descriptor(self, box: Box, dtype: DType) -> Descriptor:
        """Of the input, whose elements are taken to be of this type."""
        x = dataclasses.replace(self._gemm.x, dtype=dtype)
        return self.descriptor(x, input_layout(self._gemm), (*box, self._block_k), (*m_steps(self._gemm), 1))

    @property
    def weight_bytes(self) -> int:
        return math.prod(concrete(self._packed_shape)) * self._gemm.weights.dtype.itemsize

    def weight_descriptor(self, columns: int) -> Descriptor:
        shape = self._packed_shape
        return Descriptor(self._code, self._gemm.weights, (shape, (shape[1], 1)), (columns, self._block_k))

    def input_origin(self, origin: Shape, batch: Extent, k_tile: Extent) -> Shape:
        """Where a box of the input starts. For a tap that the filter lacks it lies past K, where TMA reads zeros."""
        code, gemm, per_tap = self._code, self._gemm, self.k_tiles_per_tap
        *tap, channel_tile = unflatten(k_tile, (*gemm.filter_shape, per_tap))
        start = origin if len(origin) == 1 else pixel_of(gemm.input_index(origin, batch, tuple(tap)))
        if (has_tap := gemm.has_tap(batch, tuple(tap))) is not TRUE:
            channel_tile = code.position(code.value(select(has_tap, channel_tile, per_tap).to(INT32)), per_tap + 1)
        return self.ordered((*start, channel_tile * self._block_k))

    def weight_origin(self, batch: Extent, column: Extent, k_tile: Extent) -> Shape:
        return batch * self._n_tiles * self._block_n + column, k_tile * self._block_k

    def part(self, origin: Shape, box: Box, batch: Extent, column: Extent, width: int) -> TilePart:
        """The ranges of the rows in a box at `origin`, and of `width` columns."""
        code, gemm, block_m = self._code, self._gemm, math.prod(box)
        is_ragged = gemm.n % self._block_n != 0
        columns = code.arange(column // gemm.halves, width // gemm.halves, gemm.result_n, ROW, is_ragged)
        in_memory = unflatten(code.arange(0, block_m, block_m, COLUMN), self.ordered(box))
        offsets = [in_memory[self._order.index(at)] for at in range(len(box))]
        rows = [
            code.bounded(start + offset, extent, masked=extent % size != 0)
            for start, offset, extent, size in zip(origin, offsets, m_dimensions(gemm), self._box_m, strict=True)
        ]
        return TilePart(
            tuple(rows) if len(rows) > 1 else unflatten(rows[0], gemm.m_shape), batch, columns, [*rows, columns]
        )
