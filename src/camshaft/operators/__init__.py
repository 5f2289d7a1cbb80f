"""ONNX operators as primitives: one small function each, a file for each family."""

from camshaft.operators import (  # noqa: F401  (importing a family registers its operators)
    detection,
    elementwise,
    fused,
    indexing,
    linear,
    normalization,
    ordering,
    quantization,
    recurrent,
    reductions,
    resize,
    sampling,
    scatter,
    shapes,
    signal,
    windows,
)
