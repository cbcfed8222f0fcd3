"""The pages for an engine, a verification and a DLA plan. Each is made from the command's JSON document."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from stoker.report.page import Column, Page, Table
from stoker.runtime.host import describe_bytes

if TYPE_CHECKING:
    from stoker.report.roofline import Roofline

Document = Mapping[str, Any]

_NUMBER = Column("number", "#", "number")
_TIMES = (Column("ms", "ms", "number"), Column("share", "Share", "share"), Column("roofline", "Of roofline", "share"))
_LAYER = (
    Column("kind", "Kind"),
    Column("precision", "Precision"),
    Column("device", "Device"),
    Column("tactic", "Tactic"),
    Column("name", "Source nodes"),
    Column("bytes", "Bytes", "bytes"),
)


def _tensors(tensors: Sequence[Document]) -> str:
    return "\n".join(f"{x['name']}: {x['dtype']}[{', '.join(map(str, x['shape']))}]" for x in tensors)


def _layer_rows(target: Document) -> list[dict[str, Any]]:
    return [
        {
            **{column.key: layer.get(column.key) for column in (*_TIMES, *_LAYER)},
            "number": number,
            "device": layer.get("device", target["device"]),
            "label": layer["kind"],
            "after": layer["after"],
        }
        for number, layer in enumerate(target["layers"])
    ]


def _engine_facts(header: Document, target: Document) -> dict[str, str]:
    return {
        "Target": f"{target['device']}, {target['name']}",
        "Precision": header["precision"],
        "Layers": str(len(target["layers"])),
        "Weights": describe_bytes(target["memory"]["weights"]),
        "Inputs": _tensors(header["inputs"]),
        "Outputs": _tensors(header["outputs"]),
    }


def cliffs(target: Document) -> list[str]:
    return [f"The layer {layer['name']} {layer['cliff']}." for layer in target["layers"] if "cliff" in layer]


def engine_page(title: str, header: Document, target: Document, roofline: Roofline | None) -> Page:
    """With a roofline, the target's layers have been profiled."""
    rows, facts, notes, tables = _layer_rows(target), _engine_facts(header, target), list(header.get("notices", ())), []
    notes += cliffs(target)
    if roofline is not None:
        total = sum(row["ms"] for row in rows)
        for row, layer in zip(rows, target["layers"], strict=True):
            row.update(share=row["ms"] / total if total else None, roofline=roofline.share(layer))
        facts = {"Time, layer by layer": f"{total:.3g} ms", **facts}
        notes.append(
            f"The roofline was measured here: {roofline.operations_per_second / 1e9:.0f} GFLOP/s in a large "
            f"{roofline.precision} matmul, and {roofline.bytes_per_second / 1e9:.0f} GB/s from memory. Work is counted "
            "at the usual shapes. A layer passes 100% if it runs from the caches, in bytes, or by Winograd's method."
        )
    if header.get("timing_only"):
        notes.append("Its INT8 ranges are made up: it is fit for timing alone.")
    if auto := header.get("auto"):
        trials = [{**trial, "chosen": "chosen" * (trial == auto["chosen"])} for trial in auto["trials"]]
        columns = [Column("precision", "Precision"), Column("int8_layers", "Layers in INT8", "number")]
        columns += [Column("error", auto["metric"], "number"), Column("ms", "ms", "number"), Column("chosen", "Result")]
        tables.append(Table(f"Accuracy on {auto['held_out_samples']} held-out samples", columns, trials))
    layers = Table("Layers", [_NUMBER, *(_TIMES if roofline else ()), *_LAYER], rows)
    colours = [*(["ms"] if roofline else []), "precision", "device", "kind"]
    return Page(title, facts, layers, colours, notes, tables, [layer["live_bytes"] for layer in target["layers"]])


