"""Builds small models, and runs them on ONNX Runtime with its optimizations off as the independent reference."""

import json
import zipfile
import zlib

import numpy as np
import onnx
import onnxruntime as ort
from click.testing import CliRunner
from onnx import helper, numpy_helper

import ilc
from ilc.cli import main
from ilc.runtime import artifact
from ilc.targets.codegen.isa import ISAS, runs_here

RUNNABLE_ISAS = [name for name, isa in ISAS.items() if runs_here(isa)] + ["simd128"]


def ilc_(*arguments, status=0):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.stderr if status else result.stdout


def write_in_format_1(path, manifest, entries):
    """`manifest` is flat, as users get it and as that format stored it."""
    stored = manifest | {"format_version": 1, "entries": artifact.describe_entries(entries)}
    with zipfile.ZipFile(path, "w") as file:
        file.writestr(artifact.MANIFEST, json.dumps({key: x for key, x in stored.items() if key != "programs"}))
        for name, data in entries.items():
            file.writestr(name, data.tobytes())


def limit_files(size):
    import resource  # which Windows lacks

    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


def f32(value):
    return np.asarray(value, np.float32)


def i64(value):
    return np.asarray(value, np.int64)


def info(name, dims, elem=onnx.TensorProto.FLOAT):
    return helper.make_tensor_value_info(name, elem, dims)


def info_like(name, array, dims=None):
    return info(name, array.shape if dims is None else dims, helper.np_dtype_to_tensor_dtype(array.dtype))


class Graph:
    """Collects one model. g.Relu(x) adds a node and returns its output's name; arrays become initializers."""

    def __init__(self, name):
        self.name, self.rng = name, np.random.default_rng(zlib.crc32(name.encode()))
        self.opset, self.ir_version, self.external = 17, 8, False
        self.nodes, self.inputs, self.weights, self.value_info, self.functions = [], [], [], [], []
        self.feeds, self.outputs = {}, {}
        self.by_hand = {}  # outputs worked out in numpy
        self.hidden = 0  # nodes that have moved into subgraphs

    def rand(self, *shape, scale=1.0):
        return f32(self.rng.standard_normal(shape) * scale)

    def input(self, name, array, dims=None):
        self.feeds[name] = array
        self.inputs.append(info_like(name, array, dims))
        return name

    def given(self, array, dims=None):
        return self.input(f"x{len(self.inputs)}", array, dims)

    def const(self, array, name=None):
        name = name or f"c{len(self.weights)}"
        self.weights.append(numpy_helper.from_array(np.asarray(array), name))
        return name

    def output(self, *names, dims=None):
        self.outputs.update(dict.fromkeys(names, dims))

    def batch_norm(self, x, channels, **attrs):
        scale, bias, mean = (self.rand(channels) for _ in range(3))
        return self.BatchNormalization(x, scale, bias, mean, f32(self.rng.uniform(0.2, 2, channels)), **attrs)

    def __getattr__(self, op):
        if not op[0].isupper():
            raise AttributeError(op)

        def add(*args, out=None, name=None, **attrs):
            n = len(self.nodes) + self.hidden
            inputs = [arg if isinstance(arg, str) else self.const(arg) for arg in args]
            outputs = out if isinstance(out, list) else [out or f"{op}{n}"]
            self.nodes.append(helper.make_node(op, inputs, outputs, f"{op}_{n}" if name is None else name, **attrs))
            return outputs if isinstance(out, list) else outputs[0]

        return add

    def model(self, outputs=None):
        """Without `outputs`, their types are left undeclared."""
        outputs = outputs or [onnx.ValueInfoProto(name=name) for name in self.outputs]
        graph = helper.make_graph(self.nodes, self.name, self.inputs, outputs, self.weights, value_info=self.value_info)
        domains = sorted({item.domain for item in (*self.functions, *self.nodes)} - {""})
        opsets = [helper.make_opsetid("", self.opset)] + [
            helper.make_opsetid(domain, 1 + (domain == "ai.onnx.ml")) for domain in domains
        ]
        return helper.make_model(graph, opset_imports=opsets, ir_version=self.ir_version, functions=self.functions)

    def save(self, path="model.onnx"):
        """Writes the model as an exporter would, and returns its outputs on `feeds`."""
        expected = reference(self.model(), self.feeds)
        model = self.model([info_like(name, expected[name], dims) for name, dims in self.outputs.items()])
        onnx.save(model, path, save_as_external_data=self.external, location="model.onnx.data", size_threshold=256)
        return expected


def session_of(model):
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    return ort.InferenceSession(source, options, providers=["CPUExecutionProvider"])


def reference(model, feeds):
    session = session_of(model)
    return dict(zip([output.name for output in session.get_outputs()], session.run(None, feeds), strict=True))


def assert_same(found, wanted):
    assert list(found) == list(wanted)
    for name, value in wanted.items():
        if value.dtype.kind == "f":
            np.testing.assert_allclose(found[name], value, rtol=1e-4, atol=1e-5, err_msg=name, strict=True)
        else:
            np.testing.assert_array_equal(found[name], value, err_msg=name, strict=True)


def on_isa(target, isa):
    return {"target": target.replace("cpu", "wasm")} if isa == "simd128" else {"target": target, "cpu": isa}


def compiled(g, target="cpu", threads=2, cpu=None, **options):
    """The test does the checking, so the compiler's own is off. It runs one variant, so no other is built."""
    cpu = cpu or (RUNNABLE_ISAS[0] if target.startswith("cpu") else None)
    return ilc.load(ilc.compile(g.model(), **{"verify": False, **options, **on_isa(target, cpu)}).path, threads)


def check(g, *more_feeds, target="cpu", **options):
    """Compiles the model, compares it with the reference on its own feeds and on further ones, and returns it."""
    model = compiled(g, target, **options)
    for feeds in (g.feeds, *more_feeds):
        assert_same(model.run(feeds), reference(g.model(), feeds))
    return model


def resized_feeds(g, **sizes):
    """Random feeds with these sizes for the dynamic dimensions."""
    feeds = {}
    for declared in g.inputs:
        shape = [
            sizes[dim.dim_param] if dim.dim_param else dim.dim_value for dim in declared.type.tensor_type.shape.dim
        ]
        like = g.feeds[declared.name]
        feeds[declared.name] = (
            g.rand(*shape) if like.dtype == np.float32 else np.asarray(g.rng.choice(like.ravel(), shape))
        )
    return feeds
