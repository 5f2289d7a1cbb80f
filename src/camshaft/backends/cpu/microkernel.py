"""The GEMM microkernel that all matrix work runs on: some rows by some vectors of accumulators in registers."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from camshaft.backends.cpu.dsl import LlvmFunction, LlvmValue, LlvmVariable
from camshaft.backends.cpu.memory import CACHE_LINE_BYTES, Pointer
from camshaft.ir.extents import Extent, at_most
from camshaft.ir.scalars import BFLOAT16, FLOAT32, DType
from camshaft.program.target import Feature, Target

CACHE_LINE = CACHE_LINE_BYTES // 4  # floats
UNROLLED_K, SHORTEST_UNROLLED_K = 4, 32
LoadB: TypeAlias = Callable[[Extent, int], LlvmValue]  # loads a vector of B, given k and the vector's number


class Microkernel:
    dtype: DType = FLOAT32

    def __init__(self, code: LlvmFunction, rows: int, vectors: int) -> None:
        self.code, self.vectors, self.lanes = code, vectors, _lanes_of(self.dtype, code)
        zeros = code.number(0, self.dtype, self.lanes)
        self.accumulators = [[LlvmVariable(code, zeros) for _ in range(vectors)] for _ in range(rows)]

    def multiply(
        self,
        k_count: Extent,
        a_rows: Sequence[Pointer],
        load_b: LoadB,
        k_stride: Extent = 1,
        prefetch: PanelPrefetch | None = None,
    ) -> None:
        """The loop over K, which adds `a_rows[i][k * k_stride] * load_b(k, j)` to accumulator (i, j)."""
        whole = self._vectors_of_a(k_count, k_stride)
        if whole != 0:
            with self.code.loop(whole) as number:
                self._multiply_by_lanes(number * self.lanes, a_rows, load_b, k_stride, prefetch)
        if whole != 0 and whole * self.lanes == k_count:
            return
        for first, steps in self._runs(whole * self.lanes, k_count):
            if prefetch:
                prefetch.issue(first, steps)
            sums = [[accumulator.get() for accumulator in row] for row in self.accumulators]
            for k in (first + step for step in range(steps)):
                b_vectors = [load_b(k, vector) for vector in range(self.vectors)]
                for a_row, row in zip(a_rows, sums, strict=True):
                    a = self.code.widen(self._load_a(a_row, k * k_stride), self.lanes)
                    row[:] = [self._multiply_add(a, b, total) for b, total in zip(b_vectors, row, strict=True)]
            for accumulator, total in zip(itertools.chain(*self.accumulators), itertools.chain(*sums), strict=True):
                accumulator.set(total)

    def _runs(self, first: Extent, end: Extent) -> Iterator[tuple[Extent, int]]:
        """Emits the caller's loop body, and gives its first step and how many steps it is to unroll.

        With a long K, unrolling leaves more of the core's issue slots to the FMAs, or to another hardware thread.
        """
        count = end - first
        if isinstance(count, int) and count <= UNROLLED_K:  # such as an image's channels
            yield first, count
            return
        if not at_most(count, SHORTEST_UNROLLED_K - 1):
            with self.code.loop(count // UNROLLED_K) as run:
                yield first + run * UNROLLED_K, UNROLLED_K
            first = end - count % UNROLLED_K
        if first != end:
            with self.code.loop(end, first) as k:
                yield k, 1

    def _vectors_of_a(self, k_count: Extent, k_stride: Extent) -> Extent:
        """How many whole vectors of each row are loaded at once. The rest is loaded step by step."""
        return k_count // self.lanes if self.code.target.has(Feature.FMA_BY_LANE) and k_stride == 1 else 0

    def _multiply_by_lanes(
        self, k: Extent, a_rows: Sequence[Pointer], load_b: LoadB, k_stride: Extent, prefetch: PanelPrefetch | None
    ) -> None:
        """A step of K for each lane. A stays in registers, and B passes through them a vector at a time."""
        a_vectors = [(row + k * k_stride).unaligned(self.dtype, self.lanes) for row in a_rows]
        if prefetch:
            prefetch.issue(k, self.lanes)
        for lane, vector in itertools.product(range(self.lanes), range(self.vectors)):
            b = load_b(k + lane, vector)
            for a, accumulators in zip(a_vectors, self.accumulators, strict=True):
                accumulator, broadcast = accumulators[vector], self.code.shuffle(a, a, [lane] * self.lanes)
                accumulator.set(self._multiply_add(broadcast, b, accumulator.get()))

    def _load_a(self, row: Pointer, offset: Extent) -> LlvmValue:
        return (row + offset).element()

    def _multiply_add(self, a: LlvmValue, b: LlvmValue, accumulator: LlvmValue) -> LlvmValue:
        return a * b + accumulator

    def result(self, row: int, vector: int) -> LlvmValue:
        return self.accumulators[row][vector].get()

    def load(self, start: Pointer, pitch: Extent) -> None:
        """Sets the accumulators from a matrix in memory."""
        for row, accumulators in enumerate(self.accumulators):
            for vector, accumulator in enumerate(accumulators):
                accumulator.set((start + (row * pitch + vector * self.code.lanes)).load())

    def store(self, start: Pointer, pitch: Extent) -> None:
        """Stores the accumulators into a matrix in memory."""
        for row, accumulators in enumerate(self.accumulators):
            for vector, accumulator in enumerate(accumulators):
                (start + (row * pitch + vector * self.code.lanes)).store(accumulator.get())


class Bf16Microkernel(Microkernel):
    """For AVX512-BF16. K is counted in words of two values."""

    def _multiply_add(self, a: LlvmValue, b: LlvmValue, accumulator: LlvmValue) -> LlvmValue:
        code, pairs = self.code, f"<{2 * self.lanes} x bfloat>"
        operands = [f"{pairs} {code.emit(f'bitcast {words} to {pairs}', BFLOAT16).name}" for words in (a, b)]
        call = code.call("llvm.x86.avx512bf16.dpbf16ps.512", accumulator.type, accumulator, *operands)
        return code.emit(call, FLOAT32, self.lanes)


def packed_b(panel: Pointer, width: int) -> LoadB:
    """Loads B from a packed panel, whose rows of `width` elements lie one after another."""
    lanes = _lanes_of(panel.dtype, panel.code)
    return lambda k, vector: (panel + (k * width + vector * lanes)).unaligned(panel.dtype, lanes)


def _lanes_of(dtype: DType, code: LlvmFunction) -> int:
    return code.lanes * 4 // dtype.itemsize


@dataclass(frozen=True)
class PanelPrefetch:
    """While some M tiles are multiplied by one panel of weights, each prefetches its share of the next panel."""

    start: Pointer
    step: int  # floats for each step of K

    @staticmethod
    def for_tile(panel: Pointer, width: int, k: int, tile: Extent, tiles: int) -> PanelPrefetch:
        step = -(-width // tiles)
        return PanelPrefetch(panel + (width * k + tile * (step * k)), step)

    def after(self, steps: Extent) -> PanelPrefetch:
        """For a loop that starts so many steps into the panel."""
        return PanelPrefetch(self.start + steps * self.step, self.step)

    def issue(self, k: Extent, steps: int = 1) -> None:
        for line in range(0, steps * self.step, CACHE_LINE):
            (self.start + k * self.step + line).prefetch()


def balanced_size(count: int, most: int) -> int:
    """The size of each part when `count` is split evenly into the fewest parts of at most `most`. It is at least 1."""
    parts = -(-count // max(most, 1))
    return -(-count // parts)


def row_cycles(target: Target, rows: int, vectors: int, n_vectors: int) -> float:
    """The cycles for each step of K in which a microkernel of this shape crosses all panels of N."""
    a_loads = rows / target.lanes if target.has(Feature.FMA_BY_LANE) else rows

    def panel(width: int) -> float:
        # Two FMAs a cycle, fewer loads beside them, four cycles of latency, and weights from L2.
        bound = max(rows * width / 2, (width + a_loads) / 1.4, 4)
        return bound + 0.25 * width + 0.07 * rows + 0.3 if width else 0

    return n_vectors // vectors * panel(vectors) + panel(n_vectors % vectors)


@functools.cache
def microkernel_shapes(
    target: Target, m: int, n_vectors: int, max_rows: int = 14, row_step: int = 1
) -> Sequence[tuple[int, int]]:
    """The rows and vectors of the best microkernel of each width for a GEMM of this size, the fastest first."""
    by_lane = target.has(Feature.FMA_BY_LANE)

    def cycles(shape: tuple[int, int]) -> float:
        return -(-m // shape[0]) * row_cycles(target, *shape, n_vectors)

    best = []
    for vectors in range(1, min(n_vectors, 8) + 1):
        # Beside the accumulators, registers hold all of A and two vectors of B, or else all of B and one of A.
        fitting = (target.registers - 2) // (vectors + 1) if by_lane else (target.registers - 1) // vectors - 1
        if choices := range(row_step, min(fitting, max_rows, m + row_step - 1) + 1, row_step):
            best.append(min(((rows, vectors) for rows in choices), key=cycles))
    return tuple(sorted(best, key=cycles))
