"""Operators as PyTorch exports them at opset 23, which ONNX Runtime runs only once their inputs are broadcast."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator
from support.models import assert_close, build, model, noise

ANGLES = noise(1, 5, 4)
CASES = {
    "a padding mask": (
        "y = Attention(x, x, x, mask)",
        {"x": noise(3, 2, 5, 8), "mask": np.arange(5) < np.array([5, 2, 3]).reshape(3, 1, 1, 1)},
    ),
    "a bias for each key": (
        "y = Attention<q_num_heads=2, kv_num_heads=2>(x, x, x, mask)",
        {"x": noise(3, 5, 16), "mask": noise(1, 5)},
    ),
    "angles that all samples share": (
        "y = RotaryEmbedding(x, cos, sin)",
        {"x": noise(3, 2, 5, 8), "cos": np.cos(ANGLES), "sin": np.sin(ANGLES)},
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_an_input_that_broadcasts_is_verified(name):
    body, feed = CASES[name]
    engine = build(proto := model(body, feed, opset=23), verify=feed)
    assert engine.report.verification.outcome == "passed"
    assert_close(engine.run(feed), {"y": ReferenceEvaluator(proto).run(None, feed)[0]})
