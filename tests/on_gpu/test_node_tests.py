"""ONNX's node tests, computed by a real GPU. It needs the compiler and onnxruntime-gpu."""

import os
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context

import pytest

pytest.importorskip("onnx_graphsurgeon")

from ilc.targets.registry import describe_target
from scripts.benchmarks.conformance import cases
from scripts.benchmarks.cuda_placement import FAULTS, case_outcome

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("target", ["cuda", "cuda-fp16"])
def test_what_compiles_is_right(target, record_property):
    if reason := describe_target(target)["run_problem"]:
        pytest.skip(reason)
    # Each process holds a CUDA context, and CUDA does not survive a fork.
    with ProcessPoolExecutor(min(os.cpu_count(), 8), get_context("spawn")) as pool:
        found = pool.map(partial(case_outcome, target=target, on_gpu=True), cases(), chunksize=8)
        outcomes = dict(zip(cases(), found, strict=True))
    counts = Counter(kind for kind, _ in outcomes.values())
    record_property("measured", "; ".join(f"{count} {kind}" for kind, count in counts.most_common()))
    faults = [f"{name}: {kind}: {message[:200]}" for name, (kind, message) in outcomes.items() if kind in FAULTS]
    assert not faults, "\n".join(faults)
