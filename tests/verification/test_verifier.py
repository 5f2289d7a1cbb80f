"""Verification: the inputs that it chooses, what fails it and what is only inconclusive."""

import numpy as np
import pytest
from support.models import build, model, noise, small_network, weights
from support.planted_faults import verification

from camshaft import VerificationError
from camshaft.frontends import read_model
from camshaft.ir.dtypes import bfloat16
from camshaft.lowering.registry import OPERATORS
from camshaft.verification.feeds import FeedSource
from camshaft.verification.reference import NoReferenceError, Reference, ReferenceFailure
from camshaft.verification.verifier import Verifier

NETWORK = small_network()


def test_verification_covers_two_sizes():
    check = build(NETWORK, verify=True).report.verification
    assert check.outcome == "passed"
    assert 0 < check.error < 1e-5
    assert "image [1, 8, 6, 6]; image [3, 8, 6, 6]" in check.detail


def test_a_wrong_engine_stops_the_build(monkeypatch):
    monkeypatch.setitem(OPERATORS, "Relu", OPERATORS["LeakyRelu"])
    with pytest.raises(VerificationError, match="'scores' differs"):
        build(NETWORK, verify=True)


def test_inputs_that_the_reference_rejects_are_inconclusive():
    feed = {"x": noise(6), "shape": np.array([2, 3])}
    proto = model("y = Reshape(x, shape)", feed)
    check = build(proto, verify=True).report.verification
    assert (check.outcome, "pass real inputs" in check.detail) == ("inconclusive", True)
    assert build(proto, verify=feed).report.verification.outcome == "passed"


def test_noise_excuses_only_the_outputs_that_it_reaches(monkeypatch):
    proto = model("z = Relu(x) a = Abs(x) n = RandomNormalLike(a) y = Add(x, n)", {"x": [64]}, "y, z")
    check = build(proto, verify=True, fallback=True).report.verification
    assert (check.outcome, "random numbers" in check.detail) == ("inconclusive", True)
    monkeypatch.setitem(OPERATORS, "Relu", OPERATORS["LeakyRelu"])
    with pytest.raises(VerificationError, match="'z' differs"):
        build(proto, verify=True, fallback=True)


def test_a_decoder_gets_a_mask_as_long_as_its_past_and_its_tokens_and_no_longer_than_its_table():
    body = """a = Concat<axis=1>(past, x) b = Mul(a, mask) s = Shape<start=1>(a) n = Squeeze(s) r = Range(zero, n, one)
        p = Gather(table, r) y = Add(b, p)"""
    proto = model(body, {"x": ["N", "T"], "past": ["N", "P"], "mask": ["N", "M"]}, table=noise(40), zero=0, one=1)
    check = build(proto, verify=True).report.verification
    assert (check.outcome, "x [1, 8], past [1, 8], mask [1, 16]" in check.detail) == ("passed", True)


@pytest.mark.parametrize(("label", "side"), [("past + new", 128), ("total_length", 128), ("M", 8)])
def test_a_mask_whose_length_only_its_indices_show_is_still_verified(label, side):
    body = """a = Concat<axis=1>(past, x) s = Shape<start=1>(a) n = Squeeze(s) r = Range(zero, n, one)
        m = Gather<axis=1>(mask, r) y = Mul(a, m)"""
    proto = model(body, {"x": ["N", "T"], "past": ["N", "P"], "mask": ["N", label]}, zero=0, one=1)
    check = build(proto, verify=True).report.verification
    assert (check.outcome, f"past [1, {side}], mask [1, {2 * side}]" in check.detail) == ("passed", True)


def test_a_model_that_is_fp16_inside_gets_the_fp16_tolerance():
    body = "a = Cast<to=10>(x) b = MatMul(a, w) c = Tanh(b) d = MatMul(c, w) y = Cast<to=1>(d)"
    proto = model(body, {"x": [9, 64]}, w=weights(64, 64).astype("f2"))
    assert build(proto, verify=True).report.verification.outcome == "passed"


