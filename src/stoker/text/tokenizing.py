"""From a prompt to tokens, through the model's chat template, and from tokens to text as they come."""

from __future__ import annotations

import datetime
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NoReturn, TypeAlias

import jinja2.sandbox
import tokenizers

from stoker.errors import ModelError
from stoker.runtime import InputError
from stoker.text.exports import Export

Messages: TypeAlias = Sequence[Mapping[str, Any]]

_TRAINING_TAGS = re.compile(r"{%(-?)\s*(?:end)?generation\s*(-?)%}")
_SPECIAL_TOKENS = ("bos_token", "eos_token", "pad_token", "unk_token")


class Tokenizer:
    def __init__(self, export: Export) -> None:
        text, settings = export.text("tokenizer.json"), export.settings("tokenizer_config.json")
        if text is None:
            raise ModelError(f"'{export.source}' holds no tokenizer.json. Copy it from the model's repository.")
        try:
            self._tokenizer = tokenizers.Tokenizer.from_str(text)
        except Exception as error:  # The library raises nothing more particular.
            raise ModelError(f"the tokenizer.json of '{export.source}' cannot be read: {error}.") from None
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        given = {name: settings[name] for name in _SPECIAL_TOKENS if settings.get(name)}
        self._special = {name: x.get("content", "") if isinstance(x, dict) else x for name, x in given.items()}
        template = export.text("chat_template.jinja") or settings.get("chat_template")
        if isinstance(template, list):
            template = next((each.get("template") for each in template if each.get("name") == "default"), None)
        self.template: str | None = template or None
        self.end_of_turn: int | None = self._tokenizer.token_to_id(self._special.get("eos_token", ""))

    def encode(self, prompt: str | Messages, *, raw: bool) -> list[int]:
        """A model that has no chat template continues a text as it is."""
        if not isinstance(prompt, str) and (raw or self.template is None):
            raise InputError("messages need a chat template, and there is none in use. Give the prompt as plain text.")
        is_chat = not raw and self.template is not None
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        text = self._render(messages) if is_chat else str(prompt)
        try:
            text.encode()
        except UnicodeError:
            raise InputError("the prompt is not valid UTF-8 text.") from None
        ids: list[int] = self._tokenizer.encode(text, add_special_tokens=not is_chat).ids
        return ids

    def _render(self, messages: Messages) -> str:
        """A template is a stranger's code, so it runs in Jinja's sandbox."""

        def refuse(message: str) -> NoReturn:
            raise InputError(f"the model's chat template refuses these messages: {message}")

        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False, **options})
        helpers = {"raise_exception": refuse, "strftime_now": datetime.datetime.now().strftime}
        try:
            template = environment.from_string(_TRAINING_TAGS.sub(r"{#\1 \2#}", self.template or ""), helpers)
            return template.render(messages=messages, add_generation_prompt=True, **self._special)
        except (jinja2.TemplateError, ArithmeticError, LookupError, TypeError, ValueError) as error:
            raise ModelError(f"the model's chat template fails: {error}. Write the prompt out, with --raw.") from None

    def pieces(self, tokens: Iterable[int]) -> Iterator[str]:
        """The text, as soon as its characters are whole. A token's spelling may depend on those just before it."""
        window: list[int] = []
        shown = 0
        for token in tokens:
            window.append(token)
            if (piece := self._beyond(window, shown)) and not piece.endswith("\N{REPLACEMENT CHARACTER}"):
                yield piece
                window = window[shown:]
                shown = len(window)
        if rest := self._beyond(window, shown):
            yield rest

    def _beyond(self, window: Sequence[int], shown: int) -> str:
        text: str = self._tokenizer.decode(window)
        return text[len(self._tokenizer.decode(window[:shown])) :]
