"""Numbers all that a program's code refers to: its kernels and constants, steps, plans and buffers."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from camshaft.host.dsl import Word
from camshaft.host.library import plans
from camshaft.host.library.context import Context, GrowingBuffer, HostTensor, StateRecord
from camshaft.ir.dtypes import DType
from camshaft.ir.extents import Shape, SymbolicDim, variables
from camshaft.ir.extremes import upper_bound
from camshaft.ir.host_ops import OnCpu, ReadSizes
from camshaft.program.program import Body, HostStep, Kernel, Plan, Port, Program, Segment

RANK_IN_C = 8
Release = Callable[[Context, GrowingBuffer], object]


@dataclass(frozen=True, eq=False)
class Symbol:
    """A kernel or a constant, whose address the program is given when it is loaded."""

    content: Kernel | np.ndarray
    on_gpu: bool


@dataclass(frozen=True)
class PlacedPlan:
    """Where a plan's regions are in `context.values`, for a watcher."""

    segment: Segment
    plan: Plan
    on_gpu: bool
    regions: list[int]


def placed_steps(body: Body, on_gpu: bool) -> Iterator[tuple[Segment | HostStep, bool]]:
    """Every step, and whether it is the GPU's. The steps of a host step's bodies follow it."""
    for step in body.steps:
        yield step, on_gpu
        if isinstance(step, HostStep):
            for inner in step.bodies:
                yield from placed_steps(inner, on_gpu and not isinstance(step.work, OnCpu))


class HostLayout:
    def __init__(self, program: Program, on_gpu: bool) -> None:
        self.program, self.on_gpu = program, on_gpu
        placed = list(placed_steps(program.body, on_gpu))
        self.steps = [step for step, _ in placed]
        self._step_numbers = {id(step): number for number, step in enumerate(self.steps)}

        symbols: dict[object, Symbol] = {}
        for step, is_gpus in placed:
            if isinstance(step, Segment):
                contents: list[Kernel | np.ndarray] = [x for plan in step.plans for x in plan.kernels]
                for content in contents + list(step.constants):
                    symbols.setdefault(_identity(content, is_gpus), Symbol(content, is_gpus))
        for state in program.states:
            if state.initial is not None:
                symbols[_identity(state.initial, on_gpu)] = Symbol(state.initial, on_gpu)
        symbols = dict(sorted(symbols.items(), key=lambda pair: not pair[1].on_gpu))
        self.symbols = list(symbols.values())  # the GPU's come first
        self._symbol_indices = {identity: -1 - number for number, identity in enumerate(symbols)}

        self._device_sizes = {size for step in self.steps if isinstance(step, Segment) for size in step.device_sizes}
        plans_of_all = [plan for step in self.steps if isinstance(step, Segment) for plan in step.plans]
        self.layer_names = list(dict.fromkeys(launch.name for plan in plans_of_all for launch in plan.launches))
        self._index_codes = {name: code for code, name in enumerate(self.layer_names, 1)}

        ports = list(_ports(program, self.steps))
        self.tensor_words = HostTensor.WORDS - RANK_IN_C + max([RANK_IN_C, *(len(port.shape) for port in ports)])
        self.size_count = 1 + max(_dimension_numbers(ports, self.steps), default=-1)
        self.exchanged_tensors = max(
            [0, *(len(s.inputs) + len(s.outputs) for s in self.steps if isinstance(s, HostStep))]
        )

        # These grow as the code is written.
        self.releases: list[Release] = []  # of each buffer
        self.plans: list[PlacedPlan] = []
        self.fallback_types: dict[int, list[DType]] = {}  # of the inputs of each fallback, by its step's number
        self.value_count = plans.PORTS

    def room_for(self, port: Port, maker: Segment | None = None) -> Shape:
        """The shape to allocate a tensor for. Its address then stays the same for all values of the device's sizes."""
        dims = {x for extent in port.shape for x in variables(extent) if isinstance(x, SymbolicDim)}
        on_device = {dim for dim in dims if dim.number in (maker.device_sizes if maker else self._device_sizes)}
        return tuple(upper_bound(extent, on_device) for extent in port.shape)

    def number_of(self, step: Segment | HostStep) -> int:
        return self._step_numbers[id(step)]

    def index_of(self, content: Kernel | np.ndarray, on_gpu: bool) -> int:
        """The index of a symbol's address in `context.values`."""
        return self._symbol_indices[_identity(content, on_gpu)]

    def index_code(self, layer: str) -> int:
        """The number by which a bad index is traced to the layer: its place in `layer_names`, plus 1."""
        return self._index_codes[layer]

    def new_buffers(self, context: Context, release: Release, count: int = 1) -> GrowingBuffer:
        self.releases += [release] * count
        return context.buffers[len(self.releases) - count]

    def tensor(self, tensors: Word, number: int) -> HostTensor:
        return HostTensor(tensors.offset(number * self.tensor_words))

    @property
    def arrays(self) -> dict[str, int]:
        """The words of each array that follows the context in memory, by the field that points to it."""
        inputs, outputs, states = map(len, (self.program.call_inputs, self.program.call_outputs, self.program.states))
        return {
            "sizes": self.size_count,
            "buffers": len(self.releases) * GrowingBuffer.WORDS,
            "on_device": inputs + outputs,
            "handed_out": outputs,
            "states": states * StateRecord.WORDS,
            "state_tensors": states * self.tensor_words,
            "exchange": self.exchanged_tensors * self.tensor_words,
            "bad_index": 1,
            "values": len(self.symbols) + self.value_count,
        }

    @property
    def context_words(self) -> int:
        return Context.WORDS + sum(self.arrays.values())


def _identity(content: Kernel | np.ndarray, on_gpu: bool) -> object:
    """Segments that share a constant have arrays over the same memory."""
    if isinstance(content, Kernel):
        return content.binary, content.shared_bytes, on_gpu
    return content.ctypes.data, content.nbytes, on_gpu


def _ports(program: Program, steps: list[Segment | HostStep]) -> Iterator[Port]:
    yield from program.inputs + program.outputs
    for step in steps:
        yield from step.outputs
        if isinstance(step, HostStep):
            yield from (port for body in step.bodies for port in body.inputs)


def _dimension_numbers(ports: list[Port], steps: list[Segment | HostStep]) -> Iterator[int]:
    for extent in {extent for port in ports for extent in port.shape}:
        yield from (each.number for each in variables(extent) if isinstance(each, SymbolicDim))
    for step in steps:
        if isinstance(step, Segment):
            yield from step.sizes
        elif isinstance(step.work, ReadSizes):
            yield from (size.number for size in step.work.sizes)