def verification_page(title: str, header: Document, target: Document, report: Document) -> Page:
    rows, fault = _layer_rows(target), report["fault"]
    for row, layer in zip(rows, target["layers"], strict=True):
        row["verdict"] = "first fault" if fault and fault["node"] in layer["nodes"] else ""
    outputs = [
        {**output, "run": run["label"], "passed": "ok" if output["passed"] else "FAIL"}
        for run in (*report["runs"], {"label": "all together", "outputs": report["overall"]})
        for output in run["outputs"]
    ]
    columns = [
        Column("passed", "Result"),
        Column("run", "Inputs"),
        Column("name", "Output"),
        Column("measure", "Measure"),
    ]
    columns += [Column(key, key.capitalize(), "number") for key in ("error", "limit", "cosine")]
    columns += [Column("top_1", "Top-1", "share"), Column("top_5", "Top-5", "share")]
    notes = []
    if fault:
        notes = [f"The first node to go wrong is '{fault['node']}': {fault['cause']}. {fault['detail']}", fault["cure"]]
    if boxes := report["detections"]:
        notes.append(
            f"{boxes['found']} of the reference's {boxes['reference']} boxes are found again; {boxes['new']} are new."
        )
    return Page(
        title,
        {"Against onnxruntime": "matches" if report["passed"] else "does NOT match", **_engine_facts(header, target)},
        Table("Layers", [_NUMBER, Column("verdict", "Fault"), *_LAYER], rows),
        [*(["verdict"] if fault else []), "precision", "device", "kind"],
        [*header.get("notices", ()), *notes],
        [Table("Accuracy", columns, outputs)],
    )


def dla_page(title: str, plan: Document) -> Page:
    facts = {
        "Target": f"{plan['target']}, TensorRT {plan['tensorrt']}, {plan['precision']}",
        "DLA subgraphs": str(plan["subgraphs"]),
        "Arithmetic on the DLA": f"{plan['arithmetic_on_dla']:.1%}",
    }
    notes = [*plan["warnings"], plan["notice"]]
    if estimate := plan["estimate"]:
        facts["Estimate"] = f"{estimate['plan_ms']:.3g} ms; on the GPU alone {estimate['gpu_only_ms']:.3g} ms"
        notes.append(f"The times are {estimate['basis']}.")
    subgraphs = [
        {
            **group,
            "layers": len(group["layers"]),
            "crossing": sum(x["bytes"] for x in group["inputs"] + group["outputs"]),
        }
        for group in plan["loadables"]
    ]
    sizes = {"crossing": "Crossing its boundaries", "intermediate_bytes": "Tensors", "weight_bytes": "Weights"}
    columns = [Column("name", "Subgraph"), Column("layers", "Layers", "number")]
    columns += [Column(key, label, "bytes") for key, label in sizes.items()]
    rows = [{**layer, "number": n, "label": layer["op"], "after": []} for n, layer in enumerate(plan["layers"])]
    named = {row["name"]: row for row in rows}
    for row in rows:
        for reader in row.pop("readers"):
            named[reader]["after"].append(row["number"])
    labels = {"device": "Device", "op": "Operator", "name": "Node", "reason": "Reason", "remedy": "Remedy"}
    layers = Table("Layers", [_NUMBER, *(Column(key, label) for key, label in labels.items())], rows)
    return Page(title, facts, layers, ["device"], notes, [Table("Subgraphs", columns, subgraphs)])


def trace(title: str, layers: Sequence[Document]) -> dict[str, Any]:
    """Profiled layers, end to end, in the Trace Event format."""
    events: list[dict[str, Any]] = [{"ph": "M", "pid": 1, "tid": 1, "name": "process_name", "args": {"name": title}}]
    start = 0.0
    for layer in layers:
        details = {key: layer[key] for key in ("precision", "tactic", "calls", "operations", "bytes")}
        span = {"ts": round(start, 3), "dur": round(layer["ms"] * 1e3, 3)}
        events.append(
            {"ph": "X", "pid": 1, "tid": 1, "name": layer["name"], "cat": layer["kind"], **span, "args": details}
        )
        start += span["dur"]
    return {"traceEvents": events, "displayTimeUnit": "ms"}
