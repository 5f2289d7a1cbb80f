"""Runs PyTorch's exporter."""

import contextlib
import io
import logging
import sys
import textwrap
import warnings
from collections.abc import Iterator
from contextlib import redirect_stderr, redirect_stdout
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from onnx_ir.passes.common import NameFixPass
from torch.nn.attention import SDPBackend, sdpa_kernel

from camshaft.errors import ModelError
from camshaft.frontends.pytorch.calls import TracedCall
from camshaft.onnx_graph.state import record_state
from camshaft.progress import Progress

STEPS = 4  # tracing, decomposing, translating and optimising
END_OF_STEP = "\N{WHITE HEAVY CHECK MARK}"
ATTENTION = "aten.scaled_dot_product_attention"


def export(call: TracedCall, progress: Progress) -> Any:
    """Returns the exporter's `ONNXProgram`."""
    is_module = isinstance(call.model, torch.nn.Module)
    names = {"input_names": call.input_names, "output_names": call.output_names}
    options = {"args": tuple(call.args), "kwargs": dict(call.kwargs), "dynamic_shapes": call.dynamic_shapes, **names}
    progress.begin("Exporting from PyTorch", STEPS - (not is_module))
    try:
        mode = in_eval_mode(call.model) if is_module else contextlib.nullcontext()
        # The exporter's stages may each choose another attention kernel, and then disagree on the result's strides.
        with _quiet(progress), mode, sdpa_kernel(SDPBackend.MATH):
            exported = torch.onnx.export(call.model, dynamo=True, verbose=True, **(options if is_module else {}))
    except Exception as error:  # from the user's code, or from any of the exporter's stages
        raise export_error(call, error.__cause__ or error) from error
    assert exported
    if any(map(_has_float_indices, exported.model.graph.all_nodes())):  # which an older PyTorch exports
        raise export_error(call, TypeError("it uses floats as indices"))
    _mask_with_infinity(exported.model.graph)
    for node in exported.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with the paths of the user's files
    if not call.output_names:
        _name_outputs(exported.model, exported.exported_program.call_spec.out_spec.context)
    record_state(exported.model, call.state)
    return exported


def export_error(call: TracedCall, error: BaseException) -> ModelError:
    cause = textwrap.shorten(str(error).strip().partition("\n\n")[0], 300).rstrip(".")
    remedy = ", and inputs that are not floats need the model as (module, example_inputs)" * call.is_made_up
    return ModelError(f"PyTorch cannot export {call.name}: {cause}; torch.onnx.export tells more{remedy}")


def _has_float_indices(node: ir.Node) -> bool:
    indices = node.inputs[1] if node.op_type.startswith("Gather") else None
    return indices is not None and indices.dtype is not None and indices.dtype.is_floating_point()


def _mask_with_infinity(graph: ir.Graph) -> None:
    """Makes attention give zeros to a query whose keys are all masked, such as a padding token, as PyTorch does.

    The exporter zeroes the NaNs of such a row, but masks with the lowest finite number, which gives none.
    """
    for node in list(graph.all_nodes()):
        if node.op_type != "Where" or ATTENTION not in node.metadata_props.get("pkg.torch.onnx.fx_node", ""):
            continue
        penalty = ir.convenience.get_const_tensor(masked) if (masked := node.inputs[2]) else None
        if penalty is not None and penalty.size == 1 and penalty.numpy() == penalty.dtype.min:
            infinity, name = ir.tensor(np.full_like(penalty.numpy(), -np.inf)), f"{node.outputs[0].name}/infinity"
            node.prepend(constant := ir.node("Constant", [], {"value": infinity}, outputs=[ir.Value(name=name)]))
            node.replace_input_with(2, constant.outputs[0])


def _name_outputs(model: ir.Model, keys: Any) -> None:
    """Names the outputs after the keys of the dict that the module returns, if it returns one."""
    outputs, taken = model.graph.outputs, {value.name for value in model.graph.inputs}
    if not isinstance(keys, list) or not len(keys) == len(outputs) == len(set(outputs)):
        return
    for value, key in zip(outputs, keys, strict=True):
        if isinstance(key, str) and key not in taken and value.producer():
            value.name = key
    NameFixPass()(model)


@contextlib.contextmanager
def in_eval_mode(module: Any) -> Iterator[None]:
    modes = {part: part.training for part in module.modules()}
    with contextlib.suppress(NotImplementedError):  # a module made from an ExportedProgram has no modes
        module.eval()
    try:
        yield
    finally:
        for part, mode in modes.items():
            part.training = mode


@contextlib.contextmanager
def _quiet(progress: Progress) -> Iterator[None]:
    """Silences the exporter, whose notes on its own internals are of no use to the caller, but for its steps."""
    disabled, discarded = logging.root.manager.disable, _StepCounter(progress)
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stdout(discarded), redirect_stderr(discarded):
            yield
    finally:
        logging.disable(disabled)


class _StepCounter(io.StringIO):
    """Takes the place of both standard streams, and gives them back while it reports progress."""

    def __init__(self, progress: Progress) -> None:
        super().__init__()
        self._progress, self._stdout, self._stderr = progress, sys.stdout, sys.stderr

    def write(self, text: str) -> int:
        if END_OF_STEP in text:
            with redirect_stdout(self._stdout), redirect_stderr(self._stderr):
                self._progress.advance()
        return len(text)
