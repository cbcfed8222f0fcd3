"""A refittable plan: an engine file that also holds its source model, and how that was built."""

import dataclasses
import functools
import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import LiftConstantsToInitializersPass

from stoker.compiler.options import BuildOptions
from stoker.compiler.pipeline import compile_source
from stoker.errors import OptionError
from stoker.onnx.reading import read_model
from stoker.onnx.writing import to_proto
from stoker.runtime.engine_file import EngineFile, frame_sections
from stoker.runtime.host import address_of
from stoker.runtime.tensorrt import BuilderFlag
from stoker.runtime.tensorrt.description import HEADER_KEY
from stoker.tune.cache import TimingCache

REFIT_FLAGS = (BuilderFlag.REFIT, BuilderFlag.REFIT_IDENTICAL, BuilderFlag.REFIT_INDIVIDUAL, BuilderFlag.STRIP_PLAN)
_CHUNK_BYTES = 1 << 24


def with_source(file: EngineFile, model: ir.Model, choices: Mapping[str, Any], cache: TimingCache) -> bytes:
    """The file's bytes, with the model after its weights."""
    if choices["dla"] is not None:
        raise OptionError("an engine for the DLA cannot be refitted. Clear BuilderFlag.REFIT.")
    source = to_proto(model).SerializeToString()
    refit = {"offset": file.weight_bytes, "choices": choices, "timings": cache.to_bytes().decode()}
    header = {**file.header, HEADER_KEY: {**file.header[HEADER_KEY], "refit": refit}}
    sections = json.dumps(header).encode(), file.section("graph"), file.section("directory")
    return b"".join(frame_sections(*sections, file.weight_bytes + len(source), [*_weights(file, 0), source]))


def _weights(file: EngineFile, start: int) -> Iterator[memoryview]:
    for offset in range(start, file.weight_bytes, _CHUNK_BYTES):
        chunk = np.empty(min(_CHUNK_BYTES, file.weight_bytes - offset), np.uint8)
        file.read_weights(address_of(chunk), offset, chunk.size)
        yield chunk.data


@dataclasses.dataclass(frozen=True)
class Source:
    model: ir.Model
    notes: dict[str, Any]

    @classmethod
    def of(cls, plan: bytes) -> "Source":
        file = EngineFile(plan, verify=False)
        notes = file.header[HEADER_KEY]
        model = read_model(b"".join(_weights(file, notes["refit"]["offset"])))
        LiftConstantsToInitializersPass(size_limit=0)(model)
        return cls(model, notes)

    def refit(self, current: EngineFile) -> tuple[EngineFile, Callable[[], bytes]]:
        """An engine of the model as it now is, and a way to its plan, which most refits never ask for.

        Where the `current` code does not fit the new weights, the first build's timings give it the same tactics.
        """
        choices, cache = self.notes["refit"]["choices"], TimingCache.from_bytes(self.notes["refit"]["timings"].encode())
        options = BuildOptions(**choices, timing_cache=cache, refit=current, header={HEADER_KEY: self.notes})
        file = compile_source(self.model, options)
        return file, functools.cache(functools.partial(with_source, file, self.model, choices, cache))
