"""One thread combines the terms of a scatter in their order."""

import contextlib
from dataclasses import dataclass

from camshaft.graph.indexing import axes, bind
from camshaft.graph.layer import Layer
from camshaft.graph.primitives import Scatter
from camshaft.kernels.cpu import operations
from camshaft.kernels.cpu.writer import Writer
from camshaft.kernels.reads import place_of, with_reads
from camshaft.kernels.tactic import Code, Machine, Tactic


@dataclass(frozen=True)
class InOrder(Tactic):
    def generate(self, layer: Layer, target: str) -> Code:
        code, op = Writer(layer, target), layer.op
        assert isinstance(op, Scatter)
        offset, is_inside = place_of(layer.result, op.index)
        with code.tasks(1), contextlib.ExitStack() as loops:
            at = bind(axes(op.window, "r"), [loops.enter_context(code.loop(extent)) for extent in op.window])
            with code.when(code.value(is_inside, at)):
                address = code.position(code.value(offset, at), layer.result.span)
                term = code.value(with_reads(op.stage.term), at)
                if op.stage.combine != "set":
                    term = operations.apply(op.stage.combine, (code.pointer(layer.result) + address).element(), term)
                code.put(address, term)
        return code.finish()


def offer(layer: Layer, machine: Machine) -> list[Tactic]:
    return [InOrder()] if isinstance(layer.op, Scatter) else []
