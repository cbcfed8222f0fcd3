"""Writing an engine file: the portable graph, and a plan with its kernels for each target."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from stoker.ir.graph import Graph, Model
from stoker.ir.primitives import HostCall
from stoker.loops.kernels import Target
from stoker.loops.scalars import Fault
from stoker.loops.steps import Program
from stoker.native import compile_object
from stoker.plan.branches import find_branches
from stoker.plan.describing import describe_layers, describe_tensor, tensor_info
from stoker.plan.dumping import dump_kernels
from stoker.plan.emitting import Ledger
from stoker.plan.fetched_sizes import FetchedSizes
from stoker.plan.graph_format import encode_constants, encode_model
from stoker.plan.launches import KernelTable
from stoker.plan.lifetimes import launches_of
from stoker.plan.resident_sizes import ResidentSizes
from stoker.plan.run import Run
from stoker.plan.setup import write_setup
from stoker.plan.shapes import Shapes
from stoker.plan.support import support_object
from stoker.plan.weights import WeightStore
from stoker.runtime import abi, tables
from stoker.runtime.engine_file import FORMAT_VERSION, EngineFile, frame_sections
from stoker.runtime.host import address_of
from stoker.runtime.version import __version__
from stoker.targets.cpu.pool import pool_object
from stoker.targets.cpu.target import CpuTarget

_LARGEST_KEPT_IN_MEMORY = 32 << 20
# Where /proc/cpuinfo's name for a feature is not LLVM's.
_LINUX_NAMES = {
    "avx512bf16": "avx512_bf16",
    "avx512vnni": "avx512_vnni",
    "avxvnni": "avx_vnni",
    "bmi": "bmi1",
    "dotprod": "asimddp",
    "fullfp16": "asimdhp",
    "lse": "atomics",
    "neon": "asimd",
    "sse3": "pni",
    "sse4.1": "sse4_1",
    "sse4.2": "sse4_2",
}


@dataclass(frozen=True)
class TargetBuild:
    """`target` compiles the layers, and `host` what prepares the weights. `name` defaults to the architecture."""

    program: Program
    target: Target
    host: CpuTarget
    name: str = ""
    has_branches: bool = True
    dump_folder: Path | None = None
    compiling: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext
    """What to enter while its kernels are compiled."""


@dataclass(frozen=True)
class MachineCode:
    """All of an engine that is left when its model is taken out. `fit` says which models it serves, if not one alone.

    `constants` are the code's own, and follow the model's in the weights section.
    """

    fit: str | None
    targets: Sequence[tables.Target]
    descriptions: Sequence[Mapping[str, Any]]
    constants: bytes = b""

    @classmethod
    def of(cls, file: EngineFile) -> MachineCode | None:
        match file.header.get("refit"):
            case {"fit": str(fit), "offset": int(offset), "bytes": int(count)} if 0 <= count <= file.weight_bytes:
                constants = np.empty(count, np.uint8)
                file.read_weights(address_of(constants), offset, count)
                return cls(fit, file.directory.targets, file.header["targets"], constants.tobytes())
        return None

    def to_bytes(self) -> bytes:
        """An engine file with no graph."""
        header = {"refit": {"fit": self.fit, "offset": 0, "bytes": len(self.constants)}, "targets": self.descriptions}
        directory = tables.encode_directory(tables.Directory((), (), (), tuple(self.targets)))
        return b"".join(
            frame_sections(json.dumps(header).encode(), b"", directory, len(self.constants), [self.constants])
        )


@dataclass(frozen=True)
class Contents:
    """All of an engine but its code. `places` tells where the constants lie that were folded for a target."""

    graph: bytes
    places: bytes
    store: WeightStore
    attachments: Mapping[str, tuple[int, int]]

    @classmethod
    def of(cls, model: Model, scheduled: Sequence[Graph] = ()) -> Contents:
        store = WeightStore()
        return cls(encode_model(model, store), encode_constants(scheduled, store), store, _attachments(model, store))


def write_engine(
    model: Model | Contents, builds: Sequence[TargetBuild], header: Mapping[str, Any], fit: str | None = None
) -> EngineFile:
    """`header` adds to the file's own. Its "profiles" are a list of `{input: [min, opt, max]}`."""
    contents = model if isinstance(model, Contents) else Contents.of(model)
    model_bytes, state = contents.store.size, header.get("state")
    targets, descriptions = zip(*(_write_target(build, contents.store, state) for build in builds), strict=True)
    return _framed(contents, builds[0].program, MachineCode(fit, targets, descriptions), header, model_bytes)


def write_refitted(contents: Contents, program: Program, code: MachineCode, header: Mapping[str, Any]) -> EngineFile:
    return _framed(contents, program, code, header, contents.store.size)


