"""Keras's layers as ONNX operators, a file for each family. Importing this fills the registry."""

from camshaft.readers.keras.layers import (
    activations,
    attention,
    cells,
    code,
    convolution,
    core,
    merging,
    normalization,
    pooling,
    preprocessing,
    recurrent,
    reshaping,
)

__all__ = [
    "activations", "attention", "cells", "code", "convolution", "core", "merging", "normalization", "pooling",
    "preprocessing", "recurrent", "reshaping",
]  # fmt: skip
