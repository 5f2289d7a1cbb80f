"""A GPU's SiLU, GELU and erf for 16-bit results, however an exporter spelt them."""

import math

import numpy as np
import pytest
from support.models import build, model

from camshaft.backends.cuda.activations import with_fast_activations
from camshaft.ir.evaluation import evaluate_scalar
from camshaft.ir.scalars import accumulator, apply, walk

X = accumulator(0)
POINTS = np.float32([*np.linspace(-12, 12, 4001), -6e4, 6e4, -1e30, 1e30, -np.inf, np.inf, np.nan])


def sigmoid(x):
    return 1 / (1 + apply("exp", -x))


FORMS = {
    "SiLU": X * sigmoid(X),
    "SiLU, the gate first": sigmoid(X) * X,
    "SiLU of a scaled sum": (X * 0.37) * sigmoid(X * 0.37),
    "SiLU of a negative": -X * sigmoid(-X),
    "SiLU twice": (X * sigmoid(X)) * sigmoid(X * sigmoid(X)),
    "quick GELU": X * sigmoid(1.702 * X),
    "GELU": 0.5 * X * (1 + apply("erf", X * math.sqrt(0.5))),
    "GELU, halved last": X * (apply("erf", X / math.sqrt(2)) + 1) * 0.5,
    "GELU, the gate halved": X * (0.5 * (1 + apply("erf", X / math.sqrt(2)))),
    "erf": apply("erf", -3 * X),
    "erf of a tiny multiple": apply("erf", X * 1e-20),
    "erf of a huge multiple": apply("erf", X * 1e20),
}


@pytest.mark.parametrize("name", FORMS)
def test_a_fast_form_is_close_and_keeps_what_is_not_finite(name):
    fast = with_fast_activations(FORMS[name])
    assert {"exp", "erf"}.isdisjoint(node.op for node in walk(fast))
    with np.errstate(all="ignore"):
        got, wanted = (evaluate_scalar(each, (), (), [POINTS]) for each in (fast, FORMS[name]))
    scale = np.nan_to_num(np.abs(POINTS), nan=1, posinf=1).clip(min=1)
    np.testing.assert_allclose(got / scale, wanted / scale, rtol=0, atol=5e-5)


@pytest.mark.parametrize("gated", [sigmoid(X), accumulator(1) * sigmoid(X), sigmoid(accumulator(1)) * sigmoid(X)])
def test_a_sigmoid_of_anything_else_keeps_its_relative_accuracy(gated):
    assert with_fast_activations(gated) is gated


@pytest.mark.parametrize(
    ("body", "function"),
    [
        ("s = Sigmoid(x) y = Mul(x, s)", lambda x: x * (1 + math.tanh(x / 2)) / 2),
        ("y = Gelu(x)", lambda x: x * (1 + math.erf(x / math.sqrt(2))) / 2),
    ],
    ids=["SiLU", "GELU"],
)
def test_every_half_comes_out_within_its_rounding(body, function, any_gpu):
    x = np.arange(1 << 16, dtype="u2").view("f2")
    x = x[np.isfinite(x)]
    got = build(model(body, {"x": x}, opset=20), any_gpu).run({"x": x})["y"]
    np.testing.assert_allclose(got, [function(each) for each in x.tolist()], rtol=2**-10, atol=1e-4)
