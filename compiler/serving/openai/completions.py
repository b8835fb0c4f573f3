"""/v1/completions and /v1/chat/completions."""

import os
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, product
from typing import Any

from ilc.runtime.errors import InputError
from ilc.runtime.generation.decoder import Decoder
from ilc.serving.calls import check_limit
from ilc.serving.catalog import Catalog, Record, generator_of
from ilc.serving.exchange import Exchange, Reply, events, gathered
from ilc.serving.json_text import encoded, field, with_list
from ilc.serving.openai.common import check_parameters, chosen, error_record
from ilc.serving.served import Served
from ilc.serving.streams import Piece, Starter

_SAMPLING = (
    *("max_tokens", "temperature", "top_p", "seed", "stop", "presence_penalty", "frequency_penalty"),
    *("top_k", "repetition_penalty", "beams", "length_penalty"),  # which OpenAI lacks
)
_SHARED = (*_SAMPLING, "n", "stream", "stream_options", "logprobs")
_FIXED: dict[str, list[Any]] = {
    "best_of": [1],
    "echo": [False],
    "suffix": [""],
    "logit_bias": [{}],
    "tools": [[]],
    "functions": [[]],
    "tool_choice": ["none", "auto"],
    "response_format": [{"type": "text"}],
    "modalities": [["text"]],
}
_FINISH_REASONS = {"end": "stop", "stop": "stop", "length": "length"}
_COMPLETION_TOKENS = 16  # OpenAI's default
# A text holds the cache for its greatest length from the start, so "until the context ends" would let few run at once.
_CHAT_TOKENS = 1024
_MOST_TEXTS = 128
_LEAST_LOGPROB = -9999.0  # JSON has no infinity


@dataclass(frozen=True)
class _Token:
    text: str
    logprob: float
    likeliest: list[tuple[str, float]]


@dataclass(frozen=True)
class _Form:
    """Of a route's answers."""

    prefix: str
    whole: str
    chunk: str
    choice: Callable[[str, bool, bool], Record]  # given the text, and whether it is a chunk and is the first
    logprobs: Callable[[list[_Token], int], Record]  # given the characters before them


def _obstacle(served: Served) -> str | None:
    if not served.generator:
        return "does not generate text. Compile a decoder from its folder"
    return "transcribes; use /v1/audio/transcriptions" if "speech" in served.generator.decoder.described else None


def _chat_obstacle(served: Served) -> str | None:
    if served.generator and served.generator.decoder.template is None:
        return _obstacle(served) or "has no chat template; use /v1/completions"
    return _obstacle(served)


async def complete(catalog: Catalog, exchange: Exchange) -> Reply:
    given, _ = await exchange.json()
    served, prompt = chosen(catalog, exchange.call, given, _obstacle), given.get("prompt")
    check_parameters(given, (*_SHARED, "prompt"), _FIXED)
    prompts = prompt if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list) else [prompt]
    how = {name: given.get(name) for name in (*_SAMPLING, "logprobs")}
    usual = None if generator_of(served).decoder.source else _COMPLETION_TOKENS  # which would cut a translation short
    return await _answer(served, exchange, given, _COMPLETION, len(prompts), lambda decoder: prompts, how, usual)


async def chat(catalog: Catalog, exchange: Exchange) -> Reply:
    given, _ = await exchange.json()
    served = chosen(catalog, exchange.call, given, _chat_obstacle)
    check_parameters(
        given, (*_SHARED, "messages", "max_completion_tokens", "top_logprobs", "chat_template_kwargs"), _FIXED
    )
    how = {name: given.get(name) for name in _SAMPLING}
    how["max_tokens"] = field(given, "max_completion_tokens", int, default=how["max_tokens"])
    if field(given, "logprobs", bool, default=False):
        how["logprobs"] = field(given, "top_logprobs", int, default=0)
    elif given.get("top_logprobs"):
        raise InputError("top_logprobs needs logprobs to be true")

    def prompts(decoder: Decoder) -> list[list[int]]:
        messages = [_message(each, decoder) for each in field(given, "messages", list)]
        return [decoder.chat_tokens(messages, given.get("chat_template_kwargs"))]

    return await _answer(served, exchange, given, _CHAT, 1, prompts, how, _CHAT_TOKENS)


def _message(given: Any, decoder: Decoder) -> Any:
    """As templates expect it. Clients send an earlier answer back with a null for each key that it lacks."""
    if not isinstance(given, dict):
        return given
    message = {key: value for key, value in given.items() if value is not None}
    if isinstance(parts := message.get("content"), list):
        if others := [kind for part in parts if (kind := field(part, "type", str, "each part")) != "text"]:
            raise InputError(f"a message has a part of the type {others[0]!r}, and the model takes only text")
        message["content"] = "\n".join(field(part, "text", str, "each part") for part in parts)
    if message.get("role") == "developer" and "developer" not in (decoder.template or ""):
        message["role"] = "system"
    return message


