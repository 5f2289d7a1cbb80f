"""Scatters, by atomic operations wherever the GPU has one for the reduction."""

from dataclasses import dataclass

from camshaft.backends.cuda import operations
from camshaft.backends.cuda.tile import elementwise
from camshaft.backends.cuda.writer import CudaWriter, pointer_to
from camshaft.backends.reads import indirect_address, with_reads
from camshaft.backends.tactic import Code, Tactic, TacticContext
from camshaft.ir.extents import ceil_divide, maximum, product
from camshaft.ir.indexing import axes, bind, unflatten
from camshaft.ir.layer import Layer
from camshaft.ir.primitives import Scatter
from camshaft.ir.scalars import BOOL
from camshaft.program.target import Target

BLOCK = 256  # updates


@dataclass(frozen=True)
class AtomicScatter(Tactic):
    """All updates are applied in parallel."""

    def generate(self, layer: Layer, target: Target) -> Code:
        code, op = CudaWriter(layer, target), layer.op
        assert isinstance(op, Scatter)
        grid = maximum(ceil_divide(product(op.window), BLOCK), 1)
        point = code.arange(code.program_id(grid) * BLOCK, BLOCK, product(op.window), masked=True)
        at = bind(axes(op.window, "r"), unflatten(point, op.window))
        code.pdl_wait(triggers=False)
        offset, in_bounds, update = (
            code.let(code.value(root, at).broadcast_to((BLOCK,)))
            for root in (*indirect_address(layer.result, op.index), with_reads(op.reduction.term))
        )
        pointers = pointer_to(layer.result) + offset
        mask = elementwise(f"{code.mask_of([point])} & {in_bounds}", BOOL, in_bounds)
        if op.reduction.combine == "set":
            code.store(pointers, update.to(pointers.dtype), mask)
        else:
            code.write(f'tl.atomic_{op.reduction.combine}({pointers}, {update}, {mask}, sem="relaxed")')
        return code.finish(grid, num_warps=4)


@dataclass(frozen=True)
class SerialMulScatter(Tactic):
    """There is no atomic multiplication, so one thread applies the updates one after another."""

    def generate(self, layer: Layer, target: Target) -> Code:
        code, op = CudaWriter(layer, target), layer.op
        assert isinstance(op, Scatter)
        code.pdl_wait(triggers=False)
        with code.loop(product(op.window)) as point:
            at = bind(axes(op.window, "r"), unflatten(point, op.window))
            offset, in_bounds = (code.value(root, at) for root in indirect_address(layer.result, op.index))
            update = code.value(with_reads(op.reduction.term), at)
            pointer = pointer_to(layer.result) + offset
            current = code.variable(pointer.load(in_bounds, fill=1, options="volatile=True"), "current")
            code.store(pointer, operations.apply("mul", current, update), in_bounds)
        return code.finish(grid=1, num_warps=1)


def offer(layer: Layer, context: TacticContext) -> list[Tactic]:
    if not isinstance(layer.op, Scatter):
        return []
    return [SerialMulScatter() if layer.op.reduction.combine == "mul" else AtomicScatter()]
