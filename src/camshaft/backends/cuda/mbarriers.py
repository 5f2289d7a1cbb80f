"""The mbarriers at which the partitions of a warp-specialised kernel meet."""

from collections.abc import Sequence

from camshaft.backends.cuda.gluon import GluonWriter, SharedTile, predicate
from camshaft.backends.cuda.tile import Tile
from camshaft.ir.extents import Extent


class Barriers:
    """An array of mbarriers. A phase of one ends with its last arrival, once the bytes that it expects have come."""

    def __init__(self, code: GluonWriter, hint: str, count: int, arrivals: int = 1) -> None:
        self._code, self._name = code, code.allocate(hint, f"tl.int64, [{count}, 1], mbarrier.MBarrierLayout()")
        for number in range(count):
            code.write(f"mbarrier.init({self[number]}, {arrivals})")

    def __getitem__(self, number: Extent) -> str:
        return f"{self._name}.index({self._code.index(number)})"

    def wait(self, number: Extent, phases: Extent, when: Tile | None = None) -> None:
        """Waits until so many phases have ended.

        Only the parity is seen. So all but the last must have ended, and the next must not end before this wait has.
        """
        self._code.write(f"mbarrier.wait({self[number]}, {self._code.index(phases + 1)} & 1{predicate(when)})")

    def arrive(self, number: Extent, when: Tile | None = None) -> None:
        self._code.write(f"mbarrier.arrive({self[number]}{predicate(when)})")

    def expect(self, number: Extent, tiles: Sequence[SharedTile], when: Tile | None = None) -> str:
        """Arrives, and has the phase wait for loads of these tiles. Returns the barrier, which the loads name."""
        self._code.write(f"mbarrier.expect({self[number]}, {sum(tile.bytes for tile in tiles)}{predicate(when)})")
        return self[number]


class Pipeline:
    """The barriers of a ring of stages, which the producer fills and `readers` consumers empty in the same order."""

    def __init__(self, code: GluonWriter, stages: int, readers: int) -> None:
        self._stages = stages
        self._full, self._empty = Barriers(code, "full", stages), Barriers(code, "empty", stages, readers)

    def stage(self, iteration: Extent) -> Extent:
        return iteration % self._stages

    def acquire(self, iteration: Extent, tiles: Sequence[SharedTile], when: Tile | None = None) -> str:
        """The producer waits for the stage to be empty. Returns the barrier for its loads of these tiles."""
        self._empty.wait(self.stage(iteration), iteration // self._stages, when)
        return self._full.expect(self.stage(iteration), tiles, when)

    def wait(self, iteration: Extent) -> None:
        """A consumer waits for the stage to be full."""
        self._full.wait(self.stage(iteration), iteration // self._stages + 1)

    def release(self, iteration: Extent, when: Tile | None = None) -> None:
        self._empty.arrive(self.stage(iteration), when)
