"""Finds the models behind a command line's path: one file, a folder of them, or Triton's model repository."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from stoker.errors import OptionError
from stoker.serve.config import CONFIG_FILE, Config
from stoker.serve.errors import ServerError, logger

# In order of preference. A `.plan` comes last, since in Triton's repositories it is usually TensorRT's own.
_SUFFIXES = (".engine", ".onnx", ".plan")


@dataclass(frozen=True)
class Source:
    """The file or address of each version that is to be served."""

    versions: dict[int, str]
    config: Config | None = None


def find_sources(source: str, name: str | None = None) -> dict[str, Source]:
    """`name` renames the model, if there is only one."""
    path = Path(source)
    try:
        found = _scan(path) if path.is_dir() else {path.stem if _is_model(path) else path.name: Source({1: source})}
    except OSError as error:
        raise ServerError(f"Cannot read '{error.filename}': {error.strerror}.") from None
    if not found:
        raise ServerError(f"'{source}' holds no models. Expected NAME.onnx, NAME.engine or NAME/VERSION/model.onnx.")
    if name is None:
        return found
    if len(found) > 1:
        raise OptionError(f"--name names one model, but '{source}' holds {len(found)}: {', '.join(found)}.")
    if not name or "/" in name:
        raise OptionError(f"--name is '{name}'; it is part of a URL, so it cannot be empty or hold a '/'.")
    return {name: next(iter(found.values()))}


def _scan(folder: Path) -> dict[str, Source]:
    if (folder / CONFIG_FILE).exists() or any(map(_model_in, _numbered(folder))):
        own = _model_folder(folder)
        return {folder.resolve().name: own} if own else {}
    entries = sorted(entry for entry in folder.iterdir() if not entry.name.startswith("."))
    files = [entry for entry in entries if _is_model(entry) and entry.is_file()]
    found = {entry.stem: Source({1: _preferred(file for file in files if file.stem == entry.stem)}) for entry in files}
    for entry in filter(Path.is_dir, entries):
        if source := _model_folder(entry):
            if entry.name in found:
                other = found[entry.name].versions[1]
                raise ServerError(f"'{entry}' and '{other}' would be served by one name. Rename one.")
            found[entry.name] = source
    return found


def _model_folder(folder: Path) -> Source | None:
    if os.path.lexists(folder / CONFIG_FILE):
        return _configured(folder, Config.read(folder / CONFIG_FILE))
    places = [(int(place.name), place) for place in _numbered(folder) if _model_in(place)] or [(1, folder)]
    versions = {version: file for version, place in places if (file := _model_in(place))}
    if not versions:
        logger.warning("Skipping '%s': it holds no VERSION/model.onnx or VERSION/model.engine.", folder)
    return Source(versions) if versions else None


def _configured(folder: Path, config: Config) -> Source | None:
    # Triton passes over a version such as 02, which is how some teams set one aside.
    places = {int(place.name): place for place in _numbered(folder) if str(int(place.name)) == place.name}
    places = places or {1: folder}
    if backend := config.foreign_backend:
        if any(map(_model_in, places.values())):
            raise config.error(f"{backend} is not supported. Remove it if the ONNX model alone gives the answers")
        logger.warning("Skipping '%s': its %s is not supported.", folder, backend)
        return None
    versions, file_name = {}, config.settings.default_model_filename
    for version in config.served_versions(places):
        if (file := _model_in(places[version], file_name)) is None:
            wanted = f"'{file_name}', its default_model_filename" if file_name else "model.onnx, .engine or .plan"
            raise config.error(f"version {version} is to be served, but '{places[version]}' holds no {wanted}")
        versions[version] = file
    return Source(versions, config)


def _numbered(folder: Path) -> list[Path]:
    return [entry for entry in sorted(folder.iterdir()) if entry.name.isdecimal() and entry.is_dir()]


def _model_in(folder: Path, file_name: str = "") -> str | None:
    """A model with external weights may be a folder, which has them beside its `model.onnx`."""
    named = [folder / file_name] if file_name else [folder / f"model{suffix}" for suffix in _SUFFIXES]
    return next((str(file) for path in named for file in (path, path / "model.onnx") if file.is_file()), None)


def _is_model(path: Path) -> bool:
    return path.suffix.lower() in _SUFFIXES


def _preferred(files: Iterable[Path]) -> str:
    return str(min(files, key=lambda file: _SUFFIXES.index(file.suffix.lower())))
