"""What OpenAI's routes share: the models, the errors, and the parameters that a route knows."""

import time
from collections.abc import Callable, Collection, Mapping
from typing import Any

from ilc.runtime.errors import InputError, some
from ilc.serving.calls import Call, Refusal
from ilc.serving.catalog import Catalog, Record
from ilc.serving.json_text import encoded, field
from ilc.serving.served import Served

_STARTED = int(time.time())
_CODES = {401: "invalid_api_key", 404: "model_not_found", 413: "request_too_large", 503: "server_busy"}
# These change no answer.
_IGNORED = {"user", "store", "metadata", "service_tier", "prompt_cache_key", "safety_identifier", "parallel_tool_calls"}


def error_record(refusal: Refusal) -> Record:
    kind = "invalid_request_error" if refusal.status < 500 else "server_error"
    return {"error": {"message": str(refusal), "type": kind, "param": None, "code": _CODES.get(refusal.status)}}


def model_record(served: Served) -> Record:
    return {"id": served.name, "object": "model", "created": _STARTED, "owned_by": "ilc"}


def model_list(catalog: Catalog) -> Record:
    return {"object": "list", "data": list(map(model_record, catalog.models.values()))}


def chosen(catalog: Catalog, call: Call, given: Record, obstacle: Callable[[Served], str | None]) -> Served:
    """The model that the request names. With no name, the only one that fits the route."""
    if not (name := field(given, "model", str, default=None)):
        fitting = [name for name, served in catalog.models.items() if not obstacle(served)] or [*catalog.models][:1]
        if len(fitting) > 1:
            raise InputError(f"the request needs 'model', as one of {some(map(repr, fitting))}")
        (name,) = fitting
    if cause := obstacle(served := catalog.find(call, name)):
        raise InputError(f"the model {name!r} {cause}")
    return served


def check_parameters(given: Record, known: Collection[str], fixed: Mapping[str, Collection[Any]]) -> None:
    """`fixed` has the only values that some parameters may have. To pass over another would give a wrong answer."""
    for name, value in given.items():
        if value is None or name in known or name in _IGNORED or name == "model" or value in fixed.get(name, ()):
            continue
        if name in fixed:
            taken = "".join(f", or give {encoded(each).decode()}" for each in [*fixed[name]][:1])
            raise InputError(f"this server does not offer {name!r}. Leave it out{taken}.")
        raise InputError(f"there is no parameter {name!r}; there are {', '.join(sorted(known))}")
