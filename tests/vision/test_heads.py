import numpy as np
import pytest

import stoker
from stoker.compiler.ends import settle_ends
from stoker.compiler.options import BuildOptions, read_detection
from stoker.onnx.reading import read_model
from stoker.vision.ends import engine_outputs
from tests.support.detectors import CELLS, HEIGHT, WIDTH, greedy, planted
from tests.support.onnx_models import build, parse

SIZE = np.array([WIDTH, HEIGHT] * 2)
NAMES = {"names": "{0: 'a', 1: 'b', 2: 'c'}"}


def candidates(count, classes=3):
    random = np.random.default_rng(count)
    centres, sides = random.uniform(0.3, 0.7, (count, 2)), random.uniform(0.1, 0.6, (count, 2))
    corners = np.hstack([centres - sides / 2, centres + sides / 2]) * SIZE
    return corners, np.hstack([centres, sides]) * SIZE, random.normal(-1, 2, (count, classes))


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def softmax(x):
    return np.exp(x) / np.exp(x).sum(1, keepdims=True)


def best(boxes, scores):
    return [(row.max(), row.argmax(), box) for row, box in zip(scores, boxes, strict=True) if row.max() > 0.25]


def every(boxes, scores, first=0):
    return [(scores[at, number], number + first, boxes[at]) for at, number in np.argwhere(scores > 0.25)]


def yolov5():
    corners, centred, logits = candidates(3 * CELLS, 4)
    scores = sigmoid(logits)
    return {"y": np.hstack([centred, scores])}, greedy(best(corners, scores[:, 1:] * scores[:, :1]), 0.45)


def yolov8(masks=0):
    corners, centred, logits = candidates(CELLS)
    outputs = {"y": np.hstack([centred, sigmoid(logits), np.ones((CELLS, masks))]).T}
    return outputs | ({"masks": np.ones((masks, 16, 24))} if masks else {}), greedy(
        best(corners, sigmoid(logits)), 0.45
    )


def end_to_end():
    corners, _, logits = candidates(20)
    rows = np.column_stack([corners, sigmoid(logits).max(1), logits.argmax(1)])
    return {"y": rows}, greedy(best(corners, sigmoid(logits)), 1)


def tensorflow():
    corners, _, logits = candidates(20)
    outputs = {"boxes": (corners / SIZE)[:, [1, 0, 3, 2]], "labels": logits.argmax(1), "scores": sigmoid(logits).max(1)}
    return outputs, greedy(best(corners, sigmoid(logits)), 1)


def detr(names=("logits", "pred_boxes")):
    corners, centred, logits = candidates(30, 4)
    return dict(zip(names, (logits, centred / SIZE), strict=True)), greedy(best(corners, softmax(logits)[:, :-1]), 1)


def rt_detr():
    corners, centred, logits = candidates(30)
    return {"logits": logits, "pred_boxes": centred / SIZE}, greedy(every(corners, sigmoid(logits)), 1)


def ssd():
    corners, _, logits = candidates(50, 4)
    scores = softmax(logits)
    return {"scores": scores, "boxes": corners / SIZE}, greedy(every(corners, scores[:, 1:], 1), 0.45)


def separate():
    corners, _, logits = candidates(CELLS)
    return {"a": corners, "b": sigmoid(logits).T}, greedy(best(corners, sigmoid(logits)), 0.45)


def batched(outputs):
    return {name: np.float32(x)[None] if x.dtype.kind == "f" else x[None] for name, x in outputs.items()}


def assert_boxes(outputs, expected, move=lambda box: box, image=0):
    expected = expected[: outputs["scores"].shape[1]]
    scores, classes, boxes = zip(*expected, strict=True)
    assert list(outputs) == ["count", "boxes", "scores", "classes"]
    count, spare = outputs["count"][image], outputs["scores"].shape[1] - len(expected)
    assert count == len(expected)
    assert outputs["classes"][image].tolist() == [*classes, *[-1] * spare]
    np.testing.assert_allclose(outputs["scores"][image], [*scores, *[0] * spare], atol=1e-5)
    np.testing.assert_allclose(outputs["boxes"][image], [*map(move, boxes), *[[0] * 4] * spare], atol=1e-2)


def settled(model, head=None, box_format=None):
    return settle_ends(read_model(model), BuildOptions(detect=read_detection(True, head, box_format)))[1]


