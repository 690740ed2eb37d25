"""Reads tokenizer.json, and applies the settings of the files beside it as `transformers` 5 does."""

from __future__ import annotations

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from gaia.dialects.errors import GaiaError
from gaia.models.checkpoint import check_setting
from gaia.models.text_files import read_json, read_text
from gaia.models.tokenizer import Tokenizer
from gaia.models.tokenizer_spec import (
    METASPACE,
    TokenizerSpec,
    compile_tokenizer,
    make_added_token,
    make_bpe_model,
    make_sentencepiece_decoder,
)

type Settings = dict[str, Any]

_LLAMA_SPECIAL_TOKENS = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
_QWEN_2_SPECIAL_TOKENS = dict.fromkeys(("unk_token", "eos_token", "pad_token"), "<|endoftext|>")


def read_tokenizer(directory: Path, config: Settings) -> Tokenizer | None:
    """`config` is the contents of config.json."""
    if not (path := directory / "tokenizer.json").is_file():
        return None
    spec = read_json(path)
    settings = read_json(directory / "tokenizer_config.json", optional=True)
    if "added_tokens_decoder" not in settings:
        settings |= read_json(directory / "special_tokens_map.json", optional=True)
    check_setting("split_special_tokens", bool(settings.get("split_special_tokens")), [False], directory)
    try:
        if _is_llama_sentencepiece(spec, settings, config):
            spec |= _make_llama_pipeline(spec["model"], settings)
            settings = _LLAMA_SPECIAL_TOKENS | settings
        elif config["model_type"] == "qwen2":
            settings = _QWEN_2_SPECIAL_TOKENS | settings
        special_tokens = _get_named_tokens(settings)
        spec["added_tokens"] = _merge_added_tokens(spec, settings, special_tokens.values())
        backend = compile_tokenizer(spec, path)
        stop_ids = {backend.token_to_id(special_tokens["eos_token"])} if "eos_token" in special_tokens else set()
        for source in (config, read_json(directory / "generation_config.json", optional=True)):
            stop_ids.update(token_ids if isinstance(token_ids := source.get("eos_token_id"), list) else [token_ids])
        return Tokenizer(
            backend, _read_chat_template(directory, settings), special_tokens, frozenset(stop_ids - {None})
        )
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise GaiaError(f"{path} or its tokenizer_config.json has a missing or bad setting: {error}") from None


def _is_llama_sentencepiece(spec: TokenizerSpec, settings: Settings, config: Settings) -> bool:
    """Some byte-level tokenizers also declare the class `LlamaTokenizer`."""
    class_name = settings.get("tokenizer_class") or config.get("tokenizer_class")
    is_byte_level = '"ByteLevel"' in json.dumps([spec.get("pre_tokenizer"), spec.get("decoder")])
    return class_name in ("LlamaTokenizer", "LlamaTokenizerFast") and not is_byte_level


def _make_llama_pipeline(model: TokenizerSpec, settings: Settings) -> TokenizerSpec:
    """`LlamaTokenizer` keeps the file's vocabulary and merges. Only with `legacy` does a space follow added tokens."""
    adds_prefix_space = settings.get("add_prefix_space") is not False
    prepend_scheme = ("always" if settings.get("legacy") else "first") if adds_prefix_space else "never"
    metaspace = {"type": "Metaspace", "replacement": METASPACE, "prepend_scheme": prepend_scheme, "split": False}
    return {
        "model": make_bpe_model(model["vocab"], model["merges"], byte_fallback=True),
        "normalizer": None,
        "pre_tokenizer": metaspace,
        "decoder": make_sentencepiece_decoder(adds_prefix_space),
    }


def _get_content(token: str | TokenizerSpec) -> str:
    return token if isinstance(token, str) else str(token["content"])


def _get_named_tokens(settings: Settings) -> dict[str, str]:
    tokens = {name: token for name, token in settings.items() if name.endswith("_token")}
    if isinstance(extra_tokens := settings.get("extra_special_tokens"), dict):
        tokens |= extra_tokens
    return {name: _get_content(token) for name, token in tokens.items() if isinstance(token, str | dict)}


def _merge_added_tokens(spec: TokenizerSpec, settings: Settings, named_tokens: Iterable[str]) -> list[TokenizerSpec]:
    """Return the added tokens of `spec`, updated with those of `settings` and the special tokens in the vocabulary."""
    added_tokens = {token["content"]: token for token in spec.get("added_tokens", ())}
    for token_id, token in settings.get("added_tokens_decoder", {}).items():
        defaults = added_tokens.get(token["content"]) or make_added_token(int(token_id), token["content"], False)
        added_tokens[token["content"]] = {key: token.get(key, default) for key, default in defaults.items()}
    extra_tokens = settings.get("extra_special_tokens") or settings.get("additional_special_tokens")
    vocabulary = spec["model"]["vocab"]
    for content in map(_get_content, [*named_tokens, *(extra_tokens if isinstance(extra_tokens, list) else ())]):
        if content not in added_tokens and content in vocabulary:
            added_tokens[content] = make_added_token(vocabulary[content], content)
    return sorted(added_tokens.values(), key=lambda token: token["id"])


def _read_chat_template(directory: Path, settings: Settings) -> str | None:
    if (path := directory / "chat_template.jinja").is_file():
        return read_text(path)
    template = settings.get("chat_template")
    if isinstance(template, list):
        template = {entry["name"]: entry["template"] for entry in template}
    return template.get("default") if isinstance(template, dict) else template
