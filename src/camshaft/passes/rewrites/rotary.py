"""Makes rotary embeddings the epilogue of the GEMM that projects the queries and the keys."""

import collections
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from camshaft.ir import compose
from camshaft.ir.extents import Atom, Extent, Shape, at_most, evaluate, product
from camshaft.ir.indexing import affine, axes, axis, bind, flatten, replaced, unflatten
from camshaft.ir.primitives import Concat, Map, MatMul, View
from camshaft.ir.scalars import FALSE, FLOAT32, INT64, Scalar, accumulator, lift, rewrite, select, substitute, walk
from camshaft.ir.tensor import Graph, Tensor, in_order, readers_in
from camshaft.passes.driver import RewriteContext, Rule
from camshaft.passes.rewrites.fuse import LARGEST_EXPRESSION
from camshaft.passes.rewrites.gates import is_dense, on_second_sum
from camshaft.passes.rewrites.siblings import written_in_place

HEAD_SIZES = (16, 32, 64, 128)  # for which one thread of an MMA holds both elements of a pair, and one tile a head
OWN, PARTNER = accumulator(0), accumulator(1)  # stand for the GEMM's finished results in the two columns of a pair


@dataclass(frozen=True)
class _Rotation:
    """Some heads of a GEMM's result, in which each element is mixed with the one that is half a head away."""

    gemm: Tensor
    head_size: int
    columns: range
    body: Scalar  # at the GEMM's coordinates
    index: Shape  # where each rotated element lies in the GEMM's result
    maps: tuple[Tensor, ...]  # that read the GEMM


def rotary_rule(graph: Graph, opt_sizes: Mapping[int, int], is_wanted: Callable[[Tensor], bool]) -> Rule:
    """Plans the whole graph. The rule then replaces each reader of such a GEMM by a view of the fused one."""
    tensors, outputs, placed = graph.tensors(), set(graph.outputs.values()), written_in_place(graph)
    readers, found = readers_in(tensors), collections.defaultdict[Tensor, list[_Rotation]](list)

    def has_one_use(tensor: Tensor) -> bool:
        return len(readers[tensor]) == 1 and tensor not in outputs

    for tensor in tensors:
        rotation = None if tensor in placed else _rotation_in(tensor, opt_sizes)
        if rotation and all(each is tensor or has_one_use(each) for each in rotation.maps):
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
        elif plan and (rotation := _rotation_in(tensor, opt_sizes)):
            gemm, index = rotation.gemm, rotation.index
        else:
            return None
        if not isinstance(gemm.op, MatMul) or gemm.op.is_paired or gemm.op.weights not in plan:
            return None
        return compose.view(Tensor(_fused(gemm, plan[gemm.op.weights]), gemm.shape, gemm.dtype), tensor.shape, index)

    return rotate_in_epilogue


def _are_apart(rotations: Sequence[_Rotation], readers: Sequence[Tensor]) -> bool:
    """Whether nothing else needs a rotated column as it was. The values, which lie beside them, are only viewed."""
    columns = [column for each in rotations for column in each.columns]
    if len(set(columns)) < len(columns) or len({each.head_size for each in rotations}) > 1:
        return False
    others = [reader.op for reader in readers if not any(reader in each.maps for each in rotations)]
    return all(
        isinstance(op, View) and (at_most(op.index[-1] + 1, x.columns.start) or at_most(x.columns.stop, op.index[-1]))
        for op in others
        for x in rotations
    )


def _fused(gemm: Tensor, rotations: Sequence[_Rotation]) -> MatMul[Tensor]:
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


