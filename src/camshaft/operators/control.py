"""If, Loop and Scan. What is settled when the engine is built leaves no trace; the rest becomes host steps."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx_ir as ir

from camshaft.errors import ModelError, UnsupportedError
from camshaft.graph import compose
from camshaft.graph.compose import constant, known_extents, listed
from camshaft.graph.extents import LARGEST_SIZE, Extent, Shape, Size, at_most, maximum, variables
from camshaft.graph.scalars import BOOL, INT64
from camshaft.graph.tensor import Tensor
from camshaft.operators.indexing import gather
from camshaft.operators.loops.counted import repeated, without_turns
from camshaft.operators.loops.turns import Course, Turn, course_of
from camshaft.operators.registry import Node, dimension
from camshaft.operators.scopes import HostOp, Scope, given, new_sizes
from camshaft.operators.sequences import TensorList
from camshaft.operators.shapes import slice_
from camshaft.runtime.program import Branch, Loop, Refusal

if TYPE_CHECKING:
    from camshaft.operators.lowering import Lowering

UNROLLED_NODES = 4000  # a loop that comes to no more is written out, and so runs without the host
NESTED_WEIGHT = 32  # what each level of loops inside multiplies the nodes by, as a guess
WIDE_CELL = 384  # units, from which a turn gains more from all cores than from staying in one kernel
DEEPEST_TRIED = 1  # levels of loops in a body that is lowered on trial, which multiplies the work at each level


def _settled(tensor: Tensor) -> int | None:
    found = known_extents(tensor)
    return found[0] if found and isinstance(found[0], int) else None


def _merged(lowering: Lowering, shapes: Sequence[Shape], first: int) -> Shape:
    """What several shapes agree on, in terms of sizes from before number `first`. The rest is open."""
    if len({len(shape) for shape in shapes}) > 1:
        raise UnsupportedError("the rank of one of its results depends on the data")

    def common(column: tuple[Extent, ...]) -> Extent:
        is_outer = all(isinstance(v, Size) and v.number < first for v in variables(column[0]))
        return column[0] if len(set(column)) == 1 and is_outer else lowering.inputs.new_size("?")

    return tuple(map(common, zip(*shapes, strict=True)))


def branch(
    lowering: Lowering, node: Node, condition: Tensor, *, then_branch: ir.Graph, else_branch: ir.Graph
) -> list[Any]:
    taken = _settled(condition)
    if taken is not None:
        return lowering.graph(then_branch if taken else else_branch, [])
    first, captured = len(lowering.inputs.sizes), dict[Tensor, Tensor]()
    scopes = [_branch_scope(lowering.inner(captured), graph, node) for graph in (then_branch, else_branch)]
    sides = [scope.outputs for scope in scopes if scope.outputs]
    if not sides:
        raise ModelError("neither branch can run at these shapes")
    test = condition[(0,) * condition.rank]
    if any(a.rank != b.rank for a, b in zip(sides[0], sides[-1], strict=True)) and test.op == "eq":
        left, right = (arg.extent for arg in test.args)
        if left is not None and right is not None:  # how PyTorch writes a squeeze of a size that it cannot see
            node.same(left, right, "the sizes that it compares, on which a rank depends,")
            return lowering.graph(then_branch, [])
    later = len(lowering.inputs.sizes)
    results = [
        given(_merged(lowering, [x.shape for x in same], first), same[0].dtype) for same in zip(*sides, strict=True)
    ]
    for scope in scopes:
        scope.inputs = list(captured.values())
    sizes = new_sizes((x.shape for x in results), later)
    lowering.scope.hosts.append(HostOp(node.label, Branch(), [condition, *captured], results, sizes, scopes))
    return results


def _branch_scope(inner: Lowering, graph: ir.Graph, node: Node) -> Scope:
    try:
        inner.scope.outputs = inner.tensors_of(graph, [])
    except UnsupportedError:
        raise
    except ModelError as error:  # real files have such branches, for other input shapes
        return Scope(hosts=[HostOp(node.label, Refusal(str(error)), [])])
    return inner.scope


def loop(
    lowering: Lowering,
    node: Node,
    limit: Tensor | None = None,
    condition: Tensor | None = None,
    *state: Tensor | TensorList,
    body: ir.Graph,
) -> list[Tensor | TensorList]:
    """A sequence that each turn appends to is gathered like a scan output."""
    lists = {n: x for n, x in enumerate(state) if isinstance(x, TensorList)}
    tensors = {n: x for n, x in enumerate(state) if isinstance(x, Tensor)}
    if not all(_is_appended_to(body.inputs[2 + n], body.outputs[1 + n]) for n in lists):
        raise UnsupportedError("it carries a sequence, and does more than append to it")
    order = [*tensors, *lists, *range(len(state), len(body.outputs) - 1)]

    def turn(inner: Lowering, arguments: Sequence[Tensor]) -> list[Tensor]:
        carried = dict(zip(tensors, arguments[2:], strict=True))
        goes_on, *results = inner.graph(
            body, [*arguments[:2], *(carried.get(n, TensorList([])) for n in range(len(state)))]
        )
        made = [x.items[0] if isinstance(x := results[n], TensorList) and n in lists else x for n in order]
        return inner.tensors([goes_on if condition or not limit else constant(True), *made])

    start = limit or constant(2**63 - 1, INT64), condition or constant(True), list(tensors.values())
    found = _without_python(lowering, node, *start, turn, body)
    if found is None and lists:
        raise UnsupportedError("it carries a sequence of tensors whose shapes may differ")
    results = dict(zip(order, _driven(lowering, node, *start, turn) if found is None else found, strict=True))
    return [lists[n].followed_by(x) if n in lists else x for n, x in sorted(results.items())]


def _is_appended_to(value: ir.Value, result: ir.Value) -> bool:
    appends = 0
    while value is not result and len(value.uses()) == 1 and not value.is_graph_output():
        (reader,) = value.consumers()
        is_append = reader.op_type == "SequenceInsert" and not any(reader.inputs[2:])
        if not is_append and reader.op_type != "Identity":
            return False
        value, appends = reader.outputs[0], appends + is_append
    return value is result and not value.uses() and appends == 1


def scan(
    lowering: Lowering, node: Node, *inputs: Tensor, body: ir.Graph, num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (), scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (), scan_output_directions: Sequence[int] = (),
) -> list[Tensor]:  # fmt: skip
    if node.opset < 9:
        raise UnsupportedError("its form before opset 9 is not supported")

    def flipped(x: Tensor, axis: int, is_backwards: int) -> Tensor:
        return slice_(node, x, [-1], [-LARGEST_SIZE - 1], [axis], [-1]) if is_backwards else x

    state, sequences = list(inputs[:-num_scan_inputs]), inputs[-num_scan_inputs:]
    along = [
        dimension(axis, x.rank) for x, axis in zip(sequences, scan_input_axes or [0] * num_scan_inputs, strict=True)
    ]
    sequences = tuple(map(flipped, sequences, along, scan_input_directions or [0] * num_scan_inputs))
    length = sequences[0].shape[along[0]]

    def turn(inner: Lowering, arguments: Sequence[Tensor]) -> list[Tensor]:
        here = inner.context(node.label)
        items = [
            gather(here, inner.capture(x, lowering), arguments[0], axis=axis)
            for x, axis in zip(sequences, along, strict=True)
        ]
        return [constant(True), *inner.tensors_of(body, [*arguments[2:], *items])]

    start = listed([length], ()), constant(True), state
    results = [*(_without_python(lowering, node, *start, turn, body) or _driven(lowering, node, *start, turn))]
    for number, x in enumerate(results[len(state) :]):
        axis = dimension(scan_output_axes[number], x.rank) if scan_output_axes else 0
        x = flipped(x, 0, scan_output_directions[number] if scan_output_directions else 0)
        results[len(state) + number] = compose.transpose(x, [*range(1, axis + 1), 0, *range(axis + 1, x.rank)])
    return results


def _without_python(
    lowering: Lowering, node: Node, limit: Tensor, condition: Tensor, state: list[Tensor], turn: Turn, body: ir.Graph
) -> list[Tensor] | None:
    """Takes the first way that works. If they fail for a real fault of the model, `_driven` reports it."""
    course, depth = None, _depth(body)
    with contextlib.suppress(ModelError):
        course = course_of(lowering, node, limit, condition, state, turn) if depth <= DEEPEST_TRIED else None

    def written_out() -> list[Tensor] | None:
        most = UNROLLED_NODES // max(len(body) * NESTED_WEIGHT**depth, 1)
        return _unrolled(lowering, _settled(limit), condition, state, turn, most)

    def counted(way: Callable[[Lowering, Node, Course, Turn], list[Tensor]]) -> list[Tensor] | None:
        with contextlib.suppress(ModelError):
            return way(lowering, node, course, turn) if course else None
        return None

    changing = [x for n, x in enumerate(state) if course and n not in course.steady]
    if any(x.rank and at_most(WIDE_CELL, x.shape[-1]) for x in changing):
        return written_out() or counted(without_turns) or counted(repeated)
    return counted(without_turns) or written_out() or counted(repeated)


def _driven(
    lowering: Lowering, node: Node, limit: Tensor, condition: Tensor, state: list[Tensor], turn: Turn
) -> list[Tensor]:
    """Python starts each turn."""
    first, shapes = len(lowering.inputs.sizes), [x.shape for x in state]
    while True:  # until every dimension that a turn changes is open
        inner = lowering.inner(captured := dict[Tensor, Tensor]())
        arguments = [
            given((), INT64),
            given((), BOOL),
            *(given(shape, x.dtype) for shape, x in zip(shapes, state, strict=True)),
        ]
        inner.scope.outputs = turn(inner, arguments)
        after = [x.shape for x in inner.scope.outputs[1 : 1 + len(state)]]
        opened = [size.value for size in new_sizes(shapes, first)]
        if all(
            len(a) == len(b) and all(m == n or m in opened for m, n in zip(a, b, strict=True))
            for a, b in zip(shapes, after, strict=True)
        ):
            break
        shapes = [_merged(lowering, pair, first) for pair in zip(shapes, after, strict=True)]
    inner.scope.inputs, inner.scope.sizes = [*arguments, *captured.values()], new_sizes(shapes, first)
    later, count = len(lowering.inputs.sizes), lowering.inputs.new_size("?")
    if _settled(condition) == _settled(inner.scope.outputs[0]) == 1 and (known := known_extents(limit)):
        count = maximum(known[0], 0)
    results = [given(_merged(lowering, [x.shape], first), x.dtype) for x in arguments[2:]]
    results += [
        given((count, *_merged(lowering, [x.shape], first)), x.dtype) for x in inner.scope.outputs[1 + len(state) :]
    ]
    sizes = new_sizes((x.shape for x in results), later)
    lowering.scope.hosts.append(
        HostOp(node.label, Loop(len(state)), [limit, condition, *state, *captured], results, sizes, [inner.scope])
    )
    return results


def _depth(graph: ir.Graph) -> int:
    """How deep loops are nested in it."""
    inner = [
        (node, a.as_graph()) for node in graph for a in node.attributes.values() if a.type == ir.AttributeType.GRAPH
    ]
    return max((_depth(body) + (node.op_type != "If") for node, body in inner), default=0)


def _unrolled(
    lowering: Lowering, limit: int | None, condition: Tensor, state: list[Tensor], turn: Turn, most: int
) -> list[Tensor] | None:
    """None unless the loop is known to end after 1 to `most` turns."""
    if limit is None or most < limit < LARGEST_SIZE:
        return None
    gathered: list[list[Tensor]] = []
    checks = len(lowering.scope.requirements)
    while len(gathered) < min(limit, most) and _settled(condition):
        condition, *results = turn(lowering, [constant(np.int64(len(gathered))), constant(True), *state])
        state = results[: len(state)]
        gathered.append(results[len(state) :])
    columns = list(zip(*gathered, strict=True))
    if (
        not gathered
        or (len(gathered) < limit and _settled(condition) != 0)
        or any(len({x.shape for x in c}) > 1 for c in columns)
    ):
        del lowering.scope.requirements[checks:]
        return None
    return state + [compose.concat([compose.reshape(x, (1, *x.shape)) for x in column], 0) for column in columns]


CONTROL: dict[str, Callable[..., list[Any]]] = {"If": branch, "Loop": loop, "Scan": scan}
