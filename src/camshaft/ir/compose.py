"""Constructors of tensors. They fold whatever depends only on constants or on symbolic dimensions."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from camshaft.ir import evaluation, extents
from camshaft.ir.dtypes import is_float
from camshaft.ir.extents import Extent, Shape, product, total
from camshaft.ir.indexing import axes, bind, concrete, flatten, is_static, replaced, unflatten
from camshaft.ir.low_bit import LowBitConstant
from camshaft.ir.primitives import Concat, Constant, Map, Normalize, Primitive, Reduce, Reduction, Scatter, View
from camshaft.ir.scalars import INT64, DType, Scalar, Value, accumulator, apply, lift, rewrite, select, substitute, walk
from camshaft.ir.tensor import Tensor

LARGEST_SHAPE_TENSOR = 32  # elements of a tensor that is tracked symbolically, such as a shape or a list of pads
LARGEST_FOLDED_GROWTH = 1 << 20  # elements that folding may add beyond a small multiple of its inputs


def make(op: Primitive, shape: Sequence[Extent], dtype: DType) -> Tensor:
    """A tensor of the primitive, folded to a constant or to a formula where that is possible."""
    tensor = Tensor(op, tuple(shape), dtype)
    if not isinstance(op, evaluation.EVALUATED) or not is_static(shape):
        return tensor
    if _is_foldable(tensor):
        return constant(evaluation.evaluate(op, tensor.shape, dtype))
    is_symbolic = all(source.array is not None or source.is_formula for source in tensor.inputs)
    if (
        is_symbolic
        and tensor.inputs
        and isinstance(op, Map | View | Concat)
        and 0 < _count(shape) <= LARGEST_SHAPE_TENSOR
    ):
        return from_elements([element_of(tensor, index) for index in _indices(shape)], tensor.shape, dtype)
    window = op.window if isinstance(op, Reduce) else None
    is_short = window is not None and is_static(window) and 0 < _count((*shape, *window)) <= LARGEST_SHAPE_TENSOR
    if is_symbolic and is_short and dtype.kind == "i":  # such as the product of some sizes
        return from_elements([_reduced_element(tensor, index) for index in _indices(shape)], tensor.shape, dtype)
    return tensor


def _reduced_element(tensor: Tensor, index: Shape) -> Scalar:
    """One element of a small Reduce, with its reductions unrolled."""
    op, accumulated = tensor.op, dict[Scalar, Scalar]()
    assert isinstance(op, Reduce)

    def at(root: Scalar, offset: Shape) -> Scalar:
        point = bind(axes(tensor.shape) + axes(op.window, "r"), index + offset)
        return rewrite(substitute(root, point), accumulated.get)

    for number, reduction in enumerate(op.reductions):
        terms = [at(reduction.term, offset) for offset in _indices(op.window)]
        combine = functools.partial(apply, reduction.combine)
        accumulated[accumulator(number, reduction.term.dtype)] = functools.reduce(combine, terms)
    return at(op.body, (0,) * len(op.window))


def _count(shape: Sequence[Extent]) -> int:
    return extents.evaluate(product(shape), {})


def _indices(shape: Sequence[Extent]) -> list[Shape]:
    return list(itertools.product(*map(range, concrete(shape))))


def _is_foldable(tensor: Tensor) -> bool:
    op = tensor.op
    window = op.window if isinstance(op, Reduce) else ()
    if any(source.array is None for source in tensor.inputs) or not is_static(window):
        return False
    if not tensor.variables <= set(map(extents.as_atom, axes(tensor.shape) + axes(window, "r"))):
        return False
    read = sum(_count(source.shape) for source in tensor.inputs)
    return _count(tensor.shape + window) <= LARGEST_FOLDED_GROWTH + min(4 * read, read + 16 * LARGEST_FOLDED_GROWTH)


def element_of(tensor: Tensor, index: Shape) -> Scalar:
    """The expression of one element, looking through the tensor if it is a view, a concatenation or a map."""
    op, at = tensor.op, bind(axes(tensor.shape), index)
    if isinstance(op, View):
        return op.source[[extents.substitute(position, at) for position in op.index]]
    if isinstance(op, Concat):
        position = index[op.axis]
        for part in op.parts:
            if extents.at_most(position + 1, part.shape[op.axis]):
                return part[replaced(index, op.axis, position)]
            if not extents.at_most(part.shape[op.axis], position):
                break
            position -= part.shape[op.axis]
        return tensor[index]
    return substitute(op.body, at) if isinstance(op, Map) else tensor[index]


def constant(value: Any, dtype: DType | None = None) -> Tensor:
    """A constant tensor. One whose floats are all equal gets strides of 0, which turns its loads into literals."""
    array = np.asarray(value, dtype)
    if is_float(array.dtype) and array.size > 1 and any(array.strides) and _is_uniform(array):
        array = np.broadcast_to(array.flat[0], array.shape)
    return Tensor(Constant(array), array.shape, array.dtype)


def _is_uniform(array: np.ndarray) -> bool:
    bits = array.view(f"u{array.itemsize}")
    first, sample = bits.flat[0], bits.flat[:: array.size // 16 + 1]  # most weights are told apart without reading them
    return bool((sample == first).all() and bits.min() == bits.max())


def from_elements(elements: Sequence[Value], shape: Shape, dtype: DType = INT64) -> Tensor:
    """A small tensor from its elements, in row-major order."""
    values = [lift(element, dtype) for element in elements]
    if all(value.op == "literal" for value in values):
        return constant(np.array([value.value for value in values], dtype).reshape(concrete(shape)))
    position = lift(flatten(axes(shape), shape), INT64)
    body = values[-1]
    for number in reversed(range(len(values) - 1)):
        body = select(position.equals(number), values[number], body)
    return Tensor(Map(body), shape, dtype)


def known_extents(tensor: Tensor) -> list[Extent] | None:
    """The elements of an integer tensor, if they depend on nothing but symbolic dimensions."""
    if tensor.array is not None:
        return [int(value) for value in tensor.array.flat]
    if not tensor.is_formula or not is_static(tensor.shape) or _count(tensor.shape) > LARGEST_SHAPE_TENSOR:
        return None
    found = [tensor[index].to(INT64).extent for index in _indices(tensor.shape)]
    return None if None in found else [extent for extent in found if extent is not None]


def generate(shape: Sequence[Extent], element: Callable[[Shape], Scalar], dtype: DType | None = None) -> Tensor:
    """A map whose element at each index is `element(index)`."""
    body = element(axes(shape))
    return make(Map(body), shape, body.dtype if dtype is None else dtype)


def reduce(
    shape: Sequence[Extent],
    window: Sequence[Extent],
    combine: str,
    term: Callable[[Shape, Shape], Scalar],
    dtype: DType | None = None,
) -> Tensor:
    """A tensor each of whose elements combines `term(index, offset)` over every offset in the window."""
    reduction = Reduction(combine, term(axes(shape), axes(window, "r")))
    op = Reduce(accumulator(0, reduction.term.dtype), tuple(window), (reduction,))
    return make(op, shape, reduction.term.dtype if dtype is None else dtype)


def scatter(shape: Shape, window: Shape, index: Sequence[Scalar | Extent], combine: str, term: Scalar) -> Tensor:
    """A scatter of `term` to `index`, both of which are expressions of `axes(window, "r")`."""
    return Tensor(Scatter(window, tuple(lift(i, INT64) for i in index), Reduction(combine, term)), shape, term.dtype)


def updated(base: Tensor, values: Tensor, index: Callable[[Shape], Sequence[Scalar | Extent]]) -> Tensor:
    """`base` with each of the values at its own index. Where `base` is a state, it is updated in place."""
    point = axes(values.shape, "r")
    op = Scatter(values.shape, tuple(lift(i, INT64) for i in index(point)), Reduction("set", values[point]), base)
    return Tensor(op, base.shape, base.dtype)


def view(source: Tensor, shape: Sequence[Extent], index: Sequence[Extent], inverse: Shape | None = None) -> Tensor:
    """A view of `source`. Nested views collapse into one, and an identity view is the source itself."""
    is_identity = tuple(shape) == source.shape and tuple(index) == axes(shape)
    if isinstance(source.op, View) and not is_identity:
        inner, here = source.op, axes(source.shape)
        if inverse is not None and inner.inverse is not None:
            inverse = tuple(extents.substitute(i, bind(here, inner.inverse)) for i in inverse)
        else:
            inverse = None
        return view(inner.source, shape, [extents.substitute(i, bind(here, index)) for i in inner.index], inverse)
    return source if is_identity else make(View(source, tuple(index), inverse), shape, source.dtype)


def peel_view(tensor: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """The tensor behind a view, and a function that applies the same view to another tensor."""
    op = tensor.op
    if isinstance(op, View):
        return op.source, lambda other: view(other, tensor.shape, op.index, op.inverse)
    return tensor, lambda other: other


def reshape(source: Tensor, shape: Sequence[Extent]) -> Tensor:
    new = tuple(shape)
    return view(source, new, regroup(new, source.shape), regroup(source.shape, new))


def regroup(old: Shape, new: Shape) -> Shape:
    """The coordinates in `new` of an element of `old`. Shared leading and trailing dimensions keep their axes."""
    index = axes(old)
    front, back = (0, 0)
    while front < min(len(old), len(new)) and old[front] == new[front] != 0:
        front += 1
    while front + back < min(len(old), len(new)) and old[-1 - back] == new[-1 - back] != 0:
        back += 1
    middle = slice(front, len(old) - back)
    moved = unflatten(flatten(index[middle], old[middle]), new[front : len(new) - back])
    return index[:front] + moved + index[middle.stop :]


def transpose(source: Tensor, order: Sequence[int]) -> Tensor:
    shape = [source.shape[dimension] for dimension in order]
    if isinstance(source.op, LowBitConstant) and tuple(order) == (1, 0):
        return Tensor(LowBitConstant(source.op.matrix, not source.op.transposed), tuple(shape), source.dtype)
    here, there = axes(shape), axes(source.shape)
    index = [here[list(order).index(dimension)] for dimension in range(source.rank)]
    return view(source, shape, index, tuple(there[dimension] for dimension in order))


def matrix_transpose(source: Tensor) -> Tensor:
    return transpose(source, (*range(source.rank - 2), source.rank - 1, source.rank - 2))


def narrow(source: Tensor, dimension: int, start: Extent, count: Extent, step: int = 1) -> Tensor:
    """A slice of `count` elements along one dimension."""
    shape = replaced(source.shape, dimension, count)
    index = axes(shape)
    return view(source, shape, replaced(index, dimension, start + step * index[dimension]))


def broadcast_index(index: Shape, shape: Shape, full: Shape) -> Shape:
    """Where the element of `full` at `index` lies in a tensor of `shape` that broadcasts to it."""
    lead = len(full) - len(shape)
    return tuple(
        position if extent == target else position * extents.minimum(extents.maximum(extent - 1, 0), 1)
        for position, extent, target in zip(index[lead:], shape, full[lead:], strict=True)
    )


def expand(source: Tensor, shape: Shape) -> Tensor:
    if source.shape == shape[len(shape) - source.rank :] and product(shape) == source.size:
        return reshape(source, shape)
    return view(source, shape, broadcast_index(axes(shape), source.shape, shape))


def concat(parts: Sequence[Tensor], dimension: int) -> Tensor:
    kept = [part for part in parts if part.shape[dimension] != 0] or [parts[0]]
    if len(kept) == 1:
        return kept[0]
    shape = replaced(kept[0].shape, dimension, total(part.shape[dimension] for part in kept))
    return make(Concat(tuple(kept), dimension), shape, kept[0].dtype)


def cast(source: Tensor, dtype: DType) -> Tensor:
    return source if source.dtype == dtype else generate(source.shape, lambda i: source[i].to(dtype), dtype)


def unary_source(tensor: Tensor) -> Tensor | None:
    """The input of a map that is a unary function of it, with no dependence on the position."""
    if not isinstance(tensor.op, Map) or len(tensor.inputs) != 1 or tensor.inputs[0].shape != tensor.shape:
        return None
    element = tensor.inputs[0][axes(tensor.shape)]
    blank = rewrite(tensor.op.body, {element: accumulator(0, element.dtype)}.get)
    return None if any(node.is_load or node.op == "index" for node in walk(blank)) else tensor.inputs[0]


def apply_unary(unary: Tensor, value: Scalar) -> Scalar:
    """Applies the function of a map that has a `unary_source` to another value."""
    assert isinstance(unary.op, Map)
    return rewrite(unary.op.body, lambda node: value if node.is_load else None)


def softmax_of(value: Scalar, over: tuple[int, ...]) -> Normalize:
    power = apply("exp", value - accumulator(0, value.dtype))
    reductions = (Reduction("max", value), Reduction("add", power))
    return Normalize(power * (1 / accumulator(1, value.dtype)), over, reductions)
