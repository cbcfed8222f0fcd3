"""Grouping eligible layers into DLA subgraphs: no cycles, no more than a core holds, and none that cannot pay."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from stoker.dla.cost import SUBMISSION_SECONDS, arithmetic, gpu_seconds, reformat_seconds
from stoker.dla.eligibility import Target, Violation, neighbour_violation, own_violation
from stoker.dla.network import DLA, GPU, Network, PlanLayer, PlanTensor
from stoker.dla.rules import LOCAL_DRAM_BYTES


@dataclass(frozen=True)
class Fallback:
    """Why a layer is on the GPU. It `follows` when it has no fault of its own, and is there because others are."""

    reason: str
    remedy: str = ""
    violation: Violation | None = None
    follows: bool = False


@dataclass(frozen=True, eq=False)
class Subgraph:
    """One loadable, with the tensors that cross its boundary."""

    layers: tuple[PlanLayer, ...]
    inputs: tuple[PlanTensor, ...]
    outputs: tuple[PlanTensor, ...]

    @property
    def name(self) -> str:
        ends = dict.fromkeys((self.layers[0].name, self.layers[-1].name))
        return f"{{ForeignNode[{'...'.join(ends)}]}}"

    @property
    def pinned(self) -> bool:
        return any(layer.pin == DLA for layer in self.layers)

    def boundary_seconds(self, target: Target) -> float:
        return SUBMISSION_SECONDS + sum(reformat_seconds(tensor, target) for tensor in self.inputs + self.outputs)

    def intermediate_bytes(self, target: Target) -> int:
        inner = {tensor for layer in self.layers for tensor in layer.outputs}.difference(self.outputs)
        return sum(tensor.size for tensor in inner) * target.element_bytes

    def weight_bytes(self, target: Target) -> int:
        weights = {tensor for layer in self.layers for tensor in layer.operands if tensor.constant is not None}
        return sum(tensor.size for tensor in weights) * target.element_bytes


@dataclass(frozen=True, eq=False)
class Partition:
    network: Network
    target: Target
    subgraphs: tuple[Subgraph, ...]
    fallbacks: Mapping[PlanLayer, Fallback]

    def device(self, layer: PlanLayer) -> str:
        return GPU if layer in self.fallbacks else DLA

    @cached_property
    def burden(self) -> float:
        """Seconds spent on the GPU and at boundaries: what planning minimises.

        Total time would be the wrong aim. The GPU is nearly always faster, and people use the DLA to keep it free.
        """
        on_gpu = sum(gpu_seconds(layer, self.target) for layer in self.fallbacks)
        return on_gpu + sum(subgraph.boundary_seconds(self.target) for subgraph in self.subgraphs)


def partition(network: Network, target: Target, *, mind_cost: bool, default_device: str = DLA) -> Partition:
    fallbacks = {
        layer: fallback
        for layer in network.layers
        if (fallback := _own_fallback(layer, network, target, default_device))
    }
    eligible = [layer for layer in network.layers if layer not in fallbacks]
    subgraphs = [
        _subgraph(piece, network) for group in _groups(eligible, network) for piece in _fitting_memory(group, target)
    ]
    ranked = sorted(subgraphs, key=lambda subgraph: -sum(map(arithmetic, subgraph.layers)))
    kept: list[Subgraph] = []
    for subgraph in sorted(ranked, key=lambda subgraph: not subgraph.pinned):
        freed = sum(gpu_seconds(layer, target) for layer in subgraph.layers)
        cost = subgraph.boundary_seconds(target)
        if mind_cost and subgraph is not ranked[0] and not subgraph.pinned and freed < cost:
            reason = (
                f"eligible, but its island of {len(subgraph.layers)} layer(s) is too small to pay for its boundaries "
                f"(an estimated {freed * 1e6:.0f} us of GPU work against {cost * 1e6:.0f} us)"
            )
            fallback = Fallback(reason, "pin it to the DLA to overrule this", follows=True)
        elif violation := next(target.within("subgraphs", len(kept) + 1), None):
            fallback = _at_fault(Violation(violation.key, violation.rule, str(len(subgraphs))))
        else:
            kept.append(subgraph)
            continue
        fallbacks.update(dict.fromkeys(subgraph.layers, fallback))
    return Partition(network, target, tuple(subgraph for subgraph in subgraphs if subgraph in kept), fallbacks)


def _at_fault(violation: Violation, *, follows: bool = False) -> Fallback:
    return Fallback(violation.reason, violation.rule.remedy, violation, follows)


def _own_fallback(layer: PlanLayer, network: Network, target: Target, default_device: str) -> Fallback | None:
    if layer.pin == GPU:
        return Fallback("pinned to the GPU")
    if layer.pin is None and default_device == GPU:
        return Fallback("the default device is the GPU", follows=True)
    free = [tensor.name for tensor in network.inputs if not tensor.static]
    if free and not all(tensor.static for tensor in (*layer.variables, *layer.outputs)):
        return _at_fault(Violation("static", target.board.rules["static"], f"not fixed: {', '.join(free)}"))
    violation = own_violation(layer, target) or neighbour_violation(layer, network, target)
    if violation is None:
        return None
    # A layer that is merely handed a tensor of the wrong kind is not where the trouble starts.
    handed = violation.key in ("rank", "type", "data_dependent") and bool(network.before(layer))
    return _at_fault(violation, follows=handed)


def connected(layers: Sequence[PlanLayer], links: Iterable[tuple[PlanLayer, PlanLayer]]) -> list[list[PlanLayer]]:
    """The groups of `layers` that `links` join, each in the order of `layers`."""
    parent = {layer: layer for layer in layers}

    def root(layer: PlanLayer) -> PlanLayer:
        while parent[layer] is not layer:
            parent[layer] = layer = parent[parent[layer]]
        return layer

    for first, second in links:
        parent[root(second)] = root(first)
    groups = defaultdict(list)
    for layer in layers:
        groups[root(layer)].append(layer)
    return list(groups.values())


def _groups(eligible: Sequence[PlanLayer], network: Network) -> list[list[PlanLayer]]:
    on_dla = set(eligible)

    def joinable(first: PlanLayer, second: PlanLayer) -> bool:
        # Below rank 4, TensorRT puts a reshape on the GPU between the two.
        return {first, second} <= on_dla and first.y.batch == second.y.batch and first.y.rank >= 4

    # A layer's stage counts the boundaries on the longest way to it, so that one stage can hold no cycle.
    stage: dict[PlanLayer, int] = {}
    for layer in network.layers:
        steps = (stage[other] + (layer in on_dla and not joinable(other, layer)) for other in network.before(layer))
        stage[layer] = max(steps, default=0)
    edges = [(other, layer) for layer in eligible for other in network.before(layer) if joinable(other, layer)]
    links = [(first, second) for first, second in edges if stage[first] == stage[second]]
    first_reader: dict[object, PlanLayer] = {}
    for layer in eligible:
        for tensor in layer.variables if layer.y.rank >= 4 else ():
            key = (network.producer.get(tensor, tensor), stage[layer], layer.y.batch)
            links.append((first_reader.setdefault(key, layer), layer))
    groups = connected(eligible, links)
    for first, second in edges:
        if stage[first] != stage[second] and _can_merge(first, second, groups, network):
            links.append((first, second))
            groups = connected(eligible, links)
    return groups


def _can_merge(first: PlanLayer, second: PlanLayer, groups: Sequence[Sequence[PlanLayer]], network: Network) -> bool:
    """Whether every way from the group of `first` to that of `second` is direct."""
    group_of = {layer: group for group in groups for layer in group}
    start, end = set(group_of[first]), set(group_of[second])
    pending = [after for layer in start for after in network.after(layer) if after not in start and after not in end]
    seen: set[PlanLayer] = set()
    while pending:
        layer = pending.pop()
        if layer in end:
            return False
        if layer not in seen:
            together = group_of.get(layer, [layer])
            seen.update(together)
            pending.extend(after for member in together for after in network.after(member))
    return start != end


def _fitting_memory(layers: Sequence[PlanLayer], target: Target) -> list[list[PlanLayer]]:
    pieces: list[list[PlanLayer]] = [[]]
    used = 0
    for layer in layers:
        if used >= LOCAL_DRAM_BYTES:
            pieces.append([])
            used = 0
        pieces[-1].append(layer)
        used += sum(tensor.size for tensor in layer.outputs) * target.element_bytes
    return pieces


def _subgraph(layers: Sequence[PlanLayer], network: Network) -> Subgraph:
    inside = set(layers)
    inputs = [tensor for layer in layers for tensor in layer.variables if network.producer.get(tensor) not in inside]
    outputs = [
        tensor
        for layer in layers
        for tensor in layer.outputs
        if tensor in network.outputs or not inside.issuperset(network.consumers[tensor])
    ]
    return Subgraph(tuple(layers), tuple(dict.fromkeys(inputs)), tuple(outputs))