def _framed(
    contents: Contents, program: Program, code: MachineCode, header: Mapping[str, Any], model_bytes: int
) -> EngineFile:
    graph, store, state = contents.graph, contents.store, header.get("state")
    targets, size = tuple(code.targets), store.size + len(code.constants)
    inputs, outputs = (tuple(map(tensor_info, side)) for side in (program.inputs, program.outputs))
    profiles = header.get("profiles", [])
    described = {
        "format": FORMAT_VERSION,
        "stoker": __version__,
        "inputs": list(map(describe_tensor, inputs)),
        "outputs": list(map(describe_tensor, outputs)),
        "profiles": profiles,
        **header,
        **({"attachments": contents.attachments} if contents.attachments else {}),
        "weight_bytes": size,
        "refit": code.fit and {"fit": code.fit, "offset": model_bytes, "bytes": size - model_bytes},
        "targets": code.descriptions,
    }
    metadata, labels = tuple(header.get("metadata", {}).items()), tuple(header.get("labels", ()))
    links, capacity = (tuple(tables.Link(*each) for each in state["links"]), state["capacity"]) if state else ((), 0)
    directory = tables.encode_directory(
        tables.Directory(inputs, outputs, tuple(profiles), targets, metadata, labels, links, capacity)
    )
    sections = json.dumps(described).encode(), graph, directory, size
    if size > _LARGEST_KEPT_IN_MEMORY:
        # In a nameless file, the weights are not in memory once more. Without room for it they have to be.
        with contextlib.suppress(OSError), contextlib.ExitStack() as cleanup:
            file = cleanup.enter_context(tempfile.TemporaryFile())
            file.writelines(frame_sections(*sections, chain(store.pieces(), [code.constants])))
            file.flush()
            cleanup.pop_all()
            return EngineFile(file, verify=False)
    return EngineFile(b"".join(frame_sections(*sections, chain(store.pieces(), [code.constants]))), verify=False)


def _attachments(model: Model, store: WeightStore) -> dict[str, tuple[int, int]]:
    """By its number, where each DLA subgraph's ONNX lies among the weights, and its bytes."""
    return {
        str(json.loads(call.attributes)["subgraph"]): (store.add(array, array.dtype), array.nbytes)
        for node in model.graph.walk()
        if isinstance(call := node.primitive, HostCall) and call.name == abi.DLA_RUN
        if (array := node.inputs[0].array) is not None
    }


def _write_target(
    build: TargetBuild, store: WeightStore, state: Mapping[str, Any] | None
) -> tuple[tables.Target, dict[str, Any]]:
    target, machine = build.target, build.host.machine
    resident = ResidentSizes(build.program, target, state)
    fetched = FetchedSizes(dataclasses.replace(build.program, steps=resident.steps), target)
    program = dataclasses.replace(build.program, steps=tuple(fetched.steps))
    if build.dump_folder:
        dump_kernels(program.steps, target, build.dump_folder)
    gpu = target.device == "cuda"
    launches = list(launches_of(program.steps))
    may_fault = any(isinstance(argument, Fault) for launch in launches for argument in launch.arguments)
    poisoning = fetched.launches(target.poison(program.outputs) if may_fault else ())
    assert poisoning is not None
    for_layers = list(dict.fromkeys(launch.kernel for launch in (*launches, *poisoning)))
    for_weights = list(dict.fromkeys(launch.kernel for each in program.preparations for launch in each.launches))
    with build.compiling():
        compiled = target.compile(for_layers if gpu else list(dict.fromkeys(for_layers + for_weights)))
        host_compiled = build.host.compile(for_weights) if gpu else compiled

    tensors = program.inputs + program.outputs
    records = abi.tensor_records([len(buffer.shape) for buffer in tensors])
    ledger, kernels = Ledger(records[-1]), KernelTable()
    weights, weight_bytes = write_setup(ledger, program.preparations, kernels, host_compiled, store, gpu)
    shapes = Shapes(ledger, program, records)
    branches = find_branches(program.steps, program.hints, target.room_beside if build.has_branches else 0)
    run = Run(shapes, program, records, weights, fetched, resident.rooms, branches, gpu)
    run.write(kernels, compiled, poisoning)
    shapes.finish()

    flags = dict.fromkeys((read.buffer for read in shapes.reads), abi.ON_HOST | abi.DECIDES_SHAPES)
    flags.update(dict.fromkeys(run.sized_afterwards, abi.SIZED_AFTERWARDS))
    for output, reuse in run.reuses.items():
        flags[output] = tensors.index(reuse.source) + 1 << abi.IN_PLACE_SHIFT
    plan = compile_object(ledger.module.text(), machine, quick=True)
    code = tables.Code(
        state_words=ledger.word_count,
        tensor_flags=tuple(flags.get(buffer, 0) for buffer in tensors),
        pool=pool_object(machine),
        objects=(support_object(machine, gpu=gpu), plan, *kernels.objects),
        kernels=tuple(kernels.kernels),
        messages=tuple(ledger.messages),
        picks=tuple(run.picks),
        details=json.dumps(run.details, separators=(",", ":")).encode(),
    )
    entry = tables.Target(
        abi=abi.ABI,
        name=build.name or target.architecture,
        device=target.device,
        machine=machine.architecture,
        features=tuple(sorted(_LINUX_NAMES.get(feature, feature) for feature in machine.features)),
        sm=int(target.architecture.removeprefix("sm_").rstrip("af")) if gpu else 0,
        code=tables.encode_code(code),
    )
    return entry, {
        "name": entry.name,
        "device": entry.device,
        "architecture": target.architecture,
        "machine": entry.machine,
        "features": entry.features,
        "abi": entry.abi,
        "memory": {"weights": weight_bytes, "arena": run.memory.hinted_bytes, "code": len(entry.code)},
        "in_place": {output.name: reuse.source.name for output, reuse in run.reuses.items()},
        "layers": describe_layers(run.layers, program.hints),
    }
