import functools

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import stoker
from stoker.files.fitting import Fitting
from stoker.files.pictures import fit_picture
from stoker.files.pixels import Image, Picture
from tests.support.detectors import bilinear, scene
from tests.support.onnx_models import build, parse


def passing(declared="float[n,3,12,20]"):
    return parse(f"({declared} x) => ({declared} y) {{ y = Identity(x) }}")


def noise(*shape):
    return np.random.default_rng(shape).integers(0, 256, shape, np.uint8)


def letterboxed(pixels, height=12, width=20):
    """As the YOLOs do it."""
    ratio = min(height / pixels.shape[0], width / pixels.shape[1])
    rows, columns = (max(round(round(side * ratio, 9)), 1) for side in pixels.shape[:2])
    top, left = round((height - rows) / 2 - 0.1), round((width - columns) / 2 - 0.1)
    padding = (top, height - rows - top), (left, width - columns - left), (0, 0)
    return np.pad(bilinear(pixels, rows, columns), padding, constant_values=114)


def from_nv12(frame):
    """By the definition of BT.601."""
    height = len(frame) // 3 * 2
    luma = np.maximum(frame[:height, :, 0] - 16.0, 0) * 1.164
    u, v = (np.kron(frame[height:, at::2, 0] - 128.0, np.ones((2, 2))) for at in (0, 1))
    return np.dstack([luma + 1.596 * v, luma - 0.391 * u - 0.813 * v, luma + 2.018 * u]).round().clip(0, 255)


@functools.cache
def letterboxing():
    return build(passing(), frames="bgr", letterbox=True, mean=(100, 110, 120), std=50)


@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(st.integers(1, 90), st.integers(1, 90))
@example(1080, 1920)
@example(8, 7)
@example(1, 4000)
def test_frames_of_any_size_are_letterboxed_to_a_grey_level(height, width):
    frames = noise(2, height, width, 3)
    levels = letterboxing().run({"frame": frames})["y"].transpose(0, 2, 3, 1) * 50 + (100, 110, 120)
    assert np.abs(levels - [letterboxed(frame[..., ::-1]) for frame in frames]).max() < 1


def test_nv12_on_each_target(device):
    engine = build(passing(), device=device, frames="nv12", letterbox=True, channel_order="bgr")
    frame = noise(1, 45, 26, 1)
    levels = engine.run({"frame": frame})["y"][0].transpose(1, 2, 0) * 255
    assert np.abs(levels - letterboxed(from_nv12(frame[0])[..., ::-1])).max() < 1.5
    with pytest.raises(stoker.StokerError, match=r"even width.*44 rows of 26"):
        engine.run({"frame": frame[:, :44]})


def test_a_picture_becomes_nv12_with_its_colours():
    engine = build(passing("uint8[1,64,96,3]"), frames="nv12")
    fitted = fit_picture(Picture([Image.fromarray(scene(scale=1))], 255), engine.inputs[0], Fitting(is_nv12=True))
    assert np.abs(engine.run({"frame": fitted.array})["y"][0].astype(int) - scene(scale=1)).max() <= 3


@pytest.mark.parametrize(
    ("declared", "options", "channels", "expected"),
    [
        ("uint8[1,12,20,3]", {"frames": "gray"}, 1, lambda x: bilinear(x, 12, 20).repeat(3, 2)),
        (
            "float[1,12,20]",
            {"frames": "rgb", "pixel_range": 255},
            3,
            lambda x: bilinear(x @ [[0.299], [0.587], [0.114]], 12, 20)[..., 0],
        ),
        ("int8[n,h,w,3]", {"frames": "rgb"}, 3, lambda x: x - 128.0),
        ("float16[n,12,w,3]", {"frames": "rgb", "pixel_range": 255}, 3, lambda x: bilinear(x, 12, 17)),
        (
            "uint8[n,h,w,3]",
            {
                "frames": "rgb",
                "letterbox": True,
                "pad_at": "end",
                "pad_value": 0,
                "shapes": {"x": (1, 60, 40, 3), "frame": (1, 30, 17, 3)},
            },
            3,
            lambda x: np.pad(bilinear(x, 60, 34), [(0, 0), (0, 6), (0, 0)]),
        ),
    ],
)
def test_other_inputs(declared, options, channels, expected):
    frame = noise(1, 30, 17, channels)
    result = build(passing(declared), **options).run({"frame": frame})["y"]
    assert np.abs(result[0] - expected(frame[0])).max() < 1.3


def test_a_range_of_batches_leaves_the_frames_size_free():
    shapes = {"x": ((1, 3, 12, 20), (2, 3, 12, 20), (3, 3, 12, 20))}
    engine = build(passing("float[n,3,h,w]"), frames="rgb", shapes=shapes)
    assert engine.header["rows_independent"]
    assert engine.run({"frame": noise(3, 7, 3000, 3)})["y"].shape == (3, 3, 12, 20)
    for shape in ((4, 5, 5, 3), (1, 0, 5, 3)):
        with pytest.raises(stoker.InputError):
            engine.run({"frame": noise(*shape)})


def test_the_size_in_the_metadata_is_used_and_a_pixel_mask_is_filled():
    text = """(float[n,3,h,w] x, int64[n,h,w] pixel_mask) => (float[n,3,h,w] y) {
        wide = Unsqueeze(pixel_mask, axis)  mask = Cast<to=1>(wide)  y = Mul(x, mask) }"""
    model = parse(text, axis=np.int64([1]))
    model.metadata_props.add(key="imgsz", value="[12, 20]")
    engine, frame = build(model, frames="rgb"), noise(1, 12, 20, 3)
    np.testing.assert_allclose(engine.run({"frame": frame})["y"], frame.transpose(0, 3, 1, 2) / 255, 1e-6)
    assert stoker.verify(model, engine, inputs={"frame": noise(1, 9, 31, 3)})


@pytest.mark.parametrize(
    ("declared", "options", "message"),
    [
        ("float[n,3,h,w]", {"frames": "rgb", "letterbox": True}, "--shape x=1x3x640x640"),
        ("float[n,7]", {"frames": "rgb"}, "one input for pictures"),
        ("float[n,3,12,20]", {"frames": "yuyv"}, "nv12"),
        ("float[n,3,12,20]", {"mean": 0.5}, "only with frames"),
        ("float[n,3,12,20]", {"frames": "rgb", "mean": (1, 2)}, "3 channel"),
        ("float[n,3,12,20]", {"frames": "rgb", "std": 0}, "cannot be 0"),
        ("uint8[n,3,12,20]", {"frames": "rgb", "mean": 1}, "floats"),
        ("float[n,3,12,20]", {"frames": "nv12", "shapes": {"frame": (1, 100, 64, 1)}}, "3 rows for every 2"),
        ("float[1,3,12,20]", {"frames": "rgb", "shapes": {"frame": (2, 9, 9, 3)}}, "fixes axis 0"),
        ("float[n,3,12,20]", {"max_boxes": 5}, "--detect"),
        ("float[n,3,12,20]", {"detect": True, "score_threshold": 25}, "from 0 to 1"),
    ],
)
def test_wrong_options_are_refused(declared, options, message):
    with pytest.raises(stoker.OptionError, match=message):
        build(passing(declared), **options)
