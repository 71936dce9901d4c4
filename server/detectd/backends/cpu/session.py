"""ONNX Runtime, set up to share a machine with other lanes and with the front ends."""

import onnxruntime

from detectd.errors import ModelError

_FATAL = 4  # it raises its errors too, and its warnings are about graphs that users cannot change


def open_session(graph: bytes, threads: int, trace: str = "") -> onnxruntime.InferenceSession:
    """`threads` counts one caller. With `trace`, the profiler writes to a file of that prefix."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.log_severity_level = _FATAL
    if trace:
        options.enable_profiling = True
        options.profile_file_prefix = trace
        options.enable_mem_pattern = False  # or its second run, which we time, maps new memory
    try:
        return onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
    except Exception as error:  # its errors share no narrower base
        raise ModelError(f"ONNX Runtime cannot load the network: {error}") from error
