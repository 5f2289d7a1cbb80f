"""Hands the nodes that have no kernel to ONNX Runtime, in as few pieces as possible.

A piece takes in the nodes before it that only feed it, if they fell back too, or if they are so
few that compiling them between two pieces would cost more than it saves.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx
import onnx_ir as ir

from camshaft.errors import UnsupportedError
from camshaft.graph.extents import Extent
from camshaft.graph.tensor import Tensor
from camshaft.operators.naming import name_of, qualified, reads
from camshaft.operators.scopes import HostOp, given, new_sizes
from camshaft.operators.types import SUPPORTED
from camshaft.runtime.onnx_runtime import open_session
from camshaft.runtime.program import Fallback
from camshaft.runtime.report import FallbackNode

if TYPE_CHECKING:
    from camshaft.operators.lowering import Lowering

SMALLEST_SEGMENT = 3  # nodes
BETWEEN = "it lies between two nodes that have no kernel"
HEAVY = frozenset({"Conv", "ConvTranspose", "MatMul", "Gemm", "LSTM", "GRU", "RNN", "Einsum", "If", "Loop", "Scan"})


class Foreign:
    """A value that no kernel can hold, such as a string or a sequence. It never leaves ONNX Runtime."""

    def __init__(self, reason: str) -> None:
        self.reason = reason


def fall_back(lowering: Lowering, node: ir.Node, opsets: Mapping[str, int]) -> list[Tensor | Foreign]:
    nodes = list(dict.fromkeys(_piece(lowering, node)))
    made = {value for each in nodes for value in each.outputs}
    graph = onnx.GraphProto(name="fallback", node=[ir.serde.serialize_node(each) for each in nodes])
    feeds: dict[str, Tensor] = {}
    names: dict[Any, Extent] = {}  # of the open dimensions, which ONNX Runtime passes on
    for value in dict.fromkeys(value for each in nodes for value in reads(each) if value not in made):
        tensor = lowering.value(value)
        if not isinstance(tensor, Tensor):
            assert value.const_value is not None
            graph.initializer.append(onnx.numpy_helper.from_array(lowering.model.array(value.const_value), value.name))
        elif tensor.array is not None:
            graph.initializer.append(onnx.numpy_helper.from_array(tensor.array, value.name))
        else:
            feeds[str(value.name)] = tensor
            names |= {f"={extent}": extent for extent in tensor.shape}
            shape = [extent if isinstance(extent, int) else f"={extent}" for extent in tensor.shape]
            graph.input.append(
                onnx.helper.make_tensor_value_info(
                    str(value.name), onnx.helper.np_dtype_to_tensor_dtype(tensor.dtype), shape
                )
            )

    wanted = [value for value in node.outputs if value.name]
    session = _session(graph, wanted, opsets, lowering.model.ir.ir_version)[1]
    first, results = len(lowering.inputs.sizes), dict[ir.Value, Tensor | Foreign]()
    for value, found in zip(wanted, session.get_outputs(), strict=True):
        dtype = _TYPES.get(found.type)
        if dtype is None:
            results[value] = Foreign(f"the type {found.type} is not supported")
            continue
        shape = found.shape or [None] * _rank(session, found.name, feeds, value)
        results[value] = given(
            [n if isinstance(n, int) else names.get(n) or lowering.inputs.new_size("?") for n in shape], dtype
        )
    if tensors := {value: result for value, result in results.items() if isinstance(result, Tensor)}:
        work = Fallback(_session(graph, list(tensors), opsets, lowering.model.ir.ir_version)[0], tuple(feeds))
        reasons = [FallbackNode(name_of(n), qualified(n), lowering.reasons.get(n, BETWEEN)) for n in nodes]
        sizes = new_sizes((x.shape for x in tensors.values()), first)
        lowering.scope.hosts.append(
            HostOp(
                f"{node.op_type} node {name_of(node)!r}",
                work,
                list(feeds.values()),
                list(tensors.values()),
                sizes,
                (),
                reasons,
            )
        )
    return [results.get(value) or Foreign("it has no name") for value in node.outputs]


_TYPES = {f"tensor({ir.DataType.from_numpy(dtype).name.lower()})": dtype for dtype in SUPPORTED}


def _piece(lowering: Lowering, node: ir.Node) -> Iterator[ir.Node]:
    """In an order in which they can run."""
    for value in reads(node):
        producer = value.producer()
        if producer and (isinstance(lowering.value(value), Foreign) or _joins(lowering, producer, SMALLEST_SEGMENT)):
            yield from _piece(lowering, producer)
    yield node


def _joins(lowering: Lowering, node: ir.Node, room: int) -> bool:
    is_private = len(node.successors()) == 1 and not any(value.is_graph_output() for value in node.outputs)
    if not is_private or node.graph is not node.successors()[0].graph:
        return False
    if node in lowering.reasons:
        return True
    return (
        room > 1
        and node.op_type not in HEAVY
        and any(_joins(lowering, before, room - 1) for before in node.predecessors())
    )


def _session(
    graph: onnx.GraphProto, outputs: list[ir.Value], opsets: Mapping[str, int], version: int
) -> tuple[bytes, Any]:
    del graph.output[:]
    graph.output.extend(onnx.ValueInfoProto(name=value.name) for value in outputs)
    imports = [onnx.helper.make_opsetid(*pair) for pair in opsets.items()]
    content = onnx.helper.make_model(graph, opset_imports=imports, ir_version=max(version, 4)).SerializeToString()
    try:
        return content, open_session(content, {}, optimized=False, threads=1)
    except Exception as error:  # its errors share no base class
        raise UnsupportedError(f"ONNX Runtime cannot run it either ({str(error).strip()[-160:]})") from error


def _rank(session: Any, name: str, feeds: Mapping[str, Tensor], value: ir.Value) -> int:
    """ONNX Runtime describes a scalar and an unknown rank alike, so the piece is tried."""
    for side, fill in (1, 1), (16, 1), (1, 0):
        trial = {
            key: np.full([n if isinstance(n, int) else side for n in x.shape], fill, x.dtype)
            for key, x in feeds.items()
        }
        try:
            return int(session.run([name], trial)[0].ndim)
        except Exception:  # these inputs do not suit it
            continue
    if value.shape is None:
        raise UnsupportedError("the rank of its result is not known")
    return len(value.shape)
