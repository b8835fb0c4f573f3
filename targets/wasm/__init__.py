"""`wasm`: a freestanding WebAssembly module from the code generator of `cpu`, with its weights and a loader."""

import hashlib
import struct
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ilc.passes.ir import sizes
from ilc.passes.ir.graph import Graph
from ilc.passes.ir.parameters import shape_of
from ilc.passes.pipeline import TIED_EMBEDDINGS
from ilc.runtime.artifact import Bytes, as_entry
from ilc.runtime.errors import UnsupportedError
from ilc.runtime.runners.wasm import MODULE, WEIGHTS
from ilc.targets.codegen.choices import read_choices
from ilc.targets.codegen.isa import SIMD128
from ilc.targets.codegen.optimize.weights import ALIGNMENT
from ilc.targets.codegen.pipeline import PASSES, Generated, generate, int8_rules, int16_rules, screen
from ilc.targets.codegen.toolchain import compile_c
from ilc.targets.target import FP32, INT16_ERROR, LOW_PRECISION_ERROR, SOURCE_BYTES, Lowered, Precision, Target
from ilc.targets.wasm.compression import compress_tail
from ilc.targets.wasm.javascript import declarations_text, loader_text

SHARED_MODULE, LOADER = "model.threads.wasm", "model.mjs"
MOST_THREADS = 32

_HOST = Path(__file__).parent / "c" / "host.c"
_PAGE, _MEMORY_LIMIT = 2**16, 2**32
_STACK_BYTES = 4 * _PAGE
# Room for the stacks, the module's constants and the threads' scratch.
_RESERVE = 2**24
_STAMP_BYTES = 8
_HEADER = struct.Struct(f"<II{ALIGNMENT - 8}x")  # the `compressed_part` of c/compression.h
_FLAGS = ["-Wl,--no-entry", "-Wl,--export-table", "-Wl,--growable-table", f"-Wl,-z,stack-size={_STACK_BYTES}"]
# After strength reduction clang no longer knows that an address cannot wrap, so no offset folds into a load.
_FLAGS += ["-mllvm", "-disable-lsr"]
_SHARED_FLAGS = ["-DSHARED", "-Wl,--import-memory", "-Wl,--shared-memory", f"-Wl,--max-memory={_MEMORY_LIMIT - _PAGE}"]


def _host_source(graph: Graph, generated: Generated, prefix_bytes: int) -> str:
    tensors = (*graph.inputs, *graph.outputs.values())
    settings = {
        "INPUT_COUNT": len(graph.inputs),
        "TENSOR_COUNT": len(tensors),
        "RANK_TOTAL": sum(x.rank or 0 for x in tensors),
        "PREFIX_BYTES": prefix_bytes,
        "WEIGHT_BYTES": len(generated.weights),
        "MOST_THREADS": MOST_THREADS,
    }
    rows = ", ".join(f"{{{np.dtype(x.dtype).itemsize}, {x.rank}}}" for x in tensors)
    lines = [f"#define {name} {value}" for name, value in settings.items()]
    return "\n".join(
        [generated.source, *lines, f"static const struct {{ u8 element_bytes, rank; }} TENSORS[] = {{{rows}}};\n"]
    )


def _stamped(module: bytes, stamp: bytes) -> Bytes:
    """In a custom section, so that a module ends as its weights do, and files of two builds cannot be mixed."""
    section = b"\x03ilc" + stamp
    return as_entry(module + bytes([0, len(section)]) + section)


def _check_memory(graph: Graph, generated: Generated, file_bytes: int) -> None:
    at = generated.details["arena_at"]
    edges = sum(
        sizes.evaluate_at(sizes.product(shape_of(x)), at) * np.dtype(x.dtype).itemsize
        for x in (*graph.inputs, *graph.outputs.values())
        if not sizes.depends_on_data(*shape_of(x))
    )
    needed = file_bytes + edges + generated.details["derived_bytes"] + generated.details["arena_bytes"]
    if needed + _RESERVE > _MEMORY_LIMIT:
        where = f" at {', '.join(f'{name}={size}' for name, size in at.items())}" * bool(at)
        raise UnsupportedError(
            f"the weights and the tensors{where} take {needed / 1e9:.2f} GB, and a WebAssembly module has 32-bit "
            "memory: 4.29 GB in all. Use --target wasm-int8 or smaller sizes (--dim, --shape), or the target cpu."
        )


