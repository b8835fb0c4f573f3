"""One build for one target, and the lowering of its graphs."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ilc.checking.stretches import Twins
from ilc.checking.variants import each_variant
from ilc.checking.verify import running
from ilc.passes.ir.copy import copy_graph
from ilc.passes.ir.graph import Graph
from ilc.passes.onnx_io.source import Source
from ilc.pipeline import cache
from ilc.pipeline.manifest import make_archive
from ilc.pipeline.options import Options, Progress
from ilc.pipeline.prepare import FrontEnd, Prepared, dump, prepare, step
from ilc.pipeline.tuning import tune
from ilc.runtime.artifact import Archive
from ilc.runtime.runners import Call
from ilc.runtime.signature import Feeds
from ilc.targets.target import SOURCE_BYTES, Lowered, Target


@dataclass(frozen=True)
class Job:
    front_end: FrontEnd
    prepared: Prepared
    is_shared: bool  # a later target will want its calibration
    target: Target
    settings: Mapping[str, Any]
    options: Options
    path: Path
    slot: cache.Slot | None
    progress: Progress


def lower(job: Job, graph: Graph, feeds: Feeds | None) -> tuple[Archive, Lowered]:
    """The graph is left as it is. `feeds` is what --tune times, if the user gave any."""

    def lower_with(changes: Mapping[str, Any]) -> tuple[Archive, Lowered]:
        own, settings = copy_graph(graph)[0], {**job.settings, **changes}
        facts = {"stand_in": job.options.verify or job.options.self_check, SOURCE_BYTES: job.front_end.source.size}
        with step(f"lowering for {job.target.name}", job.progress):
            lowered = job.target.lower(own, settings | facts)
        if job.options.dump:
            dump(job.options.dump, {name: text.encode() for name, text in lowered.listings.items()})
        options, source = settings | job.options.recorded(), job.front_end.source
        return make_archive(job.path, source, own, job.target, lowered, options, job.prepared.history), lowered

    if not job.settings.get("tune"):
        return lower_with({})
    with step("tuning", job.progress):
        tuned = tune(lambda choice: lower_with({"tuned": choice}), feeds, job.slot.winners if job.slot else None)
    return lower_with({"tuned": tuned})


def twins_of(job: Job, source: Source) -> Twins | None:
    """A model that is called in a loop has none, since its tensors are not those of one call of the artifact."""
    target, options = job.target, replace(job.options, dump=None)

    def load(twin: Source) -> Graph:
        return job.front_end.load(twin, options.dims, options.shapes, options.freeze_defaults, target.objection)

    @contextmanager
    def build(twin: Source, variant: str | None) -> Iterator[Call]:
        graph = prepare(replace(job.front_end, source=twin), target, job.settings, options, lambda _: None).graph
        lowered = target.lower(graph, {**job.settings, "stand_in": True})
        whole = make_archive(job.path, twin, graph, target, lowered)
        with running(next((x for x in each_variant(whole) if x.variant.name == variant), whole)) as (run, _):
            assert run, "the artifact itself ran"
            yield run

    return None if source.loop else Twins(source, load, build)
