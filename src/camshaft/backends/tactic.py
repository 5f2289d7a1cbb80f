"""Tactics: the ways of running a layer, among which the autotuner chooses."""

import collections
import dataclasses
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, TypeAlias, TypeVar

import numpy as np

from camshaft.ir.extents import Extent, evaluate
from camshaft.ir.layer import Layer
from camshaft.ir.primitives import Contraction
from camshaft.ir.scalars import BFLOAT16, FLOAT8, FLOAT16, FLOAT32, INT8, UINT8, DType
from camshaft.program.program import Kernel
from camshaft.program.target import Feature, Target

_PRECISIONS = {FLOAT32: "fp32", FLOAT16: "fp16", BFLOAT16: "bf16", FLOAT8: "fp8", INT8: "int8", UINT8: "int8"}


@dataclass(frozen=True)
class TacticContext:
    """What tactics are offered for: a target, a precision, and the values of the symbolic dimensions."""

    target: Target
    precision: str
    opt_sizes: Mapping[int, int]
    shares_weights: bool = False  # whether a decoder's other plans should find the weights in the same form

    def hint(self, extent: Extent) -> int:
        """The extent's value at the opt sizes. It is at least 1, so that a cost model can divide by it."""
        return max(evaluate(extent, self.opt_sizes), 1)


@dataclass(frozen=True)
class Code:
    """A generated kernel, with all that its compiler needs to know."""

    source: str
    kernel: Kernel  # complete but for what compiling adds
    num_stages: int = 1  # of Triton's software pipeline
    pointers: tuple[tuple[DType, int], ...] = ()  # each operand's type and alignment, for Triton's signature
    int8_mma_types: str = ""  # the PTX operand types of its INT8 dots, such as `u8.s8`, unless both are signed
    features: Feature = Feature.NONE  # the ISA extensions whose instructions it names
    is_scheduled: bool = False  # whether its loops are written as they should run, so LLVM need not optimise them


@dataclass(frozen=True)
class Tactic(ABC):
    """One way of running a layer. It is a plain value: its fields, the layer and the target decide the code."""

    is_well_ranked: ClassVar[bool] = False  # whether timing more than its family's first two seldom gains anything

    @abstractmethod
    def generate(self, layer: Layer, target: Target) -> Code: ...

    def pack(self, layer: Layer, target: Target, weights: np.ndarray) -> np.ndarray:
        """The constant `layer.weights` in the form that the code reads."""
        assert layer.weights is not None
        return layer.weights.arranged(weights)

    def pads_weights(self, layer: Layer) -> bool:
        """Whether it needs a copy of a matrix for itself, since its tiles do not divide it."""
        return False

    def is_outclassed(self, layer: Layer, context: TacticContext) -> bool:
        """Whether another family, if one offers the layer, is all but sure to be faster."""
        return False

    def precision(self, layer: Layer) -> str:
        """The precision to report: that of a GEMM's inputs, or the narrowest type that another layer reads."""
        op = layer.op
        read = [op.x] if isinstance(op, Contraction) else [x for x in layer.operands if not x.is_constant]
        named = [x.dtype for x in read if x.dtype in _PRECISIONS] or [layer.result.dtype]
        narrowest = min(named, key=lambda dtype: dtype.itemsize)
        return _PRECISIONS.get(narrowest, narrowest.name)

    @property
    def added_error(self) -> float:
        """How much further than its precision allows its result may be from the reference kernel's."""
        return 0.0

    def __str__(self) -> str:
        """The class's name and the fields that are not at their defaults."""
        changed = [f for f in dataclasses.fields(self) if getattr(self, f.name) != f.default]
        return " ".join([type(self).__name__, *(f"{f.name}={getattr(self, f.name)}".replace(" ", "") for f in changed)])


# A family offers its tactics for a layer, the most promising first, or none if it does not apply.
Family: TypeAlias = Callable[[Layer, TacticContext], Sequence[Tactic]]
T = TypeVar("T", bound=Tactic)


def ranked(costs: Mapping[T, float], kind: Callable[[T], Hashable]) -> list[T]:
    """The tactics of finite cost, cheapest first.

    Each repeat of a `kind` is penalized: a cost model is rough, so the few tactics that get timed should differ.
    """
    seen = collections.Counter[Hashable]()
    adjusted = {}
    for tactic in sorted(costs, key=costs.__getitem__):
        adjusted[tactic] = costs[tactic] * 1.2 ** seen[kind(tactic)]
        seen[kind(tactic)] += 1
    return [tactic for tactic in sorted(adjusted, key=adjusted.__getitem__) if math.isfinite(costs[tactic])]
