"""A layer of every kernel family, at sizes that fill no vector and no tile."""

import numpy as np

from support.models import model, noise, weights

CASES = {}


def case(name, body, inputs, outputs="y", also=(), **constants):
    """Symbolic dimensions are named by their value in the first feed, as in "s13"; `also` gives other values."""
    symbolic = sorted({size for shape in inputs.values() for size in shape if isinstance(size, str)}, key=str)
    bindings = [
        {size: int(size[1:]) for size in symbolic},
        *(dict(zip(symbolic, values, strict=True)) for values in also),
    ]
    feeds = [
        {x: noise(*(sizes.get(n, n) for n in shape), seed=seed) for seed, (x, shape) in enumerate(inputs.items())}
        for sizes in bindings
    ]
    CASES[name] = model(body, inputs, outputs, **constants), feeds


def convolution(name, shape, filters, attributes="", op="Conv", channels=None, also=()):
    """Between two 1x1 convolutions, so that it reads and writes channels last, as inside a network."""
    channels = channels or filters[0]
    body = f"a = Conv(x, first) b = {op}<{attributes}>(a, w, bias) c = Relu(b) y = Conv(c, last)".replace("<>", "")
    constants = {
        "first": weights(shape[1], 2, *[1] * (len(shape) - 2)),
        "last": weights(3, channels, *[1] * (len(shape) - 2)),
    }
    case(
        name, body, {"x": [shape[0], 2, *shape[2:]]}, also=also, w=weights(*filters), bias=noise(channels), **constants
    )


convolution("3x3", [2, 24, 11, 13], [40, 24, 3, 3], "pads=[1,1,1,1]")
convolution("3x3 odd channels", [1, 35, 9, 10], [67, 35, 3, 3], "pads=[0,1,2,0]")
convolution("3x3 open", ["n2", 32, "s9", "t12"], [48, 32, 3, 3], "pads=[1,1,1,1]", also=[(1, 1, 3), (3, 14, 5)])
convolution("1x1", [3, 72, 9, 7], [136, 72, 1, 1])
convolution("1x7", [1, 32, 5, 17], [32, 32, 1, 7], "pads=[0,3,0,3]")
convolution("5x5", [1, 32, 13, 12], [32, 32, 5, 5], "pads=[2,2,2,2]")
convolution("deep", [1, 448, 3, 3], [72, 448, 3, 3], "pads=[1,1,1,1]")
convolution("strided dilated", [2, 16, 14, 11], [20, 16, 3, 2], "strides=[2,3], dilations=[2,1], pads=[2,0,1,1]")
convolution("strided 3-D", [2, 8, 5, 6, 7], [16, 8, 3, 3, 2], "strides=[2,1,2], pads=[1,1,0,1,1,1]")
convolution("same open", [1, 8, "s10", 7], [8, 8, 3, 3], 'strides=[2,2], auto_pad="SAME_UPPER"', also=[(7,)])
convolution("grouped", [2, 24, 7, 6], [30, 8, 3, 3], "group=3, pads=[1,1,1,1]")
convolution("narrow groups", [1, 24, 5, 6], [36, 2, 3, 3], "group=12, pads=[1,1,1,1]")
convolution("depthwise 9x7", [1, 10, 6, 11], [10, 1, 9, 7], "group=10, pads=[4,3,4,3]")
convolution("depthwise", [2, 40, 9, 13], [40, 1, 3, 3], "group=40, pads=[1,1,1,1]")
convolution(
    "depthwise 5x5 open", [1, 19, "s9", "t14"], [19, 1, 5, 5], "group=19, strides=[2,2], pads=[2,2,2,2]", also=[(1, 3)]
)
convolution("depthwise multiplier", [1, 6, 7, 7], [18, 1, 3, 3], "group=6")
convolution("1-d", [2, 16, 37], [24, 16, 5], "pads=[4,0]")
convolution("3-d", [1, 8, 4, 5, 6], [9, 8, 3, 2, 3], "pads=[1,0,1,1,1,1]")
convolution("transposed", [2, 32, 7, 9], [32, 24, 4, 4], "strides=[2,2], pads=[1,1,1,1]", "ConvTranspose", 24)
convolution(
    "transposed uneven", [1, 12, "s5", 4], [12, 5, 3, 5],
    "strides=[2,3], pads=[1,0,0,2], output_padding=[1,0], group=2", "ConvTranspose", 10, also=[(2,)],
)  # fmt: skip
convolution("transposed dilated", [1, 4, 5, 4], [4, 3, 3, 2], "strides=[2,1], dilations=[2,2]", "ConvTranspose", 3)
case("stem", "y = Conv<strides=[2,2], pads=[3,3,3,3]>(x, w)", {"x": [2, 3, 33, 38]}, w=weights(24, 3, 7, 7))
case("wide stem", "y = Conv<pads=[1,1,1,1]>(x, w)", {"x": [2, 3, 3, "s77"]}, also=[(2,)], w=weights(16, 3, 3, 3))
case(
    "residual after transposed",
    "a = ConvTranspose<strides=[2,2], pads=[1,1,1,1]>(x, w) y = Add(a, z)",
    {"x": [1, 16, 6, 5], "z": [1, 8, 11, 9]}, w=weights(16, 8, 3, 3),
)  # fmt: skip

