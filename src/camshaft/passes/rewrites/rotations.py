"""Recognises a rotary embedding of a GEMM's result by what it reads, however an exporter has written it."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from camshaft.ir import compose
from camshaft.ir.extents import Atom, Extent, Shape, at_most, evaluate, maximum, product
from camshaft.ir.indexing import affine, axes, axis, bind, flatten, replaced, unflatten
from camshaft.ir.primitives import Concat, Map, View
from camshaft.ir.scalars import FLOAT32, INT64, Scalar, accumulator, lift, rewrite, select, substitute, walk
from camshaft.ir.tensor import Tensor
from camshaft.passes.rewrites.gates import is_dense

HEAD_SIZES = (16, 32, 64, 128)  # for which one thread of an MMA holds both elements of a pair, and one tile a head
OWN, PARTNER = accumulator(0), accumulator(1)  # stand for the GEMM's finished results in the two columns of a pair


@dataclass(frozen=True)
class Rotation:
    """Some heads of a GEMM's result, in which each element is mixed with the one that is half a head away."""

    gemm: Tensor
    head_size: int
    columns: range
    body: Scalar  # at the GEMM's coordinates
    index: Shape  # where each rotated element lies in the GEMM's result
    parts: tuple[Tensor, ...]  # the maps and views that read the GEMM


def rotation_in(tensor: Tensor, opt_sizes: Mapping[int, int]) -> Rotation | None:
    """The rotation that a map is, or a concatenation: of the halves of a head, or of class tokens and the others."""
    size, here = tensor.shape[-1] if tensor.rank else None, axes(tensor.shape)
    if not isinstance(tensor.op, Map | Concat) or not isinstance(size, int) or size not in HEAD_SIZES:
        return None
    prefix, rest = _without_prefix(tensor)
    half, maps = size // 2, _maps_of(rest, size)
    gemm = next(filter(is_dense, maps[0].inputs), None) if maps else None
    if not gemm or gemm.dtype != tensor.dtype or gemm.shape[-1] % size != 0:
        return None

    r, lead = axis("r", half), replaced(here, -2, here[-2] - prefix.shape[-2])[:-1] if prefix else here[:-1]
    low = compose.element_of(maps[0], (*lead, r))
    high = compose.element_of(maps[-1], (*lead, maps[-1].shape[-1] - half + r))
    if not (pair := _pair_in(low, gemm, half)) or _pair_in(high, gemm, half) != pair:
        return None
    index = tuple(substitute(arg, bind([r], here[-1:])).value for arg in pair[0].args)
    columns, at = _inverse(index, tensor.shape, gemm.shape, opt_sizes) or (range(0), {})
    if not columns or columns.start % size:
        return None

    low = rewrite(low, {pair[0]: OWN, pair[1]: PARTNER}.get)
    high = rewrite(_on_first_halves(high, r, half), {pair[0]: PARTNER, pair[1]: OWN}.get)
    rotated = select(lift(here[-1] // half, INT64) < 1, low, high)
    if not (body := _behind_prefix(rotated, prefix, gemm[index], here) if prefix else rotated):
        return None
    body = substitute(substitute(body, bind([r], [here[-1] % half])), at)
    return Rotation(gemm, size, columns, body, index, (prefix, *maps) if prefix else maps)


def _without_prefix(tensor: Tensor) -> tuple[Tensor | None, Tensor]:
    """The first tokens, if they are concatenated with the others, and those others."""
    op = tensor.op
    if not isinstance(op, Concat) or (op.axis, len(op.parts)) != (tensor.rank - 2, 2):
        return None, tensor
    prefix, rest = op.parts
    return (prefix, rest) if at_most(1, rest.shape[-2]) else (None, tensor)


def _maps_of(tensor: Tensor, size: int) -> tuple[Tensor, ...]:
    """The one map that computes the tensor, or the two that each compute half of a head."""
    op = tensor.op
    is_in_halves = isinstance(op, Concat) and [part.shape[-1] for part in op.parts] == [size // 2] * 2
    maps = op.parts if isinstance(op, Concat) and is_in_halves else (tensor,)
    return maps if all(isinstance(each.op, Map) for each in maps) else ()


def _behind_prefix(rotated: Scalar, prefix: Tensor, own: Scalar, here: Shape) -> Scalar | None:
    """The expression for all tokens, if the first need only their own elements. Those get the tables' first row."""
    row, count = here[-2], prefix.shape[-2]
    element = rewrite(compose.element_of(prefix, here), {own: OWN}.get)
    if not isinstance(prefix.op, Map | View) or any(node.is_load for node in walk(element)):
        return None
    return select(lift(row, INT64) < count, element, substitute(rotated, bind([row], [maximum(row, count)])))


def _pair_in(element: Scalar, gemm: Tensor, distance: int) -> tuple[Scalar, Scalar] | None:
    """The element's loads of the GEMM, if they are two floats of one row that lie so far apart."""
    reads = {node for node in walk(element) if node.is_load and node.value is gemm}
    positions = [load.position for load in reads if load.position and load.dtype == FLOAT32]
    pairs = ((gemm[at], gemm[replaced(at, -1, at[-1] + distance)]) for at in positions)
    return next((pair for pair in pairs if set(pair) == reads), None)


def _on_first_halves(element: Scalar, r: Extent, half: int) -> Scalar:
    """Tables of sines and cosines repeat their first half. Reading only that saves half of the loads."""

    def earlier(node: Scalar) -> Scalar | None:
        at = node.position if node.op == "load" and node.value.array is not None else None
        if not at or at[-1] != r + half or node.value.shape[-1] != 2 * half:
            return None
        table = node.value.array
        return node.value[replaced(at, -1, r)] if np.array_equal(table[..., :half], table[..., half:]) else None

    return rewrite(element, earlier)


def _inverse(
    index: Shape, shape: Shape, whole: Shape, opt_sizes: Mapping[int, int]
) -> tuple[range, dict[Atom, Extent]] | None:
    """The columns that a view at `index` covers, and its coordinates at each of the source's.

    The view must rearrange all rows of some neighbouring columns, heads last. Other columns get valid coordinates too.
    """
    here, at, columns = axes(shape), dict[Atom, Extent](), range(0)
    for dimension, (position, own, length) in enumerate(zip(index, axes(whole), whole, strict=True)):
        start, strides = affine(position, here) or (None, ())
        used = [d for d, stride in enumerate(strides) if stride != 0]
        used.sort(key=lambda d: -evaluate(strides[d], opt_sizes))
        parts, lengths = tuple(here[d] for d in used), tuple(shape[d] for d in used)
        count = product(lengths)
        if not isinstance(start, int) or position != start + flatten(parts, lengths):
            return None
        if dimension == len(whole) - 1 and isinstance(count, int) and parts[-1:] == here[-1:]:
            columns, own = range(start, start + count), (own - start) % count
        elif (start, count) != (0, length):
            return None
        at |= bind(parts, unflatten(own, lengths))
    is_one_to_one = len(at) == len(bind(here, here)) and product(shape) == product(whole[:-1]) * len(columns)
    return (columns, at) if columns and is_one_to_one else None
