"""Sizes that the data decides stay on the GPU: such a run never waits, and so can be captured."""

import numpy as np
import pytest

import stoker
from stoker.plan import fetched_sizes
from tests.support.gpu_contexts import Bound
from tests.support.onnx_models import assert_same, build, floats, parse, reference

pytestmark = pytest.mark.usefixtures("cuda")

TAILS = {
    "indices": "y = Identity(kept)",
    "rows of boxes": """
        image, label, box = Split<axis=1, num_outputs=3>(kept)  place = Concat<axis=1>(image, box)
        chosen = GatherND(boxes, place)  score = GatherND(scores, kept)  column = Unsqueeze(score, one)
        labels = Cast<to=1>(label)  y = Concat<axis=1>(chosen, column, labels)""",
    "padded": """
        score = GatherND(scores, kept)  first = Slice(score, zero, ten)  count = Shape(first)  rest = Sub(ten, count)
        pads = Concat<axis=0>(zero, rest)  y = Pad(first, pads)""",
    "selected twice": """
        score = GatherND(scores, kept)  is_sure = Greater(score, sure)  at = NonZero(is_sure)
        places = Squeeze(at, zero)  y = Gather(kept, places)""",
}


def detector(tail):
    text = f"""(float[N,40,4] boxes, float[N,3,40] scores) => (y) {{
        kept = NonMaxSuppression(boxes, scores, ten, overlap, floor)  {TAILS[tail]} }}"""
    limits = {"overlap": np.float32([0.3]), "floor": np.float32([0.5]), "sure": np.float32(1.5)}
    return parse(text, zero=[0], one=[1], ten=[10], **limits)


def engine_of(model):
    shapes = {"boxes": ((1, 40, 4), (1, 40, 4), (4, 40, 4)), "scores": ((1, 3, 40), (1, 3, 40), (4, 3, 40))}
    return build(model, device="cuda", shapes=shapes)


def frame(images, shift=0.0):
    return {"boxes": floats(images, 40, 4), "scores": floats(images, 3, 40) + np.float32(shift)}


@pytest.mark.compiles
@pytest.mark.parametrize("tail", TAILS)
def test_a_detector_is_replayed_from_the_callers_graph(tail):
    engine, expected = engine_of(detector(tail)), reference(detector(tail))
    bound = Bound(engine, misaligned=tail == "indices")
    for feed in (frame(1), frame(3, -1.5), frame(2)):
        assert_same(bound.run(feed), expected(feed))
        assert_same(engine.run(feed), expected(feed))
    replay = bound.captured()
    for feed in (frame(2, -1.5), frame(2, -9), frame(2, 9)):
        bound.write(feed)
        replay()
        assert_same(bound.read(), expected(feed))


def test_an_allocator_is_asked_for_the_exact_size():
    bound, feed, asked = Bound(engine_of(detector("indices"))), frame(2), []
    expected = reference(detector("indices"))(feed)
    bound.run(frame(2, -1.5))
    bound.write(feed)
    bound.context.enqueue(bound.stream, allocator=lambda *request: asked.append(request))
    assert asked == [("y", expected["y"].shape, expected["y"].nbytes)]
    assert_same(bound.read(), expected)


def test_an_observer_sees_tensors_at_their_true_size():
    seen, feed = {}, frame(1)
    engine_of(detector("rows of boxes")).run(feed, observer=lambda pause: seen.update(pause.read()))
    assert_same({"y": seen["y"]}, reference(detector("rows of boxes"))(feed))


def test_the_host_waits_for_a_size_whose_bound_would_take_much_memory(monkeypatch):
    monkeypatch.setattr(fetched_sizes, "MOST_BYTES", 1000)
    bound = Bound(engine_of(detector("rows of boxes")))
    assert_same(bound.run(frame(2)), reference(detector("rows of boxes"))(frame(2)))
    assert not bound.context.has_shapes_on_gpu


def test_a_fault_poisons_as_much_as_was_written_and_is_raised_with_the_shape():
    text = """(float[8] x, int64[8] ids) => (y) {
        positive = Greater(x, zero)  some = Compress(ids, positive)  y = Gather(x, some) }"""
    bound = Bound(build(parse(text, zero=np.float32(0)), device="cuda"))
    x, ids = np.float32([1, 2, 3, 4, 5, -6, -7, -8]), np.arange(8)
    assert bound.run({"x": x, "ids": ids})["y"].tolist() == [1, 2, 3, 4, 5]
    with pytest.raises(stoker.RunError, match="out of range"):
        bound.run({"x": x - 2, "ids": ids + 5})
    np.testing.assert_array_equal(bound.read({"y": (5,)})["y"], [np.nan, np.nan, np.nan, 4, 5])
    assert bound.run({"x": -x, "ids": ids})["y"].tolist() == [6, 7, 8]
