"""`ilc run`."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
import numpy as np

import ilc
from ilc import display
from ilc.cli import report
from ilc.cli.answers import answer
from ilc.cli.terminal import PATH, artifact_argument, numbers, show
from ilc.runtime.errors import InputError, OptionError, some
from ilc.runtime.model import Model, parts_of
from ilc.runtime.processors.rows import stacked
from ilc.runtime.signature import Feeds, read_signature

if TYPE_CHECKING:
    from ilc.data.items import Item, Takes

Outputs = dict[str, Any]

_TEXTS_AT_ONCE = 1024
_MOST_SHOWN = 10  # when the outputs are saved


@click.command()
@artifact_argument
@click.argument("inputs", type=PATH, nargs=-1)
@click.option("--text", "texts", multiple=True, help="A text to run on. Repeatable.")
@click.option("--text-pair", "pairs", multiple=True, help="A second text, as for a reranker. Repeatable.")
@click.option("--prompt", help="What goes before each text.  [default: the model's]")
@click.option("--ids", metavar="1,0,20,...", help="Phoneme ids, for a Piper voice.")
@click.option("-o", "--output", type=PATH, help="Save the outputs: .npz, .npy, .wav, .flac, .png or .jpg.")
@click.option("--output-name", metavar="NAME", help="The output that a recording or a picture is made of.")
@click.option("--sample-rate", type=click.IntRange(1000, 655350), help="Of that recording.  [default: the model's]")
@click.option("--range", "limits", metavar="LOW,HIGH", callback=numbers(float, "-1,1"), help="Its black and its white.")
@click.option("--threads", type=int, help="[default: one for each core]")
@click.option("--device", type=int, help="The index of the GPU.  [default: 0]")
def run(
    path: Path,
    inputs: tuple[Path, ...],
    texts: tuple[str, ...],
    pairs: tuple[str, ...],
    prompt: str | None,
    ids: str | None,
    output: Path | None,
    threads: int | None,
    device: int | None,
    **saving: Any,
) -> None:
    """Run an artifact on text, photos, recordings, or the arrays in an .npz or .npy file.

    \b
    Examples:
      ilc run classifier.ilc photo.jpg
      ilc run reranker.ilc --text "the question" --text-pair "one passage" --text-pair "another"
      ilc run embedder.ilc sentences.txt -o embeddings.npy
      ilc run model.ilc inputs.npz -o outputs.npz
    """
    from ilc.data.feeds import read_feeds
    from ilc.data.items import Takes

    with ilc.load(path, threads, device=device) as model:
        takes = Takes(read_signature(model.manifest), model.manifest["processor"] or {})
        if model.manifest["runtime"] == "decoder" and (texts or any(x.suffix not in (".npy", ".npz") for x in inputs)):
            raise OptionError(
                f"{path} generates text, so `ilc run` gives it only arrays. Use `ilc generate` or `ilc chat`"
            )
        items = _items(path, takes, inputs, texts, pairs, ids)
        if output and output.resolve() in {each.resolve() for each in (path, *inputs, *_files(items or ()))}:
            raise OptionError(f"the output {output} is also an input of this command; give another name")
        _check_output(model, output, items, saving["output_name"])
        if prompt is not None and not (items and takes.processor.get("text")):
            raise OptionError("--prompt goes with text, for a model that takes it")
        if items is None:
            if takes.kind and not inputs:
                raise OptionError(f"give a file of {takes.kind}{', or --text' if 'text' in takes.processor else ''}")
            outputs = model.run(read_feeds(inputs[0], takes.signature) if inputs else {})
            written = _save(output, outputs, model, **saving) if output else []
            show(display.together([report.results(outputs), *[display.table(written)] * bool(written)]))
        else:
            _run_items(model, items, {} if prompt is None else {"prompt": prompt}, output, saving)


def _check_output(model: Model, path: Path | None, items: Sequence["Item"] | None, name: str | None) -> None:
    """Before the work, which may be long."""
    from ilc.data.outputs import PICTURE_FORMATS, SOUND_FORMATS

    names, media = [spec.name for spec in model.outputs], PICTURE_FORMATS | SOUND_FORMATS
    if name is not None and not (path and name in names):
        raise OptionError(f"--output-name goes with -o, and takes one of {some(names)}")
    if not (path and items):
        return
    if (suffix := path.suffix.lower()) not in (known := (".npz", ".npy", *media)):
        raise OptionError(f"the name of {path} must end in one of {', '.join(known)}")
    if suffix in media and len(items) > 1:
        raise OptionError(f"{path} can hold one result, and there are {len(items)} inputs; run them one at a time")
    if suffix == ".npy" and len(names) > 1 and name is None:
        raise OptionError(f"{path} can hold one array. Name an .npz file, or choose with --output-name: {some(names)}")


def _files(items: Sequence["Item"]) -> Iterator[Path]:
    return (item.file for item in items if item.file)


def _items(
    path: Path, takes: "Takes", inputs: Sequence[Path], texts: Sequence[str], pairs: Sequence[str], ids: str | None
) -> list["Item"] | None:
    """None for arrays."""
    from ilc.data.items import Item, id_feeds, items_in, text_items

    if sum(map(bool, (inputs, texts, ids))) > 1 or (pairs and not texts):
        raise OptionError("give one of files, --text and --ids. --text-pair goes with --text")
    if ids is not None:
        if "ids" not in takes.processor:
            raise OptionError(f"{path} takes no --ids. Compile a Piper voice from its folder, which has its .onnx.json")
        return [Item("--ids", partial(id_feeds, ids, takes, "--ids"))]
    if texts:
        return text_items(path, takes, texts, pairs)
    found = [items_in(each, takes) for each in inputs]
    if None in found and inputs[1:]:
        raise OptionError(f"{inputs[found.index(None)]} is not text, a photo or a recording, so it must be given alone")
    return [item for each in found for item in each or ()] or None


def _results(model: Model, items: Sequence["Item"], shared: Feeds) -> Iterator[tuple[Feeds, Outputs]]:
    from ilc.data.items import naming

    step = _TEXTS_AT_ONCE if "text" in (model.manifest["processor"] or {}) else 1
    for group in (items[start : start + step] for start in range(0, len(items), step)):
        each = [item.read() for item in group]
        if any(feeds.keys() != each[0].keys() for feeds in each):
            raise InputError("some of the files hold pairs and some hold single texts; run them apart")
        with naming(group[0].name + " or one after it" * bool(group[1:])):
            outputs = model.run({key: [x[key] for x in each] for key in each[0]} | {**shared} if step > 1 else each[0])
        for n, feeds in enumerate(each):
            yield feeds, {name: y[n : n + 1] for name, y in outputs.items()} if step > 1 else outputs


def _run_items(
    model: Model, items: Sequence["Item"], shared: Feeds, output: Path | None, saving: Mapping[str, Any]
) -> None:
    """`shared` goes with every item."""
    processor, kept = model.manifest["processor"] or {}, []
    encode = _encoder(model) if "text" in processor else None
    for number, (item, (feeds, outputs)) in enumerate(zip(items, _results(model, items, shared), strict=True)):
        if not output or number < _MOST_SHOWN:
            tokens = encode({**feeds, **shared})[0] if encode else None
            rows = answer(outputs, processor, tokens, {**shared, **feeds})
            heading = " | ".join(feeds.values()) if "text" in processor else item.name
            show(display.table([("input", heading)] * bool(items[1:]) + rows + [("", "")] * bool(items[1:])))
        kept += [outputs] * bool(output)
    if output:
        show(display.table(_save(output, _joined(kept, model), model, **saving) or [("saved", output)]))


def _encoder(model: Model) -> Any:
    from ilc.runtime.processors.loading import stored_tokenizer
    from ilc.runtime.processors.text import encoder

    return encoder(model.manifest["processor"]["text"], stored_tokenizer(parts_of(model)[0]), threads=1)


def _joined(results: Sequence[Outputs], model: Model) -> Outputs:
    """A row for each input, padded with zeros. An output with no batch axis, such as boxes, gets one."""
    if len(results) == 1:
        return results[0]
    leads = {spec.name: (spec.shape or [None])[0] is not None for spec in model.outputs}
    return {name: stacked([np.asarray(x[name][0] if leads[name] else x[name]) for x in results]) for name in leads}


def _save(
    path: Path, outputs: Outputs, model: Model, output_name: str | None, sample_rate: int | None, limits: Any
) -> list[display.Row]:
    from ilc.data.feeds import write_arrays
    from ilc.data.outputs import PICTURE_FORMATS, SOUND_FORMATS, write_picture, write_sound

    if limits and (len(limits) != 2 or not 0 < abs(limits[1] - limits[0]) < np.inf):
        raise OptionError("--range takes two different numbers, such as -1,1")
    if path.suffix.lower() in SOUND_FORMATS:
        return [(path, write_sound(path, outputs, output_name, sample_rate or _own_rate(model)))]
    if path.suffix.lower() in PICTURE_FORMATS:
        return [(path, write_picture(path, outputs, output_name, limits))]
    write_arrays(path, {output_name: outputs[output_name]} if output_name else outputs)
    return []


def _own_rate(model: Model) -> int | None:
    processor, noted = model.manifest["processor"] or {}, model.manifest["metadata"].get("sample_rate", "")
    return (processor.get("audio") or processor).get("sample_rate") or (int(noted) if noted.isdecimal() else None)
