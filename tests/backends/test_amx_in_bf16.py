"""The tensors between layers that AMX keeps in BF16."""

import pytest
from support.models import agrees, model, noise
from support.simulated_amx import use_target


@pytest.fixture(autouse=True)
def matrix_unit(monkeypatch):
    use_target("amx", monkeypatch)


@pytest.mark.parametrize(("pins", "types"), [({}, "bfloat16 bfloat16 float32"), ({"last": "fp32"}, "float32 " * 3)])
def test_only_tensors_that_amx_multiplies_are_narrowed(pins, types):
    body = """a = Conv(x, u) r = Relu(a) b = Conv<pads=[1,1,1,1]>(r, v) c = Conv(b, w) d = Add(c, r)
        y = Transpose<perm=[0,2,3,1]>(d)"""
    weights = {"u": (32, 5, 1, 1), "v": (64, 32, 3, 3), "w": (32, 64, 1, 1)}
    proto = model(body, {"x": [2, 5, 9, 11]}, **{name: noise(*shape, scale=0.1) for name, shape in weights.items()})
    proto.graph.node[3].name = "last"
    engine = agrees(proto, {"x": noise(2, 5, 9, 11)}, precision="bf16", layer_precisions=pins, tolerance=1e-2)
    assert [layer.dtype for layer in engine.report.layers] == types.split()
