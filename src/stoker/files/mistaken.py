"""Naming a file that is not an ONNX model for what it is, with the way forward."""

from __future__ import annotations

import io
import re
import zipfile
from collections.abc import Callable

from stoker.runtime.engine_file import MAGIC

_KERAS = "a Keras model", "Convert it to ONNX with model.export('model.onnx', format='onnx'), or with tf2onnx."
_PYTORCH = (
    "a PyTorch model",
    "Load it in PyTorch, and pass the module to stoker.build, or export it with torch.onnx.export.",
)
_TENSORFLOW = "a TensorFlow model", "Convert it to ONNX with python -m tf2onnx.convert."
_PADDLE = "a PaddlePaddle model", "Convert it to ONNX with paddle2onnx."
_ARCHIVE = "an archive", "Unpack it, and pass the .onnx file that is in it."
_TENSORRT = "an engine made by TensorRT, whose format is closed", "Build from the ONNX model that it was made from."


def _starts(*prefixes: bytes) -> Callable[[bytes], bool]:
    return lambda data: data.startswith(prefixes)


def _matches(pattern: bytes) -> Callable[[bytes], bool]:
    return lambda data: re.match(pattern, data[: 1 << 16], re.DOTALL | re.IGNORECASE) is not None


def _zip_has(pattern: str) -> Callable[[bytes], bool]:
    def test(data: bytes) -> bool:
        if not data.startswith(b"PK"):
            return False
        try:
            names = zipfile.ZipFile(io.BytesIO(data)).namelist()
        except (zipfile.BadZipFile, ValueError, NotImplementedError):
            names = [data[30:200].decode("latin-1")]  # What is left of it starts with its first member's name.
        return any(re.search(pattern, name) for name in names)

    return test


_BY_CONTENT = (
    (lambda data: not data.strip(), ("empty", "The download or export probably failed: do it again.")),
    (_starts(b"version https://git-lfs"), ("a Git LFS pointer", "Fetch the real file with `git lfs pull`.")),
    (
        _matches(rb"(\xef\xbb\xbf)?\s*<(!doctype|!--|html|head|body|\?xml)"),
        ("a web page (HTML)", "Download the file by its raw link, not the page that shows it."),
    ),
    (_starts(MAGIC), ("a Stoker engine", "Pass it to `stoker run` or `stoker.load`.")),
    (_starts(b"ptrt", b"ftrt"), _TENSORRT),
    (_matches(rb"....\{.{0,4096}\}[pf]trt"), _TENSORRT),
    (_starts(b"\x89HDF"), _KERAS),
    (_zip_has(r"model\.weights\.h5|^(config|metadata)\.json"), _KERAS),
    (_zip_has(r"data\.pkl|constants\.pkl|archive_format"), _PYTORCH),
    (_matches(rb"\x80[\x02-\x05].{0,12}\x8a\x0a\x6c\xfc\x9c\x46"), _PYTORCH),
    (
        _matches(rb"....TFL3"),
        ("a TensorFlow Lite (TFLite) model", "Convert it with python -m tf2onnx.convert --tflite."),
    ),
    (
        _matches(rb'....\0\0\0\0\{"'),
        ("a safetensors file of weights", "Export the whole model with torch.onnx.export."),
    ),
    (
        _starts(
            b"PK\x03\x04", b"PK\x05\x06", b"\x1f\x8b", b"BZh", b"\xfd7zXZ", b"7z\xbc\xaf", b"\x28\xb5\x2f\xfd", b"Rar!"
        ),
        _ARCHIVE,
    ),
    (_matches(rb".{257}ustar"), _ARCHIVE),
    (_matches(rb"\x0a.{0,4096}feed.*(fetch|conv2d|op_role)|\{.{0,200}\"magic\": *\"pir\""), _PADDLE),
    (_matches(rb"\x0a.{0,4096}\x12.(Placeholder|Const)|\x08\x01\x12.*(serve|StatefulPartitionedCall)"), _TENSORFLOW),
    (_starts(b"\x93NUMPY", b"\x89PNG", b"\xff\xd8\xff"), ("an array or a picture", "Pass it with --input.")),
)
_BY_NAME = {
    (".h5", ".hdf5", ".keras"): _KERAS,
    (".pt", ".pth", ".pt2", ".ckpt"): _PYTORCH,
    (".pdmodel", ".pdiparams", ".pdparams", "__model__"): _PADDLE,
    (".engine", ".plan", ".trt"): ("a damaged engine, or one made by TensorRT", _TENSORRT[1]),
}
_ONNX_START = re.compile(rb"\x08[\x01-\x7f][\x12\x1a\x22\x28\x32\x3a]", re.DOTALL)


def what_it_is(what: str, data: bytes, name: str = "") -> str:
    """The message for `data`, which did not parse as an ONNX model. `what` is how to refer to it."""
    found = next((verdict for test, verdict in _BY_CONTENT if test(data)), None)
    if found is None and _ONNX_START.match(data):
        return (
            f"{what} is an ONNX model that is cut short or damaged ({len(data)} bytes).\n  Download or export it again."
        )
    found = found or next((verdict for endings, verdict in _BY_NAME.items() if name.lower().endswith(endings)), None)
    if found is None:
        return f"{what} is not an ONNX model ({len(data)} bytes).\n  Download or export it again."
    return f"{what} is {found[0]}, not an ONNX model.\n  {found[1]}"


def what_folder_is(what: str, names: list[str]) -> str:
    if "saved_model.pb" in names:
        return f"{what} is {_TENSORFLOW[0]} (a SavedModel folder), not an ONNX model.\n  {_TENSORFLOW[1]}"
    models = ", ".join(name for name in names if name.lower().endswith(".onnx"))
    held = f"; it holds {models}" if models else ""
    return f"{what} is a folder, not an ONNX model.\n  Give the path of an .onnx file{held}."
