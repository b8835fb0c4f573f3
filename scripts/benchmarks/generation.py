"""Models from their folders, beside transformers, llama.cpp, onnxruntime-genai and CTranslate2."""

import argparse
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import soundfile

import ilc
from ilc.measure.decoding import arrivals
from ilc.measure.timing import alternate, ratio, wait_for_idle_threads
from ilc.runtime.generation.chat import Chat
from ilc.runtime.model import decoder_of
from scripts.benchmarks.contenders import model_path
from scripts.benchmarks.peer_decoders import gguf, libraries, llama_programs, llama_seconds
from scripts.benchmarks.tables import print_heading, print_row

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
ENCODER_DECODERS = ("openai/whisper-tiny", "openai/whisper-base", "google/flan-t5-small")
PAST, TOKENS, PROMPT = 16, 64, 512
# Our folder and target; llama.cpp's type; and onnxruntime-genai's folder.
RACES = (
    ("smollm2", "cpu", "F32", "smollm2-genai-fp32"),
    ("smollm2", "cpu-int8", "Q8_0", None),
    ("smollm2", "cpu-int4", "Q4_0", "smollm2-genai"),
    ("smollm2-genai", "cpu", "Q4_0", "smollm2-genai"),
)
TASKS = (
    "Translate English to German: The house is wonderful, and the garden is large.",
    "Translate to French: We will meet at the station tomorrow morning.",
    "Translate English to Romanian: My sister has two children and a dog.",
    "Summarize: The council met on Tuesday to discuss the bridge, which has been closed since a storm in March. "
    "Engineers said that repairs would take a year, and members voted to run a ferry until then.",
    "Answer step by step: A baker has 24 rolls and sells 9. How many are left?",
    "Write a sentence about a lighthouse.",
    "Is this review positive or negative? The food was cold and the waiter was rude.",
    "Explain why the sky is blue.",
    "Write a question about this text: The Danube flows through ten countries, more than any other river.",
    "Correct the grammar: She don't like them apples what I buyed yesterday.",
)
CHATS = (
    [{"role": "user", "content": "What is the capital of France?"}],
    [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": ' Is 2 < 3 & "é" a letter?\n'},
        {"role": "assistant", "content": "Yes."},
        {"role": "user", "content": "{{ Why }}? 🙂"},
    ],
)


def artifact(name: str, target: str) -> Path:
    folder = model_path(f"{name.rpartition('/')[2]}-folder")
    return ilc.compile(folder, target, folder.with_suffix(f".{target}.ilc")).path


def inputs_of(repository: str) -> list[Any]:
    return [model_path("speech") / f"{n}.wav" for n in range(10)] if "whisper" in repository else list(TASKS)


def generated(model: ilc.Model, given: str | Path, **how: Any) -> tuple[str, list[int]]:
    if isinstance(given, Path):
        how |= dict(zip(("audio", "sample_rate"), soundfile.read(given, dtype="float32"), strict=True))
    stream = model.generate(given if isinstance(given, str) else None, max_tokens=100, **how)
    return "".join(stream), stream.tokens


def print_answers(arguments: argparse.Namespace) -> None:
    print_heading("Model", "Target", "Greedy", "4 beams")
    with libraries() as peer, tempfile.TemporaryDirectory() as folder:
        for repository in ENCODER_DECODERS:
            inputs = [_at_16_khz(each, Path(folder)) for each in inputs_of(repository)]
            wanted = {beams: [peer("answer", repository, each, beams) for each in inputs] for beams in (1, 4)}
            for target in ("cpu", "ort-cpu"):
                model, counts = ilc.load(artifact(repository, target)), []
                special = {n for n, x in decoder_of(model).tokenizer.get_added_tokens_decoder().items() if x.special}
                for beams, theirs in wanted.items():
                    ours = ([x for x in generated(model, each, beams=beams)[1] if x not in special] for each in inputs)
                    counts.append(f"{sum(map(list.__eq__, ours, theirs))} of {len(inputs)}")
                print_row(repository, target, *counts)


def _at_16_khz(given: str | Path, folder: Path) -> str | Path:
    if isinstance(given, str):
        return given
    samples, rate = soundfile.read(given)
    count = len(samples) * 16000 // rate
    soundfile.write(folder / given.name, 0.9 * np.fft.irfft(np.fft.rfft(samples), count) * count / len(samples), 16000)
    return folder / given.name


def print_templates(arguments: argparse.Namespace) -> None:
    """SmolLM2's own, and those that llama.cpp has collected from other models."""
    decoder, outcomes = decoder_of(ilc.load(artifact("smollm2-genai", "cpu"))), dict[str, bool]()
    files = sorted((llama_programs().parents[1] / "source/models/templates").glob("*.jinja"))
    with libraries() as peer:
        for name, template in {"SmolLM2": None, **{x.stem: x.read_text("utf-8") for x in files}}.items():
            for messages in CHATS:
                if wanted := peer("prompt", SMOLLM2, template, messages):
                    chat = Chat(
                        template or decoder.template, decoder.described["template_variables"], decoder.tokenizer, []
                    )
                    tokens = chat.tokens(messages, {}, lambda own, text: own.encode(text, add_special_tokens=False).ids)
                    outcomes[name] = outcomes.get(name, True) and [chat.render(messages, {}), tokens] == wanted
    print_heading("Templates that transformers renders", "Equal", "Others")
    print_row(len(outcomes), sum(outcomes.values()), ", ".join(name for name, same in outcomes.items() if not same))


