"""From a mono recording to what an audio model takes. Each step is a model by itself, with no batch axis."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto

from ilc.passes.ir.graph import Array
from ilc.passes.prepost.writer import Writer
from ilc.runtime.processors import AUDIO, FEATURES, RESAMPLE, SAMPLE_RATE
from ilc.runtime.processors.audio import LEAST_RATE, MOST_RATE

_FLOAT = TensorProto.FLOAT
# A sinc with this many zeros on each side, under a Blackman window. Its stop band, 74 dB down, starts at the lower
# Nyquist frequency, and it is flat up to 0.89 of that.
_ZEROS, _CUTOFF = 48, 0.945
# Outputs in one period of the filter. Fewer would make a narrow GEMM, and more a large matrix.
_PERIODS = range(64, 1025)


@dataclass(frozen=True)
class Audio:
    features: str  # a key of FEATURE_MAKERS, or "waveform" for the samples as they are
    sample_rate: int = 16000
    mels: int = 80
    fft: int = 400
    hop: int = 160
    seconds: int = 30  # that a log-mel spectrogram is padded to

    @property
    def frames(self) -> int:
        return self.seconds * self.sample_rate // self.hop


def resampling(target: int) -> onnx.ModelProto:
    """Polyphase, as one GEMM. The filter is computed in each call, so one program takes every rate."""
    w = Writer("resample")
    x, rate = w.input(np.float32, ["samples"], AUDIO), w.Clip(w.input(np.int64, [], SAMPLE_RATE), LEAST_RATE, MOST_RATE)
    # `down` inputs make `up` outputs: exactly for the usual rates, and for any other at the nearest such ratio.
    periods = np.array([n for n in _PERIODS if target % n == 0] or _PERIODS)
    inputs = w.Div(w.Add(w.Mul(rate, periods), target // 2), target)
    best = w.ArgMin(w.Div(_floats(w, w.Abs(w.Sub(w.Mul(inputs, target), w.Mul(rate, periods)))), periods * 1.0))
    up, down = w.Gather(periods, best), w.Gather(inputs, best)

    band = w.Mul(w.Min(w.Div(_floats(w, up), _floats(w, down)), 1.0), _CUTOFF)
    reach = w.Cast(w.Ceil(w.Div(float(_ZEROS), band)), to=TensorProto.INT64)
    taps = _counting(w, w.Add(down, w.Mul(reach, 2)))
    # In whole 1 / up of an input, so that they are exact.
    gaps = w.Sub(w.Unsqueeze(w.Mul(w.Sub(taps, reach), up), [1]), w.Mul(_counting(w, up), down))
    angle = w.Mul(_floats(w, gaps), w.Div(w.Mul(band, math.pi), _floats(w, up)))
    cosine = w.Cos(w.Min(w.Div(w.Abs(angle), float(_ZEROS)), math.pi))
    window = w.Add(w.Mul(w.Add(w.Mul(cosine, 0.16), 0.5), cosine), 0.34)
    weights = w.Mul(w.Mul(w.Where(w.Equal(gaps, 0), 1.0, w.Div(w.Sin(angle), angle)), window), band)

    starts = w.Mul(_counting(w, _divided_up(w, w.Shape(x), down)), down)
    padded = w.Pad(x, w.Concat(reach, w.Add(reach, down), axis=0))
    frames = w.Gather(padded, w.Add(w.Unsqueeze(starts, [1]), taps))
    y = w.Slice(w.Reshape(w.MatMul(frames, weights), [-1]), [0], _divided_up(w, w.Mul(w.Shape(x), up), down))
    return w.alone(RESAMPLE, y)


def _floats(w: Writer, x: str) -> Any:
    return w.Cast(x, to=_FLOAT)


def _counting(w: Writer, count: str) -> Any:
    return w.Range(0, w.Squeeze(count, [0]), 1)


def _divided_up(w: Writer, x: str, divisor: str) -> Any:
    return w.Div(w.Add(x, w.Sub(divisor, 1)), divisor)


def _normalized(audio: Audio) -> onnx.ModelProto:
    """To a mean of 0 and a variance of 1, as wav2vec2 takes it."""
    w = Writer("features")
    x = w.input(np.float32, ["samples"], AUDIO)
    centred = w.Sub(x, w.ReduceMean(x))
    return w.alone(FEATURES, w.Div(centred, w.Sqrt(w.Add(w.ReduceMean(w.Mul(centred, centred)), 1e-7))))


def _log_mel(audio: Audio) -> onnx.ModelProto:
    """[mels, frames], as Whisper takes it."""
    w, length, half = Writer("features"), audio.seconds * audio.sample_rate, audio.fft // 2
    x = w.input(np.float32, ["samples"], AUDIO)
    x = w.Reshape(w.Pad(x, w.Concat([0], w.Sub([length], w.Shape(x)), axis=0)), [length])
    # Frames are centred on their hops, so the ends are mirrored. The last frame is left out.
    after = max((length // audio.hop - 1) * audio.hop + audio.fft - half - length, 0)
    x = w.Concat(w.Slice(x, [half], [0], [0], [-1]), x, w.Slice(x, [-2], [-2 - after], [0], [-1]), axis=0)
    bins = w.STFT(w.Reshape(x, [1, -1, 1]), audio.hop, np.hanning(audio.fft + 1)[:-1], audio.fft)
    real, imaginary = (w.Gather(w.Slice(bins, [0], [length // audio.hop], [1]), part, axis=3) for part in (0, 1))
    mels = w.MatMul(w.Squeeze(w.Add(w.Mul(real, real), w.Mul(imaginary, imaginary)), [0]), _mel_filters(audio))
    bels = w.Mul(w.Log(w.Max(mels, 1e-10)), 1 / math.log(10))
    bels = w.Max(bels, w.Sub(w.ReduceMax(bels), 8.0))
    return w.alone(FEATURES, w.Transpose(w.Div(w.Add(bels, 4.0), 4.0), perm=[1, 0]))


def _mel_filters(audio: Audio) -> Array:
    """[bins, mels]: triangles of equal area up to 8 kHz. Slaney's scale is linear to 1 kHz, and then logarithmic."""
    knee, step = 15, math.log(6.4) / 27
    mels = np.linspace(0, knee + math.log(8) / step, audio.mels + 2)
    edges = 1000 * np.where(mels < knee, mels / knee, np.exp((mels - knee) * step))
    low, middle, high = edges[:-2], edges[1:-1], edges[2:]
    hertz = np.linspace(0, audio.sample_rate // 2, audio.fft // 2 + 1)[:, None]
    triangles = np.minimum((hertz - low) / (middle - low), (high - hertz) / (high - middle)).clip(0)
    return np.asarray(triangles * 2 / (high - low))


FEATURE_MAKERS: dict[str, Callable[[Audio], onnx.ModelProto]] = {"normalized": _normalized, "log-mel": _log_mel}
