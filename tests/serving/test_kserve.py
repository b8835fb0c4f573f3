"""KServe's routes over HTTP, with NVIDIA's client as the judge of the protocol."""

import gzip
import json
import time
from contextlib import chdir, suppress

import ml_dtypes
import numpy as np
import pytest
import tritonclient.http as triton
from onnx import TensorProto

import ilc
from ilc.serving import json_text
from tests.building import Graph, compiled, f32, i64
from tests.decoders import Form, build, compile_decoder
from tests.serving.clients import as_json, fetch, opened, served, triton_inputs

INFER = "/v2/models/m/infer"
GOOD = as_json("x", [[1.0, 2.0]])


@pytest.fixture(scope="module")
def port(tmp_path_factory):
    g = Graph("pair")
    x = g.input("x", f32([[1, 2]]), ["batch", 2])
    g.output(g.Neg(x, out="minus"), g.Gather(f32([5, 6, 7]), g.Cast(x, to=TensorProto.INT64), out="found"))
    with chdir(tmp_path_factory.mktemp("pair")), served(compiled(g, cache=False)) as port:
        yield port


def test_tritons_client_reads_health_and_metadata(port):
    with triton.InferenceServerClient(f"127.0.0.1:{port}") as client:
        assert client.is_server_live() and client.is_server_ready() and client.is_model_ready("m", "1")
        assert not client.is_model_ready("other") and not client.is_model_ready("m", "2")
        assert "binary_tensor_data" in client.get_server_metadata()["extensions"]
        assert client.get_model_metadata("m")["inputs"] == [{"name": "x", "datatype": "FP32", "shape": [-1, 2]}]
        assert client.get_model_config("m")["output"][0] == {"name": "minus", "data_type": "TYPE_FP32", "dims": [-1, 2]}
        assert client.get_model_repository_index()[0]["name"] == "m"
        inputs, wanted = triton_inputs({"x": f32([[1, 2]])}), [triton.InferRequestedOutput("found", binary_data=False)]
        for compression in (None, "gzip", "deflate"):
            result = client.infer(
                "m", inputs, outputs=wanted, request_id="7", request_compression_algorithm=compression
            )
            assert result.get_response()["id"] == "7" and result.as_numpy("minus") is None
            assert result.as_numpy("found").tolist() == [[6, 7]]
        with pytest.raises(triton.InferenceServerException, match=r"\[400\].*out of range"):
            client.infer("m", triton_inputs({"x": f32([[1, 9]])}))


@pytest.mark.parametrize("binary", [True, False])
def test_every_type_goes_there_and_back(g, binary):
    arrays = [np.array([[True, False]]), f32(1.5), np.zeros((0, 3), np.uint8), i64([-(2**63), 2**63 - 1])]
    arrays += [np.array([2**64 - 1], np.uint64), np.array([0.1, 65504], np.float16), np.array([np.pi, np.inf])]
    arrays.append(np.array(["", "é\0 語"], object))
    for n, x in enumerate(arrays):
        g.output(g.Identity(g.input(f"in {n}/é", x), out=f"out {n}"))
    with served(compiled(g, "ort-cpu"), "a b") as port, triton.InferenceServerClient(f"127.0.0.1:{port}") as client:
        wanted = [triton.InferRequestedOutput(name, binary) for name in g.outputs]
        result = client.infer("a b", triton_inputs(g.feeds, binary), outputs=wanted)
    for name, x in zip(g.outputs, arrays, strict=True):
        wanted = np.array([text.encode() for text in x], object) if binary and x.dtype == object else x
        np.testing.assert_array_equal(result.as_numpy(name), wanted, strict=True)


def test_bfloat16(g):
    g.output(g.Cast(g.input("x", x := np.array([[1.5, -3]], ml_dtypes.bfloat16)), to=TensorProto.FLOAT, out="y"))
    with served(compiled(g)) as port, triton.InferenceServerClient(f"127.0.0.1:{port}") as client:
        assert client.infer("m", triton_inputs({"x": x})).as_numpy("y").tolist() == [[1.5, -3]]


def with_binary(record, data, length=None):
    heading = json.dumps({"inputs": [record]}).encode()
    return heading + data, {"Inference-Header-Content-Length": str(len(heading) if length is None else length)}


