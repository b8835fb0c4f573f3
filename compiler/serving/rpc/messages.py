"""The protocol's messages, as far as the server uses them.

They are built from a table, in a pool of their own: generated code would fix protobuf's release, and would clash with
tritonclient's in a process that imports both.
"""

from functools import cache
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

_DATA_TYPES = "INVALID BOOL UINT8 UINT16 UINT32 UINT64 INT8 INT16 INT32 INT64 FP16 FP32 FP64 STRING BF16"
# A field is its number, its type and its name. A type that ends in [] is repeated. A map is a list of pairs.
_MESSAGES = {
    "Named": "1 string name, 2 string version",
    "Identified": "3 string id",
    "ServerLiveResponse": "1 bool live",
    "ReadyResponse": "1 bool ready",
    "HealthCheckResponse": "1 int32 status",
    "ServerMetadataResponse": "1 string name, 2 string version, 3 string[] extensions",
    "TensorMetadata": "1 string name, 2 string datatype, 3 int64[] shape",
    "ModelMetadataResponse": (
        "1 string name, 2 string[] versions, 3 string platform, 4 TensorMetadata[] inputs, 5 TensorMetadata[] outputs"
    ),
    "ModelInput": "1 string name, 2 DataType data_type, 4 int64[] dims",
    "ModelOutput": "1 string name, 2 DataType data_type, 3 int64[] dims",
    "ModelConfig": (
        "1 string name, 2 string platform, 4 int32 max_batch_size, 5 ModelInput[] input, 6 ModelOutput[] output"
    ),
    "ModelConfigResponse": "1 ModelConfig config",
    "ModelIndex": "1 string name, 2 string version, 3 string state",
    "RepositoryIndexResponse": "1 ModelIndex[] models",
    "InferParameter": (
        "1 bool bool_param, 2 int64 int64_param, 3 string string_param, 4 double double_param, 5 uint64 uint64_param"
    ),
    "Parameter": "1 string key, 2 InferParameter value",
    "InferTensorContents": (
        "1 bool[] bool_contents, 2 int32[] int_contents, 3 int64[] int64_contents, 4 uint32[] uint_contents, "
        "5 uint64[] uint64_contents, 6 float[] fp32_contents, 7 double[] fp64_contents, 8 bytes[] bytes_contents"
    ),
    "InferTensor": (
        "1 string name, 2 string datatype, 3 int64[] shape, 4 Parameter[] parameters, 5 InferTensorContents contents"
    ),
    "InferRequestedOutputTensor": "1 string name, 2 Parameter[] parameters",
    "ModelInferRequest": (
        "1 string model_name, 2 string model_version, 3 string id, 4 Parameter[] parameters, 5 InferTensor[] inputs, "
        "6 InferRequestedOutputTensor[] outputs, 7 bytes[] raw_input_contents"
    ),
    "ModelInferResponse": (
        "1 string model_name, 2 string model_version, 3 string id, 4 Parameter[] parameters, 5 InferTensor[] outputs, "
        "6 bytes[] raw_output_contents"
    ),
    "ModelStreamInferResponse": "1 string error_message, 2 bytes infer_response",
}


@cache
def _pool() -> Any:
    """In proto2, a field that is present stays so even if it is zero, as a parameter's value must."""
    file, kinds = descriptor_pb2.FileDescriptorProto(name="inference.proto"), descriptor_pb2.FieldDescriptorProto
    values = [{"name": f"TYPE_{name}", "number": number} for number, name in enumerate(_DATA_TYPES.split())]
    file.enum_type.add(name="DataType", value=values)
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for number, kind, field_name in (each.split() for each in fields.split(",")):
            label, kind = "LABEL_REPEATED" if "[]" in kind else "LABEL_OPTIONAL", kind.removesuffix("[]")
            typed = {"type": kinds.Type.Value(f"TYPE_{kind.upper()}")} if kind.islower() else {"type_name": f".{kind}"}
            message.field.add(name=field_name, number=int(number), label=label, **typed)
    (pool := descriptor_pool.DescriptorPool()).Add(file)
    return pool


@cache
def message_type(name: str) -> Any:
    return message_factory.GetMessageClass(_pool().FindMessageTypeByName(name))


def serialized(kind: str, /, **fields: Any) -> bytes:
    return message_type(kind)(**fields).SerializeToString()  # type: ignore[no-any-return]


def field_of(number: int, pieces: list[bytes]) -> list[bytes]:
    """A field of bytes, which can follow its message's others. protobuf would hold the GIL while it copied them."""
    size, varint = sum(map(len, pieces)), bytearray([number << 3 | 2])
    while size >> 7:
        varint.append(size & 127 | 128)
        size >>= 7
    return [bytes([*varint, size]), *pieces]
