"""BF16 GEMMs by AVX512-BF16: on the processor if it has that, and otherwise on an emulation of the instructions."""

import numpy as np
import pytest
from support.kernel_cases import CASES
from support.models import agrees, model, noise
from support.simulated_amx import use_target
from support.tactics import each_tactic

from camshaft.backends.cpu import winograd_offer
from camshaft.ir.scalars import BFLOAT16


@pytest.fixture(autouse=True)
def avx512_bf16(monkeypatch):
    use_target("avx512bf16", monkeypatch)
    monkeypatch.setattr(winograd_offer, "MAX_POINTS", 0)  # it is FP32, and has its own tests


def precisions(engine):
    return {layer.precision for layer in engine.report.layers}


@pytest.mark.parametrize("name", ["3x3 open", "grouped", "transposed"])
def test_convolutions(name):
    proto, feeds = CASES[name]
    assert "bf16" in precisions(agrees(proto, *feeds, precision="bf16", tolerance=2e-2))


@pytest.mark.parametrize(("m", "k", "n"), [(1, 1101, 70), (23, 77, 101)])
def test_operands_that_bf16_holds_are_summed_as_in_fp32(m, k, n, monkeypatch):
    x, w = (noise(*shape).astype(BFLOAT16).astype("f4") for shape in [(m, k), (k, n)])
    x[-1, 0] = np.nan if m > 1 else 0  # which must stay in its own row
    proto = model("y = MatMul(x, w)", {"x": [m, k]}, w=w)
    engines = [agrees(proto, {"x": x}, precision="bf16", tolerance=2e-6) for _ in each_tactic(monkeypatch)]
    assert precisions(engines[0]) == {"bf16"}
