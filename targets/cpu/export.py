"""What a C program gets: model.h, with the interface and this model's tensors, and the files under a prefix."""

import re
from collections.abc import Iterable, Mapping

from ilc.passes.ir.graph import Graph, Tensor
from ilc.passes.ir.sizes import depends_on_data
from ilc.runtime import self_check
from ilc.runtime.artifact import Bytes, as_entry
from ilc.runtime.errors import OptionError
from ilc.runtime.runners.native import LIBRARIES
from ilc.targets.codegen.emit.function import string_literal
from ilc.targets.cpu.hosts import SOURCES
from ilc.targets.cpu.mach_o import with_install_name

HEADER = "model.h"

_FUNCTIONS = ("open", "shapes", "run", "free", "time_steps", "close")

_DESCRIPTION = """
#ifndef ILC_MODEL_H
#define ILC_MODEL_H

#define ILC_WEIGHT_BYTES {weight_bytes}
#define ILC_DIM_COUNT {dim_count}
#define ILC_INPUT_COUNT {input_count}
#define ILC_OUTPUT_COUNT {output_count}
#define ILC_RANK_TOTAL {rank_total} /* the number of sizes that ilc_shapes writes */

typedef struct {{
  const char *name;
  int64_t min, max;
}} ilc_dim;

typedef struct {{
  const char *name, *type, *shape;
  int element_bytes, rank;
}} ilc_tensor;

/* In the order in which the functions take them. Each list ends with a NULL name. */
static const ilc_dim ILC_DIMS[] = {{
{dims}  {{NULL, 0, 0}},
}};
static const ilc_tensor ILC_INPUTS[] = {{
{inputs}  {{NULL, NULL, NULL, 0, 0}},
}};
static const ilc_tensor ILC_OUTPUTS[] = {{
{outputs}  {{NULL, NULL, NULL, 0, 0}},
}};

#endif
"""


def _rows(rows: Iterable[Iterable[str | int]]) -> str:
    cells = ((string_literal(cell) if isinstance(cell, str) else str(cell) for cell in row) for row in rows)
    return "".join(f"  {{{', '.join(row)}}},\n" for row in cells)


def _tensors(tensors: Mapping[str, Tensor]) -> str:
    return _rows(
        (
            name,
            tensor.dtype.name,
            f"[{', '.join('?' if depends_on_data(size) else str(size) for size in tensor.shape)}]",
            tensor.dtype.itemsize,
            len(tensor.shape),
        )
        for name, tensor in tensors.items()
        if tensor.dtype is not None and tensor.shape is not None
    )


def header_text(graph: Graph, weight_bytes: int) -> str:
    return (SOURCES / "ilc.h").read_text() + _DESCRIPTION.format(
        weight_bytes=weight_bytes,
        dim_count=len(graph.dimensions),
        input_count=len(graph.inputs),
        output_count=len(graph.outputs),
        rank_total=sum(tensor.rank or 0 for tensor in (*graph.inputs, *graph.outputs.values())),
        dims=_rows((name, limits.min, limits.max) for name, limits in graph.dimensions.items()),
        inputs=_tensors({tensor.name: tensor for tensor in graph.inputs}),
        outputs=_tensors(graph.outputs),
    )


def for_c(files: Mapping[str, Bytes], tag: str | None, prefix: str | None) -> dict[str, Bytes]:
    """With a prefix, no name of a file, a function, a type or a macro is that of another model's."""
    found, suffix = {name: data for name, data in files.items() if name != self_check.ENTRY}, f"_{tag}" * bool(prefix)
    if prefix is not None:
        if not re.fullmatch("[a-z][a-z0-9_]{0,39}", prefix):
            raise OptionError(
                f"--prefix takes a letter and then up to 39 letters, digits or _, in lower case, not {prefix!r}"
            )
        if not tag:
            raise OptionError("--prefix needs an artifact of a cpu target from this release; compile the model again")
        found[HEADER] = as_entry(_prefixed_header(files[HEADER].tobytes().decode(), tag, prefix).encode())
        if (name := LIBRARIES["darwin"]) in files:
            found[name] = as_entry(with_install_name(files[name].tobytes(), _prefixed_file(name, prefix)))
    if (name := LIBRARIES["win32"]) in files:  # from which `lib /def:` makes an import library
        lines = [f"LIBRARY {_prefixed_file(name, prefix)}", "EXPORTS", *(f"  ilc_{x}{suffix}" for x in _FUNCTIONS), ""]
        found["model.def"] = as_entry("\n".join(lines).encode())
    return {_prefixed_file(name, prefix): data for name, data in found.items()}


def _prefixed_file(name: str, prefix: str | None) -> str:
    if prefix is None:
        return name
    return name.replace("model.", f"{prefix}.") if "model." in name else f"{prefix}.{name}"


def _prefixed_header(header: str, tag: str, prefix: str) -> str:
    swaps = {"ilc_": f"{prefix}_", "ILC_": f"{prefix.upper()}_", "weights.bin": _prefixed_file("weights.bin", prefix)}
    # String literals hold the model's own names.
    renamed = re.sub(r'"(?:\\.|[^"\\])*"|\b(?:ilc_|ILC_|weights\.bin)', lambda x: swaps.get(x[0], x[0]), header)
    aliases = "".join(f"#define {prefix}_{name} ilc_{name}_{tag}\n" for name in _FUNCTIONS)
    return f"/* In the library, the functions have names that no other build has. */\n{aliases}\n{renamed}"
