"""Puts QuantizeLinear and DequantizeLinear around the products of a float model."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from camshaft.builder.observing import copy_of, from_data
from camshaft.operators.naming import name_of, qualified
from camshaft.readers import Model

SHALLOWEST = 8  # channels, or terms of a convolution that reads an image; a thinner layer gains nothing
NEVER_NEGATIVE = frozenset({"Relu", "Sigmoid", "HardSigmoid", "Softmax", "Softplus", "Abs", "Exp"})
KEEP_SIGN = frozenset({
    "MaxPool", "AveragePool", "GlobalMaxPool", "GlobalAveragePool", "ReduceMean", "ReduceMax", "Upsample", "Identity",
    "Dropout", "Reshape", "Flatten", "Transpose", "Squeeze", "Unsqueeze", "Slice", "Split", "Gather", "DepthToSpace",
})  # fmt: skip


@dataclass(frozen=True)
class Product:
    node: ir.Node
    weights: np.ndarray
    axis: int  # of the weights, that the result's channels run along

    @property
    def x(self) -> ir.Value:
        assert self.node.inputs[0]
        return self.node.inputs[0]


def products(model: Model) -> dict[str, Product]:
    """Those that integer kernels can do, by name."""
    variable, found = set(from_data(model)), {}
    for node in model.ir.graph:
        kind, groups = qualified(node), node.attributes.get_int("group", 1)
        if kind not in ("Conv", "ConvTranspose", "MatMul", "Gemm") or node.inputs[0] not in variable:
            continue
        weights = _constant(model, node.inputs[1])
        if weights is None or weights.dtype != np.float32 or not weights.size or not np.isfinite(weights).all():
            continue
        if kind == "ConvTranspose" and (groups > 1 or set(node.attributes.get_ints("dilations", [1])) != {1}):
            continue
        axis = 0 if kind == "Conv" or node.attributes.get_int("transB") else 1
        is_matrix = weights.ndim == 2 or kind != "MatMul"
        depth = weights.shape[1 - axis] if is_matrix else 0
        is_stem = kind == "Conv" and groups == 1 and weights[0].size >= SHALLOWEST and weights.shape[-1] > 1
        if depth >= SHALLOWEST or is_stem or (depth == 1 and groups >= SHALLOWEST):
            found[name_of(node)] = Product(node, weights, axis)
    return found


def _constant(model: Model, value: ir.Value | None) -> np.ndarray | None:
    """Exporters leave some weights behind an Identity or a Transpose."""
    if value is None:
        return None
    if (tensor := ir.convenience.get_const_tensor(value)) is not None:
        return model.array(tensor)
    node = value.producer()
    array = _constant(model, node.inputs[0]) if node and node.op_type in ("Identity", "Transpose") else None
    return (
        array.transpose(node.attributes.get_ints("perm"))
        if array is not None and node and node.op_type == "Transpose"
        else array
    )


def needed_tensors(model: Model) -> set[str]:
    found = products(model).values()
    return {
        str(value.name) for value in [*(product.x for product in found), *_shortcuts(model, [p.node for p in found])]
    }


def _shortcuts(model: Model, nodes: Collection[ir.Node]) -> list[ir.Value]:
    """Where two convolutions are added, the deeper takes the sum into its epilogue. The other has to store its own."""
    depths: dict[ir.Value | None, int] = {}
    results, found = {node.outputs[0] for node in nodes if node.op_type == "Conv"}, []
    for node in model.ir.graph:
        depths.update(dict.fromkeys(node.outputs, 1 + max((depths.get(value, 0) for value in node.inputs), default=0)))
        own = [value for value in node.inputs if value in results and value and len(value.uses()) == 1]
        if node.op_type == "BatchNormalization" and own:
            results.add(node.outputs[0])
        elif node.op_type == "Add" and len(own) == 2:
            found.append(min(own, key=depths.__getitem__))
    return found


def _never_negative(model: Model) -> set[ir.Value]:
    """Found from the graph, since a calibration cache holds no signs."""
    found = set[ir.Value]()
    for node in model.ir.graph:
        kind = qualified(node)
        if kind == "Clip":
            low = _constant(model, node.inputs[1]) if len(node.inputs) > 1 else node.attributes.get_float("min")
            holds = low is not None and bool(np.all(low >= 0))
        elif kind in ("Concat", "Add", "Mul", "Sum", "Max"):
            holds = found.issuperset(node.inputs)
        else:
            keeps = kind in KEEP_SIGN or (kind == "Resize" and node.attributes.get_string("mode") != "cubic")
            keeps = keeps or (kind == "Pad" and not any(node.inputs[2:3]) and not node.attributes.get_float("value"))
            holds = kind in NEVER_NEGATIVE or (keeps and node.inputs[0] in found)
        found.update(node.outputs if holds else ())
    return found


def quantized(
    model: Model, scales: Mapping[str, float], floats: Collection[str] = (), symmetric: bool = False
) -> Model:
    """A copy. The products that `floats` names stay as they are, and so do those whose input has no range.

    What cannot be negative gets all 256 steps, unless the model must be `symmetric`, as TensorRT demands.
    """
    model = copy_of(model)
    chosen = [p for name, p in products(model).items() if name not in floats and scales.get(str(p.x.name))]
    writer, unsigned = _Writer(model), set() if symmetric else _never_negative(model)
    nodes = {product.node for product in chosen}
    shared = {p.x for p in chosen if p.node.op_type.startswith("Conv")} | {*_shortcuts(model, nodes)}
    for value in dict.fromkeys([*(product.x for product in chosen), *_shortcuts(model, nodes)]):
        if scale := scales.get(str(value.name)):
            # An image that all read as bytes is stored only as bytes. A transformer's residual stream needs its floats.
            uses = [
                (node, at)
                for node, at in value.uses()
                if node in nodes or (value in shared and node.graph is model.ir.graph and name_of(node) not in floats)
            ]
            writer.round(value, uses, *((scale * 127 / 255, np.uint8(0)) if value in unsigned else (scale, np.int8(0))))
    for product in chosen:
        writer.store(product)
    model.ir.graph.sort()
    RemoveUnusedNodesPass()(model.ir)
    return model


class _Writer:
    def __init__(self, model: Model) -> None:
        self._graph = graph = model.ir.graph
        self._domain = "" if graph.opset_imports.get("", 0) >= 13 else "com.microsoft"  # whose form has an axis
        graph.opset_imports.setdefault(self._domain, 1)
        self._names = set(ir.convenience.create_value_mapping(graph))

    def _fresh(self, name: str) -> str:
        while name in self._names:
            name += "_"
        self._names.add(name)
        return name

    def _add(self, op_type: str, name: str, *inputs: ir.Value, **attributes: int) -> ir.Value:
        name = self._fresh(name)
        self._graph.append(node := ir.node(op_type, inputs, attributes, domain=self._domain, name=name))
        node.outputs[0].name = name
        return node.outputs[0]

    def _constants(self, owner: object, **arrays: np.ndarray | np.generic) -> list[ir.Value]:
        values = []
        for role, array in arrays.items():
            tensor = ir.tensor(np.asarray(array), name=self._fresh(f"{owner}/{role}"))
            values.append(ir.val(tensor.name, tensor.dtype, np.shape(array), const_value=tensor))
            self._graph.register_initializer(values[-1])
        return values

    def round(self, value: ir.Value, uses: list[tuple[ir.Node, int]], scale: float, zero: np.generic) -> None:
        grid = self._constants(value.name, scale=np.float32(scale), zero=zero)
        steps = self._add("QuantizeLinear", f"{value.name}/quantized", value, *grid)
        rounded = self._add("DequantizeLinear", f"{value.name}/dequantized", steps, *grid)
        for node, at in uses:
            node.replace_input_with(at, rounded)

    def store(self, product: Product) -> None:
        """Each channel of the result has a scale of its own."""
        rows = np.moveaxis(product.weights, product.axis, 0)
        flat = rows.reshape(len(rows), -1)
        scale = np.maximum(np.abs(flat).max(1) / np.float32(127), np.float32(1e-30))
        steps = np.moveaxis(np.rint(flat / scale[:, None]).astype("i1").reshape(rows.shape), 0, product.axis)
        name = f"{name_of(product.node)}/weights"
        parts = self._constants(name, steps=np.ascontiguousarray(steps), scale=scale, zero=np.zeros(len(rows), "i1"))
        product.node.replace_input_with(1, self._add("DequantizeLinear", name, *parts, axis=product.axis))


def is_quantized(model: Model) -> bool:
    return any(node.op_type.startswith(("QuantizeLinear", "QLinear", "QGemm")) for node in model.ir.graph.all_nodes())
