"""Random graphs at random sizes, against ONNX Runtime."""

import functools
import os
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.models import agrees, assert_close, build, reference
from support.random_graphs import ExtremeIntegers, Infinities, MobileBlocks, WholeNumbers, graphs
from support.tactics import first_offered, forcing

from camshaft.compiler import grouping

EXAMPLES = int(os.environ.get("CAMSHAFT_TEST_GRAPHS", "20"))


@settings(max_examples=2 * EXAMPLES)
@given(graph=graphs(13))
def test_random_graphs_on_hardware(hardware, graph):
    agrees(graph.proto, *graph.feeds, device=hardware, tolerance=1e-4)


@settings(max_examples=EXAMPLES)
@given(graph=graphs(5))
def test_random_graphs_on_the_simulated_gpu(simulated, graph):
    agrees(graph.proto, *graph.feeds, device=simulated, precision="fp16", tolerance=2e-2)


@settings(max_examples=EXAMPLES // 3)
@given(graph=graphs(7, MobileBlocks), rank=st.integers(0, 3))
def test_random_graphs_with_every_fusion_group(any_gpu, graph, rank):
    choose = functools.partial(first_offered, rank=rank)
    with mock.patch.object(grouping, "saving", lambda group, *_: 1), forcing("", choose):
        agrees(graph.proto, *graph.feeds, device=any_gpu, precision="fp16", effort=1, tolerance=2e-2)


@pytest.mark.parametrize("kind", [WholeNumbers, ExtremeIntegers])
@settings(max_examples=EXAMPLES // 3)
@given(data=st.data())
def test_exact_graphs_give_the_same_bits(device, kind, data, request):
    graph = data.draw(graphs(4 if "simulated" in request.fixturenames else 13, kind))
    engine = build(graph.proto, device)
    for feed in graph.feeds:
        assert_close(engine.run(feed), reference(graph.proto, feed), tolerance=0)


@settings(max_examples=EXAMPLES // 3)
@given(data=st.data())
def test_infinities_reach_only_what_depends_on_them(device, data, request):
    graph = data.draw(graphs(5 if "simulated" in request.fixturenames else 13, Infinities))
    engine = build(graph.proto, device)
    for feed in graph.feeds:
        found, wanted = engine.run(feed), reference(graph.proto, feed)
        # ONNX Runtime multiplies by some zeros of its own, so only its finite results are binding.
        found = {name: np.where(np.isfinite(want), found[name], want) for name, want in wanted.items()}
        assert_close(found, wanted, tolerance=1e-4)
