"""Takes graphs through the passes and the tuner to segments, and notes what it did for the report."""

import dataclasses
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass

import numpy as np

from camshaft.autotune.context import BuildContext
from camshaft.autotune.tuner import Tuner
from camshaft.backends.backend import backend_for
from camshaft.backends.tactic import TacticContext
from camshaft.compiler.assembly import LaidOut, Tuned, assemble
from camshaft.compiler.grouping import tune_with_groups
from camshaft.compiler.log import CompileLog, layer_reports
from camshaft.compiler.opt_sizes import guards_hold
from camshaft.compiler.tuning_points import ends_of_ranges, token_counts
from camshaft.ir.extents import SymbolicDim, evaluate
from camshaft.ir.listing import listing
from camshaft.ir.primitives import Compute
from camshaft.ir.tensor import Graph
from camshaft.lowering.state_dims import StateDims
from camshaft.passes.demand import demands, on_demand
from camshaft.passes.device_sizes import at_upper_bounds, counts_on_device, reading_sizes, size_table
from camshaft.passes.groups.group import proposed_groups
from camshaft.passes.layers import placed_layers
from camshaft.passes.layout import lay_out
from camshaft.passes.linear import LinearPlanner
from camshaft.passes.pipeline import optimize
from camshaft.passes.places import Buffer, Layout, Place
from camshaft.passes.precision import Precisions, narrow_buffers, narrow_gemm_inputs, rounding_precisions, widen_buffers
from camshaft.passes.rewrites.low_bit import LowBitPacker
from camshaft.passes.rollback import add_rollback, with_rollback_apart
from camshaft.passes.segmentation import symbolic_dims
from camshaft.program.program import SIZE_TABLE, CacheLayout, Segment, slot_offsets
from camshaft.program.target import Feature, Target
from camshaft.runtime.device import Device

DATA_SIZE = 32  # a guess at a size that depends on data


def precisions_on(target: Target, context: BuildContext) -> Precisions:
    """The requested precisions, less those that the target has no fast kernels for."""
    return Precisions(context.options.floats, context.pins).within(backend_for(target.kind).precisions(target))


@dataclass(frozen=True)
class _SegmentDims:
    """The symbolic dimensions of one segment."""

    used: Sequence[SymbolicDim]
    opt_sizes: Mapping[int, int]
    state: StateDims
    effort: int  # with which it can be tuned at those sizes


