"""From messages to a prompt's tokens, by the model's own template."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn

from jinja2 import Template
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import Tokenizer

from ..errors import InputError

# Templates spell control tokens from a role, as in '<|' + role + '|>'.
ROLES = ("system", "developer", "user", "assistant", "tool", "ipython", "function")
_STAND_INS = 0x10F000  # private-use characters
# transformers marks the assistant's text with this tag, for training.
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")

Encode = Callable[[Tokenizer, str], list[int]]


def compiled(template: str) -> Template:
    """With the settings, filters and functions that transformers gives it."""

    def refuse(message: str) -> NoReturn:
        raise ValueError(message)

    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.filters["tojson"] = lambda value, ensure_ascii=False, **how: json.dumps(
        value, ensure_ascii=ensure_ascii, **how
    )
    sandbox.globals |= {"raise_exception": refuse, "strftime_now": lambda form: datetime.now().strftime(form)}
    return sandbox.from_string(_GENERATION_TAG.sub(r"\1\2with\3", template))


class Chat:
    def __init__(self, template: str, names: Mapping[str, str], tokenizer: Tokenizer, ends: Sequence[int]) -> None:
        """`names` are the template's variables for special tokens, such as bos_token."""
        self._template, self._names, self._tokenizer = compiled(template), names, tokenizer
        added = tokenizer.get_added_tokens_decoder().items()
        self._controls = {token.content: number for number, token in added if token.special or number in ends}
        self._spelled = re.compile("|".join(map(re.escape, sorted(self._controls, key=len, reverse=True))) or "(?!)")
        self._stand_ins = {ord(first): _STAND_INS + n for n, first in enumerate({text[0] for text in self._controls})}

    def render(self, messages: Any, variables: Mapping[str, Any]) -> str:
        known = {"tools": None, "documents": None, "add_generation_prompt": True, **self._names, **variables}
        try:
            return self._template.render(known | {"messages": messages})
        except Exception as error:  # a template can raise whatever Python does
            raise InputError(f"the model's chat template refuses these messages: {error}") from error

    def tokens(self, messages: Any, variables: Any, encode: Encode) -> list[int]:
        """A second rendering, in which no message can begin a control token, shows those that the template wrote."""
        messages, variables = _checked(messages), {} if variables is None else variables
        if not isinstance(variables, Mapping):
            raise InputError(f"variables must be a dict for the chat template, not a {type(variables).__name__}")
        tokens = encode(self._tokenizer, self.render(messages, variables))
        inert = self.render(
            [{**self._inert(each), "role": each["role"]} for each in messages],
            {name: self._inert(value) for name, value in variables.items()},
        )
        own = [self._controls[text] for text in self._spelled.findall(inert)]
        if self._controls_in(tokens) == own:
            return tokens
        if self._known(self._controls_in(tokens := encode(self._restoring, inert))) != self._known(own):
            raise InputError("a message spells a control token, which this tokenizer cannot read as text; reword it")
        return tokens

    def _controls_in(self, tokens: list[int]) -> list[int]:
        controls = set(self._controls.values())
        return [token for token in tokens if token in controls]

    def _known(self, tokens: list[int]) -> list[int]:
        """Any text may come out as the unknown token."""
        return [token for token in tokens if token != self._controls.get(self._names.get("unk_token", ""))]

    def _inert(self, value: Any) -> Any:
        if isinstance(value, Mapping):
            return {self._inert(key): self._inert(each) for key, each in value.items()}
        if isinstance(value, list | tuple):
            return list(map(self._inert, value))
        return value.translate(self._stand_ins) if isinstance(value, str) else value

    @cached_property
    def _restoring(self) -> Tokenizer:
        """Its normalizer puts the characters back, after the control tokens have been found."""
        stored, pairs = json.loads(self._tokenizer.to_str()), self._stand_ins.items()
        steps = [{"type": "Replace", "pattern": {"String": chr(new)}, "content": chr(old)} for old, new in pairs]
        stored["normalizer"] = {"type": "Sequence", "normalizers": [*steps, *filter(None, [stored["normalizer"]])]}
        for token in stored["added_tokens"]:
            token["normalized"] &= token["content"] not in self._controls
        return Tokenizer.from_str(json.dumps(stored))


def _checked(messages: Any) -> list[Mapping[str, Any]]:
    messages = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
    if not (isinstance(messages, list | tuple) and messages and all(isinstance(x, Mapping) for x in messages)):
        raise InputError('messages must be a list of one or more dicts, such as {"role": "user", "content": "Hello"}')
    for number, each in enumerate(messages):
        if each.get("role") not in ROLES:
            raise InputError(f"message {number} has the role {each.get('role')!r}; use one of {', '.join(ROLES)}")
        if not (isinstance(each.get("content"), str) or (each.get("content") is None and "tool_calls" in each)):
            raise InputError(f"the content of message {number} must be a string")
    return list(messages)
