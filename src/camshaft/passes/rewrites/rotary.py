"""Makes rotary embeddings the epilogue of the GEMM that projects the queries and the keys."""

import collections
import dataclasses
from collections.abc import Callable, Mapping, Sequence

from camshaft.ir import compose
from camshaft.ir.extents import at_most
from camshaft.ir.indexing import axes, bind
from camshaft.ir.primitives import MatMul, View
from camshaft.ir.scalars import FALSE, INT64, Scalar, lift, rewrite, select, substitute, walk
from camshaft.ir.tensor import Graph, Tensor, in_order, readers_in
from camshaft.passes.driver import RewriteContext, Rule
from camshaft.passes.rewrites.fuse import LARGEST_EXPRESSION
from camshaft.passes.rewrites.gates import on_second_sum
from camshaft.passes.rewrites.rotations import OWN, PARTNER, Rotation, rotation_in
from camshaft.passes.rewrites.siblings import written_in_place


def rotary_rule(graph: Graph, opt_sizes: Mapping[int, int], is_wanted: Callable[[Tensor], bool]) -> Rule:
    """Plans the whole graph. The rule then replaces each reader of such a GEMM by a view of the fused one."""
    tensors, outputs, placed = graph.tensors(), set(graph.outputs.values()), written_in_place(graph)
    readers, found = readers_in(tensors), collections.defaultdict[Tensor, list[Rotation]](list)

    def has_one_use(tensor: Tensor) -> bool:
        return len(readers[tensor]) == 1 and tensor not in outputs

    for tensor in tensors:
        rotation = None if tensor in placed else rotation_in(tensor, opt_sizes)
        if rotation and all(each is tensor or has_one_use(each) for each in rotation.parts):
            found[rotation.gemm].append(rotation)

    plan = {}  # by the weights, which stay the same objects while a sweep rebuilds the GEMMs
    for gemm, rotations in found.items():
        assert isinstance(gemm.op, MatMul)
        is_private = gemm not in outputs and has_one_use(gemm.op.weights) and _are_apart(rotations, readers[gemm])
        tables = [node.value for node in walk(*(each.body for each in rotations)) if node.is_load]
        is_small = len(walk(_fused(gemm, rotations).body)) <= LARGEST_EXPRESSION
        if is_wanted(gemm) and is_private and is_small and found.keys().isdisjoint(in_order(tables)):
            plan[gemm.op.weights] = rotations

    def rotate_in_epilogue(tensor: Tensor, context: RewriteContext) -> Tensor | None:
        if isinstance(tensor.op, View):
            gemm, index = tensor.op.source, tensor.op.index
        elif plan and (rotation := rotation_in(tensor, opt_sizes)):
            gemm, index = rotation.gemm, rotation.index
        else:
            return None
        rotations = plan.get(gemm.op.weights) if isinstance(gemm.op, MatMul) and not gemm.op.is_paired else None
        if not rotations or (isinstance(tensor.op, View) and not _views_other_columns(tensor, rotations)):
            return None
        return compose.view(Tensor(_fused(gemm, rotations), gemm.shape, gemm.dtype), tensor.shape, index)

    return rotate_in_epilogue


def _are_apart(rotations: Sequence[Rotation], readers: Sequence[Tensor]) -> bool:
    """Whether nothing else needs a rotated column as it was. The values, which lie beside them, are only viewed."""
    columns = [column for each in rotations for column in each.columns]
    if len(set(columns)) < len(columns) or len({each.head_size for each in rotations}) > 1:
        return False
    parts = {part for each in rotations for part in each.parts}
    return all(reader in parts or _views_other_columns(reader, rotations) for reader in readers)


def _views_other_columns(reader: Tensor, rotations: Sequence[Rotation]) -> bool:
    if not isinstance(reader.op, View):
        return False
    column = reader.op.index[-1]
    return all(at_most(column + 1, each.columns.start) or at_most(each.columns.stop, column) for each in rotations)


def _fused(gemm: Tensor, rotations: Sequence[Rotation]) -> MatMul[Tensor]:
    assert isinstance(gemm.op, MatMul)
    size, column, body = rotations[0].head_size, axes(gemm.shape)[-1], OWN
    op, head = dataclasses.replace(gemm.op, partner=size // 2), lift(column // size, INT64)
    applies = collections.defaultdict[Scalar, Scalar](lambda: FALSE)  # queries and keys are usually rotated alike
    for each in rotations:
        applies[each.body] |= (head >= each.columns.start // size) & (head < each.columns.stop // size)
    for rotated, condition in applies.items():
        body = select(condition, rotated, body)
    of_partner = on_second_sum(substitute(op.body, bind([column], op.columns_of(column)[1:])))
    return dataclasses.replace(op, body=rewrite(body, {OWN: op.body, PARTNER: of_partner}.get))
