"""Inputs as people have them: pictures, and tensors in every usual file."""

import json
import struct
import zlib
from pathlib import Path

import numpy as np
import onnx
import pytest
import tifffile
from PIL import Image

from stoker.files.fitting import Fitting
from stoker.files.tensors import read_inputs, sample_files
from stoker.runtime import InputError, TensorInfo
from tests import cases
from tests.support.command import command
from tests.support.onnx_models import floats, parse, reference

PIXELS = np.random.default_rng(0).integers(0, 256, (20, 28, 3), np.uint8)
DEEP = np.random.default_rng(0).integers(0, 65536, (5, 7, 4), np.uint16)


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def seen(signature, *arguments):
    """What a model that passes its input through is given, and what the command said."""
    onnx.save(parse(f"({signature} x) => (y) {{ y = Identity(x) }}"), "echo.onnx")
    status, _, err = command("run", "echo.onnx", "--output", "out.npz", *arguments)
    assert status == 0, err
    return np.load("out.npz")["y"], err


def test_one_picture_gives_the_same_outputs_in_every_form(tmp_path):
    cases.write_case("uint8_image_input", tmp_path)
    assert command("build", "model.onnx", "--device", "cpu").status == 0
    np.save("frame.npy", PIXELS[None])
    np.save("unbatched.npy", PIXELS)
    picture = Image.fromarray(PIXELS)
    picture.save("mon été.PNG")
    picture.convert("RGBA").save("alpha.png")
    picture.save("frame.Bmp")
    picture.save("frame.webp", lossless=True)
    results = []
    for name in ("frame.npy", "unbatched.npy", "mon été.PNG", "alpha.png", "frame.Bmp", "frame.webp"):
        assert command("run", "model.engine", "--input", name, "--output", "out.npz").status == 0
        results.append(np.load("out.npz")["features"])
    assert all(np.array_equal(result, results[0]) for result in results)
    np.testing.assert_allclose(results[0], reference("model.onnx")({"frame": PIXELS[None]})["features"], atol=1e-4)


def test_a_picture_is_normalised_and_the_command_says_how():
    Image.fromarray(PIXELS).save("a.png")
    options = ["--mean", "0.1,0.2,0.3", "--std", "[0.5, 0.4, 0.3]", "--channel-order", "BGR"]
    x, said = seen("float[N,3,H,W]", "--input", "x=a.png", *options)
    expected = (PIXELS[..., ::-1] / 255 - [0.1, 0.2, 0.3]) / [0.5, 0.4, 0.3]
    np.testing.assert_allclose(x, expected.transpose(2, 0, 1)[None], atol=1e-6)
    assert "28x20 picture, BGR, values 0 to 1, minus [0.1, 0.2, 0.3]" in said
    x, _ = seen("float[H,W,3]", "--input", "a.png", "--mean", "127.5", "--std", "127.5")
    np.testing.assert_allclose(x, PIXELS / 127.5 - 1, atol=1e-6)


def test_a_picture_is_resized_only_where_the_model_fixes_the_size():
    Image.new("RGB", (40, 20), (200, 0, 0)).save("a.jpg")
    assert seen("uint8[2,3,8,W]", "--input", "a.jpg")[0].shape == (2, 3, 8, 40)
    boxed, said = seen("uint8[1,8,8,3]", "--input", "a.jpg", "--letterbox")
    assert "letterboxed to 8x8" in said
    assert (boxed[0, [0, 1, 6, 7]] == 114).all()
    assert (boxed[0, 2:6, :, 0] > 190).all()


def test_grey_palette_deep_and_rotated_pictures():
    grey = PIXELS[..., 0]
    Image.fromarray(grey).save("grey.png")
    Image.fromarray(grey).convert("P").save("palette.png")
    Image.fromarray(grey.astype(np.uint16) * 257).save("deep.png")
    exif = Image.Exif()
    exif[0x0112] = 6  # Show it turned a quarter clockwise.
    Image.fromarray(np.rot90(grey)).save("turned.png", exif=exif)
    for name in ("grey.png", "palette.png", "deep.png", "turned.png"):
        np.testing.assert_array_equal(seen("uint8[H,W,3]", "--input", name)[0], np.dstack([grey] * 3))
    np.testing.assert_array_equal(seen("uint8[N,1,H,W]", "--input", "grey.png")[0][0, 0], grey)


def save_deep_png(path, pixels):
    """Pillow writes no 16-bit colour. Each row here is filtered by its difference from the one above."""
    height, width, channels = pixels.shape
    rows = pixels.astype(">u2").reshape(height, -1).view(np.uint8)
    data = np.insert(np.diff(rows, axis=0, prepend=np.uint8(0)), 0, 2, axis=1).tobytes()
    header = struct.pack(">IIBBxxx", width, height, 16, {1: 0, 2: 4, 3: 2, 4: 6}[channels])
    with open(path, "wb") as file:
        file.write(b"\x89PNG\r\n\x1a\n")
        for chunk in (b"IHDR" + header, b"IDAT" + zlib.compress(data), b"IEND"):
            file.write(struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)))


def fitted(path, dtype, *shape, **fitting):
    return read_inputs(Path(path), [TensorInfo("x", np.dtype(dtype), shape)], Fitting(**fitting))["x"]


