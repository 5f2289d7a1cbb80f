"""Chooses each tensor's preferred memory order: its dimensions from the outermost to the innermost."""

from collections.abc import Mapping, Sequence

from camshaft.ir import scalars
from camshaft.ir.extents import Atom, Axis, Extent, Shape, as_atom, evaluate, substitute, variables
from camshaft.ir.indexing import axes, concrete, dense_strides, dot
from camshaft.ir.linear import Linear
from camshaft.ir.primitives import Attention, Concat, Conv, Map, MatMul, Normalize, Recurrent, Reduce, View, loads
from camshaft.ir.scalars import Scalar
from camshaft.ir.tensor import Tensor

Order = tuple[int, ...]
FEWEST_CHANNELS = 8  # that fill a vector


def fills_a_vector(channels: Extent) -> bool:
    """Whether so many channels are worth keeping contiguous. A symbolic number counts as large."""
    return channels not in range(FEWEST_CHANNELS)


def channels_last(rank: int) -> Order:
    return (0, *range(2, rank), 1)


def preferred_orders(tensors: Sequence[Tensor], opt_sizes: Mapping[int, int]) -> dict[Tensor, Order]:
    """Makes convolutions channels-last and GEMMs row-major. Any other tensor follows its largest input."""
    convolved = {t.op.x for t in tensors if isinstance(t.op, Conv)}
    row_major = {t.op.x for t in tensors if isinstance(t.op, MatMul)}
    row_major |= {x for t in tensors if isinstance(t.op, Linear) for x in t.op.multiplied}
    windows = [x for x in convolved if isinstance(x.op, View) and x.op.inverse is None]
    row_major |= {source for x in windows for source in x.inputs if source.rank < x.rank}  # see passes/rewrites/stem.py
    orders: dict[Tensor, Order] = {}
    for tensor in tensors:
        op, order = tensor.op, tuple(range(tensor.rank))
        is_free = isinstance(op, View | Concat | Map | Reduce | Normalize) and tensor not in row_major
        if isinstance(op, Conv) or (is_free and tensor in convolved):
            order = channels_last(tensor.rank)
        elif isinstance(op, Recurrent | Attention) and tensor.rank == 4:
            order = (0, 2, 1, 3)  # the directions or the heads side by side, as the next layer reads them
        elif is_free and isinstance(op, Concat):
            order = orders[max(op.parts, key=lambda part: (bool(part.inputs), evaluate(part.size, opt_sizes)))]
        elif is_free:
            reads = [op.source[op.index]] if isinstance(op, View) else loads(op)
            reads = [load for load in reads if load.is_load and load.value.array is None]
            if reads:
                main = max(reads, key=lambda load: (evaluate(load.value.size, opt_sizes), load.value.depth))
                order = _propagated_order(tensor, main, orders[main.value], opt_sizes) or order
        orders[tensor] = order
    return orders


def resampled_image(tensor: Tensor, channel_axis: int = 1) -> Tensor | None:
    """The image whose channels a tensor keeps while it reads pixels at positions from data, as RoiAlign does.

    Along a row, such a read is a gather. Along the channels, it is a plain load if they are contiguous.
    """
    if not isinstance(tensor.op, Map | Reduce) or tensor.rank < 3 or not fills_a_vector(tensor.shape[channel_axis]):
        return None
    for load in (load for load in loads(tensor.op) if load.is_load and 3 <= load.value.rank <= tensor.rank):
        is_from_data = any(x.is_load for x in scalars.walk(load.args[load.value.rank - 1]))
        if is_from_data and load.args[1].extent == axes(tensor.shape)[channel_axis]:
            return load.value
    return None


def _propagated_order(tensor: Tensor, load: Scalar, order: Order, opt_sizes: Mapping[int, int]) -> Order | None:
    """Sorts the tensor's dimensions by the stride with which each walks the source of `load`."""
    strides = concrete(dense_strides(load.value.shape, order), opt_sizes)
    distances = {}
    for dimension, atom in enumerate(map(as_atom, axes(tensor.shape))):
        if atom is None:
            continue
        moved = [stride for arg, stride in zip(load.args, strides, strict=False) if atom in scalars.variables(arg)]
        if not moved:
            return None
        exact = 0 if load.position is None else _stride_along(dot(load.position, strides), atom, opt_sizes)
        distances[dimension] = exact or min(moved)
    moving = iter(sorted(distances, key=lambda dimension: -distances[dimension]))
    return tuple(next(moving) if dimension in distances else dimension for dimension in range(tensor.rank))


def _stride_along(address: Extent, axis: Atom, opt_sizes: Mapping[int, int]) -> int:
    origin: dict[Atom, Extent] = {v: 0 for v in variables(address) if isinstance(v, Axis)}
    return abs(evaluate(substitute(address, origin | {axis: 1}) - substitute(address, origin), opt_sizes))


def innermost(shape: Shape, order: Order) -> int | None:
    """The innermost dimension in `order` whose extent is not 1, if there is one."""
    return next((dimension for dimension in reversed(order) if shape[dimension] != 1), None)
