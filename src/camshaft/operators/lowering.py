"""Walks an ONNX graph and lowers each node, working out every shape on the way."""

import collections
import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import onnx_ir as ir

from camshaft.errors import ModelError, UnsupportedError
from camshaft.graph.compose import constant
from camshaft.graph.tensor import Graph, Requirement, Tensor
from camshaft.operators.expansion import defining_schema, expansion_of
from camshaft.operators.inputs import Inputs
from camshaft.operators.registry import OPERATORS, Node
from camshaft.operators.shapes import is_true
from camshaft.operators.types import dtype_of
from camshaft.readers import Model


def lower(model: Model, inputs: Inputs) -> Graph:
    lowering = Lowering(model, inputs)
    outputs = lowering.run()
    if lowering.refused:
        raise UnsupportedError(_refusal(lowering.refused))
    names = [str(value.name) for value in model.ir.graph.outputs]
    return Graph(inputs.tensors, dict(zip(names, outputs, strict=True)), list(dict.fromkeys(lowering.requirements)))


def qualified(node: ir.Node) -> str:
    return f"{node.domain}.{node.op_type}" if node.domain else node.op_type


def name_of(node: ir.Node) -> str:
    return node.name or next((value.name for value in node.outputs if value.name), node.op_type)


class Lowering:
    def __init__(self, model: Model, inputs: Inputs) -> None:
        self.model = model
        self.tensors: dict[ir.Value, Tensor | None] = {}  # None after a refused node
        self.tensors.update({value: inputs.tensors[str(value.name)] for value in model.inputs})
        self.requirements: list[Requirement] = []
        self.refused: list[tuple[ir.Node, str]] = []

    def run(self) -> list[Any]:
        return self.graph(self.model.ir.graph, self.model.ir.opset_imports)

    def graph(self, graph: ir.Graph | ir.Function, opsets: Mapping[str, int], outer: ir.Node | None = None) -> list[Any]:
        """Lowers what the outputs need. `outer` is the node that the graph is the expansion of."""
        for node in _needed(graph):
            try:
                self._visit(node, opsets, outer or node)
            except UnsupportedError as error:
                if outer:
                    raise
                self.refused.append((node, str(error)))
                self.tensors.update(dict.fromkeys(node.outputs))
        return [self.tensor(value) for value in graph.outputs]

    def tensor(self, value: ir.Value) -> Tensor | None:
        if value not in self.tensors:
            if value.const_value is None:
                raise ModelError(f"the tensor {value.name!r} is used but never made; export the model again")
            self.tensors[value] = self._constant(value.const_value)
        return self.tensors[value]

    def _constant(self, tensor: ir.TensorProtocol) -> Tensor:
        dtype = dtype_of(tensor.dtype)
        try:
            return constant(self.model.array(tensor), dtype)
        except ValueError as error:
            raise ModelError(f"the data of {tensor.name!r} is damaged ({error}); export the model again") from error

    def _visit(self, node: ir.Node, opsets: Mapping[str, int], shown: ir.Node) -> None:
        given = [value if value and value.name != "" else None for value in node.inputs]
        inputs = [self.tensor(value) if value else None for value in given]
        if any(value and tensor is None for value, tensor in zip(given, inputs, strict=True)):
            if qualified(node) not in (*OPERATORS, "If"):
                defining_schema(node, opsets)  # so that one error names every unknown operator
            self.tensors.update(dict.fromkeys(node.outputs))
            return
        if qualified(node) == "If":
            results = self._branch(node, inputs[0], opsets)
        elif qualified(node) in OPERATORS:
            results = self._apply(node, inputs, opsets, shown)
        else:
            function = expansion_of(node, inputs, opsets)
            self.tensors.update(zip(function.inputs, inputs, strict=False))
            results = self.graph(function, {**opsets, **function.opset_imports}, shown)
        self.tensors.update(zip(node.outputs, results, strict=False))

    def _branch(self, node: ir.Node, condition: Any, opsets: Mapping[str, int]) -> list[Any]:
        taken = is_true(condition)
        if taken is None:
            raise UnsupportedError("its condition is known only when the model runs")
        return self.graph(node.attributes["then_branch" if taken else "else_branch"].as_graph(), opsets)

    def _apply(self, node: ir.Node, inputs: list[Tensor | None], opsets: Mapping[str, int], shown: ir.Node) -> Sequence[Tensor]:
        function, label = OPERATORS[qualified(node)], f"{shown.op_type} node {name_of(shown)!r}"
        context = Node(label, node.op_type, opsets.get(node.domain, 1), [bool(v.name) for v in node.outputs], self.requirements)
        attributes = {
            name: self._constant(attribute.value) if attribute.type == ir.AttributeType.TENSOR else attribute.value
            for name, attribute in node.attributes.items()
        }
        while inputs and inputs[-1] is None:
            inputs.pop()
        try:
            inspect.signature(function).bind(context, *inputs, **attributes)
        except TypeError as error:
            raise UnsupportedError(f"this form of it is not known ({error})") from None
        try:
            results = function(context, *inputs, **attributes)
        except UnsupportedError:
            raise
        except (ModelError, AssertionError, AttributeError, ArithmeticError, LookupError, TypeError, ValueError) as error:
            # Operators trust the ONNX specification, so a node that breaks it fails in one of these ways.
            reason = error if isinstance(error, ModelError) else f"it is malformed ({type(error).__name__}: {error})"
            shapes = ", ".join(f"{x.dtype.name}{list(x.shape)}" for x in inputs if x)
            raise ModelError(f"{label} with inputs {shapes}: {reason}. Check the model and the shapes given") from error
        results = [results] if isinstance(results, Tensor) else results
        _credit(results, name_of(shown))
        return results


def _needed(graph: ir.Graph | ir.Function) -> list[ir.Node]:
    live, nodes = set(graph.outputs), []
    for node in reversed(graph):
        if not live.isdisjoint(node.outputs):
            nodes.append(node)
            inner = [g for a in node.attributes.values() if a.type == ir.AttributeType.GRAPH for g in [a.as_graph()]]
            readers = [node, *(reader for g in inner for reader in g.all_nodes())]
            live.update(value for reader in readers for value in reader.inputs if value)
            live.update(value for g in inner for sub in (g, *g.subgraphs()) for value in sub.outputs)
    return nodes[::-1]


def _credit(results: Sequence[Tensor], name: str) -> None:
    """Marks the tensors that one node added."""
    pending = list(results)
    while pending:
        tensor = pending.pop()
        if tensor.inputs and not tensor.origins:
            tensor.origins = (name,)
            pending.extend(tensor.inputs)


def _refusal(refused: list[tuple[ir.Node, str]]) -> str:
    groups = collections.defaultdict(list)
    for node, reason in refused:
        groups[qualified(node), reason].append(repr(name_of(node)))
    lines = [f"  {kind} {', '.join(names)}: {reason}" for (kind, reason), names in groups.items()]
    return "\n".join(["these nodes cannot be compiled; replace them, or cut the graph with inputs= and outputs=:", *lines])
