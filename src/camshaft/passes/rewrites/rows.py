"""Fuses a normalisation with a reader that moves its rows or mixes the elements of a row.

So a rotary embedding joins the norm of its head, and a partition into windows joins the layer norm before it.
"""

from camshaft.ir import compose, extents
from camshaft.ir.extents import Shape
from camshaft.ir.indexing import affine, axes, bind, dense_strides, dot
from camshaft.ir.primitives import Map, Normalize, Reduction, View, expressions
from camshaft.ir.scalars import rewrite, substitute, walk
from camshaft.ir.tensor import Tensor
from camshaft.passes.driver import RewriteContext
from camshaft.passes.rewrites.fuse import LARGEST_EXPRESSION

MOST_READS = 2  # of one row for each element; the norm's own epilogue is repeated for each


def normalize_in_reader(tensor: Tensor, context: RewriteContext) -> Tensor | None:
    op = tensor.op
    if not isinstance(op, Map | View) or not tensor.rank or (isinstance(op, View) and is_strided(op, tensor.shape)):
        return None
    body = op.body if isinstance(op, Map) else op.source[op.index]
    column = axes(tensor.shape)[-1]
    for source in tensor.inputs:
        norm = source.op
        if not isinstance(norm, Normalize) or norm.over != (source.rank - 1,) or not context.has_one_reader(source):
            continue
        if source.shape[-1] != tensor.shape[-1] or context.hint(tensor.size) > context.hint(source.size):
            continue
        reads = {node: node.position for node in walk(body) if node.is_load and node.value is source}
        positions = [at for node, at in reads.items() if node.op == "load" and at is not None]
        rows = {at[:-1] for at in positions}
        if len(positions) != len(reads) or len(reads) > MOST_READS or len(rows) != 1:
            continue
        (row,) = rows
        if any(extents.variables(column) & extents.variables(each) for each in row):
            continue
        own = axes(source.shape)
        values = {node: substitute(norm.body, bind(own, at)) for node, at in zip(reads, positions, strict=True)}
        along_row = bind(own, (*row, column))
        reductions = tuple(Reduction(each.combine, substitute(each.term, along_row)) for each in norm.reductions)
        fused = Normalize(rewrite(body, values.get), (tensor.rank - 1,), reductions)
        if len(walk(*expressions(fused))) <= LARGEST_EXPRESSION:
            return compose.make(fused, tensor.shape, tensor.dtype)
    return None


def is_strided(op: View[Tensor], shape: Shape) -> bool:
    """Whether strides can express the view, so that it costs nothing."""
    return affine(dot(op.index, dense_strides(op.source.shape)), axes(shape)) is not None
