"""The commands of docs/folders.md on real models, beside transformers and sentence-transformers."""

import json
import subprocess
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import pytest
import soundfile
from filelock import FileLock
from PIL import Image

import ilc
from ilc.folders.images import CLASSES
from scripts.benchmarks.contenders import ROOT, model_path
from tests.building import f32, ilc_
from tests.folders import write_folder
from tests.runtime.test_audio import echo, tones

pytestmark = [pytest.mark.full, pytest.mark.linux]

PAGE = (ROOT / "docs/folders.md").read_text("utf-8")
VOICE = "hf://rhasspy/piper-voices/en/en_US/ljspeech/medium"


def exported(name):
    with FileLock(ROOT / ".cache" / "exporting.lock"):  # the recipes share an environment
        return model_path(f"{name}-folder")


def theirs(*arguments):
    exported("resnet50")
    command = [ROOT / ".cache/environments/pipelines/bin/python", Path(__file__).with_name("by_transformers.py")]
    return json.loads(subprocess.check_output([*command, *arguments]).splitlines()[-1])


def test_minilm_in_int8_gives_the_library_s_embeddings():
    sentences = [each for each in " ".join(" ".join(topics.values()).split()).split(". ") if 40 < len(each) < 160]
    Path("sentences.txt").write_text("\n".join(sentences[::16]), "utf-8")
    Path("others.txt").write_text("\n".join([*sentences[1::40], " ".join(sentences[:40])]), "utf-8")
    ilc_("compile", "hf://Xenova/all-MiniLM-L6-v2", "--target", "cpu-int8", "--calib", "sentences.txt")
    ilc_("run", "all-MiniLM-L6-v2.cpu-int8.ilc", "others.txt", "-o", "embeddings.npy")
    cosines = (np.load("embeddings.npy") * theirs("embeddings", "others.txt")).sum(1)
    assert cosines.min() >= 0.999


def test_resnet50_names_a_photo_as_the_pipeline_does():
    Path("photos").mkdir()
    best, *_ = theirs("classes", "photos")
    summary = ilc_("compile", exported("resnet50"), "-t", "trt-fp8", "-t", "cpu-int8", "--calib", "photos", "-o", "out")
    assert "simulated on 8 calibration samples" in summary
    assert "logits within" in summary or "logits correlated" in summary  # its self-check sees through the resizing
    label, score = ilc_("run", next(Path("out").glob("*cpu-int8.ilc")), "photos/0.jpg").splitlines()[0].rsplit(None, 1)
    assert (label, float(score)) == (best["label"], pytest.approx(best["score"], abs=0.03))


def test_wav2vec2_writes_down_what_piper_says():
    ilc_("compile", VOICE, "-o", "voice.ilc")
    ilc_("run", "voice.ilc", "--ids", PAGE.partition("--ids ")[2].split()[0], "-o", "speech.wav")
    samples, rate = soundfile.read("speech.wav")
    assert rate == 22050
    assert 170 < pitch_of(samples, rate) < 290  # LJ Speech's reader; played at 16 or 44.1 kHz she would be outside
    wanted = theirs("transcript", "speech.wav", "stereo.wav")
    ilc_("compile", exported("wav2vec2"), "-o", "wav2vec2.ilc")
    assert ilc_("run", "wav2vec2.ilc", "stereo.wav").split() == ["text", *wanted.split()]
    assert "WORLD" in wanted


def pitch_of(samples, rate):
    """The median over the loudest frames, by autocorrelation."""
    frames = np.lib.stride_tricks.sliding_window_view(samples, 1024)[::256]
    loud = frames[np.argsort(frames.std(1))[-len(frames) // 3 :]]
    lags = np.fft.irfft(np.abs(np.fft.rfft(loud, 2048)) ** 2)[:, rate // 500 : rate // 80].argmax(1) + rate // 500
    return np.median(rate / lags)


def test_the_log_mel_is_whisper_s(g):
    recordings = [tones(16000, 3.3), g.rand(480000, scale=0.1), f32(np.zeros(10)), tones(16000, 9) * 1e-3]
    np.savez("recordings.npz", *recordings)
    theirs("log_mel", "recordings.npz")
    with ilc.load(ilc.compile(write_folder(echo(g, 80, 3000))).path) as model:
        found = model.run({"audio": recordings, "sample_rate": 16000})["y"]
    np.testing.assert_allclose(found, np.load("features.npy"), rtol=0, atol=1e-3)


def test_each_image_processor_is_read_as_transformers_reads_it(g):
    Image.fromarray(g.rng.integers(30, 226, (12, 17, 3), np.uint8)).resize((451, 333), 3).save("photo.png")
    theirs("pixels", "photo.png", *CLASSES)
    g.output(g.Identity(g.input("x", g.rand(1, 3, 4, 4), [1, 3, "height", "width"]), out="y"), dims=[1, 3, "h", "w"])
    for kind in CLASSES:
        ilc_("run", ilc.compile(write_folder(g, name=kind), "ort-cpu").path, "photo.png", "-o", "y.npy")
        np.testing.assert_allclose(np.load("y.npy"), np.load(f"{kind}.npy"), atol=0.02, err_msg=kind)  # Pillow rounds
