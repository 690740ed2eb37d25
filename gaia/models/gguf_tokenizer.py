"""Builds the tokenizer that the `tokenizer.*` keys of a GGUF file describe."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

from gaia.dialects.errors import GaiaError
from gaia.models.checkpoint import check_setting
from gaia.models.tokenizer import Tokenizer
from gaia.models.tokenizer_spec import (
    METASPACE,
    TokenizerSpec,
    compile_tokenizer,
    make_added_token,
    make_bpe_model,
    make_replacement,
    make_sentencepiece_decoder,
)

type GetSetting = Callable[..., Any]
"""Takes a key, and a default unless the key is required."""

_WORD_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}%s| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_LLAMA_3 = ("llama-bpe", "llama3", "llama-v3")
_QWEN_2 = ("qwen2", "deepseek-r1-qwen")

_UNKNOWN = 2
_CONTROL = 3
_USER_DEFINED = 4

_SPECIAL_TOKEN_KEYS = {
    "bos_token": "bos", "eos_token": "eos", "eot_token": "eot", "eom_token": "eom", "unk_token": "unknown",
    "pad_token": "padding", "sep_token": "seperator", "mask_token": "mask",
}  # fmt: skip
"""From a chat template's variable to NAME in `ggml.NAME_token_id`, in the format's own spelling."""
_SENTENCEPIECE_DEFAULT_IDS = {"unknown": 0, "bos": 1, "eos": 2}
_END_OF_TURN_TOKENS = ("<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end_of_text|>", "<|endoftext|>")


def build_tokenizer(get_setting: GetSetting, path: Path) -> Tokenizer | None:
    if (kind := get_setting("ggml.model", "none")) in ("none", "no_vocab"):
        return None
    if kind not in ("gpt2", "llama"):
        raise GaiaError(f"{path}: unknown tokenizer '{kind}': Gaia has gpt2 and llama")
    for key in ("ggml.remove_extra_whitespaces", "ggml.precompiled_charsmap"):
        check_setting(f"tokenizer.{key}", bool(get_setting(key, False)), [False], path)
    tokens = get_setting("ggml.tokens")
    vocabulary = {token: token_id for token_id, token in enumerate(tokens)}
    default_ids = _SENTENCEPIECE_DEFAULT_IDS if kind == "llama" else {}
    special_tokens = {
        name: tokens[token_id]
        for name, key in _SPECIAL_TOKEN_KEYS.items()
        if 0 <= (token_id := get_setting(f"ggml.{key}_token_id", default_ids.get(key, -1))) < len(tokens)
    }
    if kind == "gpt2":
        spec = _make_byte_level_spec(get_setting, vocabulary, path)
    else:
        spec = _make_sentencepiece_spec(get_setting, vocabulary)
    spec["added_tokens"] = [
        make_added_token(vocabulary[token], token, special=token_type != _USER_DEFINED)
        for token, token_type in zip(tokens, get_setting("ggml.token_type", ()), strict=False)
        if token_type in (_UNKNOWN, _CONTROL, _USER_DEFINED)
    ]
    adds_bos = get_setting("ggml.add_bos_token", kind == "llama" or get_setting("ggml.pre", "") in _LLAMA_3)
    spec["post_processor"] = _make_post_processor(
        special_tokens.get("bos_token") if adds_bos else None,
        special_tokens.get("eos_token") if get_setting("ggml.add_eos_token", False) else None,
        vocabulary,
    )
    end_tokens = [*map(special_tokens.get, ("eos_token", "eot_token", "eom_token")), *_END_OF_TURN_TOKENS]
    stop_token_ids = frozenset(vocabulary[token] for token in end_tokens if token in vocabulary)
    return Tokenizer(compile_tokenizer(spec, path), get_setting("chat_template", None), special_tokens, stop_token_ids)


def _make_post_processor(prefix: str | None, suffix: str | None, vocabulary: dict[str, int]) -> TokenizerSpec:
    """Add the tokens `prefix` and `suffix` around a text."""

    def make_items(kind: str, name: str | None) -> list[TokenizerSpec]:
        return [{kind: {"id": name, "type_id": 0}}] if name else []

    single = make_items("SpecialToken", prefix) + make_items("Sequence", "A") + make_items("SpecialToken", suffix)
    return {
        "type": "TemplateProcessing",
        "single": single,
        "pair": single + make_items("Sequence", "B"),
        "special_tokens": {
            token: {"id": token, "ids": [vocabulary[token]], "tokens": [token]} for token in (prefix, suffix) if token
        },
    }


def _make_byte_level_spec(get_setting: GetSetting, vocabulary: dict[str, int], path: Path) -> TokenizerSpec:
    """The file has only the name of its pre-tokenizer."""
    name = get_setting("ggml.pre", "gpt-2")
    splitters: list[TokenizerSpec]
    if has_pattern := name in _LLAMA_3 + _QWEN_2:
        pattern = _WORD_PATTERN % ("{1,3}" if name in _LLAMA_3 else "")
        splitters = [{"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}]
    elif name in ("gpt-2", "smollm"):
        splitters = [{"type": "Digits", "individual_digits": True}] if name == "smollm" else []
    else:
        raise GaiaError(f"{path}: unknown pre-tokenizer '{name}': Gaia has llama-bpe, qwen2, smollm and gpt-2")
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": not has_pattern}
    merges = [merge.split(" ") for merge in get_setting("ggml.merges")]
    return {
        "model": make_bpe_model(vocabulary, merges, ignore_merges=name in _LLAMA_3),
        "normalizer": {"type": "NFC"} if name in _QWEN_2 else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splitters, byte_level]},
        "decoder": byte_level,
    }


def _make_sentencepiece_spec(get_setting: GetSetting, vocabulary: dict[str, int]) -> TokenizerSpec:
    """SentencePiece merges the adjacent pair that forms the token with the highest score."""
    scores = get_setting("ggml.scores")
    splits = ((token[:index], token[index:]) for token in vocabulary for index in range(1, len(token)))
    merges = [(left, right) for left, right in splits if left in vocabulary and right in vocabulary]
    merges.sort(key=lambda pair: -scores[vocabulary[pair[0] + pair[1]]])
    adds_prefix_space = get_setting("ggml.add_space_prefix", True)
    normalizers = [{"type": "Prepend", "prepend": METASPACE}] if adds_prefix_space else []
    return {
        "model": make_bpe_model(vocabulary, merges, byte_fallback=True),
        "normalizer": {"type": "Sequence", "normalizers": [*normalizers, make_replacement(" ", METASPACE)]},
        "decoder": make_sentencepiece_decoder(adds_prefix_space),
    }
