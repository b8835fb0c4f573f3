import json
from pathlib import Path

import numpy as np
import onnx
import pytest

import ilc
from tests.building import RUNNABLE_ISAS, f32, i64, ilc_, reference
from tests.decoders import END, VOCABULARY, Form, build, compile_decoder, loop, write_tokenizer

TEXT = np.random.default_rng(0).integers(0, VOCABULARY, 170)
ISAS = [isa for isa in RUNNABLE_ISAS if isa not in ("simd128", "avx512-vnni")]


def logits_of(built):
    return ilc.load(built.path, 2).run({"input_ids": TEXT})["logits"]


def error_of(found, wanted):
    return np.linalg.norm(found - wanted) / np.linalg.norm(f32(wanted))


@pytest.mark.parametrize(
    ("form", "isa"),
    [
        (Form(), ISAS[0]),
        (Form(key_heads=4, rotary=False, positions="shape", batch=1), ISAS[-1]),
        (Form(heads=7, key_heads=1, depth=10, positions="mask", attention="guarded"), ISAS[len(ISAS) // 2]),
        (Form(heads=2, key_heads=1, depth=88, attention="operator"), ISAS[0]),
        (Form(bias="distance"), ISAS[0]),
        (Form(attention="packed"), ISAS[0]),
        (Form(attention="grouped", depth=24, interleaved=1), ISAS[0]),
        pytest.param(Form(attention="packed", depth=32, interleaved=1), ISAS[0], marks=pytest.mark.full),
        pytest.param(Form(attention="multi-head", key_heads=4, bias="distance"), ISAS[0], marks=pytest.mark.full),
    ],
)
def test_every_spelling_gives_the_logits_of_a_token_loop(form, isa):
    built = compile_decoder(g := build(form), cpu=isa)
    np.testing.assert_allclose(logits_of(built), loop(g)(TEXT)[1], atol=2e-4)
    assert built.manifest["verification"]["status"] == "verified"
    assert [each["kind"] for each in built.manifest["details"]["kernels"]].count("paged attention") == 2


def in_float16(model, keep_io_types):
    from onnxruntime.transformers.float16 import convert_float_to_float16

    return convert_float_to_float16(model, keep_io_types=keep_io_types)


def in_dynamic_int8(model, per_channel):
    from onnxruntime.quantization import quantize_dynamic

    quantize_dynamic(model, "int8.onnx", per_channel=per_channel, reduce_range=True)
    return onnx.load("int8.onnx")


@pytest.mark.parametrize(
    ("convert", "limit"),
    [(in_float16, 0.01), (in_dynamic_int8, 0.03)],
)
@pytest.mark.parametrize("flag", [False, pytest.param(True, marks=pytest.mark.full)])
def test_a_decoder_that_onnx_runtime_has_converted(convert, limit, flag):
    (g := build(Form(depth=8))).save()
    model, _ = convert(onnx.load("model.onnx"), flag), write_tokenizer()
    built = ilc.compile(model, tokenizer="tokenizer.json", context=200)
    assert built.manifest["verification"]["status"] == "verified"
    assert error_of(logits_of(built), loop(g, model)(TEXT)[1]) < limit


def test_what_cannot_be_paged_generates_on_onnx_runtime():
    g, prompt = build(Form(softcap=True, window=40)), TEXT[:140].tolist()
    with pytest.raises(ilc.Error, match="--target ort-cpu"):
        compile_decoder(g)
    model, (wanted, logits) = ilc.load(compile_decoder(g, "ort-cpu", output="lm.ilc").path), loop(g)(prompt, 20)
    np.testing.assert_allclose(model.run({"input_ids": i64(prompt)})["logits"], logits[:140], atol=2e-4)
    for known in (0, 10):  # the second continues from the tensors of the first
        "".join(stream := model.generate(prompt + wanted[:known], max_tokens=10, temperature=0))
        assert (stream.tokens, model.kv_bytes) == (wanted[known:][:10], 0)
    onnx.save(g.model(), "model.onnx")
    assert "verified" in ilc_("verify", "lm.ilc")


def test_a_prompt_gets_logits_and_the_last_layer_for_its_last_token_only():
    manifest = compile_decoder(build(Form()), verify=False).manifest
    wanted = f"d{list(manifest['details']['step']['dimensions']).index('wanted')}"
    products = [each["operations"] for each in manifest["details"]["kernels"] if each["kind"] == "product"]
    assert [wanted in each for each in products] == [False] * 9 + [True] * 4


@pytest.mark.parametrize(
    ("form", "context"),
    [
        (Form(rotary=False), 200),
        (Form(window=40), 40),
        (Form(stored_mask=True), 180),
        (Form(slows_at=170), 170),
        (Form(attention="packed", window=40), 40),
    ],
)
def test_the_context_ends_where_the_model_does(form, context):
    built = compile_decoder(build(form), context=None)
    assert built.manifest["dimensions"]["sequence"]["max"] == context
    with pytest.raises(ilc.Error, match=f"context of {context} tokens.*the model takes no more"):
        ilc.load(built.path).generate([1], max_tokens=context)
    with pytest.raises(ilc.Error, match=f"--context can be {context} at most"):
        compile_decoder(build(form), context=context + 1)


def rename(g, old, new):
    for node in g.nodes:
        for side in (node.input, node.output):
            side[:] = [new if name == old else name for name in side]
    for declared in (each for each in g.inputs if each.name == old):
        declared.name = new
    g.outputs = {new if name == old else name: dims for name, dims in g.outputs.items()}


def prepend(g):
    node = next(node for node in g.nodes if "present.1.key" in node.output)
    node.input.reverse()


@pytest.mark.parametrize(
    ("form", "change", "cause"),
    [
        (Form(bias="length"), None, "mask was not recognized.*distances alone"),
        (Form(tiled=True), None, "grouping of heads was not recognized"),
        (Form(softcap=True), None, r"attention was not recognized.*\(Tanh\)"),
        (Form(), prepend, "cache was not recognized: 'past_key_values.1.key' is not continued by appending"),
        (Form(), lambda g: rename(g, "present.0.key", "other"), "has no output 'present.0.key'"),
        (Form(), lambda g: rename(g, "position_ids", "where"), "input 'where' was not recognized"),
    ],
)
def test_a_graph_that_does_not_fit_is_told_which_part(form, change, cause):
    g = build(form)
    if change:
        change(g)
    with pytest.raises(ilc.Error, match=cause):
        compile_decoder(g)


def test_a_model_that_is_not_causal_is_caught_by_the_check():
    g = build(Form())
    next(node for node in g.nodes if node.op_type == "GreaterOrEqual").input[1] = g.const(i64(-1000))
    with pytest.raises(ilc.Error, match="not causal"):
        compile_decoder(g)


def test_options_and_tokenizers_that_do_not_fit(g):
    decoder, tokenizer = build(Form()), write_tokenizer("large.json")
    tokenizer.add_tokens(["one more"])
    tokenizer.save("large.json")
    Path("config.json").write_text("{}")
    g.output(g.Relu(g.given(g.rand(3))))
    for model, options, cause in (
        (g, {}, "no inputs such as past_key_values"),
        (decoder, {"target": "wasm"}, "does not generate text"),
        (decoder, {"tokenizer": "large.json"}, "has 258 tokens"),
        (decoder, {"tokenizer": "config.json"}, "is not a tokenizer.json"),
        (decoder, {"tokenizer": "."}, "cannot read the tokenizer"),
        (decoder, {"tokenizer": None}, "give --tokenizer too"),
        (decoder, {"end_tokens": "</s>"}, "is not a token"),
        (decoder, {"dims": {"batch": 1}}, "do not go with --tokenizer"),
        (decoder, {"context": 10**9}, "--context takes"),
    ):
        with pytest.raises(ilc.Error, match=cause):
            compile_decoder(model, **options)


@pytest.mark.parametrize(("target", "bits", "limit"), [("cpu-int8", 8, 0.03), ("cpu-int4", 4, 0.25)])
def test_quantized_decoders_are_near_and_store_their_embeddings_once(target, bits, limit):
    built = compile_decoder(g := build(Form()), target, context=170, dump="dump")
    found, account = logits_of(built), built.manifest["quantization"]
    assert error_of(found, loop(g)(TEXT)[1]) < limit
    assert (account["type"], account["share"], account["counts"]["tied"]) == (f"int{bits}", 1, 1)
    assert any("wrote itself" in note for note in built.manifest["notes"])
    # The stored graph, on ONNX Runtime. A last bit can change a code.
    assert error_of(found, reference(str(*Path("dump").glob("*-quantize.onnx")), {"input_ids": TEXT})["logits"]) < 0.015
    layers, embeddings, angles = 2 * 64 * (3 * 64 + 2 * 96), 288 * 64, 2 * 170 * 16 * 4
    size = built.manifest["entries"]["weights.bin"]["size"] - (32 * 32 * 4 if bits == 4 else 0)  # the Hadamard matrix
    assert size < layers * (bits + 0.5) / 8 + 1.4 * embeddings + angles


def test_a_decoder_in_int16_needs_no_calibration_and_stores_its_embeddings_once():
    built = compile_decoder(g := build(Form()), "cpu-int16", context=170, cpu=RUNNABLE_ISAS[0])
    assert error_of(logits_of(built), loop(g)(TEXT)[1]) < 1e-3
    assert built.manifest["verification"]["status"] == "verified" and built.manifest["quantization"]["share"] == 1
    layers, embeddings, angles = 2 * 64 * (3 * 64 + 2 * 96), 288 * 64, 2 * 170 * 16 * 4
    assert built.manifest["entries"]["weights.bin"]["size"] < 2.2 * (layers + embeddings) + angles


def test_the_commands():
    g, tokenizer = build(Form()), write_tokenizer()
    onnx.save(g.model(), "decoder.onnx")
    Path("tokenizer.json").write_text(Path("tokenizer.json").read_text(), "utf-8-sig")
    Path("notes.txt").write_text("A text of one's own, with ünïcödé.\r\n" * 200, "utf-8-sig")
    flags = "--tokenizer", "tokenizer.json", "--context", 200, "-o", "lm.ilc"
    summary = ilc_("compile", "decoder.onnx", "-t", "cpu-int4", "--calib", "notes.txt", *flags)
    assert "calibrated on 9 samples" in summary and f"ends at {END}" in summary
    assert "limit 0.4" in ilc_("verify", "lm.ilc")

    ilc_("compile", "decoder.onnx", *flags)
    assert "reused" in ilc_("compile", "decoder.onnx", *flags)
    wanted = loop(g)(tokenizer.encode("Monday").ids, 9)[0]
    how = "generate", "lm.ilc", "Monday", "--max-tokens", 9, "--temperature", 0
    record = json.loads(ilc_(*how, "--json"))
    assert (record["tokens"], record["finish_reason"]) == (wanted, "length")
    assert ilc_(*how) == record["text"] + "\n"
    assert "verified" in ilc_("verify", "lm.ilc")
    assert "paged attention" in ilc_("profile", "lm.ilc", "--seconds", 0.05, "--dim", "past=40", "--kernels")

    load = "bench", "lm.ilc", "--concurrency", "1,3", "--rounds", 1, "--prompt-tokens", 4, "--max-tokens", 4
    rows = json.loads(ilc_(*load, "--baseline", "decoder.onnx", "--threads", 1, "--json"))["generation"]
    assert [(row["concurrency"], bool(row["speed"])) for row in rows] == [(1, False), (1, True), (3, False), (3, True)]
    assert all(0 < row["ttft_p50_ms"] <= row["ttft_p99_ms"] and row["tokens_per_second"] for row in rows)
    assert "ttft is" in ilc_(*load, "--budget", "ttft=0us", status=1)
    assert "--concurrency" in ilc_("bench", "lm.ilc", "--batch", 2, status=1)

    Path("tokenizer.json").write_text("{}")
    assert "not a tokenizer" in ilc_("compile", "decoder.onnx", *flags, status=1)  # and not the cached build


def test_without_a_tokenizer_it_is_an_ordinary_model():
    g = build(Form())
    model = ilc.load(ilc.compile(g.model()).path)
    np.testing.assert_allclose(model.run(g.feeds)["logits"], reference(g.model(), g.feeds)["logits"], atol=1e-4)
    with pytest.raises(ilc.Error, match="with --tokenizer"):
        model.generate("a")
