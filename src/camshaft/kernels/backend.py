"""All that the builder needs to know about a kind of device."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from camshaft.graph.scalars import BYTES, DType
from camshaft.kernels.tactic import Code, Family
from camshaft.passes.driver import Rule
from camshaft.passes.layout import LayoutRules
from camshaft.runtime.program import Kernel


@dataclass(frozen=True)
class Backend:
    families: Sequence[Family]  # the first that offers anything is the best guess; the last is the plainest
    compile: Callable[[Code, str], Kernel]
    compiler_version: Callable[[], str]
    layout: LayoutRules
    support: Callable[[str], bytes] = lambda target: b""  # see `Device.install`
    rules: Sequence[Rule] = ()
    precisions: Callable[[str], Sequence[str]] = lambda target: ("fp32",)  # of the floats that it multiplies quickly
    byte_types: Sequence[DType] = BYTES  # of the activations that it multiplies
    stores_halves: bool = False  # if not, its kernels read and write float32 at every precision
    overlaps_layers: bool = False  # whether independent layers may run at the same time


def backend_for(kind: str) -> Backend:
    if kind == "cuda":
        from camshaft.kernels.cuda import BACKEND
    else:
        from camshaft.kernels.cpu import BACKEND
    return BACKEND
