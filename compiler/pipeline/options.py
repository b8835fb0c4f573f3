"""The options of a build, checked before any work is done."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ilc.folders.locate import Folder
from ilc.processors import options as prepost_options
from ilc.runtime.errors import OptionError, check_number
from ilc.runtime.signature import Feeds

if TYPE_CHECKING:
    import onnx

    from ilc.passes.shapes.dimensions import DimOptions, ShapeOptions

RANGE_METHODS = ("least-error", "percentile", "max")

PathLike = str | os.PathLike[str]
GivenModel: TypeAlias = "PathLike | onnx.ModelProto"
GivenInputs = PathLike | Feeds | Iterable[Feeds]
CalibrationData = PathLike | Feeds | Iterable[Feeds | NDArray[Any] | str]
Progress = Callable[[str], None]

_TYPES: list[tuple[tuple[str, ...], Any, str]] = [
    (("target",), str, "a name"),
    (("output", "dump", "save_statistics", "weights", "tokenizer"), str | os.PathLike | None, "a path"),
    (("cache",), str | os.PathLike | bool, "a folder, True or False"),
    (("dims", "shapes"), Mapping, "a dict"),
    (("context",), int | None, "a number of tokens"),
    (("end_tokens",), list | tuple, "a list of tokens"),
    (("keep_float",), list | tuple, "a list of patterns"),
]


@dataclass(frozen=True)
class Options:
    """The arguments of `ilc.compile`."""

    target: str
    output: PathLike | None = None
    calibration: CalibrationData | None = None
    calibration_method: str | None = None
    save_statistics: PathLike | None = None
    keep_float: Sequence[str] = ()
    max_error: float | None = None
    dims: DimOptions = field(default_factory=dict)
    shapes: ShapeOptions = field(default_factory=dict)
    freeze_defaults: bool = False
    for_target: Mapping[str, Any] = field(default_factory=dict)  # each target checks its own
    inputs: GivenInputs | None = None
    verify: bool = True
    require_verified: bool = False
    self_check: bool = True
    dump: PathLike | None = None
    weights: PathLike | None = None
    cache: PathLike | bool = True
    preprocess: Mapping[str, Any] | None = None
    postprocess: Mapping[str, Any] | None = None
    audio: Mapping[str, Any] | None = None
    tokenizer: PathLike | None = None
    max_length: int | None = None
    context: int | None = None
    end_tokens: Sequence[str] = ()
    folder: Folder | None = None  # until its settings have joined these
    plain: bool = False  # they never do

    def __post_init__(self) -> None:
        is_whole = not self.folder or self.plain
        for stage in prepost_options.STAGES:
            object.__setattr__(self, stage, prepost_options.checked(stage, getattr(self, stage), is_whole))
        if self.max_length is not None:
            check_number("--max-length", self.max_length, Integral, 1)
        check_max_error(self.max_error)
        for names, kind, description in _TYPES:
            for name in names:
                if not isinstance(getattr(self, name), kind):
                    raise OptionError(f"{name} must be {description}, not {getattr(self, name)!r}")
        if not all(isinstance(pattern, str) and pattern for pattern in self.keep_float):
            raise OptionError(f"keep_float must be a list of patterns, not {self.keep_float!r}")
        if self.calibration_method not in (None, *RANGE_METHODS):
            raise OptionError(
                f"there is no calibration method {self.calibration_method!r}; choose from {', '.join(RANGE_METHODS)}"
            )
        if self.calibration is None and (self.calibration_method or self.save_statistics):
            raise OptionError("--calib-method and --save-stats need samples; give them with --calib")
        if self.max_error is not None and not self.verify:
            raise OptionError("--max-error cannot be enforced with --no-verify; drop one of them")
        if self.require_verified and not self.verify:
            raise OptionError("--require-verified cannot be met with --no-verify; drop one of them")
        if is_whole and self.tokenizer is None and (self.context is not None or self.end_tokens):
            raise OptionError("--context and --end-token are for decoders; give --tokenizer too")
        if is_whole and self.tokenizer is None and self.max_length:
            raise OptionError("--max-length is for encoders that take text; give --tokenizer too")

    @property
    def asks_to_quantize(self) -> bool:
        return bool(self.calibration_method or self.save_statistics or self.keep_float)

    def check_outputs(self, output: Path, model: GivenModel, data_files: Iterable[Path] = ()) -> None:
        """Before the slow steps, so that a slip costs no time and no file."""
        others: list[tuple[object, str]] = [(path, "the model's external data") for path in data_files]
        others += [
            (model, "the model itself"),
            (self.calibration, "the calibration data"),
            (self.inputs, "the inputs"),
            (self.weights, "the weights"),
            (self.tokenizer, "the tokenizer"),
        ]
        others += (
            [(each.path, "one of the model's files") for each in self.folder.beside.values()] if self.folder else []
        )
        taken = {os.path.realpath(path): role for path, role in others if isinstance(path, str | os.PathLike)}
        for path in map(Path, filter(None, (output, self.save_statistics, self.for_target.get("timing_cache")))):
            if os.path.isdir(path):
                raise OptionError(f"the output {path} is a folder; give the name of a file")
            if role := taken.get(os.path.realpath(path)):
                raise OptionError(f"the output {path} is {role}; give another name")
            taken[os.path.realpath(path)] = "another output too"

    def recorded(self) -> dict[str, Any]:
        """The options that shape the artifact, as plain JSON values."""
        return {
            "dims": {name: np.ravel(sizes).tolist() for name, sizes in self.dims.items()},
            "shapes": {name: np.ravel(sizes).tolist() for name, sizes in self.shapes.items()},
            "freeze_defaults": bool(self.freeze_defaults),
            "keep_float": list(self.keep_float),
            "max_error": None if self.max_error is None else float(self.max_error),
            "preprocess": self.preprocess,
            "postprocess": self.postprocess,
            **{name: value for name in ("audio", "max_length") if (value := getattr(self, name))},
            **({} if self.self_check else {"self_check": False}),
        } | ({"context": self.context, "end_tokens": list(self.end_tokens)} if self.tokenizer else {})


def given_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Without those that were left at their defaults."""

    def is_default(value: object) -> bool:
        return value is None or value is False or (isinstance(value, dict | list | tuple) and not value)

    return {name: value for name, value in options.items() if not is_default(value)}


def check_max_error(value: object) -> None:
    if value is not None and not (isinstance(value, Real) and 0 <= float(value) < float("inf")):
        raise OptionError(f"the largest error must be a number, 0 or more, not {value!r}")
