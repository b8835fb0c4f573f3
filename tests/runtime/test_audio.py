"""Sound in and out, against signals whose samples are known at every rate, and numpy's FFT."""

import json
import wave
from pathlib import Path

import numpy as np
import pytest
import soundfile

import ilc
from tests.building import f32, i64, ilc_
from tests.folders import write_folder


def tones(rate, seconds=0.25, hertz=(440, 1234.5, 3100)):
    return f32(sum(np.sin(2 * np.pi * each * np.arange(int(rate * seconds)) / rate) for each in hertz) / 4)


def echo(g, *shape):
    """It gives back its features."""
    name = "input_features" if shape else "input_values"
    g.output(g.Identity(g.input(name, g.rand(1, *shape or [9]), ["batch", *(shape or ["samples"])]), out="y"))
    g.outputs["y"] = ["batch", *(shape or ["samples"])]
    return g


def loaded(g, target="ort-cpu", **config):
    write_folder(g, {"preprocessor_config.json": {"sampling_rate": 16000, **config}})
    return ilc.load(ilc.compile("folder", target).path)


@pytest.mark.parametrize("target", ["cpu", "wasm"])
def test_resampling_keeps_what_fits_and_removes_what_would_alias(g, target):
    model = loaded(echo(g), target, do_normalize=False)
    for rate in (8000, 11025, 16000, 22050, 44100, 48000, 96000):
        samples = tones(rate) + (tones(rate, hertz=[8300]) if rate > 16600 else 0)
        (found,) = model.run({"audio": samples, "sample_rate": rate})["y"]
        assert len(found) == -(-len(samples) * 16000 // rate)
        np.testing.assert_allclose(found[200:3800], tones(16000)[200:3800], atol=2e-4, err_msg=str(rate))


def test_recordings_of_every_form(g):
    model, x = loaded(echo(g)), tones(16000) + 0.1
    wanted = (x - x.mean()) / np.sqrt(x.var() + 1e-7)
    for given in (
        x,
        x.tolist(),
        x[None],
        [x],
        np.stack([x + 0.2 * x[::-1], x - 0.2 * x[::-1]], 1),
        np.int16(x * 32767),
    ):
        np.testing.assert_allclose(model.run({"audio": given, "sample_rate": 16000})["y"], [wanted], atol=2e-4)
    found = model.run({"audio": [x[:100], x], "sample_rate": 16000.0})["y"]
    assert (found[0, :100].std(), found[0, 100:].any()) == (pytest.approx(1, 1e-3), False)
    for feeds, message in [
        ({"audio": x}, "needs its 'sample_rate'"),
        ({"audio": x, "sample_rate": 16}, "not 16"),
        ({"audio": [], "sample_rate": 8000}, "not empty"),
        ({"audio": np.stack([x, x]), "sample_rate": 8000}, "channels or recordings"),
        ({"audio": x * np.nan, "sample_rate": 8000}, "NaN"),
        ({"audio": x / abs(x).max() * 32767, "sample_rate": 8000}, "these reach 32767"),
        ({"audio": i64(x), "sample_rate": 8000}, "int64"),
        ({"audio": "speech.wav", "sample_rate": 8000}, "floats"),
        ({"audio": np.zeros(4000 * 601), "sample_rate": 4000}, "lasts 601 s"),
    ]:
        with pytest.raises(ilc.InputError, match=message):
            model.run(feeds)


def test_a_tone_lands_in_its_mel_band(g):
    config = {"feature_extractor_type": "WhisperFeatureExtractor", "chunk_length": 1, "feature_size": 45}
    model = loaded(echo(g, 45, 100), **config)
    (found,) = model.run({"audio": tones(8000, 0.5, [1000]), "sample_rate": 8000})["y"]
    assert set(found[:, 2:48].argmax(0)) == {14}  # 1 kHz is 15 mels, and the bands are 0.98 apart
    np.testing.assert_allclose(found[:, 53:], found.max() - 2, atol=1e-6)  # silence is 80 dB down


@pytest.mark.parametrize(("config", "named"), [({"feature_extractor_type": "AST"}, "AST"), ({"dither": 1}, "dither=1")])
def test_features_that_cannot_be_honoured_are_named(g, config, named):
    model = loaded(echo(g), **config)
    assert named in model.manifest["notes"][0]
    with pytest.raises(ilc.InputError, match="does not take audio"):
        model.run({"audio": tones(16000), "sample_rate": 16000})


def test_files_in_and_out(g):
    loaded(echo(g), do_normalize=False)
    for name in ("in.wav", "in.FLAC"):
        soundfile.write(name, np.stack([tones(44100)] * 2, 1), 44100, "PCM_24")
        assert "0.25 s at 16000 Hz" in ilc_("run", "folder.ort-cpu.ilc", name, "-o", "out.wav")
        with wave.open("out.wav") as file:
            assert (file.getframerate(), file.getnchannels()) == (16000, 1)
            samples = np.frombuffer(file.readframes(4000), "<i2") / 32768
        np.testing.assert_allclose(samples[200:3800], tones(16000)[200:3800], atol=3e-4)
    stages = json.loads(ilc_("profile", "folder.ort-cpu.ilc", "in.wav", "--seconds", 0.05, "--json"))["host_ms"]
    assert [name for name, ms in stages.items() if ms][:2] == ["decode", "features"]


def test_a_voice_speaks_at_its_own_rate(g):
    ids, lengths = g.input("input", i64([[1, 2]]), ["n", "ids"]), g.input("input_lengths", i64([2]), ["n"])
    gain = g.Div(g.Gather(g.input("scales", f32([1, 1, 1])), i64(0)), g.Cast(lengths, to=1))
    g.output(g.Mul(g.Cast(ids, to=1), gain, out="output"), dims=["n", "ids"])
    voice = {"audio": {"sample_rate": 22050}, "inference": {"noise_scale": 0.5, "length_scale": 1, "noise_w": 0.3}}
    ilc_("compile", write_folder(g, {"amy.onnx.json": voice}, model="amy.onnx"), "-t", "ort-cpu")
    Path("ids.txt").write_text("[1, 0, 2, 0, 5]\n")
    for given in (["--ids", "1 0 2 0 5"], ["ids.txt"]):
        ilc_("run", "amy.ort-cpu.ilc", *given, "-o", "speech.flac")
        samples, rate = soundfile.read("speech.flac")
        assert (samples.tolist(), rate) == (pytest.approx([0.1, 0, 0.2, 0, 0.5], abs=1e-4), 22050)
    assert "has 'hello'" in ilc_("run", "amy.ort-cpu.ilc", "--ids", "hello", status=1)


@pytest.mark.full
def test_the_programs_are_built_for_each_platform_and_exported(g):
    write_folder(echo(g), {"preprocessor_config.json": {"sampling_rate": 16000}})
    built = ilc.compile("folder", platform=["linux-x86_64", "linux-aarch64", "macos-arm64"])
    assert all(x["has_self_check"] for x in built.manifest["programs"]["features"]["variants"] if "macos" in x["name"])
    assert "the resample program: there is no self-check" in "".join(built.manifest["notes"])
    ilc_("export", built.path, "-o", "out", "--platform", "macos-arm64")
    found = {path.as_posix() for path in Path("out").rglob("*.dylib")}
    assert found == {"out/libmodel.dylib", "out/resample/libresample.dylib", "out/features/libfeatures.dylib"}
