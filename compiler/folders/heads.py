"""What a folder says of the outputs: a classifier's labels, or the pooling of sentence-transformers."""

from collections.abc import Mapping
from typing import Any

from ilc.folders.locate import CONFIG, MODULES, POOLING, PROMPTS
from ilc.folders.settings import Reading, Settings
from ilc.pipeline.prepost_options import HEADS

_TOP_K = 5
_POOLINGS = {"mean": "mean", "mean_tokens": "mean", "cls": "cls", "cls_token": "cls", "lasttoken": "last"}
_POOLINGS |= {"max": "max", "max_tokens": "max"}
_TOKEN_OUTPUTS = ("token_embeddings", "last_hidden_state")


def head_settings(reading: Reading, given: Mapping[str, Any] | None) -> Mapping[str, Any] | None:
    heads = (given or {}).keys() & HEADS.keys()
    if heads & {"mean_pool", "skip_padding"}:
        return given
    if heads & {"pooling"} or (not heads and reading.outputs.keys() & {*_TOKEN_OUTPUTS}):
        return _embedding(reading, dict(given or {})) or None
    return _classifier(reading, dict(given or {})) or None


def _classifier(reading: Reading, given: Settings) -> Settings:
    with reading.of(CONFIG) as config:
        names = config.get("id2label", {})
        labels = [str(names[str(n)]) for n in range(len(names))]
    task, classes = str(config.get("architectures", "Classification")), (reading.outputs.get("logits") or [0])[-1]
    if given.keys() & {"top_k", "nms"}:
        own: Settings = {"labels": labels} if labels[1:] and classes in (0, None, len(labels)) else {}
        activation = _activation(config, given) if "top_k" in given and classes != 0 else {}
        return activation | reading.merged(CONFIG, own, given)
    if not labels[1:] or config.get("problem_type") == "regression":
        return given
    if "Classification" not in task or classes not in (None, len(labels)):
        if classes:
            reading.decline(CONFIG, "id2label", "classes are not named. It needs logits with one column a label")
        return given
    own = Settings(labels=labels, top_k=1 if "Token" in task else min(_TOP_K, len(labels)))
    reading.take(CONFIG, *["labels"] * ("labels" not in given))
    return own | _activation(config, given) | {"output": "logits", "keep_output": True} | given


def _activation(config: Settings, given: Settings) -> Settings:
    is_multi_label = config.get("problem_type") == "multi_label_classification"
    return {} if given.keys() & {"softmax", "sigmoid"} else {"sigmoid" if is_multi_label else "softmax": True}


def _embedding(reading: Reading, given: Settings) -> Settings:
    if "sentence_embedding" in reading.outputs and not given:  # the export has every module in it
        return {}
    with reading.of(MODULES, list) as modules:
        kinds = [str(each["type"]).rpartition(".")[2] for each in modules]
    if "Pooling" not in kinds:
        if not given and "attention_mask" in reading.inputs:
            reading.notes.append("the folder gives no pooling, so there is a row for each token; --mean-pool averages")
        return given
    if "pooling" not in given and (obstacle := _obstacle(reading, kinds)):
        reading.decline(*obstacle, "there is a row for each token. Optimum's export of the model has every module")
        return given
    own = {} if "pooling" in given else reading.merged(POOLING, {"pooling": _POOLINGS[_modes(reading)[0]]}, None)
    output = next((name for name in _TOKEN_OUTPUTS if name in reading.outputs), None)
    return own | {"output": output} | reading.merged(MODULES, {"normalize": "Normalize" in kinds}, given)


def _modes(reading: Reading) -> list[str]:
    with reading.of(POOLING) as config:
        named = config.get("pooling_mode", [])
        flagged = [
            key.removeprefix("pooling_mode_") for key in config if key.startswith("pooling_mode_") and config[key]
        ]
        return [named] if isinstance(named, str) else [*map(str, named), *flagged]


def _obstacle(reading: Reading, kinds: list[str]) -> tuple[str, str] | None:
    """A file, and the setting in it."""
    if strangers := [kind for kind in kinds if kind not in ("Transformer", "Pooling", "Normalize")]:
        return MODULES, f"the module {strangers[0]}"
    if POOLING not in reading.folder.beside:
        return MODULES, f"Pooling, with no {POOLING},"
    if len(modes := _modes(reading)) != 1 or modes[0] not in _POOLINGS:
        return POOLING, f"the pooling {' and '.join(modes) or 'of no kind'}"
    if not reading.folder.read(POOLING).get("include_prompt", True) and reading.folder.read(PROMPTS).get("prompts"):
        return POOLING, "include_prompt=False"
    return None
