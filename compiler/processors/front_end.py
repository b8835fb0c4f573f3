"""Lets an artifact take text, photos or sound, and calibrates and checks it on files of those."""

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from ilc.data.items import MOST_CALIBRATING, MOST_CHECKED, Item, Takes, evenly_spaced, items_in, tensors_of
from ilc.passes.ir.graph import Graph
from ilc.passes.onnx_io.signature import signature_of
from ilc.passes.onnx_io.source import Source
from ilc.passes.prepost.audio import Audio
from ilc.passes.quantization.rules import Rules
from ilc.pipeline.job import Job
from ilc.pipeline.options import Options, Progress
from ilc.pipeline.prepare import FrontEnd
from ilc.pipeline.programs import with_programs
from ilc.processors.audio import audio_record, build_programs, on_onnx_runtime
from ilc.processors.text import text_record
from ilc.runtime.artifact import Archive, as_entry, describe_entries
from ilc.runtime.manifest import Json
from ilc.runtime.processors import TEXT, Processor
from ilc.runtime.processors.audio import audio_processor
from ilc.runtime.processors.text import text_processor
from ilc.runtime.signature import Feeds, Signature


@dataclass(frozen=True)
class Processors:
    """What is known before the model's signature is."""

    tokenizer: Tokenizer | None = None
    text: Mapping[str, Any] = field(default_factory=dict)
    audio: Audio | None = None
    more: Json = field(default_factory=dict)  # of the record

    def settled(self, signature: Signature) -> tuple[Json, str]:
        """The record, and any tokenizer to store."""
        if self.tokenizer:
            record, stored = text_record(self.tokenizer, self.text, signature)
            return {"text": record, **self.more}, stored
        return ({"audio": audio_record(self.audio, signature)} if self.audio else {}) | self.more, ""


def front_end(source: Source, processors: Processors) -> FrontEnd:
    return FrontEnd(
        source,
        choose_samples=partial(_choose_samples, processors),
        finish=lambda job, archive: with_processors(processors, archive.signature, job, archive),
    )


def _choose_samples(
    processors: Processors, graph: Graph, options: Options, rules: Rules | None, progress: Progress
) -> tuple[Options, list[str]]:
    signature, notes = signature_of(graph), []
    (record, stored), processor = processors.settled(signature), None
    if "text" in record:
        processor = text_processor(record["text"], stored, signature, threads=1)
    elif processors.audio:
        processor = audio_processor(record["audio"], signature, on_onnx_runtime(processors.audio))
    takes = Takes(signature, record, cuts_sound=True)

    def decoded(data: Any, most: int) -> Any:
        if not isinstance(data, str | os.PathLike):
            return _from_python(data, processor, signature) if processor and data is not None else data
        if (items := items_in(Path(data), takes)) is None:
            return data
        if len(items) > most:
            notes.append(f"{most} of the {len(items)} samples in {Path(data).name} are used, evenly spaced")
        return _Decoded(evenly_spaced(items, most), processor, signature)

    calibration, inputs = decoded(options.calibration, MOST_CALIBRATING), decoded(options.inputs, MOST_CHECKED)
    return replace(options, calibration=calibration, inputs=inputs), notes


@dataclass(frozen=True)
class _Decoded:
    """One at a time, since photos can be large."""

    items: list[Item]
    processor: Processor | None
    signature: Signature

    def __iter__(self) -> Iterator[Feeds]:
        return (tensors_of([item], self.processor, self.signature) for item in self.items)


def _from_python(data: Any, processor: Processor, signature: Signature) -> Any:
    """Strings, and dicts as `run` takes them, become a sample for each text or recording."""
    names, batching = {spec.name for spec in signature.inputs}, processor.batching

    def is_raw(feeds: object) -> bool:
        return isinstance(feeds, Mapping) and processor.keys[0] in feeds and not feeds.keys() <= names

    def samples(given: Iterable[Any]) -> Iterator[Any]:
        for each in ({TEXT: x} if isinstance(x, str) and TEXT in processor.keys else x for x in given):
            yield from (batching.batch([row]) for row in processor.rows(each)) if is_raw(each) else [each]

    is_stacked = isinstance(data, Mapping) or hasattr(data, "shape") or not isinstance(data, Iterable)
    return samples([data]) if is_raw(data) else data if is_stacked else samples(data)


def with_processors(processors: Processors, signature: Signature, job: Job, archive: Archive) -> Archive:
    """`signature` has the inputs that they feed."""
    record, stored = processors.settled(signature)
    archive = with_programs(archive, build_programs(processors.audio, job) if processors.audio else {})
    entries = {record["text"]["entry"]: as_entry(stored.encode())} if stored else {}
    described = {**archive.manifest.entries, **describe_entries(entries)}
    manifest = replace(archive.manifest, processor=record or None, entries=described)
    return replace(archive, manifest=manifest, entries={**archive.entries, **entries})
