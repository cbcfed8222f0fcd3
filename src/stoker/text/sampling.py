"""Choosing the next token at random."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

from stoker.errors import OptionError
from stoker.runtime import RunError


@dataclass(frozen=True)
class Sampling:
    """The temperature applies first, then top-k, and then top-p among what is left."""

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    seed: int | None = None

    def __post_init__(self) -> None:
        rules: list[tuple[str, Any, Callable[[float], bool], str]] = [
            ("temperature", int | float, lambda x: 0 <= x < math.inf, "a number from 0 up"),
            ("top_k", int, lambda x: x > 0, "a whole number from 1 up"),
            ("top_p", int | float, lambda x: 0 < x <= 1, "above 0, and at most 1"),
            ("seed", int, lambda x: x >= 0, "a whole number from 0 up"),
        ]
        for name, kinds, is_valid, wanted in rules:
            if (given := getattr(self, name)) is not None and not (isinstance(given, kinds) and is_valid(given)):
                raise OptionError(f"{name} (--{name.replace('_', '-')}) must be {wanted}, not {given!r}.")

    @property
    def is_greedy(self) -> bool:
        return self.temperature == 0 or (self.temperature, self.top_k, self.top_p) == (None, None, None)

    def draw(self, logits: npt.NDArray[np.floating], random: np.random.Generator) -> int:
        if not math.isfinite(best := float(logits.max())):
            raise RunError("the model's logits are not finite. Build it in fp32, or see `stoker verify`.")
        tokens = np.arange(len(logits))
        if self.top_k is not None and self.top_k < len(logits):
            tokens = np.sort(np.argpartition(logits, -self.top_k)[-self.top_k :])
        with np.errstate(over="ignore"):
            weights = np.exp((logits[tokens].astype(np.float64) - best) / (self.temperature or 1))
        if self.top_p is not None and self.top_p < 1:
            wanted = self.top_p * weights.sum()
            # Tokens this unlikely cannot add up to what is left out, so they need no sorting.
            likely = np.flatnonzero(weights >= (weights.sum() - wanted) / len(weights))
            order = likely[np.argsort(-weights[likely], kind="stable")]
            order = order[: np.searchsorted(np.cumsum(weights[order]), wanted) + 1]
            tokens, weights = tokens[order], weights[order]
        totals = np.cumsum(weights)
        return int(tokens[np.searchsorted(totals, random.random() * totals[-1], side="right")])
