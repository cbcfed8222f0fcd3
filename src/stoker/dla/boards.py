"""The boards that have a DLA, each with a TensorRT release: how their rules differ, and their published speeds."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from stoker.dla.rules import HEADERS, INFERRED, LOGS, RULES, SAMPLES, Rule
from stoker.errors import OptionError
from stoker.targets.boards import BOARDS

PRECISIONS = ("fp16", "int8")
ELEMENT_BYTES = {"fp16": 2, "int8": 1}


@dataclass(frozen=True, eq=False)
class Board:
    """A target with one TensorRT release. Rates are sustained operations a second, by precision, on one DLA core."""

    name: str
    tensorrt: str
    opset: int
    rules: Mapping[str, Rule]
    dla_rate: Mapping[str, float]
    gpu_rate: Mapping[str, float]
    memory_bandwidth: float
    lacking: Mapping[str, Rule] = field(default_factory=dict)


def _unconfirmed(rule: Rule, bounds: tuple[int, int] | None = None) -> Rule:
    return replace(rule, bounds=bounds or rule.bounds, source=LOGS if bounds else INFERRED, confirmed=False)


_RESNET50_OPERATIONS = 8.2e9
_ORIN = Board(
    name="jetson-orin",
    tensorrt="10.3",
    opset=20,
    rules={**RULES, "dimension.spatial": RULES["dimension"]},
    # ResNet-50 takes 1.28 ms in INT8 and 17.7 ms in FP16 on one core, against 1.0 ms on the GPU. For the GPU in
    # INT8, YOLOv5s gives the ratio: 1.82 ms against the DLA's 3.82 ms.
    dla_rate={"int8": _RESNET50_OPERATIONS / 1.28e-3, "fp16": _RESNET50_OPERATIONS / 17.7e-3},
    gpu_rate={"int8": _RESNET50_OPERATIONS / 1.28e-3 * 3.82 / 1.82, "fp16": _RESNET50_OPERATIONS / 1.0e-3},
    memory_bandwidth=204.8e9,
)

_ORIN_ONLY = Rule("only Orin's DLA has this operation", SAMPLES, RULES["operator"].remedy)
# Xavier has only published peaks (11.4 TOPS for two DLA cores, 22 for the GPU), so Orin's share of peak is assumed.
_SHARE_OF_PEAK = 0.32
_XAVIER = Board(
    name="jetson-xavier",
    tensorrt="8.5",
    opset=17,
    rules={
        **RULES,
        "dimension.spatial": _unconfirmed(RULES["dimension"]),
        "rank": _unconfirmed(RULES["rank"]),
        "broadcast.equal": replace(RULES["broadcast"], text="two variable tensors must have equal shapes"),
        "pool.divisor": Rule("average pooling must count its padding", HEADERS, "set count_include_pad=1"),
        "shuffle.neighbour": Rule(
            "a Reshape next to a Slice or Concat is refused", LOGS, RULES["operator"].remedy, confirmed=False
        ),
    },
    dla_rate={"int8": 5.7e12 * _SHARE_OF_PEAK, "fp16": 2.85e12 * _SHARE_OF_PEAK},
    gpu_rate={"int8": 22e12 * _SHARE_OF_PEAK, "fp16": 11e12 * _SHARE_OF_PEAK},
    memory_bandwidth=136.5e9,
    lacking={
        **dict.fromkeys(("Softmax", "Div", "Pow", "Sin", "Cos", "Atan", "ReduceMax", "GlobalMaxPool"), _ORIN_ONLY),
        **dict.fromkeys(("Equal", "Greater", "Less"), _unconfirmed(_ORIN_ONLY)),
    },
)

_XAVIER_JETPACK_4 = replace(
    _XAVIER,
    tensorrt="7.1",
    opset=11,
    rules={
        **_XAVIER.rules,
        "batch": _unconfirmed(RULES["batch"], (1, 32)),
        "subgraphs": _unconfirmed(RULES["subgraphs"], (0, 8)),
    },
    lacking={
        **_XAVIER.lacking,
        "LeakyRelu": Rule("TensorRT 7.1 has no LeakyRelu on the DLA", LOGS, "use max(x, alpha * x)", confirmed=False),
    },
)

_BOARDS = (_XAVIER, _XAVIER_JETPACK_4, _ORIN)


def find_board(target: str, tensorrt: str | None = None) -> Board:
    """The board called `target`, with its newest TensorRT unless `tensorrt` names a release such as 7.1 or 7.1.3."""
    releases = [board for board in _BOARDS if target in BOARDS and board.name == BOARDS[target].dla]
    if not releases:
        problem = f"'{target}' has no DLA" if target in BOARDS else f"unknown target '{target}'"
        names = (name for name, board in BOARDS.items() if board.dla)
        raise OptionError(f"{problem}. Targets with a DLA: {', '.join(names)}.")
    for board in releases:
        if tensorrt is None or f"{tensorrt}.".startswith(f"{board.tensorrt}."):
            return board
    choices = ", ".join(f"{board.tensorrt} ({board.name})" for board in _BOARDS)
    raise OptionError(f"there are no DLA rules for TensorRT {tensorrt} on {target}. Choose from: {choices}.")


def check_precision(precision: str) -> None:
    if precision not in PRECISIONS:
        raise OptionError(f"the DLA cannot compute in '{precision}'. Choose from: {', '.join(PRECISIONS)}.")
