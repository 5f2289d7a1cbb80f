"""Keeps the model's own rounding wherever a result can depend on it; see `ir.rounding`."""

import dataclasses

from camshaft.ir.linear import Linear
from camshaft.ir.primitives import (
    Concat,
    Contraction,
    Input,
    Normalize,
    Primitive,
    Reduce,
    Reduction,
    TopK,
    View,
    expressions,
    map_expressions,
)
from camshaft.ir.rounding import decided_values, exact_parts, sums_exactly
from camshaft.ir.scalars import BYTE_TYPES, HALF_TYPES, Scalar, apply, walk, with_args
from camshaft.ir.tensor import Graph, Tensor
from camshaft.passes.driver import with_primitives


def mark_exact(graph: Graph) -> Graph:
    """Sets `is_exact` on the contractions whose weights sum exactly, and on those that a decision depends on."""
    tensors, activations = graph.tensors(), set[Tensor]()
    for tensor in tensors:
        if isinstance(tensor.op, Input) or not activations.isdisjoint(tensor.inputs):
            activations.add(tensor)
    decisive, changed = set[Tensor](), dict[Tensor, Primitive]()
    for tensor in reversed(tensors):
        op, roots = tensor.op, expressions(tensor.op)
        is_decisive = tensor in decisive
        parts = exact_parts(*decided_values(*roots), *([op.score] if isinstance(op, TopK) else []))
        if isinstance(op, Contraction):
            whole = exact_parts(op.body) if is_decisive else set()
            is_decided = _has_accumulator(parts | whole)
            has_exact_weights = _has_exact_weights(op)
            if has_exact_weights or op.weights in activations:  # trained weights leave nothing exact behind them
                parts |= whole
                decisive.update([op.x, op.weights] if is_decided else [])
            if op.is_exact != (is_decided or has_exact_weights):
                changed[tensor] = dataclasses.replace(op, is_exact=not op.is_exact)
        elif is_decisive or _has_accumulator(parts):
            parts |= exact_parts(*roots)
            decisive.update(tensor.inputs if isinstance(op, View | Concat) else [])
        decisive.update(node.value for node in parts if node.is_load)
    return with_primitives(graph, changed)


def _has_accumulator(parts: set[Scalar]) -> bool:
    """Whether an accumulator is among these floats. An integer accumulator shows there only through its cast."""
    return any((node.args[0] if node.op == "cast" else node).op == "accumulator" for node in parts)


def _has_exact_weights(op: Contraction[Tensor]) -> bool:
    """Whether the weights sum exactly. Those of an 8-bit layer do not count, since they stand for trained floats."""
    return op.weights.array is not None and op.x.dtype not in BYTE_TYPES and sums_exactly(op.weights.array)


def round_products(op: Primitive) -> Primitive:
    """Keeps products from being contracted into FMAs, except those that scale an inexact sum."""
    inexact = _inexact_sums(op)

    def rounded(root: Scalar) -> Scalar:
        new: dict[Scalar, Scalar] = {}
        for node in walk(root):
            args = [new[arg] for arg in node.args]
            is_sum = node.op in ("add", "sub") and node.dtype.kind == "f"
            if is_sum and not _may_contract(node, inexact):
                args = list(map(_rounded, args))
            new[node] = with_args(node, args)
        return new[root]

    if any(node.op == "mul" and node.dtype.kind == "f" for node in walk(*expressions(op))):
        op = map_expressions(op, lambda root: root if _is_rounded_anyway(root, op) else rounded(root))
    if isinstance(op, Reduce):
        op = dataclasses.replace(op, reductions=tuple(map(_with_rounded_term, op.reductions)))
    return op


def _is_rounded_anyway(root: Scalar, op: Primitive) -> bool:
    """Whether it is the prologue of a GEMM in 16 bits, and decides nothing on the way."""
    return isinstance(op, Linear) and root is op.x and op.stored.dtype in HALF_TYPES and not decided_values(root)


def _inexact_sums(op: Primitive) -> set[Scalar]:
    """The accumulators whose last bit nothing can depend on."""
    roots = expressions(op)
    if isinstance(op, Reduce | TopK) or (isinstance(op, Contraction) and op.is_exact):
        return set()
    sums = {node for node in walk(*roots) if node.op == "accumulator"} - exact_parts(*decided_values(*roots))
    return {each for each in sums if not isinstance(op, Normalize) or op.reductions[each.value].combine == "add"}


def _may_contract(total: Scalar, inexact: set[Scalar]) -> bool:
    """Whether a sum may become an FMA. That rounds only one side, so `a * a - b * b` would not be 0 where a is b."""
    product, other = sorted(total.args, key=lambda side: not _is_product(side))
    if _is_product(other) or inexact.isdisjoint(walk(product)):
        return False
    varies = any(node.op == "accumulator" or (node.is_load and not node.value.is_constant) for node in walk(other))
    return not varies or ("neg" not in (product.op, other.op) and total.op == "add")


def _is_product(node: Scalar) -> bool:
    return node.dtype.kind == "f" and (node.op == "mul" or (node.op == "neg" and _is_product(node.args[0])))


def _rounded(node: Scalar) -> Scalar:
    if not _is_product(node):
        return node
    return apply("rounded_mul", *node.args) if node.op == "mul" else -_rounded(node.args[0])


def _with_rounded_term(reduction: Reduction) -> Reduction:
    """The reduction with its products rounded. Squares cannot cancel, so their sum keeps its FMA."""
    term = reduction.term
    may_cancel = reduction.combine == "add" and not (term.op == "mul" and term.args[0] is term.args[1])
    return Reduction("add", _rounded(term)) if may_cancel else reduction
