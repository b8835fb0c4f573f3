"""The systems that generated code runs on. Each is a record here and one file in c/."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ilc.runtime import machine
from ilc.runtime.runners.native import LIBRARIES
from ilc.targets.codegen.isa import Isa

SOURCES = Path(__file__).parent / "c"
# With room for any name that an export gives it.
INSTALL_NAME = b"@rpath/".ljust(64, b"_")


@dataclass(frozen=True)
class Host:
    os: str  # as `sys.platform` spells it
    architecture: str
    system: str  # in zig's triple
    source: str
    flags: tuple[str, ...]
    baseline: str  # the instruction set that nearly every such machine has

    @property
    def name(self) -> str:
        return machine.PLATFORMS[self.os, self.architecture]

    @property
    def triple(self) -> str:
        return f"{self.architecture}-{self.system}"

    @property
    def library(self) -> str:
        return LIBRARIES[self.os]

    def takes(self, isa: Isa) -> bool:
        return isa.architecture in (None, self.architecture)

    def requirements(self, isa: Isa) -> dict[str, Any]:
        return {"os": self.os, "architecture": self.architecture, "cpu_features": list(isa.features)}


_ELF = ("-shared", "-fPIC")
_MACH_O = ("-shared", "-lSystem", "-Wl,-headerpad,0x100", f"-Wl,-install_name,{INSTALL_NAME.decode()}")
_PE = ("-shared", "-lkernel32", *(f"-lapi-ms-win-crt-{part}-l1-1-0" for part in ("heap", "private", "stdio", "string")))

HOSTS = {
    host.name: host
    for host in (
        Host("linux", "x86_64", "linux-gnu", "linux.c", _ELF, "avx2"),
        Host("linux", "aarch64", "linux-gnu", "linux.c", _ELF, "neon"),
        Host("darwin", "aarch64", "macos.11.0", "macos.c", _MACH_O, "neon-dot"),
        Host("darwin", "x86_64", "macos.11.0", "macos.c", _MACH_O, "avx2"),
        Host("win32", "x86_64", "windows-gnu", "windows.c", _PE, "avx2"),
    )
}


def this_host() -> Host | None:
    return HOSTS.get(machine.platform_of(machine.host()))
