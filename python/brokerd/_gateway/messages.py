"""The protocol's messages, with the fields that the gateway uses.

They are built at run time, which suits any version of protobuf, and in a pool of their own, so
that they can share a process with another definition of the same names.
"""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

# For each field: `[repeated | oneof] type name`. A map is the same on the wire as repeated entries.
_SCHEMA = {
    "Model": {1: "string name", 2: "string version"},
    # The answer to ServerLive, ServerReady and ModelReady.
    "Verdict": {1: "bool holds"},
    "Health": {1: "int32 status"},
    "ServerMetadata": {1: "string name", 2: "string version", 3: "repeated string extensions"},
    "ModelMetadata": {
        1: "string name",
        2: "repeated string versions",
        3: "string platform",
        4: "repeated Tensor inputs",
        5: "repeated Tensor outputs",
    },
    "ModelConfigResponse": {1: "ModelConfig config"},
    "ModelConfig": {
        1: "string name",
        2: "string platform",
        5: "repeated ModelInput input",
        6: "repeated ModelOutput output",
    },
    "ModelInput": {
        1: "string name",
        2: "int32 data_type",
        4: "repeated int64 dims",
        8: "bool optional",
    },
    "ModelOutput": {1: "string name", 2: "int32 data_type", 3: "repeated int64 dims"},
    "Parameter": {1: "string key", 2: "Value value"},
    "Value": {
        1: "oneof bool bool_param",
        2: "oneof int64 int64_param",
        3: "oneof string string_param",
        4: "oneof double double_param",
        5: "oneof uint64 uint64_param",
    },
    "Tensor": {
        1: "string name",
        2: "string datatype",
        3: "repeated int64 shape",
        4: "repeated Parameter parameters",
        5: "Contents contents",
    },
    "Contents": {
        1: "repeated bool bool_contents",
        2: "repeated int32 int_contents",
        3: "repeated int64 int64_contents",
        4: "repeated uint32 uint_contents",
        5: "repeated uint64 uint64_contents",
        6: "repeated float fp32_contents",
        7: "repeated double fp64_contents",
        8: "repeated bytes bytes_contents",
    },
    "RequestedOutput": {1: "string name", 2: "repeated Parameter parameters"},
    "Request": {
        1: "string model_name",
        2: "string model_version",
        3: "string id",
        4: "repeated Parameter parameters",
        5: "repeated Tensor inputs",
        6: "repeated RequestedOutput outputs",
        7: "repeated bytes raw_input_contents",
    },
    "Response": {
        1: "string model_name",
        2: "string model_version",
        3: "string id",
        4: "repeated Parameter parameters",
        5: "repeated Tensor outputs",
        6: "repeated bytes raw_output_contents",
    },
    "StreamResponse": {1: "string error_message", 2: "Response infer_response"},
}


def _build() -> Any:
    file = descriptor_pb2.FileDescriptorProto(name="gateway.proto", syntax="proto3")
    for name, fields in _SCHEMA.items():
        message = file.message_type.add(name=name)
        for number, declaration in fields.items():
            *label, kind, field_name = declaration.split()
            field = message.field.add(name=field_name, number=number)
            field.label = field.LABEL_REPEATED if "repeated" in label else field.LABEL_OPTIONAL
            if kind in _SCHEMA:
                field.type, field.type_name = field.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = getattr(field, f"TYPE_{kind.upper()}")
            if "oneof" in label:
                field.oneof_index = 0
        if any(field.HasField("oneof_index") for field in message.field):
            message.oneof_decl.add(name="choice")
    pool = descriptor_pool.DescriptorPool()
    pool.AddSerializedFile(file.SerializeToString())
    return pool


_POOL = _build()


def _message(name: str) -> Any:
    return message_factory.GetMessageClass(_POOL.FindMessageTypeByName(name))


Health = _message("Health")
Model = _message("Model")
ModelConfigResponse = _message("ModelConfigResponse")
ModelMetadata = _message("ModelMetadata")
Request = _message("Request")
Response = _message("Response")
ServerMetadata = _message("ServerMetadata")
StreamResponse = _message("StreamResponse")
Verdict = _message("Verdict")
