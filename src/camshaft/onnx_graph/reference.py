"""Opens a model in ONNX Runtime so that its results are exact enough to be the reference."""

from typing import Any

import numpy as np
import onnx_ir as ir

from camshaft.onnx_graph.model import Model
from camshaft.onnx_graph.plugins.definitions import without_plugins

# For each INT8 GEMM or convolution, the input positions of its weights, their zero point and its activations' one.
INT8_GEMMS = {
    "MatMulInteger": (1, 3, 2),
    "QLinearMatMul": (3, 5, 2),
    "QLinearConv": (3, 5, 2),
    "QGemm": (3, 5, 2),
    "MatMulIntegerToFloat": (1, 5, 4),
    "DynamicQuantizeMatMul": (1, 3, None),
    "QAttention": (1, 7, 6),
}


def open_reference(model: Model) -> Any:
    return as_reference(model).session()


def as_reference(model: Model) -> Model:
    """Returns the model, or an equal one that ONNX Runtime accepts and on which it takes no inexact shortcut."""
    model = without_plugins(model)
    op_types = {node.op_type for node in model.ir.graph.all_nodes()}
    if not op_types.isdisjoint(["MatMulNBits", "Attention", "RotaryEmbedding", *INT8_GEMMS]):
        model = model.copy()
        for node in list(model.ir.graph.all_nodes()):
            if node.op_type == "MatMulNBits":
                node.attributes.pop("accuracy_level", None)  # it would let the reference round its activations
            if node.op_type in INT8_GEMMS:
                _make_weights_unsigned(model, node, *INT8_GEMMS[node.op_type])
            if (node.domain, node.op_type) == ("", "Attention"):
                _expand_input(node, 3, axis=-2, axes_after=1)  # the mask, for each query
            if (node.domain, node.op_type) == ("", "RotaryEmbedding") and not any(node.inputs[3:]):
                for table in 1, 2:  # without positions, for each sample
                    _expand_input(node, table, axis=0, axes_after=2)
    return model


def _expand_input(node: ir.Node, at: int, axis: int, axes_after: int) -> None:
    """Broadcasts an input along an `axis` of the first one, which PyTorch's exports expect and ONNX Runtime refuses."""
    if not node.graph or not (operand := dict(enumerate(node.inputs)).get(at)):
        return
    size = ir.node("Shape", node.inputs[:1], {"start": axis, "end": axis + 1})
    ones = ir.node("Constant", [], {"value_ints": [1] * axes_after})
    shape = ir.node("Concat", [*size.outputs, *ones.outputs], {"axis": 0})
    added = [size, ones, shape, expand := ir.node("Expand", [operand, *shape.outputs])]
    for each in added:
        each.name = each.outputs[0].name = f"expanded/{id(node)}/{at}/{each.op_type}"
    node.graph.insert_before(node, added)
    node.replace_input_with(at, expand.outputs[0])


def _make_weights_unsigned(
    model: Model, node: ir.Node, weights: int, weight_zero: int, activation_zero: int | None
) -> None:
    """Shifts INT8 weights to UINT8: without VNNI, ONNX Runtime's sums of UINT8 by INT8 products saturate."""
    inputs = dict(enumerate(node.inputs))
    activations = [node.inputs[0], None if activation_zero is None else inputs.get(activation_zero)]
    if any(_is_signed(value) or _is_signed(_constant(value)) for value in activations):
        return
    constants = {at: _constant(inputs.get(at)) for at in (weights, weight_zero)}
    signed = {at: tensor for at, tensor in constants.items() if tensor and _is_signed(tensor)}
    if len(signed) < 2:
        return
    for at, tensor in signed.items():
        name = f"unsigned/{id(node)}/{at}"
        unsigned = ir.tensor(np.asarray(model.array(tensor).view(np.uint8) ^ 128), name=name)
        model.ir.graph.register_initializer(replacement := ir.val(name, const_value=unsigned))
        node.replace_input_with(at, replacement)


def _constant(value: ir.Value | None) -> ir.TensorProtocol | None:
    return ir.convenience.get_const_tensor(value) if value else None


def _is_signed(tensor: ir.Value | ir.TensorProtocol | None) -> bool:
    return tensor is not None and tensor.dtype == ir.DataType.INT8
