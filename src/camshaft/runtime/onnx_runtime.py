"""Opens ONNX Runtime sessions on models in memory."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from camshaft.runtime.cpu.limits import usable_cores


def open_session(
    model: bytes, external: Mapping[str, memoryview], optimized: bool, threads: int = 0, prepacks: bool = False
) -> Any:
    """The caller keeps `external` alive for as long as the session. Only one that `prepacks` copies any of it."""
    import onnxruntime
    from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession  # which `install` leaves alone

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    # Left to itself, it pins a thread to each core of the machine, whatever the affinity and the quota allow.
    options.intra_op_num_threads = threads or usable_cores()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # our own threads need the cores next
    if not optimized:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.enable_cpu_mem_arena = False  # a reference runs seldom, and an arena would keep its peak memory
    if external:
        contents = [np.frombuffer(data, np.uint8) for data in external.values()]
        options.add_external_initializers_from_files_in_memory(list(external), contents, [len(c) for c in contents])
        options.add_session_config_entry("session.use_external_initializer_file_buffers_directly", "1")
        options.add_session_config_entry("session.disable_prepacking", "0" if prepacks else "1")
    return InferenceSession(model, options, providers=["CPUExecutionProvider"])
