"""Calls llama.cpp's programs, and the libraries in `peer_generators`."""

import json
import re
import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from scripts.benchmarks.contenders import ROOT, model_path


@contextmanager
def libraries() -> Iterator[Callable[..., Any]]:
    model_path("smollm2-genai-folder")  # which makes their environment
    command = [ROOT / ".cache/environments/by_genai/bin/python", "-m", "scripts.benchmarks.peer_generators"]
    with subprocess.Popen(
        [*command, ROOT / ".cache/models/ctranslate2"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as worker:

        def call(*arguments: Any) -> Any:
            print(json.dumps(arguments, default=str), file=worker.stdin, flush=True)
            return json.loads(worker.stdout.readline())

        yield call


@cache
def llama_programs() -> Path:
    return Path(subprocess.check_output([ROOT / "scripts/llama-cpp"], text=True).strip())


def _llama(program: str, *arguments: object) -> subprocess.CompletedProcess[str]:
    command = [llama_programs() / f"llama-{program}", *map(str, arguments)]
    return subprocess.run(command, check=True, capture_output=True, text=True)


def gguf(kind: str, calibration: Path | None = None) -> Path:
    """A text to calibrate on gives it an importance matrix."""
    whole = model_path("decoder-gguf")
    if not (path := whole.with_suffix(f".{kind}{'.calibrated' * bool(calibration)}.gguf")).exists():
        if calibration and not (matrix := whole.with_suffix(".imatrix.gguf")).exists():
            _llama("imatrix", "-m", whole, "-f", calibration, "-o", matrix, "--chunks", 10, "--no-ppl")
        _llama("quantize", *("--imatrix", matrix) if calibration else (), whole, path, kind)
    return path


def llama_seconds(path: Path, threads: int, past: int, tokens: int, prompt: int) -> tuple[float, float]:
    """For one token and for a prompt, each with or without flash attention. Its benchmark does no sampling."""

    def fastest(flags: str) -> float:
        rows = json.loads(_llama("bench", "-m", path, *f"{flags} -t {threads} -r 1 -fa 0,1 -o json".split()).stdout)
        return max(each["avg_ts"] for each in rows)

    return 1 / fastest(f"-p 0 -n {tokens} -d {past}"), prompt / fastest(f"-p {prompt} -n 0")


def llama_perplexity(path: Path, text: Path, window: int, windows: int) -> float:
    done = _llama("perplexity", "-m", path, "-f", text, "-c", window, "--chunks", windows, "--no-escape")
    return float(re.findall(r"PPL = ([\d.]+)", done.stdout + done.stderr)[-1])
