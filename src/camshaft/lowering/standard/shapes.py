"""Operators that create tensors, measure them or rearrange their elements."""

import functools
import itertools
import math
from typing import Any

import numpy as np

from camshaft.errors import ModelError, UnsupportedError
from camshaft.ir import compose
from camshaft.ir.compose import constant, from_elements, generate, known_extents, narrow, view
from camshaft.ir.extents import LARGEST_SIZE, Extent, at_most, ceil_divide, maximum, minimum, product, total
from camshaft.ir.indexing import axes, is_static, replaced
from camshaft.ir.scalars import FLOAT64, INT64, Scalar, apply, lift, select
from camshaft.ir.tensor import Tensor
from camshaft.lowering.limits import check_rank
from camshaft.lowering.operands import Integers, dimension, dimensions_of, elements_of, integers_of, scalar_of
from camshaft.lowering.ranks.open_rank import OpenRank
from camshaft.lowering.registry import Node, operator
from camshaft.lowering.types import dtype_of

NO_END = (2**31 - 1, 2**63 - 1)  # as ONNX Runtime reads them, also of a slice that runs backwards


@operator("Constant")
def constant_value(node: Node, **attributes: Any) -> Tensor:
    ((kind, value),) = attributes.items()
    if isinstance(value, Tensor):
        return value
    if not kind.startswith(("value_int", "value_float")):
        raise UnsupportedError(f"a {kind} is not supported")
    return constant(value, np.dtype("i8" if "int" in kind else "f4"))


@operator("ConstantOfShape")
def constant_of_shape(node: Node, shape: Tensor, *, value: Tensor | None = None) -> Tensor:
    fill = value or constant(np.float32(0))
    sizes = node.sizes(shape)
    node.require(minimum(0, *sizes), "a size is negative")
    return generate(sizes, lambda _: scalar_of(fill), fill.dtype)


@operator("EyeLike")
def eye_like(node: Node, x: Tensor, *, dtype: int | None = None, k: int = 0) -> Tensor:
    kind = x.dtype if dtype is None else dtype_of(dtype)
    return generate(x.shape, lambda i: lift(i[1] - i[0], INT64).equals(k).to(kind), kind)


@operator("Range")
def number_range(node: Node, start: Tensor, limit: Tensor, delta: Tensor, *, stash_type: int = 1) -> Tensor:
    first, step = scalar_of(start), scalar_of(delta)
    if step.op == "literal" and step.value == 0:
        raise ModelError("its step is 0")
    low, high, stride = map(_whole_number, (start, limit, delta))
    if low is not None and high is not None and isinstance(stride, int):
        count = maximum(ceil_divide(high - low if stride > 0 else low - high, abs(stride)), 0)
    else:
        count = node.size(_range_length(first, scalar_of(limit), step))
    return generate([count], lambda i: first + lift(i[0], first.dtype) * step, start.dtype)


def _range_length(first: Scalar, limit: Scalar, step: Scalar) -> Scalar:
    """The number of elements in a Range. It is -1, which no size may be, for a step of 0, a NaN or an infinity."""
    distance = limit.to(FLOAT64) - first.to(FLOAT64)
    if first.dtype == INT64:  # floats cannot tell large neighbours apart, and integers wrap over a large distance
        distance = select(abs(distance) < 2.0**62, (limit - first).to(FLOAT64), distance)
    steps = apply("ceil", distance / step.to(FLOAT64))
    return select(abs(steps) < math.inf, apply("min", apply("max", steps, 0), 2.0**62), -1)


def _whole_number(x: Tensor) -> Extent | None:
    found = known_extents(x) if x.array is None or x.array.item() % 1 == 0 else None
    return found[0] if found else None


