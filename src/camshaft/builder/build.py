"""From a model to a verified engine: settles each layer's precision, compiles, verifies and times."""

import contextlib
import dataclasses
import itertools
import os
import statistics
import time
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from camshaft.autotune.cache import cache_folder
from camshaft.autotune.context import BuildContext
from camshaft.autotune.timings import Timings
from camshaft.autotune.worker_pool import WORKERS
from camshaft.builder.against_floats import fastest_engine
from camshaft.builder.destination import Destination
from camshaft.builder.engines import BuiltEngine, compile_engine
from camshaft.builder.slow_layers import slow_layer_notes
from camshaft.builder.widening import amplifies_rounding, first_layers, layers_at_fault, out_of_range
from camshaft.errors import InputError, OptionError, UnsupportedError, VerificationError
from camshaft.ir.host_ops import Fallback
from camshaft.ir.scalars import FLOAT16
from camshaft.lowering.naming import name_of
from camshaft.lowering.placement import nodes_named
from camshaft.onnx_graph.model import Model
from camshaft.onnx_graph.observing import Arrays, outputs_of
from camshaft.onnx_graph.optimum import with_every_state_returned
from camshaft.passes.precision import STORAGE_TYPES
from camshaft.program.options import Options
from camshaft.program.program import HostStep
from camshaft.program.report import Verification
from camshaft.progress import Progress
from camshaft.quantize.accuracy import accuracy_of, float_layers_for_budget
from camshaft.quantize.layers import quantizable_layers
from camshaft.runtime.engine import Engine
from camshaft.timing.compute import compute_seconds, seconds_by_step
from camshaft.verification.feeds import FeedSource, VerificationFeeds, accepted_batches, feeds_for
from camshaft.verification.original import with_original
from camshaft.verification.verifier import Verifier

Verify = bool | Mapping[str, Any]
WIDENINGS = 3  # each mends the engine on one set of inputs


def build_engine(
    model: Model,
    destination: Destination,
    options: Options,
    verify: Verify,
    progress: Progress,
    timing_file: Path | None = None,
    examples: Sequence[Arrays] = (),
    error_budget: float | None = None,
) -> Engine:
    """Builds an engine from a model that is cut already. `examples` are real inputs to measure INT8 accuracy on."""
    began, model = time.perf_counter(), with_every_state_returned(model, options.state)
    if options.effort and destination.timer:  # there will be many kernels to compile
        WORKERS.start(destination.target.kind)
    cache = None if model.source.secret else cache_folder()
    dump = None if model.source.secret else os.environ.get("CAMSHAFT_DUMP")
    real_inputs = verify if isinstance(verify, Mapping) else {}
    timings = Timings(cache, timing_file)
    if not destination.timer:
        measured = timings.as_measured(destination.target, destination.threads)
        destination = dataclasses.replace(destination, target=measured)
    context = BuildContext(options, progress, cache, timings, Path(dump) if dump else None)
    build = _Build(model, destination, context, real_inputs, examples)
    if error_budget is not None:
        build.meet_error_budget(error_budget)
    built = build.compiled()
    if verify is not False and built.engine.is_runnable:
        built = build.verified(built)
    elif verify is not False:
        reason = f"this machine cannot run code for {destination.target.platform}; run `camshaft compare` there"
        built.engine.report.verification = Verification("skipped", reason)
    timings.save(destination.target if destination.timer else None)
    build.complete_report(built.engine)
    built.engine.report.build_seconds = time.perf_counter() - began
    return built.engine.stateful


