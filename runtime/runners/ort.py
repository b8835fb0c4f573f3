"""Runs the artifacts that hold an ONNX graph, on ONNX Runtime."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from time import perf_counter
from typing import Any

import numpy as np
import onnxruntime

from ..artifact import Archive, Bytes
from ..errors import ArtifactError, InputError
from ..signature import Feeds
from . import Call, LoadOptions, Runner, Shapes

CPU = "CPUExecutionProvider"
GRAPH = "model.onnx"
WEIGHTS = "model.onnx.data"

_LARGE_INPUT = 1 << 14  # elements. The arena of such a call stays only while calls keep needing it


class Stopwatch:
    """ONNX Runtime can only be timed from outside."""

    seconds: float | None = None

    def around(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*arguments: Any) -> Any:
            if self.seconds is None:
                return function(*arguments)
            start = perf_counter()
            result = function(*arguments)
            self.seconds += perf_counter() - start
            return result

        return timed

    @contextmanager
    def timing(self) -> Iterator[Any]:
        self.seconds = 0
        try:
            yield self
        finally:
            self.seconds = None


def session_options(optimize: bool, threads: int, weights: Bytes | None = None, folder: str | None = None) -> Any:
    """External data comes from `weights`, or from files in `folder`."""
    options, levels = onnxruntime.SessionOptions(), onnxruntime.GraphOptimizationLevel
    options.graph_optimization_level = levels.ORT_ENABLE_ALL if optimize else levels.ORT_DISABLE_ALL
    options.intra_op_num_threads = threads
    if not optimize:  # the compiler's own runs, which are few and share the cores with its other work
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        options.add_session_config_entry("session.disable_prepacking", "1")
    options.log_severity_level = 4  # failures come back as exceptions
    if weights is not None and len(weights):
        options.add_external_initializers_from_files_in_memory([WEIGHTS], [weights], [len(weights)])
    if folder is not None:
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", folder)
    return options


def with_profiler(options: Any, prefix: str | None) -> Any:
    if prefix:
        options.enable_profiling, options.profile_file_prefix = True, prefix
    return options


def binding_for(session: Any, feeds: Feeds, device: str, index: int) -> Any:
    """Feeds are arrays or OrtValues. The outputs are left on the device."""
    binding = session.io_binding()
    for name, x in feeds.items():
        if isinstance(x, onnxruntime.OrtValue):
            binding.bind_ortvalue_input(name, x)
        else:  # row-major, since ONNX Runtime 1.26 ignores strides
            binding.bind_cpu_input(name, np.require(x, requirements="C"))
    for output in session.get_outputs():
        binding.bind_output(output.name, device, index)
    binding.synchronize_inputs()  # binding copies an input to where its kernels read it
    return binding


def fetching(results: Mapping[str, Any], fetched: Collection[str]) -> dict[str, Any]:
    return {name: y.numpy() if name in fetched else y for name, y in results.items()}


def cpu_runner(session: Any) -> Runner:
    names, stopwatch = [output.name for output in session.get_outputs()], Stopwatch()
    run, shrinking, last_size = stopwatch.around(session.run), onnxruntime.RunOptions(), 0
    shrinking.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")

    def bind(shapes: Shapes) -> Call:
        return partial(call, sum(map(math.prod, shapes.values())))

    def call(size: int, feeds: Feeds) -> dict[str, Any]:
        nonlocal last_size
        (least, most), last_size = sorted((size, last_size)), size
        options = shrinking if most > max(_LARGE_INPUT, 2 * least) else None
        try:
            results = run(names, {name: x[...] if hasattr(x, "shape") else x for name, x in feeds.items()}, options)
        except Exception as error:
            raise refusal_of_inputs(error) from error
        return dict(zip(names, results, strict=True))

    def resident(feeds: Feeds, fetched: Collection[str]) -> dict[str, Any]:
        try:
            session.run_with_iobinding(binding := binding_for(session, feeds, "cpu", 0))
        except Exception as error:
            raise refusal_of_inputs(error) from error
        return fetching(dict(zip(names, binding.get_outputs(), strict=True)), fetched)

    return Runner(bind, close=session.end_profiling, timing=stopwatch.timing, resident=resident)


def refusal_of_graph(archive: Archive, error: Exception) -> ArtifactError:
    return ArtifactError(
        f"ONNX Runtime {onnxruntime.__version__} refuses the graph in {archive.path}, which was built for "
        f"{archive.manifest.tools['onnxruntime']}: {error}"
    )


def refusal_of_inputs(error: Exception) -> InputError:
    return InputError(f"ONNX Runtime refuses these inputs: {error}")


def start(archive: Archive, options: LoadOptions) -> Runner:
    graph, weights = archive.files[GRAPH].tobytes(), archive.files[WEIGHTS]
    optimize = not archive.details.get("simulated")
    try:
        settings = with_profiler(session_options(optimize, options.threads, weights), options.profile)
        return cpu_runner(onnxruntime.InferenceSession(graph, settings, [CPU], enable_fallback=False))
    except Exception as error:
        raise refusal_of_graph(archive, error) from error
