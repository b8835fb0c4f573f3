"""`ilc verify`: checks a finished artifact again, on this machine."""

import math
import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from ilc.checking.baseline import take_baseline
from ilc.checking.verify import Verification, verify_archive
from ilc.data.feeds import read_samples
from ilc.data.items import MOST_CHECKED, Takes, evenly_spaced, items_in, tensors_of
from ilc.folders.locate import HUB, locate
from ilc.passes.ir.discontinuities import selects_sizes
from ilc.passes.onnx_io.signature import signature_of
from ilc.passes.prepost.postprocessing import Postprocess, attach, postprocessing
from ilc.pipeline.front_ends import for_artifact
from ilc.pipeline.options import check_max_error
from ilc.pipeline.prepare import frozen, read_model, step
from ilc.runtime import artifact
from ilc.runtime.errors import MachineError, MismatchError, OptionError
from ilc.runtime.processors.loading import start_processor
from ilc.runtime.runners import LoadOptions
from ilc.runtime.signature import Feeds, Signature


def _names(signature: Signature) -> list[list[str]]:
    return [[spec.name for spec in side] for side in (signature.inputs, signature.outputs)]


def _samples(path: Path, archive: artifact.Archive) -> list[Feeds]:
    signature, record = archive.signature, archive.manifest.processor or {}
    if (items := items_in(path, Takes(signature, record, cuts_sound=True))) is None:
        return read_samples(path, signature)
    processor = start_processor(archive, LoadOptions(1)) if record.keys() & {"text", "audio"} else None
    return [tensors_of([item], processor, signature) for item in evenly_spaced(items, MOST_CHECKED)]


def verify_file(
    path: Path, model: str | None, inputs: Path | None, max_error: float | None, weights: Path | None
) -> dict[str, Any]:
    check_max_error(max_error)
    archive = artifact.read(path)
    with artifact.reading(path):
        signature, options = archive.signature, archive.manifest.options
        name, sha256 = archive.manifest.source["name"], archive.manifest.source["sha256"]
    if model is None and not (path.parent / name).is_file():
        raise OptionError(f"{path} was compiled from {name}, which is not beside it. Give the model's path too.")
    checkpoint = archive.manifest.source.get("weights")
    if weights is None and checkpoint and not (weights := path.parent / checkpoint).is_file():
        raise OptionError(f"{path} was compiled with {checkpoint}, which is not beside it. Give it with --weights.")
    is_folder = model and (model.startswith(HUB) or os.path.isdir(model)) and not model.endswith(".onnx")
    folder = locate(model, archive.manifest.source.get("folder", {}).get("file", name) if is_folder else None)
    source = read_model(folder.model if folder else model or path.parent / name, weights, lambda name: None)
    with step("checking against the source", lambda name: None):
        front_end = for_artifact(source, archive)
        source = front_end.source
        graph = front_end.load(source, options["dims"], options["shapes"], options["freeze_defaults"], lambda op: None)
        if postprocess := options.get("postprocess"):
            attach(graph, processing := postprocessing(graph, Postprocess(**frozen(postprocess))))
            source = replace(source, after=processing)
        if not source.loop and _names(signature_of(graph)) != _names(signature):
            raise MismatchError(
                f"{source.name} and {path} have different inputs or outputs; it was compiled from {name}"
            )
        given = None if inputs is None else _samples(inputs, archive)
        lossy = (archive.manifest.quantization or {"scales": "imported"})["scales"] != "imported"
        if lossy and not given:  # generated inputs would give an error with no limit
            with suppress(MachineError):
                given = front_end.own_samples(archive)
        was_generated = (archive.manifest.verification or {}).get("inputs") == "generated"
        # A budget that was met on real inputs says nothing about generated ones.
        if max_error is None and (given or not lossy or was_generated):
            max_error = options["max_error"]
        baseline = take_baseline(source, graph, signature, given, is_lossy=lossy)
        if postprocess and postprocess.keys() & {"top_k", "nms"} and archive.manifest.quantization:
            reason = "rounding changes what --top-k and --nms select, so they are checked only while compiling"
            result = Verification(reason)
        else:
            result = verify_archive(archive, baseline, max_error, lossy)
        if lossy and selects_sizes(graph) and any(check.error == math.inf for check in result.outputs.values()):
            result = Verification("rounding changes the sizes of its outputs, so they are checked only while compiling")
    return result.as_json() | {"same_source": source.sha256 == sha256}
