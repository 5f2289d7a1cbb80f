"""Chooses between 32-bit and 64-bit index arithmetic for a layer's kernels.

64 bits cost registers and make a division several times slower, so a kernel has them only if it needs them within
its declared ranges, or while its operands are still small. Otherwise it lists its largest indices, and each call
checks that they fit.
"""

import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from camshaft.ir import extents
from camshaft.ir.extents import LARGEST_SIZE, Atom, Axis, Extent, SymbolicDim, at_most, bounds, product, total
from camshaft.ir.layer import Layer, Operand
from camshaft.ir.linear import Linear
from camshaft.ir.low_bit import PackedWeights
from camshaft.ir.primitives import (
    Attention,
    BackToBack,
    Contraction,
    GemmNorm,
    Map,
    Mlp,
    Normalize,
    Reduce,
    Scatter,
    expressions,
)
from camshaft.ir.scalars import walk
from camshaft.program.program import INDEX_MARGIN, LARGEST_INDEX

# Those that can use 64 bits
WIDE_PRIMITIVES = (Map, Reduce, Normalize, Contraction, Attention, Mlp, BackToBack, GemmNorm, Scatter)
PROBED_SIZES = [1 << bits for bits in range(25)]  # of all unbounded dimensions at once
SMALL_OPERAND = 1 << 27  # elements


@dataclass(frozen=True)
class IndexWidth:
    is_64_bit: bool
    largest_indices: tuple[Extent, ...]  # that must fit in 32 bits


@functools.lru_cache(maxsize=64)
def index_width(layer: Layer) -> IndexWidth:
    spans = [_span(operand) for operand in layer.operands]
    spaces = [*spans, product(layer.result.shape), product(getattr(layer.op, "window", ()))]
    computed = dict.fromkeys(node.value for node in walk(*expressions(layer.op)) if node.op == "index")
    largest = unproven(layer, [*(space + INDEX_MARGIN for space in spaces), *_extremes(computed)])
    is_float_linear = isinstance(layer.op, Linear) and not isinstance(layer.op.weights, PackedWeights)
    if (isinstance(layer.op, WIDE_PRIMITIVES) or is_float_linear) and _overflows_early(largest, spans):
        return IndexWidth(True, ())
    return IndexWidth(False, largest)


def unproven(layer: Layer, indices: Iterable[Extent]) -> tuple[Extent, ...]:
    """Returns the indices that may not fit in 32 bits, for the host program to check.

    An index that is never larger than another is left out.
    """
    on_device: dict[Atom, Extent] = (
        {dim: int(dim.high) for dim in layer.device_sizes.dims} if layer.device_sizes else {}
    )
    kept: list[Extent] = []
    for index in (extents.substitute(each, on_device) for each in indices):
        if bounds(index)[1] > LARGEST_INDEX and not any(at_most(index, other) for other in kept):
            kept = [other for other in kept if not at_most(other, index)] + [index]
    return tuple(kept)


def _span(operand: Operand) -> Extent:
    """The elements between the two ends of an operand, whichever way its dimensions run."""
    strides = [-stride if at_most(stride, 0) else stride for stride in operand.strides]
    return 1 + total((extent - 1) * stride for extent, stride in zip(operand.shape, strides, strict=True))


def _extremes(indices: Iterable[Extent]) -> Iterator[Extent]:
    """The magnitudes of the indices, and of the operands of their divisions and clamps, at the ends of their axes.

    Interval arithmetic would be far too pessimistic about a remainder, and refuse ordinary shapes.
    """
    pending = list(indices)
    for index in pending:  # which grows
        pending += [arg for atom in sorted(extents.atoms(index)) for arg in atom.args if arg not in pending]
        if max(map(abs, bounds(index))) <= LARGEST_INDEX:
            continue
        axes = [each for each in extents.variables(index) if isinstance(each, Axis)]
        falling = {each for each in axes if (slope := extents.slope(index, each)) is not None and at_most(slope, 0)}
        yield extents.substitute(index, {each: 0 if each in falling else each.extent - 1 for each in axes})
        yield -extents.substitute(index, {each: each.extent - 1 if each in falling else 0 for each in axes})


def _overflows_early(indices: tuple[Extent, ...], spans: list[Extent]) -> bool:
    used = frozenset().union(*map(extents.variables, [*indices, *spans]))
    dims = [each for each in used if isinstance(each, SymbolicDim)]
    for probed in PROBED_SIZES if indices else ():
        sizes = {dim.number: int(dim.high if dim.high < LARGEST_SIZE else max(dim.low, probed)) for dim in dims}
        if any(extents.evaluate(index, sizes) > LARGEST_INDEX for index in indices):
            return probed == 1 or all(extents.evaluate(span, sizes) < SMALL_OPERAND for span in spans)
    return False
