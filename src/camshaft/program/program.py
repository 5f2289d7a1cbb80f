"""A program: what the compiler produces and the runtime executes. It is plain data, over the symbolic dimensions."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from camshaft.io.samples import TensorInfo
from camshaft.ir.dtypes import DType
from camshaft.ir.extents import Extent, Shape, SymbolicDim, as_atom, evaluate
from camshaft.ir.guards import ShapeGuard
from camshaft.ir.host_ops import Work

CONVENTION = 4  # raise it with any change to stored programs, reports or kernels
OLDEST_CONVENTION = 1  # that still runs right; an engine of an older or a newer one is rebuilt
ALIGNMENT = 256  # bytes, of the arena's slots
LARGEST_INDEX = 2**31 - 1  # of a GPU kernel that computes its indices in 32 bits
INDEX_MARGIN = 2**20  # that its last tile may reach past the end of a tensor or a loop
DIRECTIONS = 2  # a call's mark is its code times this, plus 1 if a GPU kernel may take its tiles backwards
SIZE_TABLE = "\0sizes"  # the input of a segment that has each of its `device_sizes` at the dimension's number


@dataclass(frozen=True)
class Port:
    """A tensor that passes into or out of a step, dense and row-major."""

    name: str
    dtype: DType
    shape: Shape
    binds: tuple[int, ...] = ()  # the symbolic dimensions that take their values from its shape
    kept: Shape = ()  # for an output whose rank varies: a dimension is left out if its entry here is 0
    shares: str = ""  # of a segment's output: the input whose memory it is written into


@dataclass(frozen=True)
class TensorMap:
    """A TMA descriptor of an operand. The last dimension is contiguous."""

    slot: int
    dtype: DType
    shape: Shape
    strides: Shape
    block: tuple[int, ...]
    box: tuple[int, ...] = ()  # what one copy moves; this and the swizzle are the compiler's choice
    swizzle: int = 0
    steps: tuple[int, ...] = ()  # between the elements of a block along each dimension, unless all are 1


@dataclass(frozen=True)
class Kernel:
    """A compiled kernel. Its arguments are the operands, the status word, the mark to write there on a bad index,
    and the symbolic dimensions that `sizes` lists.

    On a CPU, each thread has a workspace. On a GPU a task is a block, and the launch's workspace and
    counters follow the operands.
    """

    binary: bytes
    tasks: Extent
    sizes: tuple[int, ...] = ()
    workspace: Extent = 0
    counters: Extent = 0  # int32 words that the kernel finds and leaves at 0
    warps: int = 0
    shared_bytes: int = 0
    maps: tuple[TensorMap, ...] = ()  # passed after the sizes
    cooperative_blocks: int = 0  # its largest grid, if it needs a cooperative launch
    bitcode: bytes = b""  # a CPU kernel's optimised LLVM module, which is linked into a C package
    ptx: bytes = b""  # a GPU kernel's code for a driver that is too old to load the cubin
    largest_indices: Shape | None = None  # that a GPU kernel computes in 32 bits; unknown before convention 4


@dataclass(frozen=True)
class Launch:
    """One layer: a kernel with its arguments."""

    name: str
    kind: str
    tactic: str
    kernel: Kernel
    arguments: tuple[tuple[int, Extent], ...]  # a region and an offset in bytes for each operand
    workspace: int | None  # a region
    elements: Extent  # of the result; with none, the launch is skipped
    operations: Extent
    traffic: Extent  # bytes, each operand once
    after: tuple[int, ...]  # the launches that must have finished


@dataclass(frozen=True)
class Slot:
    """A buffer in the arena. It starts where the last of the slots `beneath` ends."""

    size: Extent
    beneath: tuple[int, ...]


@dataclass(frozen=True)
class TensorLocation:
    """Where a tensor of the model lies once a launch has ended, for debugging tools."""

    name: str
    dtype: DType  # as it is stored
    shape: Shape
    region: int
    offset: Extent  # in elements, as the strides are
    strides: Shape
    after: int  # -1 for what comes from an earlier step


@dataclass(frozen=True)
class Plan:
    """One way to run a segment, at any sizes. Regions are numbered: inputs, outputs, slots, constants."""

    tuned_for: tuple[tuple[int, int], ...]  # each symbolic dimension's number and value
    slots: tuple[Slot, ...]
    launches: tuple[Launch, ...]
    locations: tuple[TensorLocation, ...] = ()
    rollback: tuple[Launch, ...] = ()  # if the call then fails, these restore the state that was overwritten

    @property
    def kernels(self) -> list[Kernel]:
        return [launch.kernel for launch in self.launches + self.rollback]


@dataclass(frozen=True)
class Segment:
    """Kernels that run back to back, with no step on the host between them."""

    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    constants: tuple[np.ndarray, ...]
    plans: tuple[Plan, ...]
    guards: tuple[ShapeGuard, ...]
    sizes: tuple[int, ...]  # the symbolic dimensions that it depends on
    state_sizes: tuple[int, ...] = ()  # those that change as a state grows; no choice of a plan depends on them
    device_sizes: tuple[int, ...] = ()  # those that kernels read from the GPU's memory; no launch depends on them


@dataclass(frozen=True)
class HostStep:
    """An operation between segments, with the bodies that it runs."""

    name: str
    work: Work
    inputs: tuple[str, ...]
    outputs: tuple[Port, ...]
    bodies: tuple["Body", ...]


@dataclass(frozen=True)
class Body:
    """A sequence of steps, which pass tensors on by name."""

    inputs: tuple[Port, ...]
    steps: tuple[Segment | HostStep, ...]
    results: tuple[str, ...]

    def kernels(self) -> Iterator[Kernel]:
        for step in self.steps:
            if isinstance(step, Segment):
                yield from (kernel for plan in step.plans for kernel in plan.kernels)
            else:
                yield from (kernel for body in step.bodies for kernel in body.kernels())


@dataclass(frozen=True)
class CacheLayout:
    """How a state that is updated in place lies in its memory, which has room for its largest size."""

    dtype: DType
    size: Extent  # in elements, as the strides are
    strides: Shape


@dataclass(frozen=True, eq=False)
class State:
    """An input that takes an output's value from the call before."""

    input: str
    output: str
    initial_shape: Shape  # in terms of the dimensions of the inputs that are not state
    initial: np.ndarray | None = None  # None stands for zeros
    cache: CacheLayout | None = None  # without one, it is dense and alternates between two buffers


