"""Folds a layer norm or an RMS norm into the GEMM after it.

The gain goes into the weights. The GEMM sums each row and its squares as it reads them, and its epilogue applies the
statistics, since

    ((x - mean) * rstd * gain + bias) @ W = rstd * (x @ (gain * W)) - mean * rstd * (gain @ W) + bias @ W
"""

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from camshaft.ir import compose, extents
from camshaft.ir.evaluation import evaluate_scalar
from camshaft.ir.extents import Extent
from camshaft.ir.indexing import axes, bind, concrete
from camshaft.ir.primitives import MatMul, Normalize, expressions, loads, map_expressions
from camshaft.ir.scalars import (
    FLOAT32,
    ROUNDINGS,
    Scalar,
    accumulator,
    apply,
    literal,
    replace,
    rewrite,
    substitute,
    walk,
)
from camshaft.ir.tensor import Tensor
from camshaft.passes.groups.group import FusionGroup, GroupContext, index_in

ONE, ZERO = literal(1, FLOAT32), literal(0, FLOAT32)
MOST_TERMS = 8


@dataclass(frozen=True)
class _Term:
    """`x ** power * by_row * by_column`. The first factor is of statistics, and the second a constant vector."""

    power: int
    by_row: Scalar
    by_column: np.ndarray

    def times(self, other: "_Term") -> "_Term":
        return _Term(self.power + other.power, self.by_row * other.by_row, self.by_column * other.by_column)


def propose_norm_gemm(step: Tensor, context: GroupContext, earlier: Sequence[FusionGroup]) -> Iterator[FusionGroup]:
    op, dtype = step.op, context.half_type(step)
    if not dtype or not isinstance(op, MatMul) or not isinstance(k := op.x.shape[-1], int):
        return
    member = context.private_writer(op.x)
    if not member or not (norm := _seen_by_gemm(member, op.x)):
        return
    variable = [load for load in loads(norm) if load.value.array is None]
    if len(variable) != 1 or not (x := _rows(variable[0], op.x, context)) or context.stored_type(x) != dtype:
        return
    terms = [_expanded(root, variable[0], axes(op.x.shape)[-1], k) for root in expressions(norm)]
    body_terms, *sums = terms
    statistics = _statistics(norm, sums, k, first_sum=1 + op.is_paired)
    if statistics is None or not body_terms or sorted(term.power for term in body_terms if term.power) != [1]:
        return
    if fused := _folded(step, op, x, body_terms, statistics, dtype):
        yield context.group([member, step], fused)


def _seen_by_gemm(member: Tensor, x: Tensor) -> Normalize | None:
    """The norm at the coordinates of the GEMM's input, if the rows of the two are the same."""
    norm, here, index = member.op, axes(x.shape), index_in(member, x)
    if not isinstance(norm, Normalize) or not index or norm.over != (member.rank - 1,):
        return None
    crosses_rows = any(extents.variables(here[-1]) & extents.variables(each) for each in index[:-1])
    if index[-1] != here[-1] or member.shape[-1] != x.shape[-1] or crosses_rows:
        return None
    return map_expressions(norm, lambda root: substitute(root, bind(axes(member.shape), index)))


def _rows(load: Scalar, like: Tensor, context: GroupContext) -> Tensor | None:
    """What the norm loads, as an operand for the GEMM, if strides can express it and its rows are contiguous."""
    if load.op != "load" or load.position is None:
        return None
    rows = context.view(load.value, load.position, like.shape)
    return rows if rows and context.layout.places[rows].strides[-1] == 1 else None


def _expanded(root: Scalar, x: Scalar, column: Extent, k: int) -> list[_Term] | None:
    """The expression as a polynomial in `x`, or None if it is none. Roundings to 16 bits are left out."""
    ones, nodes = np.ones(k, FLOAT32), walk(root)
    if root is x:
        return [_Term(1, ONE, ones)]
    if not any(node.is_load or node.op == "index" for node in nodes):
        return [_Term(0, root, ones)]
    if all(node is not x and node.op != "accumulator" for node in nodes):
        return None if (vector := _by_column(root, column, k)) is None else [_Term(0, ONE, vector)]
    if root.op in ROUNDINGS.values():
        return _expanded(root.args[0], x, column, k)
    if root.op not in ("add", "sub", "mul", "div") or root.dtype != FLOAT32:
        return None
    first, second = root.args[0], 1 / root.args[1] if root.op == "div" else root.args[1]
    if root.op == "div" and any(node.is_load for node in walk(second)):
        return None
    left, right = _expanded(first, x, column, k), _expanded(second, x, column, k)
    if not left or not right or len(left) * len(right) > MOST_TERMS:
        return None
    if root.op in ("mul", "div"):
        return [a.times(b) for a in left for b in right]
    return left + [term.times(_Term(0, -ONE, ones)) if root.op == "sub" else term for term in right]


