"""The contract that every routine keeps, in every format and on every instruction set.

It gives ONNX Runtime's answer, and touches nothing but its own operands: where code runs natively, it does so under
AddressSanitizer, with a guard around each buffer, weight and constant. Each problem here is built once for each
candidate that is proposed for it, so a new routine is tested as soon as it applies to one.
"""

import inspect
import sys
from collections import defaultdict
from contextlib import contextmanager
from functools import partial
from itertools import product
from unittest.mock import patch

import numpy as np
import pytest
from onnx import helper

import ilc
from ilc.passes.onnx_io import load
from ilc.runtime.generation.scheduler import PAGE_TOKENS
from ilc.targets import cpu, wasm
from ilc.targets.codegen import pipeline, routines
from ilc.targets.codegen.choices import Choices
from ilc.targets.codegen.ir import formats
from ilc.targets.codegen.routines import depth_first, selector
from tests.building import RUNNABLE_ISAS, Graph, compiled, f32, i64, reference, resized_feeds
from tests.targets.sanitizer import build_checked, build_emulated

pytestmark = pytest.mark.full

# The largest weight of each format. Without VNNI, the size of int8 weights decides their microkernel.
WEIGHTS = {"fp32": None, "small int8": 16, "int8": 64, "any int8": 127}
# The input's shape, the weights' shape and, for a convolution, its attributes. Few of the sizes fit a vector or a tile.
# Some are here for the routines that must decline them.
MATMULS = [(["n", "w", 72], (72, 19)), ([101, 18], (18, 67)), (["h", 1037], (1037, 5)), (["n", "w", 72], (72, 1))]
CONVOLUTIONS = [
    (["n", 34, "h", "w"], (19, 34, 3, 3), {"pads": [1, 2, 1, 0]}),
    (["n", 3, "h", "w"], (21, 3, 3, 5), {"pads": [1, 2, 1, 2], "strides": [2, 2]}),
    (["n", 19, "h", "w"], (19, 1, 3, 3), {"pads": [1] * 4, "group": 19}),
    (["n", 19, "h", "w"], (19, 1, 3, 5), {"pads": [3, 4, 3, 4], "dilations": [3, 2], "strides": [1, 2], "group": 19}),
    (["n", 18, "h", "w"], (18, 2, 3, 3), {"pads": [1] * 4, "strides": [2, 2], "group": 9}),
    (["n", 21, "h", "w"], (17, 21, 1, 1), {}),
    (["n", 21, "h", "w"], (3, 21, 1, 1), {"pads": [1, 0, 0, 1], "strides": [2, 1]}),
    (["n", 10, "w"], (6, 5, 2), {"pads": [3, 1], "dilations": [3], "group": 2}),
]
# These have no integer routine of their own.
FLOAT_CONVOLUTIONS = [
    (["n", 34, "w"], (34, 17, 3), {"pads": [1, 1], "group": 2}),
    (["n", 51, "h", "w"], (57, 17, 3, 3), {"pads": [1] * 4, "group": 3}),
    (["n", 32, "h", "w"], (32, 16, 2, 3), {"pads": [1] * 4, "group": 2}),
    (["n", 19, "w"], (70, 19, 11), {"pads": [16, 14], "dilations": [3]}),
    (["n", 17, "h", "w"], (18, 17, 1, 5), {"pads": [0, 1, 0, 3]}),
    (["n", 600, "h", "w"], (150, 600, 2, 2), {"pads": [9, 9, 0, 0], "dilations": [9, 9]}),
]
SIZES = [{"n": 1, "h": 1, "w": 1}, {"n": 2, "h": 13, "w": 37}, {"n": 3, "h": 4, "w": 9}]


