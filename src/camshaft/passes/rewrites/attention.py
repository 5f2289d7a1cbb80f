"""Fuses two GEMMs and the softmax between them into `Attention`, so that the scores never reach memory."""

import dataclasses

from camshaft.ir import compose, scalars
from camshaft.ir.extents import Extent, Shape, substitute, variables
from camshaft.ir.indexing import axes, axis, bind, replaced
from camshaft.ir.primitives import Attention, Map, MatMul, Normalize, View
from camshaft.ir.scalars import FALSE, FLOAT32, HALF_TYPES, ROUNDINGS, Scalar, accumulator, rewrite, select, walk
from camshaft.ir.tensor import Tensor
from camshaft.passes.driver import Declined, Outcome, RewriteContext
from camshaft.passes.rewrites.heads import at_batch, before_regrouping, with_batch
from camshaft.passes.rewrites.transposed import transposed_gemm

WIDEST_HEAD = 256


def scale_after_gemm(tensor: Tensor, context: RewriteContext) -> Tensor | None:
    """Moves the scales of queries and keys into the GEMM's epilogue, which leaves both as views of one QKV GEMM."""
    op = tensor.op
    if not isinstance(op, MatMul) or op.is_exact or op.weights.array is not None:
        return None
    x, left = _unscaled(op.x)
    weights, right = _unscaled(op.weights)
    if x is op.x and weights is op.weights:
        return None
    body = rewrite(op.body, {accumulator(0): accumulator(0) * (left * right)}.get)
    return compose.make(MatMul(body, x, weights), tensor.shape, tensor.dtype)


def _unscaled(tensor: Tensor) -> tuple[Tensor, float]:
    """Splits a tensor into a source and the constant factor that it applies to that source, or else 1."""
    scaled, apply_view = compose.peel_view(tensor)
    body = scaled.op.body if isinstance(scaled.op, Map) else None
    if body is None or body.op not in ("mul", "div") or body.dtype != FLOAT32 or len(scaled.inputs) != 1:
        return tensor, 1
    (source,) = scaled.inputs
    value, factor = body.args
    is_plain = (source.shape, source.dtype) == (scaled.shape, scaled.dtype) and value is source[axes(source.shape)]
    # An extreme factor may be what keeps the GEMM within FP16's range.
    if not is_plain or factor.op != "literal" or not 1e-3 < abs(factor.value) < 1e3:
        return tensor, 1
    return apply_view(source), factor.value if body.op == "mul" else 1 / factor.value


def fuse_attention(tensor: Tensor, context: RewriteContext) -> Outcome:
    """Matches `softmax(Q @ K) @ V`. It runs after epilogue fusion, when any scale and mask are part of `Q @ K`."""
    pv = tensor.op
    if not isinstance(pv, MatMul) or not isinstance(softmax := (probs := before_regrouping(pv.x)).op, Normalize):
        return None
    if (logits := _logits_of(softmax)) is None:
        return None
    scores, _ = compose.peel_view(logits)
    qk = scores.op
    assert isinstance(qk, MatMul)
    operands = qk.x, qk.weights, pv.weights
    if any(x.rank == 2 and x.array is not None for x in operands):
        return None  # a dense layer beside a norm
    if not all(isinstance(width, int) and 0 < width <= WIDEST_HEAD for width in (qk.x.shape[-1], pv.weights.shape[-1])):
        return Declined(f"the heads are wider than {WIDEST_HEAD}, or their width is symbolic", scores)
    if any(x.dtype not in (*HALF_TYPES, FLOAT32) for x in operands):
        return Declined("an operand is not FP16, BF16 or FP32", scores)
    if declined := next(filter(None, map(context.decline_if_shared, (scores, logits, probs, pv.x))), None):
        return Declined(declined.reason, scores)
    guarded, is_masked_row = _without_row_guard(softmax.body, axes(probs.shape)[-1])
    body, zeroes_nan = _without_nan_guard(guarded)
    plain = compose.softmax_of(logits[axes(logits.shape)], (logits.rank - 1,))
    is_row_by_row = before_regrouping(logits) is scores and logits.shape == probs.shape
    if not is_row_by_row or dataclasses.replace(softmax, body=body) != plain:
        return Declined("the two GEMMs have more than a plain softmax between them", scores)

    batch = max(tensor.shape[:-2], scores.shape[:-2], key=len)  # the one that keeps samples and heads apart
    queries, keys, values = (
        with_batch(compose.expand(x, gemm.shape[:-2] + x.shape[-2:]), batch)
        for x, gemm in zip(operands, (scores, scores, tensor), strict=True)
    )
    output = select(at_batch(is_masked_row, probs.shape, batch), 0, accumulator(0))
    epilogue = rewrite(at_batch(pv.body, tensor.shape, batch), {accumulator(0): output}.get)
    score = at_batch(qk.body, scores.shape, batch)
    attention = Attention(epilogue, queries, _unrepeated(keys), _unrepeated(values), score, zeroes_nan)
    return with_batch(compose.make(attention, batch + tensor.shape[-2:], tensor.dtype), tensor.shape[:-2])


