"""Decoders: `ilc bench` times their requests, and `ilc profile` one of their steps."""

import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from ilc.measure.meters import meter_of
from ilc.measure.subjects import ONNX_FILE, Subject, open_onnx
from ilc.measure.timing import Times, alternate, ratio, wait_for_idle_threads
from ilc.pipeline.options import Progress
from ilc.runtime.errors import OptionError
from ilc.runtime.generation.decoder import STEP, Asked, Decoder
from ilc.runtime.generation.pages import SOURCE_INPUTS, STEP_INPUTS
from ilc.runtime.generation.requests import pages_for
from ilc.runtime.generation.sampling import Sampling
from ilc.runtime.model import Model, checked_threads, decoder_of, load, parts_of
from ilc.runtime.runners import Call, native
from ilc.runtime.signature import Dimension, Feeds, Signature, TensorSpec, check_feeds

Row = dict[str, Any]
# Given the prompts of requests that start together, the seconds after which each gets each of its tokens.
Contender = Callable[[np.ndarray[Any, Any]], Times]

PROFILED_PAST = 128


@dataclass(frozen=True)
class Load:
    concurrency: Sequence[int] = (1, 8)
    prompt_tokens: int = 64
    max_tokens: int = 64
    kv_memory: str | None = None

    @property
    def in_words(self) -> str:
        prompts = f"prompts of {self.prompt_tokens} random tokens (for speech, one window of zeros)"
        return f"{prompts}, each continued greedily by {self.max_tokens}"


def tokens_after(decoder: Decoder, max_tokens: int, prompt: Any) -> Iterator[int]:
    """Of a request that shares no pages, and goes on past any end token."""
    asked, first, source = Asked(Sampling(0), max_tokens, ends=False), decoder.signature.inputs[0], dict[str, Any]()
    if decoder.source.get("positions"):
        source = {first.name: np.zeros(first.shape, first.dtype)}
    elif decoder.source:
        source = dict(decoder.text_source(prompt))
    each, decoding = decoder.request(decoder.source["start"] if source else prompt.tolist(), asked, source)
    decoder.scheduler.submit(each := replace(each, shares=False))
    return decoder.scheduler.tokens_of(each, decoding.start)


def arrivals(decoder: Decoder, max_tokens: int, prompts: Any) -> Times:
    """Each request has a thread of its own."""
    start = time.perf_counter()

    def request(prompt: Any) -> list[float]:
        return [time.perf_counter() - start for _ in tokens_after(decoder, max_tokens, prompt)]

    with ThreadPoolExecutor(len(prompts)) as threads:
        return np.array(list(threads.map(request, prompts)))


def loop_arrivals(path: Path, threads: int, max_tokens: int) -> Contender:
    """Of a greedy loop around ONNX Runtime, with the requests as one batch."""
    from ilc.generation.token_loop import continuation
    from ilc.passes.generation.interface import read_interface
    from ilc.passes.onnx_io.source import read_source

    run, interface = open_onnx(path, threads).run, read_interface(read_source(path))
    if any(each.is_cross for each in interface.cache):
        raise OptionError("--baseline takes a decoder with no encoder; compare artifacts with each other instead")

    def contender(prompts: Any) -> Times:
        start, advance, tokens, times = time.perf_counter(), continuation(run, interface, len(prompts)), prompts, []
        for _ in range(max_tokens):
            tokens = advance(tokens)[:, -1:].argmax(-1)
            times.append(time.perf_counter() - start)
        return np.tile(times, (len(prompts), 1))

    return contender


def take_turns(contenders: Sequence[Contender], prompts: Any, rounds: int) -> list[Times]:
    """For each, [round, request, token]. A first round warms up, and is left out."""

    def turn(contender: Contender) -> Times:
        wait_for_idle_threads()
        return contender(prompts)

    return [np.array(each[1:]) for each in alternate([partial(turn, each) for each in contenders], rounds + 1)]


