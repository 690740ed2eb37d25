"""Encodes text or a conversation as tokens, and decodes tokens as text."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from gaia.dialects.errors import GaiaError

_REPLACEMENT_CHARACTER = "\ufffd"
_MAX_INCOMPLETE_BYTES = 3
"""The length of the longest incomplete UTF-8 sequence."""


@dataclass(frozen=True)
class Tokenizer:
    backend: Any
    """The result of `compile_tokenizer`."""
    chat_template: str | None
    special_tokens: Mapping[str, str]
    """The special tokens that the template may use, such as `bos_token`."""
    stop_token_ids: frozenset[int]

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """`add_special_tokens` adds what the model expects at the start of a text."""
        try:
            text.encode()
        except UnicodeEncodeError:
            raise GaiaError("the prompt is not valid UTF-8") from None
        return list(self.backend.encode(text, add_special_tokens=add_special_tokens).ids)

    def encode_chat(self, messages: Sequence[Mapping[str, str]]) -> list[int]:
        """Encode `messages` with the chat template, up to the start of the assistant's next answer."""
        from gaia.models.chat_template import render_chat

        if self.chat_template is None:
            raise GaiaError("the model has no chat template: give it plain text")
        return self.encode(render_chat(self.chat_template, messages, self.special_tokens), add_special_tokens=False)

    def find_special_token(self, text: str) -> int | None:
        """Return the id of the special token whose content is `text`. Decoded text omits such tokens."""
        token: int | None = self.backend.token_to_id(text)
        if token is None or self.backend.decode([token]) == self.backend.decode([token], skip_special_tokens=False):
            return None
        return token

    def decode_stream(self, prompt: Sequence[int], tokens: Iterable[int]) -> Iterator[str]:
        """Yield the text that `tokens` add to `prompt`. A character that spans tokens is yielded once complete."""
        context, pending = self._split_incomplete_character(list(prompt))
        prompt_tail = self._decode_after(context, pending)
        for token in tokens:
            pending.append(token)
            text = self._decode_after(context, pending)
            if text and not text.endswith(_REPLACEMENT_CHARACTER):
                yield _remove_common_prefix(text, prompt_tail)
                context = pending
                pending = []
                prompt_tail = ""
        if text := _remove_common_prefix(self._decode_after(context, pending), prompt_tail):
            yield text

    def _split_incomplete_character(self, tokens: list[int]) -> tuple[list[int], list[int]]:
        """Split `tokens` at the last token boundary that is also a character boundary."""
        for end in reversed(range(max(len(tokens) - _MAX_INCOMPLETE_BYTES, 0), len(tokens) + 1)):
            if not self.backend.decode(tokens[:end]).endswith(_REPLACEMENT_CHARACTER):
                return tokens[:end], tokens[end:]
        return tokens, []

    def _decode_after(self, context: list[int], tokens: list[int]) -> str:
        """Decode `tokens`. `context` precedes them, and decides whether their leading space is kept."""
        prefix: str = self.backend.decode(context)
        suffix: str = self.backend.decode(tokens)
        text: str = self.backend.decode(context + tokens)
        # Byte fallback replaces a whole run of byte tokens if one is invalid, even across the end of `context`.
        return text.removeprefix(prefix) if text.startswith(prefix) and text.endswith(suffix) else suffix


def _remove_common_prefix(text: str, other: str) -> str:
    while not text.startswith(other):
        other = other[:-1]
    return text.removeprefix(other)
