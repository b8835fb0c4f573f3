"""This machine's ceilings, measured with its best instruction set."""

import atexit
import ctypes
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import numpy as np

from ilc.runtime import artifact, machine
from ilc.runtime.runners.libraries import load_library
from ilc.targets.codegen.isa import Isa, best_here
from ilc.targets.codegen.toolchain import compile_c
from ilc.targets.cpu.hosts import Host, this_host

_SOURCE = Path(__file__).with_name("c") / "ceilings.c"
_FOOTPRINTS = [2**power for power in range(15, 30, 2)]
_TRIAL_SECONDS, _TRIALS = 0.008, 5


@dataclass(frozen=True)
class Ceilings:
    operations_per_second: dict[str, float]  # by precision
    bytes_per_second: dict[int, float]  # by how much is read over and over
    raised: dict[str, float] = field(default_factory=dict)  # how many times a kernel beat each probe that it did beat

    def bandwidth(self, footprint: float) -> float:
        sizes, rates = np.log([*self.bytes_per_second.items()]).T
        return float(np.exp(np.interp(np.log(max(footprint, 1)), sizes, rates)))


def compile_probes(isa: Isa, triple: str, *flags: str) -> bytes:
    settings = f"#define LANES {isa.lanes}\n#define DOT_BY_{isa.dot.upper()} 1\n"
    return compile_c(settings, _SOURCE, triple, isa, flags, "ceilings")


@cache
def _library(host: Host, isa: Isa) -> ctypes.CDLL:
    code, unload = load_library(artifact.as_entry(compile_probes(isa, host.triple, *host.flags)))
    atexit.register(unload)
    return code


@cache
def measure_ceilings(threads: int) -> Ceilings | None:
    if not (host := this_host()):
        return None
    threads, isa = min(threads, machine.usable_cores()), best_here()
    memory = artifact.aligned_bytes(_FOOTPRINTS[-1])
    memory[:] = 0  # untouched pages would all be one page
    with ThreadPoolExecutor(threads) as pool:

        def best_rate(name: str, footprint: int) -> float:
            function, part = getattr(_library(host, isa), name), max(footprint // threads // 4096, 1) * 4096
            function.restype, function.argtypes = ctypes.c_int64, [ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64]
            return _best_rate(
                lambda rounds: sum(
                    pool.map(lambda n: function(rounds, memory.ctypes.data + n * part, part), range(threads))
                )
            )

        floats, integers = best_rate("multiply_fp32", 0), best_rate("multiply_int8", 0)
        int16 = best_rate("multiply_int16", 0) if isa.multiplies_int16 else floats
        return Ceilings(
            {"fp32": floats, "int16": int16, "int8": integers},
            {footprint: best_rate("read_memory", footprint) for footprint in _FOOTPRINTS},
        )


def _best_rate(work: Callable[[int], int]) -> float:
    rounds, rates = 1, list[float]()
    while len(rates) < _TRIALS:
        start = time.perf_counter()
        done = work(rounds)
        if (seconds := time.perf_counter() - start) >= _TRIAL_SECONDS:
            rates.append(done / seconds)
        else:
            rounds *= 2
    return max(rates)