def token_and_prompt(contender: Callable[[Any, int], Sequence[float]]) -> tuple[float, float]:
    wait_for_idle_threads()
    tokens = np.random.default_rng(0).integers(3, 10_000, PROMPT)
    times = contender(tokens[:PAST], TOKENS)
    return (times[-1] - times[0]) / (len(times) - 1), contender(tokens, 1)[0]


def print_race(arguments: argparse.Namespace) -> None:
    print_heading("Folder", "Target", "Threads", "For", "ilc (ms)", "llama.cpp (ms)", "onnxruntime-genai (ms)", "Speed")
    with libraries() as peer:
        for (name, target, kind, folder), threads in ((race, n) for race in RACES for n in arguments.threads):
            decoder = decoder_of(model := ilc.load(artifact(name, target), threads))
            genai = partial(peer, "genai_arrivals", folder and model_path(f"{folder}-folder"), threads)
            turns = [
                partial(token_and_prompt, lambda tokens, count, own=decoder: arrivals(own, count, tokens[None])[0]),
                partial(llama_seconds, gguf(kind), threads, PAST, TOKENS, PROMPT),
                partial(token_and_prompt, lambda tokens, count, genai=genai: genai(tokens.tolist(), count)),
            ][: 3 if folder else 2]
            for turn in turns[::2]:  # llama-bench warms itself up
                turn()
            found = np.moveaxis(alternate(turns, arguments.rounds), 2, 0)
            for what, (ours, *others) in zip(("a token", "a prompt"), found, strict=True):
                times = [*(f"{median(each) * 1e3:.4g}" for each in (ours, *others)), ""][:3]
                print_row(name, target, threads, what, *times, ratio(min(others, key=median), ours))
            model.close()


def print_ctranslate2(arguments: argparse.Namespace) -> None:
    def ours(model: ilc.Model, inputs: list[Any], **how: Any) -> tuple[float, list[str]]:
        start, texts = time.perf_counter(), [generated(model, each, **how)[0] for each in inputs]
        return time.perf_counter() - start, texts

    print_heading("Model", "Threads", "ilc (ms)", "CTranslate2 (ms)", "Speed", "Texts as in float32", "CTranslate2's")
    with libraries() as peer:
        for repository in ENCODER_DECODERS:
            inputs, how = inputs_of(repository), {"language": "en"} if "whisper" in repository else {}
            exact = ours(ilc.load(artifact(repository, "cpu")), inputs, **how)[1]
            for threads in arguments.threads:
                own = partial(ours, ilc.load(artifact(repository, "cpu-int8"), threads), inputs, **how)
                found = alternate(
                    [own, partial(peer, "ctranslate2_texts", repository, threads, inputs, 1)], arguments.rounds + 1
                )
                times = [[seconds / len(inputs) for seconds, _ in each[1:]] for each in found]
                same = (sum(a.strip() == b.strip() for a, b in zip(each[0][1], exact, strict=True)) for each in found)
                shown = (f"{median(each) * 1e3:.0f}" for each in times)
                print_row(repository, threads, *shown, ratio(*times[::-1]), *(f"{n} of {len(inputs)}" for n in same))


def print_second_turn(arguments: argparse.Namespace) -> None:
    def timed(model: ilc.Model, messages: list[Any]) -> tuple[float, list[int]]:
        start, stream = time.perf_counter(), model.chat(messages, max_tokens=32)
        next(stream)
        seconds, _ = time.perf_counter() - start, "".join(stream)
        return seconds, stream.tokens

    print_heading("Target", "Tokens before", "New", "Alone (ms)", "With shared pages (ms)", "Speed", "Same tokens")
    for target in ("cpu", "cpu-int4"):
        path, found = artifact("smollm2", target), []
        for number in range(arguments.rounds):
            warm, cold = ilc.load(path), ilc.load(path)
            timed(cold, [{"role": "system", "content": "Warm up."}, *CHATS[0]])
            messages = [
                {
                    "role": "user",
                    "content": f"List {number}. {' '.join(TASKS * 5 + TASKS[:3])}\nWhich task is the hardest?",
                }
            ]
            reply = "".join(first := warm.chat(messages, max_tokens=32))
            messages += [
                {"role": "assistant", "content": reply},
                {"role": "user", "content": "And which is the easiest?"},
            ]
            found.append([timed(cold, messages), timed(warm, messages)])
        before = len(first.prompt_tokens) + len(first.tokens)
        alone, shared = ([seconds for seconds, _ in side] for side in zip(*found, strict=True))
        new, same = len(decoder_of(warm).chat_tokens(messages, {})) - before, all(a[1] == b[1] for a, b in found)
        print_row(target, before, new, *(f"{median(x) * 1e3:.0f}" for x in (alone, shared)), ratio(alone, shared), same)


TABLES = {
    "answers": print_answers,
    "templates": print_templates,
    "race": print_race,
    "ctranslate2": print_ctranslate2,
    "second-turn": print_second_turn,
}
