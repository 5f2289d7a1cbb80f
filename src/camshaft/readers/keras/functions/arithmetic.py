"""Elementwise functions and reductions."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from camshaft.errors import UnsupportedError
from camshaft.readers.emitter import Emitter, Value
from camshaft.readers.keras.functions.library import function
from camshaft.readers.keras.functions.operands import EPSILON, alike, axes_of, element_named, plain, real, tensor

# Each ONNX operator, and the functions that are just that.
OF_ANY = {"Abs": "abs absolute", "Neg": "negative", "Sign": "sign"}
OF_REALS = {
    "Acos": "acos arccos", "Acosh": "acosh arccosh", "Asin": "asin arcsin", "Asinh": "asinh arcsinh",
    "Atan": "atan arctan", "Atanh": "atanh arctanh", "Ceil": "ceil", "Cos": "cos", "Cosh": "cosh", "Erf": "erf",
    "Exp": "exp exponential", "Floor": "floor", "IsInf": "is_inf isinf", "IsNaN": "is_nan isnan", "Log": "log",
    "Reciprocal": "reciprocal", "Round": "round rint", "Selu": "selu", "Sigmoid": "sigmoid", "Sin": "sin",
    "Sinh": "sinh", "Softplus": "softplus", "Softsign": "softsign", "Sqrt": "sqrt", "Tan": "tan", "Tanh": "tanh",
}  # fmt: skip
OF_TWO = {
    "Add": "add add_v2", "Sub": "subtract", "Mul": "multiply scalar_mul", "Div": "div", "Max": "maximum",
    "Min": "minimum", "Equal": "equal eq", "Less": "less", "LessOrEqual": "less_equal", "Greater": "greater",
    "GreaterOrEqual": "greater_equal",
}  # fmt: skip
OF_BOOLEANS = {"And": "logical_and", "Or": "logical_or", "Xor": "logical_xor"}
REDUCTIONS = {
    "ReduceSum": "reduce_sum sum", "ReduceMean": "reduce_mean mean ops.average", "ReduceProd": "reduce_prod prod",
    "ReduceMax": "reduce_max max amax", "ReduceMin": "reduce_min min amin",
    "ReduceLogSumExp": "reduce_logsumexp logsumexp",
}  # fmt: skip
FORMULAS: dict[str, Callable[[Emitter, Value], Value]] = {
    "rsqrt": lambda op, x: 1 / op.Sqrt(x),
    "K.sqrt": lambda op, x: op.Sqrt(op.Max(x, 0)),
    "log1p": lambda op, x: op.Log(1 + x),
    "log2": lambda op, x: op.Log(x) / math.log(2),
    "log10": lambda op, x: op.Log(x) / math.log(10),
    "expm1": lambda op, x: op.Exp(x) - 1,
    "erfc": lambda op, x: 1 - op.Erf(x),
}


def _of_any(op_type: str, op: Emitter, x: Any) -> Value:
    return op.add(op_type, tensor(op, x))


def _of_real(op_type: str, op: Emitter, x: Any) -> Value:
    return op.add(op_type, real(op, x))


def _of_two(op_type: str, op: Emitter, x: Any, y: Any) -> Value:
    return op.add(op_type, *alike(op, x, y))


def _of_booleans(op_type: str, op: Emitter, x: Any, y: Any) -> Value:
    return op.add(op_type, tensor(op, x, bool), tensor(op, y, bool))


def _formula(formula: Callable[[Emitter, Value], Value], op: Emitter, x: Any) -> Value:
    return formula(op, real(op, x))


def reduced(op_type: str, op: Emitter, x: Any, axis: Any = None, keepdims: bool = False) -> Value:
    x = tensor(op, x)
    axes = axes_of(axis, x.rank)
    return op.add(op_type, x, axes, keepdims=bool(keepdims)) if axes else x


for _table, _shape in (
    (OF_ANY, _of_any), (OF_REALS, _of_real), (OF_TWO, _of_two), (OF_BOOLEANS, _of_booleans), (REDUCTIONS, reduced),
):  # fmt: skip
    for _op_type, _names in _table.items():
        function(*_names.split())(functools.partial(_shape, _op_type))
for _name, _rule in FORMULAS.items():
    function(_name)(functools.partial(_formula, _rule))


@function("identity", "stop_gradient", "copy", "linear")
def identity(op: Emitter, x: Any) -> Value:
    return tensor(op, x)


@function("cast", "convert_to_tensor", "array", "K.variable")
def cast(op: Emitter, x: Any, dtype: Any = None) -> Value:
    return tensor(op, x, None if dtype is None else element_named(dtype))


@function("to_float", "cast_to_floatx")
def to_float(op: Emitter, x: Any) -> Value:
    return tensor(op, x, np.float32)


@function("epsilon")
def epsilon(op: Emitter) -> float:
    return EPSILON


@function("floatx")
def floatx(op: Emitter) -> str:
    return "float32"


@function("square")
def square(op: Emitter, x: Any) -> Value:
    x = tensor(op, x)
    return x * x


@function("squared_difference")
def squared_difference(op: Emitter, x: Any, y: Any) -> Value:
    return square(op, op.Sub(*alike(op, x, y)))


@function("divide", "true_divide", "truediv", "realdiv")
def divide(op: Emitter, x: Any, y: Any) -> Value:
    return op.Div(*(real(op, part) for part in alike(op, x, y)))


@function("divide_no_nan", "div_no_nan")
def divide_no_nan(op: Emitter, x: Any, y: Any) -> Value:
    x, y = alike(op, x, y)
    return op.Where(op.Equal(y, 0), 0, x / y)


@function("floor_divide", "floordiv", "floor_div")
def floor_divide(op: Emitter, x: Any, y: Any) -> Value:
    x, y = alike(op, x, y)
    return op.Floor(x / y) if x.element.kind == "f" else (x - x % y) / y


@function("mod", "floormod")
def mod(op: Emitter, x: Any, y: Any) -> Value:
    x, y = alike(op, x, y)
    return x - y * op.Floor(x / y) if x.element.kind == "f" else x % y


@function("pow", "power")
def power(op: Emitter, x: Any, y: Any) -> Value:
    return square(op, x) if isinstance(y, int) and y == 2 else op.Pow(*alike(op, x, y))


@function("K.pow")
def backend_power(op: Emitter, x: Any, a: Any) -> Value:
    return power(op, x, a)


@function("not_equal", "ne")
def not_equal(op: Emitter, x: Any, y: Any) -> Value:
    return ~op.Equal(*alike(op, x, y))


@function("logical_not")
def logical_not(op: Emitter, x: Any) -> Value:
    return ~tensor(op, x, bool)


@function("add_n")
def add_n(op: Emitter, x: Any) -> Value:
    return functools.reduce(op.Add, alike(op, *x))


@function("clip", "clip_by_value")
def clip(op: Emitter, x: Any, min_value: Any, max_value: Any) -> Value:
    x = tensor(op, x)
    low, high = (None if bound is None else tensor(op, bound, x.element) for bound in (min_value, max_value))
    if not any(bound and bound.rank for bound in (low, high)):
        return op.Clip(x, low, high)
    x = x if low is None else op.Max(x, low)
    return x if high is None else op.Min(x, high)


@function("where", "where_v2")
def where(op: Emitter, condition: Any, x: Any, y: Any) -> Value:
    return op.Where(tensor(op, condition, bool), *alike(op, x, y))


@function("ops.where")
def numpy_where(op: Emitter, condition: Any, x1: Any, x2: Any) -> Value:
    return where(op, condition, x1, x2)


@function("K.switch", "tf1.where")
def switch(op: Emitter, condition: Any, x: Any, y: Any) -> Value:
    """A condition of lower rank goes with the first axes."""
    condition, (x, y) = tensor(op, condition, bool), alike(op, x, y)
    missing = list(range(condition.rank, x.rank))
    return op.Where(op.Unsqueeze(condition, missing) if missing else condition, x, y)


@function("K.in_train_phase")
def in_train_phase(op: Emitter, x: Any, alt: Any, training: Any = None) -> Any:
    return x if training else alt


@function("reduce_any", "any")
def any_of(op: Emitter, x: Any, axis: Any = None, keepdims: bool = False) -> Value:
    return reduced("ReduceMax", op, op.cast(tensor(op, x, bool), np.int32), axis, keepdims) > 0


@function("reduce_all", "all")
def all_of(op: Emitter, x: Any, axis: Any = None, keepdims: bool = False) -> Value:
    return reduced("ReduceMin", op, op.cast(tensor(op, x, bool), np.int32), axis, keepdims) > 0


@function("reduce_variance", "var")
def variance(op: Emitter, x: Any, axis: Any = None, keepdims: bool = False) -> Value:
    x = real(op, x)
    return reduced("ReduceMean", op, square(op, x - reduced("ReduceMean", op, x, axis, True)), axis, keepdims)


@function("reduce_std", "std")
def deviation(op: Emitter, x: Any, axis: Any = None, keepdims: bool = False) -> Value:
    return op.Sqrt(variance(op, x, axis, keepdims))


@function("ops.moments")
def moments(op: Emitter, x: Any, axis: Any, keepdims: bool = False) -> tuple[Value, Value]:
    return reduced("ReduceMean", op, x, axis, keepdims), variance(op, x, axis, keepdims)


@function("tf.moments")
def tensorflow_moments(op: Emitter, x: Any, axis: Any, shift: Any = None, keepdims: bool = False) -> Any:
    return moments(op, x, axis, keepdims)


@function("tf.norm")
def norm(op: Emitter, x: Any, ord: Any = 2, axis: Any = None, keepdims: bool = False) -> Value:
    op_type = {1: "ReduceL1", 2: "ReduceL2", "euclidean": "ReduceL2", "fro": "ReduceL2", math.inf: "ReduceMax"}[ord]
    if ord not in ("euclidean", "fro") and isinstance(axis, list | tuple) and len(axis) > 1:
        raise UnsupportedError("it takes the norm of a matrix")
    return reduced(op_type, op, op.Abs(x) if ord == math.inf else x, axis, keepdims)


@function("ops.norm")
def numpy_norm(op: Emitter, x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Value:
    if ord is not None and axis is None and tensor(op, x).rank > 1:
        axis = [0, 1]
    return norm(op, x, "euclidean" if ord is None else ord, axis, keepdims)


@function("l2_normalize")
def l2_normalize(op: Emitter, x: Any, axis: Any = None, epsilon: float = 1e-12) -> Value:
    return x / op.Sqrt(op.Max(reduced("ReduceSum", op, square(op, x), axis, True), epsilon))


@function("ops.normalize")
def normalize(op: Emitter, x: Any, axis: Any = -1, order: int = 2, epsilon: float | None = None) -> Value:
    return x / op.Max(norm(op, x, order, axis, True), EPSILON if epsilon is None else epsilon)


@function("cumsum")
def cumsum(op: Emitter, x: Any, axis: Any = 0, exclusive: bool = False, reverse: bool = False) -> Value:
    return op.CumSum(x, tensor(op, axis), exclusive=exclusive, reverse=reverse)


@function("ops.cumsum")
def numpy_cumsum(op: Emitter, x: Any, axis: Any = None) -> Value:
    return cumsum(op, op.Reshape(x, [-1]), 0) if axis is None else cumsum(op, x, axis)


def _tensorflow_position(op_type: str, op: Emitter, x: Any, axis: Any = None, dtype: Any = "int64") -> Value:
    return op.cast(op.add(op_type, x, axis=plain(axis) or 0, keepdims=0), element_named(dtype))


def _backend_position(op_type: str, op: Emitter, x: Any, axis: Any = -1) -> Value:
    return _tensorflow_position(op_type, op, x, axis)


def _numpy_position(op_type: str, op: Emitter, x: Any, axis: Any = None, keepdims: bool = False) -> Value:
    if axis is None:
        x, axis = op.Reshape(x, [-1] + [1] * (x.rank - 1) * keepdims), 0
    return op.cast(op.add(op_type, x, axis=plain(axis), keepdims=bool(keepdims)), np.int32)


for _op_type in ("ArgMax", "ArgMin"):
    for _family, _position in {"tf": _tensorflow_position, "K": _backend_position, "ops": _numpy_position}.items():
        function(f"{_family}.{_op_type.lower()}")(functools.partial(_position, _op_type))


@function("top_k")
def top_k(
    op: Emitter, x: Any, k: Any = 1, sorted: bool = True, index_type: Any = "int32", is_stable: bool = True
) -> tuple[Value, Value]:
    values, indices = op.TopK(x, [plain(k)], outputs=2)
    return values, op.cast(indices, element_named(index_type))
