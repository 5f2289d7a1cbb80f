"""Inlines maps into gathers, and gathers into padding: an image is then converted, resized and padded in one pass."""

from collections.abc import Mapping

from camshaft.ir import compose
from camshaft.ir.extents import Atom, Axis, as_atom, at_most, maximum, minimum, product, slope, substitute, variables
from camshaft.ir.indexing import affine, axes
from camshaft.ir.primitives import Map, View, loads
from camshaft.ir.scalars import INT64, Scalar, lift, replace, rewrite, select, walk, within
from camshaft.ir.tensor import Tensor
from camshaft.passes.driver import RewriteContext
from camshaft.passes.rewrites.fuse import LARGEST_EXPRESSION, is_cheap


def inline_into_gather(tensor: Tensor, context: RewriteContext) -> Tensor | None:
    """Inlines a map that is read at places that depend on data, if it is cheap or few of its elements are read."""
    if not isinstance(tensor.op, Map):
        return None
    for source in tensor.inputs:
        reads = [load for load in loads(tensor.op) if load.value is source]
        is_gathered = all(load.position is None and (load.op == "load" or _needs_copy(source)) for load in reads)
        if not is_gathered or not isinstance(source.op, Map | View) or not context.has_one_reader(source):
            continue
        element = Map(compose.element_of(source, axes(source.shape)))
        evaluations = context.hint(product(tensor.shape)) * len(reads)
        if evaluations > context.hint(source.size) and not is_cheap(element):
            continue
        values = {load: value for load in reads if (value := _gathered(element.body, source, load))}
        if len(values) == len(reads) and (fused := _with_values(tensor, values)):
            return fused
    return None


def _needs_copy(x: Tensor) -> bool:
    """Whether it is a view that has no strides, such as one that merges the samples and the heads of tokens."""
    return isinstance(x.op, View) and any(affine(each, axes(x.shape)) is None for each in x.op.index)


def _gathered(element: Scalar, source: Tensor, load: Scalar) -> Scalar | None:
    """The source's `element` at the coordinates of a load. Its indices must be linear in those that come from data."""
    index = load.args[: source.rank]
    coordinates = {atom: arg for atom, arg in zip(map(as_atom, axes(source.shape)), index, strict=True) if atom}
    moved = {node: _linear(node, coordinates) for node in walk(element) if node.op == "index"}
    if None in moved.values():
        return None
    value = rewrite(element, moved.get)
    if load.op == "load":
        return value
    if value.op != "load" or value.position is not None:
        return None
    at = next(at for at, arg in enumerate(value.args) if arg.extent is None)
    outside = select(within(index, source.shape), value.args[at], -1)  # so that the inner load is padded too
    return value.value.padded([*value.args[:at], outside, *value.args[at + 1 :]], load.args[-1])


def _linear(index: Scalar, coordinates: Mapping[Atom, Scalar]) -> Scalar | None:
    known = {atom: each.extent for atom, each in coordinates.items() if each.extent is not None}
    from_data = {atom: each for atom, each in coordinates.items() if atom not in known}
    total = lift(substitute(index.value, known | dict.fromkeys(from_data, 0)), INT64)
    for atom, coordinate in from_data.items():
        stride = slope(index.value, atom)
        if stride is None or any(isinstance(variable, Axis) for variable in variables(stride)):
            return None
        if stride != 0:
            total += coordinate * stride
    return total


def inline_into_padding(tensor: Tensor, context: RewriteContext) -> Tensor | None:
    """Inlines a gather into the map that pads it. Any other map would lose its contiguous loads."""
    if not isinstance(tensor.op, Map):
        return None
    for source in tensor.inputs:
        load, *others = (load for load in loads(tensor.op) if load.value is source)
        if others or load.op != "padded" or load.position is None or not context.has_one_reader(source):
            continue
        if not isinstance(source.op, Map) or all(inner.position is not None for inner in loads(source.op)):
            continue
        is_inside = [within([at], [size]) for at, size in zip(load.position, source.shape, strict=True)]
        if not all(
            each.op == "literal" or at_most(1, size) for each, size in zip(is_inside, source.shape, strict=True)
        ):
            continue
        nearest = tuple(minimum(maximum(at, 0), size - 1) for at, size in zip(load.position, source.shape, strict=True))
        value = select(within(load.position, source.shape), compose.element_of(source, nearest), load.args[-1])
        if fused := _with_values(tensor, {load: value}):
            return fused
    return None


def _with_values(tensor: Tensor, values: Mapping[Scalar, Scalar]) -> Tensor | None:
    assert isinstance(tensor.op, Map)
    body = replace(tensor.op.body, values)
    return compose.make(Map(body), tensor.shape, tensor.dtype) if len(walk(body)) <= LARGEST_EXPRESSION else None
