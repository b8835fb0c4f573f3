"""Tiny decoders, in the spellings that exporters give them, and a token loop on ONNX Runtime as their reference."""

from dataclasses import dataclass

import numpy as np
import onnxruntime as ort
from onnx import TensorProto
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import ilc
from tests.building import Graph, f32, i64

END = "<|endoftext|>"
VOCABULARY = 257  # the bytes, and END


@dataclass(frozen=True)
class Form:
    heads: int = 4
    key_heads: int = 2
    depth: int = 16
    rotary: bool = True  # or else a table of 200 positions
    positions: str = "input"  # or from the "shape" of the past, or the "mask"
    attention: str = "spelled"  # or "guarded", as PyTorch's fused one is exported; or ONNX's "operator"
    # Or as onnxruntime-genai writes it: "packed" into GroupQueryAttention, which rotates; "grouped", or "multi-head".
    window: int = 0
    slows_at: int = 0  # a prompt that reaches this position has slower angles throughout
    stored_mask: bool = False  # a slice of a triangle of 180 rows
    bias: str = ""  # by "distance", as in ALiBi; or one that grows with the "length"
    tiled: bool = False  # the heads of keys repeat as a whole, and not one by one
    softcap: bool = False
    batch: int | str = "batch"
    interleaved: int = 0  # for ONNX Runtime's rotary embeddings
    rotated: int = 16  # of each head, in those


