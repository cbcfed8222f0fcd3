"""A detector like YOLOv8s, with seeded weights, and its usual pipeline in OpenCV and NumPy."""

import numpy as np

from stoker.onnx.writing import GraphBuilder, value_info

SIDE, CLASSES = 640, 80


class _Network(GraphBuilder):
    def __init__(self):
        super().__init__()
        self.random, self.channels = np.random.default_rng(0), {"images": 3}

    def conv(self, x, outputs, window=1, stride=1, gain=1.6, bias=0.0):
        shape = outputs, self.channels[x], window, window
        weights = self.random.standard_normal(shape, np.float32) * gain / np.sqrt(np.prod(shape[1:]))
        operands = self.constant(weights, np.float32), self.constant(np.full(outputs, bias), np.float32)
        return self.op("Conv", x, *operands, strides=[stride] * 2, pads=[window // 2] * 4)

    def sized(self, name, channels):
        self.channels[name] = channels
        return name

    def unit(self, x, outputs, window=1, stride=1, gain=1.6):
        y = self.conv(x, outputs, window, stride, gain)
        return self.sized(self.op("Mul", y, self.op("Sigmoid", y)), outputs)

    def join(self, *parts):
        return self.sized(self.op("Concat", *parts, axis=1), sum(map(self.channels.get, parts)))

    def stage(self, x, outputs, pairs=1, shortcut=False):
        half = outputs // 2
        kept = [self.sized(y, half) for y in self.op_with_outputs(2, "Split", self.unit(x, outputs), axis=1)]
        for _ in range(pairs):
            y = self.unit(self.unit(kept[-1], half, 3), half, 3, gain=1.0 if shortcut else 1.6)
            kept.append(self.sized(self.op("Add", kept[-1], y), half) if shortcut else y)
        return self.unit(self.join(*kept), outputs)

    def doubled(self, x):
        return self.sized(self.op("Resize", x, None, self.constant([1, 1, 2, 2], np.float32)), self.channels[x])

    def levels(self, width):
        x, found = self.unit("images", width, 3, 2), []
        for gain, pairs in ((2, 1), (4, 2), (8, 2), (16, 1)):
            found.append(x := self.stage(self.unit(x, gain * width, 3, 2), gain * width, pairs, shortcut=True))
        pools = [self.unit(x, 8 * width)]
        for _ in range(3):
            pools.append(self.sized(self.op("MaxPool", pools[-1], kernel_shape=[5, 5], pads=[2] * 4), 8 * width))
        coarse = self.unit(self.join(*pools), 16 * width, gain=0.7)
        middle = self.stage(self.join(self.doubled(coarse), found[2]), 8 * width)
        fine = self.stage(self.join(self.doubled(middle), found[1]), 4 * width)
        middle = self.stage(self.join(self.unit(fine, 4 * width, 3, 2), middle), 8 * width)
        return fine, middle, self.stage(self.join(self.unit(middle, 8 * width, 3, 2), coarse), 16 * width)

    def branch(self, levels, hidden, outputs, gain):
        maps = (self.conv(self.unit(self.unit(x, hidden, 3), hidden, 3), outputs, gain=gain) for x in levels)
        return self.op("Concat", *(self.op("Reshape", y, self.constant([1, outputs, -1])) for y in maps), axis=2)


def detector(width=32):
    """`width` is that of the first layer: 32 for the size "s", and 16 for "n"."""
    net = _Network()
    levels = net.levels(width)
    sides = net.op("Reshape", net.branch(levels, 64, 64, 1), net.constant([1, 4, 16, -1]))
    shares = net.op("Softmax", net.op("Transpose", sides, perm=[0, 2, 1, 3]), axis=1)
    distances = net.op("Conv", shares, net.constant(np.arange(16).reshape(1, 16, 1, 1), np.float32))
    before, after = net.op_with_outputs(2, "Split", net.op("Reshape", distances, net.constant([1, 4, -1])), axis=1)
    cells = [(x + 0.5, y + 0.5, step) for step in (8, 16, 32) for y, x in np.ndindex(SIDE // step, SIDE // step)]
    centres, steps = (net.constant(part[None], np.float32) for part in np.split(np.transpose(cells), [2]))
    low, high = net.op("Sub", centres, before), net.op("Add", centres, after)
    middle = net.op("Div", net.op("Add", low, high), net.constant(2, np.float32))
    boxes = net.op("Mul", net.op("Concat", middle, net.op("Sub", high, low), axis=1), steps)
    scores = net.op("Sigmoid", net.branch(levels, max(4 * width, CLASSES), CLASSES, 0.3))
    output = net.op("Concat", boxes, scores, axis=1)
    ends = [value_info("images", np.float32, [1, 3, SIDE, SIDE])], [value_info(output, np.float32, None)]
    return net.to_proto(*ends, {"": 17})


def frame(height=1080, width=1920):
    """Patches of colour, with a little noise."""
    random = np.random.default_rng(0)
    patches = random.integers(0, 240, (height // 60, width // 60, 3), np.uint8).repeat(60, 0).repeat(60, 1)
    return patches + random.integers(0, 16, patches.shape, np.uint8)


def as_nv12(bgr):
    """BT.601, in the limited range."""
    yuv = bgr @ np.array([[25, 112, -18], [129, -74, -94], [66, -38, 112]]) / 256 + (16.5, 128.5, 128.5)
    return np.vstack([yuv[..., 0], yuv[::2, ::2, 1:].reshape(-1, bgr.shape[1])]).astype(np.uint8)[..., None]


def letterboxed(bgr):
    """The model's input, the scale, and the padding on the left and at the top."""
    import cv2

    ratio = SIDE / max(bgr.shape[:2])
    height, width = (round(side * ratio) for side in bgr.shape[:2])
    top, left = (SIDE - height) // 2, (SIDE - width) // 2
    borders = top, SIDE - height - top, left, SIDE - width - left
    padded = cv2.copyMakeBorder(cv2.resize(bgr, (width, height)), *borders, cv2.BORDER_CONSTANT, value=(114,) * 3)
    return cv2.dnn.blobFromImage(padded, 1 / 255, swapRB=True), ratio, (left, top)


def decoded(output, ratio, corner, size, threshold):
    """Corners in the frame's pixels, and classes."""
    import cv2

    best = output[0, 4:].max(0)
    rows = output[0][:, best > threshold].T
    classes, boxes = rows[:, 4:].argmax(1), np.hstack([rows[:, :2] - rows[:, 2:4] / 2, rows[:, 2:4]])
    kept = np.asarray(cv2.dnn.NMSBoxesBatched(boxes, best[best > threshold], classes, threshold, 0.45), int)[:300]
    corners = np.hstack([boxes[kept, :2], boxes[kept, :2] + boxes[kept, 2:]])
    return np.clip((corners - corner * 2) / ratio, 0, size[::-1] * 2), classes[kept]
