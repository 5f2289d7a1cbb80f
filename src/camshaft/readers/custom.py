"""Replaces custom operators with the standard ones that the user's functions build them from.

This happens in the model itself, so verification and later rebuilds need no user code.
"""

import functools
import runpy
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass

from camshaft.errors import OptionError
from camshaft.readers.model import Model

Custom = Mapping[str, Callable[..., Any]]


class Operators:
    """`op.Softplus(x)` adds an ONNX node. A Python float becomes a float32 constant, an int an int64."""

    def __init__(self) -> None:
        self._nodes: list[ir.Node] = []

    def __getattr__(self, op_type: str) -> Callable[..., Any]:
        return functools.partial(self._add, op_type)

    def _add(self, op_type: str, *inputs: Any, outputs: int = 1, **attributes: Any) -> Any:
        node = ir.node(op_type, [self._value(given) for given in inputs], attributes, num_outputs=outputs)
        self._nodes.append(node)
        return node.outputs[0] if outputs == 1 else node.outputs

    def _value(self, given: Any) -> ir.Value | None:
        if given is None or isinstance(given, ir.Value):
            return given
        array = np.asarray(given)
        is_python_float = array.dtype == np.float64 and not isinstance(given, np.ndarray | np.generic)
        return self._add("Constant", value=ir.tensor(array.astype(np.float32) if is_python_float else array))


def expand_custom(model: Model, custom: Custom) -> None:
    """A function, under `Operator` or `domain.Operator`, is called as `function(op, *inputs, **attributes)`."""
    for node in list(model.ir.graph.all_nodes()):
        function = custom.get(f"{node.domain}.{node.op_type}") or custom.get(node.op_type)
        if function is None:
            continue
        op = Operators()
        attributes = {
            name: a.value.numpy() if a.type == ir.AttributeType.TENSOR else a.value
            for name, a in node.attributes.items()
        }
        try:
            made = function(op, *node.inputs, **attributes)
            results = [op.Identity(result) for result in ([made] if isinstance(made, ir.Value) else made)]
            assert node.graph is not None
            ir.convenience.replace_nodes_and_values(node.graph, node, [node], op._nodes, node.outputs, results)
        except Exception as error:  # in the user's code, or in what it returned
            raise OptionError(
                f"the custom function for {node.op_type} failed on the node {node.name!r}: {error!r}"
            ) from error
    NameFixPass()(model.ir)
    model.source.onnx = memoryview(model.serialized())


def read_plugin(path: Path) -> Custom:
    """Runs a Python file of the user's, which defines the dict `CUSTOM`."""
    try:
        return dict(runpy.run_path(str(path))["CUSTOM"])
    except Exception as error:
        raise OptionError(f"the plugin {path} must be a Python file that defines the dict CUSTOM: {error!r}") from error
