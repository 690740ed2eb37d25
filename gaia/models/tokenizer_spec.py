"""Builds tokenizers in the format of tokenizer.json, which `tokenizers` 0.x and 1.x share, unlike their classes."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

from gaia.dialects.errors import GaiaError
from gaia.models.checkpoint import import_dependency

type TokenizerSpec = dict[str, Any]

METASPACE = "\u2581"
"""SentencePiece's symbol for a space."""


def make_added_token(token_id: int, content: str, special: bool = True) -> TokenizerSpec:
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {"id": token_id, "content": content, "special": special, **flags}


def make_bpe_model(vocabulary: Mapping[str, int], merges: Sequence[Any], **options: bool) -> TokenizerSpec:
    return {"type": "BPE", "vocab": vocabulary, "merges": merges, **options}


def make_replacement(pattern: str, content: str) -> TokenizerSpec:
    return {"type": "Replace", "pattern": {"String": pattern}, "content": content}


def make_sentencepiece_decoder(strip_prefix_space: bool) -> TokenizerSpec:
    steps = [make_replacement(METASPACE, " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
    if strip_prefix_space:
        steps.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    return {"type": "Sequence", "decoders": steps}


def compile_tokenizer(spec: TokenizerSpec, source: object) -> Any:
    """Return the library's tokenizer for `spec`, less its training settings: truncation, padding and BPE dropout."""
    tokenizers = import_dependency("tokenizers")
    try:
        overrides = {"truncation": None, "padding": None, "model": spec["model"] | {"dropout": None}}
        tokenizer = tokenizers.Tokenizer.from_str(json.dumps({"version": "1.0"} | spec | overrides))
        # In tokenizers 1.x, only a compiled tokenizer encodes. transformers 5 requires 0.x.
        return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
    except Exception as error:  # The library raises nothing narrower.
        raise GaiaError(f"{source} has a damaged tokenizer: {error}") from None
