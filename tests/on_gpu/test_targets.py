"""Real runs of every GPU target, compared with ONNX Runtime on the CPU. It needs the compiler and a GPU runtime."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

pytest.importorskip("onnx_graphsurgeon")

import ilc
from ilc.runtime.gpu import cuda
from ilc.targets.registry import describe_target
from tests.building import f32, reference, resized_feeds
from tests.decoders import Form, build, loop, write_tokenizer
from tests.gpu.models import perceptron, relative_error, residual_cnn, transformer

pytestmark = pytest.mark.gpu

LIMITS = {
    "trt": 1e-4,
    "trt-fp16": 1e-2,
    "trt-bf16": 0.05,
    "trt-int8": 0.1,
    "trt-fp8": 0.1,
    "cuda": 1e-4,
    "cuda-fp16": 1e-2,
}


def compiled(g, target, **options):
    described = describe_target(target)
    if reason := described["problem"] or described["run_problem"]:
        pytest.skip(reason)
    built = ilc.compile(g.model(), target, **options)
    assert built.manifest["verification"]["status"] in ("verified", "measured"), built.manifest["verification"]
    return built.path


@pytest.mark.parametrize("graphs", [False, True])
@pytest.mark.parametrize("make", [residual_cnn, transformer])
@pytest.mark.parametrize("target", LIMITS)
def test_real_runs(g, target, make, graphs):
    calibration = [make(g).feeds, *(resized_feeds(g, batch=8, length=32) for _ in range(4))]
    with ilc.load(compiled(g, target, calibration=calibration), cuda_graphs=graphs) as model:
        for batch, length in ((3, 16), (3, 16), (3, 16), (1, 7), (32, 40), (3, 16)):
            feeds = resized_feeds(g, batch=batch, length=length)
            assert relative_error(model.run(feeds), reference(g.model(), feeds)) < LIMITS[target]


@pytest.mark.parametrize("target", ["trt", "cuda"])
def test_pytorch_tensors_in_and_out(g, target):
    torch = pytest.importorskip("torch")
    model = ilc.load(compiled(perceptron(g), target))
    for _ in range(4):
        feeds = resized_feeds(g, batch=4)
        y = torch.from_dlpack(model.run({"x": torch.from_numpy(feeds["x"]).cuda()})["y"])
        assert y.is_cuda and relative_error({"y": y.cpu().numpy()}, reference(g.model(), feeds)) < 1e-4


def test_profiles_and_contexts(g):
    path = compiled(transformer(g), "trt-fp16", profiles=[{"batch": 1, "length": (1, 16, 32)}])
    samples = [resized_feeds(g, batch=1 + n % 3, length=8 * (1 + n // 12)) for n in range(60)]
    with ilc.load(path, contexts=3) as model, ThreadPoolExecutor(6) as pool:
        for feeds, found in zip(samples, pool.map(model.run, samples), strict=True):
            assert relative_error(found, reference(g.model(), feeds)) < 1e-2


def test_the_runtime_cache_of_rtx(g):
    pytest.importorskip("tensorrt_rtx")
    if cuda.find_gpu(0).capability in (90, 100):
        pytest.skip("TensorRT-RTX does not build for this GPU")
    path = compiled(residual_cnn(g), "trt-fp16", builder="tensorrt-rtx")
    for _ in range(2):
        with ilc.load(path, runtime_cache="kernels") as model:
            assert relative_error(model.run(g.feeds), reference(g.model(), g.feeds)) < 1e-2
        assert next(Path("kernels").iterdir()).stat().st_size


def test_sizes_that_depend_on_data(g):
    pytest.importorskip("tensorrt")
    g.output(g.NonZero(g.input("x", f32([0, 1, 2, 0])), out="y"))
    model = ilc.load(compiled(g, "trt"))
    for x in (f32([0, 1, 2, 0]), f32([0, 0, 0, 0]), f32([1, 1, 1, 1])):
        np.testing.assert_array_equal(model.run({"x": x})["y"], np.nonzero(x))


def test_closing_frees_the_memory(g):
    path, free = compiled(residual_cnn(g), "trt-fp16"), []
    for _ in range(12):
        with ilc.load(path) as model:
            model.run(g.feeds)
        free.append(cuda.call("cudaMemGetInfo"))
    assert free[-1] >= free[1] - 2**22


@pytest.mark.parametrize("target", ["cuda", "cuda-fp16"])
def test_generation(target):
    g, prompt, _ = build(Form()), [*range(40)] * 4, write_tokenizer()
    model = ilc.load(compiled(g, target, tokenizer="tokenizer.json", context=200))
    wanted, logits = loop(g)(prompt, 10)
    found = model.run({"input_ids": np.array(prompt + wanted[:-1])})
    assert relative_error(found, {"logits": logits}) < LIMITS[target]
    "".join(stream := model.generate(prompt, max_tokens=10, temperature=0))
    assert stream.tokens == wanted or target == "cuda-fp16"
