"""Recurrent layers whose weights stay on the chip: in one thread block, or in those of a cooperative launch."""

import dataclasses

import pytest
from support.kernel_cases import CASES
from support.models import agrees, build
from support.tactics import forcing

import camshaft
from camshaft.backends import cuda
from camshaft.backends.cuda import rnn
from camshaft.backends.cuda.rnn_cooperative import CooperativeRnn
from camshaft.backends.cuda.rnn_resident import ResidentRnn
from camshaft.runtime import devices
from camshaft.tools.inspect import engines


@pytest.fixture
def multiprocessors():
    return 16


@pytest.fixture
def cooperative(monkeypatch):
    offer = rnn.offer

    def offer_cooperative(layer, context):
        return [CooperativeRnn(16, 8, 1, math=tactic.math) for tactic in offer(layer, context)[:1]]

    families = [offer_cooperative if family is offer else family for family in cuda.BACKEND.families]
    monkeypatch.setattr(cuda, "BACKEND", dataclasses.replace(cuda.BACKEND, families=families))


@pytest.mark.parametrize("name", ["lstm", "gru"])
@pytest.mark.parametrize("where", ["simulated", "gpu"])
def test_blocks_that_exchange_their_states_at_a_grid_barrier(name, where, cooperative, request):
    proto, feeds = CASES[name]
    engine = agrees(proto, *feeds, device=request.getfixturevalue(where))
    assert any(layer.tactic.startswith("CooperativeRnn") for layer in engine.report.layers)


def test_an_engine_does_not_fit_a_gpu_with_too_few_multiprocessors(simulated, cooperative, monkeypatch):
    engine = build(CASES["lstm"][0], simulated)
    engine.device.target = dataclasses.replace(engine.device.target, units=2)
    monkeypatch.setattr(devices, "open_device", lambda *_: engine.device)
    with pytest.raises(camshaft.EngineFileError, match="larger GPU: it needs 6 multiprocessors"):
        camshaft.load(engine.to_bytes(source=False))


def test_tools_do_not_run_an_engine_on_too_small_a_gpu(simulated, cooperative, monkeypatch, tmp_path):
    engine = build(CASES["lstm"][0], simulated)
    engine.save(tmp_path / "lstm.engine")
    stored = engines.StoredEngine(tmp_path / "lstm.engine", None)
    monkeypatch.setattr(engines, "open_device", lambda *_: engine.device)
    assert isinstance(stored.without_rebuilding("auto", None), camshaft.Engine)
    engine.device.target = dataclasses.replace(engine.device.target, units=2)
    assert stored.without_rebuilding("auto", None) is None


@pytest.mark.parametrize("name", ["lstm", "gru"])
@pytest.mark.parametrize("block_batch", [1, 8])
def test_weights_that_stay_in_registers(name, block_batch, any_gpu):
    proto, feeds = CASES[name]
    with forcing("Recurrent", lambda *_: ResidentRnn(block_batch)):
        engine = agrees(proto, *feeds, device=any_gpu, precision="fp16")
    assert any(layer.tactic.startswith("ResidentRnn") for layer in engine.report.layers)
