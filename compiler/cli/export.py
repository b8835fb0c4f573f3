"""`ilc export`."""

import re
from dataclasses import replace
from pathlib import Path

import click
from rich.filesize import decimal

from ilc import display
from ilc.checking.variants import each_variant
from ilc.cli.terminal import (
    PATH,
    artifact_argument,
    show,
)
from ilc.cli.termination import tidy_termination
from ilc.runtime import artifact
from ilc.runtime.errors import OptionError
from ilc.runtime.files import replacing
from ilc.runtime.manifest import MAIN, flattened, nearest
from ilc.writing import manifest_bytes

_Export = tuple[dict[str, artifact.Bytes], list[tuple[str, str]]]  # the files, and further rows of the summary


@click.command()
@artifact_argument
@click.option("-o", "--output", "folder", type=PATH, required=True, metavar="DIR", help="Made if need be.")
@click.option("--platform", metavar="NAME", help="Of the variant to write.  [default: this one]")
@click.option(
    "--cpu", metavar="ISA", help="Its instruction set.  [default: the best that runs here, or else the least]"
)
@click.option("--prefix", metavar="NAME", help="For the names of its files and of all in its C header.")
@click.option("--triton", is_flag=True, help="Write a model repository for Triton Inference Server.")
@click.option("--name", help="Of the model in that.  [default: the file's, up to its first dot]")
@click.option("--max-batch", type=click.IntRange(1), help="Let Triton join requests, up to this many rows.")
@tidy_termination()
def export(path: Path, folder: Path, triton: bool, name: str | None, max_batch: int | None, **how: str | None) -> None:
    """Unpack an artifact, for use without Python."""
    if triton and any(how.values()):
        raise OptionError("--platform, --cpu and --prefix do not go with --triton")
    if not triton and (name or max_batch):
        raise OptionError("--name and --max-batch go with --triton")
    archive = artifact.read(path)
    files, notes = _for_triton(archive, name, max_batch) if triton else _unpacked(archive, **how)
    for file_name, data in files.items():
        with replacing(folder / file_name) as file:
            file.write(data.data)
    show(display.table([*((folder / file_name, decimal(len(data))) for file_name, data in files.items()), *notes]))


def _for_triton(archive: artifact.Archive, name: str | None, max_batch: int | None) -> _Export:
    from ilc.serving.triton import repository

    if not re.fullmatch(r"\w[\w. -]*", name := archive.path.name.partition(".")[0] if name is None else name):
        raise OptionError(f"{name!r} cannot name a model's folder; give another with --name")
    files, notes = repository(archive, name, max_batch)
    return files, [("note", each) for each in notes]


def _unpacked(whole: artifact.Archive, platform: str | None, cpu: str | None, prefix: str | None) -> _Export:
    archive = _chosen(whole, platform, cpu)
    files, platform = _files(archive, prefix), platform or (archive.variant.name or "").partition(" ")[0]
    for name in _apart(archive):
        own = _alone(archive, name)
        own = _chosen(own, platform, cpu) if own.variant.name else own
        files |= {f"{name}/{file}": data for file, data in _files(own, name if own.variant.name else None).items()}
    return files, [("variant", archive.variant.name)] if archive.variant.name else []


def _apart(archive: artifact.Archive) -> list[str]:
    """The programs that go in folders of their own."""
    return [name for name in archive.manifest.programs if name in (*archive.manifest.processor_programs, "encoder")]


def _files(archive: artifact.Archive, prefix: str | None) -> dict[str, artifact.Bytes]:
    manifest, files = flattened(archive.manifest), dict[str, artifact.Bytes]()
    for program in archive.manifest.programs:
        files |= {} if program in _apart(archive) else replace(archive, program=program).files
    if text := (archive.manifest.processor or {}).get("text"):
        files[text["entry"]] = archive.entries[text["entry"]]
    files[artifact.MANIFEST] = artifact.as_entry(manifest_bytes(manifest))
    if archive.variant.name or prefix is not None:
        from ilc.targets.cpu.export import for_c

        return for_c(files, manifest["details"].get("symbol_tag"), prefix)
    return files


def _alone(archive: artifact.Archive, program: str) -> artifact.Archive:
    programs = {MAIN: archive.manifest.programs[program]}
    return replace(archive, manifest=replace(archive.manifest, programs=programs, processor=None, labels={}))


def _chosen(archive: artifact.Archive, platform: str | None, cpu: str | None) -> artifact.Archive:
    from ilc.targets.cpu.fleet import canonical

    by_name = {each.variant.name: each for each in each_variant(archive)}
    wanted = set(map(canonical, filter(None, (platform, cpu))))
    if not (fitting := [each.variant for name, each in by_name.items() if wanted <= {*(name or "").split()}]):
        held = (
            f"It has {', '.join(map(str, by_name))}" if any(by_name) else "It has one variant, so leave the flags out"
        )
        raise OptionError(f"{archive.path} has no code for {' '.join(filter(None, (platform, cpu)))}. {held}.")
    return by_name[nearest(fitting).name]
