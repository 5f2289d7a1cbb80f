"""Models that declare open dimensions, but take only the sizes that they were traced at, or need large ones."""

import pytest
from support.models import build, model, noise, weights

PATCHES = "p = Conv<strides=[16,16]>(x, w) t = Reshape(p, tokens) y = Add(t, places)"
WINDOWS = "p = Conv<strides=[4,4]>(x, w) y = Reshape(p, windows)"
TRACED = {
    "a table of positions": (model("y = Add(x, places)", {"x": ["N", "T", 4]}, places=noise(77, 4)), (1, 77)),
    "a square of patches": (
        model(PATCHES, {"x": ["N", 3, "H", "W"]}, w=weights(4, 3, 16, 16), tokens=[0, 4, -1], places=noise(4, 196)),
        (1, 224, 224),
    ),
    "windows that a large batch would fill too": (
        model("y = Reshape(x, windows)", {"x": ["N", 2, "H", "W"]}, windows=[-1, 2, 224, 224]),
        (1, 224, 224),
    ),
    "windows that an image without patches would fill too": (
        model(WINDOWS, {"x": ["N", 3, "H", "W"]}, w=weights(4, 3, 4, 4), windows=[-1, 4, 7]),
        (1, 112, 112),
    ),
    "any multiple of an odd size": (model("y = Reshape(x, frames)", {"x": ["N", "T"]}, frames=[0, -1, 125]), (1, 125)),
    "an oblong grid": (model("y = Mul(x, grid)", {"x": ["N", 2, "H", "W"]}, grid=noise(45, 80)), (1, 45, 80)),
    "a long signal": (model("y = Mul(x, window)", {"x": ["N", "T"]}, window=noise(16000)), (1, 16000)),
    "a query against a database": (model("y = Sub(x, rows)", {"x": ["N", 4]}, rows=noise(50, 4)), (1,)),
    "a batch": (model("y = Concat<axis=1>(x, first)", {"x": ["N", "T"]}, first=noise(3, 1)), (3, 128)),
}
FRAMES, FILTERS = "y = Conv<strides=[320]>(x, w)", weights(4, 1, 400)
SOUND, IMAGE = ["N", 1, "T"], ["N", 1, "H", "W"]
POOL = "y = AveragePool<kernel_shape=[{0},{0}], strides=[{0},{0}]>(x)"
STRIDED = {
    "frames of sound": (model(FRAMES, {"x": SOUND}, w=FILTERS), (1, 8192)),
    "a spectrogram": (model("y = STFT(x, hop, w)", {"x": ["N", "T", 1]}, hop=64, w=noise(16)), (1, 1024)),
    "sound and its mask": (
        model("x = Concat<axis=1>(a, mask) " + FRAMES, {"a": SOUND, "mask": ["N", 1, "M"]}, w=weights(4, 2, 400)),
        (1, 8192, 8192),
    ),
    "frames that a short table limits": (
        model(
            "f = Conv<strides=[64]>(x, w) n = Shape<start=2>(f) p = Slice(places, zero, n) y = Add(f, p)",
            {"x": SOUND},
            w=weights(4, 1, 64),
            places=noise(9),
            zero=[0],
        ),
        (1, 512),
    ),
    "an image that keeps 4 x 4 pixels": (model(POOL.format(32), {"x": IMAGE}), (1, 128, 128)),
    "an image that would keep one": (model(POOL.format(128), {"x": IMAGE}), (1, 512, 512)),
    "an image that would grow too large": (model(POOL.format(256), {"x": IMAGE}), (1, 512, 512)),
}


@pytest.mark.parametrize("name", TRACED | STRIDED)
def test_it_is_tuned_and_verified_at_those_sizes(name):
    proto, sizes = (TRACED | STRIDED)[name]
    engine = build(proto, verify=True)
    assert engine.program.opt_sizes == sizes
    assert engine.report.verification.outcome == "passed"


def test_a_given_size_is_kept():
    proto = model("c = Concat<axis=1>(x, z) y = Add(c, places)", {"x": [1, "A"], "z": [1, "B"]}, places=noise(77))
    assert build(proto, shapes={"x": ((1, 1), (1, 7), (1, 50))}).program.opt_sizes == (7, 70)


def test_a_given_size_is_kept_though_it_gives_one_frame():
    shapes = {"x": ((1, 1, 400), (1, 1, 400), (1, 1, 16000))}
    assert build(model(FRAMES, {"x": SOUND}, w=FILTERS), shapes=shapes).program.opt_sizes == (400,)
