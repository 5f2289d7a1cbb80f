"""What lowering makes of one ONNX graph: tensors, and the host steps that feed and follow them."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from camshaft.graph.extents import Extent, Size, as_atom
from camshaft.graph.primitives import Input
from camshaft.graph.scalars import DType
from camshaft.graph.tensor import Requirement, Tensor
from camshaft.runtime.program import Work
from camshaft.runtime.report import FallbackNode

_numbers = itertools.count()


def given(shape: Iterable[Extent], dtype: DType) -> Tensor:
    """A tensor that comes from outside the kernels, under a name that no model can have."""
    return Tensor(Input(f"\0{next(_numbers)}"), tuple(shape), dtype)


@dataclass(eq=False)
class HostOp:
    name: str
    work: Work
    inputs: Sequence[Tensor]
    results: Sequence[Tensor] = ()  # made by `given`
    sizes: Sequence[Size] = ()  # that are known only after it
    scopes: Sequence[Scope] = ()
    fallbacks: Sequence[FallbackNode] = ()


@dataclass
class Scope:
    inputs: list[Tensor] = field(default_factory=list)
    sizes: list[Size] = field(default_factory=list)  # that its inputs give their values to
    hosts: list[HostOp] = field(default_factory=list)
    outputs: list[Tensor] = field(default_factory=list)
    requirements: list[Requirement] = field(default_factory=list)
    named: dict[str, Tensor] = field(default_factory=dict)  # what the main graph's nodes make, by the model's names


def new_sizes(shapes: Iterable[Iterable[Extent]], first: int) -> list[Size]:
    """The dimensions that are sizes of their own, from number `first` on."""
    atoms = dict.fromkeys(as_atom(extent) for shape in shapes for extent in shape)
    return [atom for atom in atoms if isinstance(atom, Size) and atom.number >= first]