@operator("Shape")
def shape_of(node: Node, x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    return from_elements(x.shape[start:end], (len(x.shape[start:end]),))


@operator("Size")
def size_of(node: Node, x: Tensor) -> Tensor:
    return from_elements([x.size], ())


@operator("Reshape")
def reshape(node: Node, x: Tensor, shape: Integers, *, allowzero: int = 0) -> Tensor:
    if isinstance(shape, Tensor) and known_extents(shape) is None:
        shape = _resolved(node, x, node.short_list(shape), allowzero)
    asked = node.sizes(shape)
    new = [x.shape[at] if extent == 0 and not allowzero else extent for at, extent in enumerate(asked)]
    given = [extent for extent in new if extent != -1]
    if len(given) < len(new) - 1 or any(at_most(extent, -1) for extent in given):
        raise ModelError(f"{asked} is not a valid shape")
    if -1 in new:
        what = f"for the new shape {asked}, the number of elements in {list(x.shape)}"
        new[new.index(-1)] = node.quotient(x.size, product(given), what)
    else:
        node.same(x.size, product(new), f"the numbers of elements in {list(x.shape)} and in the new shape {asked}")
    return compose.reshape(x, new)


def _resolved(node: Node, x: Tensor, shape: Tensor, allowzero: int) -> list[Extent]:
    """Reads back a shape that depends on data, with its 0 and -1 already resolved."""
    check_rank(*integers_of([shape.size], "rank"))
    asked = elements_of(shape)
    kept = [select(n.equals(0), x.shape[at], n) if not allowzero and at < x.rank else n for at, n in enumerate(asked)]
    rest = functools.reduce(Scalar.__mul__, [select(n < 0, 1, n) for n in kept], lift(1, INT64))
    negatives = sum(((n < 0).to(INT64) for n in kept), lift(0, INT64))
    inferred = select(negatives > 1, -1, lift(x.size, INT64) / rest)
    return [node.size(n if n.extent is not None else select(n.equals(-1), inferred, n)) for n in kept]


@operator("Flatten")
def flatten(node: Node, x: Tensor, *, axis: int = 1) -> Tensor:
    return compose.reshape(x, [product(x.shape[:axis]), product(x.shape[axis:])])


@operator("Squeeze")
def squeeze(node: Node, x: Tensor, axes: Integers | None = None) -> Tensor | list[Tensor | OpenRank]:
    dropped = dimensions_of(axes, x.rank) if axes is not None else []
    if not dropped:
        return [OpenRank(x, tuple(extent - 1 for extent in x.shape)).given(node.assumed)]
    for at in dropped:
        node.same(x.shape[at], 1, "a squeezed size and 1")
        x = narrow(x, at, 0, 1)
    return compose.reshape(x, [extent for at, extent in enumerate(x.shape) if at not in dropped])


@operator("Unsqueeze")
def unsqueeze(node: Node, x: Tensor, axes: Integers) -> Tensor:
    rank = x.rank + len(integers_of(axes, "list of axes"))
    added, old = dimensions_of(axes, rank), iter(x.shape)
    if len(set(added)) < len(added):
        raise ModelError("it names an axis twice")
    return compose.reshape(x, [1 if at in added else next(old) for at in range(rank)])


@operator("Transpose")
def transpose(node: Node, x: Tensor, *, perm: list[int] | None = None) -> Tensor:
    order = list(reversed(range(x.rank))) if perm is None else dimensions_of(perm, x.rank)
    if sorted(order) != list(range(x.rank)):
        raise ModelError(f"{perm} is not an order of {x.rank} dimensions")
    return compose.transpose(x, order)


def from_channels_last(x: Tensor) -> Tensor:
    return compose.transpose(x, (0, x.rank - 1, *range(1, x.rank - 1)))


def to_channels_last(x: Tensor) -> Tensor:
    return compose.transpose(x, (0, *range(2, x.rank), 1))


@operator("Expand")
def expand(node: Node, x: Tensor, shape: Tensor) -> Tensor:
    sizes = node.sizes(shape)
    node.require(minimum(0, *sizes), "a size is negative")
    return compose.expand(x, node.broadcast(x.shape, tuple(sizes)))


@operator("Tile")
def tile(node: Node, x: Tensor, repeats: Tensor) -> Tensor:
    counts = node.sizes(repeats)
    node.require(minimum(0, *counts), "a number of repeats is negative")
    shape = [extent * count for extent, count in zip(x.shape, counts, strict=True)]
    return view(x, shape, [at % extent if extent != 0 else 0 for at, extent in zip(axes(shape), x.shape, strict=True)])


@operator("Concat")
def concat(node: Node, *parts: Tensor, axis: int) -> Tensor:
    at = dimension(axis, parts[0].rank)
    filled = [part for part in parts if part.shape[at] != 0] or [parts[0]]
    shape = filled[0].shape
    for part in filled[1:]:
        pairs = zip(replaced(shape, at, 0), replaced(part.shape, at, 0), strict=True)
        shape = tuple(node.same(a, b, "the sizes beside the joined axis") for a, b in pairs)
    shapes = [replaced(shape, at, part.shape[at]) for part in filled]
    return compose.concat([view(part, s, axes(s)) for part, s in zip(filled, shapes, strict=True)], at)


@operator("Split")
def split(node: Node, x: Tensor, split: Integers | None = None, *, axis: int = 0, num_outputs: int = 0) -> list[Tensor]:
    at, count = dimension(axis, x.rank), len(node.wanted)
    sizes = [] if split is None else node.sizes(split)
    if not sizes:
        each = ceil_divide(x.shape[at], count)
        sizes = [each] * (count - 1) + [x.shape[at] - each * (count - 1)]
    for size in dict.fromkeys(sizes):
        node.require(size, "a part would have a negative size")
    node.same(total(sizes), x.shape[at], "the sum of the parts and the size of the axis")
    starts = itertools.accumulate(sizes, initial=0)
    return [narrow(x, at, start, size) for start, size in zip(starts, sizes, strict=False)]


@operator("Slice")
def slice_(
    node: Node, x: Tensor, starts: Integers, ends: Integers, axes: Integers | None = None, steps: Integers | None = None
) -> Tensor:
    firsts = node.sizes(starts, signed=True)
    lasts = node.sizes(ends, signed=True)
    chosen = range(len(firsts)) if axes is None else dimensions_of(axes, x.rank)
    strides = [1] * len(firsts) if steps is None else integers_of(steps, "step")
    for at, start, end, step in zip(chosen, firsts, lasts, strides, strict=True):
        size = x.shape[at]
        if not is_static([start, end]):  # those that are read back saturate there
            node.require(LARGEST_SIZE - size, "it slices {} elements, more than a dimension can have", size)
        if step > 0:
            start, end = (_clamped(position, size, 0, size) for position in (start, end))
        elif step < 0:
            end = -size - 1 if end in NO_END else end
            start = _clamped(start, size, 0, size - 1)
            end = _clamped(end, size, -1, size - 1)
        else:
            raise ModelError("its step is 0")
        count = maximum(ceil_divide(end - start if step > 0 else start - end, abs(step)), 0)
        x = narrow(x, at, node.simplified(start), node.simplified(count), step)
    return x


def flipped(x: Tensor, at: int) -> Tensor:
    return narrow(x, at, x.shape[at] - 1, x.shape[at], -1)


def _clamped(position: Extent, size: Extent, low: int, high: Extent) -> Extent:
    """Clamps a slice's start or end. Negative positions count from the end."""
    is_negative = 1 if at_most(position, -1) else minimum(maximum(-position, 0), 1)
    return minimum(maximum(position + size * is_negative, low), high)


@operator("DepthToSpace")
def depth_to_space(node: Node, x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    n, c, h, w = x.shape
    b = blocksize
    depth = node.quotient(c, b * b, "the number of channels")
    parts, order = ((b, b, depth), (0, 3, 4, 1, 5, 2)) if mode == "DCR" else ((depth, b, b), (0, 1, 4, 2, 5, 3))
    blocks = compose.transpose(compose.reshape(x, (n, *parts, h, w)), order)
    return compose.reshape(blocks, (n, depth, h * b, w * b))


@operator("SpaceToDepth")
def space_to_depth(node: Node, x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    n, c, h, w = x.shape
    b = blocksize
    rows = node.quotient(h, b, "the height")
    columns = node.quotient(w, b, "the width")
    order = (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)
    blocks = compose.transpose(compose.reshape(x, (n, c, rows, b, columns, b)), order)
    return compose.reshape(blocks, (n, c * b * b, rows, columns))
