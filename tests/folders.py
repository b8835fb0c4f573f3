"""Small models with the files that lie beside them on the hub."""

import json
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

from tests.building import f32, i64

WORDS = ["[UNK]", "[CLS]", "[SEP]", "[PAD]", "the", "cat", "dog", "sat", "ran", "on", "mat", "a", "über", "query"]
PAD, WIDTH = 3, 16


def write_folder(g, files=None, name="folder", model="model.onnx"):
    for file, content in (files or {}).items():
        (path := Path(name, file)).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content.to_str() if isinstance(content, Tokenizer) else json.dumps(content), "utf-8")
    (path := Path(name, model)).parent.mkdir(parents=True, exist_ok=True)
    g.save(str(path))
    return name


def tokenizer():
    made = Tokenizer(models.WordLevel({word: n for n, word in enumerate(WORDS)}, "[UNK]"))
    made.normalizer, made.pre_tokenizer = normalizers.Lowercase(), pre_tokenizers.Whitespace()
    special = [("[CLS]", 1), ("[SEP]", 2)]
    made.post_processor = processors.TemplateProcessing("[CLS] $A [SEP]", "[CLS] $A [SEP] $B:1 [SEP]:1", special)
    made.enable_padding(pad_id=PAD, length=20)
    made.enable_truncation(9)
    return made


def encoder(g, classes=0, dims=("batch", "sequence")):
    """One layer of masked attention, so that tokens see each other."""
    shape = [size if isinstance(size, int) else 3 for size in dims]
    ids, mask, types = (
        g.input(name, np.ones(shape, np.int64), dims) for name in ("input_ids", "attention_mask", "token_type_ids")
    )
    x = g.Add(g.Gather(g.rand(len(WORDS), WIDTH), ids), g.Gather(g.rand(2, WIDTH), types))
    query, key, value = (g.MatMul(x, g.rand(WIDTH, WIDTH, scale=0.3)) for _ in range(3))
    hidden = g.Mul(g.Sub(f32(1), g.Cast(g.Unsqueeze(mask, i64([1])), to=1)), f32(np.finfo(np.float32).min))
    weights = g.Softmax(g.Add(g.MatMul(query, g.Transpose(key, perm=[0, 2, 1])), hidden))
    states = g.Add(x, g.MatMul(weights, value), out="last_hidden_state")
    if classes:
        g.output(
            g.MatMul(g.Gather(states, i64(0), axis=1), g.rand(WIDTH, classes), out="logits"), dims=[dims[0], classes]
        )
    else:
        g.output(states, dims=[*dims, WIDTH])
    return g


def tokens(text, pair=None, length=9):
    own = tokenizer()
    own.no_padding()
    own.enable_truncation(length)
    found = own.encode(text, pair)
    columns = {"input_ids": found.ids, "attention_mask": found.attention_mask, "token_type_ids": found.type_ids}
    return {name: i64([values]) for name, values in columns.items()}


def pooling(mode="mean_tokens", *more):
    kinds = ("Transformer", "Pooling", *more)
    return {
        "modules.json": [{"type": f"sentence_transformers.models.{kind}"} for kind in kinds],
        "1_Pooling/config.json": {"pooling_mode_max_tokens": False, f"pooling_mode_{mode}": True},
    }


def classifier_config(task, labels, **more):
    return {"architectures": [f"AnyFor{task}"], "id2label": dict(enumerate(labels)), **more}
