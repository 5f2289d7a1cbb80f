"""Compiling for a machine that is not here."""

import itertools
import json
import pickle

import pytest
from support import quantized_cases
from support.kernel_cases import CASES
from support.models import assert_close, build, images, reference, small_network
from support.requirements import needs_triton

import camshaft
from camshaft.autotune import tuner
from camshaft.autotune.shortlist import Shortlist
from camshaft.cli import main
from camshaft.compiler.compile import compile
from camshaft.frontends import read_model
from camshaft.program.known_targets import target_named
from camshaft.program.storage import engine_file
from camshaft.program.target import THIS_SYSTEM, Feature, Platform
from camshaft.runtime import devices
from camshaft.runtime.cpu.targets import host_target

NETWORK = small_network()
HERE = f"{host_target().instruction_set}-{THIS_SYSTEM}"
ABSENT = "neon" if host_target().architecture == "x86_64" else "avx2"
ELF_MACHINES = {"nvptx64": 190, "aarch64": 183, "x86_64": 62}
SAMPLE = ["3x3 odd channels", "depthwise", "transposed", "matmul", "attention", "reductions", "layer norm", "lstm"]


def elf_machine(binary):
    assert binary[:4] == b"\x7fELF"
    return int.from_bytes(binary[18:20], "little")


def test_compiling_opens_no_device(monkeypatch):
    monkeypatch.delattr(devices, "open_device")
    program = compile(read_model(NETWORK), target_named("raspberry-pi-5"))
    assert {elf_machine(kernel.binary) for kernel in program.body.kernels()} == {ELF_MACHINES["aarch64"]}


def test_names():
    assert target_named(" Jetson-Orin").platform == Platform("sm_87", "linux", "neon-dotprod")
    assert target_named("sm_86-windows").host.triple == "x86_64-pc-windows-msvc"
    assert [target_named(name).has(Feature.TMA) for name in ("sm_89", "sm_90")] == [False, True]
    for name, words in ("sm_91", "jetson-orin"), ("t4-macos", "no CUDA"), (7, "no target 7"):
        with pytest.raises(camshaft.OptionError, match=words):
            build(NETWORK, "auto", target=name)
    with pytest.raises(camshaft.OptionError, match="is a CPU, not cuda"):
        build(NETWORK, "cuda", target="neon")


def test_an_engine_for_another_machine_saves_and_says_why_it_cannot_run():
    engine = build(NETWORK, target=ABSENT, effort=2, verify=True)
    assert (engine.report.verification.outcome, engine.report.latency) == ("skipped", None)
    assert "cannot run" in engine.report.verification.detail
    assert "nothing was timed" in engine.report.notes[0]
    for call in engine.run, engine.bind:
        with pytest.raises(camshaft.DeviceError, match=f"is for {ABSENT}"):
            call(images(1))
    with pytest.warns(UserWarning, match=f"built for {ABSENT}"):
        assert_close(pickle.loads(pickle.dumps(engine)).run(images(2)), reference(NETWORK, images(2)))


@pytest.mark.parametrize("options", [{}, {"error_budget": 0.5, "verify": images(2)}], ids=["plain", "budget"])
def test_int8_is_calibrated_here_for_another_machine(options):
    engine = build(NETWORK, target=ABSENT, precision="int8", calibration=[images(8)], effort=2, **options)
    assert (engine.report.precision, engine.report.accuracy) == ("int8", None)
    assert "the accuracy of INT8 was not measured" in engine.report.notes[-1]
    with pytest.warns(UserWarning, match="rebuilding"):
        rebuilt = camshaft.load(engine.to_bytes())
    assert_close(rebuilt.run(images(8)), reference(NETWORK, images(8)), tolerance=0.05)


def test_a_target_that_runs_here_is_verified_here():
    engine = build(NETWORK, target=HERE, effort=2, verify=True)
    assert (engine.report.verification.outcome, engine.report.tactics_timed) == ("passed", 0)


@pytest.mark.parametrize(("system", "magic"), [("windows", b"\x64\x86"), ("macos", b"\xcf\xfa"), ("linux", b"\x7fE")])
def test_an_engine_from_another_system_is_rebuilt_and_never_run(system, magic):
    if system == THIS_SYSTEM:
        pytest.skip("it is this system")
    engine = build(NETWORK, target=f"sse4-{system}")
    assert {kernel.binary[:2] for kernel in engine.program.body.kernels()} == {magic}
    with pytest.raises(camshaft.EngineFileError, match="was built for sse4"):
        camshaft.load(engine.to_bytes(source=False))
    with pytest.warns(UserWarning, match="rebuilding"):
        assert_close(camshaft.load(engine.to_bytes()).run(images(2)), reference(NETWORK, images(2)))


def test_tactics_come_from_the_timings_of_the_target(tmp_path, empty_cache, monkeypatch):
    path = tmp_path / "timings.json"
    build(NETWORK, effort=1, threads=3, timing_cache=path)
    content = json.loads(path.read_text())
    for rows in content["layers"].values():
        rows[-1][1] = 1e-9
    path.write_text(json.dumps(content))
    monkeypatch.setenv("CAMSHAFT_CACHE_MB", "0")
    layers = [x for x in build(NETWORK, target=HERE, effort=1, timing_cache=path).report.layers if len(x.trials) > 1]
    assert layers
    assert all(layer.tactic == layer.trials[-1].tactic and layer.trials[-1].seconds == 1e-9 for layer in layers)


def test_the_flag(tmp_path, capsys):
    (model := tmp_path / "net.onnx").write_bytes(NETWORK.SerializeToString())
    with pytest.raises(SystemExit, match="0"):
        main(["build", str(model), "--target", ABSENT, "-o", str(tmp_path / "net.engine")])
    assert "nothing was timed" in capsys.readouterr().out
    assert engine_file.read(tmp_path / "net.engine").platform.instruction_set == ABSENT


@pytest.mark.parametrize(
    ("name", "precision", "target", "family"),
    [
        *itertools.product(SAMPLE, ["fp16"], ["neon", "sm_80", "sm_90"], [None]),
        *itertools.product(["3x3"], ["int8"], ["neon", "neon-i8mm", "avx2vnni"], ["direct"]),
        ("1x1", "fp16", "neon-fp16", "half_gemm"),
        ("1x1", "bf16", "avx512bf16", "half_gemm"),
        *itertools.product(["3x3"], ["int8", "bf16"], ["amx"], ["amx"]),
        *itertools.product(["3x3"], ["int8", "bf16"], ["sm_90"], ["ws_gemm"]),
        ("3x3", "int8", "sm_80", "gemm"),
    ],
)
def test_the_first_tactic_of_each_family_compiles(name, precision, target, family, monkeypatch):
    """`family` is one that must be among them."""
    if target.startswith("sm_"):
        needs_triton()
    used, offered = set(), [1]

    def first_of_a_family(placed, families, context, *_):
        offers = [offer for each in families if (offer := each(placed.layer, context))]
        offered.append(len(offers) - 1)
        tactic = offers[min(number, max(len(offers) - 2, 0))][0]
        used.add(type(tactic).__module__.rpartition(".")[2])
        return Shortlist([tactic], tactic)

    monkeypatch.setattr(tuner, "shortlist", first_of_a_family)
    proto, number = (quantized_cases.CASES if precision == "int8" else CASES)[name][0], 0
    while number < max(offered):
        kernels = build(proto, "auto", target=target, precision=precision).program.body.kernels()
        assert {elf_machine(kernel.binary) for kernel in kernels} == {ELF_MACHINES[target_named(target).architecture]}
        number += 1
    assert family in {None, *used}
