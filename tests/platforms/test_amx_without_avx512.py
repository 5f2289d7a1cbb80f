"""AMX's kernels on an emulation that any CPU runs. `make test` tries more of them, but only where there is AVX-512."""

import pytest
from support import quantized_cases
from support.foreign import emulated
from support.kernel_cases import CASES
from support.models import agrees
from support.simulated_amx import simulate

pytestmark = emulated


@pytest.mark.parametrize(
    ("name", "precision"),
    [("3x3 odd channels", "bf16"), ("transposed", "bf16"), ("1x1", "int8"), ("open", "int8"), ("matmul", "int8")],
)
def test_amx(name, precision, monkeypatch):
    simulate("amx", monkeypatch)
    proto, feeds = (CASES if precision == "bf16" else quantized_cases.CASES)[name]
    engine = agrees(proto, *feeds, precision=precision, tolerance=2e-2 if precision == "bf16" else 1e-9)
    assert any(layer.tactic.startswith("AmxGemm") for layer in engine.report.layers)
