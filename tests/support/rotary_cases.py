"""Attention whose queries and keys get a rotary embedding, in the ways that exporters write one."""

import numpy as np

from support.models import model, noise

HEADS, WIDTH = 2, 40
_HALVES = "{0}_a, {0}_b = Split<axis=-1, num_outputs=2>({0}_heads)"
_ROTATE_HALF = (
    _HALVES
    + """ {0}_n = Neg({0}_b) {0}_r = Concat<axis=-1>({0}_n, {0}_a)
    {0}_c = Mul({0}_heads, cos) {0}_s = Mul({0}_r, sin) {0}_rotated = Add({0}_c, {0}_s)"""
)
ROTATIONS = {
    "rotate half": _ROTATE_HALF,
    "given tables": _ROTATE_HALF,
    "two maps": _HALVES
    + """ {0}_ac = Mul({0}_a, half_cos) {0}_bs = Mul({0}_b, half_sin) {0}_low = Sub({0}_ac, {0}_bs)
        {0}_bc = Mul({0}_b, half_cos) {0}_as = Mul({0}_a, half_sin) {0}_high = Add({0}_bc, {0}_as)
        {0}_rotated = Concat<axis=-1>({0}_low, {0}_high)""",
    "class tokens": "{0}_first, {0}_rest_heads = Split<axis=2>({0}_heads, tokens) "
    + _ROTATE_HALF.replace("{0}", "{0}_rest").replace(", cos", ", later_cos").replace(", sin", ", later_sin")
    + " {0}_rotated = Concat<axis=2>({0}_first, {0}_rest_rotated)",
    "operator": "{0}_rotated = RotaryEmbedding({0}_heads, half_cos, half_sin, positions)",
}


def attention(form, head=16, lengths=(21,), entry="n = Identity(x)", values="v_heads", outputs="y"):
    """A model and a feed for each length. Only a form that is given its tables or positions keeps that open."""
    body = f"""{entry} product = MatMul(n, w) projected = Add(product, bias)
        q, k, v = Split<axis=-1, num_outputs=3>(projected)"""
    for name in "qkv":
        body += f" {name}_split = Reshape({name}, heads) {name}_heads = Transpose<perm=[0,2,1,3]>({name}_split)"
    body += f""" {ROTATIONS[form].format("q")} {ROTATIONS[form].format("k")}
        t = Transpose<perm=[0,1,3,2]>(k_rotated) a = MatMul(q_rotated, t) p = Softmax(a) y = MatMul(p, {values})
        q_sum = ReduceSum(q_rotated, last) v_sum = ReduceSum(v_heads, last)"""
    angles = np.outer(np.arange(lengths[0]), 100.0 ** -np.linspace(0, 1, head // 2)).astype("f4")
    tables = {"cos": np.cos(np.tile(angles, 2)), "sin": np.sin(np.tile(angles, 2))}
    constants = {
        "w": noise(WIDTH, 3 * HEADS * head, scale=0.08),
        "bias": noise(3 * HEADS * head, scale=0.3),
        "square": noise(WIDTH, WIDTH, scale=0.2),
        "gain": noise(WIDTH),
        "shift": noise(WIDTH, seed=1),
        "half_cos": np.cos(angles),
        "half_sin": np.sin(angles),
        "later_cos": tables["cos"][2:],
        "later_sin": tables["sin"][2:],
        "tokens": [2, lengths[0] - 2],
        "heads": [0, 0, HEADS, head],
        "last": [-1],
    }
    feeds, inputs = [{"x": noise(2, length, WIDTH)} for length in lengths], {"x": ["N", "T", WIDTH]}
    if form == "given tables":
        inputs |= {name: ["T", head] for name in tables}
        feeds = [feed | {name: x[: feed["x"].shape[1]].copy() for name, x in tables.items()} for feed in feeds]
    elif form == "operator":
        feeds = [feed | {"positions": np.arange(feed["x"].shape[1])[::-1] * np.ones((2, 1), "i8")} for feed in feeds]
        inputs |= {"positions": feeds[0]["positions"]}
    else:
        inputs, feeds, constants = {"x": ["N", lengths[0], WIDTH]}, feeds[:1], constants | tables
    proto = model(body, inputs, outputs, opset=23, **constants)
    if form == "operator":
        for dim, name in zip(proto.graph.input[1].type.tensor_type.shape.dim, "NT", strict=True):
            dim.dim_param = name
    return proto, feeds
