"""Batch inference on Ray Data."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ilc.data.feeds import conform_feeds
from ilc.pipeline.options import PathLike
from ilc.runtime.batching.independence import find_joiner
from ilc.runtime.batching.rows import Joiner, Outputs
from ilc.runtime.errors import InputError, UnsupportedError
from ilc.runtime.model import Model
from ilc.runtime.signature import TensorSpec, read_signature
from ilc.serving.cluster.connection import assigned_threads, ship

Columns = Mapping[str, Any]

_MOST_ROWS = 1024


def predictor(path: PathLike) -> type:
    """A class for `Dataset.map_batches`, which adds a column for each output of this artifact.

    Inputs come from the columns of their names. Each worker loads the model once, with a thread for each of its CPUs.
    """
    shipped = ship(Path(path))

    class Predictor(Rows):
        def __init__(self) -> None:
            super().__init__(shipped.load(assigned_threads()))

    return Predictor


class Rows:
    """Runs the rows of a table: those of equal shapes together, if the model allows it, and otherwise one by one."""

    def __init__(self, model: Model) -> None:
        self._model, self._signature = model, read_signature(model.manifest)
        self._joiner: Joiner | None = None
        with suppress(UnsupportedError):
            self._joiner = find_joiner(model, _MOST_ROWS)

    def __call__(self, batch: Columns) -> dict[str, Any]:
        specs = [spec for spec in self._model.inputs if spec.name in batch or not spec.optional]
        if missing := [spec.name for spec in specs if spec.name not in batch]:
            raise InputError(f"the dataset has no column for input {missing[0]!r}; it has {list(batch)}")
        cells = [list(map(partial(_as_array, spec.name), batch[spec.name])) for spec in specs]
        rows = [dict(zip((spec.name for spec in specs), each, strict=True)) for each in zip(*cells, strict=True)]
        requests = [conform_feeds(row, self._signature) for row in rows]
        results: dict[int, Outputs] = {}
        for group in self._groups(requests):
            own = [requests[number] for number in group]
            found = self._joiner.run(own) if self._joiner else map(self._model.run, own)
            for number, outputs in zip(group, found, strict=True):
                gained_an_axis = any(x.ndim > rows[number][name].ndim for name, x in requests[number].items())
                results[number] = {
                    n: y[0] if gained_an_axis and np.shape(y)[:1] == (1,) else y for n, y in outputs.items()
                }
        ordered = [results[number] for number in range(len(rows))]
        return {
            **batch,
            **{spec.name: _as_column(spec, [y[spec.name] for y in ordered]) for spec in self._model.outputs},
        }

    def _groups(self, requests: list[Outputs]) -> Iterator[list[int]]:
        joiner, kinds = self._joiner, defaultdict(list)
        for number, feeds in enumerate(requests):
            kinds[joiner.kind_of(feeds) if joiner and joiner.rows_of(feeds) == 1 else number].append(number)
        most = joiner.most if joiner else 1
        return (each[start : start + most] for each in kinds.values() for start in range(0, len(each), most))


def _as_array(column: str, cell: Any) -> Any:
    """Parquet's nested lists arrive as arrays of arrays."""
    if cell is None:
        raise InputError(f"the column {column!r} holds a null; filter those rows out first")
    try:
        array = np.asarray(cell)
        return np.array([_as_array(column, x) for x in array]) if array.dtype == object and array.ndim else array
    except ValueError as error:
        raise InputError(f"a row of the column {column!r} holds lists of different lengths; pad them") from error


def _as_column(spec: TensorSpec, values: list[Any]) -> Any:
    is_regular = spec.is_tensor and len({np.shape(value) for value in values}) < 2
    return np.array(values, spec.numpy_type) if is_regular else values
