"""One thread or one block reduces a whole row, so a few very long rows are cut into many short ones."""

import dataclasses

from camshaft.graph import compose
from camshaft.graph.extents import Shape, product
from camshaft.graph.indexing import axes, bind
from camshaft.graph.primitives import Map, Normalize, Reduce, Stage
from camshaft.graph.scalars import Scalar, partial, rewrite, substitute
from camshaft.graph.tensor import Tensor
from camshaft.passes.driver import Context

LONG, FEW = 16384, 1024


def _is_lopsided(rows: Shape, window: Shape, context: Context) -> bool:
    """Only windows of several dimensions, as over an image: one of them can then be moved out whole."""
    is_long = context.usually(product(window)) >= LONG and context.usually(product(rows)) < FEW
    return is_long and len(window) > 1 and window[-2] != 1


def separate_statistics(tensor: Tensor, context: Context) -> Tensor | None:
    op = tensor.op
    if not isinstance(op, Normalize):
        return None
    rows = tuple(1 if at in op.over else extent for at, extent in enumerate(tensor.shape))
    window = tuple(tensor.shape[at] for at in op.over)
    if not _is_lopsided(rows, window, context):
        return None
    inside = bind([axes(tensor.shape)[at] for at in op.over], axes(window, "r"))
    known: dict[Scalar, Scalar] = {}
    for number, stage in enumerate(op.stages):
        term = rewrite(substitute(stage.term, inside), known.get)
        total = compose.make(Reduce(partial(0, term.dtype), window, (Stage(stage.combine, term),)), rows, term.dtype)
        known[partial(number, term.dtype)] = total[axes(rows)]
    return compose.make(Map(rewrite(op.body, known.get)), tensor.shape, tensor.dtype)


def reduce_in_two_steps(tensor: Tensor, context: Context) -> Tensor | None:
    op = tensor.op
    if not isinstance(op, Reduce) or len(op.stages) > 1 or not _is_lopsided(tensor.shape, op.window, context):
        return None
    (stage,), lines = op.stages, op.window[-2]

    def term(index: Shape, offset: Shape) -> Scalar:
        return substitute(stage.term, bind(axes(op.window, "r"), (*offset[:-1], index[-1], offset[-1])))

    parts = compose.reduce((*tensor.shape, lines), (*op.window[:-2], op.window[-1]), stage.combine, term)
    stages = (Stage(stage.combine, parts[*axes(tensor.shape), *axes([lines], "r")]),)
    return compose.make(dataclasses.replace(op, window=(lines,), stages=stages), tensor.shape, tensor.dtype)
