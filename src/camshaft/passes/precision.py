"""Chooses the buffers that hold FP16 or BF16. Arithmetic in registers is always in FP32."""

import collections
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np

from camshaft.ir.dtypes import is_float
from camshaft.ir.extents import Shape
from camshaft.ir.linear import Linear
from camshaft.ir.primitives import (
    Attention,
    Compute,
    Contraction,
    Map,
    Normalize,
    Primitive,
    Recurrent,
    Scatter,
    expressions,
    loads,
    whole_sources,
)
from camshaft.ir.scalars import BFLOAT16, FLOAT8, FLOAT16, FLOAT32, HALF_TYPES, DType, summands, walk
from camshaft.ir.tensor import Tensor
from camshaft.passes.places import Buffer, Layout
from camshaft.program.options import CALIBRATED

FP16_LIMIT = 6e4  # just below the largest FP16 value
FLOATS = ("fp32", "tf32", "bf16", "fp16")  # the widest range first
STORAGE_TYPES: dict[str, DType] = {"fp16": FLOAT16, "bf16": BFLOAT16}
# Whether a step's kernel takes its input in BF16, given that input's strides and the opt sizes.
ReadsBf16: TypeAlias = Callable[[Tensor, Shape, Mapping[int, int]], bool]


@dataclass(frozen=True)
class Precisions:
    default: str  # one of FLOATS
    pinned: Mapping[str, str] = field(default_factory=dict)  # by the name of a node

    def within(self, available: Sequence[str]) -> "Precisions":
        """These precisions, with FP32 in the place of any that is not available."""
        pinned = {name: each if each in (*available, *CALIBRATED) else "fp32" for name, each in self.pinned.items()}
        return Precisions(self.default if self.default in available else "fp32", pinned)

    def pin_of(self, tensor: Tensor) -> str | None:
        """The precision pinned on the tensor's nodes. Where nodes with several pins were fused, the widest counts."""
        pins = {self.pinned.get(name) for name in tensor.origins}
        return next((each for each in FLOATS if each in pins), None)

    def of(self, tensor: Tensor) -> str:
        return self.pin_of(tensor) or self.default


FP32 = Precisions("fp32")


def narrow_buffers(layout: Layout, precisions: Precisions) -> None:
    """Stores what tensor cores read and write in 16 bits. Sums, statistics and masks in between stay FP32."""
    wanted: dict[Buffer, DType] = {}
    huge, reading_huge = _beyond_fp16(layout, precisions)
    kept = set(layout.ports)
    scattered = {layout.places[step].buffer for step in layout.steps if isinstance(step.op, Scatter)}  # hold sums
    for step in layout.steps:
        op = step.op
        narrow_type = STORAGE_TYPES.get(precisions.of(step))
        read = [layout.places[x].buffer for x in step.inputs if x in layout.places]
        if narrow_type is None and precisions.pin_of(step):
            kept.update([layout.places[step].buffer, *read])
        if narrow_type is not None and isinstance(op, Contraction | Linear | Attention | Recurrent):
            multiplied = op.multiplied if isinstance(op, Linear) else whole_sources(op)
            for buffer in (layout.places[x].buffer for x in [step, *multiplied] if x in layout.places):
                wanted[buffer] = narrow_type if wanted.get(buffer) != BFLOAT16 else BFLOAT16
            weights = _weights_of(op)
            if weights is not None and weights.dtype == FLOAT32 and weights.array is not None:
                layout.weight_types[step] = FLOAT32 if step in reading_huge and narrow_type == FLOAT16 else narrow_type
    for buffer, dtype in wanted.items():
        if buffer.dtype == FLOAT32 and buffer not in kept and not (buffer in huge and dtype == FLOAT16):
            buffer.dtype = dtype
    _narrow_what_is_rounded_anyway(layout, kept | scattered)


def narrow_gemm_inputs(
    layout: Layout, precisions: Precisions, reads_bf16: ReadsBf16, opt_sizes: Mapping[int, int]
) -> None:
    """Stores in BF16 what GEMMs would round to it anyway, unless a kernel that needs FP32 uses the buffer too."""
    wanted, kept = set[Buffer](), layout.ports | {place.buffer for place in layout.caches.values()}
    for step in layout.steps:
        op, places = step.op, layout.places
        if precisions.of(step) != "bf16" or not isinstance(op, Compute):
            kept.update(places[x].buffer for x in [step, *step.inputs] if x in places)
        elif isinstance(op, Contraction) and op.x in places and reads_bf16(step, places[op.x].strides, opt_sizes):
            wanted.add(places[op.x].buffer)
        else:
            kept.update(places[x].buffer for x in whole_sources(op) if x in places)
    for buffer in wanted - kept:
        if buffer.dtype == FLOAT32:
            buffer.dtype = BFLOAT16


