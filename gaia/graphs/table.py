"""A table of translations: for each op of a graph, a small function of NumPy and `gaia.ops` calls."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

Translation = Callable[..., Any]


class TranslationTable(dict[str, Translation]):
    def __call__[TranslationT: Translation](self, names: str) -> Callable[[TranslationT], TranslationT]:
        """Return a decorator that registers a translation for the space-separated op `names`."""

        def register_translation(translation: TranslationT) -> TranslationT:
            self.update(dict.fromkeys(names.split(), translation))
            return translation

        return register_translation

    def add_all(self, translations: Mapping[str, Any], adapt: Callable[[Any], Translation] | None = None) -> None:
        for names, translation in translations.items():
            self(names)(translation if adapt is None else adapt(translation))


@cache
def _get_parameter_names(translation: Translation) -> frozenset[str]:
    return frozenset(inspect.signature(translation).parameters if inspect.isfunction(translation) else ())


def call_translation(translation: Translation, args: Sequence[Any], options: Mapping[str, Any], **context: Any) -> Any:
    """Call `translation` with all `options`, so that none is silently ignored, and the `context` that it names."""
    parameter_names = _get_parameter_names(translation)
    return translation(
        *args, **{**options, **{name: value for name, value in context.items() if name in parameter_names}}
    )


def fill_defaults(arguments: Sequence[Any], *defaults: Any) -> tuple[Any, ...]:
    """Return `arguments`, with `defaults` for the omitted trailing ones."""
    return (*arguments, *defaults[len(arguments) :])
