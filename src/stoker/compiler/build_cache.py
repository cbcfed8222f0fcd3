"""The cache of whole builds. A hit imports neither the compiler nor ONNX.

A build's key is a digest of the model's bytes, the options, the machine, the registered operators and the versions.
Under it lies a note that names the model's external files. Their bytes complete the engine's key, under which lie the
engine and a second note, with its checksum and the warnings that building it gave.
"""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import json
import logging
import os
import sys
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from stoker.caches import Cache, digest, engine_cache, source_digest
from stoker.compiler.options import BuildOptions
from stoker.runtime import cuda, host
from stoker.runtime.engine_file import EngineFile
from stoker.runtime.errors import DeviceError, EngineFileError
from stoker.tune.progress import Progress, Stopwatch

_PACKAGES = ("llvmlite", "ml_dtypes", "numpy", "onnx", "onnx_ir", "triton")
_CHUNK_BYTES = 1 << 20
_log = logging.getLogger("stoker")


class _Unkeyable(Exception):
    """The build depends on something that has no digest, such as a function, or does more than make an engine."""


def _spelt(item: Any) -> Any:
    if item is None or isinstance(item, bool | int | float | str):
        return item
    if isinstance(item, np.ndarray | np.generic) and not item.dtype.hasobject:
        return ["array", str(item.dtype), np.shape(item), digest(item.tobytes())]
    if isinstance(item, Mapping):
        return ["mapping", *([_spelt(key), _spelt(value)] for key, value in item.items())]
    if isinstance(item, list | tuple):
        return ["sequence", *map(_spelt, item)]
    if dataclasses.is_dataclass(item) and not isinstance(item, type):
        return [type(item).__name__, *(_spelt(getattr(item, each.name)) for each in dataclasses.fields(item))]
    if type(item) in (Progress, Stopwatch):
        return None
    raise _Unkeyable


def options_digest(options: BuildOptions, without: Collection[str] = ()) -> str | None:
    """It takes in every field, so that a new option cannot be forgotten. None if the build must not be skipped."""
    spelt = {}
    for each in dataclasses.fields(options):
        if each.name not in ("cache", *without):
            value = getattr(options, each.name)
            if isinstance(value, str) and any(word in str(each.type) for word in ("PathLike", "Samples")):
                return None
            try:
                spelt[each.name] = _spelt(value)
            except _Unkeyable:
                return None
    # Whoever names a timing cache, or asks for none, wants the tuner to run.
    return digest(json.dumps(spelt)) if options.timing_cache is True else None


def versions() -> list[str]:
    import importlib.metadata

    found = [source_digest(), sys.version]
    for package in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found.append(f"{package} {importlib.metadata.version(package)}")
    return found


def is_watched() -> bool:
    """Whoever asks for a build's log wants to see it happen."""
    return _log.level == logging.DEBUG


def _machine(options: BuildOptions) -> list[object]:
    facts: list[object] = [host.machine(), sorted(host.processor_features()), host.default_threads()]
    if options.device != "cpu" and not options.target:
        with contextlib.suppress(DeviceError):
            gpu = cuda.Gpu(ordinal=options.ordinal)
            facts += [gpu.name, gpu.sm, gpu.multiprocessors, gpu.driver.version]
    return facts


def _operators() -> list[object]:
    if (definitions := sys.modules.get("stoker.onnx.definitions")) is None:
        return []
    import onnx_ir

    if not all(isinstance(each, onnx_ir.Function) for each in definitions.USER_OPERATORS.values()):
        raise _Unkeyable
    bodies = definitions.USER_OPERATORS.items()
    return [[name, digest(onnx_ir.to_proto(body).SerializeToString())] for name, body in bodies]


def _stamp(path: Path) -> tuple[int, ...]:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


@dataclasses.dataclass
class CachedBuild:
    """One build's place in the cache. With no `key`, it finds nothing and keeps nothing."""

    cache: Cache
    key: str | None = None
    path: Path | None = None
    _digests: dict[Path, tuple[tuple[int, ...], str]] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, model: Any, options: BuildOptions) -> CachedBuild:
        build = cls(engine_cache(options.cache))
        with contextlib.suppress(_Unkeyable, OSError, ValueError):
            if build.cache.folder is not None and (chosen := options_digest(options)) is not None:
                facts = [_operators(), _machine(options), versions(), _log.isEnabledFor(logging.WARNING)]
                build.key = digest("build", build._model_digest(model), chosen, json.dumps(facts))
        return build

    def _model_digest(self, model: Any) -> str:
        if isinstance(model, str | os.PathLike):
            self.path = Path(model)
            return self._files_digest([self.path])
        if type(model).__name__ == "ModelProto":
            model = model.SerializeToString()
        if not isinstance(model, bytes | bytearray | memoryview) or not self.cache.takes(len(model)):
            raise _Unkeyable
        return digest(hashlib.sha256(model).hexdigest())

    def _files_digest(self, paths: Sequence[Path]) -> str:
        # A pipe can be read only once.
        if not all(map(Path.is_file, paths)) or not self.cache.takes(sum(path.stat().st_size for path in paths)):
            raise _Unkeyable
        for path in set(paths) - self._digests.keys():
            stamp, whole = _stamp(path), hashlib.sha256()
            with path.open("rb") as file:
                while chunk := file.read(_CHUNK_BYTES):
                    whole.update(chunk)
            self._digests[path] = stamp, whole.hexdigest()
        return digest(*(self._digests[path][1] for path in paths))

    def _engine_key(self, locations: Sequence[str]) -> str | None:
        if self.key is not None and (self.path or not locations):
            with contextlib.suppress(_Unkeyable, OSError):
                return digest(self.key, self._files_digest([self.path.parent / at for at in locations if self.path]))
        return None

    @property
    def files(self) -> list[Path]:
        """Those of the model, by their real paths."""
        return [path.resolve() for path in self._digests]

    def recall(self) -> EngineFile | None:
        locations = self.key and not is_watched() and self.cache.get(self.key)
        key = locations and self._engine_key(json.loads(locations))
        if not key or not (note := self.cache.get(key)) or not (stream := self.cache.open(f"{key}.engine")):
            return None
        checksum, warnings = json.loads(note)
        with contextlib.suppress(EngineFileError):
            if (file := EngineFile(stream)).checksum == checksum:
                for warning in warnings:
                    _log.warning("%s", warning)
                return file
        return None

    def keep(self, locations: Sequence[str], build: Callable[[], EngineFile]) -> EngineFile:
        """Builds the engine. `locations` name the model's external files."""
        key, thread, warnings = self._engine_key(locations), threading.get_ident(), []

        def note(record: logging.LogRecord) -> bool:
            if record.levelno >= logging.WARNING and record.thread == thread:
                warnings.append(record.getMessage())
            return True

        _log.addFilter(note)
        try:
            file = build()
        finally:
            _log.removeFilter(note)
        with contextlib.suppress(OSError):
            # The model may have been saved again while it was built.
            if self.key and key and all(_stamp(path) == stamp for path, (stamp, _) in self._digests.items()):
                self.cache.write(f"{key}.engine", file.size, file.chunks())
                self.cache.put(key, json.dumps([file.checksum, warnings]).encode())
                self.cache.put(self.key, json.dumps(list(locations)).encode())
        return file
