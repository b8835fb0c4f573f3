"""The photos, recordings or lines of text at a path, each as what `Model.run` takes."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import cycle
from pathlib import Path

import numpy as np

from ilc.data import media
from ilc.data.feeds import visible_files
from ilc.runtime.errors import InputError
from ilc.runtime.manifest import Json
from ilc.runtime.processors import AUDIO, HOW_TO_TAKE, SAMPLE_RATE, TEXT, TEXT_PAIR, Processor
from ilc.runtime.processors.audio import check_duration
from ilc.runtime.processors.rows import limits_of
from ilc.runtime.signature import Feeds, Signature, TensorSpec, check_feeds

# Each costs a run of the source model, and more would hardly move a scale.
MOST_CALIBRATING, MOST_CHECKED = 512, 32
_CALIBRATING_SECONDS = 30
_KINDS = {
    "photos": (media.PHOTOS, "Compile the model from its folder, or with --image and its --mean and --std"),
    "sound": (media.SOUNDS, HOW_TO_TAKE[AUDIO]),
    "text": (media.TEXTS, HOW_TO_TAKE[TEXT]),
}


@dataclass(frozen=True)
class Item:
    name: str
    read: Callable[[], Feeds]
    file: Path | None = None  # if it is the whole of one


@dataclass(frozen=True)
class Takes:
    signature: Signature
    processor: Json
    cuts_sound: bool = False  # the start of a long recording will do

    @property
    def photo(self) -> TensorSpec | None:
        fitting = (x for x in self.signature.inputs if x.dtype == "uint8" and (x.shape or ())[3:] in ((1,), (3,), (4,)))
        return next(fitting, None)

    @property
    def kind(self) -> str | None:
        has_text = self.processor.keys() & {"text", "ids"}
        return "text" if has_text else "sound" if "audio" in self.processor else "photos" if self.photo else None


def items_in(path: Path, takes: Takes) -> list[Item] | None:
    """None if it holds arrays. Of a folder's other files, only those of the model's kind count."""
    files = visible_files(path) if path.is_dir() else [path]
    found = {kind: [x for x in files if x.suffix.lower() in known] for kind, (known, _) in _KINDS.items()}
    suffixes = [file.suffix.lower() for file in files]
    # An .npy file among photos or recordings holds their labels.
    allowed = len(found[takes.kind]) if takes.kind in ("photos", "sound") else 0
    if ".npz" in suffixes or suffixes.count(".npy") > allowed or not any(found.values()):
        if takes.kind and path.is_file() and not _starts_as_arrays(path):
            raise InputError(f"{path} is not named as {takes.kind} is: {', '.join(_KINDS[takes.kind][0])}, or .npz")
        return None
    if not (own := found.get(takes.kind or "")):
        kind = max(found, key=lambda kind: len(found[kind]))
        takes_what = f"takes {takes.kind}" if takes.kind else f"takes only arrays. {_KINDS[kind][1]}"
        raise InputError(f"{path} holds {kind}, and the model {takes_what}.")
    if takes.kind != "text":
        return [
            Item(str(file), partial(_photo if takes.kind == "photos" else _sound, file, takes), file) for file in own
        ]
    if not (items := [item for file in own for item in _lines(file, takes)]):
        raise InputError(f"{path} holds no text")
    return items


def evenly_spaced(items: list[Item], most: int) -> list[Item]:
    """Data often comes sorted."""
    return [items[n * len(items) // most] for n in range(most)] if len(items) > most else items


def _starts_as_arrays(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return file.read(6).startswith((b"PK", b"\x93NUMPY"))
    except OSError:
        return True  # their reader says why


def _photo(path: Path, takes: Takes) -> Feeds:
    spec = takes.photo
    assert spec and spec.shape
    photo, count = media.read_photo(path, int(spec.shape[3] or 0)), limits_of(takes.signature, spec.name, 0).min
    return {spec.name: np.repeat(photo[None], count, 0) if count > 1 else photo[None]}


def _sound(path: Path, takes: Takes) -> Feeds:
    record = takes.processor["audio"]
    most = min(record["most_seconds"], _CALIBRATING_SECONDS) if takes.cuts_sound else record["most_seconds"]
    samples, rate, seconds = media.read_sound(path, most)
    with naming(path):
        check_duration(record, 0 if takes.cuts_sound else seconds)
    return {AUDIO: samples.mean(1) if samples.shape[1] > 2 else samples, SAMPLE_RATE: rate}


def _lines(path: Path, takes: Takes) -> list[Item]:
    lines = media.read_lines(path)
    if "ids" in takes.processor:
        return [
            Item(f"{path}, line {n}", partial(id_feeds, line, takes, f"{path}, line {n}")) for n, line in lines.items()
        ]
    cells = {n: [_unquoted(cell.strip()) for cell in line.strip().split("\t")] for n, line in lines.items()}
    if path.suffix.lower() != ".tsv":
        if cells and all(row[1:] for row in cells.values()):
            raise InputError(
                f"each line of {path} has a tab. Name it .tsv if it holds pairs, or else keep only the text"
            )
        return [Item(f"{path}, line {n}", partial(dict, {TEXT: line.strip()})) for n, line in lines.items()]
    if any("embedding" in spec.name for spec in takes.signature.outputs):
        raise InputError(f"{path} would be read as pairs, and the model embeds single texts. Give those in a .txt file")
    if odd := [n for n, row in cells.items() if len(row) != 2 or not all(row)]:
        raise InputError(f"line {odd[0]} of {path} is not two texts with a tab between. Single texts go in a .txt file")
    for column in zip(*list(cells.values())[1:], strict=True):
        if len(column) > 1 and all(re.fullmatch(r"[-+\d.,]+", cell) for cell in column):
            raise InputError(f"a column of {path} holds numbers, and not text. Keep only the text, in a .txt file")
    return [Item(f"{path}, line {n}", partial(dict, {TEXT: a, TEXT_PAIR: b})) for n, (a, b) in cells.items()]


def _unquoted(cell: str) -> str:
    """As spreadsheets quote it. The csv module would let one stray quote join lines."""
    is_quoted = len(cell) > 1 and cell[0] == cell[-1] == '"' and '"' not in cell[1:-1].replace('""', "")
    return cell[1:-1].replace('""', '"') if is_quoted else cell


def text_items(artifact: Path, takes: Takes, texts: Sequence[str], pairs: Sequence[str]) -> list[Item]:
    """For --text and --text-pair. One text goes with every pair."""
    if "text" not in takes.processor:
        way_out = "Give its phonemes with --ids" if "ids" in takes.processor else _KINDS["text"][1]
        raise InputError(f"{artifact} does not take text. {way_out}.")
    if pairs and len(texts) not in (1, len(pairs)):
        raise InputError(f"there are {len(texts)} of --text and {len(pairs)} of --text-pair; give one for each")
    feeds = [{TEXT: a, TEXT_PAIR: b} for a, b in zip(cycle(texts), pairs)] or [{TEXT: each} for each in texts]
    return [Item("--text", partial(dict, each)) for each in feeds]


def id_feeds(text: str, takes: Takes, where: str) -> Feeds:
    """For a voice, whose other inputs follow from its ids and from its folder."""
    record, words = takes.processor["ids"], re.split(r"[\s,]+", text.strip(" \t[](),"))
    if strangers := [word for word in words if not re.fullmatch("[0-9]{1,9}", word)]:
        raise InputError(f"{where} must be phoneme ids, such as 1 0 20 0 2, and has {strangers[0]!r}")
    values = {record["input"]: [list(map(int, words))], record["length"]: [len(words)], **record["values"]}
    return {
        spec.name: np.array(values[spec.name], spec.dtype) for spec in takes.signature.inputs if spec.name in values
    }


@contextmanager
def naming(where: object) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{where}: {error}") from error


def tensors_of(items: Sequence[Item], processor: Processor | None, signature: Signature) -> Feeds:
    """One batch, padded to its longest. With no processor, there is one item."""
    rows = []
    for item in items:
        feeds = item.read()
        with naming(item.name):
            if not processor:
                return check_feeds(signature, feeds)
            rows += processor.rows(feeds)
    assert processor
    with naming(items[0].name):
        return check_feeds(signature, processor.batching.batch(rows))