@dataclass(frozen=True)
class Program:
    body: Body
    outputs: tuple[Port, ...]  # the body's results, under the model's names
    labels: tuple[str, ...] = ()  # of the symbolic dimensions
    opt_sizes: tuple[int, ...] = ()  # the values of the inputs' symbolic dimensions that the kernels were tuned for
    cpu_target: str = ""  # of the layers that an engine for a GPU runs on the CPU, if it has any
    metadata: tuple[tuple[str, str], ...] = ()  # the model's own, as keys and values
    states: tuple[State, ...] = ()

    @property
    def inputs(self) -> tuple[Port, ...]:
        return self.body.inputs

    @property
    def call_inputs(self) -> tuple[Port, ...]:
        """The inputs that are not state."""
        kept = {state.input for state in self.states}
        return tuple(port for port in self.inputs if port.name not in kept)

    @property
    def call_outputs(self) -> tuple[Port, ...]:
        kept = {state.output for state in self.states}
        return tuple(port for port in self.outputs if port.name not in kept)

    @property
    def state_inputs(self) -> tuple[Port, ...]:
        ports = {port.name: port for port in self.inputs}
        return tuple(ports[state.input] for state in self.states)

    @property
    def is_one_segment(self) -> bool:
        return len(self.body.steps) == 1 and isinstance(self.body.steps[0], Segment)

    def describe(self, port: Port) -> TensorInfo:
        return TensorInfo(port.name, port.dtype, shown_shape(port.shape, self.labels))


def shown_shape(shape: Shape, labels: Sequence[str]) -> tuple[int | str, ...]:
    """A shape for users: a symbolic dimension is its name, and an expression of others a question mark."""
    return tuple(
        e if isinstance(e, int) else labels[atom.number] if isinstance(atom := as_atom(e), SymbolicDim) else "?"
        for e in shape
    )


def sizes_in(declared: Mapping[str, Shape], shapes: Mapping[str, Sequence[int]]) -> dict[int, int]:
    """The values of the symbolic dimensions in some real tensors."""
    pairs = [pair for name, shape in declared.items() for pair in zip(shape, shapes.get(name, ()), strict=False)]
    return {atom.number: size for extent, size in pairs if isinstance(atom := as_atom(extent), SymbolicDim)}


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def work_of(operations: Extent, traffic: Extent) -> Extent:
    """An estimate by which threads are given out. Moving a byte takes about as long as a few operations."""
    return operations + 3 * traffic


def slot_offsets(slots: Sequence[Slot], sizes: Mapping[int, int]) -> tuple[list[int], int]:
    """Where each slot starts, and where the arena ends."""
    starts: list[int] = []
    ends: list[int] = []
    for slot in slots:
        starts.append(max([ends[other] for other in slot.beneath], default=0))
        ends.append(starts[-1] + aligned(max(evaluate(slot.size, sizes), 0)))
    return starts, max(ends, default=0)
