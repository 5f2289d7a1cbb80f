"""Puts tuned layers together as a segment: packs their constants and gives each pointer a region."""

from collections.abc import Mapping, Sequence

import numpy as np

from camshaft.builder.arena import Need, plan_arena
from camshaft.builder.tuning import Choice
from camshaft.graph.extents import Extent, evaluate, product
from camshaft.graph.indexing import concrete
from camshaft.graph.layer import Layer, Operand
from camshaft.graph.primitives import Conv
from camshaft.graph.tensor import Graph
from camshaft.kernels.tactic import Tactic
from camshaft.passes.layers import PlacedLayer
from camshaft.passes.layout import Buffer, Layout, Place
from camshaft.runtime.cpu.device import host_memory
from camshaft.runtime.dlpack import array_at
from camshaft.runtime.program import Launch, Port, Segment
from camshaft.runtime.report import LayerReport


def assemble(
    graph: Graph, layout: Layout, layers: Sequence[PlacedLayer], choices: Sequence[Choice],
    target: str, usual: Mapping[int, int], overlaps: bool,
) -> Segment:  # fmt: skip
    ports = [*layout.inputs.values(), *layout.outputs.values()]
    constants = _Constants(target)
    users: dict[Buffer, list[int]] = {}
    arguments: list[list[Place | int]] = []
    for number, (placed, choice) in enumerate(zip(layers, choices, strict=True)):
        given = zip(placed.layer.operands, placed.arguments, strict=True)
        arguments.append([x if isinstance(x, Place) else constants.add(x, operand, placed.layer, choice.winner) for operand, x in given])
        for place in placed.arguments:
            if isinstance(place, Place) and place.buffer not in ports:
                users.setdefault(place.buffer, []).append(number)

    after = [placed.after if overlaps else range(number)[-1:] for number, placed in enumerate(layers)]
    working = [number for number, choice in enumerate(choices) if overlaps and choice.kernel.workspace != 0]
    needs = [Need(buffer.size * buffer.dtype.itemsize, launches) for buffer, launches in users.items()]
    slots, slot_of = plan_arena(needs + [Need(choices[n].kernel.workspace, [n]) for n in working], after, usual)
    in_arena = [len(ports) + len(constants.arrays) + slot for slot in slot_of]
    regions = {buffer: region for region, buffer in enumerate(ports)} | dict(zip(users, in_arena, strict=False))
    workspaces = dict(zip(working, in_arena[len(users) :], strict=True))

    def pointer(x: Place | int) -> tuple[int, Extent]:
        return (regions[x.buffer], x.offset * x.buffer.dtype.itemsize) if isinstance(x, Place) else (len(ports) + x, 0)

    launches = tuple(
        Launch(
            name=name_of(placed),
            kernel=choice.kernel,
            arguments=tuple(map(pointer, arguments[number])),
            workspace=workspaces.get(number),
            elements=product(placed.layer.result.shape),
            work=placed.layer.work,
            after=tuple(after[number]),
        )
        for number, (placed, choice) in enumerate(zip(layers, choices, strict=True))
    )
    inputs, outputs = (tuple(Port(name, t.dtype, t.shape) for name, t in side.items()) for side in (graph.inputs, graph.outputs))
    return Segment(inputs, outputs, tuple(constants.arrays), tuple(slots), launches, tuple(graph.requirements))


class _Constants:
    """A constant that several layers read in the same form is stored once."""

    def __init__(self, target: str) -> None:
        self.target = target
        self.arrays: list[np.ndarray] = []
        self._numbers: dict[object, int] = {}

    def add(self, array: np.ndarray, operand: Operand, layer: Layer, tactic: Tactic) -> int:
        is_packed = operand is layer.weights
        key = id(array), (layer.signature, tactic) if is_packed else operand.strides
        if key not in self._numbers:
            packed = tactic.pack(layer, self.target, array) if is_packed else operand.arranged(array)
            memory = host_memory(packed.nbytes)
            self._numbers[key] = len(self.arrays)
            self.arrays.append(array_at(memory.address, packed.shape, packed.dtype, owner=memory))
            self.arrays[-1][...] = packed
        return self._numbers[key]


def name_of(placed: PlacedLayer) -> str:
    return placed.origins[0] if placed.origins else "copy"


def describe(placed: PlacedLayer, choice: Choice, usual: Mapping[int, int]) -> LayerReport:
    layer, op = placed.layer, placed.layer.op
    kind = type(op).__name__
    if isinstance(op, Conv):
        kind = "ConvTranspose" if op.transposed else "Depthwise" if op.x.shape[1] == op.groups > 1 else kind
        kind += " " + "x".join(map(str, op.weights.shape[2:]))
    traffic = sum(
        evaluate(product(e for e, stride in zip(x.shape, x.strides, strict=True) if stride != 0), usual)
        * x.dtype.itemsize
        for x in layer.operands
    )
    shape, operations = concrete(layer.result.shape, usual), evaluate(layer.operations, usual)
    return LayerReport(name_of(placed), kind, placed.origins, layer.result.dtype.name, shape, operations, traffic, str(choice.winner), choice.trials)
