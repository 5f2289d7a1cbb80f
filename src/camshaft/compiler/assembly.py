"""Puts tuned layers together as a segment: packs their constants and gives each pointer a region."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import xxhash

from camshaft.autotune.tuner import Choice
from camshaft.backends.tactic import Tactic
from camshaft.compiler.arena import LiveRange, plan_arena
from camshaft.compiler.occupancy import spread_over_sms
from camshaft.ir.extents import Extent, product
from camshaft.ir.layer import Layer, Operand
from camshaft.ir.tensor import Graph
from camshaft.passes.layers import PlacedLayer, named_places
from camshaft.passes.places import Buffer, Layout, Place
from camshaft.program.program import Launch, Plan, Port, Segment, TensorLocation
from camshaft.program.target import Target
from camshaft.runtime.cpu.device import host_memory
from camshaft.runtime.dlpack import array_at


@dataclass
class LaidOut:
    """A graph with its memory and its layers."""

    graph: Graph
    layout: Layout
    layers: Sequence[PlacedLayer]
    restoring: int  # how many of the last layers only undo a failed call


@dataclass
class Tuned:
    """The layers and the tactics chosen for one point of the symbolic dimensions."""

    sizes: Mapping[int, int]
    laid_out: LaidOut
    choices: Sequence[Choice]  # one for each layer


def assemble(tunings: Sequence[Tuned], target: Target, overlaps: bool, pool: dict[bytes, np.ndarray]) -> Segment:
    """One plan for each of the tunings, whose graphs all have the same inputs and outputs.

    `pool` has the constants of all segments by their digests, so that the branches of an `If` share their weights.
    """
    constants, graph = _Constants(target, pool), tunings[0].laid_out.graph
    plans = tuple(_plan(tuned, constants, overlaps) for tuned in tunings)
    inputs = tuple(Port(name, tensor.dtype, tensor.shape) for name, tensor in graph.inputs.items())
    outputs = tuple(Port(name, tensor.dtype, tensor.shape) for name, tensor in graph.outputs.items())
    return Segment(inputs, outputs, tuple(constants.arrays), plans, tuple(graph.guards), tuple(tunings[0].sizes))


def _plan(tuned: Tuned, constants: "_Constants", overlaps: bool) -> Plan:
    """The launches and the arena for one tuning point. Regions are numbered: ports, then slots, then constants."""
    layers, layout = tuned.laid_out.layers, tuned.laid_out.layout
    ports = [*layout.inputs.values(), *layout.outputs.values()]
    users: dict[Buffer, list[int]] = {}
    for number, placed in enumerate(layers):
        for place in placed.arguments:
            if isinstance(place, Place) and place.buffer not in ports:
                users.setdefault(place.buffer, []).append(number)
    after = [placed.after if overlaps else range(number)[-1:] for number, placed in enumerate(layers)]
    with_workspace = [
        number for number, choice in enumerate(tuned.choices) if overlaps and choice.kernel.workspace != 0
    ]
    ranges = [LiveRange(buffer.size * buffer.dtype.itemsize, launches) for buffer, launches in users.items()]
    ranges += [LiveRange(tuned.choices[number].kernel.workspace, [number]) for number in with_workspace]
    slots, slot_of = plan_arena(ranges, after, tuned.sizes)
    in_arena = [len(ports) + slot for slot in slot_of]
    regions = {buffer: region for region, buffer in enumerate(ports)} | dict(zip(users, in_arena, strict=False))
    workspaces = dict(zip(with_workspace, in_arena[len(users) :], strict=True))

    def pointer(argument: Place | np.ndarray, operand: Operand, layer: Layer, tactic: Tactic) -> tuple[int, Extent]:
        if isinstance(argument, Place):
            return regions[argument.buffer], argument.offset * argument.buffer.dtype.itemsize
        return len(ports) + len(slots) + constants.add(argument, operand, layer, tactic), 0

    kernels = spread_over_sms([choice.kernel for choice in tuned.choices], after, constants.target)
    launches = [
        Launch(
            name=placed.name,
            kind=placed.layer.kind,
            tactic=str(choice.winner),
            kernel=kernels[number],
            arguments=tuple(
                pointer(*pair, placed.layer, choice.winner)
                for pair in zip(placed.arguments, placed.layer.operands, strict=True)
            ),
            workspace=workspaces.get(number),
            elements=product(placed.layer.result.shape),
            operations=placed.layer.operations,
            traffic=placed.layer.traffic,
            after=tuple(after[number]),
        )
        for number, (placed, choice) in enumerate(zip(layers, tuned.choices, strict=True))
    ]
    locations = tuple(
        TensorLocation(name, place.buffer.dtype, shape, regions[place.buffer], place.offset, place.strides, writer)
        for name, (shape, place, writer) in named_places(tuned.laid_out.graph, layout).items()
        if place.buffer in regions
    )
    return Plan(tuple(tuned.sizes.items()), tuple(slots), tuple(launches), locations)


class _Constants:
    """The pool of packed constants. One that several layers or plans read in the same form is stored once."""

    def __init__(self, target: Target, pool: dict[bytes, np.ndarray]) -> None:
        self.target = target
        self._pool = pool
        self.arrays: list[np.ndarray] = []
        self._numbers: dict[bytes, int] = {}

    def add(self, array: np.ndarray, operand: Operand, layer: Layer, tactic: Tactic) -> int:
        packed = tactic.pack(layer, self.target, array) if operand is layer.weights else operand.arranged(array)
        content = np.ascontiguousarray(packed).reshape(-1).view("u1")
        if (digest := xxhash.xxh3_128_digest(content.data)) not in self._pool:
            memory = host_memory(content.size)
            self._pool[digest] = array_at(memory.address, content.shape, content.dtype, owner=memory)
            self._pool[digest][...] = content
        if (number := self._numbers.setdefault(digest, len(self.arrays))) == len(self.arrays):
            self.arrays.append(self._pool[digest])
        return number
