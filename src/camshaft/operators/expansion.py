"""Operators that have no function of ours but that ONNX defines in terms of others."""

from collections.abc import Mapping, Sequence

import onnx
import onnx_ir as ir

from camshaft.errors import UnsupportedError
from camshaft.graph.tensor import Tensor


def defining_schema(node: ir.Node, opsets: Mapping[str, int]) -> onnx.defs.OpSchema:
    try:
        schema = onnx.defs.get_schema(node.op_type, opsets.get(node.domain, 1), node.domain)
    except onnx.defs.SchemaError:
        raise UnsupportedError("no such operator is known") from None
    if not schema.has_function and not schema.has_context_dependent_function:  # type: ignore[attr-defined]
        raise UnsupportedError("it has no kernel")
    return schema


def expansion_of(node: ir.Node, inputs: Sequence[Tensor | None], opsets: Mapping[str, int]) -> ir.Function:
    """The operator's function body, with this node's attributes written in."""
    schema, proto = defining_schema(node, opsets), ir.serde.serialize_node(node)
    if schema.has_context_dependent_function:  # type: ignore[attr-defined]
        types = [_type_of(tensor).SerializeToString() for tensor in inputs]
        body = schema.get_context_dependent_function(proto.SerializeToString(), types)  # type: ignore[attr-defined]
        function = onnx.FunctionProto.FromString(body)
    else:
        function = schema.function_body
    if not function.node:
        raise UnsupportedError("it has no kernel in this form")
    values = {name: spec.default_value for name, spec in schema.attributes.items() if spec.default_value.type}
    values |= {attribute.name: attribute for attribute in proto.attribute}
    for inner in function.node:
        for attribute in [a for a in inner.attribute if a.ref_attr_name]:
            if attribute.ref_attr_name in values:
                name = attribute.name
                attribute.CopyFrom(values[attribute.ref_attr_name])
                attribute.name = name
            else:
                inner.attribute.remove(attribute)
        given = {name for name, tensor in zip(function.input, inputs, strict=False) if tensor}
        inner.input[:] = ["" if name in function.input and name not in given else name for name in inner.input]
    made = {name for inner in function.node for name in inner.output}
    wanted = [name for name in function.output[: len(node.outputs)]]
    function.output[:] = [name if name in made else wanted[0] for name in wanted]
    return ir.serde.deserialize_function(function)


def _type_of(tensor: Tensor | None) -> onnx.TypeProto:
    if tensor is None:
        return onnx.TypeProto()
    shape = [extent if isinstance(extent, int) else None for extent in tensor.shape]
    return onnx.helper.make_tensor_type_proto(onnx.helper.np_dtype_to_tensor_dtype(tensor.dtype), shape)
