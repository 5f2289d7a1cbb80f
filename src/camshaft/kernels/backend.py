"""All that the builder needs to know about a kind of device."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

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
    precisions: Sequence[str] = ("fp32",)
    overlaps_layers: bool = False  # whether independent layers may run at the same time


def backend_for(kind: str) -> Backend:
    if kind == "cuda":
        from camshaft.kernels.cuda import BACKEND
    else:
        from camshaft.kernels.cpu import BACKEND
    return BACKEND
