"""Checks and runs an ONNX model before it is written."""

import contextlib
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from camshaft.compiler.opt_sizes import choose_opt_sizes
from camshaft.compiler.strides import enlarged_for_strides
from camshaft.errors import CamshaftError, InputError, ModelError, UnsupportedError, VerificationError
from camshaft.lowering.driver import Lowering
from camshaft.lowering.inputs import declare_inputs
from camshaft.numerics import relative_error
from camshaft.onnx_graph.dead_code import remove_unused
from camshaft.onnx_graph.model import IN_MEMORY, Model
from camshaft.onnx_graph.subgraphs import graph_protos
from camshaft.program.program import Port
from camshaft.tools.convert.ports import channels_first, channels_last
from camshaft.tools.convert.state import initial_state
from camshaft.verification import samples
from camshaft.verification.sizes import SizeChooser

Arrays = Mapping[str, np.ndarray]


def check_connected(model: Model) -> None:
    """Refuses a model that uses a tensor which nothing produces. Dead code is removed first, and may do so."""
    remove_unused(model.ir)
    for graph in model.ir.graphs():
        consumed = [value for node in graph for value in node.inputs]
        for value in (*graph.outputs, *consumed):
            if value and value.producer() is None and not value.is_graph_input() and not value.is_initializer():
                raise ModelError(f"the tensor {value.name!r} is used but never made; export the model again")


