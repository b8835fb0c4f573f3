"""A loaded artifact."""

import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from . import artifact
from .errors import ArtifactError, InputError, MismatchError, OptionError, check_number, some
from .generation.speech import recording_of
from .generation.stream import Generation
from .labels import labelled, labelled_spec
from .machine import usable_cores
from .manifest import flattened
from .processors import HOW_TO_TAKE, Processor
from .runners import CLOSED, Call, LoadOptions, Runner, start_runner
from .self_check import self_check_fault
from .signature import Feeds, check_feeds
from .units import byte_count

if TYPE_CHECKING:
    from .generation.decoder import Decoder

MAX_THREADS = 256
_REMEMBERED_SHAPES = 256


class Model:
    """Made by `load`. `inputs` and `outputs` describe what `run` takes and gives; `manifest` is the build record."""

    def __init__(self, archive: artifact.Archive, options: LoadOptions) -> None:
        with artifact.reading(archive.path):
            self._signature = archive.signature
            self._runner: Runner | None = start_runner(archive, options)
        self._calls: dict[tuple[object, ...], Call] = {}
        self.inputs = self._signature.inputs
        self._labels = archive.manifest.labels
        self.outputs = tuple(labelled_spec(spec, self._labels) for spec in self._signature.outputs)
        self.manifest, self._archive, self._options = flattened(archive.manifest), archive, options
        self._processor: Processor | None = None  # started when it is first needed

    def run(self, feeds: Feeds) -> dict[str, Any]:
        """Compute {output name: new array} from {input name: array}. Several threads may call this at once.

        An encoder with a tokenizer also takes {"text": strings}, with "text_pair" for a second string each.
        An audio model also takes {"audio": samples, "sample_rate": hertz}.
        """
        try:
            # Names, types and shapes that passed the checks once skip them from then on.
            key: tuple[object, ...] = ()
            for name, array in feeds.items():
                key += name, array.dtype, array.shape
            call = self._calls[key]
        except (AttributeError, KeyError, TypeError):
            pass
        else:
            return call(feeds)
        if processor := processor_for(self, feeds):
            return processor.batching.run(self._check_and_run, processor.rows(feeds))
        return self._check_and_run(feeds)

    def _check_and_run(self, feeds: Feeds) -> dict[str, Any]:
        runner, calls = self._runner, self._calls
        if runner is None:
            raise ArtifactError(CLOSED)
        arrays = check_feeds(self._signature, feeds, runner.adopt)
        tensors = {spec.name: arrays[spec.name] for spec in self.inputs if spec.is_tensor and spec.name in arrays}
        call = labelled(runner.bind({name: array.shape for name, array in tensors.items()}), self._labels)
        if len(tensors) == len(arrays):
            if len(calls) >= _REMEMBERED_SHAPES:
                calls.clear()
            calls[tuple(x for name in feeds for x in (name, tensors[name].dtype, tensors[name].shape))] = call
        return call(arrays)

    def generate(
        self,
        prompt: str | Sequence[int] | None = None,
        *,
        max_tokens: int | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        stop: str | Sequence[str] | None = None,
        repetition_penalty: float | None = None,
        presence_penalty: float | None = None,
        frequency_penalty: float | None = None,
        logprobs: int | None = None,
        beams: int | None = None,
        length_penalty: float | None = None,
        audio: Any = None,
        sample_rate: int | None = None,
        language: str | None = None,
        task: str | None = None,
    ) -> Generation:
        """Continue or answer a text or a list of tokens, or transcribe a recording.

        Requests that are open at once share their steps, from any threads. Defaults come from the model's folder.

        max_tokens          by default 256, or as many as fit
        temperature         0 takes the likeliest token
        top_k               draw from this many of the likeliest tokens
        top_p               draw from the fewest of those that hold this share of their probability
        seed                makes the draws repeatable
        stop                strings at which the text ends. They are left out of it
        repetition_penalty  above 1, makes each token of the prompt or of the text so far less likely
        presence_penalty    is taken from the logit of each token that has been generated
        frequency_penalty   is taken from it once for each time
        logprobs            report each token's log-probability, and those of this many of the likeliest
        beams               search this many texts at once, and give the best
        length_penalty      the power of its length by which a beam's log-probability is divided
        audio, sample_rate  [samples] or [samples, channels], of any length, in place of a prompt
        language            that of the recording, such as "fr"; by default the model detects it
        task                "transcribe", or "translate" into English
        """
        how = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "seed": seed, "logprobs": logprobs}
        how |= {"presence_penalty": presence_penalty, "frequency_penalty": frequency_penalty}
        how |= {"repetition_penalty": repetition_penalty, "beams": beams, "length_penalty": length_penalty}
        decoder = decoder_of(self)
        asked = decoder.asked(how, max_tokens, stop)
        if audio is None and (sample_rate, language, task) != (None,) * 3:
            raise OptionError("sample_rate, language and task go with audio")
        if audio is None or (prompt is not None and "speech" in decoder.described):
            return decoder.generate(prompt, asked)
        if "speech" not in decoder.described:
            raise InputError(f"{self._archive.path} takes a prompt, and no audio")
        record = (self._archive.manifest.processor or {})["audio"]
        return decoder.transcribe(recording_of(audio, sample_rate, record, _processor_of(self)), language, task, asked)

    def chat(
        self, messages: str | Sequence[Mapping[str, Any]], *, variables: Mapping[str, Any] | None = None, **how: Any
    ) -> Generation:
        """Answer the last of these messages, each a dict of "role" and "content". A string is one from the user.

        `variables` go to the model's chat template, as "tools" would. The other arguments are those of `generate`.
        """
        return self.generate(decoder_of(self).chat_tokens(messages, variables), **how)

    @property
    def kv_bytes(self) -> int:
        """What the running requests of a decoder hold of its cache."""
        return decoder_of(self).scheduler.bytes_in_use

    def close(self) -> None:
        """Free the model's threads and memory, as soon as the calls that are running have ended."""
        runner, self._runner, self._calls, self._processor = self._runner, None, {}, None
        self._archive = replace(self._archive, entries={})
        if runner:
            runner.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        inputs, outputs = ([spec.name for spec in side] for side in (self.inputs, self.outputs))
        return f"<ilc.Model for {self.manifest['target']}: {inputs} -> {outputs}>"


