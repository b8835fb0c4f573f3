"""KServe over gRPC, and text on both transports, with NVIDIA's client and its own protobuf as the judges."""

import queue
from contextlib import contextmanager

import grpc
import numpy as np
import pytest
import tritonclient.grpc as triton
import tritonclient.http as triton_http
from tritonclient.grpc import service_pb2, service_pb2_grpc

from ilc.serving import calls
from ilc.serving.rpc.messages import message_type
from ilc.serving.settings import digest_of
from tests.building import compiled, f32, i64
from tests.serving.clients import figure, free_port, served, soon, triton_inputs


@contextmanager
def connected(models, **settings):
    """A client, and both ports."""
    with (
        served(models, grpc_port=(grpc_port := free_port()), **settings) as port,
        triton.InferenceServerClient(f"127.0.0.1:{grpc_port}") as client,
    ):
        yield client, grpc_port, port


def inputs_of(**feeds):
    return triton_inputs(feeds, transport=triton)


def texts(*given):
    return np.array(given, object)


def test_each_field_has_tritons_number_and_type():
    def compare(ours, theirs):
        for field in ours.fields:
            twin = theirs.fields_by_name[field.name]
            assert (field.number, field.is_repeated) == (twin.number, twin.is_repeated), field.full_name
            assert field.type == twin.type or field.name == "infer_response", field.full_name
            if field.message_type:
                compare(field.message_type, twin.message_type)
            if field.enum_type:
                assert [(x.name, x.number) for x in field.enum_type.values] == [
                    (x.name, x.number) for x in twin.enum_type.values
                ]

    kinds = ("ServerLive", "ServerMetadata", "ModelMetadata", "ModelConfig", "RepositoryIndex", "ModelInfer")
    for name in ("ModelInferRequest", "ModelStreamInferResponse", *(f"{kind}Response" for kind in kinds)):
        compare(message_type(name).DESCRIPTOR, getattr(service_pb2, name).DESCRIPTOR)


def test_health_metadata_and_errors(models):
    with connected(models, rows=4) as (client, grpc_port, _):
        assert client.is_server_live() and client.is_server_ready() and client.is_model_ready("e", "1")
        assert not client.is_model_ready("other") and not client.is_model_ready("e", "2")
        assert client.get_server_metadata().name == "ilc"
        assert [each.name for each in client.get_model_repository_index().models] == ["e", "lm"]
        assert list(client.get_model_metadata("lm").outputs[0].shape) == [-1, 257]
        (output,) = client.get_model_config("e", as_json=True)["config"]["output"]
        assert output == {"name": "embedding", "data_type": "TYPE_FP32", "dims": ["-1", "16"]}
        with grpc.insecure_channel(f"127.0.0.1:{grpc_port}") as channel:
            assert channel.unary_unary("/grpc.health.v1.Health/Check")(b"") == b"\x08\x01"
            with pytest.raises(grpc.RpcError, match="not a valid ModelInferRequest"):
                channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")(b"\xff")
        for name, feeds, status, cause in (
            ("other", {"text": texts("a")}, "NOT_FOUND", "this server has 'e', 'lm'"),
            ("e", {"text": f32([1])}, "INVALID_ARGUMENT", "the model takes BYTES"),
            ("e", {"text": texts(b"\xff")}, "INVALID_ARGUMENT", "utf-8"),
            ("e", {"text": texts("a"), "input_ids": i64([[1]])}, "INVALID_ARGUMENT", "cannot go with text"),
            ("e", {"text": texts(*"abcde")}, "RESOURCE_EXHAUSTED", "--max-request-rows"),
            ("e", {"text": texts("a" * 200_000)}, "RESOURCE_EXHAUSTED", "100000"),
            ("lm", {"input_ids": i64([999])}, "INVALID_ARGUMENT", "the model has 257"),
        ):
            with pytest.raises(triton.InferenceServerException, match=rf"{status}.*{cause}"):
                client.infer(name, inputs_of(**feeds))


def test_every_type_goes_there_and_back_raw_or_typed(g):
    arrays = {"bool": np.array([[True, False]]), "fp32": f32(1.5), "uint": np.zeros((0, 3), np.uint8)}
    arrays |= {"int64": i64([-(2**63), 0]), "uint64": np.array([2**64 - 1], np.uint64), "int": np.int8([-3] * 40_000)}
    arrays |= {"fp64": np.array([np.pi, np.inf]), "bytes": texts(b"", "é\0 語".encode())}
    for kind, x in arrays.items():
        g.output(g.Identity(g.input(kind, texts("", "") if kind == "bytes" else x), out=f"out {kind}"))
    typed = service_pb2.ModelInferRequest(model_name="m", id="7")
    for each, (kind, x) in zip(inputs_of(**arrays), arrays.items(), strict=True):
        contents = {f"{kind}_contents": x.ravel().tolist()}
        typed.inputs.add(name=kind, datatype=each.datatype(), shape=x.shape, contents=contents)
    with (
        connected(compiled(g, "ort-cpu"), request_bytes=10**6) as (client, grpc_port, _),
        grpc.insecure_channel(f"127.0.0.1:{grpc_port}") as channel,
    ):
        stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
        results = client.infer("m", inputs_of(**arrays), request_id="7"), triton.InferResult(stub.ModelInfer(typed))
        one = client.infer("m", inputs_of(**arrays), outputs=[triton.InferRequestedOutput("out fp32")])
        typed.inputs[5].contents.int_contents[0] = 300
        with pytest.raises(grpc.RpcError, match="is not INT8"):
            stub.ModelInfer(typed)
    assert [each.name for each in one.get_response().outputs] == ["out fp32"]
    for result in results:
        assert result.get_response().id == "7"
        for kind, x in arrays.items():
            np.testing.assert_array_equal(result.as_numpy(f"out {kind}"), x, strict=True)


