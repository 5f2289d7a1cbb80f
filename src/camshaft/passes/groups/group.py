"""A fusion group, and how it takes the place of its members in a layout."""

import collections
import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from camshaft.ir.extents import Extent, Shape, evaluate, variables
from camshaft.ir.indexing import axes
from camshaft.ir.primitives import Contraction, Conv, Input, MatMul, View
from camshaft.ir.scalars import HALF_TYPES, DType
from camshaft.ir.tensor import Tensor
from camshaft.passes.places import Buffer, Layout
from camshaft.passes.rewrites.pooling import is_pointwise


@dataclass(frozen=True)
class FusionGroup:
    """`step` reads what the members read from outside, and writes the last one's result in the same place."""

    members: tuple[Tensor, ...]
    step: Tensor


class GroupContext:
    """What a proposal may know about the layout."""

    def __init__(self, layout: Layout, opt_sizes: Mapping[int, int]) -> None:
        self.layout, self._ports, self._opt_sizes = layout, layout.ports, opt_sizes
        self._users = collections.defaultdict[Buffer, set[Tensor]](set)
        for step in layout.steps:
            for tensor in filter(layout.places.__contains__, (step, *step.inputs)):
                self._users[layout.places[tensor].buffer].add(step)

    def hint(self, extent: Extent) -> int:
        """The extent's value at the sizes that are being tuned for."""
        return evaluate(extent, self._opt_sizes)

    def private_writer(self, tensor: Tensor) -> Tensor | None:
        """The step that writes the tensor, if one other step alone reads its memory."""
        place, writers = self.layout.places.get(tensor), self.layout.writers.get(tensor, [])
        is_private = place and place.buffer not in self._ports and len(self._users[place.buffer]) == 2
        return writers[0] if is_private and len(writers) == 1 else None

    def stored_type(self, tensor: Tensor) -> DType:
        return self.layout.places[tensor].buffer.dtype

    def half_type(self, step: Tensor) -> DType | None:
        """The 16-bit type of both operands, if the step multiplies by one constant that may be rearranged."""
        op = step.op
        if not isinstance(op, Contraction) or op.is_exact or op.weights.array is None:
            return None
        if isinstance(op, MatMul) and op.weights.rank != 2:
            return None
        dtype = self.layout.weight_types.get(step, op.weights.dtype)
        return dtype if dtype in HALF_TYPES and op.x.array is None and self.stored_type(op.x) == dtype else None

    def view(self, source: Tensor, index: Shape, shape: Shape) -> Tensor | None:
        """An operand of this shape that has the source's elements at `index`, if strides can express it."""
        layout = self.layout
        if not (place := layout.places[source].seen_through(index, shape)):
            return None
        view = Tensor(Input(""), shape, source.dtype)
        layout.places[view], layout.writers[view] = place, layout.writers[source]
        return view

    def group(self, members: Sequence[Tensor], step: Tensor) -> FusionGroup:
        self.layout.places[step] = self.layout.places[members[-1]]
        step.origins = tuple(dict.fromkeys(name for member in members for name in member.origins))
        return FusionGroup(tuple(members), step)

    def reads_inner_result(self, group: FusionGroup) -> bool:
        """Whether the group's step loads a result that it no longer stores, as a residual in its epilogue would."""
        places = self.layout.places
        inner = {places[member].buffer for member in group.members[:-1]}
        return any(places[source].buffer in inner for source in group.step.inputs if source in places)


def index_in(member: Tensor, x: Tensor) -> Shape | None:
    """Where each element of `x` lies in the member's result, if it is that result or a view of it."""
    if x is member:
        return axes(x.shape)
    return x.op.index if isinstance(x.op, View) and x.op.source is member else None


def is_along_rows(index: Shape, column: Extent) -> bool:
    """Whether the column is the index's last coordinate, and no other depends on it."""
    return index[-1] == column and not any(variables(column) & variables(each) for each in index[:-1])


def as_matrix(step: Tensor) -> tuple[np.ndarray, int] | None:
    """The constant weights as [K, N] and the axis of the channels, if each pixel is computed from that pixel alone."""
    op = step.op
    if not isinstance(op, Contraction) or (weights := op.weights.array) is None:
        return None
    if isinstance(op, MatMul) and weights.ndim == 2 and not op.is_paired:
        return weights, step.rank - 1
    if isinstance(op, Conv) and is_pointwise(step, op) and not op.blocks:
        return weights.reshape(weights.shape[:2]).T, 1
    return None


# A proposal gives the groups that end in one step. It is also shown the groups that end in earlier ones.
Proposal: TypeAlias = Callable[[Tensor, GroupContext, Sequence[FusionGroup]], Iterable[FusionGroup]]


def proposed_groups(layout: Layout, proposals: Sequence[Proposal], opt_sizes: Mapping[int, int]) -> list[FusionGroup]:
    context, groups = GroupContext(layout, opt_sizes), list[FusionGroup]()
    for step in layout.steps:
        proposed = [group for propose in proposals for group in propose(step, context, groups)]
        groups += [group for group in proposed if not context.reads_inner_result(group)]
    return groups


def with_groups(layout: Layout, groups: Iterable[FusionGroup]) -> Layout:
    """The layout with each group's step in the place of its members. No two groups may share a member."""
    replaced = {member: group for group in groups for member in group.members}
    steps = {step: replaced[step].step if step in replaced else step for step in layout.steps}
    kept = [new for old, new in steps.items() if old not in replaced or old is replaced[old].members[-1]]
    writers = {tensor: [steps[step] for step in its_writers] for tensor, its_writers in layout.writers.items()}
    return dataclasses.replace(layout, steps=kept, writers=writers)
