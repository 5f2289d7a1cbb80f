"""Reads a PyTorch model in memory through PyTorch's own ONNX exporter."""

import importlib.util
import sys
import warnings
from collections.abc import Callable
from typing import Any

from camshaft.errors import ModelError
from camshaft.frontends.reading import Reading
from camshaft.onnx_graph.model import Model
from camshaft.onnx_graph.parsing import reread
from camshaft.program.storage.source import ModelSource


def recognises(given: Any) -> bool:
    """Whether this is an ExportedProgram, a module, or a pair of a module and its example inputs."""
    torch = sys.modules.get("torch")  # whoever holds such a model has imported it
    model = given[0] if isinstance(given, tuple) and len(given) == 2 else given
    return torch is not None and isinstance(model, torch.nn.Module | torch.export.ExportedProgram)


def read(given: Any, reading: Reading, check: Callable[[Any], None] = lambda program: None) -> Model:
    """`check` gets the ExportedProgram, and may refuse it."""
    if not importlib.util.find_spec("onnxscript"):
        raise ModelError("PyTorch's exporter needs onnxscript; install camshaft with its `torch` extra")
    import torch

    from camshaft.frontends.pytorch import buffers, calls, decoders, exporting, original

    model, examples = given if isinstance(given, tuple) else (given, None)
    if isinstance(model, torch.jit.ScriptModule):
        raise ModelError("a TorchScript module has no exporter here; save it with torch.onnx.export(..., dynamo=False)")
    if isinstance(model, torch.nn.Module):
        call = decoders.with_cache_as_state(calls.call_of(model, examples, reading.shapes))
    else:
        call = calls.TracedCall(model, "the PyTorch program")
        if any(map(_is_training_op, model.graph.nodes)):
            warnings.warn(f"{call.name} was exported in training mode; call .eval() on the module first", stacklevel=2)
    exported = exporting.export(call, reading.progress)
    if lifted := buffers.with_written_buffers_as_state(call, exported):
        call, exported = lifted, exporting.export(lifted, reading.progress)
    check(exported.exported_program)
    converted = Model(exported.model, ModelSource(call.name, memoryview(b"")))
    converted.store()
    stored = reread(converted.source)  # from its own copy of the weights, since training may go on
    stored.original = original.OriginalModule(call, exported)
    return stored


def _is_training_op(node: Any) -> bool:
    """Whether an FX node is an active dropout, or a batch normalisation that ignores its running statistics."""
    schema = getattr(node.target, "_schema", None)
    given = dict(zip((formal.name for formal in schema.arguments), node.args, strict=False)) if schema else {}
    return bool((given.get("train") and given.get("p")) or (given.get("training") and given.get("running_mean")))
