"""Two independent ways to run the source model as it came."""

import math
import sys
import time
import warnings
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import onnx

from ilc.checking.unsigned_weights import with_unsigned_weights
from ilc.passes.onnx_io.protos import tensor_proto
from ilc.passes.onnx_io.session import open_session
from ilc.passes.onnx_io.source import Processing, Source, embed, external_tensors
from ilc.runtime.labels import labelled
from ilc.runtime.runners import Call
from ilc.runtime.signature import Feeds

RUNTIME, REFERENCE = "onnxruntime", "onnx.reference"
# For the tensors that are alive together in a run that has limits, beside two copies of the largest weight. It covers
# those that shape inference cannot size.
_MOST_BYTES = 3 << 30

Oracle = Callable[[Feeds], dict[str, Any]]


class Refusal(Exception):
    """An oracle cannot run the model, or not on these inputs."""


class OverLimit(Refusal):
    """Of time or memory. The other oracle would need more of both."""


def oracles(source: Source, seconds: float | None = None) -> dict[str, Oracle]:
    """Each is set up on first use. ONNX Runtime comes first, because the reference can be a hundred times slower.

    `seconds` limits each run, whose memory is then limited too. An oracle that has overrun its time takes no more.
    """
    starts = {RUNTIME: partial(_onnx_runtime, seconds=seconds), REFERENCE: partial(_reference, seconds=seconds)}
    return {name: _lazy(partial(_as_the_artifact, start, source), seconds) for name, start in starts.items()}


def _as_the_artifact(start: Callable[[Source], Call], source: Source) -> Call:
    return (
        source.loop.around(start(source))
        if source.loop
        else with_processing(start(source), source.before, source.after)
    )


def with_processing(model: Call, before: Processing | None, after: Processing | None) -> Call:
    """Preprocessing and postprocessing run by themselves, on ONNX Runtime."""

    def opened(processing: Processing) -> Call:
        run, names = (
            open_session(processing.model.SerializeToString(), optimize=False, threads=1),
            processing.model.graph.input,
        )

        def call(tensors: Feeds) -> dict[str, Any]:
            results = run({info.name: tensors[name] for info, name in zip(names, processing.reads, strict=True)})
            return dict(zip(processing.gives, results.values(), strict=True))

        return labelled(call, processing.labels)

    first, last = before and opened(before), after and opened(after)

    def call(feeds: Feeds) -> dict[str, Any]:
        outputs = model({**feeds, **first(feeds)} if first else feeds)
        if not (after and last):
            return outputs
        return last({**feeds, **outputs}) | {name: y for name, y in outputs.items() if name not in after.reads}

    return call


def _lazy(start: Callable[[], Call], seconds: float | None) -> Oracle:
    @cache
    def started() -> Call | Exception:
        try:
            return start()
        except Exception as error:
            return error

    timeouts: list[TimeoutError] = []

    def run(feeds: Feeds) -> dict[str, Any]:
        try:
            if isinstance(call := timeouts[0] if timeouts else started(), Exception):
                raise call
            with warnings.catch_warnings(action="ignore"):
                return call(feeds)
        except TimeoutError as error:
            timeouts.append(error)
            raise OverLimit(f"the source model ran for over {seconds:.0f} seconds") from error
        except MemoryError as error:
            raise OverLimit(f"the source model needed over {_MOST_BYTES / 2**30:.2g} GiB") from error
        except Exception as error:
            raise Refusal(str(error).strip().partition("\n")[0][:400]) from error

    return run


def _onnx_runtime(source: Source, seconds: float | None) -> Call:
    # Declared output shapes can be as stale as any other annotation, and ONNX Runtime holds a model to them.
    outputs = list(source.model.graph.output)
    declared = [output.SerializeToString() for output in outputs]
    for output in outputs:
        if output.type.HasField("tensor_type"):
            output.type.tensor_type.ClearField("shape")
    serialized = with_unsigned_weights(source.model).SerializeToString()
    for output, original in zip(outputs, declared, strict=True):
        output.ParseFromString(original)
    folder = str(source.folder.absolute())
    largest = max((4 * math.prod(x.dims) for x in source.model.graph.initializer), default=0)
    limits: dict[str, Any] = {"seconds": seconds, "most_bytes": _MOST_BYTES + 2 * largest} if seconds else {}
    return open_session(serialized, optimize=False, threads=1, folder=folder, replaced=source.replaced, **limits)


def _reference(source: Source, seconds: float | None) -> Call:
    from onnx.reference import ReferenceEvaluator  # slow to import, and seldom needed

    model = onnx.ModelProto()
    model.CopyFrom(source.model)
    for tensor in (each for each in model.graph.initializer if each.name in source.replaced):
        tensor.CopyFrom(tensor_proto(tensor.name, source.replaced[tensor.name]))
    for tensor in list(external_tensors(model.graph)):
        embed(tensor, source.folder)
    evaluator = ReferenceEvaluator(model)

    def call(feeds: Feeds) -> dict[str, Any]:
        deadline, before = time.monotonic() + (seconds or math.inf), sys.getprofile()

        def watch(*_: object) -> None:
            if time.monotonic() > deadline:
                raise TimeoutError

        sys.setprofile(watch)  # the evaluator has no way to be stopped
        try:
            return dict(zip(evaluator.output_names, evaluator.run(None, dict(feeds)), strict=True))
        finally:
            sys.setprofile(before)

    return call
