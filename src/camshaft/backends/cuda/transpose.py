"""A map whose input is contiguous along another axis than its result, such as the step from NHWC to NCHW."""

from dataclasses import dataclass

from camshaft.backends.cuda.tile import COLUMN, ROW, next_power_of_two
from camshaft.backends.cuda.writer import CudaWriter
from camshaft.backends.loop_nest import LoopNest, LoopTactic, delinearize, loop_nest_of, trip_count
from camshaft.backends.tactic import Code, Tactic, TacticContext
from camshaft.ir.extents import Axis, ceil_divide, product, slope, substitute
from camshaft.ir.layer import Layer
from camshaft.ir.primitives import Map
from camshaft.program.target import Target

SHORTEST_SIDE = 16  # below which a warp's plain accesses share their cache lines anyway
FEWEST_ELEMENTS_PER_SM = 2048


@dataclass(frozen=True)
class TiledTranspose(LoopTactic):
    """A thread block has `block_m` positions along the input's contiguous axis, and `block_n` along the result's.

    Triton coalesces the loads and the stores separately, and exchanges the tile through shared memory.
    """

    block_m: int
    block_n: int

    def generate(self, layer: Layer, target: Target) -> Code:
        code, nest = CudaWriter(layer, target), loop_nest_of(layer)
        across = _contiguous_input_axis(nest)
        assert across
        at = nest.outer.index(across)
        outer, inner = nest.outer[:at], nest.outer[at + 1 :]
        counts = (
            trip_count(outer),
            ceil_divide(trip_count(inner), self.block_n),
            ceil_divide(across.extent, self.block_m),
        )
        sample, n_tile, m_tile = code.coordinates(code.tile_number(product(counts)), counts)
        rows = code.arange(m_tile * self.block_m, self.block_m, across.extent, COLUMN)
        columns = code.arange(n_tile * self.block_n, self.block_n, trip_count(inner), ROW)
        point = delinearize(sample, outer) | delinearize(rows, [across]) | delinearize(columns, inner)
        code.pdl_wait()
        values = code.value(nest.body, point)
        code.store_result(substitute(nest.address, point), values, [rows, columns], (self.block_m, self.block_n))
        return code.finish(product(counts), num_warps=4)


def _contiguous_input_axis(nest: LoopNest) -> Axis | None:
    read = nest.main_read
    return next((axis for axis in nest.outer[:-1] if read and slope(read.args[0].value, axis) == 1), None)


def offer(layer: Layer, context: TacticContext) -> list[Tactic]:
    if not isinstance(layer.op, Map) or not (across := _contiguous_input_axis(nest := loop_nest_of(layer))):
        return []
    rows, columns = context.hint(across.extent), context.hint(trip_count(nest.outer[nest.outer.index(across) + 1 :]))
    is_large = context.hint(trip_count(nest.outer)) >= FEWEST_ELEMENTS_PER_SM * context.target.units
    if not is_large or min(rows, columns) < SHORTEST_SIDE:
        return []
    heights = sorted((64, 32, 16), key=lambda height: -(-rows // height) * height)[:2]
    return [TiledTranspose(height, min(2048 // height, next_power_of_two(columns))) for height in heights]
