"""What a build found out, kept with the engine."""

from dataclasses import dataclass, field
from typing import Literal

TOO_LARGE = "it needs"  # how the problem of a tactic that does not fit begins


@dataclass(frozen=True)
class Trial:
    tactic: str
    seconds: float | None  # None if it was not timed
    problem: str = ""  # why it was dropped

    @property
    def is_faulty(self) -> bool:
        """A tactic that merely needs more than there is has nothing wrong with it."""
        return bool(self.problem) and not self.problem.startswith(TOO_LARGE)


@dataclass(frozen=True)
class LayerReport:
    name: str
    kind: str
    nodes: tuple[str, ...]  # the model's nodes that were fused into it
    dtype: str
    shape: tuple[int, ...]  # at the usual sizes
    tactic: str
    trials: tuple[Trial, ...]
    device: str = ""  # "cpu" or "cuda"


@dataclass(frozen=True)
class FallbackNode:
    name: str
    type: str
    reason: str


@dataclass(frozen=True)
class Verification:
    outcome: Literal["passed", "failed", "inconclusive", "skipped"]
    detail: str  # what was compared, or why nothing was
    error: float | None = None  # the largest difference, relative to the largest value of its output


@dataclass
class Report:
    model: str
    device: str
    precision: str
    nodes: int  # in the model as it was read
    layers: tuple[LayerReport, ...]
    weight_bytes: int
    arena_bytes: int
    tactics_timed: int = 0
    timings_reused: int = 0
    verification: Verification = field(default_factory=lambda: Verification("skipped", "not asked for"))
    latency: float | None = None  # seconds of compute at the usual sizes
    build_seconds: float = 0.0
    fallbacks: tuple[FallbackNode, ...] = ()
    notes: list[str] = field(default_factory=list)

    @property
    def fallback_ops(self) -> list[str]:
        """The types of operator that ONNX Runtime runs."""
        return sorted({node.type for node in self.fallbacks})
