"""Further programs of an artifact, each of which goes through the whole pipeline by itself."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ilc.passes.onnx_io.source import Source
from ilc.pipeline import stages
from ilc.pipeline.job import Job
from ilc.pipeline.options import Options
from ilc.pipeline.prepare import FrontEnd, prepare
from ilc.runtime.artifact import Archive
from ilc.runtime.manifest import MAIN
from ilc.targets.target import Target


def build_alone(
    job: Job, name: str, source: Source, target: Target, settings: Mapping[str, Any], options: Options
) -> Archive:
    def progress(step: str) -> None:
        job.progress(f"{name}: {step}")

    prepared = prepare(front_end := FrontEnd(source), target, settings, options, progress)
    return stages.build(Job(front_end, prepared, False, target, settings, options, job.path, None, progress))


def with_programs(archive: Archive, parts: Mapping[str, Archive]) -> Archive:
    manifest, entries = archive.manifest, dict(archive.entries)
    programs, described, notes = dict(manifest.programs), dict(manifest.entries), list(manifest.notes)
    for name, built in parts.items():
        program, check = built.manifest.programs[MAIN], built.manifest.verification or {}
        moved = (replace(x, files={file: f"{name}.{y}" for file, y in x.files.items()}) for x in program.variants)
        programs[name] = replace(program, variants=tuple(moved))
        entries |= {f"{name}.{entry}": data for entry, data in built.entries.items()}
        described |= {f"{name}.{entry}": record for entry, record in built.manifest.entries.items()}
        is_news = check["status"] == "not verified" and check["reason"] != (manifest.verification or {})["reason"]
        own = [*built.manifest.notes, *[f"not verified: {check['reason']}"] * is_news]
        notes += [f"the {name} program: {each}" for each in own]
    manifest = replace(manifest, programs=programs, entries=described, notes=notes)
    return replace(archive, manifest=manifest, entries=entries)
