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
from camshaft.graph.extents import LARGEST_SIZE, Extent, Shape, Size, maximum, variables
from camshaft.graph.scalars import BOOL, INT64
from camshaft.graph.tensor import Tensor
from camshaft.operators.counted import repeated, without_turns
from camshaft.operators.indexing import gather
from camshaft.operators.registry import Node, dimension
from camshaft.operators.scopes import HostOp, Scope, given, new_sizes
from camshaft.operators.shapes import slice_
from camshaft.operators.turns import Turn, course_of
from camshaft.runtime.program import Branch, Loop, Refusal

if TYPE_CHECKING:
    from camshaft.operators.lowering import Lowering

UNROLLED_NODES = 4000  # a loop that comes to no more is written out, and so runs without the host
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
    *state: Tensor,
    body: ir.Graph,
) -> list[Tensor]:
    def turn(inner: Lowering, arguments: Sequence[Tensor]) -> list[Tensor]:
        goes_on, *results = inner.tensors_of(body, arguments)
        return [goes_on if condition or not limit else constant(True), *results]

    return _repeat(
        lowering, node, limit or constant(2**63 - 1, INT64), condition or constant(True), list(state), turn, body
    )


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

    results = [*_repeat(lowering, node, listed([length], ()), constant(True), state, turn, body)]
    for number, x in enumerate(results[len(state) :]):
        axis = dimension(scan_output_axes[number], x.rank) if scan_output_axes else 0
        x = flipped(x, 0, scan_output_directions[number] if scan_output_directions else 0)
        results[len(state) + number] = compose.transpose(x, [*range(1, axis + 1), 0, *range(axis + 1, x.rank)])
    return results


def _repeat(
    lowering: Lowering, node: Node, limit: Tensor, condition: Tensor, state: list[Tensor], turn: Turn, body: ir.Graph
) -> list[Tensor]:
    """Takes the first way that works. One that fails for a real fault of the model fails again in the last."""
    course = None
    with contextlib.suppress(ModelError):
        if _depth(body) <= DEEPEST_TRIED:
            course = course_of(lowering, node, limit, condition, state, turn)
            return without_turns(lowering, node, course, turn)
    unrolled = _unrolled(lowering, _settled(limit), condition, state, turn, UNROLLED_NODES // max(len(body), 1))
    if unrolled is not None:
        return unrolled
    with contextlib.suppress(ModelError):
        if course:
            return repeated(lowering, node, course, turn)
    return _driven(lowering, node, limit, condition, state, turn)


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
