"""Runs the shared library inside a `cpu` artifact, through the C interface of targets/cpu/c/ilc.h."""

import ctypes
import math
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import machine
from ..artifact import Archive, Bytes
from ..errors import ArtifactError, InputError, MachineError
from ..forks import restart_in_forks
from ..signature import Feeds, dimension_values
from . import Call, LoadOptions, Runner, Shapes
from .defaults import with_defaults
from .libraries import load_library

LIBRARIES = {"linux": "libmodel.so", "darwin": "libmodel.dylib", "win32": "model.dll"}
WEIGHTS = "weights.bin"

_ERROR_SIZE = 1024
# The forms of ilc_run that hear of signals, the newest first. The oldest artifacts have neither.
_LISTENING = ("ilc_run_with_python", "ilc_run_for_python")
# Asking numpy for an array's address takes 1 us, as long as copying this many bytes twice.
_STAGED_BYTES = 32 * 1024

Layout = list[tuple[str, tuple[int, ...], np.dtype[Any]]]  # the name, shape and type of each array
Arrays = dict[str, NDArray[Any]]


class _Library:
    """The loaded code and its model handle, released when the last call that uses them is gone."""

    def __init__(self, archive: Archive, threads: int) -> None:
        try:
            code, unload = load_library(archive.files[LIBRARIES[archive.requires["os"]]])
        except OSError as error:
            raise ArtifactError(f"this system refuses to load the code in {archive.path}: {error}") from error
        weights, message = archive.files[WEIGHTS], ctypes.create_string_buffer(_ERROR_SIZE)
        code.ilc_open.restype = ctypes.c_void_p
        address = code.ilc_open(ctypes.c_void_p(weights.ctypes.data), ctypes.c_size_t(len(weights)), threads, message)
        self.handle = ctypes.c_void_p(address)
        self.code, self.shapes = code, code.ilc_shapes
        # Not at exit: a daemon thread may still be inside the code.
        weakref.finalize(self, _release, code, self.handle, unload, weights).atexit = False
        if not address:
            raise ArtifactError(f"cannot start {archive.path}: {message.value.decode()}")
        listening = next((name for name in _LISTENING if hasattr(code, name)), None)
        self.run: Callable[..., int] = ctypes.PYFUNCTYPE(ctypes.c_int)((listening, code)) if listening else code.ilc_run
        if listening == _LISTENING[0]:
            self._attach(threading.main_thread().ident)
            restart_in_forks(self)

    def _attach(self, main_thread: int | None) -> None:
        """Fills in the `python` of targets/cpu/c/python.h."""
        names = ("PyErr_CheckSignals", "PyEval_RestoreThread", "PyEval_SaveThread")
        addresses = (ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p) for name in names)
        self.code.ilc_attach_python(self.handle, (ctypes.c_void_p * 4)(*addresses, main_thread))

    def _start_afresh(self) -> None:
        self._attach(threading.get_ident())


def _release(code: ctypes.CDLL, handle: ctypes.c_void_p, unload: Callable[[], None], weights: Bytes) -> None:
    """`weights` is passed only to keep it mapped until here."""
    code.ilc_close(handle)
    unload()


def _way_out(archive: Archive) -> str:
    if not machine.is_for_this_platform(archive.requires):
        here = machine.platform_of(machine.host())
        is_known = here in machine.PLATFORMS.values()
        return f"Compile the model with {f'--platform {here}' if is_known else '--target wasm or ort-cpu'}."
    features = {*machine.cpu_features()}
    fitting = "avx2" if {"avx2", "fma3"} <= features else "neon" if "asimd" in features else "portable"
    return f"Compile the model with --cpu {fitting}, which may be repeated for other processors."


