"""Engines with state, and their sequences."""

import ctypes
import functools
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import stoker
from stoker.runtime import cuda as driver
from stoker.runtime.abi import DRIVER_FUNCTIONS, Word
from tests.support.decoders import (
    DETECTOR_STATE,
    IDS,
    SPELLINGS,
    WORDS,
    decoder,
    detector,
    expected_logits,
    logits_in_steps,
    on_cpu,
    step_inputs,
)
from tests.support.onnx_models import parse


@pytest.mark.parametrize("spelling", SPELLINGS)
@settings(max_examples=8, deadline=None, derandomize=True)
@given(counts=st.lists(st.integers(1, 4), min_size=1, max_size=4), batch=st.integers(1, 2))
def test_steps_of_any_length_give_the_logits_of_the_whole(spelling, counts, batch):
    engine, ids = on_cpu(spelling), IDS[:batch, : sum(counts)]
    logits = logits_in_steps(engine.create_sequence(capacity=16), ids, counts)
    np.testing.assert_allclose(logits, expected_logits(ids), atol=1e-4)


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_is_one_attention_over_a_cache_in_place(spelling):
    engine = on_cpu(spelling)
    assert engine.in_place == engine.state == {"present_key": "past_key", "present_value": "past_value"}
    assert [layer["kind"] for layer in engine.layers].count("Attention") == (2 if spelling == "merged" else 1)
    assert [tensor.name for tensor in engine.create_sequence().outputs] == ["logits"]


def check_failed_steps(engine, spelling, atol=1e-4):
    sequence = engine.create_sequence(capacity=16)
    logits_in_steps(sequence, IDS, [5])
    before = sequence.state()
    bad_token = step_inputs(sequence, [[1], [WORDS]], 5)
    if spelling == "tensor_scatter":
        failures = [(bad_token, "out of range"), (step_inputs(sequence, IDS[:, :14], 3), "out of range")]
    else:
        failures = [
            (bad_token, "out of range"),
            (step_inputs(sequence, IDS[:, :12], 5), "17 positions.*capacity is 16"),
        ]
    if spelling == "group_query":
        failures.append((step_inputs(sequence, IDS[:, :1], 5) | {"attention_mask": np.zeros((2, 6), int)}, "seqlens_k"))
    for inputs, message in [*failures, (step_inputs(sequence, [[1]] * 3, 5), None), ({}, "missing input")]:
        with pytest.raises(stoker.StokerError, match=message):
            sequence.run(inputs)
        np.testing.assert_equal(sequence.state(), before)
    np.testing.assert_allclose(logits_in_steps(sequence, IDS, [2], 5), expected_logits(IDS)[:, 5:7], atol=atol)


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_failed_step_leaves_the_state_as_it_was(spelling):
    check_failed_steps(on_cpu(spelling), spelling)


@pytest.mark.parametrize(("spelling", "precision"), [("merged", "fp16"), ("tensor_scatter", "fp32")])
def test_a_gpu_replays_one_graph_whatever_the_length(cuda, spelling, precision):
    engine = stoker.build(decoder(spelling), device="cuda", state="auto", precision=precision, optimization_level=0)
    atol = 1e-4 if precision == "fp32" else 5e-2
    assert len(engine.in_place) == 2
    stored = {tensor.name: tensor.dtype.itemsize for tensor in engine.file.directory.inputs}
    assert stored["past_key"] == (4 if precision == "fp32" else 2)
    sequence = engine.create_sequence(capacity=16)
    logits = [logits_in_steps(sequence, IDS[:1], [3, 1, 1])]
    words = sequence._stepper._words
    counted = CountedCalls(words, driver.system_driver())
    logits.append(logits_in_steps(sequence, IDS[:1], [1, 1, 1], 5))
    assert counted.calls == {"cuGraphLaunch": 3}
    np.testing.assert_allclose(np.concatenate(logits, 1), expected_logits(IDS[:1, :8]), atol=atol)
    check_failed_steps(engine, spelling, atol)


def test_a_gpu_hands_over_the_greedy_tokens_alone(cuda):
    engine = stoker.build(decoder("attention"), device="cuda", state="auto", logits="last", optimization_level=0)
    sequence, expected = engine.create_sequence(capacity=8), expected_logits(IDS).argmax(2)
    steps = [sequence.run(step_inputs(sequence, IDS[:, at : at + 1], at), wanted=["next_token"]) for at in range(4)]
    np.testing.assert_equal(steps, [{"next_token": expected[:, at]} for at in range(4)])


class CountedCalls:
    """Puts itself between a plan and the driver's functions that launch kernels or make graphs."""

    def __init__(self, words, real):
        self.calls, self._table, self._kept = Counter(), type(real.table)(*real.table), []
        for at, names in enumerate(DRIVER_FUNCTIONS):
            if names[-1].startswith(("cuLaunchKernel", "cuGraphLaunch", "cuGraphCreate")) and self._table[at]:
                kind = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 11)
                self._kept.append(kind(functools.partial(self._call, names[-1], kind(self._table[at]))))
                self._table[at] = ctypes.cast(self._kept[-1], ctypes.c_void_p).value
        words[Word.DRIVER] = ctypes.addressof(self._table)

    def _call(self, name, function, *arguments):
        self.calls[name] += 1
        return function(*arguments)


