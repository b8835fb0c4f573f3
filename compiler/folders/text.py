"""What a folder says of text, beyond its tokenizer.json: how long it may be, and how it is prepared and padded."""

from ilc.folders.audio import token_of
from ilc.folders.locate import CONFIG, PROMPTS, SENTENCE_CONFIG, TOKENIZER_CONFIG
from ilc.folders.settings import Reading, Settings

# transformers writes 1e30 for a model with no limit.
_NO_LIMIT = 1 << 20
# The libraries take the first of these, and only then what tokenizer.json was last set to.
_LENGTHS = ((SENTENCE_CONFIG, "max_seq_length"), (TOKENIZER_CONFIG, "model_max_length"))


def text_settings(reading: Reading, is_length_given: bool) -> Settings:
    own = Settings()
    for file, key in () if is_length_given else _LENGTHS:
        with reading.of(file) as config:
            if "max_length" not in own and 0 < config.get(key, 0) < _NO_LIMIT:
                own |= reading.merged(file, {"max_length": int(config[key])}, None)
    with reading.of(CONFIG) as config:
        own["positions"] = int(config.get("max_position_embeddings", 0))
    with reading.of(TOKENIZER_CONFIG) as config:
        found = {key: config[key] for key in ("padding_side", "truncation_side") if key in config}
        found |= {"pad_token": str(token)} if (token := token_of(config, "pad_token")) else {}
        own |= reading.merged(TOKENIZER_CONFIG, found, None)
    with reading.of(SENTENCE_CONFIG) as config:
        own |= reading.merged(SENTENCE_CONFIG, {"lower_case": True} if config.get("do_lower_case") else {}, None)
    with reading.of(PROMPTS) as config:
        prompts = {name: text for name, text in config.get("prompts", {}).items() if text}
        if prompt := prompts.pop(config.get("default_prompt_name"), None):
            own |= reading.merged(PROMPTS, {"prompt": str(prompt)}, None)
    if prompts:
        named = ", ".join(f"{name}={text!r}" for name, text in prompts.items())
        reading.decline(PROMPTS, f"the prompts {named}", "put one before each text yourself")
    return own
