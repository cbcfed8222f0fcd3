"""`stoker bundle`: an engine, with all that it needs on a board."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from stoker.cli import options
from stoker.cli.console import note, say, say_json
from stoker.cli.groups import takes_pictures
from stoker.cli.inputs import gather_inputs, input_files
from stoker.files.fitting import Fitting
from stoker.runtime import Engine, Settings
from stoker.runtime.engine_file import EngineFile
from stoker.runtime.host import describe_bytes

_UNTRIED = "Stoker has never run on a real Jetson board: its aarch64 code is tested under emulation only."


@takes_pictures
def bundle(
    path: Annotated[Path, typer.Argument(metavar="ENGINE", help="An engine, from `stoker build`.")],
    fitting: Fitting,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="DIR", help="Default: the engine's name, with -bundle.")
    ] = None,
    input: options.Inputs = None,
    shape: options.Shapes = None,
    onnx: Annotated[
        Path | None, typer.Option(metavar="MODEL", help="Add the model, so that the self-test can time TensorRT on it.")
    ] = None,
    verbose: options.Verbose = False,
    as_json: options.Json = False,
) -> None:
    """Write a folder that runs an engine from Python 3.6 or C, with a self-test. --input and --shape are for that.

    Example: stoker bundle model.engine -o for-the-board
    """
    from stoker.bundle.writing import write_bundle  # Most commands start without the compiler's packages.
    from stoker.compiler.regeneration import with_current_abi

    engine, folder = Engine(with_current_abi(EngineFile(path)), Settings()), output or Path(f"{path.stem}-bundle")
    shapes = options.parse_shapes(shape)
    if any(extents and isinstance(extents[0], tuple) for extents in shapes.values()):
        raise typer.BadParameter("the self-test takes one shape for an input, not a range.", param_hint="--shape")
    inputs = gather_inputs(engine, input, shapes, fitting) if input else None
    engine_path, *others = write_bundle(engine, path, folder, inputs, shapes, input_files(input), onnx)
    size, targets = sum(file.stat().st_size for file in others), engine.file.directory.targets
    if any(target.machine == "aarch64" for target in targets):
        note(_UNTRIED)
    if as_json:
        listed = [{"name": target.name, "device": target.device} for target in targets]
        say_json({"folder": str(folder), "engine": str(engine_path), "other_bytes": size, "targets": listed})
    else:
        say(f"Wrote {engine_path}, and {describe_bytes(size)} beside it.")
        say("Copy the folder to the other machine, and run there: python3 selftest.py")
