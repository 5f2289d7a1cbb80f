"""The table of operators, and what their functions share."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np

from camshaft.errors import ModelError, UnsupportedError
from camshaft.readers.emitter import Emitter, Value

Function = TypeVar("Function", bound=Callable[..., Any])
END = 2**63 - 1  # of a slice
MOST_RESULTS = 65_536

# Operators trust TensorFlow's definitions, so a node that breaks them fails in one of these ways.
MALFORMED = (ArithmeticError, AssertionError, AttributeError, LookupError, TypeError, ValueError)


class Structure:
    """What passes between nodes besides real tensors."""


@dataclass(frozen=True)
class Complex(Structure):
    real: Value
    imaginary: Value


class Operator(NamedTuple):
    function: Callable[..., Any]
    attributes: frozenset[str]
    groups: list[str]  # of its results, where it has several
    takes: tuple[type, ...]


OPERATORS: dict[str, Operator] = {}
ON_COMPLEX: dict[str, Callable[..., Any]] = {}  # what stands in for an operator when an input is complex


def operator(*names: str, results: str = "", takes: tuple[type, ...] = ()) -> Callable[[Function], Function]:
    """Registers `function(op, *inputs, **attributes)`, which gets only the attributes that it names."""

    def register(function: Function) -> Function:
        parameters = inspect.signature(function).parameters.values()
        attributes = frozenset(p.name for p in parameters if p.kind == p.KEYWORD_ONLY)
        OPERATORS.update(dict.fromkeys(names, Operator(function, attributes, results.split(), (Value, *takes))))
        return function

    return register


def emit(op: Emitter, op_type: str, inputs: Sequence[Any], attributes: Mapping[str, Any] | None = None) -> list[Any]:
    """The results of one TensorFlow operator. Inputs may be literals; attributes left out have their defaults."""
    if op_type not in OPERATORS:
        raise UnsupportedError("the operator is not supported")
    found, attributes = OPERATORS[op_type], attributes or {}
    operands = [x if isinstance(x, Structure) else op.value(x) for x in inputs]
    try:
        if op_type in ON_COMPLEX and any(isinstance(x, Complex) for x in operands):
            results = ON_COMPLEX[op_type](op, op_type, operands, attributes)
        elif strange := [x for x in operands if not isinstance(x, found.takes)]:
            raise UnsupportedError(f"it is not supported for an input of the kind {type(strange[0]).__name__}")
        else:
            results = found.function(op, *operands, **{k: attributes[k] for k in found.attributes & attributes.keys()})
    except MALFORMED as error:
        shown = ", ".join(x.described() for x in operands if isinstance(x, Value))
        raise ModelError(f"it is malformed, or cannot take {shown} ({type(error).__name__}: {error})") from error
    return results if isinstance(results, list) else [results]


def constant(x: Value, role: str) -> np.ndarray:
    if x.array is None:
        raise UnsupportedError(f"its {role} must be known when the model is read; fixed shapes may settle it")
    return x.array


def integers(x: Value, role: str) -> list[int]:
    return [int(number) for number in constant(x, role).flat]


def integer(x: Value, role: str) -> int:
    return int(constant(x, role).item())


def axis_of(axis: Value | int, rank: int) -> int:
    number = integer(axis, "axis") if isinstance(axis, Value) else axis
    if not -rank <= number < rank:
        raise ModelError(f"a tensor of rank {rank} has no axis {number}")
    return number % rank


def counted(count: int) -> int:
    if not 0 < count <= MOST_RESULTS:
        raise ModelError(f"it has {count:,} results, and the limit is {MOST_RESULTS:,}")
    return count


def wide(op: Emitter, x: Any) -> Value:
    """TensorFlow's sizes and positions are mostly int32, and ONNX's int64."""
    return op.cast(x, np.int64)


def scalar(op: Emitter, x: Value) -> Value:
    return x if x.shape is not None and x.rank == 0 else op.Reshape(x, op.constant([], np.int64))


def entries(op: Emitter, x: Value) -> list[Value]:
    """The elements of a list of sizes or positions, as int64."""
    (length,) = x.sizes
    if length is None or length > 64:
        raise UnsupportedError("a rank must be known when the model is read; fixed shapes may settle it")
    x = wide(op, x)
    return [op.Gather(x, at) for at in range(length)]


def narrow(op: Emitter, x: Value, axis: int, start: Any, end: Any) -> Value:
    return op.Slice(x, [start], [end], [axis])


def filled(op: Emitter, shape: Any, number: Any, element: np.dtype) -> Value:
    return op.Expand(op.constant(number, element), shape)


def reshaped(op: Emitter, x: Value, shape: Any) -> Value:
    """A size of 0 means 0, where ONNX would copy the old size."""
    shape = wide(op, shape)
    asked = shape.entries if shape.array is None else shape.array
    old = [*([] if x.shape is None else x.dimensions), *[None] * 64]
    is_plain = asked is not None and all(
        size is not None and (size == was or (size != 0 and not isinstance(size, str)))
        for size, was in zip(asked.flat, old, strict=False)
    )
    return op.Reshape(x, shape, allowzero=None if is_plain else 1)


def select(op: Emitter, condition: Value, a: Any, b: Any) -> Value:
    """Few runtimes have Where for booleans and short integers."""
    element = next(x.element for x in (a, b) if isinstance(x, Value))
    if element.kind == "f" or element in (np.int32, np.int64):
        return op.Where(condition, a, b)
    return op.cast(op.Where(condition, wide(op, a), wide(op, b)), element)
