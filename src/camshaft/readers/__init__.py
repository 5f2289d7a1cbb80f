"""Turns a model file, whose format is found by its content, into an onnx-ir model."""

from camshaft.readers.formats import read_model
from camshaft.readers.model import Model
from camshaft.readers.onnx_file import reread
from camshaft.readers.reading import Reading

__all__ = ["Model", "Reading", "read_model", "reread"]
