"""`ilc.profile`: splits a call among model compute, the runtime and the host."""

import os
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing
from dataclasses import asdict, dataclass, field, replace
from functools import reduce
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np

from ilc import display
from ilc.data.items import Item
from ilc.measure import inputs as made
from ilc.measure import profilers
from ilc.measure.bench import chosen_inputs, latency_figures, try_out
from ilc.measure.ceilings import measure_ceilings
from ilc.measure.kernels import Kernel, against_ceilings, from_manifest, raised_to_fit
from ilc.measure.meters import Reading
from ilc.measure.reports import page, summaries, trace
from ilc.measure.subjects import Subject, open_subject
from ilc.measure.timing import Times, time_calls
from ilc.measure.verdict import Verdict, draw_verdict
from ilc.pipeline.options import PathLike
from ilc.runtime.errors import InputError, OptionError, UnsupportedError
from ilc.runtime.model import Model, processor_for
from ilc.runtime.signature import Feeds, check_feeds, dimension_values
from ilc.writing import write_text

Function = Callable[[Any], Any]

# Short, so that the plain calls and the timed ones meet the same noise.
_TURN_SECONDS, _LEAST_ROUNDS = 0.002, 5
_BATCH_FACTORS = (2, 4, 8, 16, 32)


@dataclass(frozen=True)
class Profile:
    """Where one call's time goes. The fields are laid out in docs/profiling.md, and printing it gives a summary."""

    path: str
    target: str
    threads: int
    layers_ms: dict[str, float]
    host_ms: dict[str, float]
    call_ms: float
    profiling_overhead: float
    verdict: Verdict
    shapes: dict[str, list[int]]
    kernels: list[Kernel] = field(repr=False)
    latency: dict[str, Any] = field(repr=False)
    batches: list[dict[str, Any]] = field(repr=False)
    ceilings: dict[str, Any] | None = field(repr=False)

    def as_json(self) -> dict[str, Any]:
        return asdict(self)

    def save_html(self, path: PathLike) -> None:
        write_text(Path(path), page.page_text(self.as_json()))

    def save_trace(self, path: PathLike) -> None:
        write_text(Path(path), trace.trace_text(self.as_json()))

    def __str__(self) -> str:
        return display.as_text(summaries.of_profile(self.as_json()), width=160)


def profile(
    model: PathLike | Model,
    inputs: Any = None,
    *,
    preprocess: Function | None = None,
    postprocess: Function | None = None,
    threads: int | None = None,
    device: int | None = None,
    dims: Mapping[str, int] | None = None,
    seconds: float = 2,
) -> Profile:
    """Measure `postprocess(model.run(preprocess(inputs)))`, and say which layer owns its latency.

    model        an artifact, a loaded model that nothing else is calling, or an .onnx file, which runs on ONNX Runtime
    inputs       what `preprocess` takes; without one, what `run` takes, or a file. By default they are generated
    preprocess   from `inputs` to {name: array}. It is called many times on the same object
    postprocess  from {name: array} to anything
    dims         sizes for generated inputs
    seconds      about how long to time calls for
    """
    if not (isinstance(seconds, Real) and 0 < seconds < float("inf")):
        raise OptionError(f"seconds must be a positive number, not {seconds!r}")
    if not all(each is None or callable(each) for each in (preprocess, postprocess)):
        raise OptionError("preprocess and postprocess must be functions")
    with closing(open_subject(model, threads, device)) as subject:
        if not subject.meter:
            raise UnsupportedError(f"the runtime of {subject.path} has no timers; `ilc bench` can time it whole")
        if subject.model and subject.manifest["runtime"] == "decoder":
            from ilc.measure.decoding import one_step  # only decoders need the tokenizer's library

            dims = dict(dims or {})
            subject = one_step(subject, subject.model, dims.pop("past", None))
        is_made_up, stages = inputs is None and not preprocess, {"preprocess": preprocess} if preprocess else {}
        if dims and not is_made_up:
            raise OptionError("dims sizes generated inputs, so it cannot go with given ones")
        if not preprocess and (inputs is None or isinstance(inputs, str | os.PathLike)):
            if items := inputs and made.items_for(subject, Path(inputs)):
                inputs, stages = _as_given(items[0])
            else:
                inputs = chosen_inputs(subject, inputs and Path(inputs), dims or {})
        feeds = _chained(stages.values())(inputs)
        if not isinstance(feeds, Mapping):
            giver = "preprocess must give" if preprocess else "inputs must be"
            raise InputError(f"{giver} a dict from input name to array, not a {type(feeds).__name__}")
        if processor := subject.model and processor_for(subject.model, feeds):
            stages[processor.stage], feeds = processor.tensors, processor.tensors(feeds)
        try_out(subject, feeds, is_made_up)
        return _profile(subject, inputs, feeds, _Host(stages, postprocess), seconds)


@dataclass(frozen=True)
class _Host:
    before: Mapping[str, Function]  # by stage, in order
    after: Function | None


def _as_given(item: Item) -> tuple[Any, dict[str, Function]]:
    """A photo or a recording is decoded in each call."""
    return (item, {"decode": lambda each: each.read()}) if item.file else (item.read(), {})


def _chained(functions: Iterable[Function | None]) -> Function:
    """With no wrapper around a lone function, which would add to a small model's time."""
    given = list(filter(None, functions))
    return reduce(lambda first, second: lambda x: second(first(x)), given) if given else lambda x: x


