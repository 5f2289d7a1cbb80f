"""The error of an array against its reference, and the error that each precision is allowed."""

import enum
import math

import numpy as np

from camshaft.ir.dtypes import in_numpy_type, is_float
from camshaft.ir.scalars import BFLOAT16, FLOAT8, FLOAT16, INT8, INT8_TYPES, UINT8, DType

# An engine's outputs against ONNX Runtime's.
ENGINE_TOLERANCE = {"fp32": 2e-4, "tf32": 2e-2, "fp16": 2e-2, "bf16": 6e-2, "int8": 2e-2, "fp8": 2e-2}
# The same, for a model that is shown to amplify rounding errors. Beyond this, nothing passes.
WIDEST_TOLERANCE = {"fp32": 5e-3, "tf32": 5e-2, "fp16": 5e-2, "bf16": 1e-1, "int8": 1e-1}
# One engine's outputs for the same row in two different batches.
BATCH_TOLERANCE = {"fp32": 1e-4, "tf32": 1e-2, "fp16": 1e-2, "bf16": 1e-2, "int8": 1e-2, "fp8": 1e-2}
# A tactic's result against the reference kernel's, and what storing that result in a narrow type adds.
TACTIC_TOLERANCE = {"fp32": 3e-5, "tf32": 3e-3, "fp16": 3e-3, "bf16": 2e-2, "fp8": 1e-2}
STORAGE_TOLERANCE = {FLOAT16: 2e-3, BFLOAT16: 1e-2, FLOAT8: 3e-2, INT8: 1e-3, UINT8: 1e-3}

MIN_MAGNITUDE = 0.01  # an output that cancels to nearly zero holds only rounding noise
BLOCK_ELEMENTS = 1 << 14  # that are compared at once, so that the temporaries stay in the cache


class ErrorNorm(enum.Enum):
    MAX = enum.auto()  # the largest magnitude, so one wrong element shows
    L2 = enum.auto()  # Euclidean, so a small error in every element shows


def relative_error(
    got: np.ndarray, wanted: np.ndarray, norm: ErrorNorm = ErrorNorm.MAX, min_magnitude: float = MIN_MAGNITUDE
) -> float:
    """Returns the norm of `got - wanted` over that of `wanted`, which counts as at least `min_magnitude`.

    For integers and booleans it is the share of elements that differ. It is infinite if the shapes or the types
    differ, or if a NaN or an infinity is on one side only.
    """
    if got.shape != wanted.shape or got.dtype != wanted.dtype:
        return math.inf
    if not wanted.size:
        return 0.0
    if not is_float(wanted.dtype):
        return float(np.mean(got != wanted))
    operands = in_numpy_type(got), in_numpy_type(wanted)
    wide = np.result_type(operands[0], "f8" if norm is ErrorNorm.L2 else "f4")
    blocks = np.nditer(operands, ["external_loop", "buffered"], op_dtypes=[wide, wide], buffersize=BLOCK_ELEMENTS)
    with np.errstate(all="ignore"):
        distances, magnitudes = np.transpose([_block_norms(ours, theirs, norm) for ours, theirs in blocks])
        distance, magnitude = _magnitude(distances, norm), max(_magnitude(magnitudes, norm), min_magnitude)
    if not distance:
        return 0.0
    return distance / magnitude if magnitude and math.isfinite(distance) else math.inf


def _block_norms(got: np.ndarray, wanted: np.ndarray, norm: ErrorNorm) -> tuple[float, float]:
    """Returns the norms of the difference and of `wanted`, without the NaNs and infinities that the two share."""
    finite = np.isfinite(wanted)
    if not finite.all():
        if not np.array_equal(got[~finite], wanted[~finite], equal_nan=True):
            return math.inf, 0
        got, wanted = got[finite], wanted[finite]
    return _magnitude(got - wanted, norm), _magnitude(wanted, norm)


def _magnitude(array: np.ndarray, norm: ErrorNorm) -> float:
    if norm is ErrorNorm.L2:
        return math.sqrt(np.square(array).sum())
    return float(np.abs(array).max(initial=0))


def tactic_error(got: np.ndarray, wanted: np.ndarray) -> float:
    """Returns the error of a tactic's result, to be held against `tactic_tolerance`."""
    if wanted.dtype in INT8_TYPES:  # an accumulator next to a tie may round either way
        got = np.where(np.abs(got.astype("i2") - wanted) <= 1, wanted, got)
    return relative_error(got, wanted, ErrorNorm.L2, min_magnitude=1e-15)


def tactic_tolerance(precision: str, result: DType) -> float:
    return TACTIC_TOLERANCE[precision] + STORAGE_TOLERANCE.get(result, 0)
