"""Each fusion that does not apply is reported with its reason, and none that does."""

import numpy as np
import pytest
from support.models import build, model, noise, weights

CONSTANTS = {
    "w": weights(16, 16, 1, 1), "v": weights(16, 16, 1, 1, seed=2), "thin": weights(5, 16, 1, 1),
    "pads": [0, 0, 1, 1] * 2, "one": np.float32(1), "picks": [1, 0], "flat": [1, 16, 16], "crops": [0, 0, -1, 1] * 2,
}  # fmt: skip
SOFTMAXES = "y = Softmax(r) z = Softmax(b)"
CHAIN = " ".join(f"t{n + 1} = Abs(t{n})" for n in range(200))


def missed(body, outputs="y", device="cpu", inputs=None):
    engine = build(model(body, inputs or {"x": [1, 16, 4, 4]}, outputs, **CONSTANTS), device)
    return [(found.fusion, found.other, found.reason) for layer in engine.report.layers for found in layer.missed]


@pytest.mark.parametrize(
    ("body", "outputs", "fusion", "other", "words"),
    [
        ("a = Conv(x, w) y = Tanh(a)", "a, y", "epilogue", "a", "is an output"),
        ("a = Conv(x, w) y = Tanh(a) z = Conv(a, v)", "y, z", "epilogue", "a", "other layers read"),
        ("a = GlobalMaxPool(x) b = Conv(a, w) y = Mul(b, x)", "y", "epilogue", "b", "broadcast"),
        ("a = Conv(x, w) y = Gather<axis=1>(a, picks)", "y", "epilogue", "a", "depend on data"),
        (f"t0 = Conv(x, w) {CHAIN} y = Identity(t200)", "y", "epilogue", "t0", "more than 160"),
        ("a = Pad(x, pads, one) y = Conv(a, w)", "y", "padding", "a", "not zero"),
        ("a = Tanh(x) y = Conv(a, w)", "y", "prologue", "a", "straight from memory"),
        ("a = Conv(x, w) b = Conv(x, thin) y = Softmax(a) z = Softmax(b)", "y, z", "siblings", "a", "multiple of 16"),
        ("a = Conv(x, w) b = Conv(x, v) y = Concat<axis=1>(a, b)", "y", "siblings", "a", "concatenation"),
        ("a = Tanh(x) y = Concat<axis=1>(a, x)", "y", "free view", "", "part of a concatenation"),
        ("a = Conv(x, w) c = Concat<axis=1>(a, x) y = Cast<to=1>(c) z = Neg(c)", "y, z", "epilogue", "c", "output"),
        ("a = Conv(x, w) y = Pad(a, pads)", "y", "epilogue", "a", "is padded"),
        ("a = Pad(x, crops) y = Conv(a, w)", "y", "padding", "a", "crop"),
        ("a = Pad(x, pads) y = ConvTranspose(a, w)", "y", "padding", "a", "transposed"),
        (f"a = Conv(x, w) r = Relu(a) b = Conv(x, v) {SOFTMAXES}", "y, z", "siblings", "a", "epilogues"),
        ("y = Conv(x, w)", "y", "free view", "", "another order"),
        ("y = Reshape(x, flat)", "y", "free view", "", "memory of its own"),
    ],
    ids=lambda value: value[:24],
)
def test_the_reason_is_the_rule_s(body, outputs, fusion, other, words):
    found = missed(body, outputs)
    assert any(each[:2] == (fusion, other) and words in each[2] for each in found), found


def test_what_is_fused_is_not_reported():
    found = missed("p = Pad(x, pads) a = Conv(p, w) b = Relu(a) c = Conv(b, v) y = Add(c, b)")
    assert {fusion for fusion, _, _ in found} <= {"free view"}


def test_a_scatter_or_a_top_k_is_not_taken_for_a_copy():
    inputs = {"x": noise(3, 8), "at": np.array([[1], [0], [5]])}
    engine = build(model('v, i = TopK(x, k) y = ScatterElements<axis=1, reduction="add">(x, at, v)', inputs, k=[1]))
    assert {"Scatter", "TopK"} <= {layer.kind for layer in engine.report.layers}
    assert all(found.fusion != "free view" for layer in engine.report.layers for found in layer.missed)


def test_attention_whose_probabilities_are_an_output():
    inputs = {"q": noise(2, 4, 8), "k": noise(2, 8, 4), "u": noise(2, 4, 8)}
    found = missed("s = MatMul(q, k) p = Softmax(s) y = MatMul(p, u)", "y, p", inputs=inputs)
    assert found == [("attention", "s", "the result is an output, or a host step needs it")]


@pytest.mark.parametrize("width", [16, 300])
def test_attention_is_missed_only_where_the_heads_are_too_wide(device, width):
    inputs = {"q": noise(2, 4, width), "k": noise(2, width, 4), "u": noise(2, 4, width)}
    found = missed("s = MatMul(q, k) p = Softmax(s) y = MatMul(p, u)", device=device, inputs=inputs)
    assert found == [("attention", "s", "the heads are wider than 256, or their width is symbolic")] * (width > 256)
