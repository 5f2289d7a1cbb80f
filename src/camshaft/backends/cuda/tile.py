"""The typed values of a Triton kernel, and how Triton spells their types."""

from __future__ import annotations

import enum
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from camshaft.ir.scalars import BFLOAT16, BOOL, FLOAT8, INT32, DType

TileShape: TypeAlias = tuple[int, ...]


def type_name(dtype: DType) -> str:
    return {BOOL: "tl.int1", FLOAT8: "tl.float8e4nv"}.get(dtype, f"tl.{dtype.name}")


def signature_type(dtype: DType) -> str:
    """An element type as a kernel's signature spells it. Booleans are bytes in memory."""
    if named := {BFLOAT16: "bf16", FLOAT8: "fp8e4nv"}.get(dtype):
        return named
    return {"f": "fp", "i": "i"}.get(dtype.kind, "u") + str(8 * dtype.itemsize)


class Orientation(enum.Enum):
    """How a range of positions lies in a tile. The value is the subscript that lays it so."""

    FLAT = ""
    COLUMN = "[:, None]"
    ROW = "[None, :]"

    def shape(self, length: int) -> TileShape:
        return {FLAT: (length,), COLUMN: (length, 1), ROW: (1, length)}[self]


FLAT, COLUMN, ROW = Orientation.FLAT, Orientation.COLUMN, Orientation.ROW


@dataclass(frozen=True)
class Tile:
    """A value of a kernel: a block of elements, or a scalar if the shape is empty.

    `name` is a variable, or an expression that `SourceWriter.let` has yet to name. A tile formats as its name.
    """

    name: str
    dtype: DType
    shape: TileShape = ()

    def __str__(self) -> str:
        return self.name

    def to(self, dtype: DType) -> Tile:
        return Tile(f"{self}.to({type_name(dtype)})", dtype, self.shape)

    def bitcast(self, dtype: DType) -> Tile:
        return Tile(f"{self}.to({type_name(dtype)}, bitcast=True)", dtype, self.shape)

    def transposed(self) -> Tile:
        return Tile(f"{self}.T", self.dtype, self.shape[::-1])

    def permuted(self, *order: int) -> Tile:
        return Tile(f"{self}.permute{order}", self.dtype, tuple(self.shape[at] for at in order))

    def reshaped(self, shape: TileShape) -> Tile:
        return Tile(f"{self}.reshape({list(shape)})", self.dtype, shape)

    def broadcast_to(self, shape: TileShape) -> Tile:
        return Tile(f"tl.broadcast_to({self}, {list(shape)})", self.dtype, shape)


@dataclass(frozen=True)
class PointerTile:
    """A pointer, or a block of pointers, to elements of `dtype`."""

    name: str
    dtype: DType
    shape: TileShape = ()

    def __str__(self) -> str:
        return self.name

    def __add__(self, offset: Tile | int) -> PointerTile:
        shape = self.shape if isinstance(offset, int) else common_shape(self, offset)
        return PointerTile(f"{self} + {offset}", self.dtype, shape)

    def to(self, dtype: DType) -> PointerTile:
        return PointerTile(f"{self}.to(tl.pointer_type({type_name(dtype)}))", dtype, self.shape)

    def broadcast_to(self, shape: TileShape) -> PointerTile:
        return PointerTile(f"tl.broadcast_to({self}, {list(shape)})", self.dtype, shape)

    def oriented(self, orientation: Orientation) -> PointerTile:
        """A flat block of pointers as a column or a row."""
        return PointerTile(f"{self}{orientation.value}", self.dtype, orientation.shape(*self.shape))

    def load(self, mask: Tile | None = None, fill: int = 0, options: str = "") -> Tile:
        """The elements, with `fill` where the mask is false. `options` are keyword arguments of `tl.load`."""
        other = str(float(fill) if self.dtype == FLOAT8 else fill)  # Triton converts no integer to FP8
        arguments = [self.name, *([mask.name, other] if mask else []), *([options] if options else [])]
        return elementwise(f"tl.load({', '.join(arguments)})", self.dtype, self, mask)


def common_shape(*tiles: Tile | PointerTile | None) -> TileShape:
    """The shape that the tiles broadcast to."""
    shapes = {tile.shape for tile in tiles if tile and tile.shape}
    return shapes.pop() if len(shapes) == 1 else np.broadcast_shapes(*shapes)


def elementwise(expression: str, dtype: DType, *operands: Tile | PointerTile | None) -> Tile:
    """An expression that combines its operands element by element."""
    return Tile(expression, dtype, common_shape(*operands))


def where(condition: Tile, yes: Tile, no: Tile | str) -> Tile:
    """`tl.where`. `no` may be the source of a Python number, which takes the type of `yes`."""
    operands = [condition, yes, no] if isinstance(no, Tile) else [condition, yes]
    return elementwise(f"tl.where({condition}, {yes}, {no})", yes.dtype, *operands)


def zeros(shape: TileShape, dtype: DType) -> Tile:
    return Tile(f"tl.zeros({list(shape)}, {type_name(dtype)})", dtype, shape)


def full(shape: TileShape, value: int | str, dtype: DType) -> Tile:
    """A tile of one value, which is an integer or the source of a Python number."""
    return Tile(f"tl.full({list(shape)}, {value}, {type_name(dtype)})", dtype, shape)


def arange(length: int, orientation: Orientation = FLAT) -> Tile:
    return Tile(f"tl.arange(0, {length}){orientation.value}", INT32, orientation.shape(length))


def strided_offsets(shape: TileShape, strides: tuple[int, int]) -> Tile:
    """The offset of each element of a matrix from its first."""
    ranges = arange(shape[0], COLUMN), arange(shape[1], ROW)
    terms = [f"{each} * {stride}" if stride != 1 else each.name for each, stride in zip(ranges, strides, strict=True)]
    return Tile(f"({' + '.join(terms)})", INT32, shape)


def next_power_of_two(at_least: int) -> int:
    """The smallest length of a tile's dimension that holds so many elements."""
    return 1 << max(at_least - 1, 0).bit_length()