def _rotation_in(tensor: Tensor, opt_sizes: Mapping[int, int]) -> _Rotation | None:
    """The rotation that a map is, or a concatenation of one map for each half of a head."""
    maps = tensor.op.parts if isinstance(tensor.op, Concat) and tensor.op.axis == tensor.rank - 1 else (tensor,)
    if not tensor.rank or not all(isinstance(each.op, Map) for each in maps):
        return None
    size, gemm = tensor.shape[-1], next(filter(is_dense, maps[0].inputs), None)
    if not isinstance(size, int) or size not in HEAD_SIZES or not gemm or gemm.shape[-1] % size != 0:
        return None
    half, here = size // 2, axes(tensor.shape)
    if gemm.dtype != tensor.dtype or (maps != (tensor,) and [each.shape[-1] for each in maps] != [half, half]):
        return None
    r = axis("r", half)
    low = compose.element_of(maps[0], replaced(here, -1, r))
    high = compose.element_of(maps[-1], replaced(here, -1, maps[-1].shape[-1] - half + r))
    if not (pair := _pair_in(low, gemm, half)) or _pair_in(high, gemm, half) != pair:
        return None
    index = tuple(substitute(arg, bind([r], here[-1:])).value for arg in pair[0].args)
    inverse = _inverse(index, tensor.shape, gemm.shape, opt_sizes)
    if not inverse or inverse[0].start % size:
        return None

    column = axes(gemm.shape)[-1]
    at = inverse[1] | bind([r], [column % half])
    low = substitute(rewrite(low, {pair[0]: OWN, pair[1]: PARTNER}.get), at)
    high = substitute(rewrite(_on_first_halves(high, r, half), {pair[0]: PARTNER, pair[1]: OWN}.get), at)
    return _Rotation(gemm, size, inverse[0], select(lift(column // half % 2, INT64) < 1, low, high), index, maps)


def _pair_in(element: Scalar, gemm: Tensor, distance: int) -> tuple[Scalar, Scalar] | None:
    """The element's loads of the GEMM, if they are two floats of one row that lie so far apart."""
    reads = {node for node in walk(element) if node.is_load and node.value is gemm}
    positions = [load.position for load in reads if load.position and load.dtype == FLOAT32]
    pairs = ((gemm[at], gemm[replaced(at, -1, at[-1] + distance)]) for at in positions)
    return next((pair for pair in pairs if set(pair) == reads), None)


def _on_first_halves(element: Scalar, r: Extent, half: int) -> Scalar:
    """Tables of sines and cosines repeat their first half. Reading only that saves half of the loads."""

    def earlier(node: Scalar) -> Scalar | None:
        at = node.position if node.op == "load" and node.value.array is not None else None
        if not at or at[-1] != r + half or node.value.shape[-1] != 2 * half:
            return None
        table = node.value.array
        return node.value[replaced(at, -1, r)] if np.array_equal(table[..., :half], table[..., half:]) else None

    return rewrite(element, earlier)


def _inverse(
    index: Shape, shape: Shape, whole: Shape, opt_sizes: Mapping[int, int]
) -> tuple[range, dict[Atom, Extent]] | None:
    """The columns that a view at `index` covers, and its coordinates at each of the source's.

    The view must rearrange all rows of some neighbouring columns, heads last. Other columns get valid coordinates too.
    """
    here, at, columns = axes(shape), dict[Atom, Extent](), range(0)
    for dimension, (position, own, length) in enumerate(zip(index, axes(whole), whole, strict=True)):
        start, strides = affine(position, here) or (None, ())
        used = [d for d, stride in enumerate(strides) if stride != 0]
        used.sort(key=lambda d: -evaluate(strides[d], opt_sizes))
        parts, lengths = tuple(here[d] for d in used), tuple(shape[d] for d in used)
        count = product(lengths)
        if not isinstance(start, int) or position != start + flatten(parts, lengths):
            return None
        if dimension == len(whole) - 1 and isinstance(count, int) and parts[-1:] == here[-1:]:
            columns, own = range(start, start + count), (own - start) % count
        elif (start, count) != (0, length):
            return None
        at |= bind(parts, unflatten(own, lengths))
    is_one_to_one = len(at) == len(bind(here, here)) and product(shape) == product(whole[:-1]) * len(columns)
    return (columns, at) if columns and is_one_to_one else None
