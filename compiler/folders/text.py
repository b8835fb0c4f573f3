"""What a folder says of text: its tokenizer, how long a text may be, and how it is prepared and padded."""

from pathlib import Path

from ilc.folders.locate import CONFIG, SENTENCE_CONFIG, SENTENCE_MODEL, TOKENIZER, TOKENIZER_CONFIG
from ilc.folders.settings import Reading, Settings, listed, token_of
from ilc.runtime.errors import some

# transformers writes 1e30 for a model with no limit.
_NO_LIMIT = 1 << 20
# The libraries take the first of these, and only then what tokenizer.json was last set to.
_LENGTHS = ((SENTENCE_CONFIG, "max_seq_length"), (TOKENIZER_CONFIG, "model_max_length"))
# transformers lets these override tokenizer.json.
_OVERRIDES = ("padding_side", "truncation_side", "add_prefix_space", "do_lower_case", "strip_accents")
_READ_ELSEWHERE = {"__version__", "activation_fn", "default_prompt_name", "model_type", "prompts", "similarity_fn_name"}


def tokenizer_of(reading: Reading, fits: bool) -> Path | None:
    """`fits` says that tokens are all that the model needs."""
    beside = reading.folder.beside
    if TOKENIZER in beside and fits:
        reading.take(TOKENIZER, "tokenizer")
        return beside[TOKENIZER].path
    if TOKENIZER in beside:
        reading.decline(TOKENIZER, "the tokenizer", f"the artifact takes no text. It needs {some(reading.inputs)}")
    elif TOKENIZER_CONFIG in beside:
        way_out = f"the artifact takes no text. Write a {TOKENIZER} with AutoTokenizer's save_pretrained"
        reading.decline(TOKENIZER_CONFIG, "a tokenizer of the older kind", way_out)
    return None


def text_settings(reading: Reading, is_length_given: bool) -> Settings:
    own = {} if is_length_given else _length(reading)
    with reading.of(CONFIG) as config:
        # A table with two rows past a round number, as RoBERTa's 514, keeps its first two for padding.
        rows = int(config.get("max_position_embeddings", 0))
        own["positions"] = rows - 2 if rows % 8 == 2 else rows
    with reading.of(TOKENIZER_CONFIG) as config:
        found = {key: config[key] for key in _OVERRIDES if key in config}
        found |= {"pad_token": str(token)} if (token := token_of(config, "pad_token")) else {}
        own |= reading.merged(TOKENIZER_CONFIG, found, None)
    with reading.of(SENTENCE_CONFIG) as config:
        own |= reading.merged(SENTENCE_CONFIG, {"lower_case": True} if config.get("do_lower_case") else {}, None)
    with reading.of(SENTENCE_MODEL) as config:
        prompts = {name: text for name, text in config.get("prompts", {}).items() if text}
        if prompt := prompts.pop(config.get("default_prompt_name"), None):
            own |= reading.merged(SENTENCE_MODEL, {"prompt": str(prompt)}, None)
    if prompts:
        named = ", ".join(f"{name}={text!r}" for name, text in prompts.items())
        reading.notes.append(f"{SENTENCE_MODEL} also has the prompts {named}; a call takes one as `prompt`")
    if strangers := listed(config, (key for key in config.keys() - _READ_ELSEWHERE if config[key])):
        reading.decline(SENTENCE_MODEL, ", ".join(strangers), "the outputs are as they would be without it")
    return own


def _length(reading: Reading) -> Settings:
    if "sentence_embedding" in reading.outputs and SENTENCE_CONFIG not in reading.folder.beside:
        reading.notes.append(
            f"WARNING: the export lacks {SENTENCE_CONFIG}, so long texts may be truncated later than in "
            "sentence-transformers. Copy that file from the model, or give its max_seq_length as --max-length"
        )
    for file, key in _LENGTHS:
        with reading.of(file) as config:
            if 0 < config.get(key, 0) < _NO_LIMIT:
                return reading.merged(file, {"max_length": int(config[key])}, None)
    return {}
