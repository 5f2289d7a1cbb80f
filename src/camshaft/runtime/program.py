"""What a build produces and the runtime executes. Plain data, in terms of the open sizes."""

from dataclasses import dataclass, field

import numpy as np

from camshaft.graph.extents import Extent, Shape, Size, as_atom
from camshaft.graph.scalars import DType
from camshaft.graph.tensor import Requirement

CONVENTION = 1  # raise it when stored programs or kernels would no longer run right; they are then rebuilt


@dataclass(frozen=True)
class Port:
    """A tensor that passes into or out of a step, dense and row-major."""

    name: str
    dtype: DType
    shape: Shape


@dataclass(frozen=True)
class TensorInfo:
    """An input or output, as users see it: an open dimension is given by its name."""

    name: str
    dtype: DType
    shape: tuple[int | str, ...]


@dataclass(frozen=True)
class TensorMap:
    """How a GPU's copy engine sees an operand. The last dimension is contiguous."""

    slot: int
    dtype: DType
    shape: Shape
    strides: Shape
    block: tuple[int, ...]
    box: tuple[int, ...] = ()  # what one copy moves; this and the swizzle are the compiler's choice
    swizzle: int = 0


@dataclass(frozen=True)
class Kernel:
    """Compiled code. Its arguments: the operands, the status word, what to write there, its sizes.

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


@dataclass(frozen=True)
class Launch:
    name: str
    kernel: Kernel
    arguments: tuple[tuple[int, Extent], ...]  # a region and an offset in bytes for each operand
    workspace: int | None  # a region
    elements: Extent  # of the result; with none, the launch is skipped
    work: Extent  # a rough count of operations, to judge how many threads pay off
    after: tuple[int, ...]  # the launches that must have finished


@dataclass(frozen=True)
class Slot:
    """Part of the arena. It starts where the last of the slots `beneath` ends."""

    size: Extent
    beneath: tuple[int, ...]


@dataclass(frozen=True)
class Segment:
    """Kernels that run back to back. Regions are numbered: inputs, outputs, constants, slots."""

    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    constants: tuple[np.ndarray, ...]
    slots: tuple[Slot, ...]
    launches: tuple[Launch, ...]
    requirements: tuple[Requirement, ...] = ()


Step = Segment


@dataclass(frozen=True)
class Program:
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    steps: tuple[Step, ...]
    labels: tuple[str, ...] = ()  # of the open sizes
    usual: tuple[int, ...] = field(default=())  # the sizes that the kernels were tuned for

    def describe(self, port: Port) -> TensorInfo:
        def shown(extent: Extent) -> int | str:
            atom = as_atom(extent)
            return extent if isinstance(extent, int) else self.labels[atom.number] if isinstance(atom, Size) else "?"

        return TensorInfo(port.name, port.dtype, tuple(map(shown, port.shape)))
