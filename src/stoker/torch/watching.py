"""Noticing that weights have changed, without reading them on every call.

A tensor's version misses what is written through `.data`. So its storage is marked copy-on-write, with no second owner:
the first write through any alias then clears the mark, and moves nothing.
"""

from __future__ import annotations

import contextlib
import hashlib
import operator
import threading
import weakref
from collections.abc import Sequence
from typing import Any

import torch

_SAMPLES = 64
_is_marked = torch._C._is_cow_tensor
_address = torch._C._data_address
_versions = operator.attrgetter("_version")
_lock = threading.Lock()
_digests: weakref.WeakKeyDictionary[Any, dict[Any, bytes]] = weakref.WeakKeyDictionary()
"""For each storage that is marked, those of its tensors."""
_markings = [0]
"""How often any storage was marked. One graph may mark again what another graph has yet to find changed."""


def addresses(weights: Sequence[torch.Tensor]) -> tuple[int, ...]:
    return tuple(map(_address, weights))


def _digest(x: torch.Tensor) -> bytes:
    return hashlib.sha256(x.detach().to("cpu", copy=True).contiguous().reshape(-1).view(torch.uint8).numpy()).digest()


def _marked_digest(x: torch.Tensor) -> bytes:
    storage = x.untyped_storage()
    if not _is_marked(x) or storage not in _digests:
        _digests[storage] = {}
        # Memory that NumPy shares, or that is mapped from a file, cannot be marked.
        with contextlib.suppress(RuntimeError):
            if storage.resizable():
                torch._lazy_clone(x.detach())
                _markings[0] += 1
    key = x.storage_offset(), x.shape, x.stride(), x.dtype
    if key not in _digests[storage]:
        _digests[storage][key] = _digest(x)
    return _digests[storage][key]


class Watch:
    """The weights' contents at one time. Those that cannot be marked are judged by their versions and a sample."""

    def __init__(self, weights: Sequence[torch.Tensor]) -> None:
        with _lock:
            self.digests = list(map(_marked_digest, weights))
            self._marking = _markings[0]
        self._marked = [number for number, x in enumerate(weights) if _is_marked(x)]
        self._others = [number for number, x in enumerate(weights) if not _is_marked(x)]
        self._traces = self._traces_of(weights)

    def _traces_of(self, weights: Sequence[torch.Tensor]) -> list[Any]:
        others = [weights[number].detach() for number in self._others]
        samples = (x.reshape(-1)[:: x.numel() // _SAMPLES + 1].contiguous().view(torch.uint8).tolist() for x in others)
        return [*(0 if x.is_inference() else _versions(x) for x in others), *samples]

    def holds(self, weights: Sequence[torch.Tensor]) -> bool:
        """Whether the weights, which are at the same addresses, are surely unchanged."""
        if not self._others:
            return self._marking == _markings[0] and all(map(_is_marked, weights))
        is_marked = all(_is_marked(weights[number]) for number in self._marked)
        return self._marking == _markings[0] and is_marked and self._traces == self._traces_of(weights)
