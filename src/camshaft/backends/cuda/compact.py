"""Stream compaction. A thread block handles one row, a tile at a time: `compact_in_pieces` splits a long one."""

from dataclasses import dataclass

from camshaft.backends.cuda.selection import count_of
from camshaft.backends.cuda.tile import Tile, elementwise, full, next_power_of_two
from camshaft.backends.cuda.writer import CudaWriter, pointer_to
from camshaft.backends.reads import with_reads
from camshaft.backends.tactic import Code, Tactic, TacticContext
from camshaft.ir.extents import bounds, ceil_divide, product
from camshaft.ir.indexing import axes, bind
from camshaft.ir.layer import Layer
from camshaft.ir.primitives import Compact
from camshaft.ir.scalars import INT32
from camshaft.program.target import Target

LARGEST_BLOCK = 4096


@dataclass(frozen=True)
class ScanCompact(Tactic):
    """Positions that meet the condition fill the row from its start, and the others leave a -1 from its end."""

    block: int

    def generate(self, layer: Layer, target: Target) -> Code:
        code, op, result = CudaWriter(layer, target), layer.op, layer.result
        assert isinstance(op, Compact)
        *rows, length = result.shape
        row = code.coordinates(code.program_id(product(rows)), rows)
        start = pointer_to(result) + code.index(result.address((*row, 0)))
        code.pdl_wait(triggers=False)
        found = code.variable(full((), 0, INT32), "found")
        with code.loop(ceil_divide(length, self.block)) as tile:
            candidate = code.arange(tile * self.block, self.block, length, masked=True)
            at, index = bind(axes(rows) + axes(op.window, "r"), (*row, candidate)), code.index(candidate)
            is_met = code.mask_of([candidate], code.value(with_reads(op.condition), at))
            assert is_met
            total = code.variable(elementwise(f"{found} + tl.cumsum({is_met.to(INT32)}, 0)", INT32, is_met), "total")
            place = f"tl.where({is_met}, {total} - 1, {code.index(length - 1)} - {index} + {total})"
            pointers = start + elementwise(f"{place} * {code.index(result.strides[-1])}", INT32, total)
            code.store(pointers, Tile(f"tl.where({is_met}, {index}, -1)", INT32), code.mask_of([candidate]))
            code.write(f"{found} += {count_of(is_met)}")
        return code.finish(product(rows), num_warps=max(self.block // 256, 1))


def offer(layer: Layer, context: TacticContext) -> list[Tactic]:
    if not isinstance(layer.op, Compact):
        return []
    return [ScanCompact(min(max(next_power_of_two(int(bounds(layer.op.window[0])[1])), 32), LARGEST_BLOCK))]
