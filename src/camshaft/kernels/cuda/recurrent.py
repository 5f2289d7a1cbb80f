"""A whole recurrent sequence, in both directions, as one kernel: a block for every 16 samples."""

from dataclasses import dataclass

from camshaft.graph.extents import Extent, ceil_divide
from camshaft.graph.indexing import axes, bind, concrete
from camshaft.graph.layer import Layer, Operand
from camshaft.graph.primitives import Phase, Recurrent, gate_product
from camshaft.graph.scalars import Scalar
from camshaft.kernels.cuda.dots import BYTES_IN, dot, math_for
from camshaft.kernels.cuda.writer import Writer, power_of_two
from camshaft.kernels.reads import with_reads
from camshaft.kernels.tactic import Code, Machine, Tactic

SAMPLES = 16
HELD_BYTES = 128 * 1024  # of weights that one block can keep in its registers


class _Sequence:
    """What both tactics share: the block's place, and the cell's expressions for some hidden units."""

    def __init__(self, layer: Layer, target: str, units: int) -> None:
        assert isinstance(layer.op, Recurrent)
        self.op: Recurrent[Operand] = layer.op
        self.code, self.result, self.shape = Writer(layer, target), layer.result, (SAMPLES, units)
        self.steps, (self.hidden,) = self.result.shape[0] - len(self.op.initial), concrete(self.result.shape[3:])
        order = (self.result.shape[1], ceil_divide(self.result.shape[2], SAMPLES))
        self.tasks = order[0] * order[1]
        self.direction, block = self.code.coordinates(self.code.task(self.tasks), order)
        self.sample = self.code.span(block * SAMPLES, SAMPLES, self.result.shape[2], "[:, None]")

    def units(self, piece: Extent, along: str = "[None, :]") -> Extent:
        return self.code.span(piece * self.shape[1], self.shape[1], self.hidden, along)

    def weights(self, gate: int, source: Extent, unit: Extent) -> str:
        address = self.op.weights.address((self.direction, gate, source, unit))
        return self.code.tile(self.op.weights, address, [source, unit], (self.shape[1], self.shape[1]))

    def value(self, root: Scalar, step: Extent, unit: Extent, partials: dict[int, str]) -> str:
        at = bind(axes((self.steps, *self.result.shape[1:])), (step, self.direction, self.sample, unit))
        value, mask = self.code.value(with_reads(root), at, partials), self.code.mask_of(unit)
        return self.code.let(
            f"tl.broadcast_to({f'tl.where({mask}, {value}, 0.0)' if mask else value}, {list(self.shape)})"
        )

    def update(self, phase: Phase, turn: Extent, unit: Extent, partials: dict[int, str]) -> dict[int, str]:
        step = self.op.step(turn, self.direction, self.steps)
        new = {state: self.value(update, step, unit, partials) for state, update in phase.updates}
        if phase is self.op.phases[-1]:
            self.put(step, unit, self.value(self.op.output, step, unit, partials | new))
        return new

    def put(self, step: Extent, unit: Extent, value: str) -> None:
        self.code.put(
            self.result.address((step, self.direction, self.sample, unit)), value, [self.sample, unit], self.shape
        )


@dataclass(frozen=True)
class Resident(Tactic):
    """Weights and states stay in registers from the first step to the last."""

    warps: int
    stages: int
    math: str = "fp16"

    def generate(self, layer: Layer, target: str) -> Code:
        sequence = _Sequence(layer, target, max(power_of_two(*concrete(layer.result.shape[3:])), 16))
        code, op = sequence.code, sequence.op
        unit, source = sequence.units(0), sequence.units(0, "[:, None]")
        if layer.weights is None:
            code.await_inputs()
        weights = {gate: sequence.weights(gate, source, unit) for phase in op.phases for gate in phase.gates}
        code.await_inputs()
        states = [code.snapshot(sequence.value(start, 0, unit, {})) for start in op.initial]
        with code.loop(sequence.steps, options=f", num_stages={self.stages}") as turn:
            for phase in op.phases:
                partials = dict(enumerate(map(code.snapshot, states)))
                partials |= {
                    gate_product(g).value: code.let(dot(partials[phase.state], weights[g], None, self.math))
                    for g in phase.gates
                }
                for state, value in sequence.update(phase, turn, unit, partials).items():
                    code.write(f"{states[state]} = {value}")
        code.release_next()
        for number, last in enumerate(states):
            sequence.put(sequence.steps + number, unit, last)
        return code.finish(sequence.tasks, self.warps)


