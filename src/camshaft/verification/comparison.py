"""Compares an engine with the reference on one set of inputs, and finds out what a difference means."""

import enum
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import onnx_ir as ir

from camshaft.io.formatting import typed
from camshaft.ir.dtypes import is_float
from camshaft.numerics import relative_error
from camshaft.onnx_graph.observing import Arrays
from camshaft.runtime.engine import Engine
from camshaft.verification import dataflow
from camshaft.verification.judge import Judge, Verdict, error_of
from camshaft.verification.layerwise import TensorVerdict, judge_layers
from camshaft.verification.reference import Reference
from camshaft.verification.wording import shapes_of


class SupportsRun(Protocol):
    """What can be verified: an engine, a converted model in ONNX Runtime, or a PyTorch module."""

    def run(self, inputs: Mapping[str, Any]) -> dict[str, np.ndarray]: ...


class Finding(enum.Enum):
    AGREES = enum.auto()
    LAYERS_AGREE = enum.auto()  # an output differs, but only since the model amplifies rounding errors
    UNJUDGED = enum.auto()  # an output differs, and some layer can be neither cleared nor blamed
    UNDEFINED = enum.auto()  # an output differs after the model has overflowed, or is undefined, on made-up inputs
    HIDDEN_FAULT = enum.auto()  # a layer is wrong, but the outputs do not show it
    WRONG = enum.auto()


CLEARED = (Finding.AGREES, Finding.LAYERS_AGREE)


@dataclass(frozen=True)
class OutputComparison:
    finding: Finding
    error: float  # of the worst output
    reason: str = ""  # unless it agrees
    informative: frozenset[str] = frozenset()  # the outputs that held values large enough to show a fault
    layers: int = 0  # how many tensors agreed one by one
    is_telling: bool = True  # whether all of those had values on which a fault would show
    in_fp64: bool = False  # whether an output agreed only with the evaluation in FP64
    needs_precision: bool = False  # rounding errors have added up, with no flipped decision, to more than the bound


