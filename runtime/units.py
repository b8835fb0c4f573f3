"""Sizes as people type them."""

import re

from .errors import OptionError

_UNITS = {"": 1, "k": 2**10, "m": 2**20, "g": 2**30}


def byte_count(value: object, option: str) -> int:
    found = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) ?(?:([kmg])i?)?b?", str(value).strip().lower())
    if not found or (size := int(float(found[1]) * _UNITS[found[2] or ""])) >= 2**63:
        raise OptionError(f"{option} takes a size such as 512MB or 2GB, not {value!r}")
    return size
