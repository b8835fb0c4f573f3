"""Finds the ONNX file of a folder, and the files that describe it. It imports nothing of the compiler."""

import json
import os
import re
import shlex
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from ilc.runtime.errors import ModelError, OptionError

HUB = "hf://"
CONFIG, PREPROCESSOR, PROCESSOR = "config.json", "preprocessor_config.json", "processor_config.json"
TOKENIZER, TOKENIZER_CONFIG, VOCABULARY = "tokenizer.json", "tokenizer_config.json", "vocab.json"
MODULES, SENTENCE_CONFIG, SENTENCE_MODEL = (
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
)
POOLING, VOICE = "1_Pooling/config.json", "voice"  # Piper's settings, which are named after the model's file
SENTENCE_FILES = (MODULES, SENTENCE_CONFIG, SENTENCE_MODEL, POOLING)
GENERATION_CONFIG, GENAI_CONFIG = "generation_config.json", "genai_config.json"
CHAT_TEMPLATE, SPECIAL_TOKENS = "chat_template.jinja", "special_tokens_map.json"
ENCODER = "encoder"  # of a merged decoder, and named after it
_SETTINGS = (
    *(CONFIG, PREPROCESSOR, PROCESSOR, TOKENIZER, TOKENIZER_CONFIG, VOCABULARY, *SENTENCE_FILES),
    *(GENERATION_CONFIG, GENAI_CONFIG, CHAT_TEMPLATE, SPECIAL_TOKENS),
)

_MERGED = "decoder_model_merged"
_USUAL = ("model.onnx", "onnx/model.onnx", f"{_MERGED}.onnx", f"onnx/{_MERGED}.onnx")
_MOST_FILES, _MOST_JSON_BYTES = 100_000, 1 << 27


@dataclass(frozen=True)
class Beside:
    path: Path
    shown: str  # its name in a summary


@dataclass(frozen=True)
class Folder:
    name: str
    file: str  # the model's place in it
    model: Path
    beside: Mapping[str, Beside]

    @property
    def stem(self) -> str:
        own = PurePosixPath(self.file).stem.replace(_MERGED, "model")
        parts = own.split("_")
        return "_".join([self.name, *(part for part in parts if part != "model")]) if "model" in parts else own

    def read(self, name: str, kind: type = dict) -> Any:
        """Empty if there is no such file. A null counts as left out."""
        found = read_json(self.beside[name].path) if name in self.beside else kind()
        if not isinstance(found, kind):
            raise ModelError(f"{self.beside[name].path} must hold a JSON {'object' if kind is dict else 'list'}")
        return {key: x for key, x in found.items() if x is not None} if isinstance(found, dict) else found


def read_json(path: Path) -> Any:
    try:
        if path.stat().st_size > _MOST_JSON_BYTES:
            raise ValueError(f"it is over {_MOST_JSON_BYTES >> 20} MiB")
        if (data := path.read_bytes()).startswith(b"version https://git-lfs"):
            raise ModelError(f"{path} is a Git LFS pointer; fetch the file with `git lfs pull`")
        return json.loads(data)
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from error
    except (RecursionError, ValueError) as error:
        raise ModelError(f"{path} cannot be read as JSON ({error}); copy it again, or pass --plain") from error


def locate(model: object, file: str | None = None) -> Folder | None:
    """None for a plain file."""
    if isinstance(model, str) and model.startswith(HUB):
        from ilc.folders.hub import download

        return download(model, file)
    if isinstance(model, str | os.PathLike) and os.path.isdir(model):
        return on_disk(Path(model), file)
    if isinstance(model, str) and re.fullmatch(r"\w[\w.-]*/\w[\w-]*", model) and not os.path.lexists(model):
        raise ModelError(f"cannot read {model}: No such file or directory. For a model on the hub, write {HUB}{model}")
    if file is not None:
        raise OptionError(f"--file chooses among the ONNX files of a folder, and {model} is no folder")
    return None


def on_disk(given: Path, file: str | None) -> Folder:
    chosen = choose(str(given), list(_files_in(given)), file, lambda name: f"--file {name}")
    root = Path(os.path.abspath(given))
    if root.name == "onnx":  # the hub's layout has the settings one level up
        root, chosen = root.parent, f"onnx/{chosen}"
    places = settings_of(chosen, lambda name: (root / name).is_file())
    return Folder(root.name, chosen, root / chosen, {key: Beside(root / x, x) for key, x in places.items()})


def _files_in(folder: Path) -> Iterator[str]:
    count = 0
    for parent, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if name[0] != "."]
        if (count := count + len(files) + len(folders)) > _MOST_FILES:
            raise OptionError(f"{folder} holds over {_MOST_FILES} files; give the folder of one model")
        yield from (Path(parent, name).relative_to(folder).as_posix() for name in files if name[0] != ".")


def choose(where: str, files: Collection[str], wish: str | None, how: Callable[[str], str]) -> str:
    """`wish` is a file, or a folder to choose in. `how` spells a choice as the user would give it."""
    every = sorted(name for name in files if name.lower().endswith(".onnx"))
    if not every:
        source = where.removeprefix(HUB)
        raise ModelError(
            f"{where} has no ONNX file. For a model of transformers or timm, export one:\n"
            "  pip install 'optimum-onnx[onnxruntime]'\n"
            f"  optimum-cli export onnx --model {shlex.quote(source)} exported\n"
            "  ilc compile exported"
        )
    wish = PurePosixPath(wish.replace("\\", "/")).as_posix() if wish else ""
    inside = [name for name in every if not wish or f"{name}/".startswith(f"{wish}/")]
    inside = inside or [name for name in every if PurePosixPath(name).name == wish]
    usual = [name for name in (f"{wish}/{each}".lstrip("/") for each in _USUAL) if name in inside]
    if len(inside) == 1 or usual:
        return (usual or inside)[0]
    problem = "has several ONNX files" if inside else f"has no ONNX file {wish}"
    raise OptionError("\n  ".join([f"{where} {problem}. Choose one:", *map(how, inside or every)]))


def settings_of(chosen: str, exists: Callable[[str], bool]) -> dict[str, str]:
    """The nearest of each, from the model's own folder upwards."""
    places = {name: [(parent / name).as_posix() for parent in PurePosixPath(chosen).parents] for name in _SETTINGS}
    places[VOICE] = [f"{chosen}.json"]
    if (file := PurePosixPath(chosen)).name.startswith(_MERGED):
        encoder = file.with_name(file.name.replace(_MERGED, "encoder_model"))
        places[ENCODER] = [encoder.as_posix(), file.with_name("encoder_model.onnx").as_posix()]
        # So that it is fetched, and counts in the build cache's key.
        places["encoder data"] = [f"{each}{suffix}" for each in places[ENCODER] for suffix in ("_data", ".data")]
    return {name: found for name, each in places.items() if (found := next(filter(exists, each), None))}
