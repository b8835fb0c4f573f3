"""Runs a graph on ONNX Runtime for the compiler's own evaluations, within limits of time and memory."""

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import onnxruntime

from ilc.runtime.artifact import Bytes
from ilc.runtime.runners import Call
from ilc.runtime.runners.ort import CPU, session_options
from ilc.runtime.signature import Feeds


@contextmanager
def _limited_arena(options: Any, most_bytes: int) -> Iterator[None]:
    """Only the process's shared arena takes a limit. A session keeps the one that it found, so it is then replaced."""
    memory = onnxruntime.OrtMemoryInfo(
        "Cpu", onnxruntime.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, onnxruntime.OrtMemType.DEFAULT
    )
    options.add_session_config_entry("session.use_env_allocators", "1")
    options.add_session_config_entry("session.use_device_allocator_for_initializers", "1")
    options.enable_mem_pattern = False  # a second call would ask for all its tensors again, in one piece
    onnxruntime.create_and_register_allocator(memory, onnxruntime.OrtArenaCfg({"max_mem": most_bytes}))
    try:
        yield
    finally:
        onnxruntime.create_and_register_allocator(memory, onnxruntime.OrtArenaCfg({}))


def open_session(
    model: bytes,
    *,
    optimize: bool,
    threads: int,
    weights: Bytes | None = None,
    folder: str | None = None,
    replaced: Mapping[str, Any] | None = None,
    seconds: float | None = None,
    most_bytes: int | None = None,
) -> Call:
    """ONNX Runtime's exceptions share no base class, so callers catch `Exception` around this and around the call.

    A call that is still running after `seconds` raises `TimeoutError` at its next node. One whose tensors need over
    `most_bytes` together raises `MemoryError`.
    """
    options = session_options(optimize, threads, weights, folder)
    values = {name: onnxruntime.OrtValue.ortvalue_from_numpy(x) for name, x in (replaced or {}).items()}
    for name, value in values.items():
        options.add_initializer(name, value)
    with _limited_arena(options, most_bytes) if most_bytes else nullcontext():
        session = onnxruntime.InferenceSession(model, options, [CPU], enable_fallback=False)
    session.borrowed = values  # it does not copy them
    names = [output.name for output in session.get_outputs()]

    def call(feeds: Feeds, run_options: Any = None) -> dict[str, Any]:
        return dict(zip(names, session.run(names, dict(feeds), run_options), strict=True))

    def timed(feeds: Feeds) -> dict[str, Any]:
        run_options = onnxruntime.RunOptions()
        run_options.log_severity_level = options.log_severity_level
        timer = threading.Timer(seconds or 0, setattr, (run_options, "terminate", True))
        timer.start()
        try:
            return call(feeds, run_options)
        except Exception as error:
            if run_options.terminate:
                raise TimeoutError from error
            if "is smaller than requested bytes" in str(error):
                raise MemoryError from error
            raise
        finally:
            timer.cancel()

    return call if seconds is None else timed
