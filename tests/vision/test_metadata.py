import ctypes
from ctypes import c_char_p, c_int, c_void_p

import onnx
import pytest

import stoker
from stoker.files.labels import labels_in, read_labels
from tests.support.c_runtime import CMachine
from tests.support.onnx_models import build, parse

METADATA = {"names": "{0: 'person', 2: \"crème d'or\"}", "note": "", "stride": "32"}


def in_c(engine, function, argument):
    loaded = CMachine("cpu").load(engine.file)
    kind = c_int if isinstance(argument, int) else c_char_p
    call = ctypes.CFUNCTYPE(c_char_p, c_void_p, kind)((f"stoker_{function}", loaded._library))
    return call(loaded._engine, argument)


def test_metadata_and_labels_survive_saving_and_regenerating_and_reach_c():
    model = parse("(float[2] x) => (float[2] y) { y = Neg(x) }")
    assert (build(model).metadata, build(model).labels) == ({}, ())
    onnx.helper.set_model_props(model, METADATA)
    engine = stoker.load(build(model).serialize(), device="cpu", trusted=False)
    assert (engine.metadata, engine.labels) == (METADATA, ("person", "", "crème d'or"))
    assert [in_c(engine, "metadata", key) for key in (b"stride", b"note", b"absent")] == [b"32", b"", None]
    assert [in_c(engine, "metadata_key", at) for at in (-1, 2, 3)] == [None, b"stride", None]
    assert [in_c(engine, "label", at) for at in (0, 2, 3)] == [b"person", "crème d'or".encode(), None]


@pytest.mark.parametrize(
    "content",
    [
        b"cat\ntraffic light",
        b"\xef\xbb\xbfcat \r\ntraffic light\r\n\r\n",
        b"0: cat\n1: traffic light\n",
        b'["cat", "traffic light"]',
        b'{"id2label": {"1": "traffic light", "0": "cat"}, "hidden_size": 8}',
    ],
)
def test_files_of_labels_read_alike(content, tmp_path):
    (tmp_path / "labels").write_bytes(content)
    assert read_labels(tmp_path / "labels") == ("cat", "traffic light")


@pytest.mark.parametrize(
    ("content", "cause"),
    [("a\nb".encode("utf-16"), "UTF-8"), (b"a\n\nb", "line 2"), (b"", "no list"), (b'{"a": 1}', "no list")],
)
def test_doubtful_labels_are_refused(content, cause, tmp_path):
    (tmp_path / "labels").write_bytes(content)
    with pytest.raises(stoker.OptionError, match=cause):
        read_labels(tmp_path / "labels")


@pytest.mark.parametrize("names", ["80", "__import__('os')", "{'999999999': 'a'}", "[" * 5000, "{[]: 1}"])
def test_metadata_that_is_no_list_gives_no_labels(names):
    assert labels_in({"names": names}) == ()