def test_the_reference_does_not_saturate():
    feed = {"x": np.full((2, 64), 255, "u1")}
    proto = model("y = MatMulInteger(x, w, a, b)", feed, w=np.full((64, 8), 127, "i1"), a=np.uint8(0), b=np.int8(0))
    engine = build(proto, verify=feed)
    assert (engine.report.verification.outcome, engine.run(feed)["y"][0, 0]) == ("passed", 64 * 255 * 127)


def test_a_flipped_decision_whose_inputs_agree_is_no_failure(simulated):
    """The two columns differ by less than FP16 can tell."""
    proto = model("a = MatMul(x, w) y = ArgMax<axis=1>(a)", {"x": [8, 1]}, w=np.float32([[1, 1.0001]]))
    check = build(proto, simulated, precision="fp16", verify=True).report.verification
    assert (check.outcome, "whose inputs agree" in check.detail) == ("inconclusive", True)


def test_inputs_that_the_reference_rejects_are_passed_over():
    feed = {"x": noise(6), "shape": np.array([2, 3])}
    proto = model("y = Reshape(x, shape)", feed)
    verifier, engine = Verifier(read_model(proto), "fp32"), build(proto)
    rejected = feed | {"shape": np.array([4, 4])}
    with pytest.raises(NoReferenceError) as refusal:
        Reference(read_model(proto)).run(rejected, None)
    assert refusal.value.failure is ReferenceFailure.REJECTED
    assert verifier.check(engine, [rejected], FeedSource.RANDOM).verification.outcome == "inconclusive"
    found = verifier.check(engine, [rejected, feed], FeedSource.RANDOM)
    assert found.verification.outcome == "passed"


def test_of_many_inputs_a_message_names_those_that_matter(monkeypatch):
    inputs = {"x": ["N", 3], **{f"past{n}": ["N", 2] for n in range(62)}}
    proto = model(f"y = Relu(x) z = Concat<axis=1>({', '.join(inputs)})", inputs, "y, z")
    assert (
        "inputs: x [1, 3], past0 [1, 2] and 61 more; x [3, 3]" in build(proto, verify=True).report.verification.detail
    )
    monkeypatch.setitem(OPERATORS, "Relu", OPERATORS["Abs"])
    with pytest.raises(VerificationError, match=r"'y' differs .* on x \[\d, 3\]; pass real"):
        build(proto, verify=True)


def test_outputs_are_judged_as_an_ordinary_run_gives_them(monkeypatch):
    """A race between kernels would not show when they are launched one by one."""
    engine = build(NETWORK)
    run = engine.run
    monkeypatch.setattr(engine, "run", lambda feed: {"scores": run(feed)["scores"] * np.float32(len(feed["image"]))})
    assert verification(read_model(NETWORK), engine).outcome == "failed"


def test_a_bf16_model_is_verified_layer_by_layer_on_floats():
    def network(activation):
        x, w = (each.astype(bfloat16()) for each in (noise(9, 64), weights(64, 64)))
        body = f"a = MatMul(x, w) b = {activation}(a) f = Cast<to=1>(b) g = Sin(f) c = Cast<to=16>(g) y = MatMul(c, w)"
        return model(body, {"x": x}, w=w)

    check = build(network("Tanh"), verify=True).report.verification
    assert (check.outcome, "small values and" in check.detail, "not covered" in check.detail) == ("passed", True, False)
    assert verification(read_model(network("Tanh")), build(network("Softsign"))).outcome == "failed"


def test_a_refusal_names_the_operator_and_leaves_out_the_source_of_onnx_runtime():
    proto = model("y = Add(x, z)", {"x": [2], "z": ["N"]})
    with pytest.raises(NoReferenceError, match=r"^ONNX Runtime failed in Add \(Attempting to broadcast"):
        Reference(read_model(proto)).run({"x": noise(2), "z": noise(3)}, None)
