"""Reads a GGUF file."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from gaia.dialects.elements import BF16, Array
from gaia.dialects.errors import GaiaError
from gaia.models.checkpoint import (
    DEFAULT_ROPE_BASE,
    Checkpoint,
    CheckpointTensor,
    check_architecture,
    check_setting,
    compute_rope_frequencies,
    import_dependency,
)
from gaia.models.gguf_tokenizer import GetSetting, build_tokenizer

_REQUIRED = object()

_APPLIED_KEYS = frozenset({
    "block_count", "context_length", "embedding_length", "attention.head_count", "attention.head_count_kv",
    "attention.key_length", "attention.layer_norm_rms_epsilon", "attention.sliding_window", "rope.freq_base",
    "rope.scale_linear", "rope.scaling.type", "rope.scaling.factor", "rope.scaling.attn_factor",
})  # fmt: skip
_INFORMATIONAL_KEY_PREFIXES = (
    "vocab_size", "feed_forward_length", "pooling_type", "attention.layer_norm_epsilon", "rope.scaling.finetuned",
    "rope.scaling.original_context_length", "rope.scaling.yarn_",
)  # fmt: skip
"""These repeat a tensor's shape, or have no effect on the logits of a supported architecture and RoPE scaling."""


def read_gguf(path: Path) -> Checkpoint:
    gguf = import_dependency("gguf")
    with path.open("rb") as file:
        if file.read(4) != b"GGUF":
            raise GaiaError(f"{path} is not a GGUF file; for safetensors, pass their directory")
    try:
        reader = gguf.GGUFReader(path)
    except (ValueError, IndexError, KeyError, OverflowError, MemoryError) as error:
        cause = "has a tensor in an unknown scheme" if "QuantizationType" in str(error) else "is truncated or damaged"
        raise GaiaError(f"{path} {cause}: {error}") from None

    def get_setting(key: str, default: Any = _REQUIRED) -> Any:
        if (field := reader.get_field(key)) is None and default is _REQUIRED:
            raise GaiaError(f"{path} lacks the setting {key}")
        return default if field is None else field.contents()

    check_architecture(architecture := get_setting("general.architecture"), path)
    if get_setting("split.count", 1) > 1:
        raise GaiaError(f"{path} is one of several parts: join them with llama-gguf-split --merge")
    if reader.byte_order == "S":
        raise GaiaError(f"{path} is in the other byte order")
    tensors = {
        tensor.name: CheckpointTensor(
            tuple(tensor.shape.tolist()[::-1]), tensor.tensor_type.name.lower(), partial(_read_tensor, tensor)
        )
        for tensor in reader.tensors
    }
    for key in (f"{architecture}.{name}" for name in _APPLIED_KEYS):
        if isinstance(get_setting(key, None), list):
            raise GaiaError(f"{path}: the setting {key} must be one value, not a list with a value for each layer")
    head_count = get_setting(f"{architecture}.attention.head_count")
    head_size = get_setting(f"{architecture}.attention.key_length", 0)
    if not head_size:
        head_size = get_setting(f"{architecture}.embedding_length") // max(head_count, 1)
    _check_unapplied_keys(reader.fields, architecture, head_size, path)
    frequencies = _compute_frequencies(get_setting, architecture, head_size, path)
    if "rope_freqs.weight" in tensors and tensors["rope_freqs.weight"].shape == frequencies.shape:
        frequencies /= tensors.pop("rope_freqs.weight").read()
    return Checkpoint(
        source=str(path),
        layer_count=get_setting(f"{architecture}.block_count"),
        head_count=head_count,
        kv_head_count=get_setting(f"{architecture}.attention.head_count_kv", head_count),
        context_length=get_setting(f"{architecture}.context_length"),
        epsilon=get_setting(f"{architecture}.attention.layer_norm_rms_epsilon"),
        rope_frequencies=frequencies,
        is_rope_interleaved=architecture == "llama",
        tensors=tensors,
        tokenizer=build_tokenizer(lambda key, *default: get_setting(f"tokenizer.{key}", *default), path),
        rope_magnitude=get_setting(f"{architecture}.rope.scaling.attn_factor", 1.0),
        sliding_window=get_setting(f"{architecture}.attention.sliding_window", 0) or None,
    )


def _check_unapplied_keys(fields: Mapping[str, Any], architecture: str, head_size: int, path: Path) -> None:
    """Reject each key of the architecture that is not applied, unless its value has no effect. 0 means unset."""
    neutral_values = {
        "attention.causal": True,
        "attention.value_length": head_size,
        "rope.dimension_count": head_size,
        "tensor_data_layout": "Meta AI original pth",
    }
    for key, field in fields.items():
        prefix, _, name = key.partition(".")
        if prefix == architecture and name not in _APPLIED_KEYS and not name.startswith(_INFORMATIONAL_KEY_PREFIXES):
            check_setting(key, field.contents(), [neutral_values.get(name, 0)], path)


def _compute_frequencies(get_setting: GetSetting, architecture: str, head_size: int, path: Path) -> Array:
    frequencies = compute_rope_frequencies(get_setting(f"{architecture}.rope.freq_base", DEFAULT_ROPE_BASE), head_size)
    scaling_type = get_setting(f"{architecture}.rope.scaling.type", "linear")
    check_setting(f"{architecture}.rope.scaling.type", scaling_type, ["none", "linear"], path)
    # `rope.scale_linear` is the older name of `rope.scaling.factor`.
    factor = get_setting(f"{architecture}.rope.scaling.factor", get_setting(f"{architecture}.rope.scale_linear", 0))
    return frequencies / np.float32(factor) if factor and scaling_type == "linear" else frequencies


def _read_tensor(tensor: Any) -> Array:
    return np.asarray(tensor.data).view(BF16) if tensor.tensor_type.name == "BF16" else np.asarray(tensor.data)
