"""ONNX's element types, as far as kernels have them."""

import numpy as np
import onnx_ir as ir

from camshaft.errors import UnsupportedError
from camshaft.graph.scalars import DType

SUPPORTED = frozenset(map(np.dtype, ["f2", "f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "?"]))


def dtype_of(code: int) -> DType:
    kind = ir.DataType(code)
    if kind in (ir.DataType.UNDEFINED, ir.DataType.STRING) or kind.numpy() not in SUPPORTED:
        raise UnsupportedError(f"the type {kind.name.lower()} is not supported")
    return kind.numpy()
