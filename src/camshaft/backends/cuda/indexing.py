"""Writes the loops, the index arithmetic and the masks of a Triton kernel.

An index is an extent over variables, each of which stands for a scalar or for a block of
positions. A block may run past the end of its axis; whatever depends on it is then masked.
"""

import contextlib
import functools
from collections.abc import Iterable, Iterator, Sequence

from camshaft.backends.cuda.source import SourceWriter
from camshaft.backends.cuda.tile import FLAT, ROW, Orientation, Tile, arange, elementwise, type_name
from camshaft.ir.extents import Atom, Axis, Compound, Extent, SymbolicDim, as_atom, at_most, terms, variables
from camshaft.ir.indexing import unflatten
from camshaft.ir.scalars import BOOL, INT32, DType

PROGRAM_ID = Tile("tl.program_id(0)", INT32)
_COMPOUNDS = {
    "min": "tl.minimum({0}, {1})",
    "max": "tl.maximum({0}, {1})",
    "broadcast": "tl.where({0} == 1, {1}, {0})",
}


class IndexWriter(SourceWriter):
    def __init__(self, index_type: DType = INT32) -> None:
        super().__init__()
        self.index_type = index_type
        self.sizes: dict[int, None] = {}  # the symbolic dimensions that the code reads, in order
        self._blocks: dict[Atom, Tile] = {}  # the variables that stand for blocks of positions
        self._masks: dict[Atom, Tile] = {}  # of the blocks that may run past their axis
        self._ranges: dict[Extent, tuple[Extent, int]] = {}  # the start and the length of each block from `arange`
        self._run_offsets: dict[Extent, Extent] = {}  # that a block's runs share

    @contextlib.contextmanager
    def loop(self, stop: Extent, start: Tile | None = None, step: Extent = 1, options: str = "") -> Iterator[Extent]:
        """A `tl.range` loop, which yields its counter. `options` are keyword arguments of `tl.range`."""
        if stop == 1 and (start is None or start.name == "0"):
            yield 0
            return
        stride = [self.index(step)] if step != 1 else []
        counter = self.temporary("k")
        arguments = [start or 0, self.index(stop), *stride, *([options] if options else [])]
        with self.block(f"for {counter} in tl.range({', '.join(map(str, arguments))})"):
            yield Axis(counter, stop).value

    def position(self, scalar: Tile, below: Extent) -> Extent:
        """A run-time integer as an extent that is known to lie in `range(below)`."""
        assert not scalar.shape
        return 0 if below == 1 else Axis(self.let(scalar).name, below).value

    def program_id(self, grid: Extent) -> Extent:
        """The number of this thread block, in a grid of so many."""
        return self.position(PROGRAM_ID, grid)

    def coordinates(self, position: Extent, shape: Sequence[Extent]) -> list[Extent]:
        """Unflattens a scalar position. Each coordinate is an opaque variable, which keeps later arithmetic simple."""
        pairs = zip(unflatten(position, shape), shape, strict=True)
        return [at if isinstance(at, int) else self.position(self.index(at), below) for at, below in pairs]

    def arange(
        self, start: Extent, length: int, below: Extent, orientation: Orientation = FLAT, masked: bool | None = None
    ) -> Extent:
        """A block of consecutive positions. Unless `masked` says, it is masked if `length` does not divide `below`."""
        first, offsets = self.index(start), arange(length, orientation)
        offsets = offsets if self.index_type == INT32 else offsets.to(self.index_type)
        positions = elementwise(f"{first} + {offsets}", self.index_type, first, offsets)
        block = self.block_variable(positions, below, below % length != 0 if masked is None else masked)
        self._ranges[block] = start, length
        return block

    def runs_of(self, columns: Extent, length: int) -> list[Extent]:
        """Cuts a row from `arange` that has no mask into runs. Their starts stay visible, so remainders cancel."""
        assert not self.mask_of([columns])
        start, width = self._ranges[columns]
        if columns not in self._run_offsets:
            self._run_offsets[columns] = self.arange(0, length, length, ROW)
        return [start + first + self._run_offsets[columns] for first in range(0, width, length)]

    def bounded(self, positions: Extent, below: Extent, masked: bool) -> Extent:
        """Positions that were computed from other blocks, as a block with a bound and a mask of its own."""
        if self.is_scalar(variables(positions)):
            assert not masked
            return positions
        return self.block_variable(self.index(positions), below, masked)

    def block_variable(self, positions: Tile, below: Extent, masked: bool) -> Extent:
        """A tile of run-time integers as an extent. Unless it is `masked`, all must lie in `range(below)`."""
        tile = self.variable(positions)
        atom = Axis(tile.name, below)
        self._blocks[atom] = tile
        if masked:
            self._masks[atom] = self.let(elementwise(f"{tile} < {self.index(below)}", BOOL, tile))
        return atom.value

    def is_scalar(self, used: Iterable[Atom]) -> bool:
        """Whether none of these variables stands for a block."""
        return self._blocks.keys().isdisjoint(used)

    def index(self, extent: Extent) -> Tile:
        """The extent's value. Terms over the same blocks are summed first, so that broadcasts come last."""
        if isinstance(extent, int):
            return Tile(str(extent), self.index_type)
        groups: dict[tuple[str, ...], list[Tile]] = {}
        for monomial, coefficient in terms(extent).items():
            blocks = sorted({each.key for atom in monomial for each in atom.variables if each in self._blocks})
            factors = list(map(self._atom, monomial))
            if coefficient != 1 or not monomial:
                factors.append(self.index(coefficient))
            groups.setdefault(tuple(blocks), []).append(_joined(" * ", factors))
        sums = [_joined(" + ", groups[blocks]) for blocks in sorted(groups)]
        named = [each if each.name.lstrip("-").isdigit() else self.let(each) for each in sums]
        return self.let(_joined(" + ", named))

    def _atom(self, atom: Atom) -> Tile:
        if isinstance(atom, SymbolicDim):
            self.sizes[atom.number] = None
            return self._scalar(f"size{atom.number}")
        if isinstance(atom, Axis):
            return self._blocks.get(atom) or self._scalar(atom.name)
        assert isinstance(atom, Compound)
        args = list(map(self.index, atom.args))
        if atom.op != "floordiv":
            template = _COMPOUNDS[atom.op]
            return functools.reduce(lambda a, b: self.let(elementwise(template.format(a, b), a.dtype, a, b)), args)
        dividend, divisor = args
        if not at_most(1, atom.args[1]):
            divisor = self.let(elementwise(f"tl.maximum({divisor}, 1)", divisor.dtype, divisor))
        adjusted = dividend.name
        if not at_most(0, atom.args[0]):  # Triton rounds towards 0
            adjusted = f"tl.where({dividend} < 0, {dividend} - {divisor} + 1, {dividend})"
        return self.let(elementwise(f"{adjusted} // {divisor}", dividend.dtype, dividend, divisor))

    def _scalar(self, name: str) -> Tile:
        """A parameter, a program id or a loop's counter. These have 32 bits whenever their own values fit."""
        if self.index_type == INT32:
            return Tile(name, INT32)
        return self.let(Tile(f"tl.cast({name}, {type_name(self.index_type)})", self.index_type))

    def mask(self, used: Iterable[Atom], *conditions: Tile) -> Tile | None:
        """The conjunction of the conditions and of the variables' masks, or None if there are none."""
        masks = sorted((self._masks[variable] for variable in used if variable in self._masks), key=str)
        return self.let(_joined(" & ", [*masks, *conditions])) if masks or conditions else None

    def mask_of(self, ranges: Iterable[Extent], *conditions: Tile) -> Tile | None:
        """Like `mask`, for the blocks that `arange` and `bounded` return."""
        return self.mask([atom for atom in map(as_atom, ranges) if atom], *conditions)


def _joined(operator: str, operands: Sequence[Tile]) -> Tile:
    return elementwise(operator.join(map(str, operands)), operands[0].dtype, *operands)
