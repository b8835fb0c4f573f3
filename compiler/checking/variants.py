"""Takes an artifact's variants apart, so that each can be checked or exported alone."""

from collections.abc import Container
from dataclasses import replace

from ilc.runtime.artifact import Archive
from ilc.runtime.manifest import MAIN


def each_variant(archive: Archive) -> list[Archive]:
    """For each of them, the artifact as if it held no other."""
    names = dict.fromkeys(each.name for each in archive.manifest.programs[MAIN].variants)
    return [with_variants(archive, {name, None}) for name in names]


def with_variants(archive: Archive, names: Container[str | None]) -> Archive:
    manifest = archive.manifest
    programs = {
        key: replace(program, variants=tuple(each for each in program.variants if each.name in names))
        for key, program in manifest.programs.items()
        if key not in manifest.processor_programs
    }
    return replace(archive, manifest=replace(manifest, programs={**manifest.programs, **programs}))
