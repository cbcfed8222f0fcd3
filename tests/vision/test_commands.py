import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

import stoker
from stoker.vision.agreement import agreement
from tests.serve.harness import serving
from tests.support.c_runtime import SOURCES, compiled
from tests.support.command import command
from tests.support.detectors import scene, spotter
from tests.support.onnx_models import build, parse

EXAMPLES = Path(__file__).parents[2] / "examples" / "detect"
QUICK = "--device", "cpu", "--optimization-level", "0"
BOXES = [("red", 0, [64, 32, 96, 64]), ("blue", 1, [0, 0, 32, 32])]


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("detector")
    onnx.save(spotter(), folder / "model.onnx")
    (folder / "photos").mkdir()
    for number in (1, 2, 3, 10):
        Image.fromarray(scene(column=number % 6)).save(folder / f"photos/{number}.png")
    Image.fromarray(scene()).save(folder / "photo.png")
    options = "--frames", "bgr", "--letterbox", "--detect", *QUICK
    assert command("build", folder / "model.onnx", "-o", folder / "model.engine", *options).status == 0
    return folder


@pytest.fixture(autouse=True)
def _beside_the_model(shared, monkeypatch):
    monkeypatch.chdir(shared)
    monkeypatch.setattr("stoker.cli.run._MOST_RUNS", 1)


def boxes_of(document):
    return [(each["label"], each["class"], each["box"]) for each in document["detections"]]


def test_a_picture_gives_labelled_boxes_and_is_drawn(tmp_path):
    status, out, _ = command("run", "model.engine", "--input", "photo.png", "--output", tmp_path / "seen.png")
    assert status == 0
    assert "2 boxes" in out and "red    64, 32, 96, 64" in out
    changed = (np.asarray(Image.open(tmp_path / "seen.png")) != scene()).any(2)
    assert changed[64, 64:96].all() and not changed[48, 80] and not changed[70:].any()
    (tmp_path / "names.txt").write_text("rot\nblau\n")
    document = json.loads(
        command("run", "model.engine", "--input", "photo.png", "--json", "--labels", tmp_path / "names.txt").out
    )
    assert boxes_of(document) == [("rot", *BOXES[0][1:]), ("blau", *BOXES[1][1:])]
    assert document["detections"][0]["score"] == pytest.approx(1 / (1 + np.exp(-3)), abs=1e-4)


def test_without_frames_the_boxes_are_in_the_pictures_pixels_too(tmp_path):
    Image.fromarray(np.pad(scene(), [(32, 32), (0, 0), (0, 0)], constant_values=90)[32:-32, 32:-32]).save(
        tmp_path / "a.png"
    )
    out = command("run", "model.onnx", "--detect", "--letterbox", "--input", tmp_path / "a.png", "--json", *QUICK).out
    assert boxes_of(json.loads(out)) == [("red", 0, [32, 32, 64, 64])]


def test_a_classifier_shows_its_top_five(tmp_path):
    text = "(float[1,3,8,8] x) => (float[1,7] y) { a = GlobalAveragePool(x)  b = Flatten(a)  y = Gemm(b, w, bias) }"
    logits = np.float32([0, 5, 1, -2, 4, 2, 3])
    build(parse(text, w=np.zeros((3, 7), np.float32), bias=logits), labels=list("abcdefg")).save(tmp_path / "e.engine")
    top = json.loads(command("run", tmp_path / "e.engine", "--input", "photo.png", "--json").out)["top"]
    assert [each["label"] for each in top] == list("begfc")
    assert top[0]["score"] == pytest.approx(np.exp(5) / np.exp(logits).sum(), abs=1e-5)


def test_a_folder_goes_on_past_a_broken_picture(tmp_path):
    (tmp_path / "in").symlink_to(Path("photos").resolve())
    (tmp_path / "cut.png").write_bytes(Path("photo.png").read_bytes()[:100])
    status, _, err = command("run", "model.engine", "--input", tmp_path, "--output", tmp_path / "boxes.jsonl")
    lines = list(map(json.loads, (tmp_path / "boxes.jsonl").read_text().splitlines()))
    assert status == 0 and "cut.png" in err and "skipped 1" in err and "5/5" in err
    assert [line["file"] for line in lines] == ["in/1.png", "in/2.png", "in/3.png", "in/10.png"]
    assert [boxes_of(line)[0][2][0] for line in lines] == [32, 64, 96, 128]
    assert command("run", "model.engine", "--input", "photos", "--output", tmp_path / "seen").status == 0
    assert len(list((tmp_path / "seen").glob("*.png"))) == 4


