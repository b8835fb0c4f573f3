"""A model as the server holds it: its replicas and their queues, and the checks that come before its work."""

import asyncio
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from time import monotonic
from typing import Any, TypeVar

import numpy as np

from ilc.formulas import size_at
from ilc.runtime.batching.batcher import request_for
from ilc.runtime.batching.independence import find_joiner
from ilc.runtime.batching.queue import BatchQueue, Request
from ilc.runtime.batching.rows import Joiner, Outputs
from ilc.runtime.errors import InputError, UnsupportedError
from ilc.runtime.generation.interface import TOKENS
from ilc.runtime.model import Model, parts_of, processor_for
from ilc.runtime.processors import AUDIO, PROMPT, SAMPLE_RATE, TEXT, TEXT_PAIR, Processor
from ilc.runtime.signature import Feeds, TensorSpec, check_names, dimension_values, read_signature
from ilc.serving.calls import Call, check_limit, copying
from ilc.serving.json_text import NUMBER_BYTES
from ilc.serving.metrics import Metrics
from ilc.serving.settings import Service
from ilc.serving.streams import TextGenerator
from ilc.serving.tensors import as_tensor, check_servable

Result = TypeVar("Result")
Sizes = Mapping[str, tuple[int, int]]  # by output, its elements and the bytes of one

VERSION = "1"  # of each model

# Text is counted before it is tokenized too, since that takes a second for each megabyte.
_CHARACTERS_A_TOKEN = 16
_RAW_INPUTS = {
    TEXT: [TensorSpec(name, "object", None) for name in (TEXT, TEXT_PAIR, PROMPT)],
    AUDIO: [TensorSpec(AUDIO, "float32", None), TensorSpec(SAMPLE_RATE, "int64", None)],
}


@dataclass(frozen=True)
class Inference:
    feeds: Feeds
    outputs: Mapping[str, bool]  # those that are wanted, and whether each goes as binary data
    id: str | None = None


@dataclass(frozen=True)
class Job:
    asked: Inference
    request: Request
    tokens: int
    response_bytes: int  # as far as the shapes of the inputs tell


