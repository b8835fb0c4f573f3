"""What a folder says of the outputs: a classifier's labels, a reranker's activation, or an embedding's pooling."""

from collections.abc import Mapping
from typing import Any

from ilc.folders.locate import CONFIG, MODULES, POOLING, SENTENCE_MODEL
from ilc.folders.settings import Reading, Settings
from ilc.runtime.errors import OptionError

_TOP_K = 5
_POOLINGS = {"mean": "mean", "mean_tokens": "mean", "cls": "cls", "cls_token": "cls", "lasttoken": "last"}
_POOLINGS |= {"max": "max", "max_tokens": "max"}
_TOKEN_OUTPUTS = ("token_embeddings", "last_hidden_state")


def head_settings(reading: Reading, given: Mapping[str, Any] | None) -> Mapping[str, Any] | None:
    flags = dict(given or {})
    if flags.keys() & {"mean_pool", "pooling"} or reading.outputs.keys() & {*_TOKEN_OUTPUTS}:
        return _embedding(reading, flags) or None
    if "skip_padding" in flags:
        return flags
    if reading.outputs.get("logits", [])[-1:] == [1] and not flags.keys() & {"top_k", "nms"}:
        return _score(reading, flags) or None
    return _classifier(reading, flags) or None


def _score(reading: Reading, flags: Settings) -> Settings:
    """Each release of sentence-transformers has kept a cross-encoder's activation in another place."""
    with reading.of(CONFIG) as config:
        older = config.get("sentence_transformers", {}).get("activation_fn")
        file, named = CONFIG, older or config.get("sbert_ce_default_activation_function")
    if newer := reading.folder.read(SENTENCE_MODEL).get("activation_fn"):
        file, named = SENTENCE_MODEL, newer
    activation = str(named or "Identity").rpartition(".")[2]
    if activation == "Sigmoid" or "sigmoid" in flags:
        own = reading.merged(file, {"sigmoid": True}, flags) if activation == "Sigmoid" else flags
        return {"output": "logits", "keep_output": True} | own
    if activation != "Identity":
        reading.decline(file, f"the activation {activation}", "the artifact gives logits")
    return flags


def _classifier(reading: Reading, flags: Settings) -> Settings:
    with reading.of(CONFIG) as config:
        names = config.get("id2label", {})
        labels = [str(names[str(n)]) for n in range(len(names))]
    task, logits = str(config.get("architectures", "Classification")), reading.outputs.get("logits")
    if len(labels) < 2 or config.get("problem_type") == "regression":
        return flags
    if logits and "Classification" in task and logits[-1] in (None, len(labels)) and "nms" not in flags:
        own = Settings(top_k=1 if "Token" in task else min(_TOP_K, len(labels)), output="logits", keep_output=True)
        if not flags.keys() & {"softmax", "sigmoid"}:
            own["sigmoid" if config.get("problem_type") == "multi_label_classification" else "softmax"] = True
        return own | reading.merged(CONFIG, {"labels": labels}, flags)
    if flags.keys() & {"top_k", "nms"} and (not logits or logits[-1] == len(labels)):
        return reading.merged(CONFIG, {"labels": labels}, flags)
    if logits and "labels" not in flags:
        reading.decline(CONFIG, "id2label", "classes are not named. It needs a classifier with one logit a label")
    return flags


def _embedding(reading: Reading, flags: Settings) -> Settings:
    chosen = sorted(flags.keys() & {"mean_pool", "pooling", "skip_padding", "top_k", "nms", "sigmoid"})
    if "sentence_embedding" in reading.outputs:  # the export has every module in it
        if "normalize" in flags and not chosen:
            raise OptionError("this model pools and normalizes by itself. To change that, give --pooling too")
        return flags
    with reading.of(MODULES, list) as modules:
        kinds = [str(each["type"]).rpartition(".")[2] for each in modules]
    if "Pooling" not in kinds:
        if not flags and "attention_mask" in reading.inputs:
            reading.notes.append("the folder gives no pooling, so there is a row for each token; --mean-pool averages")
        return flags
    if obstacle := _obstacle(reading, kinds):
        result = "it is left out" if chosen else "there is a row for each token"
        reading.decline(*obstacle, f"{result}. Optimum's export of the model has every module")
    if chosen and chosen != ["pooling"]:
        reading.notes.append(f"--{chosen[0].replace('_', '-')} takes the place of the pooling in {MODULES}")
    if chosen != ["pooling"] and (chosen or obstacle):
        return flags
    own = {} if chosen else reading.merged(POOLING, {"pooling": _POOLINGS[_modes(reading)[0]]}, None)
    output = next((name for name in _TOKEN_OUTPUTS if name in reading.outputs), None)
    return own | {"output": output} | reading.merged(MODULES, {"normalize": "Normalize" in kinds}, flags)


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
    if not reading.folder.read(POOLING).get("include_prompt", True) and reading.folder.read(SENTENCE_MODEL).get(
        "prompts"
    ):
        return POOLING, "include_prompt=False"
    return None