def _by_column(root: Scalar, column: Extent, count: int) -> np.ndarray | None:
    """The expression's value in each column, if it is constant and depends on nothing else."""
    for node in walk(root):
        is_elsewhere = node.op == "index" and not extents.variables(node.value) <= extents.variables(column)
        if is_elsewhere or node.op == "accumulator" or (node.is_load and node.value.array is None):
            return None
    return np.ones(count, FLOAT32) * evaluate_scalar(root, (column,), (count,), [])


def _statistics(
    norm: Normalize, sums: Sequence[list[_Term] | None], k: int, first_sum: int
) -> dict[Scalar, Scalar] | None:
    """Each of the norm's accumulators in terms of the GEMM's row sums."""
    by_power = literal(k, FLOAT32), accumulator(first_sum), accumulator(first_sum + 1)
    found: dict[Scalar, Scalar] = {}
    for number, (reduction, terms) in enumerate(zip(norm.reductions, sums, strict=True)):
        if reduction.combine != "add" or not terms or any(x.power > 2 or (x.by_column != 1).any() for x in terms):
            return None
        total = sum((rewrite(term.by_row, found.get) * by_power[term.power] for term in terms), ZERO)
        is_square = reduction.term.op == "mul" and reduction.term.args[0] is reduction.term.args[1]
        found[accumulator(number)] = apply("max", total, 0) if is_square else total  # rounding may make it negative
    return found


def _folded(
    step: Tensor,
    op: MatMul[Tensor],
    x: Tensor,
    terms: Sequence[_Term],
    statistics: dict[Scalar, Scalar],
    dtype: np.dtype,
) -> Tensor | None:
    (linear,) = (term for term in terms if term.power)
    largest_gain, matrix = np.abs(linear.by_column).max(), np.asarray(op.weights.array, FLOAT32)
    if not 0 < largest_gain < np.inf:
        return None
    weights = (matrix * (linear.by_column / largest_gain)[:, None]).astype(dtype)  # they stay in their range

    def column_sums(term: _Term) -> Tensor:
        """The mean's share is taken from the rounded weights, so that it cancels as it should."""
        if np.array_equal(term.by_column, linear.by_column):
            return compose.constant(weights.astype(FLOAT32).sum(0) * largest_gain)
        return compose.constant(term.by_column @ matrix)

    shifts = [(rewrite(term.by_row, statistics.get), column_sums(term)) for term in terms if not term.power]
    scale, products = rewrite(linear.by_row, statistics.get) * float(largest_gain), {}
    for number, column in enumerate(op.columns_of(axes(step.shape)[-1])):
        product, addends = accumulator(number), [by_row * table[column,] for by_row, table in shifts]
        products[product] = product * scale + _sum_of(addends, step)
        for node in walk(op.body):
            if node.op == "add" and node.args[0] is product and _as_bias(node.args[1], step) is not None:
                products[node] = product * scale + _sum_of([*addends, node.args[1]], step)
    body = replace(op.body, products)
    fused = dataclasses.replace(op, body=body, x=x, weights=compose.constant(weights), row_sums=True)
    return Tensor(fused, step.shape, step.dtype)


def _as_bias(addend: Scalar, step: Tensor) -> np.ndarray | None:
    return _by_column(addend, axes(step.shape)[-1], *concrete(step.shape[-1:]))


def _sum_of(addends: Sequence[Scalar], step: Tensor) -> Scalar:
    """Biases are added up now, which saves the epilogue a load and a register for each column."""
    vectors = [_as_bias(each, step) for each in addends]
    total = sum((each for each, vector in zip(addends, vectors, strict=True) if vector is None), ZERO)
    biases = [vector for vector in vectors if vector is not None]
    return total + compose.constant(np.sum(biases, 0))[axes(step.shape)[-1],] if biases else total
