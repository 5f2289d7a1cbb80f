"""A GPU kernel has 64-bit indices where it needs them, and a call is refused where 32-bit ones would wrap."""

import numpy as np
import pytest
from support import rotary_cases
from support.family_cases import post_norm, squeeze_excite
from support.kernel_cases import CASES
from support.models import agrees, build, kinds, model, noise, weights
from support.tactics import each_tactic, first_offered, forcing

import camshaft
from camshaft.backends.cuda import index_width, writer
from camshaft.compiler import grouping
from camshaft.ir.extents import evaluate
from camshaft.program.program import LARGEST_INDEX

DISTANCES = model("a = Sub(x, z) b = Abs(a) y = ReduceMax<keepdims=0>(b)", {"x": ["N", 1], "z": [1, "M"]})
FAR_APART = {"x": np.ones((50_000, 1), "f4"), "z": np.zeros((1, 50_000), "f4")}
WIDE_LAYER = model("a = MatMul(x, w) y = MatMul(a, u)", {"x": ["N", 1]}, w=weights(1, 4096), u=weights(4096, 1))


def largest_indices(engine):
    return [index for kernel in engine.program.body.kernels() for index in kernel.largest_indices]


def test_a_reduction_of_more_terms_than_32_bits_count(gpu):
    assert build(DISTANCES, gpu).run(FAR_APART)["y"] == 1


def test_a_tensor_of_more_elements_than_32_bits_count(gpu):
    proto = model(
        "a = BitwiseXor(x, z) y = BitwiseNot(a)", {"x": np.ones((50_000, 1), "u1"), "z": np.ones(50_000, "u1")}
    )
    x, z = np.random.default_rng(0).integers(0, 256, (2, 50_000), "u1")
    y = build(proto, gpu).run({"x": x[:, None], "z": z})["y"]
    np.testing.assert_array_equal(y[::499], ~(x[::499, None] ^ z))


def test_positions_that_are_computed_as_int64(any_gpu):
    body = "n = Size(x) i = Range(zero, n, one) h = Mul(i, prime) y = Mod(h, buckets) z = Mul(n, prime)"
    proto = model(body, {"x": ["N"]}, "y, z", zero=0, one=1, prime=1_000_003, buckets=97)
    agrees(proto, {"x": noise(3000)}, device=any_gpu)


def test_an_iteration_space_that_outgrows_its_operands_needs_no_guard(simulated):
    engine = agrees(DISTANCES, {"x": noise(37, 1), "z": noise(1, 70)}, device=simulated)
    assert not largest_indices(engine)


def test_an_open_batch_keeps_32_bits_and_is_guarded(any_gpu):
    engine = agrees(WIDE_LAYER, {"x": noise(3, 1)}, device=any_gpu)
    assert max(evaluate(index, {0: 500_000}) for index in largest_indices(engine)) <= LARGEST_INDEX
    with pytest.raises(camshaft.DeviceError, match=r"32-bit indices.* a range of shapes"):
        engine.run({"x": noise(600_000, 1)})


def test_a_range_that_needs_64_bits_gets_them(simulated):
    shapes = {"x": ((1, 1), (3, 1), (600_000, 1))}
    assert not largest_indices(agrees(WIDE_LAYER, {"x": noise(3, 1)}, device=simulated, shapes=shapes))


@pytest.fixture
def with_width(monkeypatch):
    def force(is_64_bit):
        monkeypatch.setattr(writer, "index_width", lambda layer: index_width.IndexWidth(is_64_bit, ()))

    return force


def test_kernels_that_list_no_indices_are_guarded_too(simulated, with_width, monkeypatch):
    with_width(is_64_bit=False)
    monkeypatch.setattr(writer, "unproven", lambda *_: None)
    for proto, feed in (DISTANCES, FAR_APART), (WIDE_LAYER, {"x": noise(600_000, 1)}):
        with pytest.raises(camshaft.DeviceError, match="32-bit indices"):
            build(proto, simulated).run(feed)


@pytest.mark.parametrize("name", ["3x3 odd channels", "attention", "layer norm"])
def test_tactics_agree_in_64_bits(simulated, with_width, monkeypatch, name):
    with_width(is_64_bit=True)
    proto, feeds = CASES[name]
    for _ in each_tactic(monkeypatch):
        agrees(proto, *feeds, device=simulated, precision="fp16")


def test_fused_gemms_agree_in_64_bits(simulated, with_width, monkeypatch):
    with_width(is_64_bit=True)
    monkeypatch.setattr(grouping, "saving", lambda group, *_: 1)
    proto, feeds = rotary_cases.attention("class tokens")
    agrees(proto, *feeds, device=simulated, precision="fp16", tolerance=1e-2)
    with forcing("", first_offered):
        engine = agrees(
            squeeze_excite([1, 8, 5, 4]), {"x": noise(1, 8, 5, 4)}, device=simulated, precision="fp16", effort=1
        )
    assert kinds(engine)[-2:] == ["BackToBack", "MatMul"]
    proto, feeds = post_norm(40)
    with forcing("", first_offered):
        assert "GemmNorm" in kinds(agrees(proto, *feeds, device=simulated, precision="fp16", effort=1, tolerance=1e-2))
