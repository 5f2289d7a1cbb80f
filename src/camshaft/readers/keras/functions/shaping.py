"""Functions that make, cut, join and rearrange tensors."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from camshaft.errors import ModelError, UnsupportedError
from camshaft.readers.emitter import Emitter, Size, Value
from camshaft.readers.keras.functions.library import function
from camshaft.readers.keras.functions.operands import (
    alike,
    axes_of,
    axis_of,
    element_named,
    integers,
    moved,
    plain,
    tensor,
    transposed,
)

END = np.iinfo(np.int64).max
MOST_PARTS = 10_000


@function("shape")
def shape_tensor(op: Emitter, x: Any, dtype: Any = None) -> Value:
    return op.cast(op.Shape(tensor(op, x)), element_named(dtype or "int32"))


@function("ops.shape")
def shape_tuple(op: Emitter, x: Value) -> tuple[Size, ...]:
    return tuple(op.sizes(x))


@function("int_shape")
def int_shape(op: Emitter, x: Value) -> tuple[int | None, ...]:
    return x.sizes


@function("ndim", "rank")
def ndim(op: Emitter, x: Value) -> int:
    return x.rank


@function("dtype")
def dtype_name(op: Emitter, x: Value) -> str:
    return x.element.name


@function("constant")
def constant(op: Emitter, x: Any, dtype: Any = None, shape: Any = None) -> Value:
    x = tensor(op, x, None if dtype is None else element_named(dtype))
    if shape is None:
        return x
    return op.Expand(x, integers(op, shape)) if x.rank == 0 else reshape(op, x, shape)


@function("K.constant")
def real_constant(op: Emitter, x: Any, dtype: Any = None, shape: Any = None) -> Value:
    return constant(op, x, dtype or "float32", shape)


@function("fill")
def fill(op: Emitter, dims: Any, value: Any) -> Value:
    return op.Expand(tensor(op, value), integers(op, dims))


def _filled(value: int, op: Emitter, shape: Any, dtype: Any = None) -> Value:
    return op.ConstantOfShape(integers(op, shape), value=np.array([value], element_named(dtype or "float32")))


def _filled_like(value: int, op: Emitter, x: Value, dtype: Any = None) -> Value:
    return _filled(value, op, op.Shape(x), dtype or x.element)


for _value, _name in enumerate(("zeros", "ones")):
    function(_name)(functools.partial(_filled, _value))
    function(f"{_name}_like")(functools.partial(_filled_like, _value))


@function("arange")
def arange(op: Emitter, start: Any, stop: Any = None, step: Any = None, dtype: Any = None) -> Value:
    made = op.Range(*alike(op, *((0, start) if stop is None else (start, stop)), 1 if step is None else step))
    return made if dtype is None else op.cast(made, element_named(dtype))


@function("range")
def tensorflow_range(op: Emitter, start: Any, limit: Any = None, delta: Any = 1, dtype: Any = None) -> Value:
    return arange(op, start, limit, delta, dtype)


@function("reshape")
def reshape(op: Emitter, x: Any, shape: Any) -> Value:
    return op.Reshape(tensor(op, x), integers(op, shape))


@function("flatten", "ravel")
def flatten(op: Emitter, x: Value) -> Value:
    return op.Reshape(x, [-1])


@function("batch_flatten")
def batch_flatten(op: Emitter, x: Value) -> Value:
    return op.Flatten(x, axis=1)


@function("expand_dims")
def expand_dims(op: Emitter, x: Any, axis: Any = -1) -> Value:
    return op.Unsqueeze(tensor(op, x), integers(op, plain(axis)))


@function("squeeze")
def squeeze(op: Emitter, x: Value, axis: Any = None) -> Value:
    axes = [at for at, size in enumerate(x.sizes) if size == 1] if axis in (None, []) else axes_of(axis, x.rank)
    return op.Squeeze(x, axes) if axes else x


@function("transpose")
def transpose(op: Emitter, x: Any, axes: Any = None, perm: Any = None) -> Value:
    x, order = tensor(op, x), perm if axes is None else axes
    return transposed(op, x, range(x.rank)[::-1] if order is None else axes_of(order, x.rank))


@function("permute_dimensions")
def permute_dimensions(op: Emitter, x: Value, pattern: Any) -> Value:
    return transpose(op, x, pattern)


@function("swapaxes", "matrix_transpose")
def swapaxes(op: Emitter, x: Value, axis1: int = -2, axis2: int = -1) -> Value:
    order = list(range(x.rank))
    order[axis1], order[axis2] = order[axis2], order[axis1]
    return transposed(op, x, order)


@function("moveaxis")
def moveaxis(op: Emitter, x: Value, source: int, destination: int) -> Value:
    return moved(op, x, source, destination)


@function("concat", "ops.concatenate")
def concat(op: Emitter, x: Any, axis: Any = 0) -> Value:
    parts = alike(op, *x)
    return op.Concat(*parts, axis=axis_of(axis, parts[0].rank))


@function("K.concatenate")
def concatenate(op: Emitter, x: Any, axis: Any = -1) -> Value:
    return concat(op, x, axis)


@function("stack")
def stack(op: Emitter, x: Any, axis: Any = 0) -> Value:
    return concat(op, [expand_dims(op, part, axis) for part in alike(op, *x)], axis)


@function("unstack")
def unstack(op: Emitter, x: Value, num: int | None = None, axis: Any = 0) -> list[Value]:
    count = plain(op.size(x, axis_of(axis, x.rank)), "the number of parts") if num is None else num
    return [squeeze(op, part, axis) for part in split(op, x, count, axis)]


@function("split")
def split(op: Emitter, x: Value, num_or_size_splits: Any, axis: Any = 0, num: Any = None) -> list[Value]:
    sizes, axis = plain(num_or_size_splits, "the number of parts"), axis_of(axis, x.rank)
    count = sizes if isinstance(sizes, int) else len(sizes)
    if not 0 < count <= MOST_PARTS:
        raise UnsupportedError(f"it splits a tensor into {count} parts; camshaft's limit is {MOST_PARTS:,}")
    if count == 1:
        return [x]
    if isinstance(sizes, int):
        return op.Split(x, axis=axis, num_outputs=count, outputs=count)
    sizes = [op.size(x, axis) - sum(sizes) - 1 if size == -1 else size for size in sizes]
    return op.Split(x, integers(op, sizes), axis=axis, outputs=count)


@function("ops.split")
def numpy_split(op: Emitter, x: Value, indices_or_sections: Any, axis: Any = 0) -> list[Value]:
    cuts = plain(indices_or_sections, "where to split")
    if isinstance(cuts, int):
        return split(op, x, cuts, axis)
    return [sliced(op, x, {axis: slice(*ends)}) for ends in itertools.pairwise([0, *cuts, None])]


@function("tile")
def tile(op: Emitter, x: Any, multiples: Any = None, n: Any = None, repeats: Any = None) -> Value:
    x, counts = tensor(op, x), integers(op, next(c for c in (multiples, n, repeats) if c is not None))
    extra = (counts.sizes[0] or 0) - x.rank
    if extra < 0:
        counts = op.Concat([1] * -extra, counts, axis=0)
    return op.Tile(op.Unsqueeze(x, list(range(extra))) if extra > 0 else x, counts)


@function("broadcast_to")
def broadcast_to(op: Emitter, x: Any, shape: Any) -> Value:
    return op.Expand(tensor(op, x), integers(op, shape))


@function("repeat")
def repeat(op: Emitter, x: Any, repeats: Any, axis: Any = None) -> Value:
    x = tensor(op, x) if axis is not None else op.Reshape(tensor(op, x), [-1])
    axis, count = axis_of(axis or 0, x.rank), op.Reshape(tensor(op, repeats, np.int64), [])
    sizes = op.sizes(x)
    spread = op.Expand(op.Unsqueeze(x, [axis + 1]), [count] + [1] * (x.rank - axis - 1))
    return op.Reshape(spread, [*sizes[:axis], count * sizes[axis], *sizes[axis + 1 :]])


@function("K.repeat_elements")
def repeat_elements(op: Emitter, x: Value, rep: Any, axis: Any) -> Value:
    return repeat(op, x, rep, axis)


@function("K.repeat")
def repeat_vector(op: Emitter, x: Value, n: Any) -> Value:
    return op.Expand(op.Unsqueeze(x, [1]), integers(op, [1, n, 1]))


@function("reverse", "flip", "reverse_v2")
def reverse(op: Emitter, x: Value, axis: Any = None) -> Value:
    return sliced(op, x, dict.fromkeys(axes_of(axis, x.rank), slice(None, None, -1)))


@function("pad")
def pad(op: Emitter, x: Value, paddings: Any = None, mode: str = "constant", constant_values: Any = None) -> Value:
    pairs = np.broadcast_to(plain(paddings, "the padding"), (x.rank, 2))
    if mode.lower() != "symmetric":
        value = None if not plain(constant_values, "the padding") else tensor(op, constant_values, x.element)
        return op.Pad(x, pairs.T.ravel(), value, mode={"constant": None, "reflect": "reflect"}[mode.lower()])
    for axis, (before, after) in enumerate(pairs.tolist()):
        first = [sliced(op, x, {axis: slice(before - 1, None, -1)})] if before else []
        last = [sliced(op, x, {axis: slice(None, -after - 1, -1)})] if after else []
        x = op.Concat(*first, x, *last, axis=axis) if before or after else x
    return x


@function("ops.pad")
def numpy_pad(op: Emitter, x: Value, pad_width: Any, mode: str = "constant", constant_values: Any = None) -> Value:
    return pad(op, x, pad_width, mode, constant_values)


@function("gather")
def gather(
    op: Emitter, x: Any, indices: Any, validate_indices: Any = None, axis: Any = None, batch_dims: int = 0
) -> Value:
    x, indices = tensor(op, x), tensor(op, indices, np.int64)
    axis = axis_of(batch_dims if axis is None else axis, x.rank)
    if not batch_dims:
        return op.Gather(x, indices, axis=axis)
    if axis != batch_dims:
        raise UnsupportedError("it gathers along an axis that does not follow the batch's")
    return gather_nd(op, x, op.Unsqueeze(indices, [-1]), batch_dims)


@function("gather_nd")
def gather_nd(op: Emitter, x: Value, indices: Any, batch_dims: int = 0) -> Value:
    return op.GatherND(x, tensor(op, indices, np.int64), batch_dims=batch_dims)


@function("take")
def take(op: Emitter, x: Any, indices: Any, axis: Any = None) -> Value:
    return gather(op, reshape(op, x, [-1]) if axis is None else x, indices, axis=axis)


@function("one_hot")
def one_hot(
    op: Emitter,
    indices: Any,
    depth: Any,
    on_value: Any = None,
    off_value: Any = None,
    axis: Any = None,
    dtype: Any = None,
) -> Value:
    hits = op.Equal(op.Unsqueeze(tensor(op, indices, np.int64), [-1]), op.Range(0, tensor(op, depth, np.int64), 1))
    if on_value is not None or off_value is not None:
        hits = op.Where(hits, *alike(op, 1 if on_value is None else on_value, 0 if off_value is None else off_value))
    element = element_named(dtype or ("float32" if hits.element.kind == "b" else hits.element))
    return moved(op, op.cast(hits, element), -1, -1 if axis is None else axis)


@function("K.one_hot", "ops.one_hot")
def one_hot_classes(op: Emitter, x: Any, num_classes: Any, axis: Any = -1, dtype: Any = None) -> Value:
    return one_hot(op, x, num_classes, axis=axis, dtype=dtype)


@function("tf.slice")
def slice_by_size(op: Emitter, x: Value, begin: Sequence[Any], size: Sequence[Any]) -> Value:
    parts = enumerate(zip(begin, size, strict=True))
    return sliced(op, x, {axis: slice(start, None if n == -1 else start + n) for axis, (start, n) in parts})


def sliced(op: Emitter, x: Value, parts: dict[int, slice]) -> Value:
    rows = []
    for axis, part in parts.items():
        step = 1 if part.step is None else plain(part.step, "the step of a slice")
        first, last = (0, END) if step > 0 else (-1, -END)
        row = (first if part.start is None else part.start, last if part.stop is None else part.stop, axis, step)
        if (row[0], row[1], step) != (0, END, 1):
            rows.append(row)
    return op.Slice(x, *(integers(op, column) for column in zip(*rows, strict=True))) if rows else x


@function("get_item", "getitem")
def get_item(op: Emitter, x: Any, key: Any = None, slice_spec: Any = None) -> Value:
    x, key = tensor(op, x), key if slice_spec is None else slice_spec
    keys = [
        slice(k["start"], k["stop"], k["step"]) if isinstance(k, dict) else k
        for k in (key if isinstance(key, list | tuple) else [key])
    ]
    skipped = x.rank - sum(k is not None and k is not ... for k in keys)
    if skipped < 0:
        raise ModelError(f"it has too many indices for {x.described()}")
    keys = [each for k in keys for each in ([slice(None)] * skipped if k is ... else [k])]
    on_axes = list(enumerate(k for k in keys if k is not None))
    x = sliced(op, x, {axis: k for axis, k in on_axes if isinstance(k, slice)})
    for axis, k in reversed(on_axes):
        if not isinstance(k, slice):
            index = tensor(op, k)
            if index.element.kind not in "iu" or (index.rank and len(keys) > 1):
                raise UnsupportedError("it indexes a tensor with a mask or with several lists")
            x = op.Gather(x, op.cast(index, np.int64), axis=axis)
    added = [at for at, k in enumerate(k for k in keys if k is None or isinstance(k, slice)) if k is None]
    return op.Unsqueeze(x, added) if added else x


@function("ops.slice")
def slice_by_shape(op: Emitter, x: Value, start_indices: Sequence[Any], shape: Sequence[Any]) -> Value:
    return slice_by_size(op, x, start_indices, shape)
