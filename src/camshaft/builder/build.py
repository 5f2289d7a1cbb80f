"""From a model to a verified engine, stage by stage."""

import os
import statistics
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from camshaft.builder import samples
from camshaft.builder.assembly import assemble, describe
from camshaft.builder.options import Options
from camshaft.builder.progress import Progress
from camshaft.builder.tuning import Tuner
from camshaft.builder.verification import Verifier
from camshaft.errors import InputError, VerificationError
from camshaft.graph.extents import evaluate
from camshaft.graph.listing import listing
from camshaft.graph.tensor import Graph
from camshaft.kernels.backend import backend_for
from camshaft.kernels.tactic import Machine
from camshaft.operators.inputs import declare_inputs
from camshaft.operators.lowering import lower
from camshaft.passes.layers import placed_layers
from camshaft.passes.layout import lay_out
from camshaft.passes.pipeline import optimize
from camshaft.passes.precision import store_as_halves
from camshaft.readers import Model, reread
from camshaft.runtime.device import Device
from camshaft.runtime.engine import Engine
from camshaft.runtime.program import Program
from camshaft.runtime.report import Report
from camshaft.runtime.segment import slot_offsets
from camshaft.runtime.timing import compute_seconds

Verify = bool | Mapping[str, Any]


def build_engine(model: Model, device: Device, options: Options, verify: Verify, progress: Progress) -> Engine:
    began = time.perf_counter()
    if options.inputs or options.outputs:
        model.cut(options.inputs, options.outputs)
    program, report = _compile(model, device, options, verify if isinstance(verify, Mapping) else {}, progress)
    engine = Engine(program, report, device, device.target, model.source, options.as_json())
    if verify is not False:
        progress.begin("Verifying")
        _verify(model, engine, device, options, verify)
    report.build_seconds = time.perf_counter() - began
    return engine


def _compile(model: Model, device: Device, options: Options, real: Mapping[str, Any], progress: Progress) -> tuple[Program, Report]:
    backend, notes = backend_for(device.kind), []
    precision = options.precision if options.precision in backend.precisions else "fp32"
    if precision != options.precision:
        notes.append(f"this device has no fast {options.precision}, so the engine runs in fp32")

    progress.begin("Lowering and fusing")
    inputs = declare_inputs(model.inputs, options.shapes)
    graph = lower(model, inputs)
    _dump("lowered", graph)
    hinted = inputs.sizes_in({name: np.shape(array) for name, array in real.items()}) | inputs.usual
    usual = samples.usual_sizes(graph.inputs.values(), hinted, graph.requirements, inputs.labels)
    graph = optimize(graph, usual, backend.rules, _dump)
    layout = lay_out(graph, backend.layout, usual)
    if precision == "fp16":
        store_as_halves(layout)
    layers = placed_layers(layout)

    for buffer in {place.buffer for place in layout.places.values()}:
        device.check_fits(evaluate(buffer.size, usual), buffer.dtype.itemsize)
    tuner = Tuner(backend, device, Machine(device.target, device.units, precision, usual, device.shared_bytes), options.effort, progress)
    choices = tuner.choose(layers)
    progress.begin("Packing weights")
    segment = assemble(graph, layout, layers, choices, device.target, usual, backend.overlaps_layers)
    program = Program(segment.inputs, segment.outputs, (segment,), tuple(inputs.labels), tuple(usual[n] for n in sorted(usual)))
    described = [describe(placed, choice, usual) for placed, choice in zip(layers, choices, strict=True)]
    notes += sorted({f"dropped {t.tactic} for {layer.name}: {t.problem}" for layer in described for t in layer.trials if t.problem})
    report = Report(
        model=model.source.name,
        device=device.name,
        precision=precision,
        nodes=sum(node.op_type != "Constant" for node in model.ir.graph.all_nodes()),
        layers=tuple(described),
        weight_bytes=sum(array.nbytes for array in segment.constants),
        arena_bytes=slot_offsets(segment.slots, usual)[1],
        tactics_timed=tuner.timed,
        timings_reused=tuner.reused,
        notes=notes,
    )
    return program, report


def _verify(model: Model, engine: Engine, device: Device, options: Options, verify: Verify) -> None:
    program, report = engine.program, engine.report
    requirements = [requirement for step in program.steps for requirement in step.requirements]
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

    report.verification = Verifier(model, report.precision, build_up_to).verify(engine, feeds, isinstance(verify, Mapping))
    if report.verification.outcome == "failed":
        remedy = "pass real inputs to verify on" if report.precision == "fp32" else "build in fp32, or pass real inputs to verify on"
        raise VerificationError(f"verification failed: {report.verification.detail}; {remedy}")
    try:
        report.latency = statistics.median(compute_seconds(engine, feeds[0], duration=0.05))
    except InputError:
        report.latency = None  # the made-up inputs do not suit the model, as the verification says


def _dump(phase: str, graph: Graph) -> None:
    if folder := os.environ.get("CAMSHAFT_DUMP"):
        Path(folder).mkdir(parents=True, exist_ok=True)
        Path(folder, f"{phase.replace(' ', '-')}.txt").write_text(listing(graph), encoding="utf-8")
