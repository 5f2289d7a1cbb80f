"""A warp-specialised 3x3 convolution that loads a box of pixels once for the three taps above each other.

With few output channels, an implicit GEMM is bound by loading each pixel nine times. Here a box comes with a halo of
two more lines. Lines are its outermost dimension in shared memory, so each of those taps reads a contiguous part of it.
"""

import math
from dataclasses import dataclass

from camshaft.backends.cuda.gluon import GluonWriter, SharedTiles
from camshaft.backends.cuda.mbarriers import Pipeline
from camshaft.backends.cuda.tile import Tile
from camshaft.backends.cuda.ws_gemm import GemmGenerator, WarpSpecializedGemm
from camshaft.backends.gemm_problem import ConvProblem, GemmProblem, gemm_of
from camshaft.backends.tactic import Code
from camshaft.ir.extents import Extent, Shape
from camshaft.ir.indexing import unflatten
from camshaft.ir.layer import Layer
from camshaft.program.target import Target

TAPS = 3  # along a line, and across the lines
HALO = TAPS - 1  # lines
SHORTEST_LINE = 8  # pixels, after which the swizzle repeats


def can_reuse_lines(gemm: GemmProblem) -> bool:
    is_plain = type(gemm) is ConvProblem and gemm.strides[-2:] == gemm.dilations[-2:] == (1, 1)
    return is_plain and gemm.filter_shape[-2:] == (TAPS, TAPS)


@dataclass(frozen=True)
class HaloGemm(WarpSpecializedGemm):
    """Its consumers ping-pong. The stages hold only weights, and the input has a slot for each tap along a line."""

    def generate(self, layer: Layer, target: Target) -> Code:
        return _Generator(self, gemm_of(layer), GluonWriter(layer, target)).write()


class _Generator(GemmGenerator):
    def __init__(self, tactic: HaloGemm, gemm: GemmProblem, code: GluonWriter) -> None:
        super().__init__(tactic, gemm, code, outermost=len(tactic.box_m) - 2)
        self.height, *line, block_k = self.input.box
        self.halo = self.tiling.input_descriptor((*tactic.box_m[:-2], HALO, tactic.box_m[-1]), self.input.dtype)
        self.lines = SharedTiles(code, "a", TAPS * (self.height + HALO), self.input.dtype, (math.prod(line), block_k))
        self.slots = Pipeline(code, TAPS, readers=1)

    def _input_stages(self) -> list[SharedTiles]:
        return []

    def _k_tile(self, step: Extent) -> Extent:
        """The taps across the lines change fastest, then those along them, and then the channels."""
        per_tap = self.tiling.k_tiles_per_tap
        plane, channel_tile, x, y = unflatten(step, (self.gemm.taps // TAPS**2, per_tap, TAPS, TAPS))
        return ((plane * TAPS + y) * TAPS + x) * per_tap + channel_tile

    def _load_tile(self, first_iteration: Extent, origin: Shape, batch: Extent, column: Extent) -> None:
        code = self.code
        with code.loop(self.k_tiles // TAPS**2) as group:
            for x in range(TAPS):
                step, top = (group * TAPS + x) * TAPS, x * (self.height + HALO)
                box, halo = self.lines.joined(top, self.input.box), self.lines.joined(top + self.height, self.halo.box)
                barrier = self.slots.acquire((first_iteration + step) // TAPS, [box, halo])
                line, *rest = self.tiling.input_origin(origin, batch, self._k_tile(step))
                code.load_async(self.input, (line, *rest), box, barrier)
                code.load_async(self.halo, (line + self.height, *rest), halo, barrier)
                for y in range(TAPS):
                    iteration = first_iteration + step + y
                    self._load_weights(iteration, batch, column, step + y, self._is_due(iteration))

    def _main_loop(self, consumer: int, first_iteration: Extent, sums: list[Tile], row_sums: object) -> None:
        shape = math.prod(self.tactic.box_m), self.tactic.block_k
        with self.code.loop(self.k_tiles // TAPS**2) as group:
            for x in range(TAPS):
                step = (group * TAPS + x) * TAPS
                self.slots.wait((first_iteration + step) // TAPS)
                for y in range(TAPS):
                    a = self.lines.joined(x * (self.height + HALO) + y, shape)
                    self._multiply(a, first_iteration + step + y, step + y, sums)

    def _release(self, ended: Extent, when: Tile | None = None) -> None:
        super()._release(ended, when)
        if ended % TAPS == 0:
            self.slots.release(ended // TAPS + TAPS - 1, when)
