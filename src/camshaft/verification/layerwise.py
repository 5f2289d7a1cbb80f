"""Judges each tensor that an engine stores, computing its reference from the engine's own earlier tensors.

No error passes from one layer to the next, so this can tell a wrong layer from an ill-conditioned model. It also
finds a fault that a saturated softmax or an ArgMax hides from the outputs.
"""

import collections
import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from camshaft.ir.host_ops import Branch
from camshaft.onnx_graph.observing import Arrays
from camshaft.program.program import Body, Segment
from camshaft.runtime.engine import Engine
from camshaft.runtime.inner_tensors import inner_tensors
from camshaft.runtime.watching import ResolvedPlan, Watcher
from camshaft.verification import dataflow
from camshaft.verification.evaluation.nodes import EvaluationError, widened
from camshaft.verification.judge import Judge, Slice, Verdict, error_of, in_type_of

LARGEST_TELLING = 100


@dataclass(frozen=True)
class TensorVerdict:
    tensor: ir.Value
    verdict: Verdict
    error: float
    is_telling: bool = True  # whether its values are neither all zeros nor so large that they drown a bias


class _StopJudgingError(Exception):
    """Ends the engine's run at a tensor after which there is nothing to learn."""


def judge_layers(judge: Judge, engine: object, feed: Arrays, outputs: Arrays, is_real: bool) -> list[TensorVerdict]:
    """Judges the tensors in order, up to the first wrong or undefined one. `outputs` are those of an ordinary run.

    Anything but an Engine has only its outputs to judge.
    """
    segments = list(_segments_outside_loops(engine.program.body)) if isinstance(engine, Engine) else []
    watcher = _LayerWatcher(judge, segments, feed, outputs, is_real)
    with contextlib.suppress(_StopJudgingError):
        if isinstance(engine, Engine):
            engine.watch(feed, watcher)
        watcher.finish()
    return watcher.verdicts


def _segments_outside_loops(body: Body) -> Iterator[Segment]:
    """Yields the segments that run at most once. Those in a loop have other tensors in each iteration."""
    for step in body.steps:
        if isinstance(step, Segment):
            yield step
        elif isinstance(step.work, Branch):
            yield from (segment for inner in step.bodies for segment in _segments_outside_loops(inner))


class _LayerWatcher(Watcher):
    """Holds each of the engine's tensors only until the last one that is computed from it has been judged."""

    def __init__(self, judge: Judge, segments: list[Segment], feed: Arrays, outputs: Arrays, is_real: bool) -> None:
        self.verdicts: list[TensorVerdict] = []
        self._judge, self._is_real, graph = judge, is_real, judge.model.ir.graph
        self._segments = set(map(id, segments))
        computed = dataflow.outside_loops(graph)
        names = {location.name for segment in segments for location in segment.plans[0].locations}
        self._stored = {
            name: computed[name] for name in names & computed.keys() if computed[name] not in judge.unspecified
        }
        # The outputs are judged as the user gets them, unless the watched run draws other random numbers.
        random = dataflow.downstream(graph, dataflow.is_random)
        self._outputs = {value: outputs[str(value.name)] for value in judge.outputs if value not in random}
        self._held: dict[ir.Value, np.ndarray] = {value: feed[str(value.name)] for value in judge.model.inputs}
        boundary = set(self._stored.values())
        self._pending = {value: dataflow.upstream([value], boundary)[1] for value in {*boundary, *self._outputs}}
        self._readers = collections.Counter(value for starts in self._pending.values() for value in starts)

    def before_launch(self, resolved: ResolvedPlan) -> None:
        if id(resolved.segment) in self._segments:
            for location, array in inner_tensors(resolved):
                if (value := self._stored.get(location.name)) in self._pending:
                    self._receive(value, self._outputs.get(value, array))

    def finish(self) -> None:
        """Judges the outputs that no kernel has stored."""
        for value, array in self._outputs.items():
            if value in self._pending:
                self._receive(value, array)

    def _receive(self, value: ir.Value, got: np.ndarray) -> None:
        nodes, starts = dataflow.upstream([value], self._held)
        starts += [value] * (value in self._held)  # an input that is an output too
        part = Slice(value, nodes, {start: widened(self._held[start]) for start in starts})
        try:
            wanted = self._judge.evaluate(part)
            got = widened(got) if value in self._outputs else in_type_of(got, wanted)
            error = error_of(got, wanted)
            verdict = self._judge.verdict(part, got, wanted, error, self._is_real)
            found = TensorVerdict(value, verdict, error, _is_telling(wanted))
        except EvaluationError:
            found = TensorVerdict(value, Verdict.UNKNOWN, math.nan)
            got = in_type_of(got, np.empty(0, (value.dtype or ir.DataType.FLOAT).numpy()))
        self.verdicts.append(found)
        if found.verdict in (Verdict.WRONG, Verdict.UNDEFINED):
            raise _StopJudgingError
        if self._readers[value]:
            self._held[value] = got
        for start in self._pending.pop(value):
            self._readers[start] -= 1
            if not self._readers[start]:
                self._held.pop(start, None)


def _is_telling(x: np.ndarray) -> bool:
    return x.dtype.kind != "f" or x.size <= 1 or bool(0 < max(x.max(), -x.min()) <= LARGEST_TELLING)