@dataclass(frozen=True)
class Streamed(Tactic):
    """For any size: the states live in the workspace, and the weights come from the cache at each step."""

    units: int
    warps: int
    math: str = "fp16"

    def generate(self, layer: Layer, target: str) -> Code:
        sequence = _Sequence(layer, target, self.units)
        code, op, pieces = sequence.code, sequence.op, -(-sequence.hidden // self.units)
        count, size = len(op.initial), SAMPLES * self.units
        code.write(f"""
            cell = tl.arange(0, {SAMPLES})[:, None] * {self.units} + tl.arange(0, {self.units})[None, :]
            cells = workspace + tl.program_id(0) * {2 * count * pieces * size} + cell
        """)

        def place(state: int, piece: Extent) -> str:
            """States from `count` on hold the new values, until every piece has read the old ones."""
            return f"cells + {code.index((state * pieces + piece) * size)}"

        code.await_inputs()
        with code.loop(pieces) as piece:
            for state, start in enumerate(op.initial):
                code.write(f"tl.store({place(state, piece)}, {sequence.value(start, 0, sequence.units(piece), {})})")
        with code.loop(sequence.steps) as turn:
            for phase in op.phases:
                code.write("tl.debug_barrier()")
                with code.loop(pieces) as piece:
                    unit = sequence.units(piece)
                    totals = {
                        gate: code.snapshot(f"tl.zeros({list(sequence.shape)}, tl.float32)") for gate in phase.gates
                    }
                    with code.loop(pieces) as other:
                        state_piece, source = (
                            code.snapshot(f"tl.load({place(phase.state, other)})"),
                            sequence.units(other, "[:, None]"),
                        )
                        for gate, total in totals.items():
                            code.write(
                                f"{total} = {dot(state_piece, sequence.weights(gate, source, unit), total, self.math)}"
                            )
                    partials = {state: code.snapshot(f"tl.load({place(state, piece)})") for state in range(count)}
                    partials |= {gate_product(gate).value: total for gate, total in totals.items()}
                    for state, value in sequence.update(phase, turn, unit, partials).items():
                        code.write(f"tl.store({place(count + state, piece)}, {value})")
                code.write("tl.debug_barrier()")
                with code.loop(pieces) as piece:
                    for state, _ in phase.updates:
                        code.write(f"tl.store({place(state, piece)}, tl.load({place(count + state, piece)}))")
        code.write("tl.debug_barrier()")
        with code.loop(pieces) as piece:
            for state in range(count):
                sequence.put(
                    sequence.steps + state, sequence.units(piece), code.snapshot(f"tl.load({place(state, piece)})")
                )
        return code.finish(sequence.tasks, self.warps, 2, workspace=sequence.tasks * 8 * count * pieces * size)


def offer(layer: Layer, machine: Machine) -> list[Tactic]:
    if not isinstance(layer.op, Recurrent):
        return []
    _, gates, hidden, _ = concrete(layer.op.weights.shape)
    kind, units = math_for(layer.op.weights.dtype, machine.precision), max(power_of_two(hidden), 16)
    streamed = Streamed(min(units, 128 // BYTES_IN[kind]), 4, kind)
    if max(gates, 1) * units**2 * (8 if kind == "tf32x3" else BYTES_IN[kind]) > HELD_BYTES:
        return [streamed]
    warps = max(units // 16, 2)
    return [
        Resident(warps, 1, kind),
        Resident(warps, 3, kind),
        Resident(2 * warps, 3, kind),
        Resident(2 * warps, 1, kind),
    ]
