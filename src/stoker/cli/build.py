"""`stoker build`: build an engine and save it."""

from __future__ import annotations

from itertools import chain
from pathlib import Path
from typing import Annotated, Any

import typer

from stoker.cli import options
from stoker.cli.console import say, say_json
from stoker.cli.engines import build_engine, files_of
from stoker.cli.groups import builds
from stoker.cli.saving import check_writable
from stoker.compiler.board_memory import board_memory
from stoker.runtime.host import describe_bytes


@builds
def build(
    model: options.Model,
    settings: dict[str, Any],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="ENGINE", help="Default: the model's name, with .engine.")
    ] = None,
    target: Annotated[
        list[str] | None, typer.Option(help="Build for jetson-orin, aarch64, x86-64-v3, sm_80 or the like. Repeatable.")
    ] = None,
    dla_core: Annotated[
        int | None, typer.Option(min=0, metavar="N", help="With --dla and --target, the core to use. Default: 0.")
    ] = None,
    save_quantized: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also save the quantised model, as standard ONNX.")
    ] = None,
    tolerance: Annotated[
        float | None, typer.Option(min=0, help="For --precision auto: the largest relative L2 error. Default: 0.1.")
    ] = None,
    refit: Annotated[
        Path | None, typer.Option(metavar="ENGINE", help="Use the code of this engine, which has other weights.")
    ] = None,
    verbose: options.Verbose = False,
    as_json: options.Json = False,
) -> None:
    """Build an engine from a model, and save it.

    Example: stoker build model.onnx -o model.engine --precision fp16
    """
    path = output or Path(f"{Path(model).stem}.engine")
    check_writable([("--save-quantized", save_quantized), ("-o", path)], chain(files_of(model), [refit]), settings)
    engine = build_engine(
        model,
        **settings,
        target=target,
        dla_core=dla_core,
        save_quantized=save_quantized,
        tolerance=tolerance,
        refit=refit,
    )
    engine.save(path)
    size, boards = engine.file.size, board_memory(engine)
    if as_json:
        needs = {"board_memory": [{**vars(each), "needs": each.needs} for each in boards]} if boards else {}
        say_json({"engine": str(path), "bytes": size, "device": engine.device, "layers": len(engine.layers), **needs})
    else:
        say("\n".join([f"Saved {path} ({describe_bytes(size)}).", *map(str, boards)]))
