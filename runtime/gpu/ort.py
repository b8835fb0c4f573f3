"""Runs an ONNX graph on ONNX Runtime's CUDA provider, and makes sure that it really runs there."""

import re
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import distributions
from typing import Any

import onnxruntime

from ..artifact import Archive
from ..errors import ArtifactError, DeviceError, Error, MachineError, OptionError
from ..runners import LoadOptions, Runner
from ..runners.ort import GRAPH, WEIGHTS, Stopwatch, refusal_of_graph, refusal_of_inputs, session_options, with_profiler
from . import libcuda
from .library import release
from .ort_calls import Calls

PROVIDER = "CUDAExecutionProvider"

# From 1.27 on, its wheels are built for CUDA 13.
_LAST_FOR_CUDA_12 = "1.26.*"
# Earlier releases can free the staging memory of a copy that they have captured, and read it in each replay.
_SAFE_REPLAYS = (1, 32)
_NO_GPU = "With no GPU, compile for the target ort-cpu."
# ONNX Runtime has the same few exceptions for every cause, so only their text tells a device's failure.
_DEVICE_FAILURE = re.compile(
    r"\bCU[A-Z_]* (failure|error)\b[^;\n]*|(Failed to allocate memory|Available memory of).*|[\w ]*CUDNN Frontend"
)
_NO_CUDNN = re.compile(r"cuDNN is (un|not )available")


def install_advice() -> str:
    pin = f"=={_LAST_FOR_CUDA_12}" * (libcuda.newest_cuda() == 12)
    return (
        "onnxruntime and onnxruntime-gpu overwrite each other's files, so remove both first: "
        f"pip uninstall -y onnxruntime onnxruntime-gpu && pip install 'onnxruntime-gpu[cuda,cudnn]{pin}'"
    )


def provider_shortfall() -> str | None:
    if PROVIDER not in onnxruntime.get_available_providers():
        state = "onnxruntime has overwritten" if any(distributions(name="onnxruntime-gpu")) else "is not installed"
        return f"the package onnxruntime-gpu, which {state}"
    built_for, served = int(onnxruntime.cuda_version.partition(".")[0] or 0), libcuda.newest_cuda()
    if served and served < built_for:
        return f"a driver for CUDA {built_for}, or an onnxruntime-gpu for CUDA {served}, which this driver serves"
    return None


def _device_failure(error: Exception) -> DeviceError | None:
    if _NO_CUDNN.search(str(error)):
        return DeviceError(f"ONNX Runtime needs cuDNN for this model, and cannot load it. {install_advice()}")
    if found := _DEVICE_FAILURE.search(str(error)):
        return DeviceError(f"the GPU failed under ONNX Runtime: {found[0].strip()}. Check it with nvidia-smi.")
    return None


def _context(archive: Archive, device: int) -> libcuda.Context:
    if missing := provider_shortfall():
        raise MachineError(archive.path, missing, f"{install_advice()}. {_NO_GPU}")
    try:
        return libcuda.Context(device)
    except (OSError, DeviceError) as error:
        missing = f"an NVIDIA GPU of index {device} and its driver ({str(error).partition(':')[0]})"
        raise MachineError(archive.path, missing, f"Check them with nvidia-smi. {_NO_GPU}") from error


