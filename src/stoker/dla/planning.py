"""The plan: where each node of the user's model runs, and why."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from stoker.dla.boards import check_precision, find_board
from stoker.dla.eligibility import Target, own_violation
from stoker.dla.network import DLA, GPU, PlanLayer
from stoker.dla.partition import Fallback, Partition, partition
from stoker.dla.rewrites import Repair, improve
from stoker.dla.scales import Scales, conformed, without_quantization
from stoker.dla.source import SourceNode, read_network
from stoker.onnx.reading import ModelSource, model_files, read_model


@dataclass(frozen=True)
class Placement:
    """One node of the user's model. `fallback` is set when it has layers on the GPU; `rewrites` were applied to it."""

    name: str
    op: str
    device: str
    reason: str
    fallback: Fallback | None = None
    rewrites: tuple[str, ...] = ()
    readers: tuple[str, ...] = ()


@dataclass(frozen=True)
class Plan:
    """`layers` speaks of the user's model, and `partition` of the rewritten one."""

    layers: tuple[Placement, ...]
    partition: Partition
    rewriting: bool
    sources: tuple[Path, ...] = ()
    """The model's files, which an export must not overwrite."""
    scales: Scales | None = None
    """For INT8, once the ranges of tensors are known."""

    @property
    def target(self) -> Target:
        return self.partition.target

    def with_ranges(self, ranges: Mapping[str, float]) -> "Plan":
        """The plan for these largest magnitudes of tensors, which decide the layers that must run in FP16."""
        return replace(self, scales=conformed(self.partition, ranges))


def plan(
    model: ModelSource,
    *,
    target: str = "jetson-orin",
    precision: str = "fp16",
    tensorrt: str | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    devices: Mapping[str, str] | None = None,
    default_device: str = DLA,
    rewrite: bool = True,
) -> Plan:
    """Places each layer of `model` on the DLA or the GPU, assuming GPU fallback. The model is left unchanged.

    `shapes` fixes the sizes of inputs. `devices` pins layers, by name or by a pattern such as `/head/*`, to "DLA" or
    "GPU". Without `rewrite` the plan predicts TensorRT: every eligible layer is on the DLA, whatever it costs.
    """
    chosen = Target(find_board(target, tensorrt), precision)
    check_precision(precision)
    source = read_model(model)
    network, nodes = read_network(source, shapes or {}, devices or {})
    if precision == "int8" and rewrite:
        network = without_quantization(network)
    if rewrite:
        placed, repairs = improve(network, chosen, default_device)
    else:
        placed, repairs = partition(network, chosen, mind_cost=False, default_device=default_device), []
    made = Plan(_placements(nodes, placed, repairs), placed, rewrite, tuple(model_files(source)))
    return made.with_ranges(network.ranges) if network.ranges else made


def _placements(nodes: Sequence[SourceNode], placed: Partition, repairs: Sequence[Repair]) -> tuple[Placement, ...]:
    layers_of = defaultdict(list)
    for layer in placed.network.layers:
        if not layer.adapter:
            layers_of[layer.source].append(layer)
    repair_of = {repair.original.source: repair for repair in repairs}
    found: dict[str, Placement] = {}
    for node in reversed(nodes):
        if node.name in layers_of:
            found[node.name] = _placement(node, layers_of[node.name], placed, repair_of.get(node.name))
            continue
        # A node that leaves no layer behind is shown with its readers.
        readers = {found[reader].device for reader in node.readers}
        reason = "folded into a constant at build time" if node.folded else "merged into the layers that read it"
        if node.op in ("QuantizeLinear", "DequantizeLinear") and not node.folded:
            reason = "removed: the DLA takes its scale from the calibration cache"
        elif not readers and not node.folded:
            reason = "removed, since no output depends on it"
        found[node.name] = Placement(node.name, node.op, DLA if readers == {DLA} else GPU, reason)
    return tuple(replace(found[node.name], readers=node.readers) for node in nodes)


def _placement(node: SourceNode, layers: Sequence[PlanLayer], placed: Partition, repair: Repair | None) -> Placement:
    rewrites = repair.rewrites if repair else ()
    fallback = next((placed.fallbacks[layer] for layer in layers if layer in placed.fallbacks), None)
    if fallback:
        return Placement(node.name, node.op, GPU, fallback.reason, fallback, rewrites)
    if repair is None:
        return Placement(node.name, node.op, DLA, "probably supported" if _doubtful(layers) else "supported")
    violation = own_violation(repair.original, placed.target)
    cause = f", because {violation.reason}" if violation else ""
    return Placement(node.name, node.op, DLA, f"rewritten ({', '.join(rewrites)}){cause}", rewrites=rewrites)


def _doubtful(layers: Sequence[PlanLayer]) -> bool:
    """Whether acceptance itself rests on an unconfirmed rule: those on shuffles, reductions and broadcasting."""
    return any(
        layer.op in ("Reshape", "Transpose", "ReduceMax") or len({tensor.shape for tensor in layer.variables}) > 1
        for layer in layers
        if layer.op != "Concat"
    )
