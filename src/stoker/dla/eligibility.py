"""Whether one layer may run on the DLA, and if not, which rule it breaks and with which value."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from math import ceil, prod

import numpy as np

from stoker.dla.boards import ELEMENT_BYTES, Board
from stoker.dla.network import Network, PlanLayer, Window, window_of
from stoker.dla.rules import OPERATOR_REMEDIES, Rule

COMPARISONS = ("Equal", "Greater", "Less")
DENSE = ("Gemm", "MatMul")


@dataclass(frozen=True)
class Violation:
    key: str
    rule: Rule
    found: str

    @property
    def reason(self) -> str:
        hedge = "" if self.rule.confirmed else "probably unsupported: "
        if self.rule.bounds is None:
            return f"{hedge}{self.rule.text} ({self.found})"
        low, high = self.rule.bounds
        return f"{hedge}{self.rule.text} is {self.found}; the limit is {low if low == high else f'{low} to {high}'}"


@dataclass(frozen=True, eq=False)
class Target:
    """A board and the precision that its DLA is to compute in."""

    board: Board
    precision: str

    @property
    def element_bytes(self) -> int:
        return ELEMENT_BYTES[self.precision]

    def limit(self, key: str) -> int:
        bounds = self.board.rules[key].bounds
        assert bounds is not None
        return bounds[1]

    def within(self, key: str, *values: float) -> Iterator[Violation]:
        rule = self.board.rules[key]
        assert rule.bounds is not None
        low, high = rule.bounds
        return (Violation(key, rule, f"{value:.10g}") for value in values if not low <= value <= high)

    def require(self, key: str, holds: bool, found: str) -> Iterator[Violation]:
        """A rule that the board does not have always holds."""
        if not holds and key in self.board.rules:
            yield Violation(key, self.board.rules[key], found)


Check = Callable[[PlanLayer, Target], Iterator[Violation]]
_CHECKS: dict[str, Check] = {}


def _checks(*ops: str) -> Callable[[Check], Check]:
    def register(check: Check) -> Check:
        _CHECKS.update(dict.fromkeys(ops, check))
        return check

    return register


def own_violation(layer: PlanLayer, target: Target) -> Violation | None:
    """The first rule that the layer breaks whatever its neighbours are."""
    return next(_violations(layer, target), None)


def neighbour_violation(layer: PlanLayer, network: Network, target: Target) -> Violation | None:
    """The first rule that an otherwise eligible layer breaks through what stands next to it."""
    if layer.op == "Reshape":
        beside = [other for other in network.before(layer) + network.after(layer) if other.op in ("Slice", "Concat")]
        return next(target.require("shuffle.neighbour", not beside, ", ".join(other.name for other in beside)), None)
    if layer.op in COMPARISONS:
        cast = layer.y not in network.outputs and all(other.op == "Cast" for other in network.after(layer))
        return next(target.require("comparison", cast, f"'{layer.y.name}' is used as a boolean"), None)
    if layer.op == "Cast":
        compared = any(other.op in COMPARISONS and not own_violation(other, target) for other in network.before(layer))
        return next(target.require("operator", compared, "Cast"), None)
    return None


def _violations(layer: PlanLayer, target: Target) -> Iterator[Violation]:
    tensors = (*layer.variables, *layer.outputs)
    if layer.op in target.board.lacking:
        yield Violation("operator", target.board.lacking[layer.op], layer.op)
    if layer.op not in _CHECKS:
        rule = target.board.rules["operator"]
        yield Violation("operator", replace(rule, remedy=OPERATOR_REMEDIES.get(layer.op, rule.remedy)), layer.op)
    for tensor in tensors:
        yield from target.require("data_dependent", tensor.static, f"'{tensor.name}'")
    for tensor in tensors:
        flag = tensor.dtype == np.bool_ and layer.op in (*COMPARISONS, "Cast")
        yield from target.require("type", tensor.dtype.kind == "f" or flag, f"'{tensor.name}' is {tensor.dtype}")
    # TensorRT wraps a fully connected layer in reshapes of its own, and a shuffle has stricter rules on rank.
    if layer.op not in ("Reshape", "Transpose") and not (layer.op in DENSE and layer.x.rank == 2):
        for tensor in tensors:
            yield from target.require("rank", tensor.rank >= 4, f"'{tensor.name}' has rank {tensor.rank}")
    yield from _CHECKS[layer.op](layer, target)
    for tensor in tensors:
        yield from target.within("batch", tensor.batch)
        sizes = tensor.shape[max(1, tensor.rank - 3) :]
        yield from target.within("dimension", *sizes[:1])
        yield from target.within("dimension.spatial", *sizes[1:])


def _constant_parameters(layer: PlanLayer, target: Target, key: str = "constant") -> Iterator[Violation]:
    for tensor in layer.operands[1:]:
        yield from target.require(key, tensor.constant is not None, f"'{tensor.name}' is computed at run time")


_checks("Relu", "Sigmoid", "Tanh", "LeakyRelu", "Abs", "PRelu", "BatchNormalization", "Cast")(_constant_parameters)


def buffer_banks(channels: int, width: int, window: Window, element_bytes: int) -> int:
    """The banks of the convolution buffer that one kernel and the input rows under it take."""
    weight_banks = ceil(ceil(channels * prod(window.kernel) * element_bytes / 128) * 128 / 32768)
    row_entries = ceil(ceil(channels * element_bytes / 32) * width / 4)
    return weight_banks + ceil(row_entries * window.extent[0] / 256)


@_checks("Conv", "ConvTranspose")
def _convolution(layer: PlanLayer, target: Target) -> Iterator[Violation]:
    yield from target.require("spatial", layer.x.rank == 4, f"it has {layer.x.rank - 2}")
    yield from _constant_parameters(layer, target, "conv.constant")
    window, groups = window_of(layer), layer.attributes.get("group", 1)
    yield from (_forward if layer.op == "Conv" else _transposed)(layer, window, target)
    yield from target.within("conv.channels", layer.x.shape[1], layer.y.shape[1])
    banks = buffer_banks(layer.x.shape[1], layer.x.shape[3], window, target.element_bytes)
    for violation in target.within("conv.banks", banks):
        # The guide gives the formula for plain convolutions only.
        certain = layer.op == "Conv" and groups == 1
        yield replace(violation, rule=replace(violation.rule, confirmed=certain))


def _forward(layer: PlanLayer, window: Window, target: Target) -> Iterator[Violation]:
    yield from target.within("conv.kernel", *window.kernel)
    yield from target.within("conv.stride", *window.strides)
    yield from target.within("conv.dilation", *window.dilations)
    yield from target.within("conv.padding", *window.pads)
    for key, sizes in (("conv.padding_kernel", window.extent), ("conv.padding_dilated", window.kernel)):
        for pad, size in zip(window.pads, sizes * 2, strict=True):
            yield from target.require(key, pad < size, f"padding {pad}, kernel {size}")
    yield from target.within("conv.groups", layer.attributes.get("group", 1))


def _transposed(layer: PlanLayer, window: Window, target: Target) -> Iterator[Violation]:
    for key, sizes in (("deconv.kernel", window.kernel), ("deconv.stride", window.strides)):
        if sorted(sizes) not in ([1, 64], [1, 96], [1, 128]):
            yield from target.within(key, *sizes)
    slow = len({*window.kernel, *window.strides}) == 1 and window.kernel[0] >= 23
    yield from target.require("deconv.square", not slow, f"both are {window.kernel[0]}")
    yield from target.within("deconv.padding", *window.pads)
    yield from target.within("deconv.groups", layer.attributes.get("group", 1))
    yield from target.within("deconv.dilation", *window.dilations)
    yield from target.within("deconv.output_padding", *layer.attributes.get("output_padding", ()))


@_checks(*DENSE)
def _fully_connected(layer: PlanLayer, target: Target) -> Iterator[Violation]:
    yield from _constant_parameters(layer, target)
    yield from target.within("conv.channels", layer.x.shape[-1], *layer.y.shape[-1:])


@_checks("MaxPool", "AveragePool")
def _pool(layer: PlanLayer, target: Target) -> Iterator[Violation]:
    yield from target.require("spatial", layer.x.rank == 4, f"it has {layer.x.rank - 2}")
    window = window_of(layer)
    yield from target.within("pool.window", *window.kernel)
    yield from target.within("pool.padding", *window.pads)
    yield from target.within("pool.stride", *window.strides)
    yield from target.within("pool.dilation", *window.dilations)
    if layer.op == "AveragePool" and any(window.pads):
        counted = bool(layer.attributes.get("count_include_pad"))
        yield from target.require("pool.divisor", counted, "count_include_pad is 0")


def clip_bounds(layer: PlanLayer) -> tuple[float, float]:
    low, high = layer.constant(1), layer.constant(2)
    return -np.inf if low is None else low.item(), np.inf if high is None else high.item()


@_checks("Clip")
def _clip(layer: PlanLayer, target: Target) -> Iterator[Violation]:
    yield from _constant_parameters(layer, target)
    low, high = clip_bounds(layer)
    yield from target.within("clip.upper", high)
    yield from target.within("clip.lower", low)


@_checks("Add", "Sub", "Mul", "Max", "Min", "Sum")
def _elementwise(layer: PlanLayer, target: Target) -> Iterator[Violation]:
    full = layer.y.shape
    found = " and ".join(str(list(tensor.shape)) for tensor in layer.variables)
    for tensor in layer.variables if len(layer.variables) > 1 else ():
        yield from target.require("broadcast.equal", tensor.shape == full, found)
        allowed = (full, (*full[:-2], 1, 1), (*full[:-3], 1, 1, 1))
        yield from target.require("broadcast", tensor.shape in allowed, found)


@_checks("Sin", "Cos", "Atan", "Div", "Pow", *COMPARISONS)
def _int8_only(layer: PlanLayer, target: Target) -> Iterator[Violation]:
    yield from target.require("int8_only", target.precision == "int8", f"{layer.op} in {target.precision}")
    if layer.op in ("Div", "Pow"):
        scalar = any(tensor.constant is not None and tensor.size == 1 for tensor in layer.operands)
        yield from target.require("scalar_operand", scalar, f"neither operand of this {layer.op} is")
    yield from _elementwise(layer, target)


@_checks("LRN")
def _local_response(layer: PlanLayer, target: Target) -> Iterator[Violation]:
    size = layer.attributes["size"]
    yield from target.require("lrn.window", size in (3, 5, 7, 9), f"it is {size}")


@_checks("Concat")
def _concat(layer: PlanLayer, target: Target) -> Iterator[Violation]:
    yield from target.require("concat.inputs", len(layer.operands) > 1, "it has one")
    yield from target.require("concat.axis", layer.axis(0) == layer.y.rank - 3, f"the axis is {layer.axis(0)}")


def resize_mode(layer: PlanLayer) -> tuple[str, str, str]:
    get = layer.attributes.get
    coordinates = get("coordinate_transformation_mode", "half_pixel")
    return get("mode", "nearest"), coordinates, get("nearest_mode", "round_prefer_floor")


@_checks("Resize")
def _resize(layer: PlanLayer, target: Target) -> Iterator[Violation]:
    yield from _constant_parameters(layer, target)
    given = layer.constant(2)
    scales = [] if given is None else given.tolist()
    whole = len(scales) == 4 and scales[:2] == [1, 1] and all(scale == int(scale) for scale in scales)
    yield from target.require("resize.scales", whole, f"the scales are {scales}" if scales else "it is given sizes")
    mode, coordinates, rounding = resize_mode(layer)
    if mode == "nearest":
        allowed = (coordinates, rounding) == ("asymmetric", "floor") or (
            coordinates == "half_pixel" and rounding.startswith("round")
        )
        yield from target.require("resize.mode", allowed, f"it is nearest, {coordinates}, {rounding}")
    else:
        allowed = mode == "linear" and coordinates in ("half_pixel", "pytorch_half_pixel")
        yield from target.require("resize.mode", allowed, f"it is {mode}, {coordinates}")
    yield from target.within(f"resize.{mode}", *scales[2:])


@_checks("Softmax")
def _softmax(layer: PlanLayer, target: Target) -> Iterator[Violation]:
    x = layer.x
    axis = layer.axis(1 if layer.opset < 13 else -1)
    length = prod(x.shape[axis:]) if layer.opset < 13 else x.shape[axis]
    yield from target.require("softmax.axis", axis >= x.rank - 3 and length in x.shape[axis:], f"the axis is {axis}")
    if prod(x.shape[-3:]) != length:
        yield from target.within("softmax.length", length)


@_checks("Slice", "Split")
def _slice(layer: PlanLayer, target: Target) -> Iterator[Violation]:
    yield from _constant_parameters(layer, target)
    yield from target.within("slice.rank", layer.x.rank)
    steps = layer.constant(4)
    yield from target.within("slice.step", *(() if steps is None else steps.tolist()))
    yield from target.require("slice.batch", layer.x.batch == layer.y.batch, f"{layer.x.batch} to {layer.y.batch}")


@_checks("Reshape", "Transpose")
def _shuffle(layer: PlanLayer, target: Target) -> Iterator[Violation]:
    x, y = layer.x, layer.y
    moved = layer.op == "Transpose" and layer.attributes.get("perm", [-1])[0] != 0
    kept = x.shape[:1] == y.shape[:1] and not moved
    yield from target.require("shuffle.batch", kept, f"{list(x.shape)} to {list(y.shape)}")
    yield from target.within("shuffle.rank", x.rank, y.rank)


@_checks("ReduceMax", "GlobalMaxPool")
def _reduce_max(layer: PlanLayer, target: Target) -> Iterator[Violation]:
    yield from _constant_parameters(layer, target)
    axes = layer.reduced_axes()
    yield from target.require("reduce.axes", layer.x.rank == 4 and 0 not in axes, f"rank {layer.x.rank}, axes {axes}")
