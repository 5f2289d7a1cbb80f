"""The compiler's entry point."""

import dataclasses
import functools
from collections.abc import Iterator

from camshaft.autotune.context import BuildContext
from camshaft.compiler.bodies import BodyCompiler
from camshaft.compiler.constants import compute_constants
from camshaft.compiler.log import CompileLog
from camshaft.compiler.opt_sizes import choose_opt_sizes, within_capacity
from camshaft.compiler.segments import SegmentCompiler
from camshaft.compiler.strides import enlarged_for_strides
from camshaft.errors import UnsupportedError
from camshaft.ir.host_ops import FallbackNode
from camshaft.ir.scopes import Scope
from camshaft.lowering.driver import lower, refusal_message
from camshaft.lowering.inputs import declare_inputs
from camshaft.lowering.placement import nodes_named
from camshaft.lowering.state import lower_with_state
from camshaft.onnx_graph.model import Model
from camshaft.onnx_graph.state import state_pairs
from camshaft.passes.segmentation import live_host_ops
from camshaft.program.program import Port, Program, sizes_in
from camshaft.program.target import Target
from camshaft.runtime.device import Device


def compile(
    model: Model,
    target: Target,
    timer: Device | None = None,
    context: BuildContext | None = None,
    log: CompileLog | None = None,
) -> Program:
    """Lowers, optimises, tunes and assembles a model. Tactics are checked and timed on `timer`, if there is one."""
    context, log = context or BuildContext(), log or CompileLog()
    options = context.options
    context.progress.begin("Lowering and fusing")
    inputs = declare_inputs(model.inputs, options.shapes)
    input_dims = range(len(inputs.sizes))  # lowering adds those that come from data
    cpu_nodes = nodes_named(model.ir.graph, options.cpu_layers)
    lower_once = functools.partial(lower, model, inputs, cpu_nodes if target.kind == "cuda" else frozenset())
    names = [str(value.name) for value in model.ir.graph.outputs]
    lowered = lower_with_state(lower_once, inputs, names, state_pairs(model.ir, options.state))
    scope, log.state_dims = lowered.scope, lowered.dims
    log.fallbacks = tuple(dict.fromkeys(_fallbacks(scope)))
    if log.fallbacks and not options.fallback:
        raise UnsupportedError(refusal_message(log.fallbacks, "allow fallback to ONNX Runtime"))

    hinted = sizes_in({name: x.shape for name, x in inputs.tensors.items()}, context.example_shapes)
    specified = hinted | inputs.opt_sizes
    opt_sizes = choose_opt_sizes(scope.inputs, specified, scope.guards, inputs.labels)
    opt_sizes = enlarged_for_strides(opt_sizes, scope.inputs, specified, scope)
    opt_sizes = within_capacity(opt_sizes, lowered.dims, scope.guards)
    outputs, kept = dict(zip(names, scope.outputs, strict=True)), dict(zip(names, scope.kept_dims, strict=True))
    scope.outputs = list(outputs.values())
    compute_constants(scope, context)
    compiler = BodyCompiler(SegmentCompiler(target, timer, context, log, lowered.dims))
    starting_blank = [state for state in lowered.states if state.initial is None]  # any layout can hold zeros
    body = compiler.body(scope, opt_sizes, {list(outputs).index(x.output): x.input for x in starting_blank})
    return Program(
        body=body,
        outputs=tuple(Port(name, x.dtype, x.shape, kept=kept[name]) for name, x in outputs.items()),
        labels=tuple(inputs.labels),
        opt_sizes=tuple(opt_sizes.get(number, 1) for number in input_dims),
        cpu_target=compiler.cpu_target,
        metadata=model.metadata,
        states=tuple(dataclasses.replace(x, cache=compiler.segments.caches.get(x.input)) for x in lowered.states),
    )


def _fallbacks(scope: Scope) -> Iterator[FallbackNode]:
    for host in live_host_ops(scope):
        yield from host.fallbacks
        for inner in host.scopes:
            yield from _fallbacks(inner)
