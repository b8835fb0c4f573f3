"""Starts a model in a fresh process, and prints what that took. It is run as a script, so nothing is imported yet."""

import ctypes
import json
import re
import sys
import time
from pathlib import Path
from typing import Any


def main(path: str, is_onnx: bool, threads: int, device: int | None, inputs: str) -> None:
    ticks = [time.perf_counter()]
    import numpy as np

    if is_onnx:
        import onnxruntime
    else:
        import ilc
    ticks.append(time.perf_counter())
    model: Any
    if is_onnx:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, 4
        model = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    else:
        model = ilc.load(path, threads, device=device)
    ticks.append(time.perf_counter())
    arguments = [*[None] * is_onnx, dict(np.load(inputs))]
    start = time.perf_counter()
    model.run(*arguments)
    seconds = [*np.diff(ticks), time.perf_counter() - start]
    for _ in range(2):
        model.run(*arguments)
    print(json.dumps([*seconds, _peak_bytes()]))


def _peak_bytes() -> int:
    if sys.platform == "linux":  # where getrusage would count the memory of the parent too
        return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024
    if sys.platform == "win32":
        counters = (ctypes.c_size_t * 9)()  # a PROCESS_MEMORY_COUNTERS, whose second word is the peak working set
        ctypes.WinDLL("kernel32").K32GetProcessMemoryInfo(ctypes.c_void_p(-1), counters, ctypes.sizeof(counters))
        return int(counters[1])
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


if __name__ == "__main__":
    main(*json.loads(sys.argv[1]))
