import math
import os
import signal
import tempfile

import pytest
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers
from support.requirements import needs_triton

from camshaft import DeviceError
from camshaft.autotune.worker_pool import WORKERS
from camshaft.program.target import Feature
from camshaft.runtime.cpu.targets import supported_instruction_sets
from camshaft.runtime.devices import open_device

_CACHE = tempfile.TemporaryDirectory()
os.environ["CAMSHAFT_CACHE"] = _CACHE.name
os.environ["CAMSHAFT_CACHE_ENGINES"] = "0"  # so that every test's build is a real one
settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")
# Hypothesis also draws the literals of whichever of our modules are imported, and so depends on the tests before.
providers._get_local_constants = providers.Constants


def pytest_itemcollected(item):
    """Marks the tests that take a GPU, real or simulated, so that `-m` can choose them."""
    chosen = item.callspec.params if hasattr(item, "callspec") else {}
    fixtures = {*item.fixturenames, *(chosen.get(name) for name in ("device", "any_gpu", "hardware", "where"))}
    if "gpu" in fixtures:
        item.add_marker("gpu")
    if fixtures & {"simulated", "fake_driver"}:
        item.add_marker("simulated_gpu")


@pytest.fixture(autouse=True)
def reports_without_a_clock(monkeypatch):
    """Notes and verdicts must not depend on how busy the machine is, or on the speed of Triton's interpreter."""
    monkeypatch.setattr("camshaft.builder.build.slow_layer_notes", lambda *_: [])
    monkeypatch.setattr("camshaft.verification.budget.MOST_FRUITLESS_SECONDS", math.inf)


@pytest.fixture
def ctrl_c():
    """Tests that were started in the background ignore SIGINT, and their children would inherit that."""
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, inherited)


@pytest.fixture
def gpu():
    needs_triton()
    try:
        open_device("cuda")
    except DeviceError as reason:
        pytest.skip(str(reason))
    return "cuda"


@pytest.fixture
def multiprocessors():
    """Of the simulated GPU. With few, small layers are tiled as large ones would be."""
    return 2


@pytest.fixture
def fake_driver(monkeypatch, multiprocessors, tmp_path_factory):
    """Makes the device `cuda` mean a stand-in for the driver, with Triton's interpreter behind it."""
    needs_triton()
    from support import simulated_gpu

    compile_all = WORKERS.compile

    def compile_each(jobs, *_):
        on_gpu = all(job.target.kind == "cuda" for job in jobs)
        return (simulated_gpu.compile_in_process if on_gpu else compile_all)(jobs)

    monkeypatch.setattr(WORKERS, "compile", compile_each)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path_factory.mktemp("temp")))  # each GPU leaves a lock file there
    yield (fake := simulated_gpu.install(monkeypatch, units=multiprocessors))
    assert not fake.failures, fake.failures[0]


@pytest.fixture
def simulated(fake_driver):
    return "cuda"


@pytest.fixture
def amx(monkeypatch):
    """Makes the device `cpu` one with a matrix unit, which is simulated unless this one has it."""
    if "avx512" not in supported_instruction_sets():
        pytest.skip("this processor has no AVX-512")
    if "amx" not in supported_instruction_sets():
        from support import simulated_amx

        simulated_amx.simulate("amx", monkeypatch, runs_on="avx512")
    return "cpu"


@pytest.fixture(params=["cpu", "simulated", "gpu"])
def device(request):
    """Every back end that this machine can run."""
    return "cpu" if request.param == "cpu" else request.getfixturevalue(request.param)


@pytest.fixture(params=["simulated", "gpu"])
def any_gpu(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def hopper(any_gpu):
    if not open_device(any_gpu).target.has(Feature.TMA):
        pytest.skip("this GPU has no TMA")
    return any_gpu


@pytest.fixture(params=["cpu", "gpu"])
def hardware(request):
    return "cpu" if request.param == "cpu" else request.getfixturevalue(request.param)


@pytest.fixture
def empty_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("CAMSHAFT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def engine_cache(monkeypatch, empty_cache):
    monkeypatch.delenv("CAMSHAFT_CACHE_ENGINES")
    return empty_cache / "engines"
