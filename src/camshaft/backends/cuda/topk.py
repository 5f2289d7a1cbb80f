"""Top-k and NMS by selection, in one launch.

Each thread block filters a piece of a row, and appends the keys of its eligible candidates to the row's list in the
workspace. The last block to finish then works through that list in batches: it selects the best keys that are left,
sorts them by counting, and passes them through suppression, until it has k. A top-k for which that would take many
batches never comes here: `expand_top_k` rewrites it.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

from camshaft.backends.cuda.selection import (
    HIGHEST_KEY,
    NO_KEY,
    append,
    at_least,
    count_of,
    floor_of_best,
    key_of,
    position_of,
)
from camshaft.backends.cuda.suppression import TILE, Suppressor
from camshaft.backends.cuda.tile import PointerTile, Tile, arange, elementwise, full, next_power_of_two, where
from camshaft.backends.cuda.writer import BYPASS_L1, COUNTERS, WORKSPACE, CudaWriter, pointer_to
from camshaft.backends.reads import Coordinates, with_reads
from camshaft.backends.tactic import Code, Tactic, TacticContext
from camshaft.ir.extents import Extent, bounds, ceil_divide, maximum, product
from camshaft.ir.indexing import axes, bind
from camshaft.ir.layer import Layer
from camshaft.ir.primitives import TopK
from camshaft.ir.scalars import BOOL, FLOAT32, INT32, INT64, DType
from camshaft.program.target import Target

LARGEST_PIECE, LARGEST_BATCH = 4096, 512
RANKED_AT_ONCE = 8  # keys, whose loads are then in flight together


@dataclass(frozen=True)
class SelectTopK(Tactic):
    piece: int  # candidates that a block filters
    batch: int  # keys that are sorted together
    num_warps: int

    def generate(self, layer: Layer, target: Target) -> Code:
        assert isinstance(layer.op, TopK)
        return _Generator(self, layer.op, CudaWriter(layer, target)).write()


class _Generator:
    def __init__(self, tactic: SelectTopK, op: TopK, code: CudaWriter) -> None:
        self.tactic, self.op, self.code = tactic, op, code
        (self.candidates,) = op.window
        *self.rows, self.k = code.layer.result.shape
        self.pieces = maximum(ceil_divide(self.candidates, tactic.piece), 1)
        self.grid = product(self.rows) * self.pieces
        self.row_number, self.piece = code.coordinates(code.program_id(self.grid), [product(self.rows), self.pieces])
        self.row = code.coordinates(self.row_number, self.rows)

        # Without suppression, only the best k of a piece can matter.
        most_needed = op.depth if op.features else int(bounds(self.k)[1])
        can_prune = self.pieces != 1 and most_needed is not None and 0 < 4 * most_needed <= tactic.piece
        self.kept_per_piece = most_needed if can_prune else None
        listed = self.pieces * 2 * self.kept_per_piece if self.kept_per_piece else self.candidates
        self.workspace: Extent = 0  # in words of 8 bytes
        self.list = self._array(listed, INT64)
        self.batch = self._array(tactic.batch, INT64)
        self.sorted = self._array(tactic.batch, INT32)
        pending, selected = ([self._array(n, FLOAT32) for _ in op.features] for n in (tactic.batch, self.k))
        self.suppressor = Suppressor(code, op, bind(axes(self.rows), self.row), pending, selected)

    def _array(self, length: Extent, dtype: DType) -> PointerTile:
        """Allocates an array for each row, and returns this row's."""
        words = ceil_divide(length * dtype.itemsize, 8)
        start, self.workspace = self.workspace, self.workspace + product(self.rows) * words
        pointer = self.code.let(WORKSPACE.to(INT64) + self.code.index(start + self.row_number * words))
        return self.code.variable(pointer.to(dtype), "array")

    def write(self) -> Code:
        code = self.code
        code.pdl_wait(triggers=False)
        with self._filtered() as count:
            selected = self._select(count)
            with code.loop(ceil_divide(self.k, self.tactic.batch)) as tile:
                rank = code.index(code.arange(tile * self.tactic.batch, self.tactic.batch, self.k, masked=False))
                is_unused = elementwise(f"({rank} >= {selected}) & ({rank} < {code.index(self.k)})", BOOL, rank)
                code.store(self._output(rank), code.index(-1), is_unused)
        counters = 0 if self.pieces == 1 else 2 * product(self.rows)
        return code.finish(self.grid, self.tactic.num_warps, workspace=8 * self.workspace, counters=counters)

    def _at(self, candidate: Extent) -> Coordinates:
        return bind(axes(self.rows) + axes(self.op.window, "r"), (*self.row, candidate))

    def _output(self, rank: Tile) -> PointerTile:
        code, result = self.code, self.code.layer.result
        offsets = elementwise(f"{rank} * {code.index(result.strides[-1])}", INT32, rank)
        return pointer_to(result) + code.index(result.address((*self.row, 0))) + offsets

    @contextlib.contextmanager
    def _filtered(self) -> Iterator[Tile]:
        """Appends this piece's keys to the list. The body runs in the row's last block, and is given their number."""
        code, op, piece = self.code, self.op, self.tactic.piece
        candidate = code.arange(self.piece * piece, piece, self.candidates, masked=True)
        score, is_eligible = (code.value(with_reads(root), self._at(candidate)) for root in (op.score, op.is_eligible))
        is_listed = code.mask_of([candidate], is_eligible)
        assert is_listed
        keys = code.let(where(is_listed, key_of(code, score, code.index(candidate), op.largest), NO_KEY))
        count = code.variable(count_of(is_listed), "count")
        if kept := self.kept_per_piece:
            is_listed = code.let(
                at_least(keys, floor_of_best(code, lambda: iter([keys]), piece, count, kept, 2 * kept))
            )
        if self.pieces == 1:
            append(code, self.list, keys, is_listed)
            code.barrier()
            yield count
            return
        length, finished = (COUNTERS + code.index(2 * self.row_number + n) for n in (0, 1))
        with code.block(f"if {count} > 0"):
            start = code.variable(Tile(f'tl.atomic_add({length}, {count}, sem="relaxed")', INT32), "start")
            append(code, self.list + start, keys, is_listed, BYPASS_L1)
        code.barrier()
        with code.block(f"if tl.atomic_add({finished}, 1) == {code.index(self.pieces - 1)}"):
            code.store(finished, code.index(0))
            yield code.variable(Tile(f"tl.atomic_xchg({length}, 0)", INT32), "count")

    def _select(self, count: Tile) -> Tile:
        """Works through the list from its best key down. Returns the number of selections."""
        code, op, size, piece = self.code, self.op, self.tactic.batch, self.tactic.piece
        depth = count if op.depth is None else code.variable(Tile(f"tl.minimum({count}, {op.depth})", INT32), "depth")
        ceiling = code.variable(HIGHEST_KEY, "ceiling")  # of the keys that are left
        seen, selected = (code.variable(full((), 0, INT32), name) for name in ("seen", "selected"))

        def keys_left() -> Iterator[Tile]:
            start = code.temporary("k")
            with code.block(f"for {start} in tl.range(0, {count}, {piece})"):
                offsets = code.variable(Tile(f"{start} + {arange(piece)}", INT32, (piece,)))
                mask = code.variable(elementwise(f"{offsets} < {count}", BOOL, offsets))
                keys = code.variable((self.list + offsets).load(mask, options=BYPASS_L1))
                yield code.variable(where(elementwise(f"{mask} & ({keys} <= {ceiling})", BOOL, keys), keys, NO_KEY))

        with code.block(f"while ({seen} < {depth}) & ({selected} < {code.index(self.k)})"):
            taken = code.variable(Tile(f"{count} - {seen}", INT32), "taken")
            floor = floor_of_best(code, keys_left, piece, taken, size // 2, size)
            filled = code.variable(full((), 0, INT32), "filled")
            for keys in keys_left():
                is_taken = code.variable(at_least(keys, floor))
                append(code, self.batch + filled, keys, is_taken)
                code.write(f"{filled} += {count_of(is_taken)}")
            code.barrier()
            self._take_batch(taken, code.variable(Tile(f"tl.minimum({taken}, {depth} - {seen})", INT32)), selected)
            code.barrier()
            code.assign(ceiling, Tile(f"{floor} - 1", INT64))
            code.write(f"{seen} += {taken}")
        return selected

    def _take_batch(self, length: Tile, considered: Tile, selected: Tile) -> None:
        """Selects among the best `considered` keys of the batch, and adds to the count `selected`."""
        code, k = self.code, self.code.index(self.k)
        positions, ranks, is_key = self._ranked(length)
        if not self.op.features:
            is_selected = elementwise(f"{is_key} & ({ranks} < tl.minimum({considered}, {k} - {selected}))", BOOL, ranks)
            code.store(self._output(elementwise(f"({selected} + {ranks})", INT32, ranks)), positions, is_selected)
            code.write(f"{selected} += {considered}")
            return
        code.store(self.sorted + ranks, positions, is_key)
        at = self._at(code.block_variable(where(is_key, positions, "0"), self.candidates, masked=False))
        for array, feature in zip(self.suppressor.pending, self.op.features, strict=True):
            code.store(array + ranks, code.value(with_reads(feature), at), is_key)
        code.barrier()
        first = code.variable(full((), 0, INT32), "first")
        with code.block(f"while ({first} < {considered}) & ({selected} < {k})"):
            survives = self.suppressor.survivors(first, considered, selected)
            places = elementwise(f"{selected} + tl.cumsum({survives.to(INT32)}, 0) - 1", INT32, survives)
            places = code.variable(places, "places")
            is_selected = code.variable(elementwise(f"{survives} & ({places} < {k})", BOOL, places), "is_selected")
            code.store(self._output(places), (self.sorted + first + arange(TILE)).load(is_selected), is_selected)
            self.suppressor.record(first, places, is_selected)
            code.barrier()
            code.write(f"{selected} += {count_of(is_selected)}")
            code.write(f"{first} += {TILE}")

    def _ranked(self, length: Tile) -> tuple[Tile, Tile, Tile]:
        """For each slot of the batch: its candidate's position, the number of better keys, and whether it has a key."""
        code, size = self.code, self.tactic.batch
        is_key = code.variable(Tile(f"{arange(size)} < {length}", BOOL, (size,)), "is_key")
        keys = code.variable((self.batch + arange(size)).load(is_key), "keys")
        ranks = code.variable(full((size,), 0, INT32), "ranks")
        start = code.temporary("k")
        with code.block(f"for {start} in tl.range(0, {length}, {RANKED_AT_ONCE})"):
            for step in range(RANKED_AT_ONCE):
                other = f"tl.load({self.batch} + {start} + {step}, {start} + {step} < {length}, {NO_KEY})"
                code.write(f"{ranks} += ({other} > {keys}).to(tl.int32)")
        return code.variable(position_of(keys), "positions"), ranks, is_key


def offer(layer: Layer, context: TacticContext) -> list[Tactic]:
    op = layer.op
    if not isinstance(op, TopK) or op.score.dtype.itemsize > 4:
        return []
    longest, most = (int(bounds(extent)[1]) for extent in (op.window[0], layer.result.shape[-1]))
    piece = min(max(next_power_of_two(longest), TILE), LARGEST_PIECE)
    batch = min(max(next_power_of_two(longest if op.features else 2 * most), TILE), LARGEST_BATCH, piece)
    threads = max(piece // 16, batch if op.features else batch // 2, 256 if op.features else 32)
    return [SelectTopK(piece, batch, threads // 32)]