async def _answer(
    served: Served,
    exchange: Exchange,
    given: Record,
    form: _Form,
    count: int,
    prompts: Callable[[Decoder], Sequence[Any]],
    how: Record,
    usual_tokens: int | None,
) -> Reply:
    """`count` is that of the prompts."""
    call, generator, each = exchange.call, generator_of(served), field(given, "n", int, default=1)
    if not 1 <= each * count <= _MOST_TEXTS:
        raise InputError(f"n times the number of prompts must be from 1 to {_MOST_TEXTS}, not {each * count}")
    check_limit(each * count, call.limits.rows, "the request has {} texts", "--max-request-rows")
    is_streamed, options = field(given, "stream", bool, default=False), field(given, "stream_options", dict, default={})
    has_usage, seed = (
        field(options, "include_usage", bool, "stream_options", False),
        field(how, "seed", int, default=None),
    )

    def begin(starter: Starter) -> None:
        for prompt, number in product(prompts(starter.decoder), range(each)):
            starter.generate(prompt, how | {"seed": None if seed is None else (seed + number) % 2**64}, usual_tokens)

    prompt_tokens, pieces = await generator.start(call, begin)
    heading = {"id": f"{form.prefix}-{os.urandom(12).hex()}", "created": int(time.time()), "model": served.name}
    choice = partial(_choice, form, generator.decoder, how.get("logprobs"))

    def usage(generated: int) -> Record:
        read = prompt_tokens // each
        return {"usage": {"prompt_tokens": read, "completion_tokens": generated, "total_tokens": read + generated}}

    async def chunks() -> AsyncIterator[Record]:
        record, generated, written = heading | {"object": form.chunk}, 0, dict[int, int]()
        async for piece in pieces:
            yield (
                record
                | {"choices": [choice([piece], written.get(piece.index), True)]}
                | ({"usage": None} if has_usage else {})
            )
            written[piece.index], generated = (
                written.get(piece.index, 0) + len(piece.text),
                generated + len(piece.tokens),
            )
        if has_usage:
            yield record | {"choices": []} | usage(generated)

    if is_streamed:
        return events(chunks(), lambda error: error_record(call.refused(error)), b"data: [DONE]\n\n")
    texts: list[list[Piece]] = [[] for _ in range(each * count)]
    async for piece in pieces:
        texts[piece.index].append(piece)
    generated = sum(len(piece.tokens) for text in texts for piece in text)
    choices = ([encoded(choice(text, None, False))] for text in texts)
    body = gathered(with_list(heading | {"object": form.whole} | usage(generated), "choices", choices))
    return Reply(await call.work("serialize", generated * (1 + 64 * (how.get("logprobs") or 0)), partial(list, body)))


def _choice(
    form: _Form, decoder: Decoder, likeliest: int | None, pieces: list[Piece], written: int | None, is_chunk: bool
) -> Record:
    """`written` is the characters of the chunks before it, if there were any."""
    record = form.choice("".join(piece.text for piece in pieces), is_chunk, written is None)
    tokens = None if likeliest is None else list(_tokens(decoder, pieces, likeliest))
    return record | {
        "index": pieces[0].index,
        "logprobs": None if tokens is None else form.logprobs(tokens, written or 0),
        "finish_reason": _FINISH_REASONS.get(pieces[-1].finish_reason or ""),
    }


def _tokens(decoder: Decoder, pieces: list[Piece], likeliest: int) -> Iterator[_Token]:
    def text(token: int) -> str:
        """Some tokenizers drop the space before the first token."""
        once, twice = (decoder.tokenizer.decode([token] * times, skip_special_tokens=False) for times in (1, 2))
        return twice[len(once) :] or once

    for token, found in (pair for piece in pieces for pair in zip(piece.tokens, piece.logprobs, strict=True)):
        if token not in decoder.end_tokens:
            others = [(text(each), max(found[each], _LEAST_LOGPROB)) for each in [*found][:likeliest]]
            yield _Token(text(token), max(found[token], _LEAST_LOGPROB), others)


def _completion_logprobs(tokens: list[_Token], start: int) -> Record:
    return {
        "tokens": [each.text for each in tokens],
        "token_logprobs": [each.logprob for each in tokens],
        "top_logprobs": [dict(reversed(each.likeliest)) | {each.text: each.logprob} for each in tokens],
        "text_offset": list(accumulate((len(each.text) for each in tokens), initial=start))[:-1],
    }


def _chat_logprobs(tokens: list[_Token], start: int) -> Record:
    def entry(text: str, logprob: float) -> Record:
        return {"token": text, "logprob": logprob, "bytes": None if "\ufffd" in text else list(text.encode())}

    content = [entry(x.text, x.logprob) | {"top_logprobs": [entry(*each) for each in x.likeliest]} for x in tokens]
    return {"content": content, "refusal": None}


def _chat_choice(text: str, is_chunk: bool, is_first: bool) -> Record:
    return {"delta" if is_chunk else "message": ({"role": "assistant"} if is_first else {}) | {"content": text}}


_COMPLETION = _Form("cmpl", "text_completion", "text_completion", lambda text, *_: {"text": text}, _completion_logprobs)
_CHAT = _Form("chatcmpl", "chat.completion", "chat.completion.chunk", _chat_choice, _chat_logprobs)