def check_validity(model: Model) -> None:
    """Runs ONNX's checker, which is shown only the types and shapes of the large weights."""
    proto, _ = model.outline()
    for tensor in (tensor for graph in graph_protos(proto.graph) for tensor in graph.initializer):
        for entry in tensor.external_data:
            if entry.key == "location":
                entry.value = IN_MEMORY
    try:
        onnx.checker.check_model(proto, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        reason = " ".join(str(error).split())[:400]
        raise ModelError(f"the ONNX checker refuses the result, so nothing was written: {reason}") from None


class OnnxRunner:
    """Runs a model in ONNX Runtime, on inputs and for outputs in the layout that it had before conversion."""

    def __init__(self, model: Model, inputs_as_nchw: Sequence[str] = (), outputs_as_nchw: Sequence[str] = ()) -> None:
        self.model, self.inputs = model, model.inputs
        self._nchw_inputs, self._nchw_outputs = inputs_as_nchw, outputs_as_nchw
        self.shapes: dict[str, set[tuple[int, ...]]] = {}  # the shapes that each output has had
        self.first: tuple[dict[str, np.ndarray], dict[str, np.ndarray]] = {}, {}  # its first feed and outputs

    @functools.cached_property
    def _session(self) -> Any:
        return self.model.session()

    def run(self, feed: Arrays) -> dict[str, np.ndarray]:
        fed = {
            name: x.transpose(channels_first(x.ndim)) if name in self._nchw_inputs else x for name, x in feed.items()
        }
        try:
            results = self._session.run(None, {name: np.asarray(x, order="C") for name, x in fed.items()})
        except Exception as error:  # its errors share no base class
            raise InputError(f"ONNX Runtime cannot run the result ({str(error).strip()[-300:]})") from error
        outputs, is_first = {}, not self.shapes
        for value, x in zip(self.model.ir.graph.outputs, results, strict=True):
            self.shapes.setdefault(str(value.name), set()).add(x.shape)
            outputs[str(value.name)] = x.transpose(channels_last(x.ndim)) if value.name in self._nchw_outputs else x
        if is_first:
            self.first = dict(feed), outputs
        return outputs


def sample_feeds(model: Model, shapes: Mapping[str, Any], real: bool | Mapping[str, Any] = True) -> list[Arrays]:
    """Returns the real inputs, or else random ones at two valid settings of the symbolic dimensions."""
    if other := next((x for x in model.ir.graph.outputs if x.type and not isinstance(x.type, ir.TensorType)), None):
        raise InputError(
            f"the output {other.name!r} is no tensor, and cannot be compared; use --outputs or --no-verify"
        )
    if isinstance(real, Mapping):
        given = initial_state(model) | dict(real)
        return [{str(value.name): _given(given, value) for value in model.inputs}]
    try:
        first, *others = made_up_feeds(model, shapes)
        return [{**first, **initial_state(model)}, *others]
    except UnsupportedError as error:
        raise InputError(f"no inputs can be made up ({error}); give real ones with --verify-on") from None


def made_up_feeds(model: Model, shapes: Mapping[str, Any]) -> list[Arrays]:
    """Returns random inputs, at sizes that satisfy the shape guards that lowering finds."""
    inputs = declare_inputs(model.inputs, shapes)
    lowering = Lowering(model, inputs)
    if inputs.sizes:
        with contextlib.suppress(CamshaftError):  # what was learnt until then still holds
            lowering.run()
    guards = lowering.scope.guards
    ports = [Port(name, x.dtype, x.shape) for name, x in inputs.tensors.items()]
    opt_sizes = choose_opt_sizes(inputs.tensors.values(), inputs.opt_sizes, guards, inputs.labels)
    opt_sizes = enlarged_for_strides(opt_sizes, inputs.tensors.values(), inputs.opt_sizes, lowering.scope)
    both = opt_sizes, SizeChooser(ports, guards).other(opt_sizes)
    return [samples.random_inputs(ports, sizes) for sizes in both if sizes is not None]


def _given(arrays: Mapping[str, Any], value: ir.Value) -> np.ndarray:
    if value.name not in arrays:
        raise InputError(f"the inputs to verify on lack {value.name!r}; they hold {', '.join(map(repr, arrays))}")
    array = np.asarray(arrays[str(value.name)], order="C")
    is_castable = value.dtype and np.can_cast(array.dtype, value.dtype.numpy(), "same_kind")
    return array.astype(value.dtype.numpy(), copy=False) if value.dtype and is_castable else array


def split_expected(
    expect: Mapping[str, Any], verify: bool | Mapping[str, Any], input_names: Sequence[str]
) -> tuple[Mapping[str, Any], Mapping[str, Any]]:
    """Separates the inputs from the expected outputs, since both may come in one mapping."""
    inputs = {name: x for name, x in expect.items() if name in input_names}
    if not isinstance(verify, Mapping) and input_names and not inputs:
        names = ", ".join(map(repr, input_names))
        raise InputError(f"the expected outputs come without their inputs; add {names} to them, or use --verify-on")
    return verify if isinstance(verify, Mapping) else inputs, {
        name: x for name, x in expect.items() if name not in inputs
    }


def compare_with_stored(got: Arrays, wanted: Mapping[str, Any], tolerance: float, origin: str) -> str:
    """Raises unless the outputs match those from `origin`. Returns a line for the report."""
    if not wanted or not wanted.keys() <= got.keys():
        theirs, ours = (", ".join(map(repr, names)) or "none" for names in (wanted, got))
        raise InputError(f"the names in {origin} ({theirs}) are not those of the model's outputs ({ours}); rename them")
    errors = {}
    for name, stored in wanted.items():
        result, array = got[name], np.asarray(stored)
        if result.shape != array.shape:
            problem = f"has the shape {list(result.shape)}, but {list(array.shape)} in {origin}"
            raise VerificationError(f"the output {name!r} {problem}, so nothing was written")
        common = np.result_type(result, array)
        errors[name] = relative_error(result.astype(common), array.astype(common))
        if not errors[name] <= tolerance:
            problem = f"differs from {origin} by {errors[name]:.1e}, more than the tolerance of {tolerance:g}"
            raise VerificationError(f"the output {name!r} {problem}, so nothing was written")
    return f"equal to {origin}, error {max(errors.values()):.1e} over {len(errors)} of {len(got)} outputs"