def start(archive: Archive, options: LoadOptions, writes_inputs: bool = False) -> Runner:
    if missing := machine.shortfall(archive.requires):
        raise MachineError(archive.path, missing, _way_out(archive))
    signature, library = archive.signature, _Library(archive, options.threads)
    rank_total = sum(len(spec.shape or ()) for spec in (*signature.inputs, *signature.outputs))

    def bind(shapes: Shapes) -> Call:
        values = dimension_values(signature, shapes)
        dims = (ctypes.c_int64 * len(values))(*(values[name] for name in signature.dimensions))
        sizes, message = (ctypes.c_int64 * rank_total)(), ctypes.create_string_buffer(_ERROR_SIZE)
        if library.shapes(dims, sizes, message):
            raise InputError(
                f"{_refusal(message)}. The inputs give {', '.join(f'{k}={v}' for k, v in values.items())}."
            )
        rest = iter(sizes)
        inputs, outputs = (
            [(spec.name, tuple(next(rest) for _ in spec.shape or ()), spec.numpy_type) for spec in side]
            for side in (signature.inputs, signature.outputs)
        )
        if any(-1 in shape for _, shape, _ in outputs):
            return _call_with_late_outputs(library, dims, inputs, outputs)
        total = sum(math.prod(shape) * dtype.itemsize for _, shape, dtype in inputs + outputs)
        return (_staged_call if total <= _STAGED_BYTES and not writes_inputs else _direct_call)(
            library, dims, inputs, outputs
        )

    @contextmanager
    def timing(shape: tuple[int, int]) -> Iterator[Any]:
        timers = np.zeros(shape, np.int64)
        library.code.ilc_time_steps(library.handle, ctypes.c_void_p(timers.ctypes.data))
        try:
            yield timers.view
        finally:
            library.code.ilc_time_steps(library.handle, None)

    return Runner(with_defaults(archive, bind), timing=timing)


def _direct_call(library: _Library, dims: object, inputs: Layout, outputs: Layout) -> Call:
    """Hands the caller's own memory to the code."""

    def call(feeds: Feeds) -> Arrays:
        arrays = [np.require(feeds[name], requirements=["C", "A"]) for name, _, _ in inputs]
        results, message = _allocate(outputs), ctypes.create_string_buffer(_ERROR_SIZE)
        if library.run(library.handle, dims, _addresses(arrays), _addresses(results.values()), message):
            raise _refusal(message)
        return results

    return call


def _call_with_late_outputs(library: _Library, dims: object, inputs: Layout, outputs: Layout) -> Call:
    """For outputs whose sizes depend on the data. The code fills in an `ilc_result` for each."""
    late = {name: dtype for name, shape, dtype in outputs if -1 in shape}
    passed = [
        (name, (1 + len(shape),), np.dtype(np.int64)) if name in late else (name, shape, dtype)
        for name, shape, dtype in outputs
    ]

    def call(feeds: Feeds) -> Arrays:
        arrays = [np.require(feeds[name], requirements=["C", "A"]) for name, _, _ in inputs]
        results, message = _allocate(passed), ctypes.create_string_buffer(_ERROR_SIZE)
        records = {name: results[name] for name in late}
        for record in records.values():
            record[0] = 0
        try:
            if library.run(library.handle, dims, _addresses(arrays), _addresses(results.values()), message):
                raise _refusal(message)
            for name, record in records.items():
                results[name] = np.empty(record[1:], late[name])
                ctypes.memmove(results[name].ctypes.data, int(record[0]), results[name].nbytes)
        finally:
            for record in records.values():
                library.code.ilc_free(ctypes.c_void_p(record.ctypes.data))
        return results

    return call


def _staged_call(library: _Library, dims: Any, inputs: Layout, outputs: Layout) -> Call:
    """Copies through buffers whose addresses are already known. Each running call has a set of its own."""
    idle: list[Any] = []

    def new_stage() -> Any:
        sources, results = _allocate(inputs), _allocate(outputs)
        message = ctypes.create_string_buffer(_ERROR_SIZE)
        # ctypes would convert each argument again in every call.
        arguments = map(ctypes.byref, (dims, _addresses(sources.values()), _addresses(results.values()), message))
        run = partial(library.run, ctypes.c_void_p.from_param(library.handle.value), *arguments)
        return list(sources.items()), list(results.items()), run, message

    def call(feeds: Feeds) -> Arrays:
        try:
            stage = idle.pop()
        except IndexError:
            stage = new_stage()
        sources, results, run, message = stage
        for name, buffer in sources:
            buffer[...] = feeds[name]
        if run():
            raise _refusal(message)
        copies = {}
        for name, buffer in results:  # a comprehension is a call of its own before Python 3.12
            copies[name] = buffer.copy()
        idle.append(stage)
        return copies

    return call


def _allocate(layout: Layout) -> Arrays:
    try:
        return {name: np.empty(shape, dtype) for name, shape, dtype in layout}
    except (MemoryError, ValueError) as error:
        raise InputError(f"the outputs do not fit in memory ({error}); pass smaller inputs") from error


def _addresses(arrays: Iterable[NDArray[Any]]) -> Any:
    addresses = [array.ctypes.data for array in arrays]
    return (ctypes.c_void_p * len(addresses))(*addresses)


def _refusal(message: ctypes.Array[ctypes.c_char]) -> InputError:
    return InputError(message.value.decode(errors="replace"))
