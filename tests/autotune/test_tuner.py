"""Tuning: which tactics are dropped, the compiling workers, and timings that are reused."""

import collections
import dataclasses
import subprocess
import sys

import numpy as np
import onnx
import pytest
from support.models import agrees, build, images, model, noise, small_network, weights
from support.requirements import needs_triton
from support.simulated_amx import use_target

from camshaft.autotune import tuner
from camshaft.autotune.benchmark import Benchmark
from camshaft.autotune.shortlist import shortlist
from camshaft.autotune.worker_pool import WORKERS
from camshaft.backends.cpu.direct import Direct
from camshaft.backends.cuda import ws_gemm_offers
from camshaft.backends.cuda.gemm import Gemm
from camshaft.backends.cuda.ws_gemm import WarpSpecializedGemm
from camshaft.ir.extents import SymbolicDim
from camshaft.ir.layer import Operand
from camshaft.program.known_targets import GPUS
from camshaft.program.report import Rejection

NETWORK, FIXED = small_network(), {"image": (2, 8, 6, 6)}


def test_a_second_build_times_nothing_and_a_damaged_cache_is_made_again(empty_cache, hardware):
    def counts():
        report = agrees(NETWORK, images(2), device=hardware, shapes=FIXED, effort=1).report
        assert not report.notes
        return report.tactics_timed, report.timings_reused

    timed, _ = counts()
    assert timed > 0
    assert counts() == (0, timed)
    for entry in empty_cache.glob("*/*"):
        entry.write_bytes(entry.read_bytes()[:-9])
    assert counts() == (timed, 0)


def test_new_tactics_are_not_compared_with_times_from_when_the_machine_was_faster(empty_cache, monkeypatch):
    def trials(effort, seconds):
        monkeypatch.setattr(Benchmark, "_time", lambda self, layer, calls: dict.fromkeys(calls, seconds))
        proto = model("y = MatMul(x, w)", {"x": [200, 1024]}, w=weights(1024, 64))
        return [trial.seconds for trial in build(proto, effort=effort).report.layers[0].trials]

    earlier, later = trials(effort=1, seconds=1.0), trials(effort=2, seconds=2.0)
    assert (len(later) > len(earlier) > 1, set(later)) == (True, {2.0})


def test_each_precision_checks_and_times_its_own_tactics(empty_cache, monkeypatch):
    use_target("avx512bf16", monkeypatch)
    proto = model("y = MatMul(x, w)", {"x": [20, 32]}, w=weights(32, 32))
    reports = [build(proto, effort=1, precision=precision).report for precision in ("bf16", "fp32")]
    assert [(report.tactics_timed > 0, report.timings_reused) for report in reports] == [(True, 0)] * 2


def test_a_wrong_tactic_is_dropped_with_a_note(empty_cache, monkeypatch):
    pack = Direct.pack
    monkeypatch.setattr(Direct, "pack", lambda *given: pack(*given) * np.float32(1.001))
    report = agrees(NETWORK, images(2), shapes=FIXED, effort=1).report
    assert not any(layer.tactic.startswith("Direct") for layer in report.layers)
    assert "off by 1e-03" in report.notes[0]


def test_a_tactic_may_leave_its_packed_weights_in_any_order(empty_cache, monkeypatch):
    pack = Direct.pack
    monkeypatch.setattr(Direct, "pack", lambda *given: np.asfortranarray(pack(*given)))
    report = agrees(NETWORK, images(2), shapes=FIXED, effort=1).report
    assert (report.tactics_timed > 0, report.notes) == (True, [])


@pytest.mark.parametrize("effort", [0, 1])
def test_a_tactic_that_does_not_compile_is_dropped(effort, empty_cache, monkeypatch):
    compile_all = WORKERS.compile

    def broken(jobs, after_each):
        return compile_all([dataclasses.replace(j, layer=None) if isinstance(j.tactic, Direct) else j for j in jobs])

    monkeypatch.setattr(WORKERS, "compile", broken)
    assert "AttributeError" in agrees(NETWORK, images(2), shapes=FIXED, effort=effort).report.notes[0]


def test_an_operand_that_runs_backwards_is_tried_on_memory_of_its_own(empty_cache, hardware):
    feed, whole = {"x": noise(300, 40)}, {"start": [-1], "end": [-999], "axis": [0], "step": [-1]}
    proto = model("r = Slice(x, start, end, axis, step) y = MatMul(r, w)", feed, w=weights(40, 24), **whole)
    report = agrees(proto, feed, device=hardware, effort=1).report
    assert (len(report.layers), report.notes) == (1, [])
    size = SymbolicDim(0).value
    assert Operand(1, np.dtype("f4"), (size, 40), (-40, 1)).reach({0: 300}) == range(-299 * 160, 160)


def test_a_worker_that_dies_is_replaced():
    class Fatal:
        tactic = None

        def __reduce__(self):
            return sys.exit, (3,)

    assert WORKERS.compile([Fatal()])[0].rejection == Rejection.COMPILER_CRASHED
    agrees(NETWORK, images(1))


def test_a_compiler_that_aborts_keeps_its_reason():
    class Fatal:
        tactic = None

        def __reduce__(self):
            return exec, ("import os; os.write(2, b'note\\nLLVM ERROR: Cannot select\\nStack dump:\\n'); os._exit(3)",)

    assert WORKERS.compile([Fatal()])[0].problem.endswith(": LLVM ERROR: Cannot select")


