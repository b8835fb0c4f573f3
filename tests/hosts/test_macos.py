"""Nothing here can run a macOS library. LIEF reads it, and Apple's headers, which zig carries, check its imports."""

import hashlib
import struct
import subprocess
import sys
from pathlib import Path

import lief
import pytest

import ilc
from ilc.targets.cpu.hosts import HOSTS, SOURCES
from tests.building import ilc_
from tests.targets.test_exports import zoo

pytestmark = pytest.mark.full

_AGAINST_APPLE = """
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>
_Static_assert(sizeof(pthread_mutex_t) <= 64 && sizeof(pthread_cond_t) <= 64 && sizeof(pthread_t) == 8, "");
_Static_assert(sizeof(struct timespec) == 2 * sizeof(long) && CLOCK_UPTIME_RAW == %s, "");
void *imports[] = {%s};
"""


def signed_pages(image, library):
    """Whether each page has the hash that the ad-hoc signature's code directory gives."""
    start = library.code_signature.data_offset
    directory = image[start + struct.unpack_from(">I", image, start + 16)[0] :]
    magic, _, _, flags, hashes, _, _, pages, end, size, kind, _, shift = struct.unpack_from(">9I4B", directory)
    assert (magic, flags & 2, kind, end) == (0xFADE0C02, 2, 2, start)
    return [
        hashlib.sha256(image[:end][n << shift : n + 1 << shift]).digest() == directory[hashes + n * size :][:size]
        for n in range(pages)
    ]


@pytest.mark.parametrize("platform", ["macos-arm64", "macos-x86_64"])
def test_the_library_imports_what_apple_declares_and_is_signed(g, platform):
    zoo(g)
    isa = HOSTS[platform].baseline
    built = ilc.compile(g.model(), platform=platform, cpu=isa, verify=False, self_check=False)
    for prefix, flags in (("model", []), ("second", ["--prefix", "second"])):
        ilc_("export", built.path, "-o", "out", *flags)
        library = lief.parse(path := Path(f"out/lib{prefix}.dylib"))
        assert [each.name for each in library.libraries] == [f"@rpath/{path.name}", "/usr/lib/libSystem.B.dylib"]
        assert {*signed_pages(path.read_bytes(), library)} == {True}
        assert (last := library.get_segment("__LINKEDIT")).file_offset + last.file_size == path.stat().st_size
    imports = {each.name.removeprefix("_") for each in library.imported_symbols} - {"dyld_stub_binder"}  # the linker's
    assert "pthread_create" in imports
    clock = (SOURCES / "macos.c").read_text().partition("STEADY_CLOCK ")[2].split()[0]
    Path("imports.c").write_text(_AGAINST_APPLE % (clock, ", ".join(imports)))
    command = ["cc", f"--target={HOSTS[platform].triple}", "-c", Path("imports.c").absolute()]
    subprocess.run([sys.executable, "-m", "ziglang", *command], check=True)