def test_a_recurrent_state_starts_at_zero_and_a_history_grows_to_the_capacity(build):
    engine = build(detector(), state=DETECTOR_STATE, capacity=3)
    sequence, frame = engine.create_sequence(), np.arange(12, dtype=np.float32).reshape(3, 4)
    for factor in (1, 1.5, 1.75):
        with pytest.raises(stoker.RunError, match="out of range"):
            sequence.run({"frame": frame, "pick": [2]})
        np.testing.assert_array_equal(sequence.run({"frame": frame, "pick": [1]})["speech"], frame * factor)
    with pytest.raises(stoker.InputError, match="'history' would have 4 positions, and its capacity is 3"):
        sequence.run({"frame": frame, "pick": [1]})
    assert sequence.state()["history"].tolist() == [11] * 3
    sequence.reset({"pick": [0], "state": np.full((2, 1, 4), 4.0)})
    np.testing.assert_array_equal(sequence.run({"frame": frame[:1]})["speech"], frame[:1] + 2)
    with pytest.raises(stoker.InputError, match="'pick' is held by the sequence"):
        sequence.run({"frame": frame[:1], "pick": [0]})


@pytest.mark.parametrize("spelling", ["merged", "tensor_scatter"])
def test_state_can_be_read_and_given(spelling):
    engine, expected = on_cpu(spelling), expected_logits(IDS)
    sequence = engine.create_sequence()
    logits_in_steps(sequence, IDS, [4])
    copy = engine.create_sequence(capacity=7, initial=sequence.state())
    np.testing.assert_allclose(logits_in_steps(copy, IDS, [3], 4), expected[:, 4:7], atol=1e-4)
    results = engine.run(step_inputs(sequence, IDS[:, 4:7], 4) | sequence.state() | {"use_cache_branch": [True]})
    np.testing.assert_equal([results["present_key"], results["present_value"]], list(copy.state().values()))
    sequence.reset()
    np.testing.assert_allclose(logits_in_steps(sequence, IDS[1:], [2]), expected[1:, :2], atol=1e-4)


def test_prompts_that_are_padded_on_the_right_go_on_from_their_own_ends():
    sequence = on_cpu("group_query").create_sequence()
    sequence.run(step_inputs(sequence, IDS[:, :4], 0) | {"attention_mask": [[1, 1, 1, 1], [1, 1, 0, 0]]})
    mask = [[1, 1, 1, 1, 1], [1, 1, 0, 0, 1]]
    inputs = {"input_ids": [[IDS[0, 4]], [IDS[1, 2]]], "position_ids": [[4], [2]], "attention_mask": mask}
    np.testing.assert_allclose(sequence.run(inputs)["logits"][:, 0], expected_logits(IDS)[[0, 1], [4, 2]], atol=1e-4)


def test_only_the_last_logits_are_computed_also_after_regenerating():
    engine = stoker.load(on_cpu("concat", logits="last", capacity=9).serialize(), trusted=False)
    sequence, expected = engine.create_sequence(), expected_logits(IDS[:, :6])[:, -1:]
    results = sequence.run(step_inputs(sequence, IDS[:, :6], 0))
    np.testing.assert_allclose(results["logits"], expected, atol=1e-4)
    assert results["next_token"].tolist() == expected[:, 0].argmax(1).tolist()
    assert (sequence.length, sequence.capacity) == (6, 9)
    assert list(sequence.run(step_inputs(sequence, IDS[:, 6:7], 6), wanted=["next_token"])) == ["next_token"]
    shapes = []
    engine.run(
        step_inputs(sequence, IDS[:, :6], 0), observer=lambda pause: shapes.extend(map(np.shape, pause.read().values()))
    )
    assert shapes and (2, 6, WORDS) not in shapes


def test_a_history_that_is_appended_to_takes_its_capacity_from_the_profile():
    model = parse("""(float[n] past, float[k] x) => (float[m] present, float[1] total) {
        present = Concat<axis=0>(past, x)  total = ReduceSum(present) }""")
    engine = stoker.build(model, device="cpu", state="auto", shapes={"past": ((1,), (2,), (3,))}, optimization_level=0)
    sequence = engine.create_sequence()
    assert [sequence.run({"x": x})["total"][0] for x in ([1, 2], [], [4])] == [3, 3, 7]
    with pytest.raises(stoker.InputError, match="capacity is 3"):
        sequence.run({"x": [1]})


def test_sequences_on_several_threads_never_mix():
    engine = on_cpu("concat")

    def work(seed):
        sequence = engine.create_sequence(capacity=12)
        for ids in np.random.default_rng(seed).integers(0, WORDS, (10, 1, 12)):
            sequence.reset()
            np.testing.assert_allclose(logits_in_steps(sequence, ids, [1] * 12), expected_logits(ids), atol=1e-4)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(8)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"state": {"past_key": "present_key"}}, "no output named 'past_key'"),
        ({"state": {"present_key": "past_keys"}}, "Did you mean 'past_key'"),
        ({"state": {"present_key": "past_key", "present_value": "past_key"}}, "two outputs"),
        ({"state": {"logits": "past_key"}}, "cannot feed input 'past_key'"),
        ({"state": ["present_key"]}, "state must be"),
        ({"capacity": 5}, "only state has a capacity"),
        ({"state": "auto", "shapes": {"input_ids": (1, 1), "past_key": (1, 2, 5, 8)}}, "axis 2 .* dynamic"),
    ],
)
def test_wrong_state_is_refused(options, message):
    with pytest.raises(stoker.OptionError, match=message):
        stoker.build(decoder("attention"), device="cpu", **options)