def problems(g, candidates, floats_only=False):
    """A node's name ends in the candidate that it is to have."""
    for problem in (*MATMULS, *CONVOLUTIONS, *FLOAT_CONVOLUTIONS):
        dims, shape, *attrs = problem
        for format, largest in [("fp32", None)] if floats_only or problem in FLOAT_CONVOLUTIONS else WEIGHTS.items():
            name, op = f"{format} {shape}", ("Conv" if attrs else "MatMul") + "Integer" * bool(largest)
            example = [37 if isinstance(size, str) else size for size in dims]
            x = g.given(g.rng.integers(256, size=example, dtype=np.uint8) if largest else g.rand(*example), dims)
            for candidate in candidates.get(name, [""]):
                add = partial(getattr(g, op), x, name=f"{name}|{candidate}", **dict(*attrs))
                if largest:  # as uint8, which ONNX Runtime multiplies exactly on any processor
                    weights = (128 + g.rng.integers(-largest, largest + 1, shape)).astype(np.uint8)
                    g.output(add(weights, np.uint8(201), np.uint8(128)))
                else:
                    g.output(g.Relu(add(g.rand(*shape, scale=0.1))))
    g.output(g.MatMul(g.given(g.rand(2, 9).astype(float), ["h", 9]), g.rand(9, 5).astype(float), name="float64|"))


def layers_in_a_row(g):
    x = g.given(g.rand(1, 3, 2, 2), ["n", 3, "h", "w"])
    wide = g.Relu(g.Conv(x, g.rand(50, 3, 3, 3, scale=0.2), pads=[1] * 4))
    g.output(g.Conv(g.Conv(wide, g.rand(50, 1, 3, 3, scale=0.3), group=50, pads=[1] * 4), g.rand(7, 50, 1, 1)))


def blocks(g):
    form, x = {"axis": -1, "block_size": 32}, g.given(g.rand(1, 96), ["w", 96])
    scales = g.given(f32([[0.03125] * 3]), ["w", 3])
    rounded = g.DequantizeLinear(g.QuantizeLinear(x, scales, output_dtype=3, **form), scales, **form)
    for limit in (8, 128):
        quants, steps = g.rng.integers(-limit, limit, (96, 37), np.int8), f32(g.rng.integers(1, 99, (3, 37)) / 1024)
        weights = g.DequantizeLinear(quants, steps, axis=0, block_size=32)
        g.output(g.MatMul(rounded, weights), g.Gather(weights, g.given(i64([36, 0, -1])), axis=1))


def attention(g):
    q, k = (g.given(g.rand(1, heads, 3, 40), ["n", heads, length, 40]) for heads, length in ((4, "h"), (2, "w")))
    v, mask = g.given(g.rand(1, 2, 3, 70), ["n", 2, "w", 70]), g.given(g.rand(3, 3), ["h", "w"])
    g.output(g.Attention(q, k, v, mask))
    return q


def procedures(g):
    x, boxes = g.given(g.rand(3, 7), ["w", 7]), g.given(g.rand(1, 3, 4), [1, "w", 4])
    g.output(*g.TopK(x, i64([3]), out=["top", "at"]), g.NonZero(g.Greater(x, f32(1))))
    g.output(g.NonMaxSuppression(boxes, g.Unsqueeze(g.Transpose(x), i64([0])), i64([5]), f32([0.3])))
    grams = {"ngram_counts": [0, 1], "ngram_indexes": [2, 0], "pool_int64s": [0, 1, 0], "mode": "TF"}
    lengths, whole = {"min_gram_length": 1, "max_gram_length": 2, "max_skip_count": 1}, g.Cast(x, to=7)
    g.output(g.TfIdfVectorizer(whole, **grams, **lengths), g.Unique(whole, axis=0))
    g.output(g.Det(g.given(g.rand(2, 3, 3), ["w", 3, 3])))
    stump = {"nodes_treeids": [0] * 3, "nodes_nodeids": [0, 1, 2], "nodes_featureids": [6, 0, 0]}
    stump |= {"nodes_modes": ["BRANCH_LEQ", "LEAF", "LEAF"], "nodes_values": [0.0] * 3, "n_targets": 1}
    stump |= {"nodes_truenodeids": [1, 0, 0], "nodes_falsenodeids": [2, 0, 0], "target_treeids": [0, 0]}
    stump |= {"target_nodeids": [1, 2], "target_ids": [0, 0], "target_weights": [1.0, 2.0]}
    g.output(g.TreeEnsembleRegressor(x, domain="ai.onnx.ml", **stump))


