"""Operators that read an image at places that come from data."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

from camshaft.errors import UnsupportedError
from camshaft.graph.compose import generate, reduce, reshape
from camshaft.graph.extents import Extent, Shape, minimum, product
from camshaft.graph.indexing import unflatten
from camshaft.graph.scalars import FLOAT32, INT64, TRUE, Scalar, apply, checked, lift, select
from camshaft.graph.tensor import Tensor
from camshaft.operators.elementwise import clamp
from camshaft.operators.registry import Node, operator
from camshaft.operators.resize import cubic_weight
from camshaft.operators.windows import conv, slides

MOST_SAMPLES = 4096  # along one bin of a box
Tap = tuple[Scalar, Scalar]  # a whole position as a float, and its weight


def _corners(x: Tensor, lead: Sequence[Extent | Scalar], taps: Sequence[Sequence[Tap]]) -> list[Scalar]:
    """Whatever a position is, even a NaN, nothing outside the image is read."""
    terms = []
    for corner in itertools.product(*taps):
        value = x.padded([*lead, *(clamp(position, -1, 2**30).to(INT64) for position, _ in corner)], 0)
        terms.append(functools.reduce(Scalar.__mul__, [weight for _, weight in corner], value.to(corner[0][1].dtype)))
    return terms


def _blend(x: Tensor, lead: Sequence[Extent | Scalar], taps: Sequence[Sequence[Tap]]) -> Scalar:
    return functools.reduce(Scalar.__add__, _corners(x, lead, taps))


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
    """With no sampling ratio, a box has as many samples as it needs, and the most of all boxes is read back."""
    is_centred = (coordinate_transformation_mode or ("half_pixel" if node.opset >= 16 else "")) == "half_pixel"
    count = node.same(boxes.shape[0], samples.size, "the numbers of boxes and of batch indices")
    node.same(boxes.shape[1], 4, "the numbers in a box and 4")
    node.require(x.shape[0] - minimum(count, 1), "it has boxes but no image")
    bins = (output_height, output_width)

    def grid(box: Extent, side: int) -> tuple[Scalar, Scalar, Scalar]:
        """Where the box starts, the length of a bin, and the samples along it."""
        start, end = (boxes[box, 1 - side + k].to(FLOAT32) * spatial_scale - 0.5 * is_centred for k in (0, 2))
        length = (end - start if is_centred else apply("max", end - start, 1)) / bins[side]
        needed = select(length > 0, apply("min", apply("ceil", length), MOST_SAMPLES), 0)
        return start, length, lift(sampling_ratio, FLOAT32) if sampling_ratio > 0 else needed

    def term(i: Shape, r: Shape) -> Scalar:
        is_sample, is_inside, taps, area = TRUE, TRUE, [], lift(1, FLOAT32)
        for side, size in enumerate(x.shape[2:]):
            (start, length, steps), step = grid(i[0], side), lift(r[side], FLOAT32)
            at = start + lift(i[2 + side], FLOAT32) * length + (step + 0.5) * length / steps
            is_sample &= TRUE if sampling_ratio > 0 else step < steps
            is_inside &= (at >= -1) & (at <= size)
            taps.append(_between(clamp(at, 0, size - 1)))
            area *= steps
        corners = _corners(x, [checked(samples[i[0],], x.shape[0]), i[1]], taps)
        if mode == "avg":
            return select(is_sample & is_inside, functools.reduce(Scalar.__add__, corners) / area, 0)
        largest = select(is_inside, functools.reduce(functools.partial(apply, "max"), corners), 0)
        return select(is_sample, largest, select(area > 0, lift(-math.inf, FLOAT32), 0))

    window: list[Extent] = [sampling_ratio] * 2
    if sampling_ratio < 1:
        needs = generate((count, 2), lambda i: select(lift(i[1], INT64) < 1, *(grid(i[0], s)[2] for s in (0, 1))))
        most = reduce([2], [count], "max", lambda i, r: needs[r[0], i[0]].to(INT64))
        window = node.sizes(generate([2], lambda i: apply("max", most[i], 1)))
    return reduce((count, x.shape[1], *bins), window, "add" if mode == "avg" else "max", term, x.dtype)


@operator("DeformConv")
def deformed_conv(
    node: Node, x: Tensor, weights: Tensor, offsets: Tensor, bias: Tensor | None = None, mask: Tensor | None = None,
    *, group: int = 1, offset_group: int = 1, **window: Any,
) -> Tensor:  # fmt: skip
    """What each tap sees becomes a channel, for a convolution with a window of one."""
    window["kernel_shape"] = kernel = weights.shape[2:]
    path, taps = slides(node, x, **window), product(kernel)
    batch, channels, *_ = x.shape
    stops = [slide.stops for slide in path]
    node.same(channels // offset_group * offset_group, channels, "the channels and a multiple of the offsets' groups")
    for table, count in (offsets, len(path)), (mask, 1):
        expected = (batch, offset_group * taps * count, *stops)
        for size, needed in zip(table.shape, expected, strict=True) if table else ():
            node.same(size, needed, "a size of its offsets or its mask and the size that it needs")

    def element(i: Shape) -> Scalar:
        sample, channel, tap, *stop = i
        number = channel // (channels // offset_group) * taps + tap
        places = [
            offsets[sample, number * len(path) + side, *stop] + slide.position(stop[side], step)
            for side, (slide, step) in enumerate(zip(path, unflatten(tap, kernel), strict=True))
        ]
        seen = _blend(x, (sample, channel), list(map(_between, places)))
        return seen * mask[sample, number, *stop] if mask else seen

    columns = reshape(generate((batch, channels, taps, *stops), element, x.dtype), (batch, channels * taps, *stops))
    filters = reshape(weights, (weights.shape[0], weights.shape[1] * taps, *[1] * len(path)))
    return conv(node, columns, filters, bias, group=group)
