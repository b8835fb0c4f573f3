"""`ilc.compile`, up to the cache. The compiler is imported only on a miss, since that alone can take a second."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ilc.folders.locate import locate
from ilc.pipeline.cache import fetch, find_slots
from ilc.pipeline.options import CalibrationData, GivenInputs, GivenModel, Options, PathLike, Progress
from ilc.runtime.errors import OptionError

if TYPE_CHECKING:
    from ilc.passes.shapes.dimensions import DimOptions, ShapeOptions


@dataclass(frozen=True)
class Artifact:
    """A finished build. `manifest` is laid out in docs/artifact-format.md."""

    path: Path
    manifest: dict[str, Any] = field(repr=False)
    cached: bool = False  # it came from the cache


def compile(
    model: GivenModel,
    target: str = "cpu",
    output: PathLike | None = None,
    *,
    calibration: CalibrationData | None = None,
    calibration_method: str | None = None,
    save_statistics: PathLike | None = None,
    keep_float: str | Sequence[str] = (),
    max_error: float | None = None,
    dims: DimOptions | None = None,
    shapes: ShapeOptions | None = None,
    freeze_defaults: bool = False,
    cpu: str | Sequence[str] | None = None,
    direct: bool = False,
    tune: bool = False,
    threads: bool = False,
    gpu: str | Sequence[str] = (),
    builder: str | None = None,
    defer: bool = False,
    workspace: int | str | None = None,
    timing_cache: PathLike | None = None,
    compatibility: str | Sequence[str] = (),
    values: Mapping[str, Sequence[Any]] | None = None,
    inputs: GivenInputs | None = None,
    verify: bool = True,
    dump: PathLike | None = None,
    weights: PathLike | None = None,
    cache: PathLike | bool = True,
    preprocess: Mapping[str, Any] | None = None,
    postprocess: Mapping[str, Any] | None = None,
    tokenizer: PathLike | None = None,
    context: int | None = None,
    end_tokens: str | Sequence[str] = (),
    profiles: Sequence[DimOptions] = (),
    self_check: bool = True,
    require_verified: bool = False,
    platform: str | Sequence[str] = (),
    file: str | None = None,
    plain: bool = False,
    max_length: int | None = None,
    audio: Mapping[str, Any] | None = None,
) -> Artifact:
    """Compile an ONNX model, check the result against it, and write one artifact for `load`.

    model               an .onnx file; or a folder or "hf://OWNER/NAME[/FILE]", whose settings the arguments override
    file                which of a folder's ONNX files
    plain               take no settings from the folder
    output              defaults to `<stem>.<target>.ilc` in the working folder
    calibration         real inputs: a file, a folder, an iterable of texts or of feeds, or saved statistics
    calibration_method  "least-error" (the default), "percentile" or "max"
    save_statistics     a file that gets the calibration's statistics, for other targets
    keep_float          patterns for the names of nodes that must stay in float32
    max_error           the largest relative L2 error that an output may have
    dims                for a dynamic dimension, (min, typical, max), or one size to fix it
    shapes              for an input, its one shape
    freeze_defaults     treat the inputs that have default values as constants
    cpu                 instruction sets for the cpu targets; by default, this machine's best and a common one
    platform            systems for the cpu targets, such as "macos-arm64"; by default, this one
    direct              for the cpu and wasm targets, compute every convolution without Winograd's algorithm
    tune                for the cpu targets, time tiles and algorithms on this machine, and keep the fastest
    threads             for the wasm targets, add a second module that can use several threads
    gpu                 for the trt targets, the compute capabilities to build for, such as "sm89"
    builder             "tensorrt" or "tensorrt-rtx"; by default, the first that can build here
    defer               store the finished graph, and leave the engine to `ilc build`
    workspace           the most scratch memory that a kernel may use: bytes, or a size such as "2GB"
    timing_cache        a file that keeps TensorRT's timings from one build to the next
    compatibility       "version", and one of "same-capability" and "ampere-plus"
    values              for an input whose values decide shapes, their (min, typical, max)
    profiles            further optimization profiles, each a dict like `dims` with ranges inside those
    require_verified    raise an error where the artifact would be written as "not verified"
    self_check          for code that cannot run here, store an input that every load runs to check the answer
    inputs              what to check on: a file, {name: array}, or several of those dicts
    dump                a folder that gets the graph after each pass
    weights             a safetensors file, whose tensors replace the initializers of the same names
    cache               the folder of the build cache, or False for none
    preprocess          to take uint8 photos: a dict of resize, crop, interpolation, scale, mean, std, bgr and input
    postprocess         a dict of top_k, labels, softmax, sigmoid and keep_output; of mean_pool or pooling, and
                        normalize; of skip_padding;
                        or of nms, boxes, min_score, max_per_class and labels
    audio               to take sound: a dict of features and sample_rate, and for "log-mel" mels, fft, hop and seconds
    tokenizer           a tokenizer.json, with which an encoder takes text and a decoder generates it
    max_length          the most tokens of a text that an encoder reads
    context             the most tokens in a decoder's text; by default as many as the model takes, up to 4,096
    end_tokens          the tokens that end a text; by default the usual ones that the tokenizer has
    """
    folder = locate(model, file)
    options = Options(
        target=target,
        output=output,
        calibration=calibration,
        calibration_method=calibration_method,
        save_statistics=save_statistics,
        keep_float=[keep_float] if isinstance(keep_float, str) else keep_float,
        max_error=max_error,
        dims=dims or {},
        shapes=shapes or {},
        freeze_defaults=freeze_defaults,
        for_target={
            "cpu": cpu,
            "platform": platform,
            "direct": direct,
            "tune": tune,
            "threads": threads,
            "gpu": gpu,
            "builder": builder,
            "defer": defer,
            "workspace": workspace,
            "timing_cache": timing_cache,
            "compatibility": compatibility,
            "values": values,
            "profile": profiles,
        },
        inputs=inputs,
        verify=verify,
        require_verified=require_verified,
        self_check=self_check,
        dump=dump,
        weights=weights,
        cache=cache,
        preprocess=preprocess,
        postprocess=postprocess,
        tokenizer=tokenizer,
        context=context,
        end_tokens=[end_tokens] if isinstance(end_tokens, str) else end_tokens,
        max_length=max_length,
        audio=audio,
        folder=folder,
        plain=plain,
    )
    return build(folder.model if folder else model, [options], lambda name: None)[0]


def build(
    model: GivenModel, requests: Sequence[Options], progress: Progress, optional: Collection[str] = ()
) -> list[Artifact]:
    """The requests differ only in their targets and outputs. `optional` names options that no target need take."""
    paths = [Path(options.output or f"{_stem(model, options)}.{options.target}.ilc") for options in requests]
    for path, options in zip(paths, requests, strict=True):
        options.check_outputs(path, model)
    progress("looking in the cache")
    slots = find_slots(requests, is_lenient=len(requests) > 1 or bool(optional))
    found = fetch(model, requests[0].weights, slots, paths)
    built = [manifest and Artifact(path, manifest, cached=True) for path, manifest in zip(paths, found, strict=True)]
    if not all(built):
        from ilc.pipeline.driver import compile_each

        missing = {number: (paths[number], slots[number]) for number, each in enumerate(built) if not each}
        for number, manifest in compile_each(model, requests, optional, missing, progress):
            built[number] = Artifact(paths[number], manifest)
    return [each for each in built if each]


def _stem(model: GivenModel, options: Options) -> str:
    return (
        options.folder.stem if options.folder else Path(model).stem if isinstance(model, str | os.PathLike) else "model"
    )


def for_each_target(model: Path, names: Sequence[str], options: Options) -> list[Options]:
    names, given = list(dict.fromkeys(names)), Path(options.output) if options.output else None

    def output(target: str) -> Path | None:
        if not given or "{target}" in str(given):
            return Path(str(given).replace("{target}", target)) if given else None
        if given.is_file() or (given.suffix and not given.is_dir()):
            if names[1:]:
                raise OptionError(f"several targets cannot all write {given}; give a folder, or a name with {{target}}")
            return given
        return given / f"{_stem(model, options)}.{target}.ilc"

    dumps = [Path(options.dump, name) if options.dump and names[1:] else options.dump for name in names]
    return [
        replace(options, target=name, output=output(name), dump=dump) for name, dump in zip(names, dumps, strict=True)
    ]
