"""Judges one tensor against the nodes that compute it."""

import enum
import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from camshaft.ir.dtypes import is_float
from camshaft.ir.scalars import FLOAT8, INT8_TYPES
from camshaft.numerics import ENGINE_TOLERANCE, MIN_MAGNITUDE, WIDEST_TOLERANCE, relative_error
from camshaft.onnx_graph.model import Model
from camshaft.program.program import State
from camshaft.verification import dataflow
from camshaft.verification.evaluation.fp64 import Fp64Interpreter
from camshaft.verification.evaluation.interpreter import Interpreter
from camshaft.verification.evaluation.nodes import EvaluationError, NodeRunner, Operand
from camshaft.verification.evaluation.perturbed import QUANTIZED_BY_REFERENCE, PerturbingInterpreter

SPREAD_FACTOR = 4  # how much further than the perturbed reference a correct engine may move
PERTURBATIONS = tuple(itertools.product(range(3), (1, -1)))  # seeds and signs; the first that suffice end the search
FEW_FLIPS = 0.01  # the share of a tensor's elements that close decisions may flip without making it ill-conditioned


class Verdict(enum.Enum):
    """How a tensor compares. The value is the reason that a report gives."""

    AGREES = "agrees"
    WRONG = "is wrong"
    ILL_CONDITIONED = "is ill-conditioned"
    UNDEFINED = "overflows or is undefined"
    RANDOM = "depends on random numbers"
    UNKNOWN = "cannot be evaluated node by node"


@dataclass(frozen=True)
class Slice:
    """The nodes that compute one tensor, and the values of the tensors that they start from."""

    result: ir.Value
    nodes: Sequence[ir.Node]
    known: Mapping[ir.Value, Operand]


class Judge:
    """Holds tensors against one model, to the tolerance of the lowest precision on either side."""

    def __init__(self, model: Model, precision: str, states: Sequence[State] = ()) -> None:
        self.model, self.precision = model, _lowest_precision(model, precision)
        self.bound = WIDEST_TOLERANCE[self.precision]
        self.unspecified = dataflow.padded_caches(model, states)
        self.outputs = [value for value in model.ir.graph.outputs if value not in self.unspecified]

    @functools.cached_property
    def runner(self) -> NodeRunner:
        return NodeRunner(self.model)

    @functools.cached_property
    def from_data(self) -> set[ir.Value]:
        return dataflow.from_data(self.model)

    def tolerance(self, wanted: np.ndarray) -> float:
        is_code = self.precision == "int8" and wanted.dtype in INT8_TYPES
        return ENGINE_TOLERANCE[self.precision] if is_float(wanted.dtype) or is_code else 0

    def decides(self, node: ir.Node) -> bool:
        """Whether a rounding error can flip the node's result."""
        return node.op_type in dataflow.DISCONTINUOUS_OPS and not self.from_data.isdisjoint(node.inputs)

    def evaluate(self, part: Slice) -> Operand:
        return Interpreter(self.runner).run(part.nodes, part.known, [part.result])[0]

    def verdict(self, part: Slice, got: np.ndarray, wanted: np.ndarray, error: float, is_real: bool) -> Verdict:
        """Holds the `error_of` the two to the tolerance. Beyond it, asks FP64, and then what rounding errors can do."""
        tolerance = self.tolerance(wanted)
        if error <= tolerance:
            return Verdict.AGREES
        if dataflow.draws_random_numbers(part.nodes):
            return Verdict.RANDOM
        if not is_real and _is_undefined(part, got, wanted, tolerance):
            return Verdict.UNDEFINED
        if self.errors_in_fp64(part.nodes, part.known, {part.result: got}).get(part.result, math.inf) <= tolerance:
            return Verdict.AGREES
        excess = np.sort(_distances(got, wanted), axis=None)[::-1] - tolerance
        excess = excess[excess > 0]
        if not self._is_within_rounding(part, wanted, excess):
            return Verdict.WRONG
        is_close = error <= self.bound or len(excess) <= FEW_FLIPS * wanted.size
        return Verdict.AGREES if is_close else Verdict.ILL_CONDITIONED

    def errors_in_fp64(
        self, nodes: Sequence[ir.Node], known: Mapping[ir.Value, Operand], got: Mapping[ir.Value, np.ndarray]
    ) -> dict[ir.Value, float]:
        """Returns the error of each tensor against the nodes' result in FP64, or nothing if that cannot be had."""
        try:
            results = Fp64Interpreter(self.runner).run(nodes, known, list(got))
        except EvaluationError:
            return {}
        pairs = zip(got.items(), results, strict=True)
        return {value: error_of(x, in_type_of(exact, x)) for (value, x), exact in pairs}

    def _is_within_rounding(self, part: Slice, wanted: np.ndarray, excess: np.ndarray) -> bool:
        """Whether rounding errors move as many elements of the reference as far. `excess` is in descending order."""
        spread = np.zeros(wanted.shape, "f4")
        for seed, sign in PERTURBATIONS:
            interpreter = PerturbingInterpreter(self.runner, self.from_data, self.precision, seed, sign)
            known = {value: interpreter.stored(x) for value, x in part.known.items()}
            (moved,) = interpreter.run(part.nodes, known, [part.result])
            if moved.shape != wanted.shape:
                return True
            spread = np.maximum(spread, _distances(moved, wanted))
            largest = np.sort(spread, axis=None)[::-1][: len(excess)]
            if len(largest) == len(excess) and np.all(excess <= SPREAD_FACTOR * largest):
                return True
        return False


