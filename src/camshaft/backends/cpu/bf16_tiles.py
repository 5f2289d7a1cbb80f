"""GEMMs in BF16 between matrices in scratch memory, a tile of rows at a time, on AMX or on the vector unit."""

import contextlib
from abc import ABC, abstractmethod
from typing import NamedTuple

from camshaft.backends.cpu.dsl import LlvmValue
from camshaft.backends.cpu.matrix_unit import TILE, MatrixUnit
from camshaft.backends.cpu.memory import Pointer
from camshaft.backends.cpu.microkernel import Bf16Microkernel
from camshaft.backends.cpu.staged_rows import narrowed
from camshaft.backends.cpu.writer import CpuWriter
from camshaft.backends.reads import read
from camshaft.ir.extents import Extent, Shape, ceil_divide
from camshaft.ir.layer import Operand
from camshaft.ir.scalars import BFLOAT16, FLOAT32, within

SQUARE = TILE * TILE  # elements of B in one step along K
STRIP = 8  # rows of the vector unit's microkernel


class Interval(NamedTuple):
    start: Extent
    stop: Extent


class TileRows:
    """Scratch memory for a tile's rows, whose length is padded to whole tiles and one more cache line."""

    def __init__(self, code: CpuWriter, tiles: Extent, is_bf16: bool) -> None:
        self.pitch = tiles * TILE + (32 if is_bf16 else 16)
        floats = TILE * self.pitch // 2 if is_bf16 else TILE * self.pitch
        self._start = code.scratch(floats).of(BFLOAT16 if is_bf16 else FLOAT32)

    def at(self, row: Extent, column: Extent = 0) -> Pointer:
        return self._start + (row * self.pitch + column)


class PackedMatrix:
    """The keys or the values of a head, as the right side of a GEMM. Zeros pad both dimensions to whole tiles."""

    def __init__(self, code: CpuWriter, operand: Operand) -> None:
        self._code, self._operand = code, operand
        self.steps, self.panels = (ceil_divide(size, TILE) for size in operand.shape[-2:])
        self._start = code.scratch(self.steps * self.panels * (SQUARE // 2)).of(BFLOAT16)

    def square(self, panel: Extent, step: Extent) -> Pointer:
        return self._start + (panel * self.steps + step) * SQUARE

    def words(self, panel: Extent, step: Extent, word: Extent, half: int) -> Pointer:
        """Two neighbours along K, for each column in half of a panel."""
        return self.square(panel, step) + (half * 16 + word) * TILE

    def fill(self, head: Shape) -> None:
        code = self._code
        with code.loop(self.steps) as step, code.loop(16) as word, code.loop(self.panels) as panel:
            for half in range(2):
                column = panel * TILE + half * 16
                even, odd = (self._vector(head, step * TILE + 2 * word + k, column) for k in range(2))
                words = code.shuffle(even, odd, [lane + start for lane in range(16) for start in (0, 16)])
                self.words(panel, step, word, half).set(words)

    def _vector(self, head: Shape, k: Extent, column: Extent) -> LlvmValue:
        code, operand = self._code, self._operand
        rows, columns = operand.shape[-2:]
        element = read(operand, operand.address((*head, k, column + code.lane.value)), within([k], [rows]))
        count = None if columns % TILE == 0 else columns - column
        return narrowed(code.widen(code.value(element, count=count), code.lanes), BFLOAT16)


class TileGemm(ABC):
    def __init__(self, code: CpuWriter) -> None:
        self.code = code

    def configured(self) -> contextlib.AbstractContextManager[None]:
        """Surrounds all multiplications of a kernel."""
        return contextlib.nullcontext()

    @abstractmethod
    def multiply(
        self, left: TileRows, right: PackedMatrix, sums: TileRows, rows: Extent, panels: Interval, steps: Interval
    ) -> None:
        """Sets these panels of `sums`, in at least so many rows, to the product over these steps of K."""


class AmxTileGemm(TileGemm):
    def __init__(self, code: CpuWriter) -> None:
        super().__init__(code)
        self._unit = MatrixUnit(code, is_int8=False)

    def configured(self) -> contextlib.AbstractContextManager[None]:
        return self._unit.configured()

    def multiply(
        self, left: TileRows, right: PackedMatrix, sums: TileRows, rows: Extent, panels: Interval, steps: Interval
    ) -> None:
        with self.code.loop(panels.stop, panels.start) as panel:
            self._unit.clear()
            with self.code.loop(steps.stop, steps.start) as step:
                self._unit.multiply(left.at(0, step * TILE), 2 * left.pitch, right.square(panel, step), streams_b=True)
            self._unit.store(sums.at(0, panel * TILE), sums.pitch)


class VectorTileGemm(TileGemm):
    def multiply(
        self, left: TileRows, right: PackedMatrix, sums: TileRows, rows: Extent, panels: Interval, steps: Interval
    ) -> None:
        code, strips = self.code, ceil_divide(rows, STRIP)
        with code.loop(panels.stop, panels.start) as panel, code.loop(strips, below=TILE // STRIP) as strip:
            kernel = Bf16Microkernel(code, STRIP, vectors=2)
            with code.loop(steps.stop, steps.start) as step:
                a_rows = [left.at(strip * STRIP + row, step * TILE).of(FLOAT32) for row in range(STRIP)]
                kernel.multiply(16, a_rows, lambda word, half: right.words(panel, step, word, half).of(FLOAT32).load())
            kernel.store(sums.at(strip * STRIP, panel * TILE), sums.pitch)
