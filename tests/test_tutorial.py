"""Runs docs/tutorial.md as a reader would. It downloads MiniLM."""

import os
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

import ilc

PAGE = Path(__file__).parents[1] / "docs" / "tutorial.md"
INTERPRETERS = {"sh": ["bash", "-euc"], "python": [sys.executable, "-c"]}


def run_page():
    """For each block of output on the page: that block, and what the code before it really printed."""
    environment = os.environ | {"PATH": os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])}
    outputs, printed = [], ""
    for language, text in re.findall(r"^```(\w+)\n(.*?)^```$", PAGE.read_text(), re.DOTALL | re.MULTILINE):
        if language == "text":
            outputs.append((text, printed))
            continue
        done = subprocess.run([*INTERPRETERS[language], text], env=environment, capture_output=True, text=True)
        assert done.returncode == 0, f"{text}\n{done.stdout}\n{done.stderr}"
        printed = done.stdout
    return outputs


def labels(report):
    return set(re.findall(r"^([a-z]+)  ", report, re.MULTILINE))


def scores(listing):
    return {text: float(score) for score, text in (line.split(maxsplit=1) for line in listing.splitlines())}


@pytest.mark.full
def test_the_tutorial_runs_as_typed_and_prints_what_it_shows():
    *reports, (shown_scores, found_scores) = run_page()
    for shown, found in reports:
        assert labels(shown) <= labels(found)

    compiled, verified, profiled = (found for _, found in reports)
    assert "int8 for 100.0% of the weighted multiply-adds, calibrated on 88 samples" in compiled
    assert "verified on 12 held-out samples" in compiled
    assert "verified on 32 given samples" in verified
    assert "integer GEMM" in profiled
    assert scores(found_scores) == pytest.approx(scores(shown_scores), abs=0.03)

    with ilc.load("minilm.ilc") as model:
        assert model.manifest["verification"]["outputs"]["last_hidden_state"]["error"] < 0.05
    assert Path("minilm.ilc").stat().st_size < 0.3 * model.manifest["source"]["size"]