class _Build:
    """One build, with the layer precisions that it has settled so far."""

    def __init__(
        self,
        model: Model,
        destination: Destination,
        context: BuildContext,
        real_inputs: Mapping[str, Any],
        examples: Sequence[Arrays],
    ) -> None:
        self.model = model
        self.destination = destination
        self.context = context
        self.real_inputs = real_inputs
        self.examples = examples
        self.pins = {
            name_of(node): precision
            for pattern, precision in context.options.layer_precisions.items()
            for node in nodes_named(model.ir.graph, [pattern])
        }
        scales = context.options.scales
        layers = quantizable_layers(model, context.options.precision) if scales else {}
        self.has_range = {name: bool(scales.get(str(layer.x.name))) for name, layer in layers.items()}
        self.widened: list[str] = []
        self.notes: list[str] = []
        self.verified_on: Sequence[Arrays] = ()

    def _widen(self, names: Collection[str], precision: str, reason: str) -> None:
        """Pins nodes to a wider precision. The stored options get the pins too, so that a rebuild is as accurate."""
        options, pins = self.context.options, dict.fromkeys(names, precision)
        kept = {pattern: each for pattern, each in options.layer_precisions.items() if pattern not in pins}
        self.context = dataclasses.replace(
            self.context, options=dataclasses.replace(options, layer_precisions=kept | pins)
        )
        self.pins |= pins
        self.widened += pins
        if pins:
            shown = ", ".join(list(pins)[:8]) + f" and {len(pins) - 8} more" * (len(pins) > 8)
            self.notes.append(f"{reason}: {shown}")

    def meet_error_budget(self, budget: float) -> None:
        """Pins the most sensitive layers to floats, until the quantised model's error is within the budget."""
        options = self.context.options
        if not options.scales or not self.examples:
            raise OptionError("an error budget needs the precision int8 or fp8, and calibration data, not a cache")
        names = float_layers_for_budget(self.model, options, self.pins, self.examples, budget, self.context.progress)
        self._widen(names, options.floats, "kept in floats for the error budget")

    def _compile(
        self, model: Model, context: BuildContext, pins: Mapping[str, str], real_inputs: Mapping[str, Any]
    ) -> BuiltEngine:
        """Compiles with `pins` added to the build's own, tuned for the shapes of `real_inputs` if there are any."""
        shapes = {name: np.shape(array) for name, array in real_inputs.items()}
        context = dataclasses.replace(context, pins={**self.pins, **pins}, example_shapes=shapes)
        return compile_engine(model, self.destination, context)

    def compiled(self) -> BuiltEngine:
        """Compiles the model. In 8 bits it also benchmarks engines with layers in floats, and returns the fastest."""
        options = self.context.options

        def compile_with_floats(names: Collection[str]) -> BuiltEngine:
            return self._compile(self.model, self.context, dict.fromkeys(names, options.floats), self.real_inputs)

        built = compile_with_floats(())
        unpinned = [name for name, has_range in self.has_range.items() if has_range and name not in self.pins]
        if not unpinned or not options.effort or not self.destination.timer:
            return built
        feed = self._feeds_for(built).inputs[0]
        return fastest_engine(built, unpinned, compile_with_floats, feed, options.precision)

    def _feeds_for(self, built: BuiltEngine) -> VerificationFeeds:
        return feeds_for(self.model, built.engine, self.real_inputs, self.examples, built.state_dims)

    def verified(self, built: BuiltEngine) -> BuiltEngine:
        """Verifies and times an engine. One that fails below FP32 is built again with the layers at fault in FP32."""
        self.context.progress.begin("Verifying")
        feeds = self._feeds_for(built)
        found = _verifier_of(built).check(built.engine, feeds.inputs, feeds.source, feeds.spares())
        for _ in range(WIDENINGS if built.floats != "fp32" else 0):
            feed, may_be_noise = found.inaccurate_on, feeds.source is FeedSource.RANDOM and not found.has_failed
            if not feed or not (faulty := self._nodes_needing_fp32(built, feed, may_be_noise)):
                break
            self._widen(faulty, "fp32", f"kept in fp32, since verification failed in {built.floats}")
            built = self.compiled()
            found = _verifier_of(built).check(built.engine, feeds.inputs, feeds.source, feeds.spares())
        if found.has_failed:
            remedy = "build in fp32, or pass" if built.floats != "fp32" else "pass"
            raise VerificationError(
                f"verification failed: {found.verification.detail}; {remedy} real inputs to verify on"
            )
        self.verified_on = found.compared
        verification = built.engine.report.verification = with_original(found.verification, self.model, found.compared)
        if verification.outcome == "failed":
            raise VerificationError(f"verification failed: {verification.detail}; torch.onnx.export tells more")
        if self.destination.timer and found.first_is_runnable:
            with contextlib.suppress(InputError):  # random inputs do not suit the model, as the verification says
                _measure_latency(built.engine, feeds.inputs[0])
        return built

    def _nodes_needing_fp32(self, built: BuiltEngine, feed: Arrays, may_be_noise: bool) -> list[str]:
        """With `may_be_noise`, every layer agrees, and only made-up inputs show that their errors add up."""
        progress = self.context.progress
        progress.begin("Finding the layers that need fp32")
        options = dataclasses.replace(self.context.options, effort=0)
        untuned = dataclasses.replace(self.context, options=options, progress=Progress(), dump=None)

        def passes(names: Collection[str]) -> bool:
            progress.log(f"Trying {len(names)} nodes in fp32")
            tried = self._compile(self.model, untuned, dict.fromkeys(names, "fp32"), self.real_inputs)
            return _verifier_of(tried).is_accurate(tried.engine, feed)

        known = {name_of(node) for node in self.model.ir.graph.all_nodes()}
        layers, stored = built.engine.report.layers, STORAGE_TYPES.get(built.floats, FLOAT16)  # TF32 has FP16's digits
        is_noise = may_be_noise and amplifies_rounding(self.model, feed, stored)
        suspects = out_of_range(self.model, [feed]) if built.floats == "fp16" and not is_noise else ()
        faulty = layers_at_fault(first_layers(layers) if is_noise else layers, suspects, passes) or ()
        return [name for name in faulty if name in known and name not in self.widened]

    def complete_report(self, engine: Engine) -> None:
        """Adds the widened layers to the report, and for a quantised engine the accuracy against the float model."""
        report, options = engine.report, self.context.options
        report.widened = (*self.widened, *report.widened)
        report.notes = self.notes + report.notes
        if missing := [name for name, has_range in self.has_range.items() if not has_range]:
            report.notes.append(f"{len(missing)} layers have no range, so stay in floats; the first is {missing[0]}")
        if options.scales and not engine.is_runnable:
            accuracy = f"the accuracy of {options.precision.upper()}"
            report.notes.append(f"{accuracy} was not measured, since this machine cannot run the engine")
        elif options.scales:
            feeds = accepted_batches(self.examples, engine)
            self._measure_accuracy(engine, feeds or ([engine.accept(self.real_inputs)] if self.real_inputs else []))
        elif options.quantize:
            self._measure_accuracy(engine, self.verified_on[:1])

    def _measure_accuracy(self, engine: Engine, feeds: Sequence[Arrays]) -> None:
        """Measures the outputs that a call returns, and so leaves out the state."""
        names = [port.name for port in engine.program.call_outputs]
        if feeds and names:
            self.context.progress.begin("Measuring accuracy")
            with contextlib.suppress(UnsupportedError):  # by ONNX Runtime, as the verification says
                wanted = [{name: outputs[name] for name in names} for outputs in outputs_of(self.model, feeds)]
                engine.report.accuracy = accuracy_of(map(engine.run, feeds), wanted)


def _verifier_of(built: BuiltEngine) -> Verifier:
    return Verifier(built.model, built.precision, built.engine.program.states, built.state_dims)


def _measure_latency(engine: Engine, feed: Mapping[str, Any]) -> None:
    """Adds the engine's latency to its report, and notes on slow layers and on ONNX Runtime's share."""
    report = engine.report
    report.latency = statistics.median(compute_seconds(engine, feed, duration=0.05))
    report.notes += slow_layer_notes(engine, feed, report.latency)
    if report.fallbacks:
        times = seconds_by_step(engine, feed)
        falls_back = [isinstance(s, HostStep) and isinstance(s.work, Fallback) for s in engine.program.body.steps]
        share = sum(itertools.compress(times, falls_back)) / sum(times)
        report.notes.append(f"ONNX Runtime takes {share:.0%} of the time, not counting any inside If and Loop")