def error_of(got: np.ndarray, wanted: np.ndarray) -> float:
    """Returns the relative error. 8-bit integers may be pixels or quantised floats, so being off by one is small."""
    error = relative_error(*_beyond_fp8_step(got, wanted))
    if wanted.dtype in INT8_TYPES and 0 < error <= 1:
        return relative_error(got.astype("f4"), wanted.astype("f4"))
    return error


def _beyond_fp8_step(got: np.ndarray, wanted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns FP8 arrays as FP32, and equal where they are neighbours, since a close value may round either way."""
    if not (got.dtype == wanted.dtype == FLOAT8 and got.shape == wanted.shape):
        return got, wanted
    is_neighbour = np.abs(got.view("u1").astype("i2") - wanted.view("u1")) <= 1
    return np.where(is_neighbour, wanted, got).astype("f4"), wanted.astype("f4")


def in_type_of(x: np.ndarray, like: np.ndarray) -> np.ndarray:
    """Converts between float types, and leaves any other difference of type to be found."""
    with np.errstate(over="ignore"):
        return x.astype(like.dtype, copy=False) if is_float(x.dtype) and is_float(like.dtype) else x


def _distances(got: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Returns each element's part in `error_of`."""
    got, wanted = _beyond_fp8_step(got, wanted)
    if got.shape != wanted.shape or got.dtype != wanted.dtype:
        return np.full(max(wanted.size, 1), np.inf)
    if wanted.dtype.kind != "f" and wanted.dtype not in INT8_TYPES:
        return np.asarray(got != wanted, "f4")
    got, wanted = (x.astype(np.result_type(x, "f4"), copy=False) for x in (got, wanted))
    magnitude = np.abs(wanted[np.isfinite(wanted)]).max(initial=MIN_MAGNITUDE)
    with np.errstate(all="ignore"):
        distances = np.nan_to_num(np.abs(got - wanted) / magnitude, nan=np.inf, posinf=np.inf)
    return np.where((got == wanted) | (np.isnan(got) & np.isnan(wanted)), 0, distances)


def _is_undefined(part: Slice, got: np.ndarray, wanted: np.ndarray, tolerance: float) -> bool:
    """Whether the difference comes from a NaN, an overflow or a window larger than its image, where runtimes differ."""
    if not got.size and any(node.op_type in ("MaxPool", "AveragePool", "LpPool") for node in part.nodes):
        return True
    if any(isinstance(x, np.ndarray) and x.dtype.kind == "f" and np.isnan(x).any() for x in part.known.values()):
        return True
    if wanted.dtype.kind != "f" or got.shape != wanted.shape:
        return False
    finite = np.isfinite(wanted)
    return error_of(got[finite], wanted[finite]) <= tolerance


def _lowest_precision(model: Model, precision: str) -> str:
    """Returns the lowest of the engine's precision, the reference's and the model's own."""
    graph = model.ir.graph
    if any(node.op_type in QUANTIZED_BY_REFERENCE for node in graph.all_nodes()):
        return "int8"
    types = {value.dtype for value in [*graph.inputs, *graph.initializers.values()]}
    types |= {ir.DataType(node.attributes.get_int("to", 1)) for node in graph.all_nodes() if node.op_type == "Cast"}
    if ir.DataType.BFLOAT16 in types and precision != "int8":
        return "bf16"
    return "fp16" if ir.DataType.FLOAT16 in types and precision in ("fp32", "tf32") else precision
