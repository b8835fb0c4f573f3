"""`ilc bench --scenario`: MLCommons' LoadGen sends the requests, on a schedule that does not wait for answers."""

import json
import math
import signal
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from ilc.extras import needed
from ilc.measure import decoding, inputs
from ilc.measure.bench import Plan, Row, chosen_inputs, try_out
from ilc.measure.subjects import Subject, open_onnx, open_subject
from ilc.measure.timing import take_turn
from ilc.pipeline.options import Progress
from ilc.runtime.batching.batcher import Batcher
from ilc.runtime.errors import OptionError, UnsupportedError
from ilc.runtime.generation.decoder import Decoder
from ilc.runtime.model import checked_threads, decoder_of, load

Done = Callable[[], None]

_SCENARIOS = {"single-stream": "SingleStream", "server": "Server", "offline": "Offline"}
_CALLERS = 64  # at once. Later requests wait for one, and that counts in their latency
_LEAST_QUERIES, _MOST_QUERIES = 16, 1_000_000
_USUAL_LOAD = 0.5  # of what the first contender sustains one request at a time


@dataclass(frozen=True)
class _System:
    """LoadGen's system under test. `answer` is given a function to call at a decoder's first token."""

    heading: Row
    answer: Callable[[Done], object]
    tokens: int = 0  # that a decoder generates for each request
    callers: int = _CALLERS


def bench_scenario(
    plan: Plan, name: str, qps: float | None, how: decoding.Load | None, progress: Progress
) -> dict[str, Any]:
    """`how` is for decoders."""
    loadgen, rows = needed("mlperf_loadgen", "loadgen", "--scenario"), []
    if how and plan.baseline:
        raise OptionError("--scenario takes no --baseline for a decoder; compare artifacts with each other instead")
    for threads in plan.threads or [checked_threads(None)]:
        with ExitStack() as stack:
            progress("loading")
            for system in _decoders(plan, how, threads, stack) if how else _models(plan, threads, stack):
                seconds = float(np.median(take_turn(system.answer, lambda: None, least=1)))
                qps = qps or _USUAL_LOAD / seconds
                progress(f"{name}: {system.heading['path']}")
                settings = _settings(loadgen, plan, name, qps, seconds, system.tokens)
                rows.append(system.heading | _figures(_run(loadgen, settings, system), name, system))
    described = how.in_words if how else None
    tables: dict[str, Any] = {"warm": [], "cold": [], "generation": [], "scenarios": rows}
    return {"inputs": described or ("given" if plan.inputs else "generated")} | tables


def _models(plan: Plan, threads: int, stack: ExitStack) -> Iterator[_System]:
    """An artifact is called through the batcher, where that takes it."""
    subjects = [open_onnx(plan.baseline, threads)] if plan.baseline else []
    subjects += [stack.enter_context(closing(open_subject(x, threads, plan.device))) for x in plan.artifacts]
    lead = subjects[bool(plan.baseline)]
    for size, subject in product(plan.batches or [0], subjects):
        feeds = chosen_inputs(lead, plan.inputs, plan.dims or {}, size or 1)
        feeds = inputs.at_batch_size(lead.signature, feeds, size) if size else feeds
        try_out(subject, feeds, is_made_up=not plan.inputs)
        run, callers = subject.run, 1
        with suppress(UnsupportedError):
            if subject.model:
                run, callers = stack.enter_context(Batcher(subject.model)).run, _CALLERS
        heading = _heading(subject, is_baseline=bool(plan.baseline) and subject is subjects[0])
        heading |= {"batch": inputs.batch_size(lead.signature, feeds), "shapes": inputs.shapes_of(feeds)}
        yield _System(heading, partial(_call, run, feeds), callers=callers)


def _heading(subject: Subject, is_baseline: bool) -> Row:
    return {"path": str(subject.path), "target": subject.target, "threads": subject.threads, "baseline": is_baseline}


def _call(run: Callable[[Any], object], feeds: Any, at_first_token: Done) -> None:
    run(feeds)


