"""A 1x1 convolution moves ahead of the upsampling before it."""

import numpy as np
import pytest
from support.models import agrees, model, noise, weights

TWICE = np.float32([1, 1, 2, 2])


def convolutions(engine):
    return sorted(layer.shape[1:] for layer in engine.report.layers if layer.kind.startswith(("Conv", "MatMul")))


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_a_pyramid_convolves_each_level_at_its_own_size(mode, device):
    body = f"""up = Resize<mode="{mode}">(small, , twice) both = Concat<axis=1>(left, up, right)
        c = Conv(both, w, bias) y = Relu(c)"""
    feed = {"small": noise(2, 19, 3, 5), "left": noise(2, 3, 6, 10), "right": noise(2, 18, 6, 10)}
    proto = model(body, feed, twice=TWICE, w=weights(21, 40, 1, 1), bias=noise(21))
    is_copied = mode == "nearest" and device != "cpu"
    assert convolutions(agrees(proto, feed, device=device)) == [(21, 3, 5)] * (not is_copied) + [(21, 6, 10)]


def test_a_projection_of_tokens_is_merged_into_it(device):
    body = """p = MatMul(x, u) q = Add(p, shift) t = Transpose<perm=[0,2,1]>(q) image = Reshape(t, grid)
        up = Resize<mode="linear">(image, , twice) y = Conv(up, w, bias)"""
    constants = {"u": weights(9, 32), "shift": noise(32), "w": weights(21, 32, 1, 1), "bias": noise(21)}
    proto = model(body, {"x": ["N", 15, 9]}, twice=TWICE, grid=np.array([0, 0, 3, 5]), **constants)
    assert convolutions(agrees(proto, {"x": noise(1, 15, 9)}, {"x": noise(3, 15, 9)}, device=device)) == [(21, 3, 5)]


@pytest.mark.parametrize("between", ["b = Relu(up)", "b = Add(up, one)", "b = Mul(up, up)", "b = Mul(up, gains)"])
def test_it_stays_behind_anything_else(between):
    body = f'up = Resize<mode="linear">(x, , twice) {between} y = Conv(b, w)'
    constants = {"one": np.float32(1), "gains": noise(16, 1, 1), "w": weights(5, 16, 1, 1)}
    feed = {"x": noise(1, 16, 3, 5)}
    assert convolutions(agrees(model(body, feed, twice=TWICE, **constants), feed)) == [(5, 6, 10)]
