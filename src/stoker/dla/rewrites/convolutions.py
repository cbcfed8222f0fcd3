"""Rewrites into and of convolutions: classifiers, padding, deconvolution, and moves between depth and space."""

from dataclasses import replace

import numpy as np

from stoker.dla.eligibility import resize_mode
from stoker.dla.network import RESHAPES, PlanLayer, PlanTensor, window_of
from stoker.dla.rewrites.draft import Draft, rewrite


@rewrite("Gemm", "MatMul")
def dense_as_convolution(layer: PlanLayer, draft: Draft) -> PlanTensor | None:
    """x @ w is a convolution whose kernel covers what was flattened into x, or else a 1x1 one."""
    x, weights, get = layer.x, layer.constant(1), layer.attributes.get
    if weights is None or weights.ndim != 2 or x.dtype.kind != "f" or get("transA") or x.rank not in (2, 3):
        return None
    weights = (weights if get("transB") else weights.T) * get("alpha", 1.0)
    bias = []
    if len(layer.operands) == 3:
        given = layer.constant(2)
        if given is None or given.shape[:-1] not in ((), (1,)):
            return None
        bias = [np.broadcast_to(given.reshape(-1), len(weights)) * get("beta", 1.0)]
    if x.rank == 3:
        columns = draft.swap(draft.reshape(x, (*x.shape, 1)), 2)
        return draft.swap(draft.add("Conv", columns, weights[:, :, None, None], *bias, kernel_shape=[1, 1]), 2)
    image = _flattened_image(x, draft)
    kernel = weights.reshape(len(weights), *image[1:])
    return draft.add("Conv", draft.reshape(x, image), kernel, *bias, kernel_shape=list(image[2:]))


def _flattened_image(x: PlanTensor, draft: Draft) -> tuple[int, ...]:
    origin = x
    while (producer := draft.network.producer.get(origin)) and producer.op in RESHAPES and origin.rank != 4:
        origin = producer.x
    fits = origin.rank == 4 and origin.batch == x.batch and max(origin.shape[2:]) <= draft.target.limit("conv.kernel")
    return origin.shape if fits else (*x.shape, 1, 1)


def _spatial_zero_pads(layer: PlanLayer) -> list[int] | None:
    """Top, left, bottom and right, if `layer` pads only an image's height and width, and with zeros."""
    if layer.op != "Pad" or layer.variables != (layer.x,) or layer.x.rank != 4 or layer.constant(3) is not None:
        return None
    pads, value = layer.constant(1), layer.constant(2)
    if pads is None or layer.attributes.get("mode", "constant") != "constant" or (value is not None and value.any()):
        return None
    return None if pads[[0, 1, 4, 5]].any() or pads.min() < 0 else pads[[2, 3, 6, 7]].tolist()


@rewrite("Conv")
def fold_padding(layer: PlanLayer, draft: Draft) -> PlanTensor | None:
    """A convolution pads with zeros by itself."""
    producer = draft.network.producer.get(layer.x)
    if producer is None or producer.pin or (pads := _spatial_zero_pads(producer)) is None:
        return None
    total = [own + added for own, added in zip(window_of(layer).pads, pads, strict=True)]
    return draft.again(producer.x, *layer.inputs[1:], pads=total, auto_pad=None)


@rewrite("Pad")
def padding_as_convolution(layer: PlanLayer, draft: Draft) -> PlanTensor | None:
    """Zero padding is a padded depthwise convolution that copies its centre."""
    pads = _spatial_zero_pads(layer)
    if pads is None or layer.x.dtype.kind != "f":
        return None
    top, left, bottom, right = pads
    channels, height, width = layer.x.shape[1], top + bottom + 1, left + right + 1
    kernel = np.zeros((channels, 1, height, width))
    kernel[:, 0, bottom, right] = 1
    return draft.add("Conv", layer.x, kernel, group=channels, pads=[top + bottom, left + right] * 2)


def _without_dilation(weights: np.ndarray, dilations: list[int]) -> np.ndarray:
    extent = [(size - 1) * dilation + 1 for size, dilation in zip(weights.shape[2:], dilations, strict=True)]
    spread = np.zeros((*weights.shape[:2], *extent), weights.dtype)
    spread[:, :, :: dilations[0], :: dilations[1]] = weights
    return spread


