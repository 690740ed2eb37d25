"""The tokens and strings that end a generated text."""

from __future__ import annotations

from collections.abc import Generator, Iterable
from dataclasses import dataclass

import numpy as np

from gaia.dialects.errors import GaiaError
from gaia.models.tokenizer import Tokenizer

type Stop = str | Iterable[int | str] | None


@dataclass(frozen=True)
class StopCriteria:
    tokens: frozenset[int]
    strings: tuple[str, ...] = ()

    @staticmethod
    def parse(stop: Stop, tokenizer: Tokenizer) -> StopCriteria:
        """The model's end tokens apply unless `stop` has token ids or is empty."""
        if stop is None:
            return StopCriteria(tokenizer.stop_token_ids)
        items = [stop] if isinstance(stop, str) or not isinstance(stop, Iterable) else list(stop)
        for item in items:
            if not isinstance(item, str | int | np.integer) or item == "":
                raise GaiaError(f"stop takes token ids and non-empty strings, not {item!r}")
        strings = tuple(item for item in items if isinstance(item, str))
        tokens = {int(item) for item in items if not isinstance(item, str)}
        if strings and not tokens:
            tokens.update(tokenizer.stop_token_ids)
        tokens.update(token for token in map(tokenizer.find_special_token, strings) if token is not None)
        return StopCriteria(frozenset(tokens), strings)

    def truncate_text(self, pieces: Iterable[str]) -> Generator[str, None, bool]:
        """Yield the text of `pieces` before the first stop string, and return whether one occurred."""
        buffer = ""
        for piece in pieces:
            buffer += piece
            matches = [index for index in map(buffer.find, self.strings) if index >= 0]
            end = min(matches) if matches else self._find_partial_match(buffer)
            if end:
                yield buffer[:end]
            if matches:
                return True
            buffer = buffer[end:]
        if buffer:
            yield buffer
        return False

    def _find_partial_match(self, text: str) -> int:
        """Return the start of the longest suffix of `text` that is a prefix of a stop string, or `len(text)`."""
        starts = (start for start in range(len(text)) for string in self.strings if string.startswith(text[start:]))
        return next(starts, len(text))
