"""The threads that stand for a cooperative launch's blocks in Triton's interpreter."""

import types

import numpy as np
import pytest


@pytest.fixture
def simulation(simulated):
    from support import simulated_gpu

    return simulated_gpu


def test_a_scalar_is_an_index_throughout_triton_s_patching(simulation):
    scalar, indices = types.SimpleNamespace(handle=types.SimpleNamespace(data=np.array([3]))), []

    def set_attr(owner, name, value):
        if name == "__index__":
            indices.append(value(scalar))

    simulation.interpreter._patch_lang_tensor(None, types.SimpleNamespace(set_attr=set_attr))
    assert indices == [3]


def test_a_block_that_fails_ends_the_peer_that_waits_for_it(simulation):
    builder, flag = simulation.interpreter.interpreter_builder, np.zeros(1, "i4")
    pointer = simulation._pointer(flag.ctypes.data, flag.dtype).handle

    def kernel():
        if builder.grid_idx[0] == 1:
            raise ValueError("the second block")
        while not builder.create_load(pointer, None, None, True).data:
            pass

    with pytest.raises(ValueError, match="the second block"):
        simulation._cooperatively(kernel, 2)()
    assert not simulation.FAILURES