class Served:
    def __init__(self, name: str, replicas: Sequence[Model], service: Service, metrics: Metrics) -> None:
        self.name, self.model, self._replicas, self._limits = name, replicas[0], replicas, service.limits
        check_servable(self.model.inputs, self.model.outputs)
        self._signature, self.processor = read_signature(self.model.manifest), self.model.manifest["processor"] or {}
        self.generator = TextGenerator(name, replicas, metrics) if parts_of(self.model)[2].decoder else None
        raw = [
            spec for kind in _RAW_INPUTS if kind in self.processor and not self.generator for spec in _RAW_INPUTS[kind]
        ]
        self._own_inputs = {spec.name for spec in self.model.inputs}
        self.reads_audio = AUDIO in self.processor
        self.inputs = {spec.name: spec for spec in (*raw, *self.model.inputs)}
        for model in replicas if raw else ():
            processor_for(model, {raw[0].name: None})  # so that no request waits for it to start

        joiners: list[Joiner | None] = [None] * len(replicas)
        try:
            joiners = [find_joiner(model, service.max_batch) for model in replicas]
            self.batching = f"up to {min(each.most for each in joiners if each)} rows"
            self.batching += f", within {service.max_wait_ms:g} ms" if service.max_wait_ms else ""
        except UnsupportedError as refusal:
            self.batching = "continuous" if self.generator else f"none, since {str(refusal).rpartition('. ')[0]}"
        self._joiner, wait = joiners[0], service.max_wait_ms and service.max_wait_ms / 1e3
        self._most_rows = self._joiner.most if self._joiner else 1
        runs = (partial(self._run_batch, *pair) for pair in zip(replicas, joiners, strict=True))
        # Admission bounds them, but the request of a client who has left stays until its turn.
        self._pending = {BatchQueue(run, self._most_rows, wait, 2 * self._limits.requests): 0 for run in runs}
        self._sizes, self._checked_sizes = map(lru_cache(1024), (self._output_sizes, self._check_shapes))

        self._batch_rows = metrics.batch_rows.labels(name)
        metrics.queued.labels(name).set_function(self._queued)

    def close(self) -> None:
        for queue, model in zip(self._pending, self._replicas, strict=True):
            queue.close()
            model.close()

    async def answer(
        self, call: Call, size: int, read: Callable[[], Inference], write: Callable[[Job, Outputs], Result]
    ) -> Result:
        """`size` is the bytes that reading has to go through one by one."""
        job = await call.work("parse", size, lambda: self._job(read()))
        call.reserve_response(job.response_bytes)
        queue = min(self._pending, key=self._pending.__getitem__)
        self._pending[queue] += 1
        try:
            outputs = await asyncio.wrap_future(queue.submit(job.request))
        finally:
            self._pending[queue] -= 1
        request = job.request
        call.stages.update(queue=request.start - request.arrival, compute=monotonic() - request.start)

        def written() -> Result:
            tensors = {name: as_tensor(name, outputs[name]) for name in job.asked.outputs}
            size = self._bytes(job.asked, {name: (y.size, y.itemsize) for name, y in tensors.items()})
            check_limit(size, call.limits.response_bytes, "the answer takes {} bytes", "--max-response-size")
            return write(job, tensors)

        costs = (_cost_to_write(outputs[name], is_binary) for name, is_binary in job.asked.outputs.items())
        return await call.work("serialize", sum(costs), written)

    def _job(self, asked: Inference) -> Job:
        if asked.feeds.keys() <= self._own_inputs or not (processor := processor_for(self.model, asked.feeds)):
            feeds = {name: asked.feeds[name] for name in self.inputs if name in asked.feeds}
            sizes = self._checked_sizes(*((name, x.shape) for name, x in feeds.items()))
            tokens = feeds[TOKENS].size if TOKENS in feeds else 0
            request = request_for(self._joiner, feeds, self._most_rows)
        else:
            request, shapes, tokens = self._from_raw(processor, asked.feeds)
            sizes = self._sizes(*shapes.items())
        check_limit(tokens, self._limits.tokens, "the request has {} tokens", "--max-request-tokens")
        return Job(asked, request, tokens, self._bytes(asked, sizes))

    def _check_shapes(self, *pairs: tuple[str, tuple[int, ...]]) -> Sizes:
        """Of the model's own inputs, whose types the protocol has checked."""
        shapes = dict(pairs)
        check_names(self._signature, shapes)
        dimension_values(self._signature, shapes)
        self._check_rows(max((shapes[x.name][0] for x in self.model.inputs if _has_rows(x, shapes)), default=0))
        return self._output_sizes(*pairs)

    def _from_raw(self, processor: Processor, feeds: Feeds) -> tuple[Request, dict[str, tuple[int, ...]], int]:
        if TEXT in processor.keys:
            feeds = {name: _texts(name, x) for name, x in feeds.items()}
            self._check_rows(count := max(map(len, feeds.values())))
            characters = sum(sum(map(len, x)) * (count if len(x) == 1 else 1) for x in feeds.values())
            limit, flag = _CHARACTERS_A_TOKEN * self._limits.tokens, f"{_CHARACTERS_A_TOKEN} times --max-request-tokens"
            check_limit(characters, limit, "the request has {} characters", flag)
        rows = processor.rows(feeds)
        longest = max(rows, key=lambda row: next(iter(row.values())).size)
        tensors = processor.batching.unpadded(rows)
        request = request_for(self._joiner if tensors else None, tensors or feeds, self._most_rows)
        shapes = {name: (len(rows), *x.shape) for name, x in longest.items()}
        return request, shapes, sum(len(row.get(TOKENS, ())) for row in rows)

    def _check_rows(self, count: int) -> None:
        check_limit(count, self._limits.rows, "the request has {} rows", "--max-request-rows")

    def _output_sizes(self, *shapes: tuple[str, tuple[int, ...]]) -> Sizes:
        """A size that depends on the data counts as 1."""
        labels = {spec.name: spec.shape or () for spec in self._signature.inputs}
        pairs = (pair for name, shape in shapes for pair in zip(labels[name], shape, strict=False))
        dimensions, sizes = {label: size for label, size in pairs if isinstance(label, str)}, {}
        for spec in (spec for spec in self._signature.outputs if spec.is_tensor):
            count = math.prod(size_at(size, dimensions, otherwise=1) for size in spec.shape or ())
            sizes[spec.name] = count, spec.numpy_type.itemsize
        return sizes

    @staticmethod
    def _bytes(asked: Inference, sizes: Sizes) -> int:
        """An output that is not sent still takes memory."""
        return sum(n * (each if asked.outputs.get(name, True) else NUMBER_BYTES) for name, (n, each) in sizes.items())

    def _run_batch(self, model: Model, joiner: Joiner | None, batch: Sequence[Request]) -> list[Outputs]:
        requests = [each.feeds for each in batch]
        results = joiner.run(requests) if joiner else [model.run(*requests)]
        with suppress(StopIteration, TypeError):  # a model with no inputs, or a scalar first
            self._batch_rows.observe(sum(len(next(iter(feeds.values()))) for feeds in requests))
        return results

    def _queued(self) -> int:
        return sum(len(queue.waiting) for queue in self._pending) + (self.generator.queued if self.generator else 0)


def _has_rows(spec: TensorSpec, shapes: Mapping[str, tuple[int, ...]]) -> bool:
    return len(shapes.get(spec.name, ())) > 1 and not (spec.shape and isinstance(spec.shape[0], int))


def _cost_to_write(result: Any, is_binary: bool) -> int:
    """As bytes of text to read. A number is written in the time of five."""
    count = int(result.size) if isinstance(result, np.ndarray) else sum(map(len, result))
    return copying(count * np.float64().itemsize) if is_binary else 5 * count


def _texts(name: str, given: Any) -> list[str]:
    """Triton's clients often send a column of them."""
    if not isinstance(given, np.ndarray):
        return list(given)
    if given.dtype != object:
        raise InputError(f"input {name!r} cannot go with text. Give either text or the model's own inputs")
    return list(given.flat)
