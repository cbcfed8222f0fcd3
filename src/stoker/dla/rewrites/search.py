"""Choosing the rewrites that improve the plan.

One rewrite rarely pays alone: a lifted layer gains only once its neighbours are lifted too. So all are applied at
first, and then taken back for as long as the plan is no worse without them.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from stoker.dla.eligibility import Target, own_violation
from stoker.dla.network import DLA, GPU, Network, PlanLayer, live_layers
from stoker.dla.partition import Partition, connected, partition
from stoker.dla.rewrites.adapters import cancel_adapters
from stoker.dla.rewrites.checking import agrees
from stoker.dla.rewrites.draft import REWRITES, Draft

_DEEPEST_NESTING = 4
# Taking back one repair costs a whole partition, so large models are pruned only by groups.
_MOST_SINGLE_TRIALS = 64


@dataclass(frozen=True, eq=False)
class Repair:
    """Layers, all eligible but for adapters, that compute what `original` does, and the rewrites that made them."""

    original: PlanLayer
    layers: tuple[PlanLayer, ...]
    rewrites: tuple[str, ...]


def improve(network: Network, target: Target, default_device: str) -> tuple[Partition, list[Repair]]:
    def plan(repairs: Sequence[Repair]) -> Partition:
        return partition(apply_repairs(network, repairs), target, mind_cost=True, default_device=default_device)

    wanted = [layer for layer in network.layers if (layer.pin or default_device) != GPU]
    candidates = [repair for layer in wanted if (repair := find_repair(layer, network, target))]
    while True:
        best, repairs = _prune(candidates, network, plan)
        wrong = [repair for repair in repairs if not agrees(repair.original, repair.layers, network)]
        if not wrong:
            return best, repairs
        candidates = [repair for repair in repairs if repair not in wrong]


def apply_repairs(network: Network, repairs: Sequence[Repair]) -> Network:
    replacements = {repair.original: repair.layers for repair in repairs}
    layers = tuple(new for layer in network.layers for new in replacements.get(layer, (layer,)))
    return cancel_adapters(replace(network, layers=layers))


def find_repair(layer: PlanLayer, network: Network, target: Target, depth: int = 0) -> Repair | None:
    """The first rewrite of `layer` whose layers are all eligible, or can be repaired in turn."""
    for name, drafted in _drafts(layer, network, target):
        layers, names = [], [name]
        for new in drafted:
            if new.adapter or own_violation(new, target) is None:
                layers.append(new)
            elif depth < _DEEPEST_NESTING and (inner := find_repair(new, network, target, depth + 1)):
                layers.extend(inner.layers)
                names.extend(inner.rewrites)
            else:
                break
        else:
            return Repair(layer, tuple(layers), tuple(dict.fromkeys(names)))
    return None


def _drafts(layer: PlanLayer, network: Network, target: Target) -> Iterator[tuple[str, tuple[PlanLayer, ...]]]:
    outputs = [tensor for tensor in layer.outputs if tensor.name]
    if not all(tensor.static and tensor.size for tensor in (*layer.variables, *outputs)):
        return
    fault = violation.key if (violation := own_violation(layer, target)) else None
    for rewrite in REWRITES:
        if (rewrite.ops and layer.op not in rewrite.ops) or (rewrite.faults and fault not in rewrite.faults):
            continue
        draft = Draft(layer, network, target)
        result = rewrite.function(layer, draft)
        if result is None:
            continue
        results = result if isinstance(result, Sequence) else [result]
        # A rewrite cannot mend the likes of `ceil_mode`, and shows it by a result of another size.
        sizes = [tensor.size for tensor, old in zip(results, layer.outputs, strict=False) if old.name]
        if sizes == [tensor.size for tensor in outputs]:
            yield rewrite.name, live_layers(draft.finish(results), outputs)


def _prune(
    repairs: list[Repair], network: Network, plan: Callable[[Sequence[Repair]], Partition]
) -> tuple[Partition, list[Repair]]:
    best = plan(repairs)
    repairs, best = _without_stranded(repairs, best, plan)
    by_layer = {repair.original: repair for repair in repairs}
    links = [(other, layer) for layer in by_layer for other in network.before(layer) if other in by_layer]
    groups = [[by_layer[layer] for layer in group] for group in connected(list(by_layer), links)]
    trials = [repairs, *(group for group in groups if len(group) > 1)]
    if len(repairs) <= _MOST_SINGLE_TRIALS:
        trials += [[repair] for repair in reversed(repairs)]
    for trial in trials:
        fewer = [repair for repair in repairs if repair not in trial or repair.original.pin == DLA]
        if len(fewer) < len(repairs) and _no_worse(attempt := plan(fewer), best):
            repairs, best = fewer, attempt
    repairs, best = _without_stranded(repairs, best, plan)
    return best, repairs


def _no_worse(attempt: Partition, best: Partition) -> bool:
    # The first subgraph is what the user asked for, so its submission is never held against it.
    if not attempt.subgraphs:
        return not best.subgraphs
    return attempt.burden <= best.burden * (1 + 1e-9)


def _without_stranded(
    repairs: list[Repair], best: Partition, plan: Callable[[Sequence[Repair]], Partition]
) -> tuple[list[Repair], Partition]:
    """Takes back the repairs whose layers ended on the GPU all the same."""
    while True:
        placed = {layer.source for subgraph in best.subgraphs for layer in subgraph.layers if not layer.adapter}
        useful = [repair for repair in repairs if repair.original.source in placed]
        if len(useful) == len(repairs):
            return repairs, best
        repairs, best = useful, plan(useful)