def test_a_script_needs_no_main_guard(tmp_path, empty_cache):
    onnx.save(NETWORK, tmp_path / "net.onnx")
    (tmp_path / "script.py").write_text(
        "import camshaft\nprint(len(camshaft.build('net.onnx', device='cpu', effort=0).inputs))"
    )
    assert subprocess.run([sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True).stdout == "1\n"


def test_a_timing_file_carries_timings_to_an_empty_cache(tmp_path, monkeypatch):
    def built(cache, file):
        monkeypatch.setenv("CAMSHAFT_CACHE", str(tmp_path / cache))
        return build(small_network(), effort=1, timing_cache=tmp_path / file).report

    timed = built("first", "timings").tactics_timed
    again = built("second", "timings")
    assert (again.tactics_timed, again.timings_reused) == (0, timed) != (0, 0)
    (tmp_path / "foreign").write_bytes(b"\x01\xffptrt")
    with pytest.warns(match="neither used nor changed"):
        built("first", "foreign")
    assert (tmp_path / "foreign").read_bytes() == b"\x01\xffptrt"


def test_the_workspace_bounds_the_tactics():
    proto, feed = model("y = Conv(x, w)", {"x": [1, 64, 18, 18]}, w=weights(64, 64, 3, 3)), {"x": noise(1, 64, 18, 18)}
    assert "Winograd" in agrees(proto, feed).report.layers[-1].tactic
    for effort in 0, 1:
        engine = agrees(proto, feed, workspace=0, effort=effort)
        assert {launch.kernel.workspace for launch in engine.program.body.steps[0].plans[0].launches} == {0}
        assert "Direct" in engine.report.layers[-1].tactic


def test_the_default_effort_searches_furthest_where_the_operations_are(empty_cache):
    proto = model("a = MatMul(x, w) y = MatMul(a, u)", {"x": [200, 1024]}, w=weights(1024, 64), u=weights(64, 48))
    major, minor = agrees(proto, {"x": noise(200, 1024)}, effort=2).report.layers
    assert len(major.trials) > len(minor.trials) == 2


@pytest.mark.parametrize(
    ("target", "rows", "width", "most"),
    [
        ("sm_90", 1024, 1024, 5),
        ("sm_90", 256, 512, 2),
        ("sm_90", 64, 256, 1),
        ("sm_86", 64, 256, 5),
        ("sm_90", 16, 2048, 5),  # few operations, but many weights
    ],
)
def test_a_small_gemm_has_fewer_tactics_where_two_families_offer_it(monkeypatch, target, rows, width, most):
    needs_triton()
    taken, offered = {}, {}

    def recorded(placed, families, context, breadth, workspace):
        listed = shortlist(placed, families, context, breadth, workspace)
        taken[placed.origins] = list(collections.Counter(map(type, listed.tactics)).values())
        offered[placed.origins] = [len(offer) for family in families if (offer := family(placed.layer, context))][:-1]
        return listed

    monkeypatch.setattr(tuner, "shortlist", recorded)
    inputs = {"x": np.empty((65536, 128), "f2"), "v": np.empty((rows, width), "f2")}  # too shallow to be left to TMA
    constants = {"w": np.ones((128, 1024), "f2"), "u": np.ones((width, width), "f2")}
    proto = model("[large] y = MatMul(x, w) [other] z = MatMul(v, u)", inputs, "y, z", **constants)
    build(proto, "auto", target=target, precision="fp16", effort=2)
    assert max(offered["other",]) > 2
    for name, limit in ("large", 5), ("other", most):
        assert taken[name,] == [min(count, limit) for count in offered[name,]]


@pytest.mark.parametrize(
    ("target", "m", "n", "k", "has_plain_gemm"),
    [
        ("sm_90", 4096, 512, 256, False),
        ("sm_90", 512, 512, 256, True),
        ("sm_90", 4096, 512, 64, True),
        ("sm_90", 32, 65536, 256, True),
        ("sm_86", 4096, 512, 256, True),
    ],
)
def test_a_large_gemm_is_left_to_tma(monkeypatch, target, m, n, k, has_plain_gemm):
    needs_triton()
    lists = []
    monkeypatch.setattr(tuner, "shortlist", lambda *arguments: lists.append(shortlist(*arguments)) or lists[-1])
    proto = model("y = MatMul(x, w)", {"x": np.empty((m, k), "f2")}, w=np.ones((k, n), "f2"))
    build(proto, "auto", target=target, precision="fp16", effort=2)
    assert (Gemm in map(type, lists[0].tactics)) == has_plain_gemm


def test_the_best_plain_gemm_stands_in_when_those_by_tma_fail(monkeypatch):
    needs_triton()
    monkeypatch.setitem(GPUS, "sm_90", dataclasses.replace(GPUS["sm_90"], device_name="some GPU"))
    too_large = WarpSpecializedGemm((128,), 128, 64, num_stages=8, consumers=2, blocks=132)
    monkeypatch.setattr(ws_gemm_offers, "best_of", lambda *_: [too_large])
    proto = model("y = MatMul(x, w)", {"x": np.empty((4096, 256), "f2")}, w=np.ones((256, 512), "f2"))
    (layer,) = build(proto, "auto", target="sm_90", precision="fp16").report.layers
    assert [trial.rejection for trial in layer.trials] == [Rejection.TOO_LARGE, None]
    assert layer.tactic.startswith("Gemm block_m=128")


def test_a_tactic_is_not_dropped_for_rounding_a_tie_the_other_way(empty_cache):
    body = "s = Softmax(x) q = QuantizeLinear(s, scale, zero) y = DequantizeLinear(q, scale, zero)"
    proto = model(body, {"x": [4000, 70]}, scale=np.float32(0.001), zero=np.uint8(0))
    assert build(proto, effort=1).report.notes == []
