"""Operators that select elements by position: gathers, padding and masks."""

from typing import Any

from camshaft.errors import UnsupportedError
from camshaft.ir.compose import constant, generate, known_extents, peel_view, view
from camshaft.ir.extents import LARGEST_SIZE, Extent, Shape, at_most, maximum, minimum
from camshaft.ir.indexing import axes as coordinates
from camshaft.ir.scalars import INT32, INT64, Scalar, checked, lift, select
from camshaft.ir.tensor import Tensor
from camshaft.lowering.operands import Integers, dimension, dimensions_of, scalar_of
from camshaft.lowering.registry import Node, operator

OUT_OF_RANGE = "index {} is out of range for a dimension of {}"


def checked_index(node: Node, indices: Tensor, at: Shape, size: Extent) -> Scalar:
    """An element of `indices` as a bounds-checked position. Negative ones count from the end."""
    may_pick_none = not at_most(1, indices.size)  # or else later nodes rely on the guard
    node.require(size - minimum(indices.size, 1), "it picks from an empty tensor", may_wait=may_pick_none)
    if valid := _valid_positions(indices, size):
        return valid[at].to(INT64)
    position = indices[at].to(INT64)
    return checked(select(position < 0, position + size, position), size)


def _valid_positions(indices: Tensor, size: Extent) -> Tensor | None:
    """Constant indices that are all in range, such as relative positions, in a form that no call need check."""
    table, apply_view = peel_view(indices)
    if table.array is None or not isinstance(size, int) or size not in range(1, 2**31):
        return None
    is_valid = -size <= table.array.min(initial=0) and table.array.max(initial=0) < size
    return apply_view(constant(table.array % size, INT32)) if is_valid else None


@operator("Gather")
def gather(node: Node, x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    at = dimension(axis, x.rank)
    shape = x.shape[:at] + indices.shape + x.shape[at + 1 :]
    after = at + indices.rank
    known = known_extents(indices) if indices.size == 1 else None
    if known and (at_most(0, known[0]) or at_most(known[0], -1)):
        position = known[0] if at_most(0, known[0]) else known[0] + x.shape[at]
        node.require(minimum(position, x.shape[at] - 1 - position), OUT_OF_RANGE, known[0], x.shape[at])
        index = coordinates(shape)
        return view(x, shape, (*index[:at], position, *index[after:]))

    def element(i: Shape) -> Scalar:
        return x[*i[:at], checked_index(node, indices, i[at:after], x.shape[at]), *i[after:]]

    return generate(shape, element, x.dtype)


@operator("GatherElements")
def gather_elements(node: Node, x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    at = dimension(axis, x.rank)
    for other in set(range(x.rank)) - {at}:
        node.require(x.shape[other] - indices.shape[other], "its indices are larger than its data")

    def element(i: Shape) -> Scalar:
        return x[*i[:at], checked_index(node, indices, i, x.shape[at]), *i[at + 1 :]]

    return generate(indices.shape, element, x.dtype)


@operator("GatherND")
def gather_nd(node: Node, x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    *lead, depth = indices.shape
    if not isinstance(depth, int):
        raise UnsupportedError("the last dimension of its indices must be fixed")
    for data_size, index_size in zip(x.shape[:batch_dims], lead, strict=False):
        node.same(data_size, index_size, "the batch sizes")

    def element(i: Shape) -> Scalar:
        gathered = [checked_index(node, indices, (*i[: len(lead)], d), x.shape[batch_dims + d]) for d in range(depth)]
        return x[*i[:batch_dims], *gathered, *i[len(lead) :]]

    return generate((*lead, *x.shape[batch_dims + depth :]), element, x.dtype)


@operator("Pad")
def pad(
    node: Node, x: Tensor, pads: Integers, value: Any = None, axes: Integers | None = None, *, mode: str = "constant"
) -> Tensor:
    amounts = node.sizes(pads, signed=True)
    for amount in (each for each in amounts if not isinstance(each, int)):  # those that are read back saturate
        node.require(LARGEST_SIZE - 1 - maximum(amount, -amount), "it pads or crops more than a dimension can have")
    chosen = list(range(x.rank)) if axes is None else dimensions_of(axes, x.rank)
    before = dict(zip(chosen, amounts[: len(chosen)], strict=True))
    after = dict(zip(chosen, amounts[len(chosen) :], strict=True))
    shape = [extent + before.get(at, 0) + after.get(at, 0) for at, extent in enumerate(x.shape)]
    node.require(minimum(0, *shape), "it crops more than there is")
    index = [position - before.get(at, 0) for at, position in enumerate(coordinates(shape))]
    if mode == "constant":
        fill = 0 if value is None or (isinstance(value, Tensor) and value.size == 0) else scalar_of(value)
        return generate(shape, lambda _: x.padded(index, fill), x.dtype)
    for at in chosen:
        cut = maximum(-before[at], 0)  # cropping comes first
        size = x.shape[at] - cut - maximum(-after[at], 0)
        if not (at_most(before[at], 0) and at_most(after[at], 0)):
            node.require(size - minimum(shape[at], 1), "it pads an empty dimension")
            border = _BORDERS[mode]
            if mode == "reflect" and not isinstance(size, int):  # a symbolic period would cost a division
                widest, border = maximum(before[at], after[at]), _reflected_once
                node.require(size - 1 - widest, "it reflects {} elements of a dimension of {}", widest, size)
            index[at] = border(index[at] - cut, size) + cut
    return view(x, shape, index)


def _reflected(position: Extent, size: Extent) -> Extent:
    period = maximum(2 * size - 2, 1)
    return minimum(position % period, period - position % period)


def _reflected_once(position: Extent, size: Extent) -> Extent:
    return minimum(maximum(position, -position), 2 * size - 2 - position)


_BORDERS = {
    "edge": lambda position, size: minimum(maximum(position, 0), size - 1),
    "wrap": lambda position, size: position % size,
    "reflect": _reflected,
}


@operator("Trilu")
def triangle(node: Node, x: Tensor, k: Tensor | None = None, *, upper: int = 1) -> Tensor:
    def element(i: Shape) -> Scalar:
        diagonal = lift(i[-1] - i[-2], INT64)
        limit = 0 if k is None else scalar_of(k)
        return select(diagonal >= limit if upper else diagonal <= limit, x[i], 0)

    return generate(x.shape, element, x.dtype)


@operator("OneHot")
def one_hot(node: Node, indices: Tensor, depth: Tensor, values: Tensor, *, axis: int = -1) -> Tensor:
    at = dimension(axis, indices.rank + 1)
    (count,) = node.sizes(depth)
    node.require(count, "its depth is negative")
    node.same(values.size, 2, "the number of its values and 2")

    def element(i: Shape) -> Scalar:
        hot = indices[i[:at] + i[at + 1 :]].to(INT64)
        return select(select(hot < 0, hot + count, hot).equals(i[at]), values[1,], values[0,])

    return generate((*indices.shape[:at], count, *indices.shape[at:]), element, values.dtype)
