"""MatMul, Gemm and Einsum."""

import collections

from camshaft.errors import ModelError
from camshaft.ir.compose import expand, make, matrix_transpose, narrow, reshape, transpose, view
from camshaft.ir.extents import product
from camshaft.ir.indexing import axes
from camshaft.ir.primitives import MatMul
from camshaft.ir.scalars import FLOAT64, Scalar, accumulator
from camshaft.ir.tensor import Tensor
from camshaft.lowering.registry import Node, operator
from camshaft.lowering.standard.reductions import REDUCERS, reduced


@operator("MatMul")
def matmul(node: Node, a: Tensor, b: Tensor) -> Tensor:
    if b.rank == 1:
        y = matmul(node, a, reshape(b, (*b.shape, 1)))
        return reshape(y, y.shape[:-1])
    if a.rank == 1:
        y = matmul(node, reshape(a, (1, *a.shape)), b)
        return reshape(y, y.shape[:-2] + y.shape[-1:])
    k = node.same(a.shape[-1], b.shape[-2], "the inner sizes of the product")
    batch = node.broadcast(a.shape[:-2], b.shape[:-2])
    a = narrow(a, a.rank - 1, 0, k)
    b = narrow(b, b.rank - 2, 0, k)
    a = expand(a, batch + a.shape[-2:])
    b = reshape(b, b.shape[-2:]) if product(b.shape[:-2]) == 1 else expand(b, batch + b.shape[-2:])
    return make(MatMul(accumulator(0, a.dtype), a, b), (*a.shape[:-1], b.shape[-1]), a.dtype)


@operator("Gemm")
def gemm(
    node: Node, a: Tensor, b: Tensor, c: Tensor | None = None,
    *, alpha: float = 1.0, beta: float = 1.0, transA: int = 0, transB: int = 0,
) -> Tensor:  # fmt: skip
    def times(value: Scalar, factor: float) -> Scalar:
        is_exact = value.dtype.kind == "f" or factor % 1 == 0
        return value * factor if is_exact else (value.to(FLOAT64) * factor).to(value.dtype)

    if b.rank != 2:
        raise ModelError("its second operand must be a matrix")
    y = matmul(node, matrix_transpose(a) if transA and a.rank > 1 else a, matrix_transpose(b) if transB else b)
    if c is None or beta == 0:
        return node.map(lambda total: times(total, alpha), y)
    return node.map(lambda total, shift: times(total, alpha) + times(shift, beta), y, c)


Labelled = tuple[Tensor, list[str]]


@operator("Einsum")
def einsum(node: Node, *operands: Tensor, equation: str) -> Tensor:
    left_side, arrow, result = equation.replace(" ", "").partition("->")
    terms = left_side.split(",")
    if len(terms) != len(operands):
        raise ModelError(f"the equation {equation!r} does not have {len(operands)} operands")
    ellipsis_rank = max(x.rank - len(term.replace("...", "")) for x, term in zip(operands, terms, strict=True))
    labelled = [
        (x, _labels(term, x.rank - len(term.replace("...", "")))) for x, term in zip(operands, terms, strict=True)
    ]
    if not arrow:
        counts = collections.Counter(left_side.replace(".", "").replace(",", ""))
        result = "..." + "".join(sorted(label for label, count in counts.items() if count == 1))
    wanted = _labels(result, ellipsis_rank)
    first, *others = (_diagonal(node, *operand) for operand in labelled)
    while others:
        second = others.pop(0)
        first = _contract(node, first, second, set(wanted).union(*(labels for _, labels in others)))
    y, labels = _summed(first, set(wanted))
    return transpose(y, [labels.index(label) for label in wanted])


def _labels(term: str, ellipsis_rank: int) -> list[str]:
    before, dots, after = term.partition("...")
    return [*before, *(f".{number}" for number in reversed(range(ellipsis_rank if dots else 0))), *after]


def _diagonal(node: Node, x: Tensor, labels: list[str]) -> Labelled:
    """Takes the diagonal over any label that an operand repeats."""
    sizes = dict(zip(labels, x.shape, strict=True))
    for label, size in zip(labels, x.shape, strict=True):
        node.same(size, sizes[label], "the sizes that share a letter")
    index = dict(zip(sizes, axes(sizes.values()), strict=True))
    return view(x, list(sizes.values()), [index[label] for label in labels]), list(sizes)


def _summed(operand: Labelled, kept: set[str]) -> Labelled:
    """Sums an operand over the labels that are not kept."""
    x, labels = operand
    over = [at for at, label in enumerate(labels) if label not in kept]
    return reduced(x, over, 0, REDUCERS["ReduceSum"]) if over else x, [label for label in labels if label in kept]


def _contract(node: Node, first: Labelled, second: Labelled, kept: set[str]) -> Labelled:
    """Contracts two operands as one batched GEMM."""
    a, left = _summed(first, kept | set(second[1]))
    b, right = _summed(second, kept | set(first[1]))
    shared = [label for label in left if label in right]
    batch = [s for s in shared if s in kept]
    inner = [s for s in shared if s not in kept]
    rows, columns = ([label for label in labels if label not in shared] for labels in (left, right))
    sizes = dict(zip(left + right, a.shape + b.shape, strict=True))
    sizes |= {s: node.broadcast((a.shape[left.index(s)],), (b.shape[right.index(s)],))[0] for s in shared}

    def matrices(x: Tensor, labels: list[str], *sides: list[str]) -> Tensor:
        order = batch + sides[0] + sides[1]
        full = expand(transpose(x, [labels.index(label) for label in order]), tuple(sizes[s] for s in order))
        return reshape(full, [sizes[s] for s in batch] + [product(sizes[s] for s in side) for side in sides])

    y = matmul(node, matrices(a, left, rows, inner), matrices(b, right, inner, columns))
    return reshape(y, [sizes[label] for label in batch + rows + columns]), batch + rows + columns
