"""Triton's `config.pbtxt`, and its raw binary request."""

import json

import numpy as np
import pytest
from tritonclient.grpc import model_config_pb2
from tritonclient.utils import InferenceServerException

from stoker.serve import Limits
from stoker.serve.config import MODEL_CONFIG, Config
from stoker.serve.errors import ServerError
from stoker.serve.interface import Interface
from stoker.serve.sources import find_sources
from tests.serve.harness import serving, touch
from tests.serve.models import assert_matches, random_ids

RAW = {"Inference-Header-Content-Length": 0}
FOR_SPEED = """
name: "m"  backend: "onnxruntime"  # A comment.
dynamic_batching { preferred_batch_size: [2, 4] default_queue_policy { timeout_action: DELAY } }
instance_group [{ count: 2, kind: KIND_GPU, gpus: [0] }]
optimization { execution_accelerators { gpu_execution_accelerator: [{ parameters { key: "b" value: "c" } }] } }
parameters: { key: "intra_op_thread_count" value: { string_value: "1" } }
model_transaction_policy { decoupled: False }
"""


@pytest.fixture
def config(tmp_path):
    def write(text):
        (tmp_path / "config.pbtxt").write_text(text)
        return Config.read(tmp_path / "config.pbtxt")

    return write


@pytest.fixture
def found(tmp_path):
    """The files that are served for a configuration, by version."""
    touch(tmp_path / "m", "1/model.onnx", "1/own.onnx/model.onnx", "2/model.plan", "10/model.onnx", "011/model.onnx")

    def find(text, encoding="utf-8"):
        (tmp_path / "m/config.pbtxt").write_text(text, encoding)
        versions = find_sources(str(tmp_path))["m"].versions
        return {version: path.removeprefix(f"{tmp_path}/m/{version}/") for version, path in versions.items()}

    return find


@pytest.mark.parametrize(
    ("text", "versions"),
    [
        ("", [10]),
        (FOR_SPEED, [10]),
        ("version_policy: { latest: { num_versions: 2 } }", [2, 10]),
        ("version_policy { all {} }", [1, 2, 10]),
        ("\ufeff# Rolled back.\r\nversion_policy: { specific: { versions: [2, 1] } }\r\n", [1, 2]),
    ],
)
def test_the_version_policy_is_obeyed(found, text, versions):
    assert list(found(text)) == versions


def test_the_model_is_the_file_or_folder_that_the_config_names(found):
    text = 'default_model_filename: "own.onnx" version_policy { specific { versions: 1 } }'
    assert found(text) == {1: "own.onnx/model.onnx"}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('sequence_batching { control_input [{ name: "START" }] }', "'control_input' is not supported"),
        ('platform: "ensemble" ensemble_scheduling { step [{ model_name: "a" }] }', "'ensemble_scheduling' is not"),
        ('input [{ name: "x" dims: [1] reshape: { shape: [] } }]', "'reshape' is not"),
        ('batch_input [{ kind: BATCH_ELEMENT_COUNT target_name: "n" }]', "'batch_input' is not"),
        ("model_transaction_policy { decoupled: true }", "'decoupled' is not"),
        ('backend: "python"', "backend 'python' is not"),
        ("version_polcy { all {} }", '1:1 .* no field named "version_polcy"'),
        ("version_policy { Specific { versions: [1] } }", 'no field named "Specific"'),
        ("version_policy { all {} latest { num_versions: 1 } }", "only one of"),
        ("version_policy { specific { versions: [3] } }", r"names \[3\]"),
        ("version_policy { latest { num_versions: 0 } }", "chooses none"),
        ('default_model_filename: "own.onnx"', "version 10 is to be served"),
        ("max_batch_size: eight", "1:17"),
    ],
)
def test_what_cannot_be_obeyed_is_refused_by_name(found, text, cause):
    with pytest.raises(ServerError, match=f"config.pbtxt.*{cause}"):
        found(text)


def test_a_config_in_utf_16_is_told_so(found):
    with pytest.raises(ServerError, match="UTF-8"):
        found("version_policy { all {} }", "utf-16")


def test_the_schema_has_every_field_of_tritons():
    def compare(ours, theirs):
        for twin in theirs.fields if ours.name != "Refused" else ():
            field = ours.fields_by_name[twin.name]
            assert (field.type, field.is_repeated) == (twin.type, twin.is_repeated), twin.full_name
            if twin.enum_type:
                assert list(field.enum_type.values_by_name) == list(twin.enum_type.values_by_name)
            if twin.message_type:
                compare(field.message_type, twin.message_type)

    compare(MODEL_CONFIG.DESCRIPTOR, model_config_pb2.ModelConfig.DESCRIPTOR)


@pytest.mark.parametrize(
    ("text", "advertised"),
    [
        (None, 8),
        ("", 8),
        ("max_batch_size: 64", 8),
        ("max_batch_size: 1", 1),
        ("max_batch_size: 0", 0),
        ('input { name: "ids" dims: [-1, -1] }', 0),
    ],
)
def test_no_larger_batch_is_advertised_than_is_taken(engine, config, text, advertised):
    assert Interface.of(engine("embed"), Limits(), None if text is None else config(text)).max_batch_size == advertised


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('input { name: "idz" }', "no input 'idz'"),
        ('input { name: "ids" data_type: TYPE_INT32 }', "TYPE_INT32, but the model's is TYPE_INT64"),
        ('max_batch_size: 2 input { name: "ids" dims: [-1, -1] }', "dims of input 'ids'"),
        ('max_batch_size: 2 output { name: "pooled" dims: [5] }', "dims of output 'pooled'"),
    ],
)
def test_tensors_must_be_the_models(engine, config, text, cause):
    with pytest.raises(ServerError, match=cause):
        Interface.of(engine("embed"), Limits(), config(text))


def test_the_batch_size_shapes_and_outputs_are_obeyed(engine, config, protocol):
    given = config('max_batch_size: 2 input { name: "ids" dims: 3 } output { name: "pooled" dims: 4 }')
    with serving({"embed": engine("embed")}, configs={"embed": given}) as server:
        outputs = server.infer(protocol, "embed", random_ids(0, (2, 3)))
        assert list(outputs) == ["pooled"]
        assert_matches("embed", random_ids(0, (2, 3)), outputs)
        for shape, cause in (((3, 3), "max_batch_size is 2"), ((1, 4), r"takes \[-1, 3\]")):
            with pytest.raises(InferenceServerException, match=cause):
                server.infer(protocol, "embed", random_ids(0, shape))
        told = json.loads(server.request("/v2/models/embed/config")[1])
        assert (told["max_batch_size"], told["input"][0]["dims"]) == (2, [3])


def test_a_raw_binary_request_is_one_row_of_the_only_input(server):
    inputs = random_ids(0, (1, 5))
    status, reply = server.request("/v2/models/embed/infer", inputs["ids"].tobytes(), RAW)
    assert (status, [output["shape"] for output in json.loads(reply[:-96])["outputs"]]) == (200, [[1, 5, 4], [1, 4]])
    assert_matches("embed", inputs, {"pooled": np.frombuffer(reply[-16:], np.float32).reshape(1, 4)})
    assert server.request("/v2/models/embed/infer", bytes(9), RAW)[0] == 400
    assert b"one input" in server.request("/v2/models/add/infer", bytes(16), RAW)[1]
