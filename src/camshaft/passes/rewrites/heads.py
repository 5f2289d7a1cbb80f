"""Parts the samples from the heads where a model has merged them for a batched GEMM, as `torch.bmm` needs.

Strides cannot express the merged dimension in a projection's result, so each operand would be copied.
"""

import dataclasses

from camshaft.ir import compose, extents
from camshaft.ir.extents import Compound, Shape, as_atom, divisor
from camshaft.ir.indexing import axes, bind
from camshaft.ir.primitives import MatMul, View
from camshaft.ir.scalars import Scalar, substitute
from camshaft.ir.tensor import Tensor
from camshaft.passes.driver import RewriteContext
from camshaft.passes.rewrites.rows import is_strided


def split_merged_heads(tensor: Tensor, context: RewriteContext) -> Tensor | None:
    op = tensor.op
    if not isinstance(op, MatMul) or op.weights.rank != 3:
        return None
    for heads in sorted(_head_counts(op.x) | _head_counts(op.weights)):
        batch = (tensor.shape[0] // heads, heads)
        if not any(_needs_copy(with_batch(x, batch)) for x in (op.x, op.weights)):
            x, weights = with_batch(op.x, batch), with_batch(op.weights, batch)
            split = dataclasses.replace(op, body=at_batch(op.body, tensor.shape, batch), x=x, weights=weights)
            return compose.reshape(compose.make(split, batch + tensor.shape[-2:], tensor.dtype), tensor.shape)
    return None


def _needs_copy(x: Tensor) -> bool:
    return isinstance(x.op, View) and not is_strided(x.op, x.shape)


def _head_counts(x: Tensor) -> set[int]:
    """The numbers by which a view divides its first coordinate."""
    if not isinstance(x.op, View):
        return set()
    merged, atoms = axes(x.shape)[0], set().union(*map(extents.atoms, x.op.index))
    quotients = [atom for atom in atoms if isinstance(atom, Compound) and atom.op == "floordiv"]
    counts = [atom.args[1] for atom in quotients if as_atom(merged) and atom.args[0] == merged]
    return {count for count in counts if isinstance(count, int) and divisor(x.shape[0]) % count == 0}


def with_batch(matrices: Tensor, batch: Shape) -> Tensor:
    """The same matrices in the same order, under other batch dimensions."""
    return matrices if matrices.shape[:-2] == batch else compose.reshape(matrices, batch + matrices.shape[-2:])


def at_batch(root: Scalar, shape: Shape, batch: Shape) -> Scalar:
    """An expression for the elements of a tensor of this shape, as it is `with_batch`."""
    if shape[:-2] == batch:
        return root
    return substitute(root, bind(axes(shape), compose.regroup(batch + shape[-2:], shape)))


def before_regrouping(matrices: Tensor) -> Tensor:
    """The tensor behind a view that only regroups the batch dimensions, or else the tensor itself."""
    op = matrices.op
    if not isinstance(op, View) or op.source.shape[-2:] != matrices.shape[-2:] or op.source.size != matrices.size:
        return matrices
    return op.source if op.index == compose.regroup(matrices.shape, op.source.shape) else matrices
