"""Writes a model's output as a recording or a picture."""

import colorsys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ilc.data.feeds import Array
from ilc.extras import needed
from ilc.runtime.errors import OptionError, some
from ilc.runtime.files import replacing

SOUND_FORMATS = {".wav": "WAV", ".flac": "FLAC"}
PICTURE_FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG"}

# From black to white. The first that holds nearly every value, with a tenth to spare, is taken.
_RANGES = ((0.0, 1.0), (-1.0, 1.0), (0.0, 255.0))
_CHANNELS = (1, 3, 4)


def write_sound(path: Path, outputs: Mapping[str, Any], name: str | None, rate: int | None) -> str:
    """In 16 bits, which every player takes. It returns what it wrote, in words."""
    soundfile = needed("soundfile", "audio", path)
    name, samples = _choose(outputs, name, "a recording", lambda y: y.dtype.kind == "f" and _is_sound(y.squeeze()))
    if not rate:
        raise OptionError(f"nothing says at what rate to play {name!r}; give it with --sample-rate")
    samples = samples.squeeze().astype(np.float32)
    samples, peak = samples.T if samples.shape[0] == 2 else samples, max(float(np.abs(samples).max()), 1)
    with replacing(path) as file:
        soundfile.write(file, samples / peak, rate, "PCM_16", format=SOUND_FORMATS[path.suffix.lower()])
    return f"{name}: {len(samples) / rate:.2f} s at {rate} Hz" + f", divided by its peak of {peak:.3g}" * (peak > 1)


def _is_sound(y: Array) -> bool:
    return y.size > 4 and (y.ndim == 1 or (y.ndim == 2 and 2 in y.shape))


def write_picture(path: Path, outputs: Mapping[str, Any], name: str | None, limits: list[float] | None) -> str:
    pillow = needed("PIL.Image", "image", path)
    name, y = _choose(outputs, name, "one picture", lambda y: y.dtype.kind in "biuf" and _planes(y) is not None)
    planes = _planes(y)
    assert planes is not None
    if planes.shape[2] not in _CHANNELS or (planes.dtype.kind in "iu" and planes.dtype != np.uint8 and not limits):
        classes = planes.argmax(2) if planes.shape[2] > 1 else planes[..., 0]
        pixels, how = _palette()[classes % 256], "a colour for each class"
    else:
        low, high = limits or ((0, 255) if planes.dtype == np.uint8 else _range_of(planes, name))
        pixels = ((planes.astype(np.float32) - low) * (255 / (high - low))).round().clip(0, 255).astype(np.uint8)
        how = f"{low:g} as black and {high:g} as white"
    image, form = (
        pillow.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels),
        PICTURE_FORMATS[path.suffix.lower()],
    )
    if form == "JPEG" and image.mode == "RGBA":
        raise OptionError(f"{name!r} has an alpha channel, which JPEG cannot hold; name a .png file")
    with replacing(path) as file:
        image.save(file, form, quality=95)
    return f"{name}: {image.width} x {image.height}, with {how}"


def _planes(y: Array) -> Array | None:
    """[height, width, channels]"""
    if y.ndim not in (2, 3, 4) or (y.ndim == 4 and len(y) != 1):
        return None
    y = y[0] if y.ndim == 4 else y[None] if y.ndim == 2 else y
    planes = y if y.shape[2] in _CHANNELS and y.shape[0] not in _CHANNELS else y.transpose(1, 2, 0)
    return planes if min(planes.shape[:2]) > 1 else None


def _range_of(planes: Array, name: str) -> tuple[float, float]:
    least, most = np.percentile(planes.astype(np.float32), [0.5, 99.5])
    for low, high in _RANGES:
        if low - (spare := (high - low) / 10) <= least and most <= high + spare and (high == 1 or most > 16):
            return low, high
    raise OptionError(
        f"{name!r} runs from {least:.3g} to {most:.3g}; say what is black and white with --range LOW,HIGH"
    )


def _palette() -> Array:
    """Class 0 is black. Steps of the golden ratio keep neighbours' hues apart."""
    colours = [colorsys.hsv_to_rgb(n * 0.618034 % 1, 0.8, bool(n)) for n in range(256)]
    return np.array(np.multiply(colours, 255), np.uint8)


def _choose(
    outputs: Mapping[str, Any], wish: str | None, kind: str, fits: Callable[[Array], bool]
) -> tuple[str, Array]:
    arrays = {name: y for name, y in outputs.items() if isinstance(y, np.ndarray)}
    found = [(name, y) for name, y in arrays.items() if wish in (None, name) and fits(y)]
    if len(found) != 1:
        listed = some(f"{name!r} {y.dtype}{list(y.shape)}" for name, y in arrays.items())
        way_out = "Choose one with --output-name" if found else "Save them to an .npz file"
        raise OptionError(f"{'several outputs are' if found else 'no output is'} {kind}, among {listed}. {way_out}.")
    if not np.isfinite(found[0][1]).all():
        raise OptionError(f"{found[0][0]!r} holds NaN or infinity, which {kind} cannot. Save it to an .npz file.")
    return found[0]
