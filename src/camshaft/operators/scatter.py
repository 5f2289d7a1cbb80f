"""Scatters, turned around: each element of the result looks for the updates that land on it.

So no two threads ever write one place, and the last of equal indices wins on every device.
"""

from collections.abc import Callable

import numpy as np

from camshaft.errors import UnsupportedError
from camshaft.graph.compose import constant, generate, reduce, reshape
from camshaft.graph.extents import Extent, Shape, product
from camshaft.graph.functions import neutral
from camshaft.graph.indexing import concrete, dense_strides, flatten, is_static, replaced
from camshaft.graph.scalars import INT64, Scalar, apply, lift, select
from camshaft.graph.tensor import Tensor
from camshaft.operators.indexing import wrapped
from camshaft.operators.registry import Node, affordable, dimension, operator

Lands = Callable[[Shape, Extent], Scalar]  # whether update number n lands on an element
Update = Callable[[Shape, Extent | Scalar], Scalar]


def _scattered(
    x: Tensor,
    count: Extent,
    lands: Lands,
    update: Update,
    reduction: str,
    latest: Tensor | None = None,
    shared: int = 0,
) -> Tensor:
    """The last `shared` dimensions have no say in where an update lands."""
    if reduction != "none":
        affordable(x.size * count)
        total = reduce(
            x.shape,
            [count],
            reduction,
            lambda i, r: select(lands(i, r[0]), update(i, r[0]), neutral(reduction, x.dtype)),
        )
        return generate(x.shape, lambda i: apply(reduction, x[i], total[i]), x.dtype)
    lead = x.shape[: x.rank - shared]
    if latest is None:
        affordable(product(lead) * count)
        latest = reduce(lead, [count], "max", lambda i, r: select(lands(i, r[0]), lift(r[0], INT64), -1))

    def element(i: Shape) -> Scalar:
        number = latest[i[: len(lead)]].to(INT64)
        return select(number < 0, x[i], update(i, number))

    return generate(x.shape, element, x.dtype)


@operator("ScatterND")
def scatter_nd(node: Node, x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    depth, count = indices.shape[-1], product(indices.shape[:-1])
    if not isinstance(depth, int):
        raise UnsupportedError("the last dimension of its indices is not fixed")
    lead, rest = x.shape[:depth], x.shape[depth:]
    node.same(updates.size, count * product(rest), "the number of updates and the number that the indices ask for")
    rows, listed = reshape(updates, (count, *rest)), reshape(indices, (count, depth))
    steps = list(enumerate(zip(lead, dense_strides(lead), strict=True)))
    targets = generate(
        [count],
        lambda n: sum((wrapped(node, listed, (n[0], d), size) * step for d, (size, step) in steps), lift(0, INT64)),
    )
    latest = None
    if targets.array is not None and is_static(lead):
        table = np.full(concrete(lead), -1, np.int32)
        table.reshape(-1)[targets.array] = np.arange(len(targets.array))
        latest = constant(table)

    def lands(i: Shape, number: Extent) -> Scalar:
        return targets[number,].equals(flatten(i[:depth], lead))

    return _scattered(
        x, count, lands, lambda i, number: rows.padded((number, *i[depth:]), 0), reduction, latest, len(rest)
    )


@operator("ScatterElements", "Scatter")
def scatter_elements(
    node: Node, x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none"
) -> Tensor:
    at = dimension(axis, x.rank)
    targets = generate(indices.shape, lambda i: wrapped(node, indices, i, x.shape[at]))

    def lands(i: Shape, number: Extent) -> Scalar:
        return targets.padded(replaced(i, at, number), -1).equals(i[at])

    return _scattered(
        x, indices.shape[at], lands, lambda i, number: updates.padded((*i[:at], number, *i[at + 1 :]), 0), reduction
    )
