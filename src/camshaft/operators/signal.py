"""Fourier transforms, as products with a matrix of waves: quick for the frame lengths of audio models."""

import math

from camshaft.errors import UnsupportedError
from camshaft.graph.compose import cast, generate, reshape, transpose, view
from camshaft.graph.extents import Extent, Shape
from camshaft.graph.indexing import axes
from camshaft.graph.scalars import FLOAT64, Scalar, apply, lift
from camshaft.graph.tensor import Tensor
from camshaft.operators.linear import matmul
from camshaft.operators.registry import Node, dimension, dimensions_of, integers_of, operator
from camshaft.operators.shapes import slice_

LONGEST = 2048


def _transformed(node: Node, x: Tensor, length: int, inverse: int, onesided: int) -> Tensor:
    """Along the last dimension but one. The last has a real part and perhaps an imaginary one."""
    if length > LONGEST or (inverse and onesided):
        raise UnsupportedError(f"it is longer than {LONGEST}, or is a one-sided inverse")
    x = slice_(node, x, [0], [length], [-2])
    *lead, points, parts = x.shape
    bins: Extent = length // 2 + 1 if onesided else length

    def wave(i: Shape) -> Scalar:
        point, part, frequency, side = (lift(position, FLOAT64) for position in i)
        angle = (2 if inverse else -2) * math.pi / length * point * frequency + (part - side) * (math.pi / 2)
        return (apply("cos", angle) / (length if inverse else 1)).to(x.dtype)

    waves = reshape(generate((points, parts, bins, 2), wave, x.dtype), (points * parts, bins * 2))
    return reshape(matmul(node, reshape(x, (*lead, points * parts)), waves), (*lead, bins, 2))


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
    given = (1 if node.opset < 20 else -2) if axis is None else axis
    at = dimensions_of(given, x.rank)[0] if isinstance(given, Tensor) else dimension(given, x.rank)
    order = list(range(x.rank))
    order[at], order[-2] = order[-2], order[at]
    (count,) = integers_of(length or [x.shape[at]], "length")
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
    (hop,), (count,) = integers_of(step, "step"), integers_of(length or window.shape, "length")  # type: ignore[union-attr]
    node.require(x.shape[1] - count, "its signal of {} samples is shorter than a frame", x.shape[1])
    shape = (x.shape[0], (x.shape[1] - count) // hop + 1, count, x.shape[2])
    sample, frame, point, part = axes(shape)
    frames = view(x, shape, (sample, frame * hop + point, part))
    if window:
        frames = node.map(Scalar.__mul__, frames, reshape(cast(window, x.dtype), (window.size, 1)), dtype=x.dtype)
    return _transformed(node, frames, count, 0, onesided)
