"""A norm's expressions as polynomials in its input, whose statistics are then the sums of a row and its squares."""

from dataclasses import dataclass

import numpy as np

from camshaft.ir import extents
from camshaft.ir.evaluation import evaluate_scalar
from camshaft.ir.extents import Extent
from camshaft.ir.primitives import Normalize
from camshaft.ir.scalars import FLOAT32, ROUNDINGS, Scalar, accumulator, apply, literal, rewrite, walk

ONE, ZERO = literal(1, FLOAT32), literal(0, FLOAT32)
MOST_TERMS = 8


@dataclass(frozen=True)
class Term:
    """`x ** power * by_row * by_column`. The first factor is of statistics, and the second a constant vector."""

    power: int
    by_row: Scalar
    by_column: np.ndarray

    def times(self, other: "Term") -> "Term":
        return Term(self.power + other.power, self.by_row * other.by_row, self.by_column * other.by_column)


def expanded(root: Scalar, x: Scalar, column: Extent, k: int) -> list[Term] | None:
    """The expression as a polynomial in `x`, or None if it is none. Roundings to 16 bits are left out."""
    ones, nodes = np.ones(k, FLOAT32), walk(root)
    if root is x:
        return [Term(1, ONE, ones)]
    if not any(node.is_load or node.op == "index" for node in nodes):
        return [Term(0, root, ones)]
    if all(node is not x and node.op != "accumulator" for node in nodes):
        return None if (vector := constant_columns(root, column, k)) is None else [Term(0, ONE, vector)]
    if root.op in ROUNDINGS.values():
        return expanded(root.args[0], x, column, k)
    if root.op not in ("add", "sub", "mul", "div") or root.dtype != FLOAT32:
        return None
    first, second = root.args[0], 1 / root.args[1] if root.op == "div" else root.args[1]
    if root.op == "div" and any(node.is_load for node in walk(second)):
        return None
    left, right = expanded(first, x, column, k), expanded(second, x, column, k)
    if not left or not right or len(left) * len(right) > MOST_TERMS:
        return None
    if root.op in ("mul", "div"):
        return [a.times(b) for a in left for b in right]
    return left + [term.times(Term(0, -ONE, ones)) if root.op == "sub" else term for term in right]


def constant_columns(root: Scalar, column: Extent, count: int) -> np.ndarray | None:
    """The expression's value in each column, if it is constant and depends on nothing else."""
    for node in walk(root):
        is_elsewhere = node.op == "index" and not extents.variables(node.value) <= extents.variables(column)
        if is_elsewhere or node.op == "accumulator" or (node.is_load and node.value.array is None):
            return None
    return np.ones(count, FLOAT32) * evaluate_scalar(root, (column,), (count,), [])


def statistics_of(norm: Normalize, x: Scalar, column: Extent, k: int, first_sum: int) -> dict[Scalar, Scalar] | None:
    """Each of the norm's accumulators in terms of two others: the sum of a row of `x`, and that of its squares."""
    by_power = literal(k, FLOAT32), accumulator(first_sum), accumulator(first_sum + 1)
    found: dict[Scalar, Scalar] = {}
    for number, reduction in enumerate(norm.reductions):
        terms = expanded(reduction.term, x, column, k)
        if reduction.combine != "add" or not terms or any(t.power > 2 or (t.by_column != 1).any() for t in terms):
            return None
        total = sum((rewrite(term.by_row, found.get) * by_power[term.power] for term in terms), ZERO)
        is_square = reduction.term.op == "mul" and reduction.term.args[0] is reduction.term.args[1]
        found[accumulator(number)] = apply("max", total, 0) if is_square else total  # rounding may make it negative
    return found
