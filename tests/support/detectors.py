"""Tiny detectors whose heads hold planted boxes, and plain references for what goes around a model."""

import numpy as np
import onnx

from tests.support.onnx_models import parse

HEIGHT, WIDTH, CELLS = 64, 96, 126
"""Of the input, and of its maps at the strides 8, 16 and 32."""


def planted(outputs, metadata=None, extra=""):
    """A model of pictures that always gives these arrays."""
    declared = ", ".join(
        f"{x.dtype.name.replace('float32', 'float')}[n,{str(x.shape[1:])[1:-1].rstrip(',')}] {name}"
        for name, x in outputs.items()
    )
    nodes = "".join(
        f" {name}_zero = Reshape(zero, {name}_shape)  {name}_like = CastLike({name}_zero, {name}_given)"
        f" {name} = Add({name}_like, {name}_given)"
        for name in outputs
    )
    arrays = {f"{name}_given": x for name, x in outputs.items()}
    arrays |= {f"{name}_shape": np.int64([-1] + [1] * (x.ndim - 1)) for name, x in outputs.items()}
    text = f"""(float[n,3,{HEIGHT},{WIDTH}] images) => ({declared}) {{
        mean = ReduceMean(images, axes)  zero = Sub(mean, mean) {nodes} {extra} }}"""
    model = parse(text, axes=np.int64([1, 2, 3]), **arrays)
    onnx.helper.set_model_props(model, metadata or {})
    return model


def spotter():
    """A head like YOLOv8's that really looks: it boxes each cell of 16 pixels that is red (class 0) or blue (1)."""
    rows, columns = np.mgrid[8:HEIGHT:16, 8:WIDTH:16].reshape(2, -1)
    text = f"""(float[n,3,{HEIGHT},{WIDTH}] images) => (float[n,6,24] output0) {{
        ["/stem"] a = Conv<strides=[8,8]>(images, stem)  b = Relu(a)
        ["/head"] c = Conv<strides=[2,2]>(b, head, bias)  d = Reshape(c, shape)  scores = Sigmoid(d)
        first = Slice(scores, starts, ends, ends)  nothing = Sub(first, first)  boxes = Add(nothing, cells)
        output0 = Concat<axis=1>(boxes, scores) }}"""
    colours = np.tile([[1, -0.5, -0.5], [-0.5, -0.5, 1]], (4, 1)) / 64
    model = parse(
        text,
        stem=np.float32(colours[:, :, None, None] * np.ones((8, 8))),
        head=np.float32(np.tile(np.eye(2), 4)[:, :, None, None] * np.ones((2, 2)) / 2),
        bias=np.float32([-5, -5]),
        cells=np.float32([[columns, rows, [16] * 24, [16] * 24]]),
        shape=np.int64([-1, 2, 24]),
        starts=np.int64([0]),
        ends=np.int64([1]),
    )
    onnx.helper.set_model_props(model, {"names": "{0: 'red', 1: 'blue'}"})
    return model


def scene(row=1, column=2, scale=2):
    """For `spotter`: a red cell, and a blue one at the origin."""
    picture, side = np.full((HEIGHT * scale, WIDTH * scale, 3), 90, np.uint8), 16 * scale
    picture[:side, :side] = 0, 0, 230
    picture[row * side : (row + 1) * side, column * side : (column + 1) * side] = 255, 0, 0
    return picture


def bilinear(pixels, height, width):
    """In float64, between the centres of pixels."""
    for axis, length in enumerate((height, width)):
        at = np.clip((np.arange(length) + 0.5) * pixels.shape[axis] / length - 0.5, 0, pixels.shape[axis] - 1)
        near, far = (np.take(pixels, end(at).astype(int), axis).astype(float) for end in (np.floor, np.ceil))
        pixels = near + (far - near) * (at % 1).reshape([-1] + [1] * (2 - axis))
    return pixels


def greedy(candidates, overlap):
    """The (score, class, box) that NMS keeps, best first."""

    def iou(a, b):
        shared = np.clip(np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2]), 0, None).prod()
        return shared / ((a[2:] - a[:2]).prod() + (b[2:] - b[:2]).prod() - shared)

    kept = []
    for score, number, box in sorted(candidates, key=lambda each: -each[0]):
        if all(other != number or iou(box, rival) <= overlap for _, other, rival in kept):
            kept.append((score, number, box))
    return kept
