"""Drives NVIDIA's parser and builder. One sequence of calls serves TensorRT 10, 11 and RTX."""

import re
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from ilc.passes.ir.graph import Names
from ilc.passes.onnx_io.source import graphs_in
from ilc.runtime.artifact import Bytes
from ilc.runtime.errors import DeviceError, OptionError, UnsupportedError
from ilc.runtime.files import replacing
from ilc.runtime.gpu import cuda
from ilc.runtime.gpu.library import FULL, RTX, Log, find_library, installed_series, listening, logger, with_plugins
from ilc.runtime.gpu.trt import echo
from ilc.runtime.runners.ort import GRAPH, WEIGHTS
from ilc.targets.trt import float64, listing
from ilc.targets.trt.profiles import ShapeRanges
from ilc.targets.trt.settings import Builder

_BUILDING = threading.Lock()  # builds share one logger
_ADVICE = "If sizes or memory are the cause, change --dim or --workspace. The target cuda takes more models."
_TURING_ADVICE = "For sm75 it has few float32 kernels: use trt-fp16, or leave sm75 out."
_HARDWARE_LEVELS = {"same-capability": "SAME_COMPUTE_CAPABILITY", "ampere-plus": "AMPERE_PLUS"}


@dataclass(frozen=True)
class Engine:
    plan: Bytes
    version: str
    kernels: list[listing.Kernel]


def parse(entries: Mapping[str, Bytes], chosen: Builder) -> None:
    """Raises what `build_engine` would for a graph that the parser does not take."""
    with _parsed(entries, chosen):
        pass


@contextmanager
def _parsed(entries: Mapping[str, Bytes], chosen: Builder) -> Iterator[tuple[Any, Any, Log, dict[str, str]]]:
    """The builder, the network, the log, and the nodes' own names. `entries` hold the ONNX graph."""
    trt, model = find_library(chosen.package), onnx.ModelProto.FromString(entries[GRAPH].tobytes())
    float64.narrow_edges(model.graph)
    originals, on_gpu = _prepare(model), cuda.using(0) if chosen.gpu else nullcontext()
    with _BUILDING, on_gpu, listening() as log, tempfile.TemporaryDirectory(prefix="ilc-") as folder:
        Path(folder, GRAPH).write_bytes(model.SerializeToString())
        entries[WEIGHTS].tofile(Path(folder, WEIGHTS))
        builder = trt.Builder(with_plugins(trt))
        network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
        parser = trt.OnnxParser(network, logger(trt))  # it owns the weights, so it must outlive the build
        if not parser.parse_from_file(str(Path(folder, GRAPH))):
            raise _refusal(parser, chosen.package, originals)
        _check_interface(trt, network, model)
        yield builder, network, log, originals


def build_engine(
    entries: Mapping[str, Bytes], profiles: Sequence[ShapeRanges], chosen: Builder, settings: Mapping[str, Any]
) -> Engine:
    trt = find_library(chosen.package)
    with _parsed(entries, chosen) as (builder, network, log, originals):
        config = _configure(trt, builder, chosen, settings, log)
        _add_profiles(builder, network, config, profiles, settings["values"])
        cache = _attach_cache(config, settings["timing_cache"]) if chosen.package == FULL else None
        if (plan := builder.build_serialized_network(network, config)) is None:
            cause = log.cause[:1000]
            raise UnsupportedError(f"{chosen.package} cannot build the engine: {cause}\n{_advice(trt, cause)}")
        if cache is not None:
            with replacing(settings["timing_cache"]) as file:
                file.write(memoryview(cache.serialize()))
        kernels = listing.from_log(log.listing) if chosen.package == RTX else _inspect(trt, plan, profiles[0])
    named = [replace(each, nodes=tuple(originals.get(name, name) for name in each.nodes)) for each in kernels]
    return Engine(np.frombuffer(plan, np.uint8), trt.__version__, named)


def _advice(trt: Any, cause: str) -> str:
    if "nvinfer_lean" in cause:
        package = f"tensorrt-lean-cu{installed_series(FULL) or 13}=={trt.__version__}"
        return f"--compatibility version puts TensorRT's lean runtime in the engine: pip install {package}"
    if "has no runners" in cause or "layerImpls" in cause:
        return f"It has no kernel for that layer. {FULL} has more, such as NonMaxSuppression: see --defer."
    if "shape inference" in cause:
        return (
            f"It may not take a size that depends on the data. {FULL} takes more: see --defer. So does the target cuda."
        )
    return _TURING_ADVICE if "turing" in cause.lower() else _ADVICE


def _prepare(model: onnx.ModelProto) -> dict[str, str]:
    """Gives nodes names that cannot be mistaken for the text of a listing around them, and returns the old ones."""
    inputs, names, originals = {info.name for info in model.graph.input}, Names(), {}
    for node in (node for graph in graphs_in(model.graph) for node in graph.node):
        safe = names.fresh(re.sub(r"[^\w./:+-]", "_", node.name, flags=re.ASCII))
        originals[safe], node.name = node.name, safe
    for info in (info for info in model.graph.output if info.name in inputs):  # the parser would rename the input
        model.graph.node.append(onnx.helper.make_node("Identity", [info.name], [echo(info.name)], names.fresh("echo")))
        info.name = echo(info.name)
    # TensorRT would take an input that has a default for a constant. The runner passes the default.
    for tensor in [tensor for tensor in model.graph.initializer if tensor.name in inputs]:
        model.graph.initializer.remove(tensor)
    return originals


