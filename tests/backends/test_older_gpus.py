"""The code that is written for older GPUs gives right results, within their limits.

The present GPU refuses their cubins, so its driver compiles the PTX that the kernels carry.
"""

import dataclasses

import numpy as np
import onnx
import pytest
from support import family_cases, kernel_cases, quantized_cases
from support.models import agrees, build

from camshaft.backends import cuda
from camshaft.backends.cuda import gemm_offers
from camshaft.program.known_targets import GPUS
from camshaft.runtime.devices import open_device

TOLERANCES = {"fp32": 2e-5, "tf32": 5e-3, "fp16": 5e-3, "bf16": 3e-2, "int8": 1e-9}
CARDS = ["sm_61", "sm_75", "sm_86", "sm_89"]


@pytest.fixture
def posing(gpu, card, monkeypatch):
    """Makes the device `cuda` pose as the card."""
    device, older = open_device(gpu), GPUS[card]
    own = device.target
    if own.capability < older.capability or own.shared_bytes < older.shared_bytes:
        pytest.skip(f"this GPU cannot run code for {card}")
    posed = dataclasses.replace(older, units=min(older.units, own.units), host=own.host, device_name=f"as {card}")
    monkeypatch.setattr(device, "target", posed)
    return gpu


@pytest.mark.parametrize("name", kernel_cases.CASES)
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("card", CARDS)
def test_floats(precision, name, posing):
    proto, feeds = kernel_cases.CASES[name]
    assert agrees(proto, *feeds, device=posing, precision=precision).report.notes == []


@pytest.mark.parametrize("name", quantized_cases.CASES)
@pytest.mark.parametrize("card", CARDS)
def test_int8_is_exact(name, posing):
    proto, feeds = quantized_cases.CASES[name]
    assert agrees(proto, *feeds, device=posing, tolerance=1e-9).report.notes == []


@pytest.mark.parametrize(
    ("card", "name", "precision"),
    [
        (card, name, precision)
        for card in CARDS[:3]
        for name, (_, _, precisions, _) in family_cases.CASES.items()
        for precision in precisions
        if precision in (*cuda.BACKEND.precisions(GPUS[card]), "int8") and name != "tensors in BF16"  # no reference
    ],
)
def test_large_layers(name, precision, posing):
    proto, feed, *_ = family_cases.CASES[name]
    agrees(proto, feed, device=posing, precision=precision, tolerance=TOLERANCES[precision])


@pytest.mark.parametrize("precision", ["fp16", "int8"])
@pytest.mark.parametrize(
    ("card", "config"),
    [*(("sm_61", each) for each in gemm_offers.CUDA_CORE_CONFIGS), *(("sm_75", each) for each in gemm_offers.CONFIGS)],
    ids=str,
)
def test_each_tile_of_a_gemm(config, precision, posing, monkeypatch):
    for table in "CONFIGS", "CUDA_CORE_CONFIGS":
        monkeypatch.setattr(gemm_offers, table, [config])
    proto, feeds = quantized_cases.CASES["odd"] if precision == "int8" else kernel_cases.CASES["matmul"]
    layers = agrees(proto, *feeds, device=posing, precision=precision, tolerance=TOLERANCES[precision]).report.layers
    assert any(layer.tactic.startswith(f"Gemm block_m={config[0]} block_n={config[1]} ") for layer in layers)


@pytest.mark.parametrize("card", CARDS[:2])
def test_bf16_tensors_without_instructions_for_them(posing):
    proto, feed, *_ = family_cases.CASES["tensors in BF16"]
    (w,) = map(onnx.numpy_helper.to_array, proto.graph.initializer)
    np.testing.assert_array_equal(build(proto, posing).run(feed)["y"], feed["x"] @ w.astype("f4"))  # small integers
