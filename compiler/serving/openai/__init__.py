"""OpenAI's routes, for the artifacts that fit them."""

from collections.abc import Awaitable, Callable

from ilc.serving.catalog import Catalog
from ilc.serving.exchange import Exchange, Reply
from ilc.serving.openai import audio, completions, embeddings
from ilc.serving.openai.common import error_record, model_list, model_record

__all__ = ["ROUTES", "error_record", "model_list", "model_record"]

ROUTES: dict[str, Callable[[Catalog, Exchange], Awaitable[Reply]]] = {
    "embeddings": embeddings.embed,
    "completions": completions.complete,
    "chat/completions": completions.chat,
    "audio/transcriptions": audio.transcribe,
    "audio/translations": audio.translate,
}
