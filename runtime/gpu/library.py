"""TensorRT's two Python packages, which have one interface, and what an engine needs of a machine."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from importlib import import_module
from importlib.metadata import distributions
from typing import Any

from ..machine import shortfall
from . import cuda, libcuda

FULL, RTX = "tensorrt", "tensorrt-rtx"

_MODULES = {FULL: "tensorrt", RTX: "tensorrt_rtx"}
_VERSIONS = {FULL: ">=10.9,<12", RTX: "==1.7.*"}
# The major versions of CUDA that both packages are built for. The builds for each write the same files.
_SERIES = (12, 13)


def find_library(package: str) -> Any:
    """The module, or None."""
    try:
        return import_module(_MODULES[package])
    except ImportError:
        return None


def installed_series(package: str) -> int:
    """The newest CUDA that pip has installed the package for, or 0."""
    return max((series for series in _SERIES if any(distributions(name=f"{package}-cu{series}-libs"))), default=0)


def install_command(package: str, versions: str | None = None) -> str:
    """For this machine's driver. The packages' plain names stand for their builds for the newest CUDA."""
    if (series := libcuda.newest_cuda() or _SERIES[-1]) < _SERIES[0]:
        return f"upgrade the NVIDIA driver, which is for CUDA {series}, to one for CUDA {_SERIES[0]} or later"
    wanted = f"{package}{versions or _VERSIONS[package]}"
    if series >= _SERIES[-1]:
        return f"pip install '{wanted}' cuda-python"
    command = f"pip install '{wanted.replace(package, f'{package}-cu{series}')}' 'cuda-python=={series}.*'"
    if (newer := installed_series(package)) <= series:
        return command
    names = " ".join(f"{package}-cu{newer}{part}" for part in ("", "-libs", "-bindings"))
    return f"pip uninstall -y {package} {names} && {command}"


def driver_conflict(package: str) -> str | None:
    """What is needed, if there is a driver and the installed packages cannot use it."""
    if not (series := libcuda.newest_cuda()):
        return None
    built_for = {package: installed_series(package)}
    try:
        built_for["cuda-python"] = cuda.call("cudaRuntimeGetVersion") // 1000
    except ImportError:
        return "the package cuda-python, which is not installed"
    newer = " and ".join(name for name, each in built_for.items() if each > series)
    return f"{newer} for CUDA {series}, which is the newest that this machine's driver runs" if newer else None


@dataclass(eq=False)
class Log:
    errors: list[str] = field(default_factory=list)
    listing: str = ""  # of the layers, which TensorRT-RTX logs as it builds

    @property
    def cause(self) -> str:
        """The first error. Those after it are its consequences."""
        return next(iter(self.errors), "it logged no cause")


_listeners: set[Log] = set()


@contextmanager
def listening() -> Iterator[Log]:
    """What TensorRT logs meanwhile, from any thread."""
    _listeners.add(log := Log())
    try:
        yield log
    finally:
        _listeners.remove(log)


@cache
def logger(trt: Any) -> Any:
    """TensorRT keeps the first logger that a process gives it, so builders and runners share this one."""

    class Logger(trt.ILogger):  # type: ignore[misc]
        def log(self, severity: Any, message: str) -> None:
            for log in list(_listeners):
                if int(severity) <= int(trt.ILogger.Severity.ERROR):
                    log.errors.append(message)
                elif message.startswith("Layers:"):
                    log.listing = message

    return Logger()


def with_plugins(trt: Any) -> Any:
    """The logger, once NVIDIA's plugins are registered. The parser makes some operators of them, such as RoiAlign."""
    trt.init_libnvinfer_plugins(logger(trt), "")
    return logger(trt)


def release(version: str) -> tuple[int, ...]:
    return tuple(int(part) for part in version.split(".")[:4] if part.isdecimal())


def engine_package(requires: Mapping[str, Any]) -> tuple[str, str, bool]:
    """The package that loads the engine, its version, and whether later versions do."""
    package, _, version = requires["packages"][0].replace(">=", "==").partition("==")
    return package, version, ">=" in requires["packages"][0]


def engine_shortfall(requires: Mapping[str, Any], device: int) -> tuple[str, str] | None:
    """What the engine needs and this machine lacks, if anything, and the way out."""
    package, version, or_later = engine_package(requires)
    needed, rebuild = requires["packages"][0], "To make an engine for this machine, run `ilc build ARTIFACT`."

    def install() -> str:
        return f"To get that, {install_command(package, needed.removeprefix(package))}."

    if conflict := driver_conflict(package):
        return conflict, install()
    if isinstance(gpu := cuda.find_gpu(device), str):
        return gpu, "Check that with nvidia-smi. With no GPU, compile for the target cpu."
    if not any(_admits(wanted, gpu) for wanted in requires["gpus"]):
        return f"a GPU of {', '.join(requires['gpus'])}, and this one is {gpu}", rebuild
    if requires.get("gpu_name", gpu.name) != gpu.name:
        return f"the GPU model {requires['gpu_name']}, and this one is {gpu}", rebuild
    if not (trt := find_library(package)):
        return f"{needed}, which is not installed", install()
    have, built = release(trt.__version__), release(version)
    if have != built and not (or_later and have > built):
        return f"{needed}, and this machine has {trt.__version__}", f"{install()} {rebuild}"
    return (missing, rebuild) if (missing := shortfall(requires)) else None


def _admits(wanted: str, gpu: cuda.Gpu) -> bool:
    capability = int(wanted.removeprefix("sm").removesuffix("+"))
    return gpu.capability == capability or (wanted.endswith("+") and gpu.capability > capability)
