"""Outputs that name classes. Generated code gives numbers, and the names are put to them here."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from .runners import Call
from .signature import Feeds, TensorSpec

# By output: its `names`, and its `form`. "text" is a tensor of positions among them; "maps" has a column for each.
Labels = Mapping[str, Mapping[str, Any]]


@cache
def _maps_maker(count: int) -> Callable[..., list[dict[Any, float]]]:
    """A function of the rows and the names. It has a dict display, which is four times as fast as dict(zip(...))."""
    keys, values, items = (", ".join(map(form.format, range(count))) for form in ("k{0}", "v{0}", "k{0}: v{0}"))
    return eval(f"lambda rows, {keys}: [{{{items}}} for [{values}] in rows]")  # type: ignore[no-any-return]


def labelled(call: Call, labels: Labels) -> Call:
    tables = {name: np.array(each["names"], object) for name, each in labels.items()}

    def with_names(feeds: Feeds) -> dict[str, Any]:
        outputs = call(feeds)
        for name, each in labels.items():
            if each["form"] == "text":
                outputs[name] = tables[name][outputs[name]]
            else:
                columns = np.atleast_2d(outputs[name]).T.tolist()
                outputs[name] = _maps_maker(len(columns))(zip(*columns, strict=True), *each["names"])
        return outputs

    return with_names if labels else call


def labelled_spec(spec: TensorSpec, labels: Labels) -> TensorSpec:
    if spec.name not in labels:
        return spec
    return (
        replace(spec, dtype="object")
        if labels[spec.name]["form"] == "text"
        else replace(spec, dtype="sequence", shape=None)
    )
