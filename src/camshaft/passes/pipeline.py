"""The order of the rewrites. Each phase runs until none of its rules applies."""

from collections.abc import Callable, Mapping, Sequence

from camshaft.graph.tensor import Graph
from camshaft.passes import fuse, long_rows, simplify
from camshaft.passes.driver import Rule, rewrite_graph
from camshaft.passes.pooling import convolve_before_average
from camshaft.passes.siblings import sibling_rule


def optimize(
    graph: Graph,
    usual: Mapping[int, int],
    device_rules: Sequence[Rule] = (),
    after_phase: Callable[[str, Graph], None] = lambda name, graph: None,
) -> Graph:
    """`device_rules` make the primitives that only one back end has kernels for."""

    def phase(name: str, *rules: Rule) -> None:
        nonlocal graph
        graph = rewrite_graph(graph, rules, usual)
        after_phase(name, graph)

    phase("nest concats", simplify.extend_concat)
    phase("simplify", simplify.copy_to_view, simplify.fold_padding, simplify.activate_before_concat)
    phase(
        "fuse epilogues", simplify.drop_repeated_activation, fuse.fuse_epilogue, fuse.map_before_view, fuse.inline_map
    )
    phase("fold scaling", simplify.fold_scaling, simplify.multiply_by_reciprocal)
    phase("move pooling", convolve_before_average)
    phase("device patterns", *device_rules)
    phase("merge siblings", sibling_rule(graph))
    phase(
        "fuse the rest",
        fuse.fuse_rows,
        fuse.chain_rows,
        fuse.fuse_epilogue,
        fuse.inline_remaining,
        simplify.copy_to_view,
    )
    phase("cut long rows", long_rows.separate_statistics, long_rows.reduce_in_two_steps, fuse.inline_map)
    return graph
