"""Runs the module inside a `wasm` artifact on wasmtime, on one thread, through the interface of its c/host.c."""

import ctypes
import struct
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from functools import cache, partial
from typing import Any

import numpy as np
import wasmtime
from numpy.typing import NDArray

from ..artifact import Archive
from ..errors import ArtifactError, InputError
from ..signature import Feeds, dimension_values
from . import Call, LoadOptions, Runner, Shapes
from .defaults import with_defaults

MODULE = "model.wasm"
WEIGHTS = "weights.bin"

_PAGE = 65536
_TOO_LONG = -1


def _interruptibly(run: Callable[[], int], stop: Callable[[], object]) -> int:
    """Runs it on another thread, since this one can handle signals only while it is outside the module."""
    outcome = Future[int]()

    def work() -> None:
        if outcome.set_running_or_notify_cancel():
            try:
                outcome.set_result(run())
            except BaseException as error:
                outcome.set_exception(error)

    try:
        threading.Thread(target=work, name="ilc-wasm", daemon=True).start()
        while not wait([outcome], 0.2).done:  # a signal that reaches another thread does not end a wait
            pass
        return outcome.result()
    finally:
        # The module must be idle before the next call enters it, however many more signals come.
        while not outcome.cancel() and not outcome.done():
            with suppress(BaseException):
                stop()
                wait([outcome], 0.01)


def start(archive: Archive, options: LoadOptions) -> Runner:
    signature, weights, lock = archive.signature, archive.files[WEIGHTS], threading.Lock()
    try:
        store = wasmtime.Store()
        module = wasmtime.Module(store.engine, archive.files[MODULE].tobytes())
        exports: Any = wasmtime.Instance(store, module, []).exports(store)
        memory, exchange, first = exports["memory"], *(exports[f"{x}_address"](store) for x in ("exchange", "weights"))
        memory.grow(store, max(0, -(-(first + len(weights)) // _PAGE) - memory.size(store)))
    except wasmtime.WasmtimeError as error:
        raise ArtifactError(f"wasmtime cannot start the module in {archive.path}: {error}") from error

    def view(address: int, shape: Any, dtype: Any) -> NDArray[Any]:
        """Valid until the memory grows."""
        whole = ctypes.cast(memory.data_ptr(store), ctypes.POINTER(ctypes.c_char * memory.data_len(store))).contents
        return np.ndarray(shape, dtype, memoryview(whole), address)

    def check(failure: int) -> None:
        if failure:
            fault, *numbers = struct.unpack("<I4xqq", view(failure, 24, np.uint8).data)
            subject, form = (
                ctypes.string_at(view(int(address), 1, np.uint8).ctypes.data).decode(errors="replace")
                for address in view(fault, 2, np.uint32)
            )
            raise InputError(subject + form.replace("%lld", "{}").format(*numbers))

    view(first, len(weights), np.uint8)[:] = weights
    specs = (*signature.inputs, *signature.outputs)
    length = len(specs) + sum(len(spec.shape or ()) for spec in specs)
    # An older artifact cannot give up, so nothing stops its calls.
    prepare, run, run_briefly = exports["prepare"], exports["run"], exports.get("run_briefly", exports["run"])

    def run_at_length() -> int:
        # wasmtime reserves a memory's whole range of addresses, so this stays in place as it grows.
        fault = view(exchange + 8 * (len(signature.dimensions) + length), 1, np.uint32)
        return _interruptibly(partial(run, store), stop=partial(fault.fill, 1))

    def bind(shapes: Shapes) -> Call:
        values = dimension_values(signature, shapes)
        dims, is_long = [values[name] for name in signature.dimensions], False

        def call(feeds: Feeds) -> dict[str, Any]:
            nonlocal is_long
            with lock:
                view(exchange, len(dims), np.int64)[:] = dims
                check(prepare(store))
                numbers = view(exchange + 8 * len(dims), length, np.int64).tolist()
                sizes = iter(numbers[len(specs) :])
                places = [
                    (spec, address, [next(sizes) for _ in spec.shape or ()])
                    for spec, address in zip(specs, numbers, strict=False)
                ]
                for spec, address, shape in places[: len(signature.inputs)]:
                    view(address, shape, spec.numpy_type)[...] = feeds[spec.name]
                is_long = is_long or (failure := run_briefly(store)) == _TOO_LONG
                check(run_at_length() if is_long else failure)
                results = {}
                for spec, address, shape in places[len(signature.inputs) :]:
                    if -1 in shape:
                        address, *shape = view(address, 1 + len(shape), np.int64).tolist()
                    results[spec.name] = view(address, shape, spec.numpy_type).copy()
                return results

        return call

    @cache
    def clock() -> int:
        """Its place in the module's table."""
        function = wasmtime.Func(store, wasmtime.FuncType([], [wasmtime.ValType.i64()]), time.perf_counter_ns)
        return int(exports["__indirect_function_table"].grow(store, 1, function))

    @contextmanager
    def timing(shape: tuple[int, int]) -> Iterator[Any]:
        address = exports["time_steps"](store, clock())
        view(address, shape, np.int64)[:] = 0
        try:
            yield lambda: view(address, shape, np.int64)
        finally:
            exports["time_steps"](store, 0)

    return Runner(with_defaults(archive, bind), timing=timing)