def _decoders(plan: Plan, how: decoding.Load, threads: int, stack: ExitStack) -> Iterator[_System]:
    def answer(decoder: Decoder, prompt: Any, at_first_token: Done) -> None:
        for count, _ in enumerate(decoding.tokens_after(decoder, how.max_tokens, prompt)):
            if not count:
                at_first_token()

    for path in plan.artifacts:
        decoder = decoder_of(model := stack.enter_context(load(path, threads, kv_memory=how.kv_memory)))
        prompt = np.random.default_rng(0).integers(decoder.vocabulary, size=how.prompt_tokens)
        heading = {"path": str(path), "target": model.manifest["target"], "threads": threads, "baseline": False}
        yield _System(heading | {"batch": None}, partial(answer, decoder, prompt), how.max_tokens)


def _settings(loadgen: Any, plan: Plan, name: str, qps: float, seconds: float, tokens: int) -> Any:
    """`seconds` is the time of a lone request."""
    rate = qps if name == "server" else 1 / seconds
    if (count := max(math.ceil(rate * plan.seconds), plan.least_calls, _LEAST_QUERIES)) > _MOST_QUERIES:
        raise OptionError(f"that would be {count} requests, and the limit is {_MOST_QUERIES}; lower --seconds")
    settings = loadgen.TestSettings()
    settings.scenario, settings.mode = getattr(loadgen.TestScenario, _SCENARIOS[name]), loadgen.TestMode.PerformanceOnly
    settings.min_query_count = settings.max_query_count = count
    settings.min_duration_ms, settings.use_token_latencies = 0, bool(tokens)
    settings.single_stream_expected_latency_ns, settings.offline_expected_qps = seconds * 1e9, rate
    settings.server_target_qps = qps
    return settings


@contextmanager
def _ending_at_ctrl_c() -> Iterator[None]:
    """LoadGen does not come back to Python until its test has ended."""
    before = signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)


def _run(loadgen: Any, settings: Any, system: _System) -> dict[str, Any]:
    """What LoadGen logs, by key."""
    failures: list[Exception] = []

    def respond(query: int) -> None:
        response = [loadgen.QuerySampleResponse(query, 0, 0, system.tokens)]
        try:
            if not failures:
                system.answer(partial(loadgen.FirstTokenComplete, response))
        except Exception as error:
            failures.append(error)
        loadgen.QuerySamplesComplete(response)  # LoadGen would wait for ever

    def issue(samples: list[Any]) -> None:
        for sample in samples:
            if settings.scenario == loadgen.TestScenario.SingleStream:
                respond(sample.id)
            else:
                callers.submit(respond, sample.id)

    with tempfile.TemporaryDirectory(prefix="ilc-") as folder, ThreadPoolExecutor(system.callers) as callers:
        log = loadgen.LogSettings()
        log.enable_trace, log.log_output.outdir, log.log_output.copy_summary_to_stdout = False, folder, False
        tested, library = loadgen.ConstructSUT(issue, lambda: None), loadgen.ConstructQSL(1, 1, *[lambda _: None] * 2)
        with _ending_at_ctrl_c():
            # By default, a file audit.config in the working folder would override the settings.
            loadgen.StartTestWithLogSettings(tested, library, settings, log, str(Path(folder, "audit.config")))
        loadgen.DestroyQSL(library)
        loadgen.DestroySUT(tested)
        lines = Path(folder, "mlperf_log_detail.txt").read_text(errors="replace").splitlines()
    if failures:
        raise failures[0]
    return {each["key"]: each["value"] for each in (json.loads(x.partition(" ")[2]) for x in lines if '"result_' in x)}


def _figures(logged: dict[str, Any], name: str, system: _System) -> Row:
    def percentile(kind: str, level: int) -> float | None:
        found = logged.get(f"result_{kind.format(f'{level}.00_percentile')}_ns")
        return None if found is None or name == "offline" else found / 1e6

    keys = ("qps_with_loadgen_overhead", "completed_samples_per_sec", "samples_per_second")
    rate = next(logged[f"result_{key}"] for key in keys if f"result_{key}" in logged)
    return {
        "scenario": name,
        **{f"p{level}_ms": percentile("{}_latency", level) for level in (50, 90, 99)},
        "ttft_p99_ms": percentile("first_token_{}_latency", 99),
        "tpot_p99_ms": percentile("time_per_output_token_{}", 99),
        "offered_per_second": logged.get("result_scheduled_samples_per_sec"),
        "requests_per_second": rate,
        "items_per_second": rate * (system.heading["batch"] or 1),
        "tokens_per_second": rate * system.tokens or None,
    }
