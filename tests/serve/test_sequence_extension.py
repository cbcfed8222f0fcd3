"""Triton's sequence extension, through its own clients."""

import time

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from stoker.serve.config import Config
from tests.serve.harness import serving
from tests.support.decoders import DETECTOR_STATE, on_cpu

FRAME = np.ones((1, 4), np.float32)


def step(server, protocol, key, pick=0, **ends):
    inputs = {"frame": FRAME, "pick": np.array([pick])}
    options = {f"sequence_{name}": value for name, value in ends.items()}
    ((name, speech),) = server.infer(protocol, "voice", inputs, sequence_id=key, **options).items()
    assert name == "speech"
    return speech[0, 0]


def test_sequences_are_apart_and_bounded(protocol):
    def refused(message, *arguments, **ends):
        with pytest.raises(InferenceServerException, match=message):
            step(server, protocol, *arguments, **ends)

    with serving({"voice": on_cpu("detector")}, max_sequences=2) as server:
        refused("needs a sequence_id", 0)
        refused("not open", 7)
        refused("out of range", 9, 2, start=True)
        assert [step(server, protocol, key, start=True) for key in (7, "7")] == [1, 1]
        refused("2 open sequences", 8, start=True)
        refused("out of range", 7, 2, end=True)
        refused("out of range", 7, 2, start=True)
        assert [step(server, protocol, 7), step(server, protocol, 7, end=True), step(server, protocol, "7")] == [
            1.5,
            1.75,
            1.5,
        ]
        refused("not open", 7)
        assert [step(server, protocol, key, start=True) for key in (2**63 - 1, "7")] == [1, 1]


def test_a_config_names_the_state_and_lets_idle_sequences_give_way(tmp_path):
    states = " ".join(f'state {{ input_name: "{x}" output_name: "{y}" }}' for y, x in DETECTOR_STATE.items())
    (path := tmp_path / "config.pbtxt").write_text(
        f"sequence_batching {{ max_sequence_idle_microseconds: 1000 oldest {{ max_candidate_sequences: 1 }} {states} }}"
    )
    with serving({"voice": on_cpu("detector")}, configs={"voice": Config.read(path)}) as server:
        step(server, "http", 1, start=True)
        time.sleep(0.01)
        step(server, "http", 2, start=True)
        with pytest.raises(InferenceServerException, match="not open"):
            step(server, "http", 1)
        with server.client("grpc") as client:
            assert client.get_model_config("voice").config.sequence_batching.max_sequence_idle_microseconds == 1000
