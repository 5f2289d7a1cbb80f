"""Makes the gate of a gated MLP, such as SwiGLU or GEGLU, the epilogue of one GEMM, so that neither half is stored."""

import dataclasses
from collections.abc import Callable

from camshaft.ir import compose
from camshaft.ir.indexing import axes, bind, replaced
from camshaft.ir.primitives import GATE_RUN, Map, MatMul, loads
from camshaft.ir.scalars import Scalar, accumulator, rewrite, substitute, walk
from camshaft.ir.tensor import Tensor
from camshaft.passes.driver import RewriteContext, Rule
from camshaft.passes.rewrites.fuse import LARGEST_EXPRESSION


def gated_gemm_rule(is_wanted: Callable[[Tensor], bool]) -> Rule:
    def gate_in_epilogue(tensor: Tensor, context: RewriteContext) -> Tensor | None:
        if not isinstance(tensor.op, Map | MatMul) or not tensor.rank or tensor.shape[-1] % GATE_RUN != 0:
            return None
        for source in dict.fromkeys(load.value for load in loads(tensor.op)):
            if is_dense(source) and is_wanted(source) and context.has_one_reader(source):
                op = _of_halves(tensor, source) if isinstance(tensor.op, Map) else _of_siblings(tensor, source, context)
                if op and len(walk(op.body)) <= LARGEST_EXPRESSION:
                    return Tensor(op, tensor.shape, tensor.dtype)
        return None

    return gate_in_epilogue


def is_dense(tensor: Tensor) -> bool:
    """Whether it is a GEMM by one constant matrix, with one column for each output."""
    op = tensor.op
    return isinstance(op, MatMul) and not op.is_paired and op.weights.array is not None and op.weights.rank == 2


def _of_halves(tensor: Tensor, gemm: Tensor) -> MatMul[Tensor] | None:
    """For a map that combines the two halves of a GEMM's result."""
    assert isinstance(tensor.op, Map) and isinstance(gemm.op, MatMul)
    index, width = axes(tensor.shape), tensor.shape[-1]
    if gemm.shape != replaced(tensor.shape, -1, 2 * width):
        return None
    halves = index, replaced(index, -1, index[-1] + width)
    if {load for load in loads(tensor.op) if load.value is gemm} != {gemm[at] for at in halves}:
        return None
    first, second = (substitute(gemm.op.body, bind(axes(gemm.shape), at)) for at in halves)
    body = rewrite(tensor.op.body, {gemm[halves[0]]: first, gemm[halves[1]]: on_second_sum(second)}.get)
    return dataclasses.replace(gemm.op, body=body, gated=True)


def _of_siblings(tensor: Tensor, other: Tensor, context: RewriteContext) -> MatMul[Tensor] | None:
    """For a GEMM whose epilogue reads another GEMM of the same input."""
    op, sibling, index = tensor.op, other.op, axes(tensor.shape)
    assert isinstance(op, MatMul) and isinstance(sibling, MatMul)
    if not is_dense(tensor) or sibling.x is not op.x or other.shape != tensor.shape:
        return None
    are_private = all(map(context.has_one_reader, (op.weights, sibling.weights)))
    reads = [load for load in loads(op) if load.value is other]
    if not are_private or reads != [other[index]] or op.weights.dtype != sibling.weights.dtype:
        return None
    body = rewrite(op.body, {other[index]: on_second_sum(sibling.body)}.get)
    weights = compose.concat([op.weights, sibling.weights], 1)
    is_exact = op.is_exact or sibling.is_exact
    return MatMul(body, op.x, weights, gated=True, is_exact=is_exact) if weights.array is not None else None


def on_second_sum(body: Scalar) -> Scalar:
    return rewrite(body, lambda node: accumulator(1, node.dtype) if node.op == "accumulator" else None)