def exact(g, candidates):
    """Gives the model to compile. It has paged attention where the reference has causal attention."""
    problems(g, candidates)
    for add in (layers_in_a_row, blocks, attention, procedures):
        add(g)
    tokens, heads, depth = PAGE_TOKENS + 3, {"q": 6, "k": 2, "v": 2}, 20
    operands = [g.given(g.rand(tokens, count * depth)) for count in heads.values()]
    places = [g.given(i64(each)) for each in (range(tokens), [0] * tokens, [[1, 0]])]
    cache = g.given(np.zeros((2, 2 * PAGE_TOKENS * (depth + 32)), np.float32))
    lifted = (g.Unsqueeze(x, i64([0])) for x in operands)
    causal = g.Attention(*lifted, is_causal=1, q_num_heads=6, kv_num_heads=2, scale=0.25)
    g.output(y := g.Squeeze(causal, i64([0])))
    settings = {"heads": 6, "key_heads": 2, "scale": 0.25, "layer_offset": 0}
    paged = helper.make_node("PagedAttention", [*operands, *places, cache], [y], domain="own", **settings)
    with patch.object(g, "nodes", [*g.nodes[:-1], paged]):
        return g.model()


def rounded(g, candidates):
    """What only an error budget allows: attention in int16, and rows that are quantized as the model runs."""
    g.output(g.MatMul(attention(g), g.rand(40, 19)))
    return g.model()


def in_int16(g, candidates):
    """Floats that a routine rounds by itself, and attention over sequences with their padding left out."""
    problems(g, candidates, floats_only=True)
    layers_in_a_row(g)
    x, mask = g.given(g.rand(2, 3, 40), ["n", "w", 40]), g.given(np.arange(6).reshape(2, 3) < 4, ["n", "w"])
    heads = g.Unsqueeze(g.MatMul(x, g.rand(40, 40, scale=0.1)), i64([1]))
    mixed = g.Attention(
        heads,
        heads,
        heads,
        g.Unsqueeze(g.And(g.Unsqueeze(mask, i64([1])), g.Unsqueeze(g.Or(mask, g.Not(mask)), i64([2]))), i64([1])),
    )
    g.output(g.Where(g.Unsqueeze(mask, i64([1, 3])), g.MatMul(mixed, g.rand(40, 19)), f32(0)))
    return g.model()


