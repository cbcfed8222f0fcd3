"""Inputs as they come, output buffers, and profiles."""

import ml_dtypes
import numpy as np
import pytest

from stoker.runtime import InputError, ProfileError, RunError
from tests.support import plan_models as models
from tests.support.plans import traced

X = np.arange(12, dtype=np.float32).reshape(3, 4)


class Foreign:
    """A tensor that offers only DLPack."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


@pytest.fixture
def engine(machine):
    return machine.engine(traced(lambda x: x + 1, x=("float32", "n", 4)))


@pytest.mark.parametrize(
    "given",
    [
        np.asfortranarray(X),
        X[::-1].copy()[::-1],
        X.astype(">f4"),
        np.frombuffer(b"\0" + X.tobytes(), np.float32, offset=1).reshape(3, 4),
        np.frombuffer(X.tobytes(), np.float32).reshape(3, 4),
        X.tolist(),
        X.astype(int).tolist(),
        X.astype(np.float64),
        X.astype(np.int16),
        X.astype(ml_dtypes.bfloat16),
        Foreign(X),
        Foreign(np.asfortranarray(X)),
        Foreign(X[::-1].copy()[::-1]),
    ],
)
def test_inputs_are_taken_as_they_come(engine, given):
    engine.run({"x": np.zeros_like(X)})
    np.testing.assert_array_equal(engine.run({"x": given})["y0"], X + 1)


@pytest.mark.parametrize(
    ("inputs", "complaint"),
    [
        ({"x": X.astype(np.int64)}, "'x' has type int64, but the model takes float32"),
        ({"x": [[2**24 + 1] * 4]}, "'x' has type int64"),
        ({"x": X.astype(np.complex64)}, "'x' has type complex64"),
        ({"x": None}, "'x' must hold numbers"),
        ({"x": [[1], [2, 3]]}, "'x' is not a tensor"),
        ({"x": X[0]}, r"'x' has shape \[4\], but the engine takes \[n, 4\]"),
        ({"x": X.T}, "Axis 1 is 3, and must be 4"),
        ({"xx": X}, "no input named 'xx'. Did you mean 'x'"),
        ({}, "missing input: 'x'"),
        ([X], "given by name"),
    ],
)
def test_bad_inputs_are_refused_by_name(engine, inputs, complaint):
    engine.run({"x": X})
    with pytest.raises(InputError, match=complaint):
        engine.run(inputs)
    np.testing.assert_array_equal(engine.run({"x": X})["y0"], X + 1)


def test_results_are_never_overwritten(engine):
    results = [engine.run({"x": X + step})["y0"] for step in range(4)]
    assert [result[0, 0] for result in results] == [1, 2, 3, 4]


@pytest.mark.parametrize("wrap", [lambda array: array, Foreign])
def test_output_buffers_are_filled(engine, wrap):
    array = np.zeros_like(X)
    buffer = wrap(array)
    assert engine.run({"x": X}, {"y0": buffer})["y0"] is buffer
    np.testing.assert_array_equal(array, X + 1)


@pytest.mark.parametrize("buffer", [np.zeros((2, 4), np.float32), np.zeros((3, 4)), np.zeros((4, 3), np.float32).T, []])
def test_unfit_output_buffers_are_refused(engine, buffer):
    with pytest.raises(InputError, match="buffer for output 'y0'"):
        engine.run({"x": X}, {"y0": buffer})


def test_an_input_given_as_the_output_is_refused_and_kept(engine):
    x = X.copy()
    with pytest.raises(InputError, match="shares memory"):
        engine.run({"x": x}, {"y0": x})
    np.testing.assert_array_equal(x, X)


def test_a_failed_run_poisons_the_buffers(machine):
    buffer = np.zeros((2, 4), np.float32)
    with pytest.raises(RunError):
        machine.engine(models.lookup()).run({"ids": [0, 500]}, {"y0": buffer})
    assert np.isnan(buffer).all()


def test_profiles(machine):
    profiles = [{"x": [[1, 8], [2, 8], [4, 8]]}, {"x": [[8, 8], [8, 8], [16, 8]]}]
    engine = machine.engine(models.layers(), profiles)
    assert engine.profiles[1] == {"x": ((8, 8), (8, 8), (16, 8))}
    assert engine.run({"x": np.zeros((9, 8), np.float32)})["y0"].shape == (9, 8)
    with pytest.raises(ProfileError, match=r"Axis 0 \('n'\) is 5; the profile allows 1 to 4"):
        engine.run({"x": np.zeros((5, 8), np.float32)})
    with pytest.raises(ProfileError, match="Select profile 1"):
        engine.create_context(0).set_shape("x", (9, 8))
