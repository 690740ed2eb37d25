"""Renders a chat template in Jinja's sandbox, with the variables, filters and tags that `transformers` defines."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from gaia.dialects.errors import GaiaError


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for a training loss mask. Its body renders unchanged."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> nodes.Node:
        line_number = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line_number)


def _format_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Replaces Jinja's `tojson`, which escapes HTML characters and sorts keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _format_current_time(format: str) -> str:
    return datetime.now().strftime(format)


def _raise_exception(message: str) -> NoReturn:
    raise ValueError(message)


def render_chat(template: str, messages: Sequence[Mapping[str, Any]], special_tokens: Mapping[str, str]) -> str:
    """Return the text of `messages`, up to the start of the assistant's next answer."""
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
    )
    sandbox.filters["tojson"] = _format_json
    sandbox.globals.update(raise_exception=_raise_exception, strftime_now=_format_current_time)
    # Templates test for a field with `in` or `is defined`, so a field that is None must be absent.
    messages = [{key: value for key, value in message.items() if value is not None} for message in messages]
    try:
        return sandbox.from_string(template).render(
            special_tokens, messages=messages, tools=None, documents=None, add_generation_prompt=True
        )
    except Exception as error:  # A template is a program, and may raise anything.
        raise GaiaError(f"the model's chat template failed: {error}") from None
