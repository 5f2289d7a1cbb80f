"""From a model and the precision of each layer to an engine that is not yet verified."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from camshaft.builder import samples
from camshaft.builder.int8.qdq import quantized
from camshaft.builder.segments import SegmentCompiler
from camshaft.builder.workshop import Workshop
from camshaft.errors import UnsupportedError
from camshaft.operators.inputs import declare_inputs
from camshaft.operators.lowering import lower, refusal
from camshaft.operators.placement import nodes_named
from camshaft.operators.scopes import Scope
from camshaft.passes.precision import Precisions
from camshaft.passes.stages import live_hosts
from camshaft.readers import Model
from camshaft.runtime.engine import Engine
from camshaft.runtime.program import Port, Program, sizes_in
from camshaft.runtime.report import FallbackNode, Report


@dataclass
class Built:
    engine: Engine
    model: Model  # as it was compiled: for INT8, quantised
    floats: str  # the least precision of its floats


def compile_model(model: Model, shop: Workshop, pins: Mapping[str, str], real: Mapping[str, Any]) -> Built:
    """`pins` gives some nodes a precision. The shapes of `real` inputs are what open sizes are tuned for."""
    device, options = shop.device, shop.options
    shop.progress.begin("Lowering and fusing")
    nodes = sum(node.op_type != "Constant" for node in model.ir.graph.all_nodes())
    if options.scales:
        floats = {name for name, precision in pins.items() if precision != "int8"}
        model = quantized(model, options.scales, floats, gains=options.gains)
    inputs = declare_inputs(model.inputs, options.shapes)
    fed = len(inputs.sizes)
    cpu_nodes = nodes_named(model.ir.graph, options.cpu_layers)
    scope = lower(model, inputs, cpu_nodes if device.kind == "cuda" else frozenset())
    fallbacks = tuple(dict.fromkeys(_fallbacks(scope)))
    if fallbacks and not options.fallback:
        raise UnsupportedError(refusal(fallbacks, "allow fallback to ONNX Runtime"))
    hinted = sizes_in(
        {name: x.shape for name, x in inputs.tensors.items()}, {name: np.shape(x) for name, x in real.items()}
    )
    usual = samples.usual_sizes(scope.inputs, hinted | inputs.usual, scope.requirements, inputs.labels)
    compiler = SegmentCompiler(shop, Precisions(options.floats, pins))
    outputs = {str(value.name): x for value, x in zip(model.ir.graph.outputs, scope.outputs, strict=True)}
    scope.outputs = list(outputs.values())
    ports = tuple(Port(name, x.dtype, x.shape) for name, x in outputs.items())
    body = compiler.body(scope, usual)
    tuned_for = tuple(usual[n] for n in range(fed))
    program = Program(body, ports, compiler.support, tuple(inputs.labels), tuned_for, compiler.cpu_target)
    report = _report(model, nodes, shop, compiler, pins, fallbacks)
    engine = Engine(program, report, device, device.target, model.source, options.as_json())
    used = {compiler.precisions.usual, *compiler.precisions.pinned.values()}
    return Built(engine, model, next(each for each in ("bf16", "fp16", "tf32", "fp32") if each in used | {"fp32"}))


def _report(
    model: Model, nodes: int, shop: Workshop, compiler: SegmentCompiler, pins: Mapping[str, str],
    fallbacks: tuple[FallbackNode, ...],
) -> Report:  # fmt: skip
    asked, floats, notes = shop.options.precision, compiler.precisions.usual, []
    is_integer = asked == "int8" and any(layer.precision == "int8" for layer in compiler.layers)
    if asked not in ("int8", floats):
        notes.append(f"this device has no fast {asked}, so the engine runs in fp32")
    if asked == "int8" and not is_integer and not pins:
        notes.append(f"the model has no product that integer kernels can do, so the engine runs in {floats}")
    dropped = {(t.tactic, t.problem): layer.name for layer in compiler.layers for t in layer.trials if t.is_faulty}
    notes += [f"dropped {tactic} for {name}: {why}" for (tactic, why), name in dropped.items()]
    return Report(
        model=model.source.name,
        device=shop.device.name,
        precision="int8" if is_integer else floats,
        nodes=nodes,
        layers=tuple(compiler.layers),
        weight_bytes=compiler.weight_bytes,
        arena_bytes=compiler.arena_bytes,
        tactics_timed=compiler.timed,
        timings_reused=compiler.reused,
        fallbacks=fallbacks,
        notes=notes,
    )


def _fallbacks(scope: Scope) -> Iterator[FallbackNode]:
    for host in live_hosts(scope):
        yield from host.fallbacks
        for inner in host.scopes:
            yield from _fallbacks(inner)
