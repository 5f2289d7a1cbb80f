"""What a way of running a layer has to provide."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from camshaft.graph.extents import Extent, evaluate
from camshaft.graph.layer import Layer
from camshaft.runtime.program import Kernel


@dataclass(frozen=True)
class Machine:
    """What tactics are chosen for."""

    target: str
    units: int
    precision: str
    usual: Mapping[int, int]

    def usually(self, extent: Extent) -> int:
        """Never 0, so that estimates can divide by it."""
        return max(evaluate(extent, self.usual), 1)


@dataclass(frozen=True)
class Code:
    source: str
    kernel: Kernel  # complete but for what compiling adds
    stages: int = 1  # of Triton's software pipeline


@dataclass(frozen=True)
class Tactic(ABC):
    """A value: its fields and the layer decide the code."""

    @abstractmethod
    def generate(self, layer: Layer, target: str) -> Code: ...

    def pack(self, layer: Layer, target: str, weights: np.ndarray) -> np.ndarray:
        """The constant `layer.weights` in the form that the code reads."""
        assert layer.weights is not None
        return layer.weights.arranged(weights)

    def __str__(self) -> str:
        changed = [f for f in dataclasses.fields(self) if getattr(self, f.name) != f.default]
        return " ".join([type(self).__name__, *(f"{f.name}={getattr(self, f.name)}".replace(" ", "") for f in changed)])


# A family offers its tactics for a layer, the most promising first, or none if it does not apply.
Family: TypeAlias = Callable[[Layer, Machine], Sequence[Tactic]]
