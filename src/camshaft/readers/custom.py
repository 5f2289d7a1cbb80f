"""Replaces custom operators with the standard ones that the user's functions build them from.

This happens in the model itself, so verification and later rebuilds need no user code.
"""

import runpy
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass

from camshaft.errors import OptionError
from camshaft.readers.emitter import OPSET, Emitter
from camshaft.readers.emitter.finishing import constants_of, tensor_of
from camshaft.readers.emitter.pruning import bodies
from camshaft.readers.model import Model

Custom = Mapping[str, Callable[..., Any]]


def expand_custom(model: Model, custom: Custom) -> None:
    """A function, under `Operator` or `domain.Operator`, is called as `function(op, *inputs, **attributes)`."""
    for node in list(model.ir.graph.all_nodes()):
        function = custom.get(f"{node.domain}.{node.op_type}") or custom.get(node.op_type)
        if function is None:
            continue
        op = Emitter(model.ir.opset_imports.get("", OPSET))
        attributes = {
            name: a.value.numpy() if a.type == ir.AttributeType.TENSOR else a.value
            for name, a in node.attributes.items()
        }
        try:
            with op.source(node.name or node.op_type, node.op_type):
                made = function(op, *(x and op.value(x) for x in node.inputs), **attributes)
                results = [op.copy(x) for x in ([made] if isinstance(made, ir.Value) else made)]
            nodes = [*_constant_nodes(op.nodes), *op.nodes]
            assert node.graph is not None
            ir.convenience.replace_nodes_and_values(node.graph, node, [node], nodes, node.outputs, results)
        except Exception as error:  # in the user's code, or in what it returned
            raise OptionError(
                f"the custom function for {node.op_type} failed on the node {node.name!r}: {error!r}"
            ) from error
    NameFixPass()(model.ir)
    model.source.onnx = memoryview(model.serialized())


def _constant_nodes(nodes: list[ir.Node]) -> list[ir.Node]:
    inner = [inner for node in nodes for body in bodies(node) for inner in body.all_nodes()]
    constants = constants_of([*nodes, *inner])
    return [ir.node("Constant", [], {"value": tensor_of(value)}, outputs=[value]) for value in constants]


def read_plugin(path: Path) -> Custom:
    """Runs a Python file of the user's, which defines the dict `CUSTOM`."""
    try:
        return dict(runpy.run_path(str(path))["CUSTOM"])
    except Exception as error:
        raise OptionError(f"the plugin {path} must be a Python file that defines the dict CUSTOM: {error!r}") from error
