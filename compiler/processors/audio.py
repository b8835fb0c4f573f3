"""An audio model's record, and the programs that compute its features."""

from collections.abc import Callable, Mapping
from functools import cache

import numpy as np
import onnx

from ilc.passes.onnx_io.session import open_session
from ilc.passes.onnx_io.source import read_source
from ilc.passes.prepost.audio import FEATURE_MAKERS, Audio, resampling
from ilc.pipeline.job import Job
from ilc.pipeline.options import Options
from ilc.pipeline.programs import build_alone
from ilc.runtime.artifact import Archive
from ilc.runtime.errors import OptionError
from ilc.runtime.manifest import Json
from ilc.runtime.processors import AUDIO, FEATURES, RESAMPLE, SAMPLE_RATE
from ilc.runtime.processors.rows import limits_of
from ilc.runtime.runners import Call
from ilc.runtime.signature import Feeds, Signature
from ilc.targets.registry import find_target

# wav2vec2's first layer alone then takes 4 GB.
_MOST_SECONDS = 600
# What runs the programs, by the model's runtime, so that they need no further package. Any other has `cpu`.
_TARGETS = {"wasmtime": "wasm", "onnxruntime": "ort-cpu", "onnxruntime-cuda": "ort-cpu"}
_CHECKED_RATES = (8000, 22050, 44100, 48000, 44056)


def audio_record(audio: Audio, signature: Signature) -> Json:
    is_spectrogram = audio.features == "log-mel"
    shape = (audio.mels, audio.frames) if is_spectrogram else ()
    required = [spec for spec in signature.inputs if not spec.optional]
    masks = [spec.name for spec in required if spec.name == "attention_mask" and not is_spectrogram]
    first, *others = [spec for spec in required if spec.name not in masks] or required
    fits = not others and "float" in first.dtype and len(first.shape or ()) == 2 + is_spectrogram
    limits = (limits_of(signature, first.name, axis) for axis in (1, 2))
    if not (fits and all(each.min <= size <= each.max for size, each in zip(shape, limits, strict=False))):
        wanted = f"[batch, {', '.join(map(str, shape)) or 'samples'}]"
        found = ", ".join(f"{spec.name!r} {spec.type_text}" for spec in required)
        raise OptionError(f"--audio {audio.features} needs one input of floats of {wanted}, and the model has {found}")
    longest = min(limits_of(signature, first.name, 1).max / audio.sample_rate, _MOST_SECONDS)
    return {
        "input": first.name,
        "mask": next(iter(masks), None),
        "sample_rate": audio.sample_rate,
        "most_seconds": audio.seconds if is_spectrogram else longest,
        "programs": list(_models(audio)),
    }


def _models(audio: Audio) -> dict[str, onnx.ModelProto]:
    features = {FEATURES: FEATURE_MAKERS[audio.features](audio)} if audio.features in FEATURE_MAKERS else {}
    return {RESAMPLE: resampling(audio.sample_rate), **features}


def on_onnx_runtime(audio: Audio) -> Callable[[str], Call]:
    """For calibration, which comes before the programs are built."""
    return cache(lambda name: open_session(_models(audio)[name].SerializeToString(), optimize=False, threads=1))


def build_programs(audio: Audio, job: Job) -> dict[str, Archive]:
    """Each goes through the whole pipeline in float32, and so is held to its own graph."""
    target = find_target(_TARGETS.get(job.target.runtime, "cpu"))
    settings = {**job.settings, "tune": False} if job.target.runtime == target.runtime else target.settings({})
    noise = np.random.default_rng(0).uniform(-1, 1, audio.sample_rate).astype(np.float32)
    samples: Mapping[str, list[Feeds]] = {
        RESAMPLE: [{AUDIO: noise[:5003], SAMPLE_RATE: np.array(rate)} for rate in _CHECKED_RATES],
        FEATURES: [{AUDIO: noise}, {AUDIO: noise[:777] / 100}],
    }

    def build(name: str, model: onnx.ModelProto) -> Archive:
        own = job.options
        options = Options(target.name, inputs=samples[name], verify=own.verify, self_check=own.self_check)
        return build_alone(job, name, read_source(model), target, settings, options)

    return {name: build(name, model) for name, model in _models(audio).items()}
