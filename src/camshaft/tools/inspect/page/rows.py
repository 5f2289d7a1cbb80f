"""A program as one list of inputs, layers, host steps and outputs, with the edges between them and its arenas."""

import collections
from dataclasses import dataclass, field
from typing import Literal

from camshaft.io.formatting import typed
from camshaft.ir.extents import evaluate
from camshaft.program.program import Body, HostStep, Plan, Port, Program, Segment, slot_offsets
from camshaft.program.report import LayerReport, Report
from camshaft.tools.inspect.layer_kinds import LayerFamily, LayerKind
from camshaft.tools.measuring.profile import LayerKey, LayerTime
from camshaft.tools.measuring.steps import all_steps, layers_by_segment

Role = Literal["input", "layer", "host", "output"]
Producers = dict[str, list[int]]  # the rows that write each value that passes between steps


@dataclass
class PageRow:
    """An input, a layer, a host step or an output."""

    role: Role
    name: str
    kind: str
    result: str = ""  # its type and shape
    reads: list[int] = field(default_factory=list)  # rows
    depth: int = 0  # how many host steps it lies in
    time: LayerTime | None = None
    layer: LayerReport | None = None
    tensors: list[str] = field(default_factory=list)  # those of the model that it completes
    operations: int = 0
    traffic: int = 0
    weights: int = 0  # bytes
    family: LayerFamily | None = None


@dataclass(frozen=True)
class ArenaBlock:
    """A buffer's bytes in its arena, and its live range in rows."""

    start: int
    size: int
    first: int
    last: int
    is_scratch: bool


@dataclass(frozen=True)
class ArenaMap:
    """The memory plan of one segment."""

    size: int
    blocks: list[ArenaBlock]


class PageRows:
    """Lists a program's rows in execution order, and its arenas."""

    def __init__(self, program: Program, report: Report, times: dict[LayerKey, LayerTime]) -> None:
        self.rows: list[PageRow] = []
        self.arenas: list[ArenaMap] = []
        self._times, self._layers = times, layers_by_segment(program, report)
        self._places = {id(step): place for place, step in enumerate(all_steps(program.body))}

        def add_port(role: Role, port: Port, reads: list[int]) -> int:
            shown = program.describe(port)
            return self._add(PageRow(role, port.name, role.title(), typed(shown.dtype, shown.shape), reads))

        results = self._body(program.body, {port.name: [add_port("input", port, [])] for port in program.inputs}, 0)
        for port, producers in zip(program.outputs, results, strict=True):
            add_port("output", port, producers)

    def _add(self, row: PageRow) -> int:
        row.reads = sorted(set(row.reads))
        self.rows.append(row)
        return len(self.rows) - 1

    def _body(self, body: Body, producers: Producers, depth: int) -> list[list[int]]:
        """Adds a body's rows, and returns those that write each of its results."""
        for step in body.steps:
            if isinstance(step, Segment):
                self._segment(step, producers, depth)
            else:
                self._host(step, producers, depth)
        return [producers.get(name, []) for name in body.results]

    def _host(self, step: HostStep, producers: Producers, depth: int) -> None:
        reads = [row for name in step.inputs for row in producers.get(name, [])]
        time = self._time(step, 0)
        own = self._add(PageRow("host", step.name, type(step.work).__name__, "", reads, depth, time))
        inner = [self._body(body, {port.name: [own] for port in body.inputs}, depth + 1) for body in step.bodies]
        last = [row for results in inner for rows in results for row in rows] or [own]
        producers |= {port.name: last for port in step.outputs}

    def _segment(self, segment: Segment, producers: Producers, depth: int) -> None:
        plan, first, ports = segment.plans[0], len(self.rows), segment.inputs + segment.outputs
        sizes = dict(plan.tuned_for)
        constants = dict(enumerate(segment.constants, len(ports) + len(plan.slots)))
        for number, (launch, layer) in enumerate(zip(plan.launches, self._layers[id(segment)], strict=True)):
            written, *read = (region for region, _ in launch.arguments)
            row = PageRow("layer", layer.name, layer.kind, typed(layer.dtype, layer.shape), depth=depth, layer=layer)
            row.family = LayerKind.parse(layer.kind).family
            row.reads = [first + earlier for earlier in layer.reads]
            fed = [ports[region].name for region in read if region < len(segment.inputs)]
            row.reads += [producer for name in fed for producer in producers.get(name, [])]
            row.operations, row.traffic = evaluate(launch.operations, sizes), evaluate(launch.traffic, sizes)
            row.weights = sum(constants[region].nbytes for region in set(read) if region in constants)
            row.time = self._time(segment, number)
            if written < len(ports):
                producers.setdefault(ports[written].name, []).append(first + number)
            self._add(row)
        for location in plan.locations:
            if location.after >= 0:
                self.rows[first + location.after].tensors.append(location.name)
        if plan.slots:
            self.arenas.append(_arena(plan, len(ports), first))

    def _time(self, step: Segment | HostStep, number: int) -> LayerTime | None:
        """None if the timed call took another plan, which has another layer there."""
        time = self._times.get((self._places[id(step)], number))
        is_other = time and isinstance(step, Segment) and time.name != step.plans[0].launches[number].name
        return None if is_other else time


def _arena(plan: Plan, first_region: int, first_row: int) -> ArenaMap:
    sizes = dict(plan.tuned_for)
    users = collections.defaultdict[int | None, list[int]](list)
    for row, launch in enumerate(plan.launches, first_row):
        for used in *(region for region, _ in launch.arguments), launch.workspace:
            users[used].append(row)
    scratch = {launch.workspace for launch in plan.launches}
    starts, end = slot_offsets(plan.slots, sizes)
    blocks = [
        ArenaBlock(start, max(evaluate(slot.size, sizes), 0), users[region][0], users[region][-1], region in scratch)
        for region, (slot, start) in enumerate(zip(plan.slots, starts, strict=True), first_region)
    ]
    return ArenaMap(end, blocks)
