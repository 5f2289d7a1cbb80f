"""Reads ONNX files and their external data."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError
from onnx_ir.passes.common import InlinePass

from camshaft.errors import ModelError, OptionError
from camshaft.readers.custom import expand_custom
from camshaft.readers.model import Model
from camshaft.readers.reading import Reading
from camshaft.runtime.container import MAGIC
from camshaft.runtime.files import mapped
from camshaft.runtime.source import ModelSource

# How a file starts, and what to tell someone who took it for an ONNX model.
OTHER_FILES = {
    b"version https://git-lfs": "is a Git LFS pointer, not the model; fetch it with `git lfs pull`",
    MAGIC: "is an engine, not a model; open it with camshaft.load or `camshaft run`",
    b"\x89HDF": "is an HDF5 file; export the model to ONNX first",
    b"PK\x03\x04": "is a zip archive, such as a Keras or PyTorch file; export the model to ONNX first",
    b"<!DOCTYPE": "is a web page, not a model; download the raw file",
}


def read_model(given: Any, reading: Reading | None = None) -> Model:
    """From a path or an `onnx.ModelProto`."""
    model = _read(given)
    if reading and reading.custom:
        expand_custom(model, reading.custom)
    return model


def _read(given: Any) -> Model:
    if isinstance(given, onnx.ModelProto):
        return _with_external_data(ModelSource("the model", memoryview(given.SerializeToString())), None)
    if not isinstance(given, str | os.PathLike):
        raise OptionError(f"the model must be a path or an onnx.ModelProto, not a {type(given).__name__}")
    path = Path(given)
    try:
        content = path.read_bytes()
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from None
    if not content:
        raise ModelError(f"{path} is empty; download or export it again")
    for start, advice in OTHER_FILES.items():
        if content.startswith(start):
            raise ModelError(f"{path} {advice}")
    return _with_external_data(ModelSource(path.name, memoryview(content)), path.parent)


def reread(source: ModelSource) -> Model:
    """From the bytes that an engine keeps."""
    try:
        proto = onnx.ModelProto.FromString(bytes(source.onnx))
        if not proto.graph.output or not proto.opset_import:
            raise DecodeError("no graph")
        model = ir.from_proto(proto)
        if model.functions:
            InlinePass()(model)
        model.graph.sort()
    except (DecodeError, ir.serde.SerdeError, ir.passes.PassError, ValueError) as error:
        message = f"{source.name} cannot be parsed as ONNX: it is truncated, damaged or in another format"
        raise ModelError(f"{message}; download or export it again") from error
    return Model(model, source)


def _with_external_data(source: ModelSource, folder: Path | None) -> Model:
    model = reread(source)
    for location in {str(t.location) for t in _tensors(model.ir) if isinstance(t, ir.ExternalTensor)}:
        if folder is None:
            raise ModelError(f"the model's weights are in {location}; pass the model's path so that they can be found")
        # A model cache keeps every file as a link into one other folder, which then counts as the model's.
        homes = folder.resolve(), (folder / source.name).resolve().parent
        if not any((folder / location).resolve().is_relative_to(home) for home in homes):
            raise ModelError(
                f"{source.name} names the weights file {location}, which is outside its folder; move it inside"
            )
        try:
            source.external[location] = mapped(folder / location)
        except OSError as error:
            raise ModelError(
                f"cannot read the weights file {folder / location}: {error.strerror}; put it beside the model"
            ) from None
    return model


def _tensors(model: ir.Model) -> Iterator[Any]:
    for graph in model.graphs():
        yield from (value.const_value for value in graph.initializers.values())
        for node in graph:
            yield from (a.value for a in node.attributes.values() if a.type == ir.AttributeType.TENSOR)