def rounding_precisions(layout: Layout, precisions: Precisions) -> Callable[[Tensor], str]:
    """Each step's precision, for a back end whose kernels round FP32 operands themselves."""
    uses_fp16 = "fp16" in (precisions.default, *precisions.pinned.values())
    reading_huge = _beyond_fp16(layout, precisions)[1] if uses_fp16 else set()
    return lambda step: "fp32" if step in reading_huge and precisions.of(step) == "fp16" else precisions.of(step)


def _beyond_fp16(layout: Layout, precisions: Precisions) -> tuple[set[Buffer], set[Tensor]]:
    """The buffers that a constant beyond FP16's range goes into, and the steps that read one or have such weights."""
    huge, reading_huge = set[Buffer](), set[Tensor]()
    for step in layout.steps:
        op = step.op
        is_narrowed = precisions.of(step) in STORAGE_TYPES
        weights = stored.array if is_narrowed and (stored := _weights_of(op)) else None
        read = [layout.places[x].buffer for x in step.inputs if x in layout.places]
        if not huge.isdisjoint(read) or (weights is not None and weights.dtype == FLOAT32 and _is_huge(weights)):
            reading_huge.add(step)
        propagates = isinstance(op, Map | Contraction | Linear) and is_float(step.dtype)  # a norm restores the range
        if propagates and step.dtype != FLOAT8 and (step in reading_huge or _uses_huge_constant(op)):
            huge.add(layout.places[step].buffer)
    return huge, reading_huge


def _narrow_what_is_rounded_anyway(layout: Layout, kept: set[Buffer]) -> None:
    """Narrows each FP32 buffer that is only copied into 16-bit ones, or is a residual of them that a norm may read."""
    readers = collections.defaultdict[Buffer, list[Tensor]](list)
    for step in layout.steps:
        for source in filter(layout.places.__contains__, step.inputs):
            readers[layout.places[source].buffer].append(step)
    for buffer, steps in reversed(readers.items()):
        types = {layout.places[step].buffer.dtype for step in steps}
        is_copied = all(isinstance(step.op, Map) and loads(step.op) == [step.op.body] for step in steps)
        others = [step for step in steps if not isinstance(step.op, Normalize)]
        is_residual = bool(others) and all(_adds_as_residual(step, buffer, layout) for step in others)
        is_free = buffer.dtype == FLOAT32 and buffer not in kept
        if (is_copied or is_residual) and is_free and types in ({FLOAT16}, {BFLOAT16}):
            (buffer.dtype,) = types


def _adds_as_residual(step: Tensor, buffer: Buffer, layout: Layout) -> bool:
    """Whether it is a GEMM or a convolution that only adds the buffer, element by element, to its result."""
    if not isinstance(step.op, Contraction):
        return False
    sources = [x for x in step.inputs if x in layout.places and layout.places[x].buffer is buffer]
    reading = [term for term in summands(step.op.body) if any(x.is_load and x.value in sources for x in walk(term))]
    is_whole = all(x.size == step.size and x not in whole_sources(step.op) for x in sources)
    return is_whole and all(term.is_load for term in reading)


def widen_buffers(layout: Layout) -> None:
    """Stores a 16-bit model's internal tensors as FP32, for a back end whose fast kernels read only that."""
    for buffer in {place.buffer for place in layout.places.values()} - layout.ports:
        if buffer.dtype in HALF_TYPES:
            buffer.dtype = FLOAT32


def _weights_of(op: Primitive) -> Tensor | None:
    return op.stored if isinstance(op, Linear) else op.weights if isinstance(op, Contraction | Recurrent) else None


def _is_huge(array: np.ndarray) -> bool:
    return array.dtype.kind == "f" and array.size > 0 and bool(array.max() > FP16_LIMIT or array.min() < -FP16_LIMIT)


def _uses_huge_constant(op: Primitive) -> bool:
    """Whether a constant beyond FP16's range can reach the result. The limits of a Clip cannot."""
    used = [arg for node in walk(*expressions(op)) if node.op not in ("min", "max", "lt", "le") for arg in node.args]
    arrays = [
        np.array(node.value) if node.op == "literal" else node.value.array
        for node in used
        if node.op == "literal" or node.is_load
    ]
    return any(array is not None and _is_huge(array) for array in arrays)
