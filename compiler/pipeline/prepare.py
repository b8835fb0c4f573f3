"""The steps that come before anything is particular to a precision: import and passes."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ilc.passes.ir.copy import copy_graph
from ilc.passes.ir.graph import Graph
from ilc.passes.onnx_io.checkpoint import with_weights
from ilc.passes.onnx_io.load import load_graph
from ilc.passes.onnx_io.save import to_files
from ilc.passes.onnx_io.source import Source, read_source
from ilc.passes.quantization.layers import stored_types
from ilc.passes.quantization.rules import Rules
from ilc.passes.shapes.dimensions import DimOptions, ShapeOptions
from ilc.pipeline.options import GivenModel, Options, PathLike, Progress
from ilc.pipeline.ranges import choose_ranges
from ilc.runtime.artifact import Archive
from ilc.runtime.errors import CompilerError, Error
from ilc.runtime.files import replacing
from ilc.runtime.signature import Feeds
from ilc.targets.target import Target
from ilc.writing import needing_room

if TYPE_CHECKING:
    from ilc.pipeline.job import Job


@dataclass(frozen=True)
class FrontEnd:
    """What a kind of model does to become an ordinary graph. The defaults are for one that already is."""

    source: Source
    load: Callable[[Source, DimOptions, ShapeOptions, bool, Callable[[str], str | None]], Graph] = load_graph
    # Given the graph after its passes: the options with the samples to calibrate and check on, and any notes.
    choose_samples: Callable[[Graph, Options, Rules | None, Progress], tuple[Options, list[str]]] = (
        lambda graph, options, rules, progress: (options, [])
    )
    # Realistic inputs that a finished artifact can make by itself.
    own_samples: Callable[[Archive], list[Feeds] | None] = lambda archive: None
    # What it adds to an artifact that has passed its checks.
    finish: Callable[["Job", Archive], Archive] = lambda job, archive: archive


# A target's front end, and the target with any passes and programs that it adds.
ForTarget = Callable[[Target], tuple[FrontEnd, Target]]


@dataclass(frozen=True)
class Prepared:
    graph: Graph
    history: list[dict[str, Any]]  # of the passes
    notes: list[str]
    quantized_types: set[str]  # the types of its quantized values, if the model is already quantized
    # By what a target wants observed. Targets with the same passes share this whole record.
    calibrations: dict[object, Any] = field(default_factory=dict)


@contextmanager
def step(name: str, progress: Progress) -> Iterator[None]:
    """Announce a step, and put its name on any failure that is ours and not the user's."""
    progress(name)
    try:
        with needing_room(name):
            yield
    except Exception as error:
        if isinstance(error, Error) and not isinstance(error, CompilerError):
            raise
        detail = str(error) if isinstance(error, CompilerError) else f"{type(error).__name__}: {error}"
        raise CompilerError(f"{name} failed: {detail}") from error


def dump(folder: PathLike, files: Mapping[str, bytes | memoryview]) -> None:
    for name, data in files.items():
        with replacing(Path(folder, name)) as file:
            file.write(data)


def read_model(model: GivenModel, weights: PathLike | None, progress: Progress) -> Source:
    with step("reading the model", progress):
        source = read_source(model)
        return source if weights is None else with_weights(source, Path(weights))


def frozen(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {name: tuple(value) if isinstance(value, list) else value for name, value in settings.items()}


def prepare(
    front_end: FrontEnd, target: Target, settings: Mapping[str, Any], options: Options, progress: Progress
) -> Prepared:
    source = front_end.source
    with step("reading the model", progress):
        graph = front_end.load(source, options.dims, options.shapes, options.freeze_defaults, target.objection)
    imported, notes = copy_graph(graph)[0] if target.needs_ranges else None, []
    if source.weights_name:
        total = len(source.model.graph.initializer)
        notes.append(f"{len(source.replaced)} of {total} initializers come from {source.weights_name}")
    quantized_types, history = stored_types(graph) - {"int32"}, []
    if options.dump:
        dump(options.dump, to_files(graph, "00-import.onnx"))
    for number, each in enumerate(target.passes, 1):
        if each.any_opset or not graph.held_back:
            with step(f"pass {each.name!r}", progress):
                history.append({"name": each.name, "changes": each.run(graph), "nodes": len(graph.nodes)})
                if options.dump:
                    dump(options.dump, to_files(graph, f"{number:02}-{each.name}.onnx"))
    if imported:
        with step("choosing ranges", progress):
            target.screen(graph, settings, False)  # first, because the source may have to run at many lengths
            notes[:0] = choose_ranges(
                source, imported, lambda x: target.screen(replace(graph, dimensions=x), settings, True)
            )
        graph.dimensions = imported.dimensions
    return Prepared(graph, history, notes, quantized_types)
