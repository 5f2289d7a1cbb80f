"""The register tile that all matrix work runs on: some rows by some vectors of sums."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from camshaft.graph.extents import Extent
from camshaft.kernels.cpu.dsl import Function, Value, Variable
from camshaft.kernels.cpu.memory import Pointer
from camshaft.runtime.cpu.targets import Target

LINE = 16  # floats in a cache line


class Tile:
    def __init__(self, code: Function, rows: int, vectors: int) -> None:
        self.code, self.vectors = code, vectors
        self.sums = [[Variable(code, code.zeros()) for _ in range(vectors)] for _ in range(rows)]

    def multiply(
        self,
        depth: Extent,
        rows: Sequence[Pointer],
        columns: Callable[[Extent, int], Value],
        stride: Extent = 1,
        ahead: "Prefetch | None" = None,
    ) -> None:
        """Adds `rows[i][k * stride] * columns(k, j)` for every k."""
        with self.code.loop(depth) as k:
            weights = [columns(k, vector) for vector in range(self.vectors)]
            if ahead:
                ahead.issue(k)
            for pointer, sums in zip(rows, self.sums, strict=True):
                factor = self.code.widen((pointer + k * stride).element(), self.code.lanes)
                for total, weight in zip(sums, weights, strict=True):
                    total.set(factor * weight + total.get())

    def load(self, start: Pointer, pitch: Extent) -> None:
        for row, sums in enumerate(self.sums):
            for vector, total in enumerate(sums):
                total.set((start + (row * pitch + vector * self.code.lanes)).load())

    def store(self, start: Pointer, pitch: Extent) -> None:
        for row, sums in enumerate(self.sums):
            for vector, total in enumerate(sums):
                (start + (row * pitch + vector * self.code.lanes)).store(total.get())


@dataclass(frozen=True)
class Prefetch:
    """While some tiles work through one panel of weights, each fetches its share of the next."""

    start: Pointer
    step: int  # floats for each step of the depth

    @staticmethod
    def share(panel: Pointer, width: int, depth: int, tile: Extent, tiles: int) -> "Prefetch":
        step = -(-width // tiles)
        return Prefetch(panel + (width * depth + tile * (step * depth)), step)

    def issue(self, k: Extent) -> None:
        for line in range(0, self.step, LINE):
            (self.start + k * self.step + line).prefetch()


def tile_shapes(target: Target, rows: int, vectors: int, tallest: int = 14) -> list[tuple[int, int]]:
    """The best height for each width, the fastest first, for a result of so many rows and vectors."""

    def step(height: int, width: int) -> float:
        # Two multiply-adds and two loads a cycle, four cycles of latency, and weights from the second-level cache.
        return max(height * width / 2, (height + width) / 2, 4) + 0.25 * width + 0.07 * height + 0.3 if width else 0

    def cycles(shape: tuple[int, int]) -> float:
        height, width = shape
        return -(-rows // height) * (vectors // width * step(height, width) + step(height, vectors % width))

    best = []
    for width in range(1, min(vectors, 8) + 1):
        heights = range(1, min((target.registers - 1) // width - 1, tallest, rows) + 1)
        best += [min(((height, width) for height in heights), key=cycles)] if heights else []
    return sorted(best, key=cycles)