@pytest.mark.parametrize(
    ("case", "metadata", "answers", "head"),
    [
        (yolov5(), {}, {}, "yolov5"),
        (yolov8(), {}, {}, "yolov8"),
        (yolov8(masks=8), NAMES, {}, "yolov8"),
        (end_to_end(), NAMES, {}, "end-to-end"),
        (end_to_end(), {}, {"head": "end-to-end"}, "end-to-end"),
        (tensorflow(), {}, {"box_format": "yxyx-normalized"}, "end-to-end"),
        (detr(), {}, {}, "detr"),
        (detr(("first", "boxes")), NAMES, {}, "detr"),
        (rt_detr(), NAMES, {"head": "rt-detr"}, "rt-detr"),
        (ssd(), NAMES, {}, "ssd"),
        (separate(), {}, {}, "yolov8"),
    ],
)
def test_each_head_is_recognised_and_decoded(case, metadata, answers, head):
    outputs, expected = batched(case[0]), case[1]
    options = settled(planted(outputs, metadata), **answers)
    assert options.ends.head.name == head
    assert_boxes(engine_outputs(options.ends, {"images": np.zeros((1, 3, HEIGHT, WIDTH))}, outputs), expected)
    if metadata:
        assert options.header["labels"][-3:] == ("a", "b", "c")
        assert len(options.header["labels"]) == 3 + (head == "ssd")


@pytest.mark.parametrize(
    ("outputs", "metadata", "message"),
    [
        (end_to_end()[0], {}, "--head yolov5.*--head yolov8.*--head end-to-end"),
        ({"y": yolov8()[0]["y"].T}, {}, "--head yolov5.*--head yolov8"),
        (rt_detr()[0], NAMES, "--head detr.*--head rt-detr"),
        ({"scores": ssd()[0]["scores"], "boxes": candidates(50, 4)[2]}, {}, "offsets from anchors"),
        ({"y": candidates(CELLS, 8)[2]}, NAMES, "or from a grid"),
        (yolov8()[0], {"names": "['a', 'b', 'c', 'd', 'e']"}, "with 5 classes"),
        (yolov8()[0], {"task": "obb"}, "no upright boxes"),
        ({"y": np.ones(10)}, {}, "do not fit any detector's head"),
    ],
)
def test_it_asks_and_does_not_guess(outputs, metadata, message):
    with pytest.raises(stoker.OptionError, match=f"(?s){message}"):
        settled(planted(batched(outputs), metadata))


def test_boxes_are_in_the_frames_own_pixels(device):
    outputs, expected = yolov8()
    engine = build(planted(batched(outputs)), device=device, frames="rgb", letterbox=True, detect=True, max_boxes=64)
    assert engine.header["rows_independent"]
    assert [each.shape[1:] for each in engine.outputs] == [(), (64, 4), (64,), (64,)]
    wide, upright = (engine.run({"frame": np.zeros(shape, np.uint8)}) for shape in ((2, 96, 192, 3), (1, 32, 16, 3)))
    assert_boxes(wide, expected, lambda box: np.clip((box - [0, 8] * 2) * 2, 0, [192, 96] * 2), image=1)
    assert_boxes(upright, expected, lambda box: np.clip((box - [32, 0] * 2) / 2, 0, [16, 32] * 2))


@pytest.mark.parametrize("case", [ssd, detr])
def test_lists_are_cut_at_the_most_boxes(case):
    outputs, expected = case()
    engine = build(planted(batched(outputs)), detect=True, max_boxes=7)
    assert_boxes(engine.run({"images": np.zeros((1, 3, HEIGHT, WIDTH), np.float32)}), expected)


def test_classes_can_suppress_each_other():
    (corners, _, logits), outputs = candidates(CELLS), batched(yolov8()[0])
    request = read_detection(True, None, None, class_agnostic=True, iou_threshold=0.3)
    ends = settle_ends(read_model(planted(outputs)), BuildOptions(detect=request))[1].ends
    found = engine_outputs(ends, {"images": np.zeros((1, 3, HEIGHT, WIDTH))}, outputs)
    kept = greedy([(score, 0, box) for score, _, box in best(corners, sigmoid(logits))], 0.3)
    np.testing.assert_allclose(found["scores"][0, : found["count"][0]], [score for score, _, _ in kept], 1e-6)


def test_a_list_of_the_models_own_may_be_empty():
    text = """(float[1,3,8,8] x) => (float[k,4] boxes, float[k] scores, int64[k] labels) {
        means = ReduceMean<keepdims=0>(x, axes)  kept = Greater(means, floor)
        boxes = Compress<axis=0>(all_boxes, kept)  scores = Compress(means, kept)  labels = Compress(numbers, kept) }"""
    arrays = {"all_boxes": np.float32([[0, 0, 4, 4], [1, 1, 5, 5], [2, 2, 6, 7]]), "numbers": np.arange(3)}
    engine = build(parse(text, axes=np.int64([0, 2, 3]), floor=np.float32(0.1), **arrays), frames="rgb", detect=True)
    frame = np.zeros((1, 16, 16, 3), np.uint8)
    assert engine.run({"frame": frame})["count"] == [0]
    frame[..., 2] = 255
    assert_boxes(engine.run({"frame": frame}), [(1, 2, [4, 4, 12, 14])])