@pytest.mark.parametrize("shape", [(2,), (2, 1)])
def test_text_goes_in_on_both_transports(models, shape):
    feeds = {"text": texts("the cat", "über a dog").reshape(shape), "text_pair": texts("sat", "ran").reshape(shape)}
    wanted = models["e"].run({name: x.ravel() for name, x in feeds.items()})["embedding"]
    with connected(models) as (client, _, port), triton_http.InferenceServerClient(f"127.0.0.1:{port}") as other:
        results = [other.infer("e", triton_inputs(feeds, binary)) for binary in (False, True)]
        for result in (*results, client.infer("e", inputs_of(**feeds))):
            np.testing.assert_array_equal(result.as_numpy("embedding"), wanted)


def test_a_stream_answers_in_order_and_outlives_an_error(models):
    arrived, how = queue.Queue(), {"max_tokens": 20, "seed": 0, "temperature": 0.9}
    wanted, words = "".join(models["lm"].generate("Monday", **how)), ["cat", "a dog", "the mat"] * 40
    with connected(models) as (client, _, _):
        whole = client.infer("lm", inputs_of(text_input=texts("Monday")), parameters=how)
        assert whole.as_numpy("text_output").item().decode() == wanted
        client.start_stream(lambda result, error: arrived.put(error or result))
        client.async_stream_infer("other", inputs_of(text=texts("a")))
        client.async_stream_infer("lm", inputs_of(text_input=texts("Monday")), parameters=how)
        for word in words:
            client.async_stream_infer("e", inputs_of(text=texts(word)))
        client.stop_stream()
    error, *rest = arrived.queue
    pieces, embeddings = rest[: -len(words)], [each.as_numpy("embedding")[0] for each in rest[-len(words) :]]
    assert "no model 'other'" in str(error) and len(pieces) > 3
    assert b"".join(each.as_numpy("text_output").item() for each in pieces).decode() == wanted
    finals = [each.get_response().parameters["triton_final_response"].bool_param for each in pieces]
    assert finals == [False] * (len(pieces) - 1) + [True]
    np.testing.assert_allclose(embeddings, models["e"].run({"text": words})["embedding"], 1e-5, 1e-6)


def test_a_cancelled_stream_frees_its_pages_and_its_room(models):
    arrived = queue.Queue()
    with connected(models) as (client, _, _):  # which would not end while a request was in flight
        client.start_stream(lambda result, error: arrived.put(error or result))
        for _ in range(100):
            client.async_stream_infer("lm", inputs_of(text_input=texts("a")), parameters={"max_tokens": 140})
        assert arrived.get().as_numpy("text_output").size
        client.stop_stream(cancel_requests=True)
        soon(lambda: models["lm"].kv_bytes == 0)


def test_the_key(models):
    with connected(models, key_digest=digest_of(b"secret")) as (client, _, _):
        assert client.is_server_ready()
        with pytest.raises(triton.InferenceServerException, match="UNAUTHENTICATED"):
            client.infer("e", inputs_of(text=texts("a")), headers={"authorization": "Bearer other"})
        assert client.get_model_metadata("e", headers={"authorization": "Bearer secret"}).name == "e"


def test_an_answer_may_take_a_quarter_of_the_limit(g):
    g.output(g.Neg(g.input("x", f32([1]), ["n"]), out="y"))
    with connected(compiled(g, "ort-cpu"), response_bytes=160) as (client, _, _):
        assert client.infer("m", inputs_of(x=np.ones(10, "f"))).as_numpy("y").tolist() == [-1] * 10
        with pytest.raises(triton.InferenceServerException, match="44 bytes, over the limit of 40"):
            client.infer("m", inputs_of(x=np.ones(11, "f")))


def test_a_stream_keeps_within_the_queue_and_marks_its_ends_and_errors(models):
    arrived = queue.Queue()
    with connected(models, requests=4) as (client, _, _):
        client.start_stream(lambda result, error: arrived.put(error or result))
        for _ in range(50):
            client.async_stream_infer("e", inputs_of(text=texts("a")), enable_empty_final_response=True)
        client.stop_stream()
        request = service_pb2.ModelInferRequest(model_name="other", id="seven")
        (failure,) = service_pb2_grpc.GRPCInferenceServiceStub(client._channel).ModelStreamInfer(iter([request]))
    assert [x.get_response().parameters["triton_final_response"].bool_param for x in arrived.queue] == [True] * 50
    assert "no model 'other'" in failure.error_message and failure.infer_response.id == "seven"


def test_a_client_who_stops_reading_a_stream_loses_its_room(g, monkeypatch):
    monkeypatch.setattr(calls, "_STALL_SECONDS", 1)
    g.output(g.Expand(g.input("x", f32([1])), i64([1 << 20]), out="y"))
    x = {"name": "x", "datatype": "FP32", "shape": [1], "contents": {"fp32_contents": [1]}}
    requests = [service_pb2.ModelInferRequest(model_name="m", inputs=[x])] * 40
    with connected(compiled(g, "ort-cpu")) as (client, _, port):
        unread = service_pb2_grpc.GRPCInferenceServiceStub(client._channel).ModelStreamInfer(
            iter(requests), timeout=120
        )
        soon(lambda: figure(port, "ilc_requests_total", status="499") and not figure(port, "ilc_requests_in_flight"))
        with pytest.raises(grpc.RpcError, match="stalled for 1 s"):
            list(unread)
