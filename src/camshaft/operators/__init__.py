"""ONNX operators as primitives: one small function each, a file for each family."""

from camshaft.operators import (  # noqa: F401  (importing a family registers its operators)
    attention,
    detection,
    elementwise,
    embedding,
    fused,
    indexing,
    linear,
    normalization,
    ordering,
    packed,
    quantization,
    recurrent,
    reductions,
    resize,
    sampling,
    scatter,
    sequences,
    shapes,
    signal,
    windows,
)
