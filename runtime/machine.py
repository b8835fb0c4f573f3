"""What this machine has, in the words of a manifest's `requires`."""

import os
import platform
import re
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

# numpy asks the processor itself, which stays true under emulators where /proc/cpuinfo describes the host.
from numpy._core._multiarray_umath import __cpu_features__  # type: ignore[import-not-found,unused-ignore]

_ARCHITECTURES = {"amd64": "x86_64", "arm64": "aarch64"}
# What --platform calls each system and architecture.
PLATFORMS = {
    ("linux", "x86_64"): "linux-x86_64",
    ("linux", "aarch64"): "linux-aarch64",
    ("darwin", "aarch64"): "macos-arm64",
    ("darwin", "x86_64"): "macos-x86_64",
    ("win32", "x86_64"): "windows-x86_64",
}
_PROCESS = Path("/proc/self")
# By the type of a hierarchy's file system, the files that hold a group's quota and then its period.
_QUOTA_FILES = {"cgroup": ("cpu.cfs_quota_us", "cpu.cfs_period_us"), "cgroup2": ("cpu.max",)}
# The group that is mounted, where, and the type. Version 1 has a hierarchy for each controller.
_MOUNT = re.compile(r"^\S+ \S+ \S+ (\S+) (\S+) .* - (cgroup2|cgroup(?= \S+ \S*\bcpu\b))", re.MULTILINE)


def usable_cores() -> int:
    """A quota is rounded down: workers spin, and once they have used it up, the whole group stops for the period."""
    if sys.platform != "linux":
        return os.cpu_count() or 1
    return max(1, min([len(os.sched_getaffinity(0)), *_quotas()]))


def _quotas() -> Iterator[int]:
    """In whole cores. A group with no limit says "max" or -1, or lacks the files."""
    for folder, names in _control_groups():
        with suppress(OSError, ValueError):
            quota, period = (int(word) for name in names for word in (folder / name).read_text().split())
            if quota > 0:
                yield quota // period


def _control_groups() -> Iterator[tuple[Path, tuple[str, ...]]]:
    """This process's own, and those above them as far as they are mounted, each with the names of its quota's files."""
    try:
        memberships, mounts = (os.fsdecode((_PROCESS / name).read_bytes()) for name in ("cgroup", "mountinfo"))
    except OSError:
        return
    groups = {
        "cgroup" if controllers else "cgroup2": Path(group)
        for controllers, group in re.findall(r"^\d+:(.*?):(.*)", memberships, re.MULTILINE)
        if not controllers or "cpu" in controllers.split(",")
    }
    for *paths, kind in _MOUNT.findall(mounts):
        # In a container, what is mounted may be a group far down the hierarchy.
        top, mount = (Path(re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), path)) for path in paths)
        if kind in groups and groups[kind].is_relative_to(top) and ".." not in groups[kind].parts:
            own = groups[kind].relative_to(top)
            yield from ((mount / each, _QUOTA_FILES[kind]) for each in (own, *own.parents))


def host() -> dict[str, str]:
    # Windows names the hardware's architecture, even to a Python that it emulates.
    found = sysconfig.get_platform().removeprefix("win-") if sys.platform == "win32" else platform.machine()
    return {"os": sys.platform, "architecture": _architecture(found)}


def _architecture(name: str) -> str:
    return _ARCHITECTURES.get(name.lower(), name)


def platform_of(requires: Mapping[str, Any]) -> str:
    system, architecture = requires["os"], _architecture(requires["architecture"])
    return PLATFORMS.get((system, architecture), f"{system}-{architecture}")


def is_for_this_platform(requires: Mapping[str, Any]) -> bool:
    return platform_of({**host(), **requires}) == platform_of(host())


def cpu_features() -> list[str]:
    return [name.lower() for name, present in __cpu_features__.items() if present]


def shortfall(requires: Mapping[str, Any]) -> str | None:
    """What `requires` asks for and this machine lacks, if anything."""
    for key, found in host().items():
        if requires.get(key, found) != found and not is_for_this_platform(requires):
            return f"the {key} {requires[key]} (this machine's is {found})"
    missing = [name for name in requires.get("cpu_features", ()) if name not in cpu_features()]
    return f"CPU instructions that this machine lacks ({', '.join(missing)})" if missing else None
