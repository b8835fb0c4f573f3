"""Keeps on disk the kernels that TensorRT-RTX compiles as it loads an engine, so that only the first load waits."""

import hashlib
import os
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..errors import ArtifactError
from ..files import replacing

SUFFIX = ".rtx"


class RuntimeCache:
    """Of one engine on one kind of GPU. With no `folder` it stays in memory.

    Each context has a copy of its own, because NVIDIA lets contexts share one only from TensorRT-RTX 1.8 on.
    """

    def __init__(self, folder: Path | None, key: str) -> None:
        self._path = folder and folder / f"{hashlib.sha256(key.encode()).hexdigest()}{SUFFIX}"
        self._kernels, self._copies = b"", list[Any]()
        if self._path:
            with suppress(OSError):
                self._kernels = self._path.read_bytes()
                os.utime(self._path)  # the build cache drops what was used longest ago

    def attach(self, config: Any) -> bool:
        """To the runtime configuration of a new context."""
        if (copy := config.create_runtime_cache()) is None:
            return False
        if self._kernels and not copy.deserialize(self._kernels):
            self._kernels = b""  # it is damaged or from another driver, and will be replaced
        self._copies.append(copy)
        return bool(config.set_runtime_cache(copy))

    def save(self) -> None:
        """Keeps the fullest copy. No call may be running."""
        blobs = (bytes(memoryview(blob)) for copy in self._copies if (blob := copy.serialize()) is not None)
        if len(fullest := max(blobs, key=len, default=b"")) <= len(self._kernels):
            return
        self._kernels = fullest
        if not self._path:
            return
        try:
            with replacing(self._path) as file:
                file.write(fullest)
        except ArtifactError as error:
            self._path = None
            warnings.warn(
                f"the engine's kernels will be compiled again at the next load: {error}. "
                "Set ILC_CACHE_DIR to a folder that can be written.",
                stacklevel=1,
            )
