"""Reads a model once, and builds it for each target. Targets with the same passes share their work."""

import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ilc.pipeline import cache, front_ends, stages
from ilc.pipeline.job import Job
from ilc.pipeline.options import GivenModel, Options, Progress, given_options
from ilc.pipeline.prepare import Prepared, prepare, read_model, step
from ilc.runtime.errors import OptionError
from ilc.runtime.manifest import Json, flattened
from ilc.targets.registry import find_target, is_built_in
from ilc.targets.target import Target
from ilc.writing import write_artifact

_QUANTIZING: dict[str, Any] = {"calibration_method": None, "keep_float": (), "save_statistics": None}


def compile_each(
    model: GivenModel,
    requests: Sequence[Options],
    optional: Collection[str],
    wanted: Mapping[int, tuple[Path, cache.Slot | None]],
    progress: Progress,
) -> Iterator[tuple[int, Json]]:
    """`wanted` has the output and the place in the cache of each request that is to be built, by its position."""
    targets = [find_target(options.target) for options in requests]
    requests = _narrowed(targets, requests, optional)
    settings = list(map(_settings, targets, requests))
    source = read_model(model, requests[0].weights, progress)
    with step("reading the model", progress):
        for_target, changes = front_ends.for_options(source, requests[0])
    requests, fitted = [replace(each, **changes) for each in requests], list(map(for_target, targets))
    targets = [target for _, target in fitted]
    for number, (path, _) in wanted.items():
        requests[number].check_outputs(path, model, [source.folder / name for name in source.data_files])
    families = {n: (targets[n].passes, targets[n].needs_ranges, targets[n].objection) for n in wanted}
    shared: dict[object, Prepared] = {}
    for number, (path, slot) in wanted.items():
        (front_end, target), options, family = fitted[number], requests[number], families.pop(number)
        prepared = shared.pop(family, None) or prepare(front_end, target, settings[number], options, progress)
        if is_shared := family in families.values() and not options.dump:
            shared[family] = prepared
        archive = stages.build(
            Job(front_end, prepared, is_shared, target, settings[number], options, path, slot, progress)
        )
        with step("writing the artifact", progress):
            write_artifact(path, archive)
            if slot and is_built_in(target.name) and (problem := cache.store(slot, source, archive)):
                warnings.warn(f"the build was not cached: {problem}. See --cache-dir and --no-cache.", stacklevel=4)
        yield number, flattened(archive.manifest)


def _narrowed(targets: Sequence[Target], requests: Sequence[Options], optional: Collection[str]) -> list[Options]:
    """An option goes to the targets that take it. One that none takes is left for them to refuse, unless `optional`."""
    own = given_options(requests[0].for_target)
    takes = [{*target.settings(own), *(_QUANTIZING if target.precision.rules else ())} for target in targets]
    foreign = [{*optional}.union(*takes) - taken for taken in takes]
    return [
        replace(
            options,
            for_target={name: value for name, value in own.items() if name not in others},
            **{name: blank for name, blank in _QUANTIZING.items() if name in others},
        )
        for options, others in zip(requests, foreign, strict=True)
    ]


def _settings(target: Target, options: Options) -> Mapping[str, Any]:
    given = given_options(options.for_target)
    settings = target.settings(given)
    if unused := given.keys() - settings.keys():
        raise OptionError(f"--{min(unused).replace('_', '-')} does not apply to the target {target.name}")
    return settings
