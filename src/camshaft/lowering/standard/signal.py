"""Operators of signal processing: Fourier transforms, frames and mel filters."""

import math
from collections.abc import Callable

import numpy as np

from camshaft.errors import UnsupportedError
from camshaft.ir.compose import cast, constant, generate, narrow, reshape, transpose, view
from camshaft.ir.extents import Extent, Shape, at_most, minimum, product
from camshaft.ir.indexing import axes
from camshaft.ir.scalars import FALSE, INT64, Scalar, lift, select, within
from camshaft.ir.tensor import Tensor
from camshaft.lowering.operands import dimension, dimensions_of, integers_of, scalar_of
from camshaft.lowering.registry import Node, operator
from camshaft.lowering.standard.fourier import fourier
from camshaft.lowering.types import dtype_of

LONGEST_SYMBOLIC = 2048  # such a length has no known factors, so its cost is quadratic
RESIDUE = 2.0**-60  # relative to a sample


def _transformed(node: Node, x: Tensor, length: Extent, inverse: int, onesided: int) -> Tensor:
    """The DFT along the last dimension but one. The last holds a real part and perhaps an imaginary one."""
    if not isinstance(length, int) and not at_most(length, LONGEST_SYMBOLIC):
        raise UnsupportedError(f"its length is not fixed, nor bounded by shapes= to at most {LONGEST_SYMBOLIC}")
    node.require(length - 1, "its length is {}", length)
    node.either(x.shape[-1], 1, 2, "the number of parts in a number")
    is_real = inverse and onesided  # the input is half of a spectrum, whose other half mirrors it
    half = length // 2 + 1
    x = narrow(x, x.rank - 2, 0, minimum(half if is_real else length, x.shape[-2]))
    *lead, points, parts = x.shape
    bins, sides = (length, 1) if is_real else (half if onesided else length, 2)

    def weighted(i: Shape) -> Scalar:
        has_mirror = within([i[-2] - 1], [(length - 1) // 2]) if is_real else FALSE
        return select(has_mirror, 2 * x[i], x[i]) / length

    signals = reshape(generate(x.shape, weighted, x.dtype) if inverse else x, (product(lead), points, parts))
    return reshape(fourier(signals, length, 1 if inverse else -1, bins, sides), (*lead, bins, sides))


@operator("DFT")
def dft(
    node: Node,
    x: Tensor,
    length: Tensor | None = None,
    axis: Tensor | int | None = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
) -> Tensor:
    chosen = (1 if node.opset < 20 else -2) if axis is None else axis
    at = dimensions_of(chosen, x.rank)[0] if isinstance(chosen, Tensor) else dimension(chosen, x.rank)
    order = list(range(x.rank))
    order[at], order[-2] = order[-2], order[at]
    (count,) = node.sizes(length or [2 * x.shape[at] - 2 if inverse and onesided else x.shape[at]])
    return transpose(_transformed(node, transpose(x, order), count, inverse, onesided), order)


@operator("STFT")
def stft(
    node: Node,
    x: Tensor,
    step: Tensor,
    window: Tensor | None = None,
    length: Tensor | None = None,
    *,
    onesided: int = 1,
) -> Tensor:
    x = reshape(x, (*x.shape, 1)) if x.rank == 2 else x
    (hop,) = integers_of(step, "step")
    node.require(hop - 1, "its step is {}", hop)
    (count,) = node.sizes(length or (window.shape if window else ()))
    node.require(x.shape[1] - count, "its signal of {} samples is shorter than a frame", x.shape[1])
    shape = (x.shape[0], (x.shape[1] - count) // hop + 1, count, x.shape[2])
    node.scope.window_outputs.append(shape[1])
    sample, frame, point, part = axes(shape)
    frames = view(x, shape, (sample, frame * hop + point, part))
    if not window:
        return _transformed(node, frames, count, 0, onesided)
    frames = node.map(Scalar.__mul__, frames, reshape(cast(window, x.dtype), (window.size, 1)))
    return _off_the_origin(_transformed(node, frames, count, 0, onesided), lambda i: x[i[0], i[1] * hop, 0])


def _off_the_origin(spectrum: Tensor, sample_of_frame: Callable[[Shape], Scalar]) -> Tensor:
    """Replaces a real part that has cancelled to 0 by far less than a rounding error, unless its frame is silent.

    Exporters write a phase as `Atan(imaginary / real)`. On a constant frame, only rounding errors keep that from NaN.
    """

    def element(i: Shape) -> Scalar:
        has_cancelled = spectrum[i].equals(0) & lift(i[3], INT64).equals(0)
        return select(has_cancelled, abs(sample_of_frame(i)) * RESIDUE, spectrum[i])

    return generate(spectrum.shape, element, spectrum.dtype)


@operator("MelWeightMatrix")
def mel_filters(node: Node, *inputs: Tensor, output_datatype: int = 1) -> Tensor:
    """The mel filter bank: triangles whose corners lie on whole bins, evenly spaced in mels."""
    if any(x.array is None for x in inputs):
        raise UnsupportedError("its inputs must be constants")
    count, length, rate, *edges = (scalar_of(x).value for x in inputs)
    if not 0 <= count * length <= 1 << 26:
        raise UnsupportedError("it is very large")
    lowest, highest = (2595 * math.log10(1 + hertz / 700) for hertz in edges)
    mels = np.linspace(lowest, highest, count + 2, endpoint=False)
    corners = (length + 1) * 700 * (10 ** (mels / 2595) - 1) // rate
    bins = np.arange(length // 2 + 1)[:, None]
    low = corners[:-2]
    peak = corners[1:-1]
    high = corners[2:]
    slopes = np.where(bins < peak, (bins - low) / np.maximum(peak - low, 1), (high - bins) / np.maximum(high - peak, 1))
    return constant(np.where(bins == peak, 1, np.maximum(slopes, 0)), dtype_of(output_datatype))
