"""Compiles generated C with the clang and lld inside the `ziglang` wheel."""

import os
import signal
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from pathlib import Path
from subprocess import DEVNULL, PIPE, Popen, run
from typing import TypeVar

from ilc.runtime.errors import CompilerError
from ilc.runtime.files import NO_ROOM
from ilc.runtime.machine import usable_cores
from ilc.targets.codegen.isa import Isa

_INCLUDES = [f"-I{Path(__file__).parent / folder}" for folder in ("c", "routines/c")]

# No -ffast-math: NaN and infinity keep their meaning. The vectors are ours, so clang's own vectorizers only cost time.
# Comparing bytes gives plain chars, which aarch64 would widen without their sign.
_FLAGS = (
    "-std=gnu11 -O2 -s -fsigned-char -fvisibility=hidden -ffreestanding -nostdlib -fno-stack-protector "
    "-fno-math-errno -fno-strict-aliasing -fno-vectorize -fno-slp-vectorize -fno-unroll-loops -w"
)
_LEADER = "import os, signal; os.read(0, 1); os.killpg(0, signal.SIGKILL)"

Result = TypeVar("Result")


def side_by_side(builds: Iterable[Callable[[int | None], Result]]) -> list[Result]:
    """Each is given the process group for its `compile_c`. That ends first, so that a signal need not wait for them."""
    with ThreadPoolExecutor(usable_cores()) as pool, _process_group() as group:
        return list(pool.map(lambda build: build(group), builds))


def compile_c(
    source: str, host: Path, triple: str, isa: Isa, flags: Sequence[str], output: str, group: int | None = None
) -> bytes:
    """`host` is the C file that includes `source`, as program.c."""
    with tempfile.TemporaryDirectory(prefix="ilc-") as folder:
        Path(folder, "program.c").write_bytes(source.encode())
        command = [sys.executable, "-m", "ziglang", "cc", f"--target={triple}", f"-mcpu={isa.cpu_flag}"]
        command += [*_FLAGS.split(), *flags, "-I.", *_INCLUDES, str(host), "-o", output]
        # With no C library to build there is nothing worth caching, and the home folder may be read-only.
        environment = os.environ | {"ZIG_GLOBAL_CACHE_DIR": "cache", "ZIG_LOCAL_CACHE_DIR": "cache", "TMPDIR": folder}
        with nullcontext(group) if group else _process_group() as group:
            result = run(command, cwd=folder, env=environment, process_group=group, stdin=DEVNULL, capture_output=True)
        if result.returncode:
            raise _failure(result.returncode, result.stderr.decode(errors="replace").strip(), Path(folder))
        return Path(folder, output).read_bytes()


@contextmanager
def _process_group() -> Iterator[int | None]:
    """For zig and the clang and lld that it starts. It ends with the block, or with this process, however that dies."""
    if sys.platform == "win32":  # which has none, and sends Ctrl-C to the whole console
        yield None
        return
    with Popen([sys.executable, "-ISc", _LEADER], stdin=PIPE, stderr=DEVNULL, process_group=0) as leader:
        try:
            yield leader.pid
        finally:
            leader.communicate(b".")


def _failure(status: int, message: str, folder: Path) -> Exception:
    for number in NO_ROOM:
        if os.strerror(number) in message:
            return OSError(number, os.strerror(number))
    # The linker dies without a word on a full disk. Writing about as much as it would have gives the system's reason.
    Path(folder, "probe").write_bytes(bytes(2**20 + sum(path.stat().st_size for path in folder.rglob("*"))))
    if message:
        return CompilerError(f"the C compiler failed:\n{message}")
    ending = signal.strsignal(-status) if status < 0 else f"exit status {status}"
    return CompilerError(f"the C compiler stopped with no message ({ending}). It may have run out of memory.")