@rewrite("Conv", faults=["conv.padding_kernel", "conv.padding_dilated"])
def pad_before_convolution(layer: PlanLayer, draft: Draft) -> PlanTensor:
    window = window_of(layer)
    top, left, bottom, right = window.pads
    padded = draft.add("Pad", layer.x, np.array([0, 0, top, left, 0, 0, bottom, right], np.int64))
    return draft.again(padded, *layer.inputs[1:], pads=None, auto_pad=None)


@rewrite("ConvTranspose", faults=["deconv.padding", "deconv.groups", "deconv.dilation", "deconv.output_padding"])
def plain_deconvolution_and_crop(layer: PlanLayer, draft: Draft) -> PlanTensor | None:
    """Padding crops the result. Groups, dilation and output padding are zeros in a larger kernel."""
    weights, window, groups = layer.constant(1), window_of(layer), layer.attributes.get("group", 1)
    if weights is None:
        return None
    weights = _without_dilation(weights, window.dilations)
    blocks = weights.reshape(groups, -1, *weights.shape[1:])
    weights = np.einsum("gh,giorc->gihorc", np.eye(groups), blocks).reshape(len(weights), -1, *window.extent)
    starts = window.pads[:2]
    ends = [start + size for start, size in zip(starts, layer.y.shape[2:], strict=True)]
    full = [(layer.x.shape[2 + i] - 1) * window.strides[i] + window.extent[i] for i in range(2)]
    weights = np.pad(weights, [(0, 0), (0, 0), *((0, max(0, ends[i] - full[i])) for i in range(2))])
    plain = replace(window, kernel=list(weights.shape[2:]), dilations=[1, 1], pads=[0] * 4)
    y = draft.add("ConvTranspose", layer.x, weights, *layer.inputs[2:], **plain.attributes())
    return y if y.shape == layer.y.shape else draft.slice(y, starts, ends, [2, 3])


@rewrite("DepthToSpace", "SpaceToDepth")
def block_shuffle_as_convolution(layer: PlanLayer, draft: Draft) -> PlanTensor | None:
    """Each position in a block has a channel of its own, which one-hot weights with kernel = stride = block reach."""
    block, (shallow, deep) = layer.attributes["blocksize"], sorted((layer.x.shape[1], layer.y.shape[1]))
    if layer.x.dtype.kind != "f" or deep > draft.target.limit("conv.channels"):
        return None
    identity = np.eye(deep, dtype=layer.x.dtype)
    if layer.attributes.get("mode") == "CRD":
        weights = identity.reshape(deep, shallow, block, block)
    else:
        weights = identity.reshape(deep, block, block, shallow).transpose(0, 3, 1, 2)
    op = "ConvTranspose" if layer.op == "DepthToSpace" else "Conv"
    return draft.add(op, layer.x, weights, kernel_shape=[block, block], strides=[block, block])


@rewrite("Resize", faults=["resize.scales", "resize.mode", "resize.nearest"])
def resize_by_whole_scales(layer: PlanLayer, draft: Draft) -> PlanTensor | None:
    """Whole ratios of sizes are scales, and with them several of the nearest modes all repeat each pixel."""
    x, y = layer.x, layer.y
    if x.rank != 4 or x.shape[:2] != y.shape[:2] or y.shape[2] % x.shape[2] or y.shape[3] % x.shape[3]:
        return None
    scales = np.array(y.shape, np.float32) / np.array(x.shape, np.float32)
    mode, coordinates, rounding = resize_mode(layer)
    if mode != "nearest":
        return draft.add("Resize", x, None, scales, mode=mode, coordinate_transformation_mode=coordinates)
    centred = "half_pixel" in coordinates and rounding.startswith("round")
    if not centred and (coordinates, rounding) != ("asymmetric", "floor"):
        return None
    largest = draft.target.limit("resize.nearest")
    while scales.max() > 1:
        step = np.array([max(n for n in range(1, largest + 1) if scale % n == 0) for scale in scales], np.float32)
        if step.max() == 1:
            return None
        x = draft.add("Resize", x, None, step, coordinate_transformation_mode="asymmetric", nearest_mode="floor")
        scales /= step
    return x