def _timed(function: Function | None, totals: list[float], position: int) -> Function | None:
    def timed(x: Any) -> Any:
        start = time.perf_counter()
        result = function(x)  # type: ignore[misc]
        totals[position] += time.perf_counter() - start
        return result

    return function and timed


def _take_turns(subject: Subject, given: Any, host: _Host, seconds: float) -> tuple[list[Times], Any, Reading]:
    """Plain calls and timed ones. For each round of the latter, a call's mean seconds: in all, in the timers,
    inside the runtime, after the model, in each stage before it, and in each kernel."""
    assert subject.meter
    own, plain, rounds = [0.0] * (1 + len(host.before)), [], list[Times]()
    untimed = _chained([*host.before.values(), subject.run, host.after])
    after, *before = (_timed(each, own, n) for n, each in enumerate((host.after, *host.before.values())))
    timed = _chained([*before, subject.run, after])
    time_calls(untimed, given, min(seconds / 10, 0.2), 2)
    end = time.perf_counter() + seconds
    while len(rounds) < _LEAST_ROUNDS or time.perf_counter() < end:
        with subject.meter() as read:
            own[:] = [0] * len(own)
            times, reading = time_calls(timed, given, _TURN_SECONDS), read()
        plain.append(time_calls(untimed, given, _TURN_SECONDS))
        rounds.append(
            np.array([times.sum(), reading.clock, reading.inside, *own, *reading.kernels.values()]) / len(times)
        )
    return plain, np.array(rounds), reading


def _profile(subject: Subject, given: Any, feeds: Feeds, around: _Host, seconds: float) -> Profile:
    plain, rounds, last = _take_turns(subject, given, around, seconds)
    # The middle half of the rounds. Means of the same calls add up, where medians would not.
    middle = np.argsort(rounds[:, 0] - rounds[:, 1])[len(rounds) // 4 : len(rounds) - len(rounds) // 4]
    whole, clock, inside, after, *rest = (rounds[middle].mean(0) * 1e3).tolist()
    before, each = dict(zip(around.before, rest, strict=False)), rest[len(around.before) :]
    means = np.array([times.mean() for times in plain])
    kernels = _kernels(subject, feeds, inside, replace(last, kernels=dict(zip(last.kernels, each, strict=True))))
    ceilings = None if "gpus" in subject.manifest.get("requires", {}) else measure_ceilings(subject.threads)
    ceilings = ceilings and raised_to_fit(ceilings, kernels)
    kernels = against_ceilings(kernels, ceilings) if ceilings else kernels
    compute = min(sum(kernel.ms for kernel in kernels), inside)
    binding = max(whole - clock - sum(before.values()) - after - inside, 0)
    host = {"preprocess": 0.0, **before, "binding": binding, "postprocess": after}
    layers = {"compute": compute, "runtime": inside - compute, "host": sum(host.values())}
    batches = _sweep_batches(subject, feeds, seconds)
    return Profile(
        path=str(subject.path),
        target=subject.target,
        threads=subject.threads,
        layers_ms=layers,
        host_ms=host,
        call_ms=float(np.median(means)) * 1e3,
        profiling_overhead=float(np.median(rounds[:, 0] / means)) - 1,
        verdict=draw_verdict(subject.target, layers, host, kernels, batches),
        shapes=made.shapes_of(feeds),
        kernels=kernels,
        latency=latency_figures(np.concatenate(plain), batches[0]["batch"]),
        batches=batches,
        ceilings=asdict(ceilings) if ceilings else None,
    )


def _kernels(subject: Subject, feeds: Feeds, inside_ms: float, timed: Reading) -> list[Kernel]:
    manifest, signature = subject.manifest, subject.signature
    if manifest["runtime"].startswith("onnxruntime"):
        return profilers.onnx_runtime_nodes(subject, feeds, inside_ms)
    if manifest["runtime"] == "tensorrt":
        return profilers.tensorrt_layers(subject, feeds, min(sum(timed.kernels.values()), inside_ms))
    if subject.inner:
        signature, feeds = subject.inner(feeds)
    shapes = manifest["details"]["default_shapes"] | made.shapes_of(check_feeds(signature, feeds))
    sizes = dimension_values(signature, shapes)
    dimensions = [*(sizes[name] for name in signature.dimensions), *timed.unknowns]
    return [
        from_manifest(manifest["details"]["kernels"][n], ms, timed.repeats[n], dimensions)
        for n, ms in timed.kernels.items()
    ]


def _sweep_batches(subject: Subject, feeds: Feeds, seconds: float) -> list[dict[str, Any]]:
    """The model alone. It ends where the model refuses a batch, or a call grows long."""

    def figures(feeds: Feeds, size: int | None) -> dict[str, Any]:
        subject.run(feeds)
        found = latency_figures(time_calls(subject.run, feeds, seconds / 10, 3), size)
        return found | {"items_per_second": (size or 1) / found["p50_ms"] * 1e3}

    rows = [figures(feeds, first := made.batch_size(subject.signature, feeds))]
    on_host = not any(hasattr(x, "__dlpack_device__") and not isinstance(x, np.ndarray) for x in feeds.values())
    for size in (first * factor for factor in _BATCH_FACTORS) if first and on_host else ():
        if rows[1:] and rows[-1]["p50_ms"] / 1e3 > seconds / 8:
            break
        try:
            rows.append(figures(made.at_batch_size(subject.signature, feeds, size), size))
        except InputError:
            break
    return rows
