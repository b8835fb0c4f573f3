"""Writes down what was built, from what, and how. Nothing in it depends on the time or on a folder."""

from collections.abc import Iterator, Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy
import onnx
import onnxruntime

from ilc.passes.ir.graph import Graph, Names
from ilc.passes.onnx_io.signature import signature_of
from ilc.passes.onnx_io.source import Source
from ilc.runtime.artifact import Archive, Bytes, describe_entries
from ilc.runtime.manifest import MAIN, Json, Manifest, Program, Variant
from ilc.runtime.version import __version__
from ilc.targets.target import Lowered, Target


def tool_versions(target: Target) -> dict[str, str]:
    found = {"ilc": __version__} | {module.__name__: module.__version__ for module in (numpy, onnx, onnxruntime)}
    return found | {name: version(name) for name in target.tools}


def recorded_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {name: None if isinstance(value, Path) else value for name, value in settings.items()}


def make_archive(
    path: Path,
    source: Source,
    graph: Graph,
    target: Target,
    lowered: Lowered,
    options: Mapping[str, Any] = {},
    passes: Sequence[Json] = (),
) -> Archive:
    entries: dict[str, Bytes] = {}
    names, programs = Names(), {}

    def entry_for(file: str, data: Bytes, variant: str | None) -> str:
        if known := next((name for name, each in entries.items() if each is data), None):
            return known
        stem, dot, suffix = file.partition(".")
        name = names.fresh(f"{stem}.{variant.replace(' ', '.')}{dot}{suffix}" if variant and file in entries else file)
        entries[name] = data
        return name

    def variant_of(own: Lowered) -> Variant:
        files = {file: entry_for(file, data, own.name) for file, data in own.entries.items()}
        return Variant(dict(own.requires), dict(own.details), files, name=own.name)

    for name, (own_graph, own) in {MAIN: (graph, lowered), **lowered.programs}.items():
        variants = tuple(map(variant_of, (own, *own.variants)))
        programs[name] = Program(own.runtime or target.runtime, signature_of(own_graph), variants)
    manifest = Manifest(
        target=target.name,
        precision={"name": target.precision.name, "max_error": target.precision.max_error},
        source={
            "name": source.name,
            "weights": source.weights_name,
            "sha256": source.sha256,
            "size": source.size,
            "nodes": len(source.model.graph.node),
        },
        options=recorded_settings({**options, **lowered.settled}),
        tools=tool_versions(target),
        programs=programs,
        entries=describe_entries(entries),
        labels=graph.labels,
        metadata=graph.metadata,
        passes=list(passes),
        notes=[*_notes(graph), *lowered.notes],
    )
    return Archive(path, manifest, entries)


def _notes(graph: Graph) -> Iterator[str]:
    yield from graph.guesses
    if graph.held_back:
        yield f"most passes were skipped, because the opset stays at {graph.opset}: {graph.held_back}"
    if graph.defaults:
        yield f"inputs with default values ({len(graph.defaults)}) stay inputs; --freeze-defaults folds them"
