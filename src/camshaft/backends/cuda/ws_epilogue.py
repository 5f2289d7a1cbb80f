"""The epilogue of a warp-specialised GEMM. A consumer's outputs, and a residual, pass through shared memory."""

import copy
import dataclasses
import math
from collections.abc import Iterator
from dataclasses import dataclass

from camshaft.backends.cuda.gemm_parts import epilogue, start_epilogue_loads
from camshaft.backends.cuda.gluon import GluonWriter, SharedTile, SharedTiles
from camshaft.backends.cuda.mbarriers import Barriers
from camshaft.backends.cuda.tensor_maps import ALIGNMENT, TmaLayout, result_layout
from camshaft.backends.cuda.tile import Tile
from camshaft.backends.cuda.tma_tiling import Box, TilePart, TmaTiling
from camshaft.backends.gemm_problem import GemmProblem
from camshaft.backends.reads import read
from camshaft.ir import scalars
from camshaft.ir.extents import Extent, Shape, at_most, divisor
from camshaft.ir.indexing import affine, axes
from camshaft.ir.layer import Operand
from camshaft.ir.scalars import FLOAT32, HALF_TYPES


def is_staged(gemm: GemmProblem) -> bool:
    """Whether the outputs go through shared memory. Otherwise they fill whole sectors as they lie in registers."""
    return gemm.result.dtype.itemsize <= 2 and gemm.column_stride_in(gemm.result) == 1


@dataclass(frozen=True)
class _Residual:
    operand: Operand
    layout: TmaLayout
    first_column: int  # where it starts in rows that are wider than the result's, as after a Split


class Epilogue:
    """Stores tiles of the rows in `box` by some `strips` of columns."""

    counters: Extent = 0  # that the kernel needs for it

    def __init__(
        self, code: GluonWriter, gemm: GemmProblem, tiling: TmaTiling, box: Box, strips: range, consumers: int
    ) -> None:
        self._code, self._tiling, self._box, self._strips = code, tiling, box, strips
        self._residual, self._gemm = _without_residual(gemm)
        strip, residual = (*box, strips.step // gemm.halves), self._residual
        self._result_map = tiling.descriptor(gemm.result, layout, strip) if (layout := result_layout(gemm)) else None
        self._residual_map = tiling.descriptor(residual.operand, residual.layout, strip) if residual else None
        count, shape = consumers * len(strips), tiling.ordered(strip)
        self._tiles = SharedTiles(code, "c", count, gemm.result.dtype, shape) if is_staged(gemm) else None
        self._has_residual = Barriers(code, "has_residual", consumers) if residual else None

    def _staging(self, consumer: int) -> list[SharedTile]:
        """The consumer's tile for each strip, which holds first the residual and then the outputs, if it has any."""
        count = len(self._strips)
        return [self._tiles[consumer * count + number] for number in range(count)] if self._tiles else []

    def _origin(self, origin: Shape, column: Extent) -> Shape:
        return self._tiling.ordered((*origin, column // self._gemm.halves))

    def start(
        self, consumer: int, turn: Extent, origin: Shape, batch: Extent, column: Extent, reads_ahead: bool
    ) -> list[TilePart]:
        """Starts a tile's loads ahead of its main loop: the residual's, and if it `reads_ahead`, the constants'."""
        code, gemm = self._code, self._gemm
        if self._residual and self._residual_map and self._has_residual:
            code.store_wait()
            barrier = self._has_residual.expect(consumer, tiles := self._staging(consumer))
            for start, tile in zip(self._strips, tiles, strict=True):
                place = self._origin(origin, column + self._residual.first_column + start)
                code.load_async(self._residual_map, place, tile, barrier)
        parts = [self._tiling.part(origin, self._box, batch, column + x, self._strips.step) for x in self._strips]
        for part in parts if reads_ahead else ():
            start_epilogue_loads(code, gemm, part.row, batch, part.column, constants=True)
        return parts

    def finish(
        self, consumer: int, turn: Extent, origin: Shape, column: Extent, parts: list[TilePart], sums: list[Tile],
        row_sums: list[Tile],
    ) -> None:  # fmt: skip
        """Works out and stores the outputs of the consumer's tile number `turn`."""
        code, gemm = self._code, self._gemm
        if self._has_residual:
            self._has_residual.wait(consumer, turn + 1)
        elif self._result_map:
            code.store_wait()
        outputs, staging = self._outputs(consumer, turn, column, parts, sums, row_sums), self._staging(consumer)
        for number, (start, part, values) in enumerate(zip(self._strips, parts, outputs, strict=True)):
            if staging and self._result_map:
                code.store_async(self._result_map, self._origin(origin, column + start), staging[number], values)
                continue
            if staging:  # another layout needs ranges of its own
                values = code.coalesced(values, staging[number], self._vector())
                part = self._tiling.part(origin, self._box, part.batch, column + start, self._strips.step)
            _, address = gemm.output_element(part.row, part.batch, part.column)
            code.store_result(address, values, part.ranges, values.shape, gemm.output_guard(part.row, part.batch))

    def _outputs(
        self, consumer: int, turn: Extent, column: Extent, parts: list[TilePart], sums: list[Tile], row_sums: list[Tile]
    ) -> Iterator[Tile]:
        """Yields each strip's outputs when they are due, so that one strip's registers are free for the next."""
        code, staging = self._code, self._staging(consumer)
        for number, (part, accumulator) in enumerate(zip(parts, sums, strict=True)):
            residual = [code.loaded_like(staging[number], accumulator).to(FLOAT32)] if self._residual else []
            by_row = [code.with_auto_layout(each) for each in row_sums]
            yield epilogue(code, self._gemm, accumulator, part.row, part.batch, part.column, by_row + residual).values

    def _vector(self) -> int:
        """How many outputs a thread can store at once."""
        gemm, result = self._gemm, self._gemm.result
        strides = (divisor(stride) for stride in result.strides if stride != 1)
        return math.gcd(min(result.alignment, ALIGNMENT) // result.dtype.itemsize, divisor(gemm.result_n), *strides)


def _without_residual(gemm: GemmProblem) -> tuple[_Residual | None, GemmProblem]:
    """Finds an operand that the epilogue reads just as TMA writes the result, which TMA can then fetch in advance.

    Returns it, and the GEMM with one more accumulator in the place of that read.
    """
    result = gemm.result
    if gemm.halves > 1 or gemm.partner or result.dtype not in HALF_TYPES or not result_layout(gemm):
        return None, gemm
    for node in scalars.walk(gemm.epilogue):
        if node.op != "read" or node.value.dtype != result.dtype or node.args[1:] != read(node.value, 0).args[1:]:
            continue
        offset, strides = affine(node.args[0].value, axes(result.shape)) or (None, ())
        operand = dataclasses.replace(node.value, shape=result.shape, strides=strides)
        if not isinstance(offset, int) or not (layout := result_layout(gemm, operand)):
            continue
        (*rows, columns), strides = layout
        is_within_row = offset > 0 and at_most(offset + columns, strides[-2])
        if offset == 0 or (is_within_row and offset * result.dtype.itemsize % ALIGNMENT == 0):
            changed = copy.copy(gemm)
            changed.epilogue = scalars.replace(gemm.epilogue, {node: scalars.accumulator(1 + 2 * gemm.row_sums)})
            return _Residual(operand, ((*rows, offset + columns), strides), offset), changed
    return None, gemm
