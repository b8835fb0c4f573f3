"""Builds a model into a C program: under a sanitizer, or for aarch64 under an emulator."""

import os
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest

import ilc
from ilc.runtime.signature import dimension_values, read_signature
from ilc.targets import cpu as cpu_target
from ilc.targets.codegen import pipeline, toolchain
from ilc.targets.codegen.optimize import memory, weights
from tests.building import RUNNABLE_ISAS, ilc_

PROGRAM = Path(__file__).parents[2] / "docs/examples/run_model.c"
_ARM_ROOT = "/usr/aarch64-linux-gnu"
_ADDRESS_CHECKS = ["-fsanitize=address", "-mllvm", "-asan-guard-against-version-mismatch=0"]
# The weights are one mapping, so the sanitizer has to be told where each constant ends.
_GUARDED_OPEN = """
#include <sanitizer/asan_interface.h>
#include <stdint.h>
void *__real_ilc_open(const void *, size_t, int, char *);
void *__wrap_ilc_open(const char *weights, size_t size, int threads, char *error) {
  static const int64_t spans[][2] = {%s{0, 0}};
  __asan_poison_memory_region(weights, size);
  for (size_t i = 0; i < sizeof spans / sizeof *spans; i++)
    __asan_unpoison_memory_region(weights + spans[i][0], spans[i][1]);
  return __real_ilc_open(weights, size, threads, error);
}
"""


def export_object(model, target, flags, **options):
    """Writes model.o, which is compiled with these flags, and the rest of the export in out/. It gives the manifest."""

    def compile_c(source, host, triple, isa, *_):
        """The artifact gets an object file for a library, and cannot be loaded. Only the last variant is wanted."""
        if isa.name != np.ravel(options["cpu"])[-1]:
            return b"code"
        return toolchain.compile_c(source, host, triple, isa, ["-c", "-fPIC", *flags], "model.o")

    with patch.object(cpu_target, "compile_c", compile_c):
        built = ilc.compile(
            model, target, "checked.ilc", **options | {"verify": False, "self_check": False, "cache": False}
        )
    ilc_("export", built.path, "-o", "out", "--cpu", np.ravel(options["cpu"])[-1])
    Path("out/libmodel.so").replace("model.o")
    return built.manifest


def build_checked(model, target="cpu", cpu=RUNNABLE_ISAS[0], **options):
    """Writes the program `checked`, under AddressSanitizer and with a guard around each buffer and each constant.

    It returns what runs it: a function of the feeds and of outputs like its own.
    """
    if sys.platform != "linux":
        pytest.skip("the sanitizer is linked with GNU's tools")
    layouts = []

    def lay_out(*arguments):
        layouts[:] = memory.lay_out(*arguments)
        return layouts

    with (
        patch.object(cpu_target, "generate", partial(cpu_target.generate, isolate=True)),
        patch.object(pipeline, "lay_out", lay_out),
    ):
        manifest = export_object(model, target, _ADDRESS_CHECKS, cpu=cpu, **options)
    assert b"__asan_report_load" in Path("model.o").read_bytes()
    spans = (f"{{{start}, {weights.bytes_of(x)}}}, " for x, start in layouts[-1].weights.offsets.items())
    Path("guards.c").write_text(_GUARDED_OPEN % "".join(spans))
    # gcc links it, since the wheel has clang's instrumentation but not its runtime.
    link = ["-fsanitize=address", "-Wl,--wrap=ilc_open", PROGRAM, "guards.c", "model.o", "-Iout", "-o", "checked"]
    subprocess.run(["cc", *link], check=True)
    return partial(run_export, ["./checked"], manifest)


def build_emulated(model, target, **options):
    """The same for aarch64, with no sanitizer."""
    return emulate(ilc.compile(model, target, "arm.ilc", **options | {"verify": False, "self_check": False}))


def emulate(built):
    if not (shutil.which("qemu-aarch64") and os.path.isdir(_ARM_ROOT)):
        pytest.skip("needs qemu-user for aarch64")
    ilc_("export", built.path, "-o", "out")
    # Given a relative folder, zig's cache would take another test's model.h for this one.
    link = ["--target=aarch64-linux-gnu", PROGRAM, f"-I{Path('out').absolute()}", "out/libmodel.so", "-o", "arm"]
    subprocess.run([sys.executable, "-m", "ziglang", "cc", *link], check=True)
    return partial(run_export, ["qemu-aarch64", "-L", _ARM_ROOT, "./arm"], built.manifest)


def run_export(command, manifest, feeds, like):
    signature = read_signature(manifest)
    sizes = dimension_values(signature, {name: x.shape for name, x in feeds.items()})
    done = subprocess.run(
        [*command, "out/weights.bin", *(str(sizes[name]) for name in signature.dimensions)],
        input=b"".join(feeds[spec.name].tobytes() for spec in signature.inputs),
        capture_output=True,
        env=os.environ | {"ASAN_OPTIONS": "detect_leaks=0"},  # the leak checker needs ptrace, which containers refuse
    )
    assert done.returncode == 0, done.stderr.decode()
    parts = np.split(np.frombuffer(done.stdout, np.uint8), np.cumsum([y.nbytes for y in like.values()])[:-1])
    return {
        name: part.copy().view(y.dtype).reshape(y.shape) for (name, y), part in zip(like.items(), parts, strict=True)
    }
