"""Winograd's algorithm, the depthwise and direct NCHW routines, depth-first tiling, and tuning."""

from collections import Counter
from itertools import product
from pathlib import Path

import numpy as np
import pytest

import ilc
from ilc.pipeline import tuning
from ilc.targets import cpu
from ilc.targets.codegen import pipeline
from ilc.targets.codegen.choices import Choices
from ilc.targets.codegen.routines import depth_first
from tests.building import RUNNABLE_ISAS, assert_same, check, compiled, f32, i64, reference, resized_feeds
from tests.targets.test_exports import run_export, sanitized  # noqa: F401

each_isa = pytest.mark.parametrize("isa", RUNNABLE_ISAS)


def kinds(model):
    return Counter(kernel["kind"] for kernel in model.manifest["details"]["kernels"])


def conv(g, x, channels, features, size=1, **attrs):
    depth = channels // attrs.get("group", 1)
    attrs.setdefault("pads", [size // 2] * 4)
    return g.Conv(x, g.rand(features, depth, size, size, scale=depth**-0.5 / size), g.rand(features), **attrs)


@each_isa
@pytest.mark.parametrize("side", [2, 4])
def test_winograd(g, isa, side, monkeypatch):
    monkeypatch.setattr(Choices, "wanted", lambda *_: f"winograd-{side}")
    x = g.given(g.rand(2, 19, 9, 14), ["n", 19, "h", "w"])
    y = g.Relu(g.Add(conv(g, x, 19, 19, 3), x))
    g.output(conv(g, y, 19, 150, 3, pads=[2, 0, 1, 3]), conv(g, y, 19, 16, 3, auto_pad="SAME_LOWER", pads=None))
    sizes = ((0, 4, 4), (1, 1, 1), (3, 4, 5), (1, 45, 38))
    model = check(g, *(resized_feeds(g, n=n, h=h, w=w) for n, h, w in sizes), cpu=isa)
    assert kinds(model)["winograd"] == 3


def test_winograd_is_chosen_by_size_and_can_be_declined(g):
    large, small = g.given(g.rand(1, 32, 30, 30)), g.given(g.rand(1, 32, 2, 2))
    g.output(conv(g, large, 32, 32, 3), conv(g, small, 32, 32, 3), conv(g, large, 32, 32, 3, strides=[2, 2]))
    assert kinds(check(g))["winograd"] == 1
    g.feeds[large][0, 3, 5, 5] = np.inf
    assert kinds(check(g, direct=True))["winograd"] == 0


def test_a_convolution_that_counts_stays_exact(g):
    mask = g.given(np.pad(np.zeros((1, 32, 9, 11), np.float32), [(0, 0), (0, 0), (9, 9), (6, 6)], constant_values=1))
    g.output(*(g.Equal(g.Conv(mask, np.full((32, 32, 3, 3), value, np.float32)), f32(0)) for value in (1, 1 / 9)))
    assert not kinds(check(g))["winograd"]


@each_isa
def test_narrow_groups_keep_to_their_own_channels(g, isa):
    for group, groups, strides in ((2, 9, [1, 2]), (4, 5, [1, 1]), (8, 3, [2, 1]), (16, 2, [1, 1])):
        x = g.given(g.rand(2, group * groups, 5, 11))
        g.feeds[x][1, group, 2, 3] = np.inf
        g.output(g.Conv(x, g.rand(group * groups, group, 3, 3, scale=0.2), group=groups, strides=strides, pads=[1] * 4))
    assert kinds(check(g, cpu=isa))["grouped convolution"] == 4


@each_isa
def test_depthwise(g, isa):
    for channels, (size, strides, pads) in product(
        (19, 260), ((3, [1, 1], [1] * 4), (3, [2, 2], [0, 0, 1, 1]), (7, [3, 1], [3, 9, 3, 2]), (2, [1, 2], [0] * 4))
    ):
        x = g.given(g.rand(2, channels, 5, 9), ["n", channels, "h", "w"])
        g.output(g.Relu(conv(g, x, channels, channels, size, group=channels, strides=strides, pads=pads)))
    model = compiled(g, cpu=isa)
    assert kinds(model)["depthwise"] == 8
    for n, h, w in ((0, 3, 3), (1, 2, 2), (2, 11, 30)):
        feeds = {name: g.rand(n, len(x[0]), h, w) for name, x in g.feeds.items()}
        assert_same(model.run(feeds), reference(g.model(), feeds))


def first_layers(g):
    """Each on an input of its own, and the sizes to try them at. The widest line takes several pieces."""
    for channels, features, kernel, attrs in (
        (3, 70, [7, 7], {"strides": [2, 2], "pads": [3] * 4}),
        (1, 5, [2, 3], {"dilations": [2, 3], "pads": [4, 9, 0, 8]}),
        (15, 32, [1, 2], {"strides": [2, 3], "auto_pad": "SAME_LOWER"}),
        (2, 17, [5], {"pads": [1, 3]}),
        (4, 8, [2, 3, 3], {"pads": [1] * 6}),
    ):
        sides = ["d", "h", "w"][-len(kernel) :]
        x = g.given(g.rand(2, channels, *[3] * len(kernel)), ["n", channels, *sides])
        g.output(g.Relu(g.Conv(x, g.rand(features, channels, *kernel, scale=0.1), g.rand(features), **attrs)))
    sizes = ((0, 1, 4, 4), (1, 1, 1, 1), (3, 2, 9, 31), (1, 1, 2, 3001))
    return [resized_feeds(g, **dict(zip("ndhw", each, strict=True))) for each in sizes]


@each_isa
def test_few_channels_are_read_from_their_planes(g, isa):
    trials = first_layers(g)
    trials[2]["x0"][1, 2, 4, 30] = np.nan  # at the end of a line, beside what the next line's padding replaces
    assert kinds(check(g, *trials, cpu=isa))["planar"] == 5


def test_the_planar_routine_stays_inside_its_buffers(g, sanitized):  # noqa: F811
    trials = first_layers(g)
    model = sanitized(g, target="cpu-int8", calibration=trials[2:3])
    assert kinds(model)["integer planar"] >= 2
    for feeds in trials:
        found = model.run(feeds)
        assert_same(run_export(["./checked"], model.manifest, feeds, found), found)


@pytest.mark.parametrize(
    ("dtype", "image", "window", "kind"),
    [
        (np.float32, (1, 20, 30), (3, 30), "product"),  # lines of one pixel
        (np.float32, (3, 9, 9), (3, 3), "product"),  # a tile and a pixel
        (np.float32, (1, 150), (31,), "planar"),
        (np.uint8, (1, 150), (31,), "integer product"),  # one byte of each word
    ],
)
def test_planes_are_left_to_a_product_that_has_less_to_do(g, dtype, image, window, kind):
    x, w = g.given((g.rand(2, *image) % 1 * 9).astype(dtype)), g.rand(8, image[0], *window, scale=0.1)
    g.output(g.Conv(x, w) if dtype == np.float32 else g.ConvInteger(x, (w * 99).astype(np.int8)))
    assert set(kinds(check(g))) - {"loops"} == {kind}


def test_few_channels_that_lie_together_are_a_product(g):
    g.output(conv(g, g.Transpose(g.given(g.rand(2, 9, 14, 3)), perm=[0, 3, 1, 2]), 3, 20, 3))
    assert set(kinds(check(g))) == {"loops", "product"}


@each_isa
def test_planes_are_interleaved(g, isa):
    for channels, dtype in ((2, np.int64), (3, np.uint8), (3, np.float32), (4, np.float32)):
        x = g.given(g.rng.integers(99, size=(2, channels, 3, 5)).astype(dtype), ["n", channels, "h", "w"])
        g.output(y := g.Transpose(x, perm=[0, 2, 3, 1]), g.Pad(y, i64([0, 0, 1, 0, 0, 0, 2, 4 - channels])))
    trials = (resized_feeds(g, n=n, h=h, w=w) for n, h, w in ((1, 1, 1), (2, 3, 37), (1, 2, 5000)))
    check(g, *trials, cpu=isa, dump="dump")
    assert Path("dump/program.c").read_text().count("interleave_") >= 4


def bottlenecks(g):
    x = g.given(g.rand(2, 5, 23, 17), ["n", 5, "h", "w"])
    x = g.Relu(conv(g, conv(g, x, 5, 17), 17, 20, 3, strides=[2, 1], dilations=[2, 1], pads=[2, 1, 2, 1]))
    for stride, size in ((1, 5), (2, 3)):
        wide = g.Clip(conv(g, x, 20, 50), f32(0), f32(6))
        y = conv(g, g.Relu(conv(g, wide, 50, 50, size, group=50, strides=[stride] * 2)), 50, 20)
        x = g.Add(x, y) if stride == 1 else conv(g, y, 20, 7, strides=[3, 1])
    g.output(x)
    return [resized_feeds(g, n=n, h=h, w=w) for n, h, w in ((1, 1, 1), (3, 40, 7), (1, 131, 58), (0, 5, 5))]


@pytest.mark.parametrize("target", ["cpu", "cpu-int8"])
@pytest.mark.parametrize("isa", [RUNNABLE_ISAS[0], "simd128"])
def test_chains_change_no_bit(g, target, isa, monkeypatch):
    trials = bottlenecks(g)
    options = {"cpu": isa, "cache": False, **({"calibration": trials[1:3]} if target == "cpu-int8" else {})}
    models = [compiled(g, target, threads, **options) for threads in (1, 3)]
    monkeypatch.setattr(pipeline, "tile_depth_first", lambda program, typical: program)
    plain = compiled(g, target, **options)
    assert kinds(models[0])["chain"] >= 2 and not kinds(plain)["chain"]
    assert any(kind.endswith("planar") for kind in kinds(plain) - kinds(models[0]))
    for feeds, model in product(trials, models):
        np.testing.assert_array_equal(*(next(iter(each.run(feeds).values())) for each in (model, plain)))
    if target == "cpu":
        assert_same(plain.run(trials[2]), reference(g.model(), trials[2]))


def test_chains_stay_inside_their_buffers(g, sanitized, monkeypatch):  # noqa: F811
    monkeypatch.setattr(depth_first, "_LINE_BUFFER_BYTES", 100_000)
    trials = bottlenecks(g)
    model = sanitized(g, target="cpu-int8", calibration=trials[1:3])
    assert kinds(model)["chain"]
    for feeds in trials:
        found = model.run(feeds)
        assert_same(run_export(["./checked"], model.manifest, feeds, found), found)


def test_tuning_keeps_what_wins_and_remembers_it(g, monkeypatch):
    def planted(subject, feeds):
        """The first layer is best with no Winograd, and a shorter tile helps both."""
        details, tuned = subject.manifest["details"], subject.manifest["options"]["tuned"]
        real(subject, feeds)
        slow = [(each["nodes"][0] == "first") == (each["kind"] == "winograd") for each in details["kernels"]]
        return [(1 + each) / (1 + ("tile" in tuned)) for each in slow]

    real, candidates = tuning._turn, [{"tile": {"tile_rows": 3}}, {"routine": "gemm"}]
    monkeypatch.setattr(tuning, "_turn", planted)
    monkeypatch.setattr(tuning, "_ROUNDS", 1)
    monkeypatch.setattr(cpu, "tuning_candidates", lambda isa, routines: candidates)
    g.output(conv(g, g.Relu(conv(g, g.given(g.rand(1, 32, 20, 20)), 32, 32, 3, name="first")), 32, 32, 3))
    model = check(g, tune=True)
    assert model.manifest["options"]["tuned"] == {"tile": {"tile_rows": 3}, "by_node": {"first": "gemm"}}
    assert (kinds(model)["winograd"], kinds(model)["product"]) == (1, 1)
    monkeypatch.setattr(tuning, "_turn", None)
    g.weights[0].raw_data = g.rand(32, 32, 3, 3, scale=0.05).tobytes()
    assert check(g, tune=True).manifest["options"]["tuned"] == model.manifest["options"]["tuned"]
    with pytest.raises(ilc.Error, match="--tune has to run the artifact"):
        compiled(g, cpu="neon", tune=True)


@pytest.mark.parametrize("target", ["cpu", "wasm"])
def test_dilated_filters_that_reach_mostly_padding(g, target):
    x = g.input("x", g.rand(2, 530, 13, 17), ["n", 530, 13, 17])
    for dilation in (3, 8, 20):
        g.output(g.Relu(g.Conv(x, g.rand(21, 530, 3, 3, scale=0.02), dilations=[dilation] * 2, pads=[dilation] * 4)))
    check(g, target=target)
