"""Instruction sets. Each is a record of widths and tiles for the one emitter and the one microkernel."""

from dataclasses import dataclass, replace
from typing import Literal

from ilc.runtime import machine


@dataclass(frozen=True)
class Isa:
    name: str
    architecture: str | None  # None fits any
    features: tuple[str, ...]  # what the processor must have
    cpu_flag: str  # the same, for `zig cc -mcpu`
    lanes: int  # float32 elements in a vector
    # The register tile of a GEMM. With its row of weights and one broadcast it fills the vector registers.
    tile_rows: int
    tile_vectors: int
    chunk_depth: int  # rows of a weight panel that all the tiles of a macrotile use before the next are fetched
    dot: Literal["vnni", "pairs", "signed", "int16", "shifts"]  # how int8 is multiplied: see c/dot.h
    # The multiply-adds that take as long as fetching one weight from memory: 20 GB/s beside 50 G a second.
    weight_cost: int = 10
    shallow_depth: int = 200  # in words: see `Gemm.is_shallow`. It gives MobileNetV2 9% in fp32 and 20% in int8
    emulates_int16: bool = False  # with the dot "shifts", for a stand-in

    @property
    def unrolled_steps(self) -> int:
        """Of the microkernel. Four give Skylake 3% with AVX-512 and 12% with AVX2, and cost V8 8%."""
        return 4 if self.architecture == "x86_64" else 1

    @property
    def tile_columns(self) -> int:
        return self.tile_vectors * self.lanes

    @property
    def multiplies_int16(self) -> bool:
        return self.emulates_int16 or self.dot in ("vnni", "pairs", "int16")


def runs_here(isa: Isa) -> bool:
    is_own = isa.architecture in (None, machine.host()["architecture"])
    return is_own and not machine.shortfall({"cpu_features": isa.features})


def best_here() -> Isa:
    return next(filter(runs_here, ISAS.values()))


def without_dot(isa: Isa) -> Isa:
    """The same, less the instructions that only multiply integers."""
    if not (plain := ISAS.get({"avx512-vnni": "avx512", "neon-dot": "neon"}.get(isa.name, ""))):
        return isa
    return replace(isa, name=plain.name, features=plain.features, cpu_flag=plain.cpu_flag, dot=plain.dot)


_AVX2 = ("avx2", "fma3")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")
_AVX512_FLAG = "x86_64+avx512bw+avx512dq+avx512vl"

# Best first.
ISAS = {
    isa.name: isa
    for isa in (
        Isa("avx512-vnni", "x86_64", (*_AVX512, "avx512vnni"), f"{_AVX512_FLAG}+avx512vnni", 16, 6, 4, 512, "vnni"),
        Isa("avx512", "x86_64", _AVX512, _AVX512_FLAG, 16, 6, 4, 512, "pairs"),
        Isa("avx2", "x86_64", _AVX2, "x86_64+avx2+fma", 8, 6, 2, 512, "pairs"),
        Isa("neon-dot", "aarch64", ("asimd", "asimddp"), "generic+neon+dotprod", 4, 5, 4, 512, "signed"),
        Isa("neon", "aarch64", ("asimd",), "generic+neon", 4, 6, 4, 512, "shifts"),
        Isa("portable", None, (), "baseline", 4, 4, 2, 512, "shifts"),
    )
}
# V8 loads all of a step's operands first, into 15 registers on x86-64: a 5 x 2 tile spills, and is 1.6 times slower.
SIMD128 = Isa(
    "simd128",
    "wasm32",
    (),
    "mvp+simd128+bulk_memory+sign_ext+nontrapping_fptoint+mutable_globals",
    4,
    4,
    2,
    512,
    "int16",
    shallow_depth=0,
    weight_cost=32,  # a page derives its weights as it loads, and holds them in a small memory
)
