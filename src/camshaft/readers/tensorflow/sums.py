"""Sees a matrix in a loop's body as a sum of products with constants, whichever way the graph spells it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from camshaft.readers.emitter import Value
from camshaft.readers.tensorflow.turn import made_by

WIDEST = 8192


class NoMatch(Exception):
    """The loop is not what it was taken for."""


@dataclass(frozen=True)
class Sum:
    """`bias` plus each term times its matrix. A term is any matrix that is no such sum itself."""

    terms: dict[Value, np.ndarray]
    bias: np.ndarray

    def __add__(self, other: Sum) -> Sum:
        terms = {x: self.terms.get(x, 0) + other.terms.get(x, 0) for x in self.terms | other.terms}
        return Sum(terms, self.bias + other.bias)  # type: ignore[arg-type]

    def mapped(self, function: Any) -> Sum:
        return Sum({x: function(matrix) for x, matrix in self.terms.items()}, function(self.bias))


def width(x: Value) -> int:
    if x.shape is None or x.rank != 2 or not 0 < (size := x.sizes[1] or 0) <= WIDEST:
        raise NoMatch
    return size


def row_of(x: Value) -> np.ndarray | None:
    """A constant that is the same for every sample."""
    source = made_by(x, "Expand")
    array = x.array if not source else source[0].array
    if array is None and (factors := made_by(x, "Mul")):
        first, second = map(row_of, factors)
        return None if first is None or second is None else first * second
    if array is None or array.ndim > 2 or array.size == 0 or (array.ndim == 2 and (array != array[0]).any()):
        return None
    return array[0] if array.ndim == 2 else array.reshape(-1)


def plain(x: Value) -> Value:
    """Without factors of 1, which is what dropout leaves."""
    factors = made_by(x, "Mul")
    for a, b in zip(factors, factors[::-1], strict=True):
        if (row := row_of(b)) is not None and (row == 1).all() and a.shape is not None and a.sizes[1:] == x.sizes[1:]:
            return plain(a)
    return x


def columns(x: Value) -> tuple[Value, slice] | None:
    """The matrix that `x` is some columns of."""
    node: Any = x.producer()
    if parts := made_by(x, "Split"):
        if node.attributes["axis"].value in (1, -1) and parts[1].array is not None:
            start = int(parts[1].array[: x.index()].sum())
            return parts[0], slice(start, start + width(x))
    elif (parts := made_by(x, "Slice")) and all(part.array is not None for part in parts[1:]):
        start, end, axes, *steps = (part.array.tolist() for part in parts[1:])
        if axes == [1] and steps in ([], [[1]]):
            return parts[0], slice(start[0], end[0])
    return None


def sum_of(x: Value) -> Sum:
    x = plain(x)
    size, node = width(x), x.producer()
    operands: Any = node.inputs if node else []
    match node and node.op_type:
        case "MatMul" if operands[1].array is not None and operands[1].rank == 2:
            return sum_of(operands[0]).mapped(lambda matrix: matrix @ operands[1].array)
        case "Add":
            return _summand(operands[0], size) + _summand(operands[1], size)
        case "Mul" | "Div":
            for a, b in [operands, operands[::-1]] if made_by(x, "Mul") else [operands]:
                if (row := row_of(b)) is not None and width(a) == size:
                    factor = row if made_by(x, "Mul") else 1 / row
                    return sum_of(a).mapped(lambda matrix, factor=factor: matrix * factor)
        case "Concat" if node and node.attributes["axis"].value in (1, -1):
            total, start = Sum({}, np.zeros(size, x.element)), 0
            for part in operands:
                amounts = (start, size - (start := start + width(part)))
                total += sum_of(part).mapped(lambda m, amounts=amounts: np.pad(m, [(0, 0)] * (m.ndim - 1) + [amounts]))
            return total
    if found := columns(x):
        return sum_of(found[0]).mapped(lambda matrix: matrix[..., found[1]])
    return Sum({x: np.eye(size, dtype=x.element)}, np.zeros(size, x.element))


def _summand(x: Value, size: int) -> Sum:
    if (row := row_of(x)) is not None:
        return Sum({}, np.broadcast_to(row, size))
    if width(x) != size:
        raise NoMatch
    return sum_of(x)


@dataclass(frozen=True)
class Activation:
    """A function by its name in ONNX's recurrent operators, and what it is applied to."""

    name: str
    of: Value
    part: slice
    scale: float = 1.0

    def sum(self) -> Sum:
        return sum_of(self.of).mapped(lambda matrix: matrix[..., self.part] * self.scale)


def activation(x: Value) -> Activation:
    """A clip to [0, 1] is a HardSigmoid with a slope of 1 and no offset."""
    x, part = columns(plain(x)) or (plain(x), slice(None))
    for name in "Sigmoid", "Tanh", "Relu":
        if source := made_by(x, name):
            return Activation(name, source[0], part)
    top = 1.0
    if (quotient := made_by(x, "Div")) and quotient[1].array is not None and quotient[1].array.size == 1:
        x, top = quotient[0], quotient[1].array.item()
    bounds = made_by(x, "Clip")
    if (lower := made_by(x, "Max")) and (upper := made_by(lower[0], "Min")):
        bounds = [upper[0], lower[1], upper[1]]
    if len(bounds) == 3 and top > 0 and is_all(bounds[1], 0) and is_all(bounds[2], top):
        return Activation("HardSigmoid", bounds[0], part, 1 / top)
    raise NoMatch


def is_all(x: Value, number: float) -> bool:
    row = row_of(x)
    return row is not None and bool((row == number).all())
