"""A decoder's folder, as optimum, onnxruntime-genai and the hub lay it out: its model, tokenizer and settings."""

from __future__ import annotations

import json
import os
import posixpath
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from stoker.errors import ModelError
from stoker.spelling import HUB_SCHEME

_MODELS = ("model.onnx", "decoder_model_merged.onnx", "onnx/model.onnx", "onnx/decoder_model_merged.onnx")
_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len")
_EXPORT = "Export one with: optimum-cli export onnx --model OWNER/NAME --task text-generation-with-past FOLDER"


def _is_absent(address: str, failure: BaseException | None) -> bool:
    """Whether the repository lacks the file. To take a failing network for that would drop a chat template unseen."""
    import huggingface_hub as hub

    if isinstance(failure, hub.errors.LocalEntryNotFoundError):
        if _is_absent(address, failure.__cause__):  # A mirror's plain 404 comes wrapped.
            return True
        uri = hub.parse_hf_uri(address)
        known = hub.try_to_load_from_cache(uri.id, uri.path_in_repo, revision=uri.revision, repo_type=uri.type)
        return known is not None or hub.is_offline_mode()
    is_missing = isinstance(failure, hub.errors.HfHubHTTPError) and failure.response.status_code == 404
    return is_missing and not isinstance(failure, hub.errors.RepositoryNotFoundError | hub.errors.RevisionNotFoundError)


class Export:
    """`source` is the folder, or one of the ONNX files in it. Other files lie beside the model, or one folder up."""

    def __init__(self, source: str | os.PathLike[str]) -> None:
        self.source = name = os.fspath(source)
        self._is_remote = name.startswith(HUB_SCHEME)
        if not (self._is_remote or os.path.exists(name)):
            raise ModelError(
                f"there is no folder '{name}'. Give that of an exported decoder, or an address such as "
                f"{HUB_SCHEME}OWNER/REPOSITORY."
            )
        is_model = name.endswith(".onnx") if self._is_remote else os.path.isfile(name)
        self._folders = [(posixpath.dirname(name) or ".") if is_model else name.rstrip("/") or "/"]
        if posixpath.basename(self._folders[0] if self._is_remote else os.path.abspath(self._folders[0])) == "onnx":
            self._folders.append(posixpath.dirname(self._folders[0]) if self._is_remote else f"{self._folders[0]}/..")
        self._genai = self.settings("genai_config.json").get("model", {})
        self.model = name if is_model else self._find_model()

    def _fetch(self, place: str) -> Path | None:
        if not self._is_remote:
            return Path(place) if os.path.isfile(place) else None
        from stoker.onnx.reading import download  # A local folder whose engine is cached needs no ONNX.

        try:
            return download(place)
        except ModelError as error:
            if _is_absent(place, error.__cause__):
                return None
            raise

    def file(self, name: str) -> Path | None:
        return next(filter(None, (self._fetch(f"{folder}/{name}") for folder in self._folders)), None)

    def text(self, name: str) -> str | None:
        path = self.file(name)
        try:
            return None if path is None else path.read_text(encoding="utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise ModelError(f"cannot read '{path}' as UTF-8 text: {getattr(error, 'strerror', error)}.") from None

    def settings(self, name: str) -> dict[str, Any]:
        """Empty if there is no such file."""
        text = self.text(name)
        try:
            document = {} if text is None else json.loads(text)
        except (ValueError, RecursionError) as error:
            raise ModelError(f"'{name}' in '{self.source}' is not valid JSON: {error}. Export it again.") from None
        if not isinstance(document, dict):
            raise ModelError(f"'{name}' in '{self.source}' does not hold a JSON object. Export it again.")
        return document

    def _find_model(self) -> str:
        folder, named = self._folders[0], self._genai.get("decoder", {}).get("filename")
        for name in [named] if named else _MODELS:
            if self._fetch(f"{folder}/{name}"):
                return f"{folder}/{name}"
        found = [] if self._is_remote else sorted([*Path(folder).glob("*.onnx"), *Path(folder).glob("onnx/*.onnx")])
        if len(found) == 1:
            return str(found[0])
        if found:
            names = ", ".join(str(path.relative_to(folder)) for path in found)
            raise ModelError(f"'{self.source}' holds several models: {names}. Give the path of the decoder among them.")
        raise ModelError(f"'{self.source}' holds no ONNX model, such as {named or _MODELS[0]}.\n  {_EXPORT}")

    def _configurations(self) -> Iterator[dict[str, Any]]:
        yield self.settings("generation_config.json")
        yield self._genai
        yield (config := self.settings("config.json"))
        yield config.get("text_config") or {}

    def end_tokens(self) -> set[int]:
        given = (each["eos_token_id"] for each in self._configurations() if each.get("eos_token_id") is not None)
        ids: Any = next(given, [])
        return {token for token in (ids if isinstance(ids, list) else [ids]) if isinstance(token, int)}

    def context_length(self) -> int | None:
        """The most positions that the model was made for."""
        given = (each.get(key) for each in self._configurations() for key in ("context_length", *_CONTEXT_KEYS))
        return next((length for length in given if isinstance(length, int) and length > 0), None)