def _modules(source: str, stamp: bytes, has_threads: bool) -> dict[str, Bytes]:
    builds = {MODULE: (SIMD128, _FLAGS)}
    if has_threads:
        builds[SHARED_MODULE] = replace(SIMD128, cpu_flag=f"{SIMD128.cpu_flag}+atomics"), _FLAGS + _SHARED_FLAGS
    return {
        name: _stamped(compile_c(source, _HOST, "wasm32-freestanding", isa, flags, MODULE), stamp)
        for name, (isa, flags) in builds.items()
    }


def _over_budget(code_bytes: int, default_bytes: int) -> str:
    way_out = "; with --freeze-defaults, the defaults would shrink too" * (default_bytes > code_bytes)
    return f"the download is larger than the source, even with its weights compressed{way_out}"


def _lower(graph: Graph, settings: Mapping[str, Any]) -> Lowered:
    isa, choices = read_choices(SIMD128, settings)
    (generated,) = generate(graph, [(isa, replace(choices, compact=True))])
    weights, defaults, offsets = generated.weights, bytearray(), {}
    for name, value in graph.defaults.items():
        offsets[name] = _HEADER.size + len(defaults)
        defaults += value.tobytes() + bytes(-value.nbytes % ALIGNMENT)
    prefix_bytes = _HEADER.size + len(defaults)
    plain_bytes = prefix_bytes + len(weights) + _STAMP_BYTES
    _check_memory(graph, generated, plain_bytes)

    source = _host_source(graph, generated, prefix_bytes)
    digest = hashlib.sha256(source.encode() + defaults)
    digest.update(weights.data)
    stamp = digest.digest()[:_STAMP_BYTES]
    modules = _modules(source, stamp, settings["threads"])

    def loader(file_bytes: int) -> Bytes:
        lengths = {name: len(data) for name, data in modules.items()} | {WEIGHTS: file_bytes}
        build: dict[str, Any] = {"sizes": lengths, "stamp": list(stamp)}
        if settings["threads"]:
            # The module's file holds its constants whole, and its variables take less room than their source.
            first_pages = (_STACK_BYTES + lengths[SHARED_MODULE] + len(source)) // _PAGE + 2
            build |= {"mostThreads": MOST_THREADS, "firstPages": first_pages}
        return as_entry(loader_text(graph, offsets, build).encode())

    # Restoring weights delays the first call, so only enough are compressed to keep a download within its source.
    code_bytes = max(map(len, modules.values())) + len(loader(plain_bytes))
    budget = settings.get(SOURCE_BYTES, _MEMORY_LIMIT)
    start, tail = compress_tail(weights, code_bytes + plain_bytes - budget)
    file = np.concatenate([as_entry(_HEADER.pack(start, len(tail)) + defaults), weights[:start], tail, as_entry(stamp)])
    entries = modules | {WEIGHTS: file, LOADER: loader(len(file))}
    # TypeScript looks for the second name when it sees an import of model.mjs.
    entries["model.d.ts"] = entries["model.d.mts"] = as_entry(declarations_text(graph).encode())
    details = generated.details | {"default_offsets": offsets}
    notes = [_over_budget(code_bytes, len(defaults))] * (code_bytes + len(file) > budget)
    listings = {"program.c": source}
    return Lowered(entries, {"packages": ["wasmtime"]}, details, listings, advice=generated.advice, notes=notes)


WASM = Target(
    name="wasm",
    summary="A standalone WebAssembly module with SIMD, for browsers and Node.",
    precision=FP32,
    runtime="wasmtime",
    passes=(*PASSES, TIED_EMBEDDINGS),
    screen=lambda graph, settings, is_thorough: screen(graph, SIMD128, is_thorough),
    lower=_lower,
    settings=lambda given: {name: bool(given.get(name)) for name in ("threads", "direct")},
    tools=("ziglang",),
)
WASM_INT16 = replace(
    WASM,
    name="wasm-int16",
    summary="The same with 16-bit weights and integer kernels. It needs no calibration.",
    precision=Precision("int16", INT16_ERROR, lambda settings: int16_rules(SIMD128)),
)
WASM_INT8 = replace(
    WASM,
    name="wasm-int8",
    summary="The same with 8-bit weights and integer kernels, within an error budget.",
    precision=Precision("int8", LOW_PRECISION_ERROR, lambda settings: int8_rules(SIMD128)),
    passes=PASSES,  # a tied table would stay in float32, which is larger than two in int8
)