def write_tokenizer(path="tokenizer.json"):
    tokenizer = Tokenizer(models.BPE({c: n for n, c in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens([END])
    tokenizer.enable_truncation(3)  # as some are saved
    tokenizer.save(str(path))
    tokenizer.no_truncation()
    return tokenizer


def build(form):
    g, width = Graph("decoder"), form.heads * form.depth
    g.opset, g.ir_version = (23, 11) if form.attention == "operator" else (17, 8)
    ids = g.input("input_ids", i64([[1]]), [form.batch, "sequence"])
    seen = g.input("attention_mask", i64([[1]]), [form.batch, "past + sequence"])
    empty = np.zeros((1, form.key_heads, 0, form.depth), np.float32)
    is_fused = form.attention in ("packed", "grouped", "multi-head")
    dims = [form.batch, form.key_heads, "past", "head_size" if is_fused else form.depth]
    pasts = [[g.input(f"past_key_values.{n}.{kind}", empty, dims) for kind in ("key", "value")] for n in range(2)]

    def size(x, axis):
        return g.Gather(g.Shape(x), i64(axis))

    total = g.Add(past := size(pasts[0][0], 2), size(ids, 1))
    places = g.Range(past, total, i64(1))
    if form.positions == "input":
        positions = g.input("position_ids", i64([[0]]), [form.batch, "sequence"])
    elif form.positions == "mask":
        positions = g.Gather(g.Sub(g.CumSum(seen, i64(1)), i64(1)), places, axis=1)
    else:
        positions = g.Unsqueeze(places, i64([0]))
    age = g.Sub(g.Unsqueeze(places, i64([1])), g.Range(i64(0), total, i64(1)))
    visible = g.And(g.GreaterOrEqual(age, i64(0)), g.Unsqueeze(g.Cast(seen, to=TensorProto.BOOL), i64([1, 2])))
    visible = g.And(visible, g.Less(age, i64(form.window))) if form.window else visible
    if form.stored_mask:
        stored = np.tril(np.ones((180, 180), bool))
        starts, ends = (
            g.Concat(*(g.Unsqueeze(n, i64([0])) for n in pair), axis=0) for pair in ((past, i64(0)), (total, total))
        )
        visible = g.Slice(stored, starts, ends)
    mask = g.Where(visible, f32(0), f32(-np.inf if form.attention == "guarded" else -1e30))
    if form.bias:
        slopes = f32(0.5 ** np.arange(1, form.heads + 1)).reshape(-1, 1, 1)
        distances = age if form.bias == "distance" else g.Mul(g.Range(i64(0), total, i64(1)), total)
        mask = g.Sub(mask, g.Mul(g.Cast(distances, to=TensorProto.FLOAT), slopes))

    table = g.rand(VOCABULARY, width, scale=0.3)
    x = g.Gather(table, ids)
    if form.rotary:
        rates = f32(np.tile(100.0 ** -np.linspace(0, 1, form.depth // 2), 2))
        if form.slows_at:
            rates = g.Where(g.Less(g.ReduceMax(positions), i64(form.slows_at)), rates, rates / 4)
        angles = g.Mul(g.Unsqueeze(g.Cast(positions, to=TensorProto.FLOAT), i64([1, 3])), rates)
    else:
        x = g.Add(x, g.Gather(g.rand(200, width, scale=0.3), positions))

    def normal(x):
        return g.LayerNormalization(x, 1 + g.rand(width, scale=0.1))

    def project(x, rows, columns):
        return g.MatMul(x, g.rand(rows, columns, scale=rows**-0.5))

    def heads_of(x, count, rotated):
        x = g.Reshape(project(x, width, count * form.depth), i64([0, 0, count, form.depth]))
        x, half = g.Transpose(x, perm=[0, 2, 1, 3]), form.depth // 2
        if not (rotated and form.rotary):
            return x
        low, high = (g.Slice(x, i64([start]), i64([start + half]), i64([-1])) for start in (0, half))
        return g.Add(g.Mul(x, g.Cos(angles)), g.Mul(g.Concat(g.Neg(high), low, axis=-1), g.Sin(angles)))

    def repeated(x):
        group = form.heads // form.key_heads
        if form.tiled:
            return g.Tile(x, i64([1, group, 1, 1]))
        wide = g.Expand(g.Unsqueeze(x, i64([2])), i64([1, 1, group, 1, 1]))
        return g.Reshape(wide, i64([0, form.heads, -1, form.depth])) if form.key_heads > 1 else x

    def fused(h, pasts, presents):
        own, counts = {"domain": "com.microsoft", "num_heads": form.heads}, (form.heads, form.key_heads, form.key_heads)
        turns = np.outer(range(200), 100.0 ** -np.linspace(0, 1, form.rotated // 2))
        tables, out = [f32(np.cos(turns)), f32(np.sin(turns))], [f"{presents[0]}.attended", *presents]
        lengths = [
            g.Cast(x, to=TensorProto.INT32) for x in (g.Sub(g.ReduceSum(seen, i64([1]), keepdims=0), i64(1)), total)
        ]
        grouped = {"kv_num_heads": form.key_heads, "local_window_size": form.window or -1, "out": out, **own}
        if form.attention == "packed":
            rotary, packed = (
                {"do_rotary": 1, "rotary_interleaved": form.interleaved},
                project(h, width, sum(counts) * form.depth),
            )
            return g.GroupQueryAttention(packed, "", "", *pasts, *lengths, *tables, **rotary, **grouped)[0]
        q, k, v = (project(h, width, count * form.depth) for count in counts)
        rotary = {"interleaved": form.interleaved, "rotary_embedding_dim": form.rotated, **own}
        q, k = (
            g.RotaryEmbedding(x, positions, *tables, **rotary | {"num_heads": n})
            for x, n in zip((q, k), counts[:2], strict=True)
        )
        if form.attention == "grouped":
            return g.GroupQueryAttention(q, k, v, *pasts, *lengths, **grouped)[0]
        return g.MultiHeadAttention(q, k, v, "", "", mask, *pasts, out=out, **own)[0]

    def plain(h, pasts, presents):
        q, k, v = heads_of(h, form.heads, True), heads_of(h, form.key_heads, True), heads_of(h, form.key_heads, False)
        if form.attention == "operator":
            y = g.Attention(q, k, v, mask, *pasts, out=[f"{presents[0]}.attended", *presents])[0]
        else:
            k, v = g.Concat(pasts[0], k, axis=2, out=presents[0]), g.Concat(pasts[1], v, axis=-2, out=presents[1])
            keys, root = g.Transpose(repeated(k), perm=[0, 1, 3, 2]), f32(form.depth**-0.25)
            if form.attention == "guarded":
                weights = g.Softmax(g.Add(g.MatMul(g.Mul(q, root), g.Mul(keys, root)), mask))
                weights = g.Where(g.IsNaN(weights), f32(0), weights)
            else:
                scores = g.Div(g.MatMul(q, keys), f32(form.depth**0.5))
                weights = g.Softmax(g.Add(g.Tanh(scores) if form.softcap else scores, mask))
            y = g.MatMul(weights, repeated(v))
        return g.Reshape(g.Transpose(y, perm=[0, 2, 1, 3]), i64([0, 0, width]))

    g.output("logits")
    for n, own in enumerate(pasts):
        h, presents = normal(x), [f"present.{n}.key", f"present.{n}.value"]
        x = g.Add(x, project((fused if is_fused else plain)(h, own, presents), width, width))
        inner = project(normal(x), width, 96)
        x = g.Add(x, project(g.Mul(inner, g.Sigmoid(inner)), 96, width))
        g.output(*presents)
    signs = f32(g.rng.choice([-1, 1], width))  # or the likeliest token would always be the last one again
    g.MatMul(g.Mul(normal(x), signs), np.ascontiguousarray(table.T), out="logits")
    return g


def compile_decoder(g, target="cpu", **options):
    write_tokenizer()
    return ilc.compile(g.model(), target, **{"tokenizer": "tokenizer.json", "context": 200, **options})


def loop(g, model=None):
    """A function that feeds the source one token at a time: (prompt, count) -> the greedy tokens, and all logits."""
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = ort.InferenceSession((model or g.model()).SerializeToString(), options)

    def run(prompt, count=0):
        feeds, tokens, rows = dict(g.feeds), list(prompt), []
        feeds |= {x.name: feeds[x.name].astype(np.float16) for x in session.get_inputs() if "float16" in x.type}
        for n in range(len(prompt) + max(count - 1, 0)):
            step = {"input_ids": [[tokens[n]]], "attention_mask": [[1] * (n + 1)], "position_ids": [[n]]}
            logits, *presents = session.run(None, feeds | {name: i64(x) for name, x in step.items() if name in feeds})
            feeds.update(zip((name for name in feeds if "past" in name), presents, strict=True))
            rows.append(logits[0, 0])
            tokens += [int(logits.argmax())] * (n + 1 == len(tokens))
        return tokens[len(prompt) :], np.array(rows)

    return run
