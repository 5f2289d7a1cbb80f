"""Reads TensorFlow's GraphDef and SavedModel. It needs no TensorFlow and runs nothing from the file."""

from camshaft.readers.tensorflow.files import read, recognises

__all__ = ["read", "recognises"]