case(
    "matmul",
    "a = MatMul(x, w) b = Add(a, z) y = Tanh(b)",
    {"x": [2, 23, 77], "z": [23, 101]},
    w=noise(77, 101, scale=0.1),
)
case(
    "matmul chain",
    "a = MatMul(x, w) b = MatMul(a, v) y = MatMul(b, u)",
    {"x": ["n150", 8]},
    also=[(1,)],
    w=weights(8, 80),
    v=weights(80, 136),
    u=weights(136, 4),
)
case("matrix by vector", "y = Gemm<transB=1>(x, w, b)", {"x": [1, 1100]}, w=weights(70, 1100), b=noise(70))
case(
    "matmul of inputs",
    "t = Transpose<perm=[0,2,1]>(z) y = MatMul(x, t)",
    {"x": [3, "m19", "k21"], "z": [3, "n35", "k21"]},
    also=[(1, 1, 70), (0, 2, 3)],
)
case(
    "attention",
    """t = Transpose<perm=[0,1,3,2]>(k) a = MatMul(q, t) b = Mul(a, scale) c = Add(b, mask) p = Softmax(c)
    y = MatMul(p, v)""",
    {"q": [2, 2, "m19", 24], "k": [2, 2, "s70", 24], "v": [2, 2, "s70", 40], "mask": [2, 1, 1, "s70"]},
    also=[(1, 3)], scale=np.float32(0.2),
)  # fmt: skip
case(
    "long attention",
    "t = Transpose<perm=[0,2,1]>(k) a = MatMul(q, t) b = Mul(a, scale) p = Softmax(b) y = MatMul(p, v)",
    {"q": [1, 21, 72], "k": [1, 150, 72], "v": [1, 150, 80]}, scale=np.float32(0.3),
)  # fmt: skip
case(
    "decoding",
    """u = Unsqueeze(k, two) e = Expand(u, thrice) r = Reshape(e, six) t = Transpose<perm=[0,1,3,2]>(r)
    w = Unsqueeze(v, two) f = Expand(w, thrice) g = Reshape(f, six)
    a = MatMul(q, t) b = Add(a, mask) p = Softmax(b) y = MatMul(p, g)""",
    {"q": [1, 6, "m1", 24], "k": [1, 2, "s700", 24], "v": [1, 2, "s700", 24], "mask": ["m1", "s700"]},
    also=[(7, 300), (2, 5)], two=[2], thrice=[1, 1, 3, 1, 1], six=[1, 6, -1, 24],
)  # fmt: skip
case(
    "bilinear",
    'a = Conv(x, w) b = Resize<mode="linear">(a, , scales) y = Conv(b, v)',
    {"x": [2, 2, "s5", 7]}, also=[(1,)], w=weights(12, 2, 1, 1), v=weights(3, 12, 1, 1),
    scales=np.float32([1, 1, 1.5, 2]),
)  # fmt: skip

case(
    "max pool",
    "a = Conv(x, w) y = MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>(a)",
    {"x": [2, 2, 13, 18]},
    w=weights(21, 2, 1, 1),
)
case(
    "average pool",
    "y = AveragePool<kernel_shape=[3,2], pads=[1,1,1,0], strides=[2,1], ceil_mode=1>(x)",
    {"x": [1, 3, "s10", 21]},
    also=[(3,)],
)
case(
    "global pool",
    "a = Conv(x, w) y = GlobalAveragePool(a)",
    {"x": [3, 2, "s7", 9]},
    also=[(40,)],
    w=weights(37, 2, 1, 1),
)
case("softmax", "y = Softmax(x) z = LogSoftmax<axis=1>(x)", {"x": [3, 5, 37]}, "y, z")
case("softmax open", "y = Softmax(x)", {"x": [3, "s50"]}, also=[(1,), (300,)])
case(
    "layer norm",
    "a = Add(x, z) y = LayerNormalization(a, g, b)",
    {"x": ["n7", 100], "z": [100]},
    g=noise(100),
    b=noise(100, seed=1),
)
case(
    "reductions",
    "y = ReduceSum(x, odd) z = ArgMax<axis=3>(x) m = ReduceMax<keepdims=0>(x)",
    {"x": [3, 4, 5, 33]},
    "y, z, m",
    odd=[1, 3],
)
case("map", "t = Transpose(z) a = Mul(x, t) y = Erf(a)", {"x": [2, "s17", 35], "z": [35, "s17"]}, also=[(1,)])


def recurrent(name, op, gates, hidden, attributes, outputs):
    directions = 1 + ("bidirectional" in attributes)
    case(
        name, f"{outputs} = {op}<hidden_size={hidden}, {attributes}>(x, w, r, b, , h)",
        {"x": ["s4", "n3", 10], "h": [directions, "n3", hidden]}, outputs, also=[(18, 2)],
        w=noise(directions, gates * hidden, 10, scale=0.3),
        r=noise(directions, gates * hidden, hidden, scale=hidden**-0.5),
        b=noise(directions, 2 * gates * hidden, scale=0.3),
    )  # fmt: skip


recurrent("lstm", "LSTM", 4, 37, 'direction="bidirectional"', "y, last, memory")
recurrent("gru", "GRU", 3, 20, 'direction="reverse"', "y, last")
recurrent("gru reset after", "GRU", 3, 70, "linear_before_reset=1", "y, last")


case(
    "transposing map", "t = Transpose<perm=[0,3,1,2]>(x) y = Mul(t, gain)", {"x": [2, "s5", 7, 41]}, also=[(1,)],
    gain=noise(41, 1, 1),
)  # fmt: skip
