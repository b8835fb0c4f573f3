"""Packages that only an extra installs."""

from importlib import import_module
from typing import Any

from ilc.runtime.errors import UnsupportedError


def needed(module: str, extra: str, subject: object) -> Any:
    try:
        return import_module(module)
    except ImportError as error:
        raise UnsupportedError(f"{subject} needs a package ({error}). Install ilc with its extra [{extra}].") from error
