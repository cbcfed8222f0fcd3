"""The protocol's gRPC messages, as far as the server reads or writes them."""

from stoker.serve.schemas import DATA_TYPES, message_classes

SERVICE = "inference.GRPCInferenceService"

_MODEL_KEY: dict[int, str] = {1: "string name", 2: "string version"}
_TENSOR: dict[int, str] = {1: "string name", 2: "string datatype", 3: "int64[] shape"}
_INFER: dict[int, str] = {1: "string model_name", 2: "string model_version", 3: "string id"}

# Fields by number. On the wire a map is a list of key and value pairs, which is how parameters are declared here.
FIELDS: dict[str, dict[int, str]] = {
    "ServerLiveResponse": {1: "bool live"},
    "ServerReadyResponse": {1: "bool ready"},
    "ServerMetadataResponse": {1: "string name", 2: "string version", 3: "string[] extensions"},
    "ModelReadyRequest": _MODEL_KEY,
    "ModelReadyResponse": {1: "bool ready"},
    "ModelMetadataRequest": _MODEL_KEY,
    "ModelMetadataResponse": {
        1: "string name",
        2: "string[] versions",
        3: "string platform",
        4: "TensorMetadata[] inputs",
        5: "TensorMetadata[] outputs",
    },
    "TensorMetadata": _TENSOR,
    "ModelConfigRequest": _MODEL_KEY,
    "ModelConfigResponse": {1: "ModelConfig config"},
    "ModelConfig": {
        1: "string name",
        2: "string platform",
        4: "int32 max_batch_size",
        5: "ModelInput[] input",
        6: "ModelOutput[] output",
        13: "ModelSequenceBatching sequence_batching",
    },
    "ModelSequenceBatching": {1: "uint64 max_sequence_idle_microseconds"},
    "ModelInput": {1: "string name", 2: "DataType data_type", 4: "int64[] dims"},
    "ModelOutput": {1: "string name", 2: "DataType data_type", 3: "int64[] dims"},
    "RepositoryIndexResponse": {1: "ModelIndex[] models"},
    "ModelIndex": {**_MODEL_KEY, 3: "string state"},
    "ModelInferRequest": {
        **_INFER,
        4: "Parameter[] parameters",
        5: "InferInputTensor[] inputs",
        6: "InferRequestedOutputTensor[] outputs",
        7: "bytes[] raw_input_contents",
    },
    "InferInputTensor": {**_TENSOR, 4: "Parameter[] parameters", 5: "InferTensorContents contents"},
    "InferRequestedOutputTensor": {1: "string name", 2: "Parameter[] parameters"},
    "InferTensorContents": {
        1: "bool[] bool_contents",
        2: "int32[] int_contents",
        3: "int64[] int64_contents",
        4: "uint32[] uint_contents",
        5: "uint64[] uint64_contents",
        6: "float[] fp32_contents",
        7: "double[] fp64_contents",
    },
    "Parameter": {1: "string key", 2: "InferParameter value"},
    "InferParameter": {
        1: "bool bool_param",
        2: "int64 int64_param",
        3: "string string_param",
        5: "uint64 uint64_param",
    },
    "ModelInferResponse": {**_INFER, 5: "TensorMetadata[] outputs", 6: "bytes[] raw_output_contents"},
    "ModelStreamInferResponse": {1: "string error_message", 2: "ModelInferResponse infer_response"},
}

MESSAGES = message_classes(FIELDS, {"DataType": DATA_TYPES}, "proto3")
