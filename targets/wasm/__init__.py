"""`wasm`: a freestanding WebAssembly module from the code generator of `cpu`, with its weights and a loader."""

import hashlib
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ilc.passes.ir import sizes
from ilc.passes.ir.graph import Graph
from ilc.passes.ir.parameters import shape_of
from ilc.runtime.artifact import Bytes, as_entry
from ilc.runtime.errors import UnsupportedError
from ilc.runtime.runners.wasm import MODULE, WEIGHTS
from ilc.targets.codegen.choices import read_choices
from ilc.targets.codegen.isa import SIMD128
from ilc.targets.codegen.optimize.weights import ALIGNMENT
from ilc.targets.codegen.pipeline import PASSES, Generated, generate, int8_rules, int16_rules, screen
from ilc.targets.codegen.toolchain import compile_c
from ilc.targets.target import FP32, INT16_ERROR, LOW_PRECISION_ERROR, Lowered, Precision, Target
from ilc.targets.wasm.javascript import declarations_text, loader_text

SHARED_MODULE = "model.threads.wasm"
MOST_THREADS = 32

_HOST = Path(__file__).parent / "c" / "host.c"
_PAGE, _MEMORY_LIMIT = 2**16, 2**32
_STACK_BYTES = 4 * _PAGE
# Room for the stacks, the module's constants and the threads' scratch.
_RESERVE = 2**24
_STAMP_BYTES = 8
_FLAGS = ["-Wl,--no-entry", "-Wl,--export-table", "-Wl,--growable-table", f"-Wl,-z,stack-size={_STACK_BYTES}"]
# After strength reduction clang no longer knows that an address cannot wrap, so no offset folds into a load.
_FLAGS += ["-mllvm", "-disable-lsr"]
_SHARED_FLAGS = ["-DSHARED", "-Wl,--import-memory", "-Wl,--shared-memory", f"-Wl,--max-memory={_MEMORY_LIMIT - _PAGE}"]


def _check_fits(needed: int, what: str) -> None:
    if needed + _RESERVE > _MEMORY_LIMIT:
        raise UnsupportedError(
            f"{what} take {needed / 1e9:.2f} GB, and a WebAssembly module has 32-bit memory: 4.29 GB in all. "
            "Use --target wasm-int8 or smaller sizes (--dim, --shape), or the target cpu."
        )


def _host_source(graph: Graph, generated: Generated, file_bytes: int) -> str:
    tensors = (*graph.inputs, *graph.outputs.values())
    settings = {
        "INPUT_COUNT": len(graph.inputs),
        "TENSOR_COUNT": len(tensors),
        "RANK_TOTAL": sum(x.rank or 0 for x in tensors),
        "FILE_BYTES": file_bytes,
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


def _lower(graph: Graph, settings: Mapping[str, Any]) -> Lowered:
    isa, choices = read_choices(SIMD128, settings)
    (generated,) = generate(graph, [(isa, replace(choices, compact=True))])
    parts, offsets = [generated.weights], {}
    for name, value in graph.defaults.items():
        offsets[name] = sum(map(len, parts))
        parts.append(as_entry(value.tobytes() + bytes(-value.nbytes % ALIGNMENT)))
    file_bytes, at = sum(map(len, parts)) + _STAMP_BYTES, generated.details["arena_at"]
    edges = sum(
        sizes.evaluate_at(sizes.product(shape_of(x)), at) * np.dtype(x.dtype).itemsize
        for x in (*graph.inputs, *graph.outputs.values())
        if not sizes.depends_on_data(*shape_of(x))
    )
    where = f" at {', '.join(f'{name}={size}' for name, size in at.items())}" * bool(at)
    working = generated.details["derived_bytes"] + generated.details["arena_bytes"]
    _check_fits(file_bytes + edges + working, f"the weights and the tensors{where}")

    source = _host_source(graph, generated, file_bytes)
    digest = hashlib.sha256(source.encode())
    for part in parts:
        digest.update(part.data)
    stamp = digest.digest()[:_STAMP_BYTES]
    entries = {MODULE: _stamped(compile_c(source, _HOST, "wasm32-freestanding", SIMD128, _FLAGS, MODULE), stamp)}
    if settings["threads"]:
        isa = replace(SIMD128, cpu_flag=f"{SIMD128.cpu_flag}+atomics")
        shared = compile_c(source, _HOST, "wasm32-freestanding", isa, _FLAGS + _SHARED_FLAGS, MODULE)
        entries[SHARED_MODULE] = _stamped(shared, stamp)
    entries[WEIGHTS] = np.concatenate([*parts, as_entry(stamp)])
    build: dict[str, Any] = {"sizes": {name: len(data) for name, data in entries.items()}, "stamp": list(stamp)}
    if settings["threads"]:
        # The module's file holds its constants whole, and its variables take less room than their source.
        first_pages = (_STACK_BYTES + len(entries[SHARED_MODULE]) + len(source)) // _PAGE + 2
        build |= {"mostThreads": MOST_THREADS, "firstPages": first_pages}
    entries["model.mjs"] = as_entry(loader_text(graph, offsets, build).encode())
    # TypeScript looks for the second name when it sees an import of model.mjs.
    entries["model.d.ts"] = entries["model.d.mts"] = as_entry(declarations_text(graph).encode())
    details = generated.details | {"default_offsets": offsets}
    return Lowered(entries, {"packages": ["wasmtime"]}, details, {"program.c": source}, advice=generated.advice)


WASM = Target(
    name="wasm",
    summary="A standalone WebAssembly module with SIMD, for browsers and Node.",
    precision=FP32,
    runtime="wasmtime",
    passes=PASSES,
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
)
