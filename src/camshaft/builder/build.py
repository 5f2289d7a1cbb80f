"""From a model to a verified engine, stage by stage."""

import contextlib
import itertools
import statistics
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from camshaft.builder import samples
from camshaft.builder.cache import cache_folder
from camshaft.builder.options import Options
from camshaft.builder.progress import Progress
from camshaft.builder.segments import SegmentCompiler
from camshaft.builder.timings import Timings
from camshaft.builder.verification import Verifier
from camshaft.builder.workshop import Workshop
from camshaft.errors import InputError, UnsupportedError, VerificationError
from camshaft.operators.inputs import declare_inputs
from camshaft.operators.lowering import lower, refusal
from camshaft.operators.scopes import Scope
from camshaft.passes.stages import live_hosts
from camshaft.readers import Model, reread
from camshaft.runtime.device import Device
from camshaft.runtime.engine import Engine
from camshaft.runtime.program import Fallback, HostStep, Port, Program, Segment, sizes_in
from camshaft.runtime.report import FallbackNode, Report
from camshaft.runtime.timing import compute_seconds, seconds_by_step

Verify = bool | Mapping[str, Any]


def build_engine(
    model: Model, device: Device, options: Options, verify: Verify, progress: Progress, timing_file: Path | None = None
) -> Engine:
    began = time.perf_counter()
    cache = None if model.source.secret else cache_folder()
    shop = Workshop(device, options, progress, cache, Timings(cache, timing_file))
    if options.inputs or options.outputs:
        model.cut(options.inputs, options.outputs)
    program, report = _compile(model, shop, verify if isinstance(verify, Mapping) else {})
    shop.timings.save()
    engine = Engine(program, report, device, device.target, model.source, options.as_json())
    if verify is not False:
        progress.begin("Verifying")
        _verify(model, engine, device, options, verify)
    report.build_seconds = time.perf_counter() - began
    return engine


def _compile(model: Model, shop: Workshop, real: Mapping[str, Any]) -> tuple[Program, Report]:
    device, options = shop.device, shop.options
    shop.progress.begin("Lowering and fusing")
    inputs = declare_inputs(model.inputs, options.shapes)
    fed = len(inputs.sizes)
    scope = lower(model, inputs)
    fallbacks = tuple(dict.fromkeys(_fallbacks(scope)))
    if fallbacks and not options.fallback:
        raise UnsupportedError(refusal(fallbacks, "allow fallback to ONNX Runtime"))
    hinted = sizes_in(
        {name: x.shape for name, x in inputs.tensors.items()}, {name: np.shape(x) for name, x in real.items()}
    )
    usual = samples.usual_sizes(scope.inputs, hinted | inputs.usual, scope.requirements, inputs.labels)
    compiler = SegmentCompiler(shop)
    outputs = {str(value.name): x for value, x in zip(model.ir.graph.outputs, scope.outputs, strict=True)}
    scope.outputs = list(outputs.values())
    ports = tuple(Port(name, x.dtype, x.shape) for name, x in outputs.items())
    body = compiler.body(scope, usual)
    program = Program(body, ports, compiler.support, tuple(inputs.labels), tuple(usual[n] for n in range(fed)))

    notes = []
    if compiler.precision != options.precision:
        notes.append(f"this device has no fast {options.precision}, so the engine runs in fp32")
    dropped = {(t.tactic, t.problem): layer.name for layer in compiler.layers for t in layer.trials if t.is_faulty}
    notes += [f"dropped {tactic} for {name}: {why}" for (tactic, why), name in dropped.items()]
    report = Report(
        model=model.source.name,
        device=device.name,
        precision=compiler.precision,
        nodes=sum(node.op_type != "Constant" for node in model.ir.graph.all_nodes()),
        layers=tuple(compiler.layers),
        weight_bytes=compiler.weight_bytes,
        arena_bytes=compiler.arena_bytes,
        tactics_timed=compiler.timed,
        timings_reused=compiler.reused,
        fallbacks=fallbacks,
        notes=notes,
    )
    return program, report


def _fallbacks(scope: Scope) -> Iterator[FallbackNode]:
    for host in live_hosts(scope):
        yield from host.fallbacks
        for inner in host.scopes:
            yield from _fallbacks(inner)


def _verify(model: Model, engine: Engine, device: Device, options: Options, verify: Verify) -> None:
    program, report = engine.program, engine.report
    requirements = [
        requirement for step in program.body.steps if isinstance(step, Segment) for requirement in step.requirements
    ]
    usual = dict(enumerate(program.usual))
    if isinstance(verify, Mapping):
        feeds = [{name: np.asarray(array, order="C") for name, array in engine.accept(verify).items()}]
    else:
        two = [usual, samples.other_sizes(program.inputs, usual, requirements)]
        feeds = [samples.made_up_inputs(program.inputs, sizes) for sizes in two if sizes is not None]

    def build_up_to(outputs: Sequence[str]) -> tuple[Model, Engine]:
        shorter = reread(model.source)
        shorter.cut(options.inputs, outputs)
        shapes = {name: shape for name, shape in options.shapes.items() if any(x.name == name for x in shorter.inputs)}
        return shorter, build_engine(shorter, device, Options(options.precision, shapes, effort=0), False, Progress())

    report.verification = Verifier(model, report.precision, build_up_to).verify(
        engine, feeds, isinstance(verify, Mapping)
    )
    if report.verification.outcome == "failed":
        remedy = (
            "pass real inputs to verify on"
            if report.precision == "fp32"
            else "build in fp32, or pass real inputs to verify on"
        )
        raise VerificationError(f"verification failed: {report.verification.detail}; {remedy}")
    with contextlib.suppress(InputError):  # the made-up inputs do not suit the model, as the verification says
        _time(engine, feeds[0])


def _time(engine: Engine, feed: Mapping[str, Any]) -> None:
    report = engine.report
    report.latency = statistics.median(compute_seconds(engine, feed, duration=0.05))
    if report.fallbacks:
        times = seconds_by_step(engine, feed)
        falls_back = [isinstance(s, HostStep) and isinstance(s.work, Fallback) for s in engine.program.body.steps]
        share = sum(itertools.compress(times, falls_back)) / sum(times)
        report.notes.append(f"ONNX Runtime takes {share:.0%} of the time, not counting any inside If and Loop")
