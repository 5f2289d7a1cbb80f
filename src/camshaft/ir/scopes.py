"""What lowering makes of one ONNX graph: tensors, and the host steps that feed and follow them."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from camshaft.ir.extents import Extent, Shape, SymbolicDim, as_atom, variables
from camshaft.ir.guards import ShapeGuard
from camshaft.ir.host_ops import FallbackNode, Refusal, Work
from camshaft.ir.primitives import Input
from camshaft.ir.scalars import DType
from camshaft.ir.tensor import Tensor

_numbers = itertools.count()


def placeholder(shape: Iterable[Extent], dtype: DType) -> Tensor:
    """An input tensor that a host op or an outer scope provides, under a name that no model can have."""
    return Tensor(Input(f"\0{next(_numbers)}"), tuple(shape), dtype)


@dataclass(eq=False)
class HostOp:
    """An operation that runs on the host between segments. `scopes` are its bodies."""

    name: str
    work: Work
    inputs: Sequence[Tensor]
    results: Sequence[Tensor] = ()  # made by `placeholder`
    sizes: Sequence[SymbolicDim] = ()  # the symbolic dimensions that it binds
    scopes: Sequence[Scope] = ()
    fallbacks: Sequence[FallbackNode] = ()


@dataclass
class Scope:
    inputs: list[Tensor] = field(default_factory=list)
    sizes: list[SymbolicDim] = field(default_factory=list)  # the symbolic dimensions that its inputs bind
    host_ops: list[HostOp] = field(default_factory=list)
    outputs: list[Tensor] = field(default_factory=list)
    kept_dims: list[Shape] = field(default_factory=list)  # of each output, as in `Port.kept`
    guards: list[ShapeGuard] = field(default_factory=list)
    lower_bounds: dict[SymbolicDim, int] = field(default_factory=dict)  # that the guards imply
    window_outputs: list[Extent] = field(default_factory=list)  # the output extents of convolutions, poolings and STFTs
    resolved_broadcasts: dict[Extent, Extent] = field(default_factory=dict)  # what each must equal
    non_zeros: dict[Tensor, Tensor] = field(default_factory=dict)  # cached: exporters repeat NonZero for each use
    abbreviations: dict[Extent, Extent] = field(default_factory=dict)  # see `Node.abbreviated`
    named: dict[str, Tensor] = field(default_factory=dict)  # what nodes make outside loops, by the model's names

    @property
    def refuses(self) -> bool:
        return any(isinstance(host_op.work, Refusal) for host_op in self.host_ops)

    @property
    def rank_sizes(self) -> set[SymbolicDim]:
        """The symbolic dimensions on which the outputs' ranks depend."""
        return dims_in(extent for kept in self.kept_dims for extent in kept)


def dims_in(extents: Iterable[Extent]) -> set[SymbolicDim]:
    return {variable for extent in extents for variable in variables(extent) if isinstance(variable, SymbolicDim)}


def new_dims(shapes: Iterable[Iterable[Extent]], first: int) -> list[SymbolicDim]:
    """The extents of the shapes that are plain symbolic dimensions, numbered `first` or higher."""
    atoms = dict.fromkeys(as_atom(extent) for shape in shapes for extent in shape)
    return [atom for atom in atoms if isinstance(atom, SymbolicDim) and atom.number >= first]


def predates(extent: Extent, first: int) -> bool:
    """Whether the extent depends only on symbolic dimensions numbered below `first`."""
    return all(isinstance(variable, SymbolicDim) and variable.number < first for variable in variables(extent))
