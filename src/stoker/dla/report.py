"""A plan as a JSON document, and as text for people."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from stoker.dla.cost import KERNEL_LAUNCH_SECONDS, SUBMISSION_SECONDS, arithmetic, dla_seconds, gpu_seconds
from stoker.dla.network import DLA, GPU, PlanTensor
from stoker.dla.partition import Subgraph
from stoker.dla.planning import Placement, Plan
from stoker.dla.rules import GLOBAL_DRAM_BYTES, LOCAL_DRAM_BYTES, MANAGED_SRAM_BYTES
from stoker.dla.scales import kept_in_fp16, runs_in_int8

NOTICE = (
    "Predicted from TensorRT's published rules. Nothing was run on a DLA, and the DLA's compiler may still refuse "
    "a layer."
)
_ESTIMATE_BASIS = (
    f"an estimate from published rates, with {KERNEL_LAUNCH_SECONDS * 1e6:.0f} us a GPU kernel and "
    f"{SUBMISSION_SECONDS * 1e6:.0f} us a subgraph assumed; not measured"
)
_NAMES_SHOWN = 4


def to_json(plan: Plan) -> dict[str, Any]:
    placed, board, precisions = plan.partition, plan.target.board, _precisions(plan)
    return {
        "warnings": list(_warnings(plan)),
        "notice": NOTICE,
        "target": board.name,
        "tensorrt": board.tensorrt,
        "precision": plan.target.precision,
        "rewrite": plan.rewriting,
        "subgraphs": len(placed.subgraphs),
        "loadables": [_loadable(subgraph, plan) for subgraph in placed.subgraphs],
        "pools": {"managed_sram": MANAGED_SRAM_BYTES, "local_dram": LOCAL_DRAM_BYTES, "global_dram": GLOBAL_DRAM_BYTES},
        "arithmetic_on_dla": _share_on_dla(plan),
        "estimate": _estimate(plan),
        "layers": [_layer(placement) | precisions.get(placement.name, {}) for placement in plan.layers],
        "added_gpu_layers": [layer.name for layer in placed.fallbacks if layer.adapter],
    }


def _precisions(plan: Plan) -> dict[str, dict[str, str]]:
    """Once an INT8 plan has scales: what each node runs in, and why if that is for the sake of accuracy."""
    found: dict[str, dict[str, str]] = {}
    if plan.scales is not None:
        for layer in plan.partition.network.layers:
            entry = found.setdefault(layer.source, {"precision": "int8"})
            if not runs_in_int8(layer, plan.scales.ranges):
                entry["precision"] = "fp16"
            if reason := kept_in_fp16(layer, plan.scales):
                entry["kept_in_fp16"] = reason
    return found


def _warnings(plan: Plan) -> Iterator[str]:
    for tensor in plan.partition.network.inputs:
        if not tensor.static:
            pattern = "x".join("N" if size is None else str(size) for size in tensor.sizes or (None,))
            yield (
                f"Dynamic shapes: input '{tensor.name}' has no fixed size, and the DLA takes only static shapes. "
                f"Fix it with --shape {tensor.name}={pattern}, with a size for each N."
            )
    board, opset = plan.target.board, plan.partition.network.opset
    if opset > board.opset:
        yield f"TensorRT {board.tensorrt} reads opsets up to {board.opset}, not {opset}; --export converts the model."
    for subgraph in plan.partition.subgraphs:
        if (weights := subgraph.weight_bytes(plan.target)) > GLOBAL_DRAM_BYTES:
            yield (
                f"The weights of {subgraph.name} take {_size(weights)}, more than the global DRAM pool's default of "
                f"{_size(GLOBAL_DRAM_BYTES)}. Raise it with --memPoolSize=dlaGlobalDRAM."
            )


def _layer(placement: Placement) -> dict[str, Any]:
    entry: dict[str, Any] = {key: getattr(placement, key) for key in ("name", "op", "device", "reason")}
    entry["readers"] = list(placement.readers)
    if placement.rewrites:
        entry["rewrites"] = list(placement.rewrites)
    if fallback := placement.fallback:
        entry |= {"remedy": fallback.remedy, "follows": fallback.follows}
        if violation := fallback.violation:
            entry |= {"rule": violation.key, "source": violation.rule.source, "confirmed": violation.rule.confirmed}
    return entry


def _loadable(subgraph: Subgraph, plan: Plan) -> dict[str, Any]:
    def crossing(tensors: tuple[PlanTensor, ...]) -> list[dict[str, Any]]:
        return [
            {"name": tensor.name, "shape": list(tensor.shape), "bytes": tensor.size * plan.target.element_bytes}
            for tensor in tensors
        ]

    return {
        "name": subgraph.name,
        "layers": [layer.name for layer in subgraph.layers],
        "inputs": crossing(subgraph.inputs),
        "outputs": crossing(subgraph.outputs),
        "intermediate_bytes": subgraph.intermediate_bytes(plan.target),
        "weight_bytes": subgraph.weight_bytes(plan.target),
    }


def _share_on_dla(plan: Plan) -> float:
    placed = plan.partition
    on_dla = sum(arithmetic(layer) for subgraph in placed.subgraphs for layer in subgraph.layers)
    return on_dla / max(1, sum(map(arithmetic, placed.network.layers)))


def _estimate(plan: Plan) -> dict[str, Any] | None:
    placed, target = plan.partition, plan.target
    if not all(tensor.static for tensor in placed.network.inputs):
        return None
    planned, halves = placed.burden, replace(target, precision="fp16")
    for layer in (layer for group in placed.subgraphs for layer in group.layers):
        planned += dla_seconds(layer, halves if plan.scales and not runs_in_int8(layer, plan.scales.ranges) else target)
    gpu_only = sum(gpu_seconds(layer, target) for layer in placed.network.layers if not layer.adapter)
    return {
        "basis": _ESTIMATE_BASIS,
        "plan_ms": planned * 1e3,
        "gpu_only_ms": gpu_only * 1e3,
        "slower_than_gpu": bool(placed.subgraphs) and planned > gpu_only,
    }


def _size(count: int) -> str:
    for unit, name in ((1 << 30, "GiB"), (1 << 20, "MiB"), (1 << 10, "KiB")):
        if count >= unit:
            return f"{count / unit:.4g} {name}"
    return f"{count} B"


def _some(names: list[str], verbose: bool) -> str:
    shown = names if verbose else names[:_NAMES_SHOWN]
    return ", ".join(shown) + (f" and {len(names) - len(shown)} more" if len(shown) < len(names) else "")


def to_text(plan: Plan, *, verbose: bool = False) -> str:
    document = to_json(plan)
    devices = Counter(placement.device for placement in plan.layers)
    summary = [
        f"{document['target']}, TensorRT {document['tensorrt']}, {document['precision']}: "
        f"{document['subgraphs']} DLA subgraph(s), with {document['arithmetic_on_dla']:.1%} of the arithmetic; "
        f"{devices[DLA]} layers on the DLA and {devices[GPU]} on the GPU.",
        NOTICE,
    ]
    sections = [
        document["warnings"],
        summary,
        list(_causes(document, verbose)),
        list(_halves(document, verbose)),
        list(_rewrites(plan, verbose)),
        list(_subgraphs(document)),
        list(_times(document)),
        [f"{row.device}  {row.name} ({row.op}): {row.reason}" for row in plan.layers if verbose],
    ]
    return "\n\n".join("\n".join(lines) for lines in sections if lines)


def _causes(document: dict[str, Any], verbose: bool) -> Iterator[str]:
    causes, followers = defaultdict(list), []
    for layer in document["layers"]:
        if layer.get("follows"):
            followers.append(layer["name"])
        elif "remedy" in layer:
            causes[layer["reason"], layer["remedy"], layer.get("source")].append(f"{layer['name']} ({layer['op']})")
    if causes or followers or document["added_gpu_layers"]:
        yield "On the GPU"
    for (reason, remedy, source), names in causes.items():
        yield f"  {_some(names, verbose)}"
        yield f"    Why: {reason}" + (f" [{source}]" if source else "")
        if remedy:
            yield f"    Remedy: {remedy}"
    if followers:
        hint = "" if verbose else " (--verbose gives each one's reason)"
        yield f"  {len(followers)} layer(s) that only follow others there: {_some(followers, verbose)}{hint}"
    if added := document["added_gpu_layers"]:
        yield f"  {len(added)} layer(s) added at the edges of rewritten sections: {_some(added, verbose)}"


def _halves(document: dict[str, Any], verbose: bool) -> Iterator[str]:
    kept = defaultdict(list)
    for layer in document["layers"]:
        if "kept_in_fp16" in layer:
            kept[layer["kept_in_fp16"]].append(f"{layer['name']} ({layer['op']})")
    if kept:
        yield "Kept in FP16"
    for reason, names in kept.items():
        yield f"  {_some(names, verbose)}"
        yield f"    Why: {reason}"


def _rewrites(plan: Plan, verbose: bool) -> Iterator[str]:
    applied = defaultdict(list)
    for placement in plan.layers:
        for name in placement.rewrites:
            applied[name].append(placement.name)
    if applied:
        yield "Rewrites, each checked numerically (they take effect in the model that --export writes)"
    for name, layers in applied.items():
        yield f"  {name}: {_some(layers, verbose)}"


def _subgraphs(document: dict[str, Any]) -> Iterator[str]:
    pools = document["pools"]
    for number, loadable in enumerate(document["loadables"], 1):
        yield f"Subgraph {number}: {loadable['name']}, {len(loadable['layers'])} layer(s)"
        for side, label in (("inputs", "in "), ("outputs", "out")):
            for tensor in loadable[side]:
                yield f"  boundary {label} {tensor['name']} {tensor['shape']}, {_size(tensor['bytes'])}"
        yield (
            f"  memory: tensors at most {_size(loadable['intermediate_bytes'])} of the local DRAM pool's "
            f"{_size(pools['local_dram'])}; weights {_size(loadable['weight_bytes'])} of the global DRAM pool's "
            f"{_size(pools['global_dram'])}; scratch beyond {_size(pools['managed_sram'])} of SRAM spills to DRAM"
        )


def _times(document: dict[str, Any]) -> Iterator[str]:
    estimate = document["estimate"]
    if estimate is None:
        return
    yield f"Estimate: {estimate['plan_ms']:.3g} ms with this plan, {estimate['gpu_only_ms']:.3g} ms on the GPU alone."
    yield f"  This is {estimate['basis']}."
    if estimate["slower_than_gpu"]:
        hint = " INT8 is much faster than FP16 on the DLA." if document["precision"] == "fp16" else ""
        yield f"  The DLA will be slower than the GPU; what it gains is a free GPU and less power.{hint}"
