"""hf://OWNER/NAME[@REVISION][/FILE], through huggingface_hub and its cache. Only what is needed is downloaded."""

import os
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ilc.extras import needed
from ilc.folders.locate import CONFIG, HUB, MODULES, SENTENCE_FILES, Beside, Folder, choose, settings_of
from ilc.runtime.errors import ModelError, OptionError

_NAME = r"\w[\w.-]*/\w[\w.-]*"
_ADDRESS = re.compile(rf"{HUB}({_NAME})(?:@([^/]+))?(?:/(.*))?")


@dataclass(frozen=True)
class _Repository:
    name: str
    revision: str | None = None

    def files(self) -> Collection[str]:
        with self._asking() as hub:
            if not needed("huggingface_hub.constants", "hub", HUB).HF_HUB_OFFLINE:
                return set(hub.list_repo_files(self.name, revision=self.revision))
            root = Path(hub.snapshot_download(self.name, revision=self.revision, allow_patterns=[]))
            return {path.relative_to(root).as_posix() for path in root.rglob("*")}

    def fetch(self, file: str) -> Path:
        with self._asking() as hub:
            return Path(hub.hf_hub_download(self.name, file, revision=self.revision))

    @contextmanager
    def _asking(self) -> Iterator[Any]:
        os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
        hub = needed("huggingface_hub", "hub", HUB)
        try:
            yield hub
        except Exception as error:  # its errors, and those of its HTTP library, share no base
            cause = next((line for line in str(error).splitlines() if line.strip()), type(error).__name__)
            raise ModelError(
                f"cannot get {HUB}{self.name}: {cause}\nCheck its name and the network. A private or gated model needs "
                "`hf auth login`, and HF_HUB_OFFLINE=1 uses what is already downloaded."
            ) from error


def download(address: str, file: str | None) -> Folder:
    if not (parts := _ADDRESS.fullmatch(address)):
        raise OptionError(f"{address} is not of the form {HUB}OWNER/NAME[@REVISION][/FILE]")
    repository, top = _Repository(parts[1], parts[2]), address[: parts.end(2 if parts[2] else 1)]
    files = repository.files()
    chosen = choose(top, files, "/".join(filter(None, (parts[3], file))), lambda name: f"{top}/{name}")
    beside = {key: Beside(repository.fetch(x), x) for key, x in settings_of(chosen, files.__contains__).items()}
    for name in (name for name in files if name.startswith((f"{chosen}_data", f"{chosen}.data"))):
        repository.fetch(name)
    folder = Folder(repository.name.partition("/")[2], chosen, repository.fetch(chosen), beside)
    return replace(folder, beside=_from_origin(folder, repository) | beside)


def _from_origin(folder: Folder, repository: _Repository) -> dict[str, Beside]:
    """A repository of converted weights seldom keeps the pooling. Its config.json names the one that it came from."""
    config = folder.read(CONFIG)
    origin, has_head = _Repository(str(config.get("_name_or_path"))), "For" in str(config.get("architectures"))
    if MODULES not in folder.beside and not has_head and origin != repository and re.fullmatch(_NAME, origin.name):
        with suppress(ModelError):  # it may have been a folder on the converter's disk. The summary then has no pooling
            found = filter(origin.files().__contains__, SENTENCE_FILES)
            return {name: Beside(origin.fetch(name), f"{HUB}{origin.name}/{name}") for name in found}
    return {}