def parts_of(model: Model) -> tuple[artifact.Archive, LoadOptions, Runner]:
    """For the profiler."""
    if model._runner is None:
        raise ArtifactError(CLOSED)
    return model._archive, model._options, model._runner


def processor_for(model: Model, feeds: object) -> Processor | None:
    """If the feeds are text or sound, and not the model's own inputs."""
    if not isinstance(feeds, Mapping) or feeds.keys() <= {spec.name for spec in model.inputs}:
        return None
    archive, _, runner = parts_of(model)
    if runner.decoder and feeds.keys() & HOW_TO_TAKE.keys():
        raise InputError(f"{archive.path} generates text, so text and audio go to generate (`ilc generate`)")
    if not feeds.keys() & HOW_TO_TAKE.keys() & (archive.manifest.processor or {}).keys():
        if missing := feeds.keys() & HOW_TO_TAKE.keys() - {spec.name for spec in model.inputs}:
            raise InputError(f"{archive.path} does not take {min(missing)}. {HOW_TO_TAKE[min(missing)]}.")
        if kinds := HOW_TO_TAKE.keys() & (archive.manifest.processor or {}).keys():
            known = some(repr(spec.name) for spec in model.inputs)
            raise InputError(
                f"unknown input among {some(map(repr, feeds))}. The model takes {min(kinds)!r}, or {known}."
            )
        return None
    return _processor_of(model)


def _processor_of(model: Model) -> Processor:
    archive, options, _ = parts_of(model)
    if not (started := model._processor):
        from .processors.loading import start_processor

        with artifact.reading(archive.path):
            started = model._processor = start_processor(archive, options)
    return started


