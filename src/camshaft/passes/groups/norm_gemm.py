"""Folds a layer norm or an RMS norm into the GEMM after it.

The gain goes into the weights. The GEMM sums each row and its squares as it reads them, and its epilogue applies the
statistics, since

    ((x - mean) * rstd * gain + bias) @ W = rstd * (x @ (gain * W)) - mean * rstd * (gain @ W) + bias @ W
"""

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np

from camshaft.ir import compose
from camshaft.ir.indexing import axes, bind, concrete
from camshaft.ir.primitives import MatMul, Normalize, loads, map_expressions
from camshaft.ir.scalars import (
    FLOAT32,
    Scalar,
    accumulator,
    replace,
    rewrite,
    substitute,
    walk,
)
from camshaft.ir.tensor import Tensor
from camshaft.passes.groups.group import FusionGroup, GroupContext, index_in, is_along_rows
from camshaft.passes.groups.moments import ZERO, Term, constant_columns, expanded, statistics_of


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
    column = axes(op.x.shape)[-1]
    body_terms = expanded(norm.body, variable[0], column, k)
    statistics = statistics_of(norm, variable[0], column, k, first_sum=1 + op.is_paired)
    if statistics is None or not body_terms or sorted(term.power for term in body_terms if term.power) != [1]:
        return
    if fused := _folded(step, op, x, body_terms, statistics, dtype):
        yield context.group([member, step], fused)


def _seen_by_gemm(member: Tensor, x: Tensor) -> Normalize | None:
    """The norm at the coordinates of the GEMM's input, if the rows of the two are the same."""
    norm, here, index = member.op, axes(x.shape), index_in(member, x)
    if not isinstance(norm, Normalize) or not index or norm.over != (member.rank - 1,):
        return None
    if not is_along_rows(index, here[-1]) or member.shape[-1] != x.shape[-1]:
        return None
    return map_expressions(norm, lambda root: substitute(root, bind(axes(member.shape), index)))


def _rows(load: Scalar, like: Tensor, context: GroupContext) -> Tensor | None:
    """What the norm loads, as an operand for the GEMM, if strides can express it and its rows are contiguous."""
    if load.op != "load" or load.position is None:
        return None
    rows = context.view(load.value, load.position, like.shape)
    return rows if rows and context.layout.places[rows].strides[-1] == 1 else None


def _folded(
    step: Tensor,
    op: MatMul[Tensor],
    x: Tensor,
    terms: Sequence[Term],
    statistics: dict[Scalar, Scalar],
    dtype: np.dtype,
) -> Tensor | None:
    (linear,) = (term for term in terms if term.power)
    largest_gain, matrix = np.abs(linear.by_column).max(), np.asarray(op.weights.array, FLOAT32)
    if not 0 < largest_gain < np.inf:
        return None
    weights = (matrix * (linear.by_column / largest_gain)[:, None]).astype(dtype)  # they stay in their range

    def column_sums(term: Term) -> Tensor:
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
    return constant_columns(addend, axes(step.shape)[-1], *concrete(step.shape[-1:]))


def _sum_of(addends: Sequence[Scalar], step: Tensor) -> Scalar:
    """Biases are added up now, which saves the epilogue a load and a register for each column."""
    vectors = [_as_bias(each, step) for each in addends]
    total = sum((each for each, vector in zip(addends, vectors, strict=True) if vector is None), ZERO)
    biases = [vector for vector in vectors if vector is not None]
    return total + compose.constant(np.sum(biases, 0))[axes(step.shape)[-1],] if biases else total
