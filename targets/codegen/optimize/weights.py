"""Places a program's constants: in the file of weights, or in the memory that is derived from it on loading."""

import hashlib
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from ilc.passes.ir import parameters
from ilc.passes.ir.sizes import Dim
from ilc.passes.onnx_io.mapping import map_file, release_pages
from ilc.runtime.artifact import Bytes
from ilc.targets.codegen.ir import scalars
from ilc.targets.codegen.ir.program import Kernel
from ilc.targets.codegen.ir.scalars import PIECE_BYTES, Buffer
from ilc.targets.codegen.optimize.narrowing import widening_kernels

ALIGNMENT = 64


@dataclass(frozen=True)
class Weights:
    file: Bytes
    offsets: dict[Buffer, int]
    setup: list[Kernel]  # they write the derived constants, once
    derived_offsets: dict[Buffer, int]
    derived_bytes: int


def bytes_of(buffer: Buffer) -> Dim:
    return (buffer.count + buffer.spare) * buffer.dtype.itemsize


def place_constants(
    programs: Sequence[tuple[Iterable[Buffer], Iterable[Kernel]]], narrows: bool, gap: int
) -> list[Weights]:
    """Each program has its constants and its setup, and all share one file. `gap` is the bytes left between any two."""
    traced = [_trace(constants, setup, narrows) for constants, setup in programs]
    stored = [[buffer for buffer, kernels in found.items() if not (kernels or buffer.is_derived)] for found in traced]
    file, places = _pack([buffer for each in stored for buffer in each], gap)
    offsets = [{buffer: places[buffer] for buffer in each} for each in stored]
    return [Weights(file, own, *_place_derived(found, own, gap)) for found, own in zip(traced, offsets, strict=True)]


def _trace(constants: Iterable[Buffer], setup: Iterable[Kernel], narrows: bool) -> dict[Buffer, list[Kernel]]:
    """The constants and those that they are derived from, each with the kernels that write it."""
    writers: dict[Buffer, list[Kernel]] = defaultdict(list)
    for kernel in setup:
        writers[kernel.store.buffer].append(kernel)
    found: dict[Buffer, list[Kernel]] = {}  # each after those that it is derived from

    def visit(buffer: Buffer) -> None:
        if buffer not in found:
            kernels = writers[buffer] or (widening_kernels(buffer) if narrows else [])
            for source in (source for kernel in kernels for source in kernel.reads()):
                visit(source)
            found[buffer] = kernels

    for buffer in constants:
        visit(buffer)
    return found


def _pack(constants: Sequence[Buffer], gap: int) -> tuple[Bytes, dict[Buffer, int]]:
    """In the order of first use, and equal ones once. They go to a file, so that memory need not hold two copies."""
    offsets, by_content, released_at = {}, dict[bytes, int](), 0
    with tempfile.TemporaryFile() as file:
        file.write(bytes(gap))
        for buffer in constants:
            start, digest = file.tell(), hashlib.sha256()
            for piece in buffer.pieces():
                data = np.ascontiguousarray(piece).reshape(-1).view(np.uint8).data
                digest.update(data)
                file.write(data)
                if file.tell() - released_at > 4 * PIECE_BYTES:
                    released_at = file.tell()
                    release_pages()
            file.write(bytes(-file.tell() % ALIGNMENT + gap))
            offsets[buffer] = by_content.setdefault(digest.digest(), start)
            if offsets[buffer] != start:
                file.seek(start)
        file.truncate()
        release_pages()
        return map_file(file), offsets


def _place_derived(
    found: dict[Buffer, list[Kernel]], stored: dict[Buffer, int], gap: int
) -> tuple[list[Kernel], dict[Buffer, int], int]:
    """What is computed alike from equal constants is computed once, as for the two branches of an If."""
    originals: dict[object, Buffer] = {}
    original_of = {x: originals.setdefault((offset, x.dtype), x) for x, offset in stored.items()}

    def formula(kernel: Kernel) -> object:
        store = kernel.store
        swaps = {x: scalars.load(original_of[x.detail], x.indices[0]) for x in scalars.loads(store.value)}
        return store.counters, store.offset, scalars.transform(store.value, lambda index: index, swaps)

    setup, offsets, end = list[Kernel](), dict[Buffer, int](), 0
    for buffer in (buffer for buffer in found if buffer not in stored):
        (size,) = parameters.static([bytes_of(buffer)], "a constant's size")
        original = original_of[buffer] = originals.setdefault((size, *map(formula, found[buffer])), buffer)
        offsets[buffer] = offsets.get(original, end)
        if original is buffer:
            setup += found[buffer]
            end += size + -size % ALIGNMENT + gap
    return setup, offsets, end
