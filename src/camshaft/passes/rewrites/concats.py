"""Rules for concatenations, whose parts should be written in place and never copied."""

import itertools
from collections.abc import Sequence

from camshaft.ir import compose
from camshaft.ir.extents import Extent, Shape, minimum, substitute, total
from camshaft.ir.indexing import axes, bind, is_static, replaced
from camshaft.ir.primitives import Concat, Map, View
from camshaft.ir.scalars import INT64, lift, select
from camshaft.ir.tensor import Tensor
from camshaft.passes.driver import Declined, Outcome, RewriteContext


def activate_before_concat(tensor: Tensor, context: RewriteContext) -> Outcome:
    """Moves an activation ahead of a concatenation, where it can fuse into the layers that write the parts."""
    concats = [source for source in tensor.inputs if isinstance(source.op, Concat)]
    if not isinstance(tensor.op, Map) or not concats:
        return None
    source = compose.unary_source(tensor)
    if source is None:
        return [Declined("only a plain activation can move ahead of a concatenation", each) for each in concats]
    if declined := context.decline_if_shared(source):
        return declined
    assert isinstance(source.op, Concat)

    def activated(part: Tensor) -> Tensor:
        return compose.generate(part.shape, lambda i: compose.apply_unary(tensor, part[i]), tensor.dtype)

    return compose.concat([activated(part) for part in source.op.parts], source.op.axis)


def extend_concat(tensor: Tensor, context: RewriteContext) -> Tensor | None:
    """Nests a Concat that adds one part to those of another, as in DenseNet, so that one buffer grows in place."""
    op = tensor.op
    if not isinstance(op, Concat) or len(op.parts) < 3:
        return None
    start = context.existing(compose.concat(op.parts[:-1], op.axis))
    return start and compose.concat([start, op.parts[-1]], op.axis)


def join_slices(tensor: Tensor, context: RewriteContext) -> Tensor | None:
    """Replaces neighbouring parts that are slices of one tensor by one map, as in a roll or a rotary embedding.

    If they only undo a split, nothing is left of them.
    """
    op = tensor.op
    if not isinstance(op, Concat):
        return None
    parts: list[Tensor] = []
    sliced = {part: _reshaped_first(part) for part in op.parts}
    for source, group in itertools.groupby(op.parts, lambda part: (found := _slice_in(sliced[part])) and found.source):
        run = list(group)
        joined = _joined([sliced[part] for part in run], op.axis) if source and len(run) > 1 else None
        parts += [joined] if joined else run
    return compose.concat(parts, op.axis) if len(parts) < len(op.parts) else None


def _reshaped_first(part: Tensor) -> Tensor:
    """A view of a unary function as that function of a view. A stack puts such a view around each of its parts."""
    unary, apply_view = compose.peel_view(part)
    if unary is part or not (source := compose.unary_source(unary)) or not isinstance(source.op, View):
        return part
    viewed = apply_view(source)
    return compose.generate(part.shape, lambda i: compose.apply_unary(unary, viewed[i]), part.dtype)


def _slice_in(part: Tensor) -> View[Tensor] | None:
    """The slice that the part is, or that it applies a unary function to."""
    op = (compose.unary_source(part) or part).op
    return op if isinstance(op, View) and op.inverse is None else None


def _joined(parts: Sequence[Tensor], at: int) -> Tensor | None:
    """One tensor for the concatenation of slices of one source along dimension `at`."""
    lengths = [part.shape[at] for part in parts]
    slices = list(filter(None, map(_slice_in, parts)))
    if not is_static(lengths):
        return None
    shape = replaced(parts[0].shape, at, total(lengths))
    position = axes(shape)[at]
    starts = list(itertools.accumulate(lengths[:-1], initial=0))

    def continued(part: Tensor, view: View[Tensor], start: Extent) -> Shape:
        """The source index that the part would read at each position of the whole."""
        return tuple(substitute(each, bind([axes(part.shape)[at]], [position - start])) for each in view.index)

    index, *others = indices = list(map(continued, parts, slices, starts))
    for before, after, start in zip(indices, others, starts[1:], strict=False):
        has_started = minimum(position // start, 1)
        index = tuple(each + has_started * (new - old) for each, old, new in zip(index, before, after, strict=True))
    value = slices[0].source[index]
    body, *later = (compose.apply_unary(part, value) if compose.unary_source(part) else value for part in parts)
    for element, start in zip(later, starts[1:], strict=True):
        body = select(lift(position, INT64) < start, body, element)
    if body is value and slices[0].source.dtype == parts[0].dtype:
        return compose.view(slices[0].source, shape, index)
    return compose.generate(shape, lambda _: body, parts[0].dtype)
