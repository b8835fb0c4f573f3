"""What a folder says of generation: the context, the end tokens, how tokens are chosen, and how a prompt is made."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from jinja2 import TemplateSyntaxError

from ilc.folders.locate import (
    CHAT_TEMPLATE,
    CONFIG,
    ENCODER,
    GENAI_CONFIG,
    GENERATION_CONFIG,
    SPECIAL_TOKENS,
    TOKENIZER_CONFIG,
)
from ilc.folders.settings import Reading, Settings, listed, token_of
from ilc.runtime.errors import ModelError, OptionError
from ilc.runtime.generation.chat import compiled
from ilc.runtime.generation.decoder import DEFAULT_TOKENS
from ilc.runtime.generation.sampling import settled

_CONTEXTS = ("max_target_positions", "max_position_embeddings", "n_positions", "max_seq_len", "context_length")
_DRAWING = {"temperature": "temperature", "top_k": "top_k", "top_p": "top_p"}
_ARGUMENTS = {"repetition_penalty": "repetition_penalty", "num_beams": "beams", "length_penalty": "length_penalty"}
_COUNTS = {"no_repeat_ngram_size": "no_repeat_ngram_size", "min_new_tokens": "min_tokens"}
_FORCED = {"forced_bos_token_id": "forced_start", "forced_eos_token_id": "forced_end"}
# transformers does not save a setting that has its default.
_DEFAULT_TOP_K, _DEFAULT_LENGTH = 50, 20
# With the values at which they change nothing.
_NOT_HONOURED = {
    **dict.fromkeys(("num_beam_groups", "num_return_sequences", "typical_p", "encoder_repetition_penalty"), 1),
    **dict.fromkeys(("min_p", "epsilon_cutoff", "eta_cutoff", "diversity_penalty", "penalty_alpha", "top_h"), 0),
    **dict.fromkeys(("encoder_no_repeat_ngram_size", "sequence_bias", "force_words_ids", "stop_strings"), 0),
    **dict.fromkeys(("exponential_decay_length_penalty", "renormalize_logits", "return_timestamps"), 0),
    **dict.fromkeys(("dola_layers", "watermarking_config", "token_healing", "max_time", "no_speech_threshold"), 0),
    **dict.fromkeys(("logprob_threshold", "compression_ratio_threshold", "condition_on_prev_tokens"), 0),
    "guidance_scale": 1,
}


@dataclass(frozen=True)
class Generating:
    """The defaults are for a plain file."""

    context: int | None = None
    ends: tuple[int, ...] = ()
    template: str | None = None
    encoder: Path | None = None
    source_tokens: int | None = None  # the most that its table of positions allows
    start: int | None = None  # the decoder's first token, after an encoder
    settings: Settings = field(default_factory=dict)  # for the runner


def generation_settings(reading: Reading, is_context_given: bool, are_ends_given: bool) -> Generating:
    folder, has_encoder = reading.folder, ENCODER in reading.folder.beside
    file = next((name for name in (GENAI_CONFIG, GENERATION_CONFIG) if name in folder.beside), CONFIG)
    model_file = GENAI_CONFIG if file == GENAI_CONFIG else CONFIG
    with reading.of(model_file) as config:
        model = config.get("model") or config.get("text_config") or config
        context = next((int(model[key]) for key in _CONTEXTS if model.get(key)), None)
        source_tokens = int(model.get("max_position_embeddings", 0)) or None
        reading.take(model_file, *["context"] * bool(context and not is_context_given))
    with reading.of(file) as config:
        # Older releases of transformers keep these in config.json.
        own = {key: x for key, x in (model | config.get("search", config)).items() if x is not None}
        ends = tuple(map(int, _as_list(own.get("eos_token_id", []))))
        start = int(own["decoder_start_token_id"]) if "decoder_start_token_id" in own else None
        is_configured = file != CONFIG or has_encoder or "do_sample" in own
        settings = _search(reading, file, own, has_encoder) if is_configured else {}
        settings |= {"speech": _speech(reading, file, own, ends)} if "no_timestamps_token_id" in own else {}
        reading.take(file, *["end tokens"] * bool(ends and not are_ends_given), *["sampling"] * is_configured)
    template, variables = _chat_template(reading)
    settings |= {"template_variables": variables} if template else {}
    reading.take(ENCODER, *["encoder"] * has_encoder)
    encoder = folder.beside[ENCODER].path if has_encoder else None
    return Generating(context, ends, template, encoder, source_tokens, start, settings)


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _search(reading: Reading, file: str, own: Settings, has_encoder: bool) -> Settings:
    draws = own.get("do_sample") and own.get("num_beams", 1) == 1
    sampling = {name: own[key] for key, name in (_ARGUMENTS | (_DRAWING if draws else {})).items() if key in own}
    try:
        settled({}, sampling)
    except OptionError as error:
        raise ModelError(f"{reading.folder.beside[file].path} has a wrong setting: {error}") from error
    sampling = {"top_k": _DEFAULT_TOP_K} | sampling if draws else sampling | {"temperature": 0}
    sampling |= {name: max(int(own[key]), 0) for key, name in _COUNTS.items() if key in own}
    sampling |= {name: int(min(_as_list(own[key]))) for key, name in _FORCED.items() if key in own}
    sampling |= {key: [*map(int, own[key])] for key in ("suppress_tokens", "begin_suppress_tokens") if own.get(key)}
    sampling |= {"early_stopping": own["early_stopping"]} if own.get("early_stopping") else {}
    declined = [key for key, neutral in _NOT_HONOURED.items() if own.get(key) and own[key] != neutral]
    declined += ["do_sample"] * bool(own.get("do_sample") and not draws)
    if words := own.get("bad_words_ids"):
        sampling["suppress_tokens"] = [*sampling.get("suppress_tokens", ()), *(int(x[0]) for x in words if not x[1:])]
        declined += ["bad_words_ids"] * any(x[1:] for x in words)
    # These two count the prompt, which is one token after an encoder.
    if own.get("min_length", 0) > 1 and has_encoder:
        sampling.setdefault("min_tokens", int(own["min_length"]) - 1)
    declined += ["min_length"] * (own.get("min_length", 0) > 1 and not has_encoder)
    most = int(own.get("max_new_tokens") or (own.get("max_length", 1) - 1) * has_encoder)
    length = own.get("max_length", _DEFAULT_LENGTH)
    declined += ["max_length"] * (not most and length != _DEFAULT_LENGTH and length < DEFAULT_TOKENS)
    if declined:
        reading.decline(file, ", ".join(listed(own, declined)), "tokens are chosen as they would be without it")
    return {"sampling": sampling} | ({"max_tokens": most} if most > 0 else {})


def _speech(reading: Reading, file: str, own: Settings, ends: tuple[int, ...]) -> Settings:
    languages = {name.strip("<|>"): int(token) for name, token in own.get("lang_to_id", {}).items()}
    tasks = {name: int(token) for name, token in own.get("task_to_id", {}).items()}
    speech = {
        "no_timestamps": int(own["no_timestamps_token_id"]),
        "end": ends[0],
        "languages": languages,
        "tasks": tasks,
    }
    if "max_initial_timestamp_index" in own:
        speech["latest_start"] = int(own["max_initial_timestamp_index"])
    forced = {token for _, token in own.get("forced_decoder_ids", ())}
    for key, known in (("language", languages), ("task", tasks)):
        wish = str(own.get(key, "")).strip("<|>") or next((name for name, x in known.items() if x in forced), None)
        if wish in known:
            speech[key] = wish
        elif wish:
            reading.decline(file, f"{key}={wish!r}", f"a call must give the {key}, by its code")
    return speech


def _chat_template(reading: Reading) -> tuple[str | None, dict[str, str]]:
    """And the special tokens that it may name."""
    with reading.of(TOKENIZER_CONFIG) as config:
        tokens = reading.folder.read(SPECIAL_TOKENS) | config
        named = {key: token_of(tokens, key) for key in tokens if key.endswith("_token")}
        file, template = TOKENIZER_CONFIG, config.get("chat_template")
        if isinstance(template, list):
            template = {each["name"]: each["template"] for each in template}["default"]
    if beside := reading.folder.beside.get(CHAT_TEMPLATE):
        try:
            file, template = CHAT_TEMPLATE, beside.path.read_text("utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise ModelError(f"cannot read {beside.path} as UTF-8 ({error}); copy it again") from error
    if not template:
        return None, {}
    try:
        compiled(str(template))
    except TemplateSyntaxError as error:
        reading.decline(file, f"the chat template ({error}, at its line {error.lineno})", "the model cannot chat")
        return None, {}
    reading.take(file, "chat template")
    return str(template), {key: text for key, text in named.items() if isinstance(text, str)}
