"""A real Triton Inference Server: the one in NVIDIA's `nvidia-pytriton`, in the venv `$CAMSHAFT_TEST_TRITON`."""

import contextlib
import io
import json
import os
import pickle
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import time
import urllib.request
from pathlib import Path

import numpy as np
import pytest
from isolation import direct_environment, needs_isolation

PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"


def venv():
    return Path(os.environ.get("CAMSHAFT_TEST_TRITON", ".venv/triton-server")).absolute()


@contextlib.contextmanager
def serving(repository, **variables):
    needs_isolation()
    packages = venv() / f"lib/python{PYTHON}/site-packages"
    home, libraries = packages / "pytriton/tritonserver", Path(sysconfig.get_config_var("LIBDIR"))
    stub = home / f"python_backend_stubs/{PYTHON}/triton_python_backend_stub"
    if not stub.exists() or not any(libraries.glob(f"libpython{PYTHON}.so*")):
        pytest.skip(f"{venv()} has no Triton server for this Python, or this Python has no shared library")
    environment = direct_environment() | variables
    environment["PATH"] = f"{Path(sys.executable).parent}:{environment['PATH']}"  # it must have camshaft
    environment["LD_LIBRARY_PATH"] = f"{libraries}:{packages / 'nvidia_pytriton.libs'}"
    with tempfile.TemporaryDirectory() as scratch, Path(scratch, "log").open("w+") as log:
        backend = shutil.copytree(home / "backends/python", Path(scratch, "backends/python"))
        Path(shutil.copy(stub, backend)).chmod(0o755)
        command = [home / "bin/tritonserver", "--model-repository", repository, "--backend-directory", backend.parent]
        command += [f"--{kind}-address=127.0.0.1" for kind in ("http", "grpc", "metrics")]
        command += ["--allow-gpu-metrics=false", "--exit-timeout-secs=10"]
        with subprocess.Popen(command, env=environment, stdout=log, stderr=log) as server:
            try:
                _wait_until_ready(server, Path(log.name))
                yield Path(log.name)
            finally:
                server.terminate()


def _wait_until_ready(server, log):
    for _ in range(600):
        assert server.poll() is None, log.read_text()
        with contextlib.suppress(OSError):
            return _get("health/ready")
        time.sleep(0.3)
    pytest.fail(log.read_text())


def _get(path):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
        f"http://127.0.0.1:8000/v2/{path}"
    ) as answer:
        return answer.read()


def statistics(model, version):
    return json.loads(_get(f"models/{model}/versions/{version}/stats"))["model_stats"][0]


def infer(protocol, model, requests, version=""):
    """One caller for each request. Each gets its outputs, or the text of its error."""

    def as_bytes(array):
        np.save(file := io.BytesIO(), array)
        return file.getvalue()

    sent = pickle.dumps([{name: as_bytes(array) for name, array in request.items()} for request in requests])
    command = [venv() / "bin/python", Path(__file__).with_name("triton_client.py"), protocol, model, str(version)]
    client = subprocess.run(
        command, input=sent, stdout=subprocess.PIPE, env=direct_environment(), check=True, timeout=300
    )
    return [
        answer if isinstance(answer, str) else {name: np.load(io.BytesIO(x)) for name, x in answer.items()}
        for answer in pickle.loads(client.stdout)
    ]
