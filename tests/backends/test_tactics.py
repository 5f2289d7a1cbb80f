"""Tactics must be right whether or not they win here.

Of each family, the first and the last are tried. CAMSHAFT_TEST_TACTICS asks for more.
"""

import copy

import pytest
from support import quantized_cases
from support.kernel_cases import CASES
from support.models import agrees
from support.tactics import each_tactic

from camshaft.backends.cpu.compiler import compile_kernel
from camshaft.backends.cuda import gemm_offers, ws_gemm_offers
from camshaft.backends.tactic import Code
from camshaft.program.known_targets import CPUS
from camshaft.program.program import Kernel
from camshaft.program.target import Feature
from camshaft.runtime.cpu.targets import supported_instruction_sets

SAMPLE = ["3x3 odd channels", "depthwise", "transposed", "matmul", "attention", "reductions", "layer norm", "lstm"]


@pytest.mark.parametrize("name", CASES)
def test_tactics_agree_with_the_reference(name, device, monkeypatch):
    proto, feeds = CASES[name]
    for _ in each_tactic(monkeypatch):
        agrees(proto, *feeds, device=device, precision="fp16" if device == "cuda" else "fp32")


@pytest.mark.parametrize("name", quantized_cases.CASES)
@pytest.mark.parametrize("where", ["cpu", "amx", "simulated", "gpu"])
def test_int8_tactics_are_exact(name, where, request, monkeypatch):
    proto, feeds = quantized_cases.CASES[name]
    device = "cpu" if where == "cpu" else request.getfixturevalue(where)
    for _ in each_tactic(monkeypatch):
        layers = agrees(proto, *feeds, device=device, tolerance=1e-9).report.layers
        assert {x.precision for x in layers if x.kind.startswith(("Conv", "Depthwise", "MatMul"))} == {"int8"}


def test_llvm_gets_no_chance_to_make_its_own_vnni():
    """When LLVM made a VNNI instruction of this sum, it left out the reduction across lanes."""
    source = """define i32 @kernel(<16 x i8> %a, <16 x i8> %b) {
        %x = zext <16 x i8> %a to <16 x i32>  %y = sext <16 x i8> %b to <16 x i32>  %p = mul <16 x i32> %x, %y
        %sum = call i32 @llvm.vector.reduce.add.v16i32(<16 x i32> %p)  ret i32 %sum }"""
    code = Code(source, Kernel(b"", 1))
    assert compile_kernel(code, CPUS["avx512vnni"]).binary == compile_kernel(code, CPUS["avx512"]).binary


def test_the_code_says_which_extensions_to_enable():
    source = """declare <8 x i32> @llvm.x86.avx512.vpdpbusd.256(<8 x i32>, <8 x i32>, <8 x i32>)
        define <8 x i32> @kernel(<8 x i32> %a) {
        %sum = call <8 x i32> @llvm.x86.avx512.vpdpbusd.256(<8 x i32> %a, <8 x i32> %a, <8 x i32> %a)
        ret <8 x i32> %sum }"""
    code = Code(source, Kernel(b"", 1), features=Feature.VNNI)
    assert bytes.fromhex("c4e27d50c0") in compile_kernel(code, CPUS["avx2vnni"]).binary  # vpdpbusd ymm0, ymm0, ymm0


def test_int8_outputs_that_are_stored_one_by_one(gpu, monkeypatch):
    """With this tile, ptxas once wrote 255 for every result."""
    proto, feeds = copy.deepcopy(quantized_cases.CASES["64 filters"])
    proto.graph.node[-1].input[0] = "r"
    monkeypatch.setattr(ws_gemm_offers, "CONFIGS", [ws_gemm_offers.Config(128, 64, swap_ab=True)])
    monkeypatch.setattr(gemm_offers, "as_gemm", lambda layer: None)
    agrees(proto, *feeds, device=gpu)


@pytest.mark.parametrize("name", ["odd", "deep", "matmul"])
@pytest.mark.parametrize("target", ["avx512vnni", "avx512", "avx2vnni", "avx2", "sse4"])
def test_int8_dots_do_not_saturate_on_any_cpu(name, target, monkeypatch):
    if target not in supported_instruction_sets():
        pytest.skip(f"this processor has no {target}")
    monkeypatch.setenv("CAMSHAFT_CPU_TARGET", target)
    proto, feeds = quantized_cases.CASES[name]
    agrees(proto, *feeds, tolerance=1e-9)


@pytest.mark.parametrize("name", [*SAMPLE, "3x3 open", "1x1", "grouped", "stem"])
@pytest.mark.parametrize("where", ["amx", "gpu"])
def test_tactics_in_bf16(name, where, request, monkeypatch):
    proto, feeds = CASES[name]
    device = request.getfixturevalue(where)
    for _ in each_tactic(monkeypatch):
        assert agrees(proto, *feeds, device=device, precision="bf16", tolerance=3e-2).report.precision == "bf16"


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("where", ["simulated", "gpu"])
def test_gpu_kernels_in_fp32(name, where, request):
    proto, feeds = CASES[name]
    agrees(proto, *feeds, device=request.getfixturevalue(where))


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("target", ["avx2", "sse4"])
def test_narrower_vectors(name, target, monkeypatch):
    if target not in supported_instruction_sets():
        pytest.skip(f"this processor has no {target}")
    monkeypatch.setenv("CAMSHAFT_CPU_TARGET", target)
    proto, feeds = CASES[name]
    assert target in agrees(proto, *feeds).report.device
