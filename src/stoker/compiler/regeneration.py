"""Making an engine's machine code again from the portable graph in its file."""

from __future__ import annotations

import contextlib
import hashlib
import logging
from collections.abc import Sequence

from stoker.caches import engine_cache, source_digest
from stoker.compiler.options import BuildOptions
from stoker.compiler.pipeline import compile_model
from stoker.compiler.processors import names_of, processors_for
from stoker.plan.graph_format import read_model
from stoker.runtime.abi import ABI
from stoker.runtime.engine_file import EngineFile
from stoker.runtime.errors import EngineFileError, StokerError

_REWRITTEN = frozenset({"format", "stoker", "inputs", "outputs", "attachments", "weight_bytes", "refit", "targets"})
_log = logging.getLogger("stoker")


def with_current_abi(file: EngineFile) -> EngineFile:
    """The engine, with code for its own targets that today's stand-alone runtime can run."""
    targets = file.directory.targets
    if all(target.abi == ABI for target in targets):
        return file
    _log.warning("Regenerating the code of %s, which was made by another version of Stoker.", file.name)
    devices = {target.device for target in targets}
    return regenerate(file, devices.pop() if len(devices) == 1 else "auto", None, target=names_of(targets))


def regenerate(
    file: EngineFile, device: str, threads: int | None, *, trusted: bool = True, target: Sequence[str] | None = None
) -> EngineFile:
    """The same engine for `target` or this machine. It is kept in the cache folder, under a digest of the original."""
    kept = {key: value for key, value in file.header.items() if key not in _REWRITTEN}
    if device == "auto" and all(target.device == "cpu" for target in file.directory.targets):
        device = "cpu"
    try:
        options = BuildOptions(
            device, kept["precision"], target=target, threads=threads, header=kept, **kept["options"]
        )
    except (KeyError, TypeError) as error:
        raise EngineFileError(f"the header of {file.name} is damaged: {error}. Build the engine again.") from None
    processors = processors_for(options)
    digest = hashlib.sha256(
        repr((source_digest(), trusted, target, [processor.target.identity for processor in processors])).encode()
    )
    for chunk in file.chunks():
        digest.update(chunk)
    cache, key = engine_cache(), digest.hexdigest()
    with contextlib.suppress(EngineFileError):
        if (note := cache.get(key)) and (stream := cache.open(f"{key}.engine")):
            known = EngineFile(stream)
            if known.checksum == int(note):
                return known
    model, profiles = read_model(file, trusted=trusted), [dict(profile) for profile in file.directory.profiles]
    try:
        renewed = compile_model(model, profiles, processors, options)
    except Exception as error:
        # The compiler asserts what the importer ensures, and a stranger's graph has not come through the importer.
        if trusted or isinstance(error, StokerError):
            raise
        raise file.damaged(f"its graph cannot be compiled ({error!r:.200})") from error
    cache.write(f"{key}.engine", renewed.size, renewed.chunks())
    cache.put(key, b"%d" % renewed.checksum)
    return renewed
