"""Calls a decoder's source model as its users do, handing its cache from each call to the next."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ilc.checking.oracles import RUNTIME, oracles
from ilc.generation.samples import random_samples
from ilc.passes.generation.decoder import Decoder
from ilc.passes.onnx_io.source import CallLoop, Source
from ilc.runtime.generation.interface import DECODER_TOKENS, ENCODED, TOKENS, Interface, with_mask
from ilc.runtime.runners import Call
from ilc.runtime.signature import Feeds

_SINGLE_STEPS = 2


def in_a_loop(source: Source, decoder: Decoder) -> Source:
    """As the artifact's `run` takes and gives, and with any encoder counted as part of it."""
    if encoder := decoder.encoder:
        source = replace(
            source, size=source.size + encoder.source.size, digests=source.digests + encoder.source.digests
        )
    return replace(source, loop=CallLoop(partial(scoring, decoder=decoder), partial(random_samples, decoder)))


def continuation(
    run: Call, interface: Interface, batch: int = 1, encoded: NDArray[Any] | None = None
) -> Callable[[NDArray[Any]], NDArray[Any]]:
    """A function from the next tokens [batch, count] to their logits."""
    past, tensors = 0, interface.empty(batch) | ({} if encoded is None else {ENCODED: encoded})

    def advance(tokens: NDArray[Any]) -> NDArray[Any]:
        nonlocal past, tensors
        results = run(interface.feeds(tokens, past, 0 if encoded is None else encoded.shape[1], tensors))
        past, tensors = past + tokens.shape[1], interface.carried(results, past, tensors)
        logits: NDArray[Any] = results[interface.logits]
        return logits.reshape(batch, -1, logits.shape[-1]).astype(np.float32, copy=False)

    return advance


def scoring(run: Call, decoder: Decoder, single_steps: int = _SINGLE_STEPS) -> Call:
    """A prompt in one call, which shows whether the model is causal, and then single tokens."""
    interface, encoder = decoder.interface, decoder.encoder
    encode = encoder and oracles(encoder.source)[RUNTIME]

    def call(feeds: Feeds) -> dict[str, Any]:
        tokens, encoded = feeds[DECODER_TOKENS if encoder else TOKENS][None], None
        if encoder and encode:
            encoded = encode(with_mask({encoder.input: feeds[encoder.input]}, encoder.mask))[encoder.output]
        for prompt in (1,) if interface.takes_one_token else (max(tokens.shape[1] - single_steps, 1), 1):
            parts = np.split(tokens, range(prompt, tokens.shape[1]), axis=1)
            logits = np.concatenate(list(map(continuation(run, interface, 1, encoded), parts)), axis=1)[0]
            if len(logits) == tokens.shape[1]:  # some exports score only the last token of a call
                break
        return {"logits": logits}

    return call