def test_a_video_is_written_and_read_and_a_broken_frame_is_named(tmp_path):
    av = pytest.importorskip("av")
    assert command("run", "model.engine", "--input", "photos", "--output", tmp_path / "seen.mp4").status == 0
    with av.open(str(tmp_path / "seen.mp4")) as video:
        assert [(frame.width, frame.height) for frame in video.decode(video=0)] == [(192, 128)] * 4
    with av.open(str(tmp_path / "camera.avi"), "w") as video:
        stream = video.add_stream("mjpeg", 10, width=192, height=128, pix_fmt="yuvj420p")
        for number in range(4):
            (packet,) = stream.encode(av.VideoFrame.from_ndarray(scene(column=number + 1), format="rgb24"))
            packet.update(bytes(packet.size) if number == 2 else bytes(packet))
            video.mux(packet)
    status, out, err = command("run", "model.engine", "--input", tmp_path / "camera.avi", "--json")
    lines = list(map(json.loads, out.splitlines()))
    assert status == 0 and "skipped frame 2 (0.20 s)" in err
    assert [(line["frame"], line["time"], boxes_of(line)[0][2][0]) for line in lines] == [
        (0, 0, 32),
        (1, 0.1, 64),
        (3, 0.3, 128),
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--input", "photo.png", "--output", "photo.png"], "would overwrite"),
        (["--input", "photos", "--output", "photos"], "empty or a new folder"),
        (["--input", "photos", "--output", "seen.jpg"], ".jsonl"),
        (["--input", "photo.png", "--output", "seen.mp4"], "needs a folder or a video"),
        (["--input", "photo.png", "--score-threshold", "0.5"], "built with 0.25"),
        (["--output", "seen.jpg"], "only on a picture"),
    ],
)
def test_what_cannot_be_done_is_refused(arguments, message):
    status, _, err = command("run", "model.engine", *arguments)
    assert status == 1 and message in err


def test_verify_counts_the_boxes_that_are_found_again_and_new(tmp_path):
    status, out, _ = command("verify", "model.onnx", "--engine", "model.engine", "--samples", "photos", "--json")
    assert status == 0
    assert json.loads(out)["detections"] == {"reference": 8, "found": 8, "new": 0, "near_ties": 0}
    other = spotter()
    other.graph.initializer[2].CopyFrom(onnx.numpy_helper.from_array(np.float32([-5, -50]), "bias"))
    report = stoker.verify(other, "model.engine", inputs="photos")
    assert not report and "4 of 4 boxes found again (100.0%), 4 new" in str(report)
    assert report.fault.node == "/head"
    # With no box to compare, the layers must show the fault.
    blank = {"frame": np.zeros((1, 9, 9, 3), np.uint8)}
    assert stoker.verify("model.onnx", "model.engine", inputs=blank)
    assert not stoker.verify(other, "model.engine", inputs=blank)


def test_a_box_matches_one_of_its_own_class_and_near_ties_are_told_apart():
    def outputs(*rows):
        table = np.float32([[*rows, [0] * 6]])
        return {"count": [len(rows)], "boxes": table[..., :4], "scores": table[..., 4], "classes": table[..., 5]}

    want = outputs([0, 0, 10, 10, 0.9, 1], [20, 0, 30, 10, 0.8, 1], [5, 5, 5, 9, 0.7, 0], [0, 0, 4, 4, 0.26, 0])
    got = outputs([1, 0, 10, 10, 0.9, 1], [0, 1, 10, 10, 0.85, 1], [20, 0, 30, 10, 0.8, 2], [5, 5, 5, 9, 0.7, 0])
    found = agreement(got, want, 0.25, 0.02)
    assert (found.to_json(), found.wrong) == ({"reference": 4, "found": 2, "new": 2, "near_ties": 1}, 2)


def test_auto_calibrates_on_frames_and_judges_boxes():
    engine = build("model.onnx", frames="rgb", detect=True, precision="auto", calibration="photos")
    trials = engine.header["auto"]["trials"]
    assert trials[0]["int8_layers"] and trials[0]["detections"] == {
        "reference": 2,
        "found": 2,
        "new": 0,
        "near_ties": 0,
    }


def test_the_dlas_emulation_takes_frames_too():
    engine = build("model.onnx", frames="nv12", detect=True, precision="int8", dla="jetson-orin", calibration="photos")
    assert engine.labels == ("red", "blue")
    assert stoker.verify("model.onnx", engine, inputs="photos").detections.found == 8


def test_the_server_takes_frames_of_several_sizes():
    with serving({"spotter": stoker.load("model.engine")}) as server:
        for scale in (1, 3):
            found = server.infer("http", "spotter", {"frame": scene(scale=scale)[None, ..., ::-1].copy()})
            assert found["boxes"][0, 0].tolist() == [side * scale for side in (32, 16, 48, 32)]


def test_a_bundle_and_the_c_example_find_the_boxes(tmp_path):
    assert command("bundle", "model.engine", "--input", "photo.png", "-o", tmp_path).status == 0
    selftest = subprocess.run([sys.executable, tmp_path / "selftest.py"], capture_output=True, text=True)
    assert selftest.stdout.endswith("PASS\n"), selftest
    program = compiled("cc", "-std=c99", f"-I{SOURCES}", SOURCES / "stoker.c", EXAMPLES / "detect.c")
    frames = scene()[..., ::-1].tobytes() * 2
    lines = subprocess.run(
        [program, "model.engine", "192", "128"], input=frames, capture_output=True
    ).stdout.splitlines()
    assert lines[::2] == [b"red 0.95 at 64 32 96 64"] * 2 and len(lines) == 4
    assert all(len((EXAMPLES / name).read_text().splitlines()) < 25 for name in ("detect.c", "detect.py"))
