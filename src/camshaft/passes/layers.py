"""Turns a layout into layers: primitives over numbered operands, with the memory that each operand stands for."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from camshaft.ir import extents
from camshaft.ir.extents import Shape, divisor
from camshaft.ir.indexing import axes, dense_strides
from camshaft.ir.layer import SMALL_SUM_BITS, Layer, Operand
from camshaft.ir.primitives import Attention, Compute, Conv, View, map_sources, whole_sources
from camshaft.ir.quantized import before_fp8_store
from camshaft.ir.scalars import FLOAT8, INT8, variables, walk
from camshaft.ir.tensor import Graph, Tensor
from camshaft.passes.exactness import round_products
from camshaft.passes.places import Layout, Place


@dataclass
class PlacedLayer:
    layer: Layer
    arguments: list[Place | np.ndarray]  # by slot; an array is in the operand's logical order
    after: list[int]  # the layers whose results it reads
    origins: tuple[str, ...]
    precision: str = "fp32"  # the precision in which its floats may be multiplied

    @property
    def signature(self) -> tuple[str, str]:
        return self.layer.signature, self.precision

    @property
    def name(self) -> str:
        return self.origins[0] if self.origins else "copy"


def placed_layers(
    layout: Layout, precision_of: Callable[[Tensor], str], steps: Sequence[Tensor] | None = None
) -> list[PlacedLayer]:
    """The layers of the layout's steps, or of other `steps` whose tensors have places in it."""
    numbers = {step: number for number, step in enumerate(layout.steps)}
    placed = []
    for step in layout.steps if steps is None else steps:
        operands = {source: _operand(slot, source, step, layout) for slot, source in enumerate([step, *step.inputs])}
        op = map_sources(step.op, operands.__getitem__)
        if step.dtype == FLOAT8 and isinstance(op, Compute):
            op = dataclasses.replace(op, body=before_fp8_store(op.body))
        layer = Layer(round_products(op), operands[step], has_small_sums=_has_small_sums(step))
        arguments = [layout.places[tensor] if tensor.array is None else tensor.array for tensor in operands]
        after = {numbers[writer] for source in step.inputs for writer in layout.writers.get(source, [])}
        placed.append(PlacedLayer(layer, arguments, sorted(after), step.origins, precision_of(step)))
    return placed


def named_places(graph: Graph, layout: Layout) -> dict[str, tuple[Shape, Place, int]]:
    """The model's tensors that reach memory, each with the layer that completes it, or -1 if it is an input."""
    numbers = {step: number for number, step in enumerate(layout.steps)}
    found = {}
    for name, tensor in graph.named.items():
        op = tensor.op
        stored = tensor
        place = layout.places.get(tensor)
        if place is None and isinstance(op, View) and op.source in layout.places:
            stored = op.source
            place = layout.places[op.source].seen_through(op.index, tensor.shape)
        if place is not None:
            found[name] = tensor.shape, place, max((numbers[step] for step in layout.writers[stored]), default=-1)
    return found


def _has_small_sums(step: Tensor) -> bool:
    op = step.op
    if not isinstance(op, Conv) or op.weights.dtype != INT8 or op.weights.array is None:
        return False
    if math.prod(op.weights.array.shape[2:]) == 1:  # nothing asks it of a pointwise one
        return False
    weights, within_filter = op.weights.array, (0 if op.transposed else 1, *range(2, op.weights.rank))
    of_one_sign = (abs(part.sum(within_filter, np.int64)) for part in (weights.clip(min=0), weights.clip(max=0)))
    return all(256 * sums.max(initial=0) < 1 << (SMALL_SUM_BITS - 1) for sums in of_one_sign)


def _operand(slot: int, tensor: Tensor, step: Tensor, layout: Layout) -> Operand:
    if tensor.array is not None:
        order = None if tensor in whole_sources(step.op) else _order_of_table(tensor, step, layout)
        is_weights = tensor is getattr(step.op, "weights", None)
        dtype = layout.weight_types.get(step, tensor.dtype) if is_weights else tensor.dtype
        return Operand(slot, dtype, tensor.shape, dense_strides(tensor.shape, order), is_constant=True)
    place = layout.places[tensor]
    dtype = place.buffer.dtype
    strides = tuple(0 if extent == 1 else stride for extent, stride in zip(tensor.shape, place.strides, strict=True))
    return Operand(slot, dtype, tensor.shape, strides, math.gcd(16, divisor(place.offset) * dtype.itemsize))


def _order_of_table(table: Tensor, step: Tensor, layout: Layout) -> list[int] | None:
    """The memory order in which a constant is read contiguously: along with the result, or along attention's keys."""
    op = step.op
    if isinstance(op, Attention) and (reads := [x for x in walk(op.scores) if x.is_load and x.value is table]):
        key = extents.variables(axes((*step.shape[:-1], op.keys.shape[-1]))[-1])
        return sorted(range(table.rank), key=lambda dimension: bool(key & variables(reads[0].args[dimension])))
    if table.rank != step.rank:
        return None
    return sorted(range(step.rank), key=lambda dimension: layout.places[step].strides[dimension] == 1)
