"""Every tactic that a family offers must be right, not just the one that wins here."""

import itertools
import os

import pytest
from kernel_cases import CASES
from models import agrees, build

from camshaft.builder import tuning
from camshaft.builder.cache import cache_folder
from camshaft.builder.compiling import Workers
from camshaft.builder.worker import Job
from camshaft.kernels.cpu.compiler import compile_pool
from camshaft.kernels.cuda import tma
from camshaft.runtime.cpu.targets import supported_targets
from camshaft.runtime.report import Trial

TRIED = int(os.environ.get("CAMSHAFT_TEST_TACTICS", "2"))  # of each family, from its first to its last
SAMPLE = ["3x3 odd channels", "depthwise", "transposed", "matmul", "attention", "reductions", "layer norm", "lstm"]


def offered(tuner, layer):
    offers = [offer for family in tuner.backend.families if (offer := family(layer, tuner.machine))]
    if tuner.device.name.startswith("simulated") and len(offers) > 1:
        offers.pop()  # a large layer's plain loops take the interpreter minutes
    return list(dict.fromkeys(each[n * (len(each) - 1) // (TRIED - 1)] for each in offers for n in range(TRIED)))


def each_tactic(monkeypatch):
    """Makes each build take every layer's next tactic, until all have had their turn."""
    counts = [1]

    def forced(tuner, placed):
        is_scaffolding = (
            placed.origins in (("a",), ("y",))
            and getattr(placed.layer.op, "strides", None)
            and placed.layer.op.weights.shape[-1] == 1
        )
        tactics = offered(tuner, placed.layer)[: 1 if is_scaffolding else None]
        counts.append(len(tactics))
        tactic = tactics[min(turn, len(tactics) - 1)]
        return tuning.Choice(placed, [tactic], tactic, None, (Trial(str(tactic), None),))

    monkeypatch.setattr(tuning.Tuner, "_shortlist", forced)
    monkeypatch.setattr(tma, "FEWEST_RESULTS", 0)
    for turn in itertools.count():
        if turn >= max(counts):
            return
        yield


@pytest.mark.parametrize("name", CASES)
def test_every_tactic_agrees_with_the_reference(name, device, monkeypatch):
    proto, feeds = CASES[name]
    for _ in each_tactic(monkeypatch):
        agrees(proto, *feeds, device=device, precision="fp16" if device == "cuda" else "fp32")


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("where", ["simulated", "gpu"])
def test_gpu_kernels_in_fp32(name, where, request):
    proto, feeds = CASES[name]
    agrees(proto, *feeds, device=request.getfixturevalue(where))


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("target", ["avx2", "sse4"])
def test_narrower_vectors(name, target, monkeypatch):
    if target not in supported_targets():
        pytest.skip(f"this processor has no {target}")
    monkeypatch.setenv("CAMSHAFT_CPU_TARGET", target)
    proto, feeds = CASES[name]
    assert target in agrees(proto, *feeds).report.device


@pytest.mark.parametrize("name", SAMPLE)
@pytest.mark.parametrize(("target", "magic"), [("neon", b"\xb7\x00"), ("sm_80", b"\xbe\x00"), ("sm_90", b"\xbe\x00")])
def test_kernels_compile_for_absent_hardware(name, target, magic, monkeypatch, request, compilers):
    """The first tactic of each family gives an ELF file for that machine."""
    kind, jobs, shortlist = (
        "cpu" if target == "neon" else request.getfixturevalue("simulated"),
        [],
        tuning.Tuner._shortlist,
    )

    def spy(tuner, placed):
        machine = tuning.Machine(**vars(tuner.machine) | {"target": target})
        offers = [offer for family in tuner.backend.families if (offer := family(placed.layer, machine))]
        jobs.extend(Job(kind, target, placed.layer, offer[0], cache_folder()) for offer in offers[:-1] or offers)
        return shortlist(tuner, placed)

    monkeypatch.setattr(tuning.Tuner, "_shortlist", spy)
    monkeypatch.setattr(tma, "FEWEST_RESULTS", 0)
    build(CASES[name][0], kind, precision="fp16")
    assert kind == "cuda" or compile_pool(target)[18:20] == magic
    for kernel in compilers.compile(jobs):
        assert not isinstance(kernel, str), kernel
        assert kernel.binary[18:20] == magic


@pytest.fixture(scope="module")
def compilers():
    yield (workers := Workers())
    workers.close()
