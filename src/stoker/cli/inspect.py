"""`stoker inspect`: what is in an engine, and where its time goes."""

from __future__ import annotations

import json
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

import stoker
from stoker.cli import options
from stoker.cli.console import say, say_json, say_table
from stoker.cli.engines import target_of
from stoker.cli.groups import takes_pictures
from stoker.cli.inputs import gather_inputs, input_files
from stoker.cli.saving import check_writable, save_text
from stoker.files.fitting import Fitting
from stoker.report import pages
from stoker.report.page import render
from stoker.runtime.engine_file import EngineFile
from stoker.runtime.host import describe_bytes


@takes_pictures
def inspect(
    path: Annotated[str, typer.Argument(metavar="ENGINE", help="An engine file.")],
    fitting: Fitting,
    profile: Annotated[bool, typer.Option("--profile", help="Run the engine, and time each layer.")] = False,
    html: options.Html = None,
    trace: Annotated[Path | None, typer.Option(metavar="FILE", help="Profile, and write a trace for Perfetto.")] = None,
    inputs: options.Inputs = None,
    shape: options.Shapes = None,
    device: options.Device = "auto",
    threads: options.Threads = None,
    verbose: options.Verbose = False,
    as_json: options.Json = False,
) -> None:
    """Show an engine's header, its fused layers with their source nodes and tactics, and its memory.

    Example: stoker inspect model.engine --profile --html report.html
    """
    check_writable([("--html", html), ("--trace", trace)], [path, *input_files(inputs)])
    engine = None
    if profile or trace:
        engine = stoker.load(path, device=device, threads=threads)
        times = engine.profile(gather_inputs(engine, inputs, options.parse_shapes(shape), fitting))
        header, shown = engine.header, target_of(engine)
        for layer, time in zip(engine.layers, times, strict=True):
            layer.update(ms=time.seconds * 1e3, calls=time.calls)
    else:
        header = EngineFile(path).header
        shown = header["targets"][0]
    if trace is not None:
        save_text(trace, json.dumps(pages.trace(Path(path).name, shown["layers"])))
    if html is not None:
        from stoker.report import roofline  # It builds engines, and so loads the compiler.

        ceilings = None if engine is None else roofline.measure(engine)
        save_text(html, render(pages.engine_page(Path(path).name, header, shown, ceilings)))
    if as_json:
        say_json({**header, "layers": shown["layers"]})
        return
    _say_header(path, header)
    for target in header["targets"]:
        memory = ", ".join(f"{kind} {describe_bytes(count)}" for kind, count in target["memory"].items())
        say(f"\nTarget {target['name']}: {target['device']}, {target['architecture']}, {len(target['layers'])} layers")
        say(f"  Memory at the usual shapes: {memory}\n")
        _say_layers(target["layers"])
        for cliff in pages.cliffs(target):
            say(f"\n  {cliff}")


def _say_header(path: str, header: Mapping[str, Any]) -> None:
    say(f"{path}: format {header['format']}, built by Stoker {header['stoker']} in {header['precision']}")
    for side in ("input", "output"):
        for tensor in header[f"{side}s"]:
            say(f"  {side} {tensor['name']}: {tensor['dtype']}[{', '.join(map(str, tensor['shape']))}]")
    for number, profile in enumerate(header["profiles"]):
        for name, shapes in profile.items():
            say(f"  profile {number}, {name}: {' / '.join('x'.join(map(str, shape)) for shape in shapes)}")
    if frames := header.get("frames"):
        own = ", ".join(f"{key} {x}" for key, x in frames["fitting"].items() if x not in ([], getattr(Fitting(), key)))
        say(f"  takes {frames['format']} frames for '{header['picture']['name']}'{': ' * bool(own)}{own}")
    if detect := header.get("detect"):
        limits = ", ".join(f"{key} {x}" for key, x in detect.items() if key != "head" and x is not False)
        say(f"  detects with the head {detect['head']['name']}: {limits}")
    for key, text in [*header.get("metadata", {}).items(), ("(labels)", ", ".join(header.get("labels", ())))]:
        if text:
            say(f"  metadata {key}: {textwrap.shorten(text, 100, placeholder=' ...')}")
    for node, pins in header.get("pins", {}).items():
        say(f"  pinned {node}: {', '.join(f'{kind} {word}' for kind, word in pins.items())}")
    for notice in header.get("notices", ()):
        say(f"  {notice}")
    if header.get("timing_only"):
        say("  Its INT8 ranges are made up: it is fit for timing alone.")
    if auto := header.get("auto"):
        say(f"  auto: {auto['metric']} on {auto['held_out_samples']} held-out samples, at most {auto['tolerance']:g}")
        for trial in auto["trials"]:
            error = "NaN" if trial["error"] is None else f"{trial['error']:.3g}"
            notes = (f", {trial['ms']:.3g} ms" if "ms" in trial else "") + (" (chosen)" * (trial == auto["chosen"]))
            if boxes := trial.get("detections"):
                notes = f" ({boxes['found']} of {boxes['reference']} found again, {boxes['new']} new){notes}"
            say(f"    {trial['precision']} with {trial['int8_layers']} layers in INT8: error {error}{notes}")


def _say_layers(layers: Sequence[Mapping[str, Any]]) -> None:
    header = ["Kind", "Precision", "Tactic", "Source nodes"]
    rows = [[layer["kind"], layer["precision"], layer["tactic"], layer["name"]] for layer in layers]
    total = sum(layer.get("ms", 0.0) for layer in layers)
    if not total:
        say_table(header, rows)
        return
    timed = [
        [f"{layer['ms']:.4f}", f"{layer['ms'] / total:.1%}", *row] for layer, row in zip(layers, rows, strict=True)
    ]
    say_table(["ms", "Share", *header], timed, right=2)
    say(f"\n  {total:.3f} ms in all. Layers are timed one by one, so a whole run is faster than their sum.")
