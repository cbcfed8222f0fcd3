"""Sequences in the C runtime, and in a bundle."""

import subprocess
import sys

import numpy as np
import pytest

import stoker
from stoker.bundle.writing import write_bundle
from tests.support.c_runtime import CFailure, CMachine, frame_loop
from tests.support.decoders import IDS, WORDS, decoder, expected_logits, logits_in_steps, on_cpu, step_inputs
from tests.support.emulated_gpu import emulate_gpu


@pytest.mark.parametrize(
    ("spelling", "target"),
    [("merged", "cpu"), ("group_query", "cpu"), ("tensor_scatter", "cpu"), ("tensor_scatter", "cuda")],
)
def test_a_decoder_goes_on_after_a_failed_step(monkeypatch, spelling, target):
    if target == "cpu":
        sequence = CMachine(target).load(on_cpu(spelling).file)
    else:
        pytest.importorskip("triton")
        machine = CMachine(target, emulate_gpu(monkeypatch))
        sequence = machine.load(stoker.build(decoder(spelling), device=target, state="auto", optimization_level=0).file)
    for ids in (IDS, IDS[1:]) if target == "cpu" else [IDS[:1]]:
        logits = [logits_in_steps(sequence, ids, [4, 1])]
        for wrong in (np.full((len(ids), 1), WORDS), ids[:, :14]):
            with pytest.raises(CFailure, match=r"out of range|capacity is 16"):
                sequence.run(step_inputs(sequence, wrong, 3 if spelling == "tensor_scatter" else 5))
        logits.append(logits_in_steps(sequence, ids, [1, 2], 5))
        np.testing.assert_allclose(np.concatenate(logits, 1), expected_logits(ids[:, :8]), atol=1e-4)
        assert sequence.call("sequence_length", sequence.context) == (0 if spelling == "tensor_scatter" else 8)
        sequence._library.stoker_reset(sequence.context)


def test_a_recurrent_state_is_carried_up_to_the_capacity():
    sequence, frame = CMachine("cpu").load(on_cpu("detector").file), np.ones((3, 4), np.float32)
    for step in range(16):
        with pytest.raises(CFailure, match="out of range"):
            sequence.run({"frame": frame, "pick": [2]})
        np.testing.assert_array_equal(sequence.run({"frame": frame, "pick": [1]})["speech"], frame * (2 - 0.5**step))
    with pytest.raises(CFailure, match="'history' would have 17 positions"):
        sequence.run({"frame": frame, "pick": [1]})


def test_a_bundle_of_a_decoder_passes_its_self_test(tmp_path):
    write_bundle(on_cpu("merged"), tmp_path / "decoder.engine", tmp_path / "bundle")
    for script, expected in ((["selftest.py", frame_loop()], "PASS"), (["example.py"], "logits float32")):
        done = subprocess.run([sys.executable, *script], cwd=tmp_path / "bundle", capture_output=True, text=True)
        assert expected in done.stdout, done.stdout + done.stderr
