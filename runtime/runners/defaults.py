"""The default values of optional inputs, for the runners whose code takes every input."""

from collections.abc import Callable

import numpy as np

from ..artifact import Archive
from . import Call, Shapes


def default_entry(position: int) -> str:
    return f"default-{position}.bin"


def with_defaults(archive: Archive, bind: Callable[[Shapes], Call]) -> Callable[[Shapes], Call]:
    details, defaults = archive.details, {}
    for position, spec in enumerate(archive.signature.inputs):
        if spec.optional:
            # A page should fetch one file, so the wasm targets keep them with the weights.
            offset = details.get("default_offsets", {}).get(spec.name)
            data = archive.files[default_entry(position)] if offset is None else archive.files["weights.bin"][offset:]
            defaults[spec.name] = np.ndarray(details["default_shapes"][spec.name], spec.dtype, data)

    def bind_all(given: Shapes) -> Call:
        omitted = {name: array for name, array in defaults.items() if name not in given}
        call = bind({**given, **{name: array.shape for name, array in omitted.items()}})
        return (lambda feeds: call({**omitted, **feeds})) if omitted else call

    return bind_all