def decoder_of(model: Model) -> "Decoder":
    archive, _, runner = parts_of(model)
    if not runner.decoder:
        raise OptionError(
            f"{archive.path} does not generate text. Compile a decoder from its folder, or with --tokenizer."
        )
    return runner.decoder


def checked_threads(threads: int | None) -> int:
    if threads is None:
        return min(usable_cores(), MAX_THREADS)
    if not isinstance(threads, Integral) or not 1 <= threads <= MAX_THREADS:
        raise OptionError(f"threads must be a whole number from 1 to {MAX_THREADS}, not {threads!r}")
    return int(threads)


def load(
    path: str | os.PathLike[str],
    threads: int | None = None,
    *,
    device: int | None = None,
    cuda_graphs: bool | None = None,
    kv_memory: int | str | None = None,
    contexts: int | None = None,
    runtime_cache: str | os.PathLike[str] | bool = True,
    self_check: bool = True,
) -> Model:
    """Open an artifact. `threads` is how many work on one call; by default, one for each core that may be used.

    For the GPU targets, `device` is the GPU's index, by default 0. `cuda_graphs` replays calls of repeated shapes; it
    is on by default for TensorRT, and off for ONNX Runtime.

    Code that could not run where it was built, as for a GPU or another platform, runs one stored input as it loads,
    and is refused if the answer is wrong; `self_check=False` skips that.

    For TensorRT, `contexts` is how many calls can run at once in each optimization profile, by default 2.
    `runtime_cache` is the folder where TensorRT-RTX keeps the kernels that it compiles, or False for none.

    For a decoder, `kv_memory` limits the cache: bytes, or a size such as "512MB". It is 1 GiB by default.

    An artifact holds machine code: load only those that you would trust as programs.
    """
    if not isinstance(path, str | os.PathLike):
        raise OptionError(f"load takes the path of an artifact, not a {type(path).__name__}")
    threads = checked_threads(threads)
    if device is not None and not (isinstance(device, Integral) and device >= 0):
        raise OptionError(f"device must be the index of a GPU, not {device!r}")
    if contexts is not None:
        check_number("contexts", contexts, Integral, 1)
    if not isinstance(runtime_cache, str | os.PathLike | bool) or runtime_cache == "":
        raise OptionError(f"runtime_cache must be a folder, True or False, not {runtime_cache!r}")
    archive = artifact.read(Path(path))
    with artifact.reading(archive.path):
        if (device is not None or cuda_graphs) and "gpus" not in flattened(archive.manifest)["requires"]:
            raise OptionError(f"device and cuda_graphs do not apply to {path}, which does not run on a GPU")
        if contexts is not None and archive.runtime != "tensorrt":
            raise OptionError(f"contexts does not apply to {path}, which has no TensorRT engine")
        if kv_memory is not None and archive.runtime != "decoder":
            raise OptionError(f"kv_memory does not apply to {path}, which does not generate text")
    limit = None if kv_memory is None else max(byte_count(kv_memory, "kv_memory"), 1)
    kernels = runtime_cache if isinstance(runtime_cache, bool) else Path(runtime_cache)
    options = LoadOptions(threads, device and int(device), cuda_graphs, limit, contexts, kernels)
    self_check = bool(self_check) and os.environ.get("ILC_SELF_CHECK") != "0"
    model = Model(archive, replace(options, self_check=self_check))
    if self_check:
        _check_or_close(model)
    return model


def _check_or_close(model: Model) -> None:
    archive, _, runner = parts_of(model)
    with ExitStack() as on_failure:
        on_failure.callback(model.close)
        if fault := self_check_fault(archive, runner):
            raise MismatchError(
                f"{archive.path} fails its self-check on this machine: {fault}. `ilc verify ARTIFACT MODEL` measures "
                "every output here. To load it all the same, pass self_check=False or set ILC_SELF_CHECK=0."
            )
        on_failure.pop_all()