BINARY = {"name": "x", "shape": [1, 2], "datatype": "FP32", "parameters": {"binary_data_size": 8}}
BAD_REQUESTS = [
    ("/v2/models/other/infer", {}, None, 404, "/v2/models/m"),
    (INFER, None, None, 405, "takes POST"),
    (INFER, b"{", None, 400, "not valid JSON"),
    (INFER, b"[" * 90_000, None, 400, "not valid JSON"),
    (INFER, b"[]", None, 400, "JSON object"),
    (INFER, {}, None, 400, "needs 'inputs'"),
    (INFER, {"inputs": []}, None, 400, "missing input 'x'"),
    (INFER, {"inputs": [5]}, None, 400, "needs 'name'"),
    (INFER, {"inputs": [GOOD, GOOD]}, None, 400, "given twice"),
    (INFER, {"inputs": [GOOD | {"name": "\ud800"}]}, None, 400, "not one of ['x']"),
    (INFER, {"inputs": [GOOD | {"datatype": "FP64"}]}, None, 400, "the model takes FP32"),
    (INFER, {"inputs": [GOOD | {"shape": [-1, 2]}]}, None, 400, "list of sizes"),
    (INFER, {"inputs": [GOOD | {"shape": [2**30, 2**30]}]}, None, 400, "it has 2 elements"),
    (INFER, {"inputs": [GOOD | {"shape": [2, 1]}]}, None, 400, "expected float32[batch, 2]"),
    (INFER, {"inputs": [GOOD | {"data": ["1", 2]}]}, None, 400, "holds a str"),
    (INFER, {"inputs": [GOOD | {"data": [[1], 2]}]}, None, 400, "holds a list"),
    (INFER, {"inputs": [GOOD | {"data": [1e300, 2]}]}, None, 400, "overflow"),
    (INFER, {"inputs": [GOOD], "outputs": [{"name": "y"}]}, None, 400, "output 'y'"),
    (INFER, {"inputs": [GOOD | {"parameters": {"shared_memory_region": "a"}}]}, None, 400, "does not offer"),
    (INFER, *with_binary(BINARY, bytes(7)), 400, "has 7 left"),
    (INFER, *with_binary(BINARY, bytes(9)), 400, "belong to no input"),
    (INFER, *with_binary(BINARY, bytes(8), "many"), 400, "number of bytes"),
    (INFER, bytes(100_001), None, 413, "--max-request-size"),
    (INFER, iter([bytes(60_000)] * 2), None, 413, "--max-request-size"),
    (INFER, gzip.compress(bytes(10**7)), {"Content-Encoding": "gzip"}, 413, "--max-request-size"),
    (INFER, b"{}", {"Content-Encoding": "gzip"}, 400, "not valid gzip"),
    (INFER, b"{}", {"Content-Encoding": "br"}, 415, "gzip and deflate"),
    ("/v2/models/m/generate", {"text_input": "a"}, None, 400, "does not generate"),
]


def test_bad_requests_get_a_4xx_that_names_the_cause(port):
    for *request, status, cause in BAD_REQUESTS:
        found, answer = fetch(port, *request)
        assert (found, cause in answer["error"]) == (status, True), answer
    assert fetch(port, INFER, {"inputs": [GOOD]})[1]["outputs"][0]["data"] == [-1, -2]


@pytest.mark.parametrize("seed", range(4))
def test_json_in_pieces_is_read_as_python_reads_it(seed, monkeypatch):
    monkeypatch.setattr(json_text, "_PIECE_BYTES", 16)
    random, cut = np.random.default_rng(seed), 0
    for _ in range(500):
        x = random.integers(-99, 999, random.integers(1, 4, random.integers(1, 5))) / random.choice([1, 8])
        record = {"a": '"data": [1, 2]', "data": x.tolist(), "b": [{"data": ["]", "["] * 9}]}
        text = bytearray(json.dumps(record, indent=[None, 1][random.integers(2)]).encode())
        for at in random.integers(20, len(text), random.integers(3)):
            text[at : at + random.integers(2)] = [b"", b"[", b"]", b",", b" ", b"1"][random.integers(6)]
        try:
            found = json_text.parse_object(bytes(text), has_tensors=True)
            if is_cut := isinstance(found.get("data"), json_text.Numbers):
                found["data"] = [value for piece in found["data"].pieces() for value in piece]
        except (ValueError, ilc.InputError):
            with suppress(ValueError):  # Python refuses it too, or finds it ragged
                assert np.array(json.loads(text)["data"], float).size == 0, text
            continue
        if is_cut:
            wanted, cut = json.loads(text), cut + 1
            assert found == wanted | {"data": np.array(wanted["data"], float).ravel().tolist()}
        else:
            assert found == json.loads(text)
    assert cut > 50


@pytest.mark.parametrize("nested", [False, True])
def test_a_large_request_and_answer_in_json(g, nested):
    g.output(g.Neg(g.input("x", g.rand(1, 3), ["batch", 3]), out="y"))
    x = g.rand(40_000, 3)
    x[7] = np.nan, np.inf, -np.inf
    record = as_json("x", x) | ({} if nested else {"data": x.ravel().tolist()})
    with served(compiled(g), request_bytes=10**7) as port:
        np.testing.assert_array_equal(fetch(port, INFER, {"inputs": [record]})[1]["outputs"][0]["data"], -x.ravel())
        ragged = as_json("x", x) | {"data": [[1.0], [2.0] * 5, *x[2:].tolist()]}
        assert "differ in length" in fetch(port, INFER, {"inputs": [ragged]})[1]["error"]
        assert fetch(port, INFER, {"inputs": [[]] * 2**21})[0] == 413


def test_text_streams_and_a_caller_who_leaves_frees_its_pages():
    model, how = ilc.load(compile_decoder(build(Form()), verify=False).path), {"max_tokens": 30, "seed": 1}
    wanted, asked = "".join(model.generate("Monday", **how)), {"text_input": "Monday", "parameters": how}
    with served(model) as port:
        assert fetch(port, "/v2/models/m/generate", {"text_input": "Monday", **how})[1]["text_output"] == wanted
        with opened(port, "/v2/models/m/generate_stream", asked) as response:
            assert response.headers.get_content_type() == "text/event-stream"
            events = [json.loads(line.removeprefix(b"data: ")) for line in response if line.strip()]
        assert "".join(each["text_output"] for each in events) == wanted and len(events) > 5
        assert events[-1]["finish_reason"] == "length"
        for wrong, cause in (({"top_p": 2}, "top_p"), ({"max_tokens": 999}, "context"), ({"width": 2}, "no parameter")):
            status, answer = fetch(port, "/v2/models/m/generate_stream", {"text_input": "a", "parameters": wrong})
            assert status == 400 and cause in answer["error"]
        with opened(port, "/v2/models/m/generate_stream", asked | {"parameters": {"temperature": 0}}) as response:
            response.readline()
        assert any(time.sleep(0.05) or model.kv_bytes == 0 for _ in range(200))
