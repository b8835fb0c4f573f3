"""Decodes photos, recordings and text files as people have them."""

import io
import json
import re
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from ilc.data.feeds import Array
from ilc.extras import needed
from ilc.runtime.errors import InputError

PHOTOS = (".avif", ".bmp", ".gif", ".heic", ".jfif", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp")
SOUNDS = (".aif", ".aiff", ".flac", ".m4a", ".mp3", ".oga", ".ogg", ".opus", ".wav")
TEXTS = (".text", ".tsv", ".txt")

# Pillow would hand some of its other formats to outside programs.
_FORMATS = ("AVIF", "BMP", "GIF", "JPEG", "PNG", "TIFF", "WEBP")
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_MOST_TEXT_BYTES = 1 << 26
# A program that writes a WAV file into a pipe cannot go back to fill in its length, and puts about this.
_UNKNOWN_LENGTH = 0x7FFF0000
_UNKNOWN_FRAMES = 2**63 - 1  # what libsndfile gives for such a FLAC file, which it cannot read


def read_photo(path: Path, channels: int) -> Array:
    """[height, width, channels] of uint8, the right way up. What is transparent lies on white."""
    pillow, operations = needed("PIL.Image", "image", path), needed("PIL.ImageOps", "image", path)
    pillow.init()
    try:
        with warnings.catch_warnings(action="ignore"):  # of damaged metadata, which leaves the pixels whole
            warnings.simplefilter("error", pillow.DecompressionBombWarning)
            with pillow.open(path, formats=[name for name in _FORMATS if name in pillow.OPEN]) as file:
                image = operations.exif_transpose(file)
    except (pillow.DecompressionBombError, pillow.DecompressionBombWarning) as error:
        raise InputError(f"{path} has over {pillow.MAX_IMAGE_PIXELS // 10**6} megapixels; shrink it") from error
    except pillow.UnidentifiedImageError as error:
        raise InputError(f"{path} is damaged, or is not one of {', '.join(_FORMATS)}; save it as JPEG") from error
    except (EOFError, OSError, SyntaxError, ValueError) as error:
        raise _unreadable(path, error) from error
    if image.mode.startswith("I;16"):  # which Pillow would clip
        image = pillow.fromarray((np.asarray(image) / 257).round().astype(np.uint8))
    elif image.mode in ("F", "I"):
        raise InputError(f"{path} has 32-bit pixels, whose range is not known; save it with 8 or 16 bits")
    if image.has_transparency_data and channels < 4:
        image = pillow.alpha_composite(pillow.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.asarray(image.convert(_MODES[channels])).reshape(image.height, image.width, channels)


def read_sound(path: Path, most_seconds: float, contents: bytes | None = None) -> tuple[Array, int, float]:
    """[samples, channels] of no more than `most_seconds`, their rate, and the seconds in the whole file.

    With `contents`, the path only names them.
    """
    soundfile = needed("soundfile", "audio", path)
    try:
        with path.open("rb") if contents is None else io.BytesIO(contents) as raw, soundfile.SoundFile(raw) as file:
            # libsndfile reads what there is of a short file, and says so only in its log.
            claimed = re.search(r"(?:data|SSND) : (\d+) \(should be (\d+)\)", file.extra_info)
            if claimed and int(claimed[2]) < int(claimed[1]) < _UNKNOWN_LENGTH:
                raise ValueError(f"it has {claimed[2]} of its {claimed[1]} bytes of sound")
            if file.frames == _UNKNOWN_FRAMES:
                raise InputError(f"{path} has no length in its header, as when it is written to a pipe; convert it")
            wanted = min(file.frames, int(most_seconds * file.samplerate))
            if len(samples := file.read(wanted, "float32", always_2d=True)) < wanted and file.format != "MP3":
                raise ValueError(f"it has {len(samples)} of its {file.frames} samples")
            return samples, file.samplerate, file.frames / file.samplerate
    except soundfile.LibsndfileError as error:
        cause = error.error_string.rstrip(".")
        raise InputError(f"{path} is damaged, or is not WAV, FLAC, Ogg or MP3 ({cause}); convert it") from error
    except (OSError, ValueError) as error:
        raise _unreadable(path, error) from error


def read_lines(path: Path) -> dict[int, str]:
    """By their numbers, without those that are blank."""
    try:
        with path.open("rb") as file:
            data = file.read(_MOST_TEXT_BYTES + 1)
        if len(data) > _MOST_TEXT_BYTES:
            raise InputError(f"{path} is over {_MOST_TEXT_BYTES >> 20} MiB; split it, or take some of its lines")
        text = data.decode(json.detect_encoding(data))
    except OSError as error:
        raise _unreadable(path, error) from error
    except UnicodeError as error:
        raise InputError(f"{path} is not in UTF-8 or UTF-16 ({error}); save it as UTF-8") from error
    if "\0" in text:
        raise InputError(f"{path} holds NUL bytes, so it is not text; save it as UTF-8")
    # Files that were joined have a byte order mark in the middle, and DOS ended a file with Ctrl-Z.
    lines = (line.lstrip("\ufeff") for line in re.split("\r\n|\r|\n", text.removesuffix("\x1a")))
    return {number: line for number, line in enumerate(lines, 1) if line.strip()}


def _unreadable(path: Path, error: Any) -> InputError:
    if cause := getattr(error, "strerror", None):
        return InputError(f"cannot read {path}: {cause}")
    return InputError(f"{path} is damaged or cut short ({error}); copy it again")