def quantized_weights(g, candidates):
    """Floats times weights in blocks, in each form of heading."""
    x = g.given(g.rand(1, 352), ["w", 352])
    for limit, scales, zeros in product((16, 256), (1 / 1024, 0.001), (1, 9)):
        quants, steps = g.rng.integers(limit, size=(352, 99), dtype=np.uint8), g.rng.integers(1, 99, (6, 99)) * scales
        points = (limit // 2 - g.rng.integers(zeros, size=(6, 99))).astype(np.uint8)
        weights = g.DequantizeLinear(quants, f32(steps), points, axis=0, block_size=64)
        g.output(g.MatMul(x, weights, name=f"{len(g.nodes)}|block-gemm"))
    return g.model()


# With the target for each, and the error that it may have.
MODELS = {exact: ("cpu", 1e-5), rounded: ("cpu-int8", 2e-2), quantized_weights: ("cpu", 5e-5)}
MODELS |= {in_int16: ("cpu-int16", 3e-3)}


def new_graph():
    g = Graph("contract")
    g.opset, g.ir_version = 23, 11
    return g


@pytest.fixture(autouse=True)
def _steer_the_compiler(monkeypatch):
    def body(*arguments, real=load._body):
        """Import refuses the domain "ilc" from a file."""
        graph, opsets = real(*arguments)
        for node in graph.node:
            node.domain = node.domain.replace("own", "ilc")
        return graph, opsets | {"ilc": 1}

    monkeypatch.setattr(load, "_body", body)
    monkeypatch.setattr(Choices, "wanted", lambda _, node: node.partition("|")[2])
    monkeypatch.setattr(depth_first, "_LINE_BUFFER_BYTES", 100_000)  # so that small images take several tiles


@contextmanager
def watching():
    """Collects the names of the candidates for each problem, and the routines that kernels get."""
    candidates, used = defaultdict(list), []

    def noting(propose):
        def noted(b, problem):
            for each in propose(b, problem):
                candidates[b.node.name.partition("|")[0]].append(each.name)
                yield each

        return noted

    def lay_out(programs, *rest, real=pipeline.lay_out):
        used.extend(kernel.routine for kernel in programs[0].kernels if kernel.routine)
        return real(programs, *rest)

    proposers = {kind: list(map(noting, each)) for kind, each in selector._PROPOSERS.items()}
    with patch.dict(selector._PROPOSERS, proposers), patch.object(pipeline, "lay_out", lay_out):
        yield candidates, used


def survey(model, target, isa):
    """With no C compiler."""
    options = {"target": target.replace("cpu", "wasm")} if isa == "simd128" else {"target": target, "cpu": isa}
    with watching() as found, patch.object(wasm if isa == "simd128" else cpu, "compile_c", lambda *_: b"code"):
        ilc.compile(model, verify=False, self_check=False, cache=False, **options)
    return found


def with_every_candidate(make, isa):
    candidates, _ = survey(make(new_graph(), {}), MODELS[make][0], isa)
    return (g := new_graph()), make(g, candidates)


@pytest.mark.parametrize("make", MODELS)
@pytest.mark.parametrize("isa", dict.fromkeys([*RUNNABLE_ISAS, "neon-dot", "neon", "after another"]))
def test_every_routine_gives_the_answer_and_stays_inside_its_buffers(isa, make):
    """A variant that comes after another derives its weights from that one's."""
    is_later, isa = isa == "after another", isa.replace("after another", "avx2")
    (target, tolerance), (g, model) = MODELS[make], with_every_candidate(make, isa)
    if is_later:
        run = build_checked(
            model, target, cpu=["avx512-vnni", isa if isa in RUNNABLE_ISAS else pytest.skip("needs AVX2")]
        )
    elif isa == "simd128":
        with patch.object(g, "model", lambda: model):
            run = partial(lambda loaded, feeds, _: loaded.run(feeds), compiled(g, target, cpu=isa))
    else:
        run = (build_checked if isa in RUNNABLE_ISAS else build_emulated)(model, target, cpu=isa)
    fixed = {x.name for x in g.inputs if not any(dim.dim_param for dim in x.type.tensor_type.shape.dim)}
    producers = {y: node.name for node in g.nodes for y in node.output}
    for sizes in SIZES:
        feeds = resized_feeds(g, **sizes) | {name: g.feeds[name] for name in fixed}
        wanted = reference(g.model(), feeds)
        for name, found in run(feeds, wanted).items():
            error, y = np.linalg.norm(found - wanted[name]), wanted[name]
            assert error <= tolerance * np.linalg.norm(y) * (y.dtype.kind == "f"), (producers[name], sizes)


def test_those_models_reach_every_routine_and_format():
    isas, used, offered = ("avx512-vnni", "avx2"), [], set()
    for make, isa in product(MODELS, isas):
        candidates, own = survey(with_every_candidate(make, isa)[1], MODELS[make][0], isa)
        used, offered = used + own, offered.union(*candidates.values())
    modules = [module for name, module in sys.modules.items() if name.startswith(f"{routines.__name__}.")]
    classes = {kind for module in modules for _, kind in inspect.getmembers(module, inspect.isclass)}
    written = {kind for kind in classes if hasattr(kind, "c_text") and kind.__module__.startswith(routines.__name__)}
    assert written <= set(map(type, used)), "add a problem that it applies to"
    assert {x for x in vars(formats).values() if isinstance(x, formats.Format)} <= {each.format for each in used}
    assert {"winograd-1d", "winograd-2", "winograd-4", "loops"} <= offered
    assert {"gemm-int16", "winograd-1d-int16", "winograd-2-int16", "winograd-4-int16"} <= offered
    assert any(getattr(each, "ragged", None) for each in used)