def fuse_transposed_attention(tensor: Tensor, context: RewriteContext) -> Outcome:
    """Matches `V @ softmax(Q @ K).T`, as convolutional networks write it, whose channels come before their pixels."""
    vp = tensor.op
    if not isinstance(vp, MatMul) or vp.x.rank != vp.weights.rank or not isinstance(view := vp.weights.op, View):
        return None
    if not isinstance(view.source.op, Normalize) or compose.matrix_transpose(vp.weights) is not view.source:
        return None
    if declined := context.decline_if_shared(vp.weights):
        return declined
    fused = fuse_attention(transposed_gemm(tensor, vp), context)
    return compose.matrix_transpose(fused) if isinstance(fused, Tensor) else fused


def _logits_of(softmax: Normalize) -> Tensor | None:
    """The GEMM, or the view of one, that a normalisation reduces."""
    reduced = (node.value for node in walk(softmax.reductions[0].term) if node.is_load)
    return next((source for source in reduced if isinstance(compose.peel_view(source)[0].op, MatMul)), None)


def _without_row_guard(prob: Scalar, key: Extent) -> tuple[Scalar, Scalar]:
    """Strips the `select` by which ONNX's Attention zeroes fully masked rows. Returns the rest and its condition."""
    if prob.op in ROUNDINGS.values():
        return _without_row_guard(prob.args[0], key)
    if prob.op == "select" and prob is select(is_masked_row := prob.args[0], 0, prob.args[2]):
        is_by_row = variables(key).isdisjoint(scalars.variables(is_masked_row))
        if is_by_row and all(node.op != "accumulator" for node in walk(is_masked_row)):
            return prob.args[2], is_masked_row
    return prob, FALSE


def _without_nan_guard(prob: Scalar) -> tuple[Scalar, bool]:
    """Strips 16-bit rounding and a NaN-to-zero `select` from a softmax, and says whether it found the `select`."""
    if prob.op in ROUNDINGS.values():
        return _without_nan_guard(prob.args[0])
    if prob.op == "select" and prob is select(~(inner := prob.args[2]).equals(inner), 0, inner):
        return _without_nan_guard(inner)[0], True
    return prob, False


def _unrepeated(tensor: Tensor) -> Tensor:
    """Undoes the repetition of keys or values in grouped-query attention, so that each head appears once."""
    op = tensor.op
    if not isinstance(op, View) or tensor.rank < 3 or not isinstance(heads := tensor.shape[-3], int):
        return tensor

    def index_at(head: Extent) -> Shape:
        return tuple(substitute(each, bind([axes(tensor.shape)[-3]], [head])) for each in op.index)

    for repeats in (n for n in range(heads - 1, 1, -1) if heads % n == 0):
        shape = replaced(tensor.shape, -3, heads // repeats)
        copy = axis("copy", repeats)
        index = index_at(axes(shape)[-3] * repeats + copy)
        if all(variables(copy).isdisjoint(variables(each)) for each in index):
            return compose.view(op.source, shape, index)
    return tensor