@pytest.mark.parametrize("order", [[0], [0, 3], [0, 1, 2], [0, 1, 2, 3]])
def test_a_16_bit_png_keeps_its_low_byte(order):
    save_deep_png("deep.png", DEEP[..., order])
    colours = DEEP[..., [0, 0, 0] if len(order) < 3 else [0, 1, 2]]
    alpha = DEEP[..., 3] if 3 in order else np.full((5, 7), 65535)
    np.testing.assert_array_equal(fitted("deep.png", "uint16", "H", "W", 4), np.dstack([colours, alpha]))
    np.testing.assert_allclose(fitted("deep.png", "float32", "H", "W", 3), colours / 65535, rtol=1e-7)
    np.testing.assert_array_equal(fitted("deep.png", "uint8", "H", "W", 3), colours >> 8)
    grey = fitted("deep.png", "float32", "H", "W", pixel_range=65535)
    np.testing.assert_allclose(grey, colours @ [0.299, 0.587, 0.114], atol=0.51)
    with pytest.raises(InputError, match="do not fit"):
        fitted("deep.png", "int16", "H", "W", 3)


def test_a_16_bit_picture_is_resized_in_16_bits():
    save_deep_png("deep.png", np.full((4, 8, 3), [3000, 3001, 7]))
    assert (fitted("deep.png", "uint16", 2, 2, 3) == [3000, 3001, 7]).all()
    assert fitted("deep.png", "int32", 4, 4, 3, letterbox=True)[:, 0, 0].tolist() == [114 * 257, 3000, 3000, 114 * 257]


@pytest.mark.parametrize("options", [{}, {"byteorder": ">"}, {"compression": "zlib", "predictor": True}])
def test_a_tiff_keeps_every_bit(options):
    for pixels in (DEEP[..., 0], DEEP[..., :3], DEEP[..., 0].astype(np.int16), DEEP[..., 0] * np.int32([-999])):
        tifffile.imwrite("deep.tif", pixels, **options)
        np.testing.assert_array_equal(fitted("deep.tif", "int32", "H", "W", pixels.size // 35).squeeze(), pixels)
    tifffile.imwrite("measured.tiff", floats(5, 7))
    np.testing.assert_array_equal(fitted("measured.tiff", "float32", "H", "W"), floats(5, 7))
    tifffile.imwrite("planes.tif", DEEP.T[:3], photometric="rgb", planarconfig="separate", **options)
    with pytest.raises(InputError, match="interleaved"):
        fitted("planes.tif", "uint16", "H", "W", 3)


def test_samples_are_found_through_linked_folders_once(tmp_path):
    for name in ("samples/a.npy", "elsewhere/b.npy", "beside.npy"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    for link, target in (("more", "elsewhere"), ("same", "elsewhere"), (".hidden", "elsewhere"), ("up", ".")):
        (tmp_path / "samples" / link).symlink_to(tmp_path / target)
    assert sample_files(Path("samples")) == [Path("samples/a.npy"), Path("samples/more/b.npy")]


@pytest.mark.parametrize("name", ["x.npz", "x.pb", "x.json", "wide.json", "x.bin", "x=x.npz", "x=both.npz"])
def test_tensor_files(name):
    x = floats(2, 3)
    np.savez("x.npz", x)
    np.savez("both.npz", other=x * 2, x=x)
    onnx.save_tensor(onnx.numpy_helper.from_array(x), "x.pb")
    for path, content, encoding in (("x.json", x.tolist(), "utf-8-sig"), ("wide.json", {"x": x.tolist()}, "utf-16")):
        with open(path, "w", encoding=encoding) as file:
            json.dump(content, file)
    x.tofile("x.bin")
    np.testing.assert_array_equal(seen("float[N,3]", "--input", name)[0], x)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("x.bin", bytes(13), "needs a multiple of 12"),
        ("x.json", b"[1, 2", "is not JSON"),
        ("x.json", b'[["a"]]', "must hold numbers"),
        ("x.npy", b"\x93NUMPY\x01", "not a whole NumPy file"),
        ("x.pb", b"\xff\xff", "not a whole ONNX tensor"),
        ("x.png", b"\x89PNG\r\n\x1a\n", "cannot read the picture"),
        ("x.docx", b"text", "not a kind of file"),
    ],
)
def test_a_bad_input_file_is_named(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    onnx.save(parse("(float[N,3] x) => (y) { y = Identity(x) }"), "echo.onnx")
    status, _, err = command("run", "echo.onnx", "--input", name)
    assert (status, message in err) == (1, True), err


def test_a_folder_of_photographs_calibrates_and_stray_files_are_skipped(tmp_path):
    folder = tmp_path / "my photos"
    folder.mkdir()
    for name in ("a.JPG", "b.png"):
        Image.fromarray(PIXELS).save(folder / name)
    for name in ("Thumbs.db", "._a.JPG", "labels.json"):
        (folder / name).write_text("{}")
    onnx.save(parse("(float[1,3,8,8] x) => (y) { y = Conv(x, w) }", w=floats(16, 3, 3, 3)), "conv.onnx")
    status, _, err = command("build", "conv.onnx", "--precision", "int8", "--calibration", folder, "--std", "0.5")
    assert status == 0, err
    assert "Skipped 3 file(s)" in err
    assert "resized to 8x8" in err
