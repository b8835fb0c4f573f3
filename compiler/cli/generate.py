"""`ilc generate` and `ilc chat`."""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

import ilc
from ilc.cli.terminal import PATH, artifact_argument, json_option, kv_memory_option, show, with_options
from ilc.runtime.errors import InputError, OptionError
from ilc.runtime.model import decoder_of

_MOST_SECONDS = 4 * 3600  # a recording is read whole
_OWN = "  [default: the model's, or {}]".format

_how_options = with_options(
    [
        click.option("--max-tokens", type=int, help=_OWN("256")),
        click.option("--temperature", type=float, help="0 takes the likeliest token." + _OWN(1)),
        click.option("--top-k", type=int, help="Draw from this many of the likeliest tokens."),
        click.option("--top-p", type=float, help="Draw from the fewest that hold this much probability."),
        click.option("--seed", type=int, help="Make the draws repeatable."),
        click.option("--stop", multiple=True, metavar="TEXT", help="End before this text. Repeatable."),
        click.option("--repetition-penalty", type=float, help="Above 1, a token of the prompt or text is less likely."),
        click.option("--presence-penalty", type=float, help="Taken from the logit of each token that was generated."),
        click.option("--frequency-penalty", type=float, help="Taken from it once for each time."),
        click.option("--beams", type=int, help="Search this many texts at once, and give the best." + _OWN(1)),
        click.option("--length-penalty", type=float, help="Higher favours longer beams." + _OWN(1)),
        click.option("--logprobs", type=int, metavar="N", help="With --json: each token's, and the N likeliest."),
        click.option("--threads", type=int, help="[default: one for each core]"),
        click.option("--device", type=int, help="The index of the GPU.  [default: 0]"),
        kv_memory_option,
        json_option,
    ]
)


@click.command()
@artifact_argument
@click.argument("prompt", required=False)
@click.option("--audio", type=PATH, help="A recording to transcribe, in place of a prompt.")
@click.option("--language", metavar="CODE", help="That of the recording, such as fr.  [default: detected]")
@click.option("--task", metavar="NAME", help="transcribe, or translate into English.")
@_how_options
def generate(path: Path, prompt: str | None, audio: Path | None, as_json: bool, **how: Any) -> None:
    """Continue, answer or translate a prompt, or transcribe a recording. A prompt of - is read from standard input."""
    if (prompt is None) == (audio is None):
        raise OptionError("give either a prompt or --audio")
    with _loaded(path, as_json, how) as model:
        stream = model.generate(prompt and _text(prompt), **how, **_recording(audio))
        if not _print(stream, as_json) and decoder_of(model).template and not as_json:
            click.echo("The model added nothing. It is tuned for chat, so ask it with `ilc chat`.", err=True)


@click.command()
@artifact_argument
@click.argument("message", required=False)
@click.option("--system", metavar="TEXT", help="A system message.  [default: the model's]")
@_how_options
def chat(path: Path, message: str | None, system: str | None, as_json: bool, **how: Any) -> None:
    """Ask a model that has a chat template. A message of - is read from standard input.

    With no message, each line that you type is one. Ctrl-C cuts an answer short, and Ctrl-D ends the chat.
    """
    history = [] if system is None else [{"role": "system", "content": system}]
    with _loaded(path, as_json, how) as model:
        _ = decoder_of(model).chat  # so that a model with no template says so before anything is typed
        if message is not None:
            _print(model.chat([*history, {"role": "user", "content": _text(message)}], **how), as_json)
            return
        for line in _lines():
            asked = [*history, {"role": "user", "content": line}]
            try:
                history = [*asked, {"role": "assistant", "content": _print(model.chat(asked, **how), as_json)}]
            except (InputError, KeyboardInterrupt) as error:
                if not sys.stdin.isatty():
                    raise
                click.echo(f"\n{error} That turn is forgotten.".replace("\n ", "\n"), err=True)


def _loaded(path: Path, as_json: bool, how: dict[str, Any]) -> ilc.Model:
    """It takes its own options out of `how`."""
    if how["logprobs"] is not None and not as_json:
        raise OptionError("--logprobs goes with --json")
    return ilc.load(path, how.pop("threads"), device=how.pop("device"), kv_memory=how.pop("kv_memory"))


def _text(argument: str) -> str:
    return sys.stdin.buffer.read().decode("utf-8-sig", "surrogateescape") if argument == "-" else argument


def _lines() -> Iterator[str]:
    while True:
        click.echo("> " * sys.stdin.isatty(), nl=False, err=True)
        if not (line := sys.stdin.readline()):
            return
        if line := line.lstrip("\ufeff").strip():
            yield line


def _recording(path: Path | None) -> dict[str, Any]:
    from ilc.data.media import read_sound

    if path is None:
        return {}
    if (seconds := read_sound(path, 0)[2]) > _MOST_SECONDS:
        raise InputError(f"{path} lasts {seconds / 3600:.1f} hours, and the limit is {_MOST_SECONDS // 3600}; split it")
    samples, rate, _ = read_sound(path, _MOST_SECONDS)
    if not len(samples):
        raise InputError(f"{path} holds no sound")
    return {"audio": samples.mean(1) if samples.shape[1] > 2 else samples, "sample_rate": rate}


def _print(stream: ilc.Generation, as_json: bool) -> str:
    """As it comes. It gives the whole text."""
    text = ""
    with stream:
        for piece in stream:
            text += piece
            click.echo("" if as_json else piece, nl=False)
    if as_json:
        record: dict[str, Any] = {"text": text, "finish_reason": stream.finish_reason}
        record |= {"prompt_tokens": stream.prompt_tokens, "tokens": stream.tokens}
        show("", record | ({"logprobs": stream.logprobs} if stream.logprobs else {}), True)
        return text
    click.echo()
    if stream.finish_reason == "length" and sys.stderr.isatty():
        click.echo("The text is cut off at --max-tokens.", err=True)
    return text
