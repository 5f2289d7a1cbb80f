"""FP8 beside camshaft's own FP16 on a GPU: the kernels' time for networks of field.py, at their full batches."""

import argparse
import statistics
import tempfile
from pathlib import Path

import field
import numpy as np

import camshaft
from camshaft.timing.compute import compute_seconds

ROUNDS = 5


def compare(name, folder):
    batch = field.NETWORKS[name][2]
    path = field.export(name, folder, batch)
    feed, calibration = ({"input": field.sample(name, batch, seed).numpy()} for seed in (1, 2))
    common = {"device": "cuda", "verify": False, "fallback": False}
    engines = [
        camshaft.build(path, precision="fp16", **common),
        camshaft.build(path, precision="fp8", calibration=[calibration], layer_precisions={"*": "fp8"}, **common),
    ]
    with engines[0].device.exclusive():
        rounds = [[statistics.median(compute_seconds(x, feed, 0.1)) for x in engines] for _ in range(ROUNDS)]
        wanted, got = (next(iter(engine.run(feed).values())) for engine in engines)
    fp16, fp8 = 1e3 * np.median(rounds, axis=0)
    error = np.linalg.norm(got - wanted) / np.linalg.norm(wanted)
    print(f"{name:12} batch {batch:2}  FP16 {fp16:.3f} ms  FP8 {fp8:.3f} ms  {fp16 / fp8:.2f}x  error {error:.1e}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["vit", "modernbert", "qwen"])
    parser.add_argument("--folder", type=Path, default=Path(tempfile.gettempdir(), "camshaft-networks"))
    arguments = parser.parse_args()
    for network in arguments.names:
        compare(network, arguments.folder)