class Comparer:
    """Compares engines with one model. ONNX Runtime runs all of it, and only a difference is looked into."""

    def __init__(self, judge: Judge) -> None:
        self.judge, self.reference = judge, Reference(judge.model)
        self._graph = judge.model.ir.graph
        self._outputs = {str(value.name): value for value in judge.outputs}

    def compare(
        self, engine: SupportsRun, feed: Arrays, wanted: Arrays, is_real: bool, is_thorough: bool
    ) -> OutputComparison:
        """Runs the engine on one feed, and compares its outputs with `wanted`.

        With `is_thorough`, the layers are judged even where the outputs agree, and differences are settled in FP64.
        """
        got, wanted = engine.run(feed), {name: wanted[name] for name in self._outputs}
        errors = {name: error_of(got[name], x) for name, x in wanted.items()}
        differing = [name for name in wanted if not errors[name] <= self.judge.tolerance(wanted[name])]
        by_layer = is_thorough and isinstance(engine, Engine)
        layers = judge_layers(self.judge, engine, feed, got, is_real) if differing or by_layer else []
        if layers and layers[-1].verdict is Verdict.WRONG:
            return self._blame(
                layers[-1], {name: difference_of(got[name], wanted[name]) for name in differing}, errors, feed
            )
        if differing and layers and layers[-1].verdict is Verdict.UNDEFINED:
            reason = f"the tensor {layers[-1].tensor.name!r} {Verdict.UNDEFINED.value} on {shapes_of(feed)}"
            return OutputComparison(Finding.UNDEFINED, math.inf, reason)

        doubtful = [layer for layer in layers if layer.verdict is not Verdict.AGREES]
        beyond = [
            name for name in differing if not errors[name] <= self.judge.bound or not self._is_cleared(name, layers)
        ]
        settled = self._settled_in_fp64(beyond, feed, got) if is_thorough else {}
        errors |= settled
        unexplained = [name for name in beyond if name not in settled]
        common: dict[str, Any] = {
            "error": max(errors.values(), default=0.0),
            "informative": frozenset(name for name in wanted if self._is_informative(got[name], wanted[name])),
            "layers": len(layers) - len(doubtful),
            "is_telling": all(layer.is_telling for layer in layers),
            "in_fp64": bool(settled),
        }
        if not unexplained:
            return OutputComparison(Finding.AGREES, **common)
        spoilt = [name for name in unexplained if _is_spoilt(got[name], wanted[name])]
        name = max(spoilt or unexplained, key=lambda name: (not self._is_cleared(name, layers), errors[name]))
        finding, excuse = self._excuse(name, layers)
        if spoilt and finding is Finding.LAYERS_AGREE:
            finding, excuse = Finding.UNJUDGED, "every tensor agrees layer by layer, so rounding errors lead to them"
        common["informative"] |= {name for name in unexplained if holds_values(wanted[name])}
        difference = difference_of(got[name], wanted[name])
        return OutputComparison(
            finding,
            reason=f"{name!r} differs {difference} on {self._shapes(name, feed)}, but {excuse}",
            needs_precision=bool(spoilt) or not all(map(self._may_jump, unexplained)),
            **common,
        )

    def is_far_off(self, got: Arrays, wanted: Arrays) -> bool:
        """Whether an output that no decision can flip is beyond the bound by a finite error."""
        beyond = (name for name in self._outputs if self.judge.bound < error_of(got[name], wanted[name]) < math.inf)
        return not all(map(self._may_jump, beyond))

    def _blame(
        self, layer: TensorVerdict, differing: Mapping[str, str], errors: Mapping[str, float], feed: Arrays
    ) -> OutputComparison:
        tensor = f"the tensor {layer.tensor.name!r}"
        if not differing:
            reason = f"the outputs agree on {shapes_of(feed)}, but {tensor} differs by {layer.error:.1e}"
            return OutputComparison(Finding.HIDDEN_FAULT, max(errors.values()), reason)
        affected = dataflow.downstream(self._graph, lambda node: node is layer.tensor.producer())
        name = max(differing, key=lambda name: (self._outputs[name] in affected, errors[name]))
        reason = f"the output {name!r} differs from ONNX Runtime's {differing[name]} on {self._shapes(name, feed)}"
        origin = "" if layer.tensor.name == name else f", beginning at {tensor}"
        return OutputComparison(Finding.WRONG, errors[name], reason + origin)

    def _settled_in_fp64(self, differing: Sequence[str], feed: Arrays, got: Arrays) -> dict[str, float]:
        """Returns the errors of the outputs on which the engine is right, and ONNX Runtime less accurate."""
        random = dataflow.downstream(self._graph, dataflow.is_random) if differing else ()
        outputs = {value: got[name] for name in differing if (value := self._outputs[name]) not in random}
        if not outputs:
            return {}
        known = {value: feed[str(value.name)] for value in self.judge.model.inputs}
        errors = self.judge.errors_in_fp64(dataflow.upstream(outputs, known)[0], known, outputs)
        return {str(x.name): error for x, error in errors.items() if error <= self.judge.tolerance(outputs[x])}

    def _is_informative(self, got: np.ndarray, wanted: np.ndarray) -> bool:
        """Whether the output agrees for another reason than being empty, all zeros, undefined or tiny."""
        is_close = not is_float(wanted.dtype) or relative_error(got, wanted, min_magnitude=0) <= self.judge.bound
        return is_close and holds_values(wanted)

    def _doubts(self, name: str, layers: Sequence[TensorVerdict]) -> list[TensorVerdict]:
        """Returns the tensors on the way to an output that could not be judged."""
        nodes = set(dataflow.upstream([self._outputs[name]], ())[0])
        return [layer for layer in layers if layer.verdict is not Verdict.AGREES and layer.tensor.producer() in nodes]

    def _is_cleared(self, name: str, layers: Sequence[TensorVerdict]) -> bool:
        return not self._doubts(name, layers) and not self._follows(name, dataflow.is_random)

    def _excuse(self, name: str, layers: Sequence[TensorVerdict]) -> tuple[Finding, str]:
        if self._follows(name, dataflow.is_random):
            return Finding.UNJUDGED, "the model draws random numbers"
        agreeing = sum(layer.verdict is Verdict.AGREES for layer in layers)
        if doubts := self._doubts(name, layers):
            first = doubts[0]
            subject = "it" if first.tensor.name == name else f"the tensor {first.tensor.name!r} before it"
            others = f"; {agreeing} of {len(layers)} tensors agree layer by layer" if agreeing else ""
            return Finding.UNJUDGED, f"{subject} {first.verdict.value} there{others}"
        cause = "is ill-conditioned"
        if self._may_jump(name):
            cause = "follows a decision, such as ArgMax or a rounding, whose inputs agree"
        return Finding.LAYERS_AGREE, f"it {cause}; every tensor before it agrees layer by layer"

    def _follows(self, name: str, is_source: Callable[[ir.Node], bool]) -> bool:
        return self._outputs[name] in dataflow.downstream(self._graph, is_source)

    def _may_jump(self, name: str) -> bool:
        """Whether a flipped decision or a random number can change the output, whatever the precision."""
        return self._follows(name, lambda node: dataflow.is_random(node) or self.judge.decides(node))

    def _shapes(self, name: str, feed: Arrays) -> str:
        """Names only the inputs that the output depends on."""
        needed = {value.name for value in dataflow.upstream([self._outputs[name]], set(self.judge.model.inputs))[1]}
        return shapes_of({name: x for name, x in feed.items() if name in needed} or feed)


def difference_of(got: np.ndarray, wanted: np.ndarray) -> str:
    if (got.dtype, got.shape) != (wanted.dtype, wanted.shape):
        return f"in being {typed(got.dtype, got.shape)} and not {typed(wanted.dtype, wanted.shape)}"
    error = error_of(got, wanted)
    if math.isfinite(error):
        return f"by {error:.1e}"
    return "in having NaNs or infinities" if _is_spoilt(got, wanted) else "in its NaNs or infinities"


def _is_spoilt(got: np.ndarray, wanted: np.ndarray) -> bool:
    """Whether only the engine has NaNs or infinities."""
    return is_float(got.dtype) and bool(np.isfinite(wanted).all()) and not np.isfinite(got).all()


def holds_values(x: np.ndarray) -> bool:
    """Whether some element is finite and not 0."""
    return bool(np.any(x[np.isfinite(x)] if is_float(x.dtype) else x))
