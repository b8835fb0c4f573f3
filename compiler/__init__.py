"""An ahead-of-time compiler for ONNX models. The names in `__all__` are the whole public interface."""

from importlib import import_module
from typing import TYPE_CHECKING

from ilc.runtime.errors import (
    Error,
    InputError,
    MismatchError,
    ModelError,
    OptionError,
    QueueFullError,
    UnsupportedError,
    UnverifiedError,
)
from ilc.runtime.generation.stream import Generation
from ilc.runtime.model import Model, load
from ilc.runtime.signature import TensorSpec
from ilc.runtime.version import __version__

if TYPE_CHECKING:
    from ilc.measure.layers import Profile, profile
    from ilc.pipeline.builds import Artifact, compile
    from ilc.runtime.batching.batcher import Batcher
    from ilc.serving.cluster.batch_jobs import predictor
    from ilc.serving.cluster.connection import connect_ray

__all__ = [
    "Artifact",
    "Batcher",
    "Error",
    "Generation",
    "InputError",
    "MismatchError",
    "Model",
    "ModelError",
    "OptionError",
    "Profile",
    "QueueFullError",
    "TensorSpec",
    "UnsupportedError",
    "UnverifiedError",
    "__version__",
    "compile",
    "connect_ray",
    "load",
    "predictor",
    "profile",
]
_LATER = {
    **dict.fromkeys(("Artifact", "compile"), "pipeline.builds"),
    **dict.fromkeys(("Profile", "profile"), "measure.layers"),
    "Batcher": "runtime.batching.batcher",
    "connect_ray": "serving.cluster.connection",
    "predictor": "serving.cluster.batch_jobs",
}


def __getattr__(name: str) -> object:
    """Import the compiler on first use, so that a program that only loads artifacts needs numpy alone."""
    if name not in _LATER:
        raise AttributeError(f"module 'ilc' has no attribute {name!r}")
    return getattr(import_module(f"ilc.{_LATER[name]}"), name)