def _open(archive: Archive, options: LoadOptions) -> Any:
    details = archive.details
    onnxruntime.preload_dlls()  # finds the CUDA libraries that pip installed
    settings = with_profiler(session_options(True, options.threads, archive.files[WEIGHTS]), options.profile)
    settings.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    provider = {
        "device_id": options.device or 0,
        "use_tf32": 0,  # it would round float32 to 11 bits
        "enable_skip_layer_norm_strict_mode": 1,  # or, in the releases that heed it, sums of squares are float16
        "enable_cuda_graph": int(bool(options.cuda_graphs)),
    }
    try:
        session = onnxruntime.InferenceSession(
            archive.files[GRAPH].tobytes(),
            settings,
            [(PROVIDER, provider)],
            enable_fallback=False,
            disabled_optimizers=details.get("disabled_optimizers"),
        )
    except Exception as error:
        if "cudaSetDevice" in str(error) and (found := _DEVICE_FAILURE.search(str(error))):
            missing = f"an NVIDIA GPU with a recent driver ({found[0].strip()})"
            raise MachineError(archive.path, missing, f"Check the driver with nvidia-smi. {_NO_GPU}") from error
        if "cannot use the graph capture feature" in str(error):
            raise _no_graphs(archive, "a model that copies nothing between the CPU and the GPU as it runs") from error
        raise _device_failure(error) or refusal_of_graph(archive, error) from error
    if PROVIDER not in session.get_providers():  # it only logs that, and goes on with the CPU
        raise MachineError(archive.path, "an NVIDIA GPU's CUDA libraries", f"{install_advice()}. {_NO_GPU}")
    if strays := _computed_on_cpu(session, details):
        raise ArtifactError(
            f"with ONNX Runtime {onnxruntime.__version__}, part of {archive.path} would run on the CPU: "
            f"{', '.join(strays[:10])}. Compile it again, or compile for a trt target or for ort-cpu."
        )
    return session


def _computed_on_cpu(session: Any, details: Mapping[str, Any]) -> list[str]:
    """ONNX Runtime keeps arithmetic on shapes on the CPU, rightly. Nodes that its optimizer adds go by their type."""
    data_nodes = set(details["data_nodes"])
    return [
        f"{node.name!r} ({node.op_type})"
        for part in session.get_provider_graph_assignment_info()
        for node in (part.get_nodes() if part.ep_name != PROVIDER else ())
        if node.name in data_nodes or node.op_type not in details["shape_operators"]
    ]


def _no_graphs(archive: Archive, need: str) -> OptionError:
    return OptionError(f"cuda_graphs needs {need}. Load {archive.path} without it.")


def _check_capturable(archive: Archive) -> None:
    if release(onnxruntime.__version__) < _SAFE_REPLAYS:
        raise _no_graphs(archive, f"onnxruntime-gpu {'.'.join(map(str, _SAFE_REPLAYS))}, which needs CUDA 13")
    if any(spec.shape is None or None in spec.shape for spec in archive.signature.outputs):
        raise _no_graphs(archive, "outputs whose shapes follow from the inputs'")
    if nodes := archive.details.get("uncapturable"):
        raise _no_graphs(archive, f"the same work in every call, which {nodes[0]} does not do")


def start(archive: Archive, options: LoadOptions) -> Runner:
    if options.cuda_graphs:
        _check_capturable(archive)
    device = options.device or 0
    context, stopwatch = _context(archive, device), Stopwatch()
    # ONNX Runtime captures graphs for each thread, and keeps them after the thread has ended. So one makes every call.
    worker = ThreadPoolExecutor(1, "ilc-cuda-graphs") if options.cuda_graphs else None

    def on_device(function: Callable[..., Any], *arguments: Any) -> Any:
        """ONNX Runtime copies and waits on the thread's current device, and changes that as it runs."""

        def work() -> Any:
            with context.current():
                return function(*arguments)

        return worker.submit(work).result() if worker else work()

    session = on_device(_open, archive, options)
    calls = Calls(session, device, context, on_host=archive.manifest.labels)
    run = stopwatch.around(calls.replay if options.cuda_graphs else calls.run)

    def checked(work: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        try:
            return work()
        except Error:
            raise
        except Exception as error:
            raise _device_failure(error) or refusal_of_inputs(error) from error

    return Runner(
        lambda shapes: lambda feeds: checked(lambda: on_device(run, calls.adopt_all(feeds))),
        calls.adopt,
        lambda: options.profile and session.end_profiling(),
        stopwatch.timing,
        resident=lambda feeds, fetched: checked(lambda: on_device(calls.resident, feeds, fetched)),
    )
