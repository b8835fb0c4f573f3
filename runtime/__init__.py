"""The thin loader of ilc's artifacts. It imports numpy, and a runtime only when an artifact asks for that runtime.

These files are both `ilc.runtime` and, installed alone, `ilc_runtime`. So they import each other by relative names.
"""

import os
from typing import TYPE_CHECKING

from .errors import Error, InputError, MismatchError, OptionError, QueueFullError, UnsupportedError
from .generation.stream import Generation
from .model import Model, load
from .signature import TensorSpec
from .version import __version__

if TYPE_CHECKING:
    from .batching.batcher import Batcher

__all__ = [
    "Batcher",
    "Error",
    "Generation",
    "InputError",
    "MismatchError",
    "Model",
    "OptionError",
    "QueueFullError",
    "TensorSpec",
    "UnsupportedError",
    "__version__",
    "load",
]

# ONNX Runtime reads this when it is imported, which nothing above does.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


def __getattr__(name: str) -> object:
    if name != "Batcher":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from .batching.batcher import Batcher

    return Batcher
