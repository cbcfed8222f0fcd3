"""`generate` and `LanguageModel`. They import the compiler and the tokenizer only when they need them."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from stoker import api, runtime
from stoker.errors import OptionError, UnsupportedError
from stoker.runtime import Engine, InputError, StokerError, TensorInfo
from stoker.runtime.tables import CACHE_FLAG, NEXT_TOKEN
from stoker.samples import position_input
from stoker.text.sampling import Sampling

if TYPE_CHECKING:
    from stoker.text.tokenizing import Messages

MAX_TOKENS = 1024
_PREFILL_TOKENS = 1024
"""A longer prompt is taken in parts, which bounds the working memory."""
_CONSTANTS = {"token_type_ids": 0, "num_logits_to_keep": 1, "logits_to_keep": 1}


class Generation(Iterator[str]):
    """The pieces of the new text, each computed when it is asked for. The attributes tell of those so far."""

    def __init__(self, prompt_tokens: list[int], make: Callable[[Generation], Iterator[str]]) -> None:
        self.prompt_tokens = prompt_tokens
        self.tokens: list[int] = []
        """The new ones, with the end token if it came."""
        self.text = ""
        self.stop_reason: str | None = None
        """Once it has ended: "end", "max_tokens", or "context" if the model has no more positions."""
        self.prefill_seconds = self.decoding_seconds = 0.0
        self._pieces = make(self)

    @property
    def tokens_per_second(self) -> float:
        """Of decoding alone. The first token comes from the prefill, so with no second this is 0."""
        return (len(self.tokens) - 1) / self.decoding_seconds if self.decoding_seconds else 0.0

    def __next__(self) -> str:
        piece = next(self._pieces)
        self.text += piece
        return piece


class LanguageModel:
    """An exported decoder with its tokenizer, for any number of prompts and from any thread.

    Args:
        folder: An export of optimum's or onnxruntime-genai's, one of the ONNX files in it, or its `hf://` address.
        options: Those of `stoker.build`, such as `device` and `precision`.
    """

    def __init__(self, folder: str | os.PathLike[str], **options: Any) -> None:
        try:
            from stoker.text.exports import Export
            from stoker.text.tokenizing import Tokenizer
        except ModuleNotFoundError as error:
            raise StokerError(
                f"'{error.name}' is not installed. It comes with the extra stoker[generate].\n"
                "  In Stoker's source folder, run: pip install '.[generate]'"
            ) from None
        export = Export(folder)
        self._tokenizer, self._ends = Tokenizer(export), export.end_tokens()
        self.engine: Engine = api.build(export.model, **{"state": "auto", "logits": "last", **options})
        inputs = self.engine.create_sequence().inputs
        _check_inputs(inputs)
        rooms = [
            x.shape[-2] for x in self.engine.inputs if x.name in self.engine.in_place.values() and len(x.shape) > 2
        ]
        limits = [export.context_length(), options.get("capacity"), *(n for n in rooms if isinstance(n, int))]
        self.context_length: int | None = min(filter(None, limits), default=None)
        fixed = next(x.shape[-1] for x in inputs if x.name == "input_ids")
        # In older merged exports, the branch for later steps has no causal mask.
        is_merged = any(tensor.name == CACHE_FLAG for tensor in self.engine.inputs)
        self._part = fixed if isinstance(fixed, int) else sys.maxsize if is_merged else _PREFILL_TOKENS
        self._logits = next(
            x.name for x in self.engine.outputs if len(x.shape) == 3 and x.name not in self.engine.state
        )

    def generate(
        self,
        prompt: str | Messages,
        *,
        raw: bool = False,
        max_tokens: int = MAX_TOKENS,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
    ) -> Generation:
        """Gives an iterator over the pieces of the new text. It is greedy unless it has a temperature, top-k or top-p.

        Args:
            prompt: A text, or a list of messages such as `{"role": "user", "content": TEXT}`.
            raw: Continue the text as it is, without the model's chat template.
            max_tokens: Stop after so many, if no end token has come.
            temperature: Divides the logits. 0 is greedy.
            top_k: Draw among so many of the likeliest tokens.
            top_p: Draw among the fewest that have this probability together.
            seed: Makes the draws repeatable. By default it comes from the operating system.
        """
        sampling = Sampling(temperature, top_k, top_p, seed)
        _check_request(prompt, max_tokens)
        ids, context = self._tokenizer.encode(prompt, raw=raw), self.context_length
        if not ids:
            raise InputError("the prompt is empty, and the model needs at least one token to go on from.")
        if context is not None and len(ids) > context:
            raise InputError(f"the prompt has {len(ids)} tokens, and the model takes at most {context}. Shorten it.")
        is_chat = not raw and self._tokenizer.template is not None
        ends = {*self._ends, self._tokenizer.end_of_turn} if is_chat or not self._ends else self._ends
        return Generation(ids, lambda made: self._tokenizer.pieces(self._tokens(made, max_tokens, sampling, ends)))

    def _tokens(self, made: Generation, most: int, sampling: Sampling, ends: Collection[int | None]) -> Iterator[int]:
        start, ids = time.perf_counter(), made.prompt_tokens
        count = most if self.context_length is None else min(most, self.context_length - len(ids) + 1)
        stepper = _Stepper(self.engine.create_sequence(len(ids) + count - 1))
        random, wanted = np.random.default_rng(sampling.seed), NEXT_TOKEN if sampling.is_greedy else self._logits
        while made.stop_reason is None:
            for first in range(0, len(ids), self._part):
                result = stepper.run(ids[first : first + self._part], wanted)
            token = int(result[0]) if sampling.is_greedy else sampling.draw(result[0, 0], random)
            if made.tokens:
                made.decoding_seconds += time.perf_counter() - start
            else:
                made.prefill_seconds = time.perf_counter() - start
            made.tokens.append(token)
            if token in ends:
                made.stop_reason = "end"
                return
            if len(made.tokens) == count:
                made.stop_reason = "max_tokens" if count == most else "context"
            yield token
            start, ids = time.perf_counter(), [token]


def generate(folder: str | os.PathLike[str], prompt: str | Messages, **options: Any) -> Generation:
    """Build an exported decoder, and iterate over the pieces of the text that it generates.

    `options` are those of `LanguageModel.generate`, and any others go to `stoker.build`.
    """
    drawn = {name: options.pop(name) for name in ("temperature", "top_k", "top_p", "seed") if name in options}
    raw, max_tokens = options.pop("raw", False), options.pop("max_tokens", MAX_TOKENS)
    Sampling(**drawn)  # A mistake is found before the build.
    _check_request(prompt, max_tokens)
    return LanguageModel(folder, **options).generate(prompt, raw=raw, max_tokens=max_tokens, **drawn)


def _check_request(prompt: object, max_tokens: object) -> None:
    if not isinstance(max_tokens, int) or max_tokens < 1:
        raise OptionError(f"max_tokens (--max-tokens) must be a whole number from 1 up, not {max_tokens!r}.")
    if not (isinstance(prompt, str) or (isinstance(prompt, list | tuple) and all(hasattr(x, "keys") for x in prompt))):
        raise InputError('a prompt is a text, or a list of messages such as {"role": "user", "content": TEXT}.')


def _check_inputs(inputs: Sequence[TensorInfo]) -> None:
    names = [tensor.name for tensor in inputs]
    known = ("input_ids", "attention_mask", *_CONSTANTS)
    unknown = [name for name in names if name not in known and position_input(name, (1,), 0, 1) is None]
    if unknown or "input_ids" not in names:
        raise UnsupportedError(
            f"the model takes {', '.join(map(repr, unknown[:4] or names))}, so it is not a decoder of text alone.\n"
            "  Run it through engine.create_sequence(), as examples/whisper/transcribe.py does."
        )
    shape = inputs[names.index("input_ids")].shape
    if any(isinstance(size, int) and size != 1 for size in shape):
        raise UnsupportedError(f"the model fixes 'input_ids' at {list(shape)}. Export it with dynamic axes.")


class _Stepper:
    """Gives a sequence tokens, with the mask and the positions that go with them."""

    def __init__(self, sequence: runtime.Sequence) -> None:
        self._sequence, self._past = sequence, 0
        self._ones = np.ones((1, 0), np.int64)

    def run(self, ids: Sequence[int], wanted: str) -> Any:
        inputs = {tensor.name: self._input(tensor, ids) for tensor in self._sequence.inputs}
        result = self._sequence.run(inputs, wanted=(wanted,))[wanted]
        self._past += len(ids)
        return result

    def _input(self, tensor: TensorInfo, ids: Sequence[int]) -> Any:
        (name, dtype, axes), total = tensor, self._past + len(ids)
        if name == "input_ids":
            return np.array([ids], dtype)
        if name == "attention_mask" and isinstance(axes[-1], int):
            return (np.arange(axes[-1]) < total).astype(dtype)[None]
        if name == "attention_mask":
            if self._ones.shape[1] < total:
                self._ones = np.ones((1, 2 * total), dtype)
            return self._ones[:, :total]
        is_per_token = name in ("position_ids", "cache_position", "token_type_ids")
        shape = tuple(
            len(ids) if is_per_token and at == len(axes) - 1 else n if isinstance(n, int) else 1
            for at, n in enumerate(axes)
        )
        return np.full(shape, _CONSTANTS.get(name, position_input(name, shape, self._past, len(ids))), dtype)
