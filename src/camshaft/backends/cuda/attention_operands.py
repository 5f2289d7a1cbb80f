"""Loads attention's keys and values, through pointers or through TMA, in parts of a head that are powers of two."""

from collections.abc import Sequence
from dataclasses import dataclass

from camshaft.backends.cuda.gluon import GluonWriter, SharedTile, SharedTiles
from camshaft.backends.cuda.tensor_maps import Descriptor, TmaLayout, supported_layout
from camshaft.backends.cuda.tile import COLUMN, ROW, Orientation, Tile, next_power_of_two
from camshaft.backends.cuda.writer import CudaWriter
from camshaft.ir.extents import Extent, Shape, ceil_divide
from camshaft.ir.indexing import concrete
from camshaft.ir.layer import Operand

NARROWEST_PART = 16  # of a dot


@dataclass(frozen=True)
class HeadPart:
    """Consecutive elements of a head. The last part may run past the head's end."""

    start: int
    width: int
    head_dim: int

    def positions(self, code: CudaWriter, orientation: Orientation) -> Extent:
        return code.arange(self.start, self.width, self.head_dim, orientation, self.start + self.width > self.head_dim)


def head_parts(head_dim: Extent, split: bool) -> list[HeadPart]:
    """A head as one tile, or as two if `split` and that pads it less: 72 is then 64 and 16, and not 128."""
    (size,) = concrete([head_dim])
    whole = max(next_power_of_two(size), NARROWEST_PART)
    rest = max(next_power_of_two(size - whole // 2), NARROWEST_PART)
    if not split or 2 * rest >= whole:
        return [HeadPart(0, whole, size)]
    return [HeadPart(0, whole // 2, size), HeadPart(whole // 2, rest, size)]


def load_in_parts(
    code: CudaWriter, operand: Operand, index: Shape, rows: Extent, block_m: int, parts: Sequence[HeadPart]
) -> list[Tile]:
    """A tile for each part of an operand's last dimension. `index` has the other coordinates of the `rows`."""
    tiles = []
    for part in parts:
        address = operand.address((*index, columns := part.positions(code, ROW)))
        tiles.append(code.load_tile(operand, address, [rows, columns], (block_m, part.width)))
    return tiles


def tma_layout(operand: Operand, transposed: bool) -> TmaLayout | None:
    """Keys or values as [*heads, key, element], if TMA can load them. Keys are `transposed` in the primitive."""
    rank = len(operand.shape)
    order = [*_stored_heads(operand), *((rank - 1, rank - 2) if transposed else (rank - 2, rank - 1))]
    return supported_layout(operand, *(tuple(each[at] for at in order) for each in (operand.shape, operand.strides)))


def _stored_heads(operand: Operand) -> list[int]:
    """The leading dimensions along which the operand is not broadcast."""
    return [at for at, stride in enumerate(operand.strides[:-2]) if stride != 0]


def stored_head(operand: Operand, head: Sequence[Extent]) -> Shape:
    """A head's coordinates for TMA."""
    return tuple(head[at] for at in _stored_heads(operand))


def head_descriptors(
    code: CudaWriter, operand: Operand, parts: Sequence[HeadPart], rows: int, transposed: bool
) -> list[Descriptor]:
    """For each part of a head, a descriptor whose box has so many rows of it."""
    layout, heads = tma_layout(operand, transposed), (1,) * len(_stored_heads(operand))
    assert layout
    return [Descriptor(code, operand, layout, (*heads, rows, part.width)) for part in parts]


class KeyValueLoader:
    """Loads blocks of one head: [element, key] for keys, which are `transposed`, and [key, element] for values."""

    def __init__(
        self,
        code: CudaWriter,
        operand: Operand,
        head: Sequence[Extent],
        parts: Sequence[HeadPart],
        block_n: int,
        transposed: bool = False,
        tma: bool = False,
    ) -> None:
        self._code, self._operand, self._head, self.parts = code, operand, head, parts
        self._block_n, self._transposed, self._length = block_n, transposed, operand.shape[-1 if transposed else -2]
        self._descriptors = head_descriptors(code, operand, parts, block_n, transposed) if tma else []
        self.blocks = ceil_divide(self._length, block_n)

    def load(self, key_block: Extent, masked: bool | None) -> list[Tile]:
        """A tile for each part of the head, with zeros past the last key."""
        if self._descriptors:
            return [self._by_tma(key_block, *pair) for pair in zip(self.parts, self._descriptors, strict=True)]
        return [self.load_part(key_block, part, masked) for part in self.parts]

    def load_part(self, key_block: Extent, part: HeadPart, masked: bool | None = None) -> Tile:
        """Loads one part through pointers."""
        code, operand, block_n = self._code, self._operand, self._block_n
        key = code.arange(key_block * block_n, block_n, self._length, ROW if self._transposed else COLUMN, masked)
        if self._transposed:
            index, shape = (part.positions(code, COLUMN), key), (part.width, block_n)
        else:
            index, shape = (key, part.positions(code, ROW)), (block_n, part.width)
        return code.load_tile(operand, operand.address((*self._head, *index)), index, shape)

    def _by_tma(self, key_block: Extent, part: HeadPart, descriptor: Descriptor) -> Tile:
        box = descriptor.load(*stored_head(self._operand, self._head), key_block * self._block_n, part.start)
        tile = self._code.variable(box.reshaped((self._block_n, part.width)))
        return tile.transposed() if self._transposed else tile


class HeadSlots:
    """Room in shared memory for blocks of an operand's rows, with a tile for each part of the head."""

    def __init__(
        self,
        code: GluonWriter,
        operand: Operand,
        parts: Sequence[HeadPart],
        rows: int,
        count: int,
        is_key: bool = False,
    ) -> None:
        self.operand, self.parts, self._code = operand, parts, code
        self.descriptors = head_descriptors(code, operand, parts, rows, is_key)
        self._tiles = [SharedTiles(code, "slots", count, each.dtype, each.box) for each in self.descriptors]

    def __getitem__(self, slot: Extent) -> list[SharedTile]:
        return [tiles[slot] for tiles in self._tiles]

    def load(self, slot: Extent, head: Sequence[Extent], row: Extent, barrier: str) -> None:
        for descriptor, part, tile in zip(self.descriptors, self.parts, self[slot], strict=True):
            self._code.load_async(descriptor, (*stored_head(self.operand, head), row, part.start), tile, barrier)
