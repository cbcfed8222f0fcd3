"""Small networks, and samples for them, on which to try low precisions."""

import numpy as np

from tests.support.onnx_models import floats, parse


def l2_error(got, want):
    return float(np.linalg.norm(got.astype(np.float64) - want) / np.linalg.norm(want))


def deep_network(depth=6, width=32, scaled=None, factor=1.0):
    """Layers `dense0`, `act0` and so on. The weights of layer `scaled` are multiplied by `factor`."""
    lines = [f"[dense{n}] m{n} = Gemm(h{n}, w{n}, b{n})  [act{n}] h{n + 1} = Relu(m{n})" for n in range(depth)]
    arrays = {f"w{n}": floats(width, width, seed=n) * np.float32((2 / width) ** 0.5) for n in range(depth + 1)}
    arrays |= {f"b{n}": floats(width, seed=n) / 10 for n in range(depth)}
    if scaled is not None:
        arrays[f"w{scaled}"] *= np.float32(factor)
    body = f"{' '.join(lines)} [head] y = MatMul(h{depth}, w{depth})"
    return parse(f"(float[N,{width}] h0) => (float[N,{width}] y) {{ {body} }}", **arrays)


def rows(count, seed=0, width=32):
    return [{"h0": floats(16, width, seed=100 * seed + number)} for number in range(count)]


def residual_network(opset=18):
    text = """(float[N,3,12,12] x) => (float[N,10] y) {
        [stem] a = Conv<pads=[1,1,1,1]>(x, w0)  b = Relu(a)
        [first] c = Conv<pads=[1,1,1,1]>(b, w1, bias)  [linear] d = Conv<pads=[1,1,1,1]>(c, w2)
        e = Add(d, b)  f = Relu(e)  g = GlobalAveragePool(f)  h = Flatten(g)  [head] y = MatMul(h, w3) }"""
    arrays = {"w0": floats(16, 3, 3, 3) / 4, "w1": floats(16, 16, 3, 3) / 9, "w2": floats(16, 16, 3, 3, seed=1) / 12}
    return parse(text, opset, w3=floats(16, 10), bias=floats(16), **arrays)


def images(count, seed=0):
    return [{"x": floats(2, 3, 12, 12, seed=100 * seed + number)} for number in range(count)]


def plugin_detector(threshold=0.85, shift=0):
    """Its padded list of detections has about 15 of 300 slots filled. `shift` moves the boxes."""
    text = f"""(float[1,40,16] x) => (count, kept, scores, labels) {{
        m = MatMul(x, u)  boxes = Add(m, corners)  l = MatMul(x, v)  p = Sigmoid(l)
        [nms] count, kept, scores, labels = EfficientNMS_TRT
            <score_threshold={float(threshold)}, iou_threshold=0.5, max_output_boxes=300>(boxes, p) }}"""
    corners = np.float32(np.arange(40)[:, None] * 15 + [0, 0, 30, 30] + shift)
    return parse(text, u=floats(16, 4), v=floats(16, 3) / 3, corners=corners)
