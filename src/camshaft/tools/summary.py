"""A model's nodes as a table, with the shapes that lowering works out rather than those the file claims."""

import contextlib
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from camshaft.errors import OptionError
from camshaft.graph.tensor import Tensor
from camshaft.operators.inputs import declare_inputs
from camshaft.operators.lowering import Lowering
from camshaft.operators.naming import name_of, qualified
from camshaft.readers import Model
from camshaft.runtime.program import shown_shape


@dataclass(frozen=True)
class NodeRow:
    name: str
    type: str
    inputs: list[str]
    outputs: dict[str, str]  # each one's type and shape
    parameters: int
    problem: str  # why it cannot be compiled, if so


@dataclass(frozen=True)
class ModelSummary:
    model: str
    opset: int | None
    inputs: dict[str, str]
    outputs: dict[str, str]
    nodes: list[NodeRow]
    parameters: int


def summarize(model: Model, shapes: Mapping[str, Any]) -> ModelSummary:
    graph, lowering, labels = model.ir.graph, None, []
    with contextlib.suppress(*() if shapes else (OptionError,)):  # an input may declare no shape
        inputs = declare_inputs(model.inputs, shapes)
        lowering, labels = Lowering(model, inputs), inputs.labels
        lowering.run()
    problems = lowering.reasons | lowering.refused if lowering else {}

    def shown(value: ir.Value) -> str:
        tensor = lowering.values.get(value) if lowering else None
        return (
            "?"
            if not isinstance(tensor, Tensor)
            else f"{tensor.dtype}[{', '.join(map(str, shown_shape(tensor.shape, labels)))}]"
        )

    rows, counted = [], dict[ir.Value, int]()
    for node in (node for node in graph if node.op_type != "Constant"):
        held = {value: ir.convenience.get_const_tensor(value) for value in node.inputs if value}
        weights = {
            v: math.prod(t.shape.numpy()) for v, t in held.items() if t is not None and t.dtype.is_floating_point()
        }
        counted |= weights
        fed = [str(value.name) for value, tensor in held.items() if tensor is None]
        made = {value.name: shown(value) for value in node.outputs if value.name}
        rows.append(NodeRow(name_of(node), qualified(node), fed, made, sum(weights.values()), problems.get(node, "")))
    ends = ({str(value.name): shown(value) for value in side} for side in (model.inputs, graph.outputs))
    return ModelSummary(
        model.source.name, model.ir.opset_imports.get(""), next(ends), next(ends), rows, sum(counted.values())
    )