class SegmentCompiler:
    """Compiles the segments of one program for one target. They share their constants and their caches' layouts."""

    def __init__(
        self, target: Target, timer: Device | None, context: BuildContext, log: CompileLog, state_dims: StateDims
    ) -> None:
        self.target = target
        self.timer = timer
        self.context = context
        self.log = log
        self.backend = backend_for(target.kind)
        self.precisions = precisions_on(target, context)
        self.state_dims = state_dims
        self.caches: dict[str, CacheLayout] = {}  # of the states that are updated in place, by their inputs
        self.constants: dict[bytes, np.ndarray] = {}  # of all segments, by their digests

    def segment(
        self, graph: Graph, known: Mapping[int, int], states: Mapping[str, str], counts: Set[SymbolicDim]
    ) -> Segment:
        """Compiles one graph.

        `known` has the opt sizes of the inputs' symbolic dimensions, and `counts` the bounded ones that come from data.
        `states` has, for some outputs, the input whose memory they may take over.
        """
        self.log.segments += 1
        dims = self._dims_of(graph, known)
        graph, on_device, planner = self._rewritten(graph, dims, counts)
        tunings, laid_out = list[Tuned](), None
        may_group = not (planner.token_dims or states or on_device)  # a decoder has its own layers
        for point in self._tuning_points(graph, dims, planner.token_dims):
            specialized = planner.specialized(graph, point)
            if not laid_out or laid_out.graph is not specialized:
                laid_out = self._laid_out(specialized, dims.opt_sizes, states, on_device)
            context = TacticContext(self.target, self.precisions.default, point, bool(planner.token_dims))
            effort = dims.effort if guards_hold(graph.guards, point) else 0
            tunings.append(self._tuned(laid_out, context, effort, may_group))
        if tunings[0].laid_out.graph is not graph:
            self._after_phase("fuse around weights", tunings[0].laid_out.graph)
        self.log.layers += layer_reports(tunings[0], dims.opt_sizes, self.target.kind)

        segment = self._assembled(tunings, dims, states, on_device)
        growing = set(dims.used) - set(planner.token_dims) if planner.token_dims else dims.state.of_state
        return dataclasses.replace(segment, state_sizes=tuple(sorted(dim.number for dim in growing)))

    def _dims_of(self, graph: Graph, known: Mapping[int, int]) -> _SegmentDims:
        tensors = [*graph.tensors(), *graph.inputs.values()]  # a cache may be written without being read
        used = sorted(symbolic_dims(tensors).union(*(guard.sizes for guard in graph.guards)))
        opt_sizes = {dim.number: known.get(dim.number, DATA_SIZE) for dim in used}
        # Kernels trust their sizes, so they are tried only at sizes that the model is known to accept.
        are_valid = opt_sizes.keys() <= known.keys() and guards_hold(graph.guards, opt_sizes)
        effort = self.context.options.effort if are_valid else 0
        return _SegmentDims(used, opt_sizes, self.state_dims.among(opt_sizes), effort)

    def _rewritten(
        self, graph: Graph, dims: _SegmentDims, counts: Set[SymbolicDim]
    ) -> tuple[Graph, Set[SymbolicDim], LinearPlanner]:
        """The graph that all plans start from, the sizes that its kernels read from a GPU's memory, and its planner."""
        target, backend, precisions, opt_sizes = self.target, self.backend, self.precisions, dims.opt_sizes
        self._after_phase("lowered", graph)
        int8_types, has_fp8 = backend.int8_types(target), target.has(Feature.FP8)
        packer = LowBitPacker(graph, backend.linear.strip_width)
        graph = optimize(graph, opt_sizes, backend.rules, self._after_phase, int8_types, precisions, packer, has_fp8)
        on_device = frozenset[SymbolicDim]()
        if target.kind == "cuda":
            on_device = dims.state.ever_changing | counts_on_device(graph, counts)
        if on_device:
            graph.inputs[SIZE_TABLE] = size_table(on_device)
        planner = LinearPlanner(graph, opt_sizes, dims.state.tokens, backend.linear, packer, precisions.of)
        graph = planner.round_rows(graph, opt_sizes, backend.rounded_row_type(target))
        return planner.pair_columns(graph, opt_sizes), on_device, planner

    def _tuning_points(
        self, graph: Graph, dims: _SegmentDims, token_dims: Sequence[SymbolicDim]
    ) -> list[Mapping[int, int]]:
        if token_dims:
            return token_counts(dims.opt_sizes, token_dims, self.backend.linear.tuned_rows, dims.state, graph.guards)
        if dims.effort and self.target.kind == "cuda":
            return ends_of_ranges(dims.opt_sizes, dims.used, dims.state, graph.guards)
        return [dims.opt_sizes]

    def _tuned(self, laid_out: LaidOut, context: TacticContext, effort: int, may_group: bool) -> Tuned:
        """Chooses the tactics of one plan, and the fusion groups if there are timings to choose them by."""
        tuner = Tuner(self.context, context, self.timer, effort)
        is_timed = effort and (self.timer or self.target.device_name)
        proposals = self.backend.groups(self.target) if may_group and is_timed else ()
        groups = proposed_groups(laid_out.layout, proposals, context.opt_sizes)
        grouped, choices = tune_with_groups(laid_out, groups, tuner, self.precisions.of)
        self.log.tactics_timed += tuner.timed
        self.log.timings_reused += tuner.reused
        return Tuned(context.opt_sizes, grouped, choices)

    def _assembled(
        self, tunings: Sequence[Tuned], dims: _SegmentDims, states: Mapping[str, str], on_device: Set[SymbolicDim]
    ) -> Segment:
        self.context.progress.begin("Packing weights")
        first, pooled = tunings[0].laid_out, len(self.constants)
        segment = assemble(tunings, self.target, self.backend.overlaps_layers, self.constants)
        if filled := dims.state.filled:
            segment = on_demand(segment, [demands(x.laid_out.layers, x.laid_out.layout, filled) for x in tunings])
        if on_device:
            segment = at_upper_bounds(segment, on_device)
        self.log.weight_bytes += sum(array.nbytes for array in list(self.constants.values())[pooled:])
        self.log.arena_bytes += slot_offsets(segment.plans[0].slots, dims.opt_sizes)[1]
        return self._with_caches(with_rollback_apart(segment, first.restoring), first.layout, states)

    def _laid_out(
        self, graph: Graph, opt_sizes: Mapping[int, int], states: Mapping[str, str], on_device: Set[SymbolicDim]
    ) -> LaidOut:
        """Gives the graph's tensors their memory and their types, and makes layers of its primitives."""
        backend, precisions = self.backend, self.precisions
        caches = {name: Place(Buffer(x.dtype, x.size), 0, x.strides) for name, x in self.caches.items()}
        layout = lay_out(graph, backend.layout, opt_sizes, states, caches)
        if backend.stores_16_bit:
            narrow_buffers(layout, precisions)
        else:
            widen_buffers(layout)
            if reads_bf16 := backend.reads_bf16(self.target):
                narrow_gemm_inputs(layout, precisions, reads_bf16, opt_sizes)
        restoring = add_rollback(layout)
        if self.timer:
            for buffer in {place.buffer for place in layout.places.values()}:
                self.timer.check_fits(evaluate(buffer.size, opt_sizes), buffer.dtype.itemsize)
        precision_of = precisions.of if backend.stores_16_bit else rounding_precisions(layout, precisions)
        layers = placed_layers(layout, precision_of)
        if on_device:
            layers = [reading_sizes(placed, on_device, layout.inputs[SIZE_TABLE]) for placed in layers]
        return LaidOut(graph, layout, layers, restoring)

    def _with_caches(self, segment: Segment, layout: Layout, states: Mapping[str, str]) -> Segment:
        """Notes the states that the layout updates in place, and has their outputs share their memory."""
        shared = {name: states[name] for name in layout.caches}
        for name, place in layout.caches.items():
            self.caches[shared[name]] = CacheLayout(place.buffer.dtype, place.buffer.size, place.strides)
        outputs = (dataclasses.replace(port, shares=shared.get(port.name, "")) for port in segment.outputs)
        return dataclasses.replace(segment, outputs=tuple(outputs))

    def _after_phase(self, phase: str, graph: Graph) -> None:
        self.context.progress.log(f"After {phase}: {sum(isinstance(x.op, Compute) for x in graph.tensors())} layers")
        if self.context.dump:
            (folder := self.context.dump / f"segment-{self.log.segments}").mkdir(parents=True, exist_ok=True)
            (folder / f"{phase.replace(' ', '-')}.txt").write_text(listing(graph), encoding="utf-8")
