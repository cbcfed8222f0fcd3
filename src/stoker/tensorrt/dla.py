"""The board's DLA, and which layers it takes. Placement is predicted as TensorRT would do it, with no rewrites."""

import copy
import os
from collections.abc import Mapping, Sequence
from typing import Any

from stoker import dla
from stoker.onnx.definitions import node_name
from stoker.targets.boards import BOARDS

from .export import to_model
from .profile import IOptimizationProfile
from .records import LayerRecord, Network

CORES = 2
_LAYER_TAG = "stoker.layer"


def board() -> str:
    return os.environ.get("STOKER_TARGET") or "jetson-orin"


def cores() -> int:
    """Scripts turn the DLA on if there is one, so they see one only when STOKER_TARGET names a board that has it."""
    named = BOARDS.get(os.environ.get("STOKER_TARGET", ""))
    return named.dla_cores if named else 0


class Eligibility:
    """Which layers the DLA takes. Scripts ask about every layer in turn, so the answer is kept until an edit."""

    def __init__(self) -> None:
        self._question: tuple[Any, ...] = ()
        self._eligible: set[LayerRecord] = set()

    def holds(
        self, network: Network, layer: LayerRecord, precision: str, profiles: Sequence[IOptimizationProfile]
    ) -> bool:
        ranges = [(name, tuple(map(tuple, given))) for each in profiles for name, given in each._shapes.items()]
        fixed = {name: shapes[0] for name, shapes in ranges if {b for a, b in ranges if a == name} == {shapes[:1] * 3}}
        question = (id(network), network.revision, len(network.layers), precision, fixed, board())
        if question != self._question:
            self._eligible, self._question = _eligible(network, precision, fixed), question
        return layer in self._eligible


def _eligible(network: Network, precision: str, shapes: Mapping[str, tuple[int, ...]]) -> set[LayerRecord]:
    whole = copy.copy(network)
    read = {tensor for layer in network.layers for tensor in layer.sources}.union(network.outputs)
    loose = [
        tensor for layer in network.layers if not layer.construct for tensor in layer.outputs if tensor not in read
    ]
    whole.outputs = [*network.outputs, *loose]
    model = to_model(whole, {layer: {_LAYER_TAG: str(number)} for number, layer in enumerate(network.layers)})
    owners = {node_name(node): node.metadata_props.get(_LAYER_TAG) for node in model.graph}
    plan = dla.plan(model, target=board(), precision=precision, shapes=shapes, rewrite=False)
    placed = [(network.layers[int(tag)], each) for each in plan.layers if (tag := owners.get(each.name))]
    refused = {layer for layer, each in placed if each.fallback}
    return {layer for layer, each in placed if each.device == "DLA"} - refused