def bench_generation(
    paths: Sequence[Path], baseline: Path | None, threads: Sequence[int], rounds: int, how: Load, progress: Progress
) -> list[Row]:
    """Speeds are against the baseline, or else the first artifact."""
    rows = []
    for count in threads or [checked_threads(None)]:
        with ExitStack() as stack:
            progress("loading")
            models = [stack.enter_context(load(path, count, kv_memory=how.kv_memory)) for path in paths]
            decoders = list(map(decoder_of, models))
            contenders: list[Contender] = [partial(arrivals, each, how.max_tokens) for each in decoders]
            names = [(path, model.manifest["target"]) for path, model in zip(paths, models, strict=True)]
            if baseline:
                contenders.insert(0, loop_arrivals(baseline, count, how.max_tokens))
                names.insert(0, (baseline, ONNX_FILE))
            vocabulary = min(each.vocabulary for each in decoders)
            for requests in how.concurrency:
                progress(f"timing {requests} requests at once with threads={count}")
                prompts = np.random.default_rng(0).integers(0, vocabulary, (requests, how.prompt_tokens))
                found = take_turns(contenders, prompts, rounds)
                for (path, target), times in zip(names, found, strict=True):
                    speed = ratio(found[0].max((1, 2)).tolist(), times.max((1, 2)).tolist())
                    setting = {"path": str(path), "target": target, "threads": count, "concurrency": requests}
                    rows.append(setting | _figures(times) | {"speed": None if times is found[0] else asdict(speed)})
    return rows


def _figures(times: Times) -> Row:
    parts = {"ttft": times[..., 0], "tpot": np.diff(times)}
    return {
        f"{name}_p{level}_ms": float(np.percentile(seconds, level)) * 1e3
        for name, seconds in parts.items()
        for level in (50, 99)
    } | {"tokens_per_second": float(np.median(times[0].size / times.max((1, 2))))}


def one_step(subject: Subject, model: Model, past: int | None) -> Subject:
    """In place of the whole artifact: the next token of `batch` sequences, each after `past` others."""
    archive, options, _ = parts_of(model)
    step, decoder = replace(archive, program=STEP), decoder_of(model)
    if "interface" in decoder.described:
        raise OptionError(
            f"{archive.path} has no step of its own to profile. Compile the decoder's file alone for that"
        )
    past = min(PROFILED_PAST, decoder.context - 1) if past is None else past
    if not 0 <= past < decoder.context:
        raise OptionError(f"past must be below the context of {decoder.context} tokens")
    runner, each = native.start(step, options, writes_inputs=True), pages_for(past + 1)
    source = decoder.source and (decoder.source["positions"] or PROFILED_PAST)
    specs = (TensorSpec(STEP_INPUTS[0], "int64", ("batch",)),)
    signature = Signature(specs, (), {"batch": Dimension(1, None, 64)})

    @cache
    def prepared(batch: int) -> tuple[Call, dict[str, Any]]:
        rows, width = np.arange(batch), max(each, pages_for(source or 0))
        pages = np.arange(batch * width * (1 + bool(source))).reshape(-1, width)
        memory = np.full((pages.size, decoder.scheduler.cache.page_bytes // 4), 0.01, np.float32)
        feeds: dict[str, Any] = dict(
            zip(STEP_INPUTS, (rows, np.full(batch, past), rows, pages, rows, memory), strict=True)
        )
        feeds |= dict(zip(SOURCE_INPUTS, (batch + rows, np.full(batch, source - 1)), strict=True)) if source else {}
        return runner.bind({name: x.shape for name, x in feeds.items()}), feeds

    def run(feeds: Feeds) -> dict[str, Any]:
        call, rest = prepared(len((given := check_feeds(signature, feeds))[STEP_INPUTS[0]]))
        return call(rest | given)

    def inner(feeds: Feeds) -> tuple[Signature, Feeds]:
        return step.signature, prepared(len(feeds[STEP_INPUTS[0]]))[1]

    return replace(subject, signature=signature, run=run, meter=meter_of(step, runner), inner=inner)
