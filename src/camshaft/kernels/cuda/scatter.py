"""Scatters by atomic operations. There is none for a product, so one thread does that."""

from dataclasses import dataclass

from camshaft.graph.extents import ceil_divide, maximum, product
from camshaft.graph.indexing import axes, bind, unflatten
from camshaft.graph.layer import Layer
from camshaft.graph.primitives import Scatter
from camshaft.kernels.cuda.writer import Writer
from camshaft.kernels.reads import place_of, with_reads
from camshaft.kernels.tactic import Code, Machine, Tactic

BLOCK = 256


@dataclass(frozen=True)
class AtOnce(Tactic):
    def generate(self, layer: Layer, target: str) -> Code:
        code, op = Writer(layer, target), layer.op
        assert isinstance(op, Scatter)
        tasks = maximum(ceil_divide(product(op.window), BLOCK), 1)
        point = code.span(code.task(tasks) * BLOCK, BLOCK, product(op.window), overshoots=True)
        at = bind(axes(op.window, "r"), unflatten(point, op.window))
        code.await_inputs()
        offset, is_inside, term = (
            code.let(f"tl.broadcast_to({code.value(root, at)}, [{BLOCK}])")
            for root in (*place_of(layer.result, op.index), with_reads(op.stage.term))
        )
        mask = f"{code.mask_of(point)} & {is_inside}"
        if op.stage.combine == "set":
            code.write(f"tl.store(p0 + {offset}, {term}.to(p0.dtype.element_ty), {mask})")
        else:
            code.write(f'tl.atomic_{op.stage.combine}(p0 + {offset}, {term}, {mask}, sem="relaxed")')
        return code.finish(tasks, 4)


@dataclass(frozen=True)
class InOrder(Tactic):
    def generate(self, layer: Layer, target: str) -> Code:
        code, op = Writer(layer, target), layer.op
        assert isinstance(op, Scatter)
        code.await_inputs()
        with code.loop(product(op.window)) as point:
            at = bind(axes(op.window, "r"), unflatten(point, op.window))
            offset, is_inside = (code.value(root, at) for root in place_of(layer.result, op.index))
            code.write(f"""
                so_far = tl.load(p0 + {offset}, {is_inside}, 1, volatile=True)
                tl.store(p0 + {offset}, so_far * {code.value(with_reads(op.stage.term), at)}, {is_inside})
            """)
        return code.finish(1, 1)


def offer(layer: Layer, machine: Machine) -> list[Tactic]:
    if not isinstance(layer.op, Scatter):
        return []
    return [InOrder() if layer.op.stage.combine == "mul" else AtOnce()]
