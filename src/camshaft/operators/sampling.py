"""Operators that read an image at places that come from data."""

import functools
import itertools
from collections.abc import Sequence

from camshaft.errors import UnsupportedError
from camshaft.graph.compose import generate, reduce
from camshaft.graph.extents import Extent, Shape
from camshaft.graph.scalars import FLOAT32, INT64, Scalar, apply, checked, every, lift, select
from camshaft.graph.tensor import Tensor
from camshaft.operators.elementwise import clamp
from camshaft.operators.registry import Node, operator
from camshaft.operators.resize import cubic_weight

Tap = tuple[Scalar, Scalar]  # a whole position as a float, and its weight


def _blend(x: Tensor, lead: Sequence[Extent | Scalar], taps: Sequence[Sequence[Tap]]) -> Scalar:
    """Whatever a position is, even a NaN, nothing outside the image is read."""
    terms = []
    for corner in itertools.product(*taps):
        value = x.padded([*lead, *(clamp(position, -1, 2**30).to(INT64) for position, _ in corner)], 0)
        terms.append(functools.reduce(Scalar.__mul__, [weight for _, weight in corner], value.to(corner[0][1].dtype)))
    return functools.reduce(Scalar.__add__, terms)


def _between(at: Scalar) -> list[Tap]:
    low = apply("floor", at)
    return [(low, 1 - (at - low)), (low + 1, at - low)]


@operator("GridSample", "com.microsoft.GridSample")
def grid_sample(
    node: Node, x: Tensor, grid: Tensor, *, mode: str = "linear", padding_mode: str = "zeros", align_corners: int = 0
) -> Tensor:
    node.same(grid.shape[-1], x.rank - 2, "the grid's last size and the number of the image's sides")
    batch = node.same(x.shape[0], grid.shape[0], "the batch sizes")

    def bordered(at: Scalar, size: Scalar) -> Scalar:
        if padding_mode == "reflection":
            low, width = (0.0, size - 1) if align_corners else (-0.5, size)
            turned = abs(at - low) - 2 * width * apply("floor", abs(at - low) / (2 * width))
            at = select(width > 0, low + apply("min", turned, 2 * width - turned), 0)
        return at if padding_mode == "zeros" else clamp(at, 0, size - 1)

    def taps(unit: Scalar, size: Scalar) -> list[Tap]:
        at = (unit + 1) / 2 * (size - 1) if align_corners else ((unit + 1) * size - 1) / 2
        if "cubic" in mode:
            places = [apply("floor", at) + offset for offset in (-1, 0, 1, 2)]
            return [
                (bordered(place, size), cubic_weight(abs(at - place), -0.75, n in (1, 2)))
                for n, place in enumerate(places)
            ]
        at = bordered(at, size)
        return [(apply("rint", at), lift(1, at.dtype))] if mode == "nearest" else _between(at)

    def element(i: Shape) -> Scalar:
        units = [grid[i[0], *i[2:], side] for side in reversed(range(x.rank - 2))]
        return _blend(x, i[:2], [taps(u, lift(size, u.dtype)) for u, size in zip(units, x.shape[2:], strict=True)]).to(
            x.dtype
        )

    if x.rank > 4 and "cubic" in mode:
        raise UnsupportedError("it is cubic in more than two dimensions")
    return generate((batch, x.shape[1], *grid.shape[1:-1]), element, x.dtype)


@operator("RoiAlign")
def roi_align(
    node: Node, x: Tensor, boxes: Tensor, samples: Tensor,
    *, output_height: int = 1, output_width: int = 1, sampling_ratio: int = 0, spatial_scale: float = 1.0,
    mode: str = "avg", coordinate_transformation_mode: str = "",
) -> Tensor:  # fmt: skip
    if mode != "avg" or sampling_ratio < 1:
        raise UnsupportedError("only an average over a fixed number of samples is supported")
    is_centred = (coordinate_transformation_mode or ("half_pixel" if node.opset >= 16 else "")) == "half_pixel"
    count = node.same(boxes.shape[0], samples.size, "the numbers of boxes and of batch indices")

    def term(i: Shape, r: Shape) -> Scalar:
        places, taps = [], []
        for side, bins, cell, step, size in zip(
            (1, 0), (output_height, output_width), i[2:], r, x.shape[2:], strict=True
        ):
            start, end = (boxes[i[0], side + k].to(FLOAT32) * spatial_scale - 0.5 * is_centred for k in (0, 2))
            width = (end - start if is_centred else apply("max", end - start, 1)) / bins
            at = start + lift(cell, FLOAT32) * width + (lift(step, FLOAT32) + 0.5) * width / sampling_ratio
            places.append((at >= -1) & (at <= size))
            taps.append(_between(clamp(at, 0, size - 1)))
        return (
            select(every(places), _blend(x, [checked(samples[i[0],], x.shape[0]), i[1]], taps), 0) / sampling_ratio**2
        )

    return reduce((count, x.shape[1], output_height, output_width), [sampling_ratio] * 2, "add", term, x.dtype)
