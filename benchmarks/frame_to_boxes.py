"""The time from a 720p frame of bytes to its boxes, both on the host, beside the kernels of the network alone.

One ONNX file resizes and normalises the frame, and has the yolo of field.py and NMS, as exporters write them.
"""

import argparse
import statistics
import tempfile
import time
import warnings
from pathlib import Path

import field
import numpy as np
import torch
import torch.nn.functional as F
from quantized_peer import onnx_runtime

import camshaft

MOST_BOXES, IOU_THRESHOLD = 300, 0.45
FRAMES, ROUNDS = 4, 50


class Suppress(torch.autograd.Function):
    """Exports as NonMaxSuppression. Its own result only gives the tracer a type."""

    @staticmethod
    def forward(_, boxes, scores):
        return torch.zeros(3, 3, dtype=torch.long)

    @staticmethod
    def symbolic(graph, boxes, scores):
        limits = (graph.op("Constant", value_t=torch.tensor([value])) for value in (MOST_BOXES, IOU_THRESHOLD))
        return graph.op("NonMaxSuppression", boxes, scores, *limits)


class Detector(torch.nn.Module):
    """With random weights, the threshold is set so that a twentieth of the anchors pass it on this frame."""

    def __init__(self, frame):
        super().__init__()
        self.network = field.build("yolo")
        self.register_buffer("centres", 640 * torch.rand(8400, 2))
        self.threshold = self.anchors(frame)[:, 4:].amax(1).quantile(0.95).item()

    def anchors(self, frame):
        image = F.interpolate(frame.flip(3).permute(0, 3, 1, 2).float(), (360, 640), mode="bilinear")
        return self.network(F.pad(image, (0, 0, 140, 140), value=114).sub(127) / 40)[0].T

    def forward(self, frame):
        anchors = self.anchors(frame)
        scores, classes = anchors[:, 4:].max(1)
        centres, extents = self.centres + anchors[:, :2], 3 * anchors[:, 2:4]
        boxes = torch.cat([centres - extents, centres + extents], 1)
        boxes, scores, classes = (each[scores > self.threshold] for each in (boxes, scores, classes))
        kept = Suppress.apply((boxes + 4096 * classes[:, None])[None], scores[None, None])[:, 2]
        return torch.cat([boxes[kept], scores[kept, None]], 1)


def measure(device, folder):
    smooth = F.interpolate(torch.rand(1, 3, 12, 20), (720, 1280), mode="bilinear")
    frame = (255 * smooth).permute(0, 2, 3, 1).byte().contiguous()
    model, whole, bare = Detector(frame).eval(), folder / "whole.onnx", folder / "bare.onnx"
    torch.onnx.export(model, (frame,), whole, input_names=["frame"], output_names=["boxes"], dynamo=False)
    torch.onnx.export(model.network, (field.sample("yolo"),), bare, dynamo=False)
    feeds = [{"frame": frame.numpy().copy()} for _ in range(FRAMES)]
    options = {"device": device, "precision": "fp16" if device == "cuda" else "fp32"}
    network, engine = camshaft.build(bare, **options), camshaft.build(whole, verify=feeds[0], **options)
    wanted, times = onnx_runtime(whole)(feeds[0])["boxes"], []
    for feed in feeds * ROUNDS:
        began = time.perf_counter()
        boxes = engine.run(feed)["boxes"]
        times.append(time.perf_counter() - began)
    found = np.mean([np.abs(boxes - box).max(1).min() < 1 for box in wanted])
    print(f"run {1e3 * statistics.median(times):.3f} ms, the network alone {1e3 * network.report.latency:.3f} ms")
    print(f"{len(boxes)} boxes, among them {found:.0%} of ONNX Runtime's {len(wanted)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings(action="ignore"), torch.no_grad():
        measure(arguments.device, Path(scratch))