def _check_interface(trt: Any, network: Any, model: onnx.ModelProto) -> None:
    """The runner sizes its buffers by the model's own names and types."""
    tensors = (*map(network.get_input, range(network.num_inputs)), *map(network.get_output, range(network.num_outputs)))
    found = {x.name: x.dtype for x in tensors}
    for info in (*model.graph.input, *model.graph.output):
        if info.name not in found:
            raise UnsupportedError(f"TensorRT's parser does not keep the name {info.name!r}; rename it in the model")
        declared = onnx.helper.tensor_dtype_to_np_dtype(info.type.tensor_type.elem_type)
        if (parsed := np.dtype(trt.nptype(found[info.name]))) != declared:
            raise UnsupportedError(f"TensorRT's parser makes {parsed} of {info.name!r}, which is {declared}; cast it")


def _refusal(parser: Any, package: str, originals: Mapping[str, str]) -> UnsupportedError:
    lines = []
    for error in map(parser.get_error, range(parser.num_errors)):
        name, cause = error.node_name(), error.desc().strip().partition("\n")[0][:300]
        if "Plugin not found" in cause or "creator &&" in cause:
            cause = "the operator is not supported"
        lines.append(
            f"  node {originals.get(name, name)!r} ({error.node_operator()}): {cause}" if name else f"  {cause}"
        )
    other = f"{FULL} takes more operators, such as NonZero and NonMaxSuppression: see --defer. " * (package == RTX)
    lines = list(dict.fromkeys(lines))[:20]
    return UnsupportedError(
        "\n".join([f"{package} refuses the model:", *lines, f"{other}The target cuda takes more models."])
    )


def _configure(trt: Any, builder: Any, chosen: Builder, settings: Mapping[str, Any], log: Log) -> Any:
    config = builder.create_builder_config()
    config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
    config.clear_flag(trt.BuilderFlag.TF32)  # what the graph leaves in float32 needs all its bits
    # With streams of TensorRT's own in a capture, any thread's use of the default stream would fail.
    config.max_aux_streams = 0
    if settings["workspace"] is not None:
        config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, settings["workspace"])
    for level in settings["compatibility"]:
        if level == "version":
            config.set_flag(trt.BuilderFlag.VERSION_COMPATIBLE)
            with suppress(ImportError):  # the builder needs its library. Outside pip, that is on the loader's path
                import_module("tensorrt_lean_libs")
        else:
            config.hardware_compatibility_level = getattr(trt.HardwareCompatibilityLevel, _HARDWARE_LEVELS[level])
    if chosen.package == RTX:
        config.set_flag(trt.BuilderFlag.REQUIRE_USER_ALLOCATION)  # or its calls cannot be captured as CUDA graphs
        config.num_compute_capabilities = len(chosen.capabilities)
        for position, capability in enumerate(chosen.capabilities):
            if not config.set_compute_capability(getattr(trt.ComputeCapability, f"SM{capability}"), position):
                raise UnsupportedError(f"{RTX} refuses sm{capability}: {log.cause}")
    return config


def _add_profiles(
    builder: Any, network: Any, config: Any, profiles: Sequence[ShapeRanges], values: Mapping[str, Any]
) -> None:
    inputs = [network.get_input(position) for position in range(network.num_inputs)]
    deciding = {x.name: int(np.prod(tuple(x.shape))) for x in inputs if x.is_shape_tensor}
    for name in values.keys() - deciding.keys():
        raise OptionError(f"--values is for inputs whose values decide shapes, and {name!r} is not one")
    for name, count in deciding.items():
        if name not in values or len(values[name][0]) != count:
            example = ":".join("x".join([size] * count) for size in ("1", "64", "512"))
            raise OptionError(
                f"the values of input {name!r} decide shapes, so TensorRT needs their range: --values {name}={example}"
            )
    for shapes in (each for each in profiles if each or values):
        profile = builder.create_optimization_profile()
        for name, corners in shapes.items():
            profile.set_shape(name, *corners)
        for name, corners in values.items():
            profile.set_shape_input(name, *corners)
        if config.add_optimization_profile(profile) < 0:
            raise OptionError(f"TensorRT refuses these ranges of shapes: {dict(shapes)}. Change them with --dim.")


def _attach_cache(config: Any, path: Path | None) -> Any:
    if path is None:
        return None
    try:
        cache = config.create_timing_cache(path.read_bytes() if path.exists() else b"")
    except OSError as error:
        raise OptionError(f"cannot read the timing cache {path}: {error.strerror}") from error
    if cache is None or not config.set_timing_cache(cache, False):
        raise OptionError(f"{path} is not a timing cache of this GPU and this TensorRT; name another file")
    return cache


def _inspect(trt: Any, plan: Any, shapes: ShapeRanges) -> list[listing.Kernel]:
    """Of the first profile."""
    runtime = trt.Runtime(logger(trt))
    runtime.engine_host_code_allowed = True
    with listening() as log:
        if (engine := runtime.deserialize_cuda_engine(plan)) is None:
            raise DeviceError(f"{FULL} cannot load the engine that it has just built: {log.cause}")
    # Without shapes, it gives no types for an engine with dynamic ones.
    inspector, context = engine.create_engine_inspector(), engine.create_execution_context()
    if context is not None and all(context.set_input_shape(name, corners[1]) for name, corners in shapes.items()):
        inspector.execution_context = context
    try:
        return listing.from_inspector(inspector.get_engine_information(trt.LayerInformationFormat.JSON))
    except (AttributeError, LookupError, TypeError, ValueError):  # the audit warns of it, and the engine is kept
        return []
