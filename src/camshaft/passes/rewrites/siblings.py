"""Horizontal fusion: merges contractions of the same input, such as the Q, K and V projections, into a wider one."""

import collections
import dataclasses
from dataclasses import dataclass
from typing import Any

import numpy as np

from camshaft.ir import compose
from camshaft.ir.extents import Extent, total
from camshaft.ir.indexing import axes, concrete, is_static, replaced
from camshaft.ir.primitives import Concat, Constant, Contraction, Conv, View, loads
from camshaft.ir.scalars import FLOAT32, Scalar, accumulator, rewrite, walk
from camshaft.ir.tensor import Graph, Tensor, readers_in
from camshaft.passes.driver import Declined, Outcome, RewriteContext, Rule

WIDTH_STEP = 16  # parts that start at a multiple of it stay aligned for every kernel


@dataclass(frozen=True)
class _Merged:
    weights: Tensor
    body: Scalar
    width: Extent


def sibling_rule(graph: Graph) -> Rule:
    """Plans the merges of the whole graph. The rule then replaces each sibling by its slice of the merged layer."""
    plan = _MergePlan(graph)

    def merge_siblings(tensor: Tensor, context: RewriteContext) -> Outcome:
        if not isinstance(tensor.op, Contraction) or tensor.op.weights not in plan.slices:
            return plan.declined.get(tensor)
        merged, start = plan.slices[tensor.op.weights]
        at = _channel_axis(tensor)
        op = dataclasses.replace(tensor.op, weights=merged.weights, body=merged.body)
        whole = compose.make(op, replaced(tensor.shape, at, merged.width), tensor.dtype)
        return compose.narrow(whole, at, start, tensor.shape[at])

    return merge_siblings


def written_in_place(graph: Graph) -> set[Tensor]:
    """The tensors that go straight into an output or a concatenation. As slices of another they would need a copy."""
    placed = set(graph.outputs.values())
    placed |= {part for tensor in graph.tensors() if isinstance(tensor.op, Concat) for part in tensor.inputs}
    views = [tensor.op for tensor in placed if isinstance(tensor.op, View)]
    return placed | {view.source for view in views if view.inverse is not None}


class _MergePlan:
    def __init__(self, graph: Graph) -> None:
        self.slices: dict[Tensor, tuple[_Merged, Extent]] = {}  # by a sibling's weights, with its first channel
        self.declined: dict[Tensor, Declined] = {}
        tensors = graph.tensors()
        self._readers = readers_in(tensors)
        self._placed = written_in_place(graph)
        groups = collections.defaultdict[Any, list[Tensor]](list)
        for tensor in tensors:
            if key := _sibling_key(tensor):
                groups[key].append(tensor)
        for siblings in groups.values():
            if len(siblings) > 1:
                self._plan(siblings)

    def _plan(self, siblings: list[Tensor]) -> None:
        obstacles = {tensor: self._obstacle(tensor) for tensor in siblings}
        families = collections.defaultdict[Any, list[Tensor]](list)
        for tensor in siblings:
            if not obstacles[tensor]:
                shape = replaced(tensor.shape, _channel_axis(tensor), 0)
                families[_epilogue_template(tensor), shape, tensor.dtype].append(tensor)
        for (template, _, _), members in families.items():
            if len(members) > 1:
                self._merge(template, members)
        first, *others = siblings
        for tensor in others:
            reason = obstacles[tensor] or obstacles[first] or "their epilogues, shapes or types differ"
            self.declined[tensor] = Declined(reason, first)

    def _obstacle(self, tensor: Tensor) -> str | None:
        """Why a contraction can merge with no sibling at all, if that is so."""
        assert isinstance(tensor.op, Contraction)
        if tensor in self._placed:
            return "one of them is written straight into a concatenation or an output"
        if tensor.shape[_channel_axis(tensor)] % WIDTH_STEP != 0:
            return f"a number of channels is not a multiple of {WIDTH_STEP}"
        if len(self._readers[tensor.op.weights]) > 1:
            return "one of them shares its weights with another layer"
        if _epilogue_template(tensor) is None:
            return "an epilogue reads more than per-channel constants"
        return None

    def _merge(self, template: Scalar, members: list[Any]) -> None:
        first, at = members[0], _channel_axis(members[0])
        width = total(member.shape[at] for member in members)
        channel = axes(replaced(first.shape, at, width))[at]
        columns = zip(*(loads(_with_bias(member)) for member in members), strict=True)
        elements = [compose.concat([load.value for load in column], 0)[channel,] for column in columns]
        filled = {accumulator(1 + number, element.dtype): element for number, element in enumerate(elements)}
        weights = compose.concat([member.op.weights for member in members], 0 if isinstance(first.op, Conv) else 1)
        merged = _Merged(weights, rewrite(template, filled.get), width)
        start: Extent = 0
        for member in members:
            self.slices[member.op.weights] = merged, start
            start += member.shape[at]


def _sibling_key(tensor: Tensor) -> Any:
    """What siblings have in common: their input and geometry. None unless it is a dense layer or a plain Conv."""
    op = tensor.op
    if not isinstance(op, Contraction) or op.weights.array is None:
        return None
    if not isinstance(op, Conv):
        return (op.x, op.is_exact) if op.weights.rank <= 2 and op.weights.shape[-1] == tensor.shape[-1] else None
    if op.groups > 1 or op.transposed or op.blocks:
        return None
    return op.x, op.is_exact, op.weights.shape[1:], op.strides, op.dilations, op.pads


def _epilogue_template(tensor: Tensor) -> Scalar | None:
    """The epilogue with placeholders for its per-channel constants. None if it depends on anything else."""
    op, at = _with_bias(tensor), _channel_axis(tensor)

    def is_per_channel(load: Scalar) -> bool:
        is_vector = load.op == "load" and load.value.array is not None and load.value.shape == (tensor.shape[at],)
        return is_vector and load.position == (axes(tensor.shape)[at],)

    holes = {load: accumulator(1 + number, load.dtype) for number, load in enumerate(loads(op))}
    template = rewrite(op.body, holes.get)
    if not all(map(is_per_channel, holes)) or any(node.op == "index" for node in walk(template)):
        return None
    return template


def _with_bias(tensor: Tensor) -> Contraction[Tensor]:
    """Gives a contraction without a bias one of zeros, so that it looks like its siblings."""
    op, at = tensor.op, _channel_axis(tensor)
    assert isinstance(op, Contraction)
    if op.body is not accumulator(0) or not is_static([tensor.shape[at]]):
        return op
    zeros = np.zeros(concrete([tensor.shape[at]]), FLOAT32)
    bias = Tensor(Constant(zeros), zeros.shape, FLOAT32)  # `compose.constant` would make literals of it
    return dataclasses.replace(op, body=op.body + bias[axes(tensor.shape)[at],])


def _channel_axis(tensor: Tensor) -> int:
    return 1 if isinstance(tensor.op, Conv) else tensor.rank - 1
