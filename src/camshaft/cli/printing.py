"""Results on stdout, as plain aligned text or as JSON."""

from __future__ import annotations

import collections
import json
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from camshaft.tools.plain import plain

if TYPE_CHECKING:
    import numpy as np

    from camshaft.runtime.program import TensorInfo
    from camshaft.runtime.report import Report
    from camshaft.tools.measuring.bench import Measurement
    from camshaft.tools.summary import ModelSummary

LISTED_VALUES = 16


def as_json(item: Any) -> None:
    print(json.dumps(plain(item), indent=1, default=str))


def _text(cell: object) -> str:
    """Names come from the model, and must not steer the terminal."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in str(cell))


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """A heading that starts with `>` is that of a column of numbers."""
    cells = [[name.lstrip(">") for name in header], *([_text(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        aligned = [
            cell.rjust(n) if name[:1] == ">" else cell.ljust(n)
            for name, cell, n in zip(header, row, widths, strict=True)
        ]
        print("  ".join(aligned).rstrip())
    print()


def fields(values: Mapping[str, str | Sequence[str]]) -> None:
    for label, lines in values.items():
        for number, line in enumerate([lines] if isinstance(lines, str) else lines):
            print(f"{'' if number else label:13}{_text(line)}")


def size(count: int) -> str:
    return f"{count / 2**20:,.1f} MiB" if count >= 2**20 else f"{count / 2**10:,.1f} KiB"


def _shape(shape: Iterable[object]) -> str:
    return f"[{', '.join(map(str, shape))}]"


def _counted(counts: collections.Counter[str]) -> str:
    return ", ".join(f"{count} {name}" for name, count in counts.most_common())


def report(found: Report, inputs: Sequence[TensorInfo], outputs: Sequence[TensorInfo]) -> None:
    families = collections.Counter(layer.tactic.split()[0] for layer in found.layers)
    precisions = collections.Counter(layer.precision or found.precision for layer in found.layers)
    check, accuracy = found.verification, []
    if found.accuracy:
        accuracy = [f"relative error {found.accuracy.error:.2%} against FP32, on {found.accuracy.samples} samples"]
        if found.accuracy.agreement is not None:
            accuracy.append(f"the same top class for {found.accuracy.agreement:.1%} of them")
    error = "" if check.error is None else f", error {check.error:.1e}"
    fields({
        "Model": found.model,
        "Device": f"{found.device}, {found.precision}",
        "Inputs": [f"{x.name} {x.dtype}{_shape(x.shape)}" for x in inputs],
        "Outputs": [f"{x.name} {x.dtype}{_shape(x.shape)}" for x in outputs],
        "Layers": f"{found.nodes} before fusion, {len(found.layers)} after",
        "Precisions": _counted(precisions) if len(precisions) > 1 else [],
        "Fallback": [f"{node.type} {node.name}: {node.reason}" for node in found.fallbacks],
        "Tactics": [
            _counted(families) or "none",
            f"{found.tactics_timed} timed, {found.timings_reused} timings from the cache",
        ],
        "Memory": f"{size(found.weight_bytes)} of weights, {size(found.arena_bytes)} for each running call",
        "Verification": [check.outcome + error, check.detail],
        "Accuracy": accuracy,
        "Latency": [] if found.latency is None else f"{found.latency * 1e3:.3f} ms",
        "Build time": f"{found.build_seconds:.1f} s",
        "Notes": found.notes,
    })  # fmt: skip


def layers(found: Report, with_trials: bool) -> None:
    rows: list[list[object]] = []
    for layer in found.layers:
        result, runs_on = f"{layer.dtype}{_shape(layer.shape)}", f"{layer.device} {layer.precision}"
        rows.append([layer.name, layer.kind, result, len(layer.nodes), runs_on, layer.tactic])
        for trial in layer.trials if with_trials else ():
            outcome = trial.problem or ("not timed" if trial.seconds is None else f"{trial.seconds * 1e6:.1f} us")
            rows.append(["", "", "", "", "", f"  {trial.tactic}: {outcome}"])
    table(["Layer", "Kind", "Result", ">Nodes", "Runs on", "Tactic"], rows)


def model(summary: ModelSummary) -> None:
    rows = [
        [n.name, n.type, ", ".join(n.outputs.values()), f"{n.parameters:,}", ", ".join(n.inputs)] for n in summary.nodes
    ]
    table([summary.unit.title(), "Type", "Output", ">Parameters", "Inputs"], rows)
    fields({
        "Model": summary.model + (f", opset {summary.opset}" if summary.opset else ""),
        "Inputs": [f"{name} {kind}" for name, kind in summary.inputs.items()],
        "Outputs": [f"{name} {kind}" for name, kind in summary.outputs.items()],
        "Total": f"{len(summary.nodes):,} {summary.unit}s, {summary.parameters:,} parameters",
        "No kernel": [f"{node.type} {node.name}: {node.problem}" for node in summary.nodes if node.problem],
    })  # fmt: skip


def measurement(found: Measurement, listed: int) -> None:
    total, slowest = sum(layer.ms for layer in found.layers), sorted(found.layers, key=lambda layer: -layer.ms)[:listed]
    if slowest:
        rows = [
            [x.name, x.kind, f"{x.ms:.4f}", f"{x.ms / total:.1%}", "" if x.floor_ms is None else f"{x.floor_ms:.4f}",
             f"{x.gflops:,.0f}", f"{x.gigabytes_per_second:,.0f}", x.tactic]
            for x in slowest
        ]  # fmt: skip
        table(
            [
                "Layer",
                "Kind",
                ">ms",
                ">Share",
                ">Floor" * any(x.floor_ms for x in slowest),
                ">GFLOP/s",
                ">GB/s",
                "Tactic",
            ],
            rows,
        )
    spreads = {"Latency": vars(found.latency), "Compute": vars(found.compute)}
    table(
        ["ms", *(f">{name}" for name in spreads["Latency"])],
        [[k, *(f"{v:.4f}" for v in s.values())] for k, s in spreads.items()],
    )
    fields({
        "Device": found.device,
        "Inputs": [f"{name} {_shape(shape)}" for name, shape in found.shapes.items()],
        "Copies": f"{found.copy_ms:.4f} ms of a median call, checks included",
        "Throughput": f"{found.calls_per_second:,.1f} calls a second, over {found.runs:,} calls",
    })  # fmt: skip


def results(outputs: Mapping[str, np.ndarray], classes: list[list[tuple[str, float]]] | None, in_json: bool) -> None:
    described = {
        name: {"dtype": x.dtype.name, "shape": x.shape}
        | (
            {"values": x.tolist()}
            if x.size <= LISTED_VALUES
            else {"min": x.min().item(), "mean": float(x.mean(dtype="f8")), "max": x.max().item()}
        )
        for name, x in outputs.items()
    }
    if in_json:
        return as_json({"outputs": described} | ({} if classes is None else {"classes": classes}))
    if classes is not None:
        rows = [[number, f"{share:.2%}", label] for number, best in enumerate(classes) for label, share in best]
        return table([">Sample", ">Score", "Class"], rows)
    for name, x in outputs.items():
        facts = [f"{key} {value:.6g}" for key, value in described[name].items() if key in ("min", "mean", "max")]
        print(_text(name), f"{x.dtype}{_shape(x.shape)}", ", ".join(facts) or " ".join(map(str, x.flat)))
