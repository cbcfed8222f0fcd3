"""Writing a bundle's folder."""

from __future__ import annotations

import io
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from string import Template

import numpy as np

from stoker import runtime
from stoker.bundle.expectations import expectations
from stoker.bundle.nvinfer import running_files
from stoker.errors import UnsupportedError
from stoker.files.overwriting import RECORD, File, OutputFolder
from stoker.ir.dtypes import Array
from stoker.ir.primitives import HostCall
from stoker.onnx import reading
from stoker.onnx.writing import to_proto
from stoker.plan.graph_format import read_model
from stoker.runtime import Engine
from stoker.runtime.abi import DLA_RUN, DLA_VERDICT
from stoker.runtime.engine_file import is_same_file
from stoker.runtime.host_calls import PLUGIN_CALL
from stoker.runtime.selftest import MODEL_FILE, pack

_HERE = Path(__file__).parent
_STORED = "selftest.npz"


def write_bundle(
    engine: Engine,
    engine_path: Path,
    folder: Path,
    inputs: Mapping[str, Array] | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    input_files: Iterable[File] = (),
    source: Path | None = None,
) -> list[Path]:
    """Returns the files, the engine first. The self-test uses `inputs`, or else made-up ones of `shapes`.

    It times TensorRT on the `source` model, if that is given.
    """
    model = read_model(engine.file)
    for node in model.graph.walk():
        if isinstance(node.primitive, HostCall) and node.primitive.name == PLUGIN_CALL:
            raise UnsupportedError(
                "the engine uses a plugin, which a bundle cannot hold.\n"
                "  For a C++ plugin, write the libraries for the board: stoker sdk DIR --compiler aarch64-linux-gnu-g++"
            )
        if isinstance(node.primitive, HostCall) and node.primitive.name not in (DLA_RUN, DLA_VERDICT):
            raise UnsupportedError(
                f"the engine calls the Python function '{node.primitive.name}', which a bundle cannot hold.\n"
                "  Define that operator in terms of ONNX's own, and build again."
            )
    name, copied = f"{engine_path.stem}.engine", dict(_copied())
    if source is not None:
        original = reading.read_model(source)
        copied[MODEL_FILE] = to_proto(original).SerializeToString()
        input_files = [*input_files, *reading.model_files(original)]
    scripts = {path.stem: Template(path.read_text()) for path in sorted((_HERE / "scripts").glob("*.in"))}
    others = [*copied, *scripts, _STORED]
    names = others if is_same_file(folder / name, engine_path) else [name, *others]
    output = OutputFolder(folder, names, [engine_path, *input_files], marks=("stoker_runtime/engine.py", _STORED))
    stored, data = expectations(engine, model, inputs, shapes or {}), io.BytesIO()
    np.savez_compressed(data, **pack(stored))
    values = {
        "engine": ascii(name),
        "shapes": ascii({key: array.shape for key, array in stored.inputs.items()}),
        "targets": ", ".join(f"{target.name} ({target.device})" for target in engine.file.directory.targets),
    }
    contents = {script: template.substitute(values).encode() for script, template in scripts.items()}
    contents |= {name: engine.serialize()} if name in names else {}
    output.write({**copied, **contents, _STORED: data.getvalue()})
    return [folder / each for each in (name, *others, RECORD)]


def _copied() -> Iterator[tuple[str, bytes]]:
    source = Path(runtime.__file__).parent
    for path in sorted(source.rglob("*.py")):
        yield f"stoker_runtime/{path.relative_to(source)}", path.read_bytes()
    yield from running_files().items()
