"""The typed tiles in which CUDA kernels are written."""

import dataclasses
import os

import pytest
from support import quantized_cases
from support.kernel_cases import CASES
from support.models import agrees

from camshaft.backends import cuda
from camshaft.backends.cuda import compiler, gemm
from camshaft.backends.cuda.assembler import assembler_for
from camshaft.backends.cuda.source import SourceWriter
from camshaft.backends.cuda.tile import PointerTile, type_name, zeros
from camshaft.backends.cuda.writer import CudaWriter
from camshaft.backends.gemm_problem import gemm_of
from camshaft.ir.scalars import FLOAT16, FLOAT32
from camshaft.program.known_targets import GPUS

SAMPLE = ["transposed uneven", "matmul of inputs", "attention", "bilinear", "layer norm", "reductions", "gru"]


@pytest.fixture
def checked_variables(monkeypatch):
    """Makes each kernel assert that Triton gives every variable the type and the shape that its tile claims."""
    assign, variables = SourceWriter.assign, []

    def assign_and_check(code, variable, value):
        assign(code, variable, value)
        dtype = f"{variable}.dtype.element_ty" if isinstance(variable, PointerTile) else f"{variable}.dtype"
        claimed = f"({type_name(variable.dtype)}, {variable.shape})"
        code.write(f"assert ({dtype}, tuple(map(int, {variable}.shape))) == {claimed}, {str(value)!r}")
        variables.append(variable)

    monkeypatch.setattr(SourceWriter, "assign", assign_and_check)
    return variables


@pytest.mark.parametrize("case", [*map(CASES.get, SAMPLE), quantized_cases.CASES["matmul"]], ids=[*SAMPLE, "int8"])
def test_a_tile_has_the_type_and_the_shape_that_triton_gives_it(case, simulated, checked_variables):
    proto, feeds = case
    agrees(proto, feeds[0], device=simulated)
    assert any(variable.shape for variable in checked_variables)


@pytest.mark.parametrize("other", [zeros((16, 16), FLOAT16), zeros((16, 1), FLOAT32)])
def test_a_variable_keeps_its_type_and_its_shape(other):
    code = SourceWriter()
    with pytest.raises(AssertionError):
        code.assign(code.variable(zeros((16, 16), FLOAT32)), other)


class TwoMainLoops(gemm.Gemm):
    """Runs the main loop twice, and stores twice the first accumulator less the second."""

    def generate(self, layer, target):
        code = CudaWriter(layer, target)
        generator = gemm.PointerGemmGenerator(self, gemm_of(layer), code)
        first, second = generator._main_loop(), generator._main_loop()
        assert first.name != second.name
        generator._store(dataclasses.replace(first, name=f"2 * {first} - {second}"))
        return code.finish(generator.tiles, self.num_warps)


def test_two_main_loops_share_a_kernel(simulated, monkeypatch):
    families = [lambda *_: [TwoMainLoops(32, 64, 32, 4, 2)], cuda.BACKEND.families[-1]]
    monkeypatch.setattr(cuda, "BACKEND", dataclasses.replace(cuda.BACKEND, families=families))
    proto, feeds = CASES["matrix by vector"]
    engine = agrees(proto, *feeds, device=simulated, precision="fp16")
    assert [layer.tactic.split()[0] for layer in engine.report.layers] == ["TwoMainLoops"]


def test_compiling_leaves_tritons_settings_as_they_were(simulated):
    from triton import knobs

    def settings():
        return dict(os.environ), knobs.compilation.disable_line_info, knobs.nvidia.ptxas_blackwell

    before = settings()
    with pytest.raises(KeyError), compiler._triton_settings(assembler_for(GPUS["sm_80"])):
        assert all(now != then for now, then in zip(settings(), before, strict=True))
        raise KeyError
    assert settings() == before
