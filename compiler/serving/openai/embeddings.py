"""/v1/embeddings."""

import base64
from collections.abc import Iterable, Mapping
from typing import Any

from ilc.runtime.errors import InputError
from ilc.runtime.processors import TEXT
from ilc.runtime.signature import TensorSpec
from ilc.serving.catalog import Catalog
from ilc.serving.exchange import Exchange, Reply, gathered
from ilc.serving.json_text import elements_of, encoded, field, with_list
from ilc.serving.openai.common import check_parameters, chosen
from ilc.serving.served import Inference, Job, Served

_OUTPUTS = ("embedding", "sentence_embedding")


def _output_of(served: Served) -> TensorSpec | None:
    return next((spec for spec in served.model.outputs if spec.name in _OUTPUTS and len(spec.shape or ()) == 2), None)


def _obstacle(served: Served) -> str | None:
    if TEXT in served.processor and _output_of(served):
        return None
    return "gives no embedding of a text. Compile an encoder from its folder, or with --tokenizer and --mean-pool"


async def embed(catalog: Catalog, exchange: Exchange) -> Reply:
    given, size = await exchange.json()
    served = chosen(catalog, exchange.call, given, _obstacle)
    output = _output_of(served)
    assert output and output.shape
    check_parameters(given, ("input", "encoding_format"), {"dimensions": [output.shape[1]]})
    if (form := field(given, "encoding_format", str, default="float")) not in ("float", "base64"):
        raise InputError(f"encoding_format must be 'float' or 'base64', not {form!r}")

    def read() -> Inference:
        return Inference({TEXT: _texts(given.get("input"))}, {output.name: form == "base64"})

    def item(index: int, vector: Any) -> Iterable[bytes]:
        record = {"object": "embedding", "index": index}
        if form == "float":
            return with_list(record, "embedding", elements_of(vector))
        return [encoded(record | {"embedding": base64.b64encode(vector.astype("<f4").tobytes()).decode()})]

    def write(job: Job, outputs: Mapping[str, Any]) -> Reply:
        usage = {"prompt_tokens": job.tokens, "total_tokens": job.tokens}
        items = (item(*each) for each in enumerate(outputs[output.name]))
        return Reply(list(gathered(with_list({"object": "list", "model": served.name, "usage": usage}, "data", items))))

    return await served.answer(exchange.call, size, read, write)


def _texts(given: Any) -> list[str]:
    texts = [given] if isinstance(given, str) else given
    if isinstance(texts, list) and texts and all(isinstance(each, str) for each in texts):
        return texts
    if isinstance(texts, list) and texts and isinstance(texts[0], int | list):
        raise InputError(
            "'input' holds token numbers, which clients make with OpenAI's tokenizer and not this model's. Send text: "
            "in LangChain, set check_embedding_ctx_length=False."
        )
    raise InputError("the request needs 'input' as a string, or as a list of one or more")
