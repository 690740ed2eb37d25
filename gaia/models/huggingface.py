"""Reads a Hugging Face directory of safetensors, and downloads one by name."""

from __future__ import annotations

import re
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from gaia.dialects.elements import Array
from gaia.dialects.errors import GaiaError
from gaia.models.checkpoint import (
    DEFAULT_ROPE_BASE,
    FLOAT_SCHEMES,
    Checkpoint,
    CheckpointTensor,
    check_architecture,
    check_setting,
    compute_rope_frequencies,
    import_dependency,
)
from gaia.models.huggingface_tokenizer import read_tokenizer
from gaia.models.text_files import read_json

_GGUF_NAMES = {
    "model.embed_tokens": "token_embd", "model.norm": "output_norm", "lm_head": "output", "model.layers": "blk",
    "input_layernorm": "attn_norm", "self_attn.q_proj": "attn_q", "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v", "self_attn.o_proj": "attn_output", "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate", "mlp.up_proj": "ffn_up", "mlp.down_proj": "ffn_down",
}  # fmt: skip
_FILE_PATTERNS = (
    "*config.json", "tokenizer.json", "special_tokens_map.json", "chat_template.jinja", "model*.safetensors*",
)  # fmt: skip
_SUPPORTED_VALUES: dict[str, list[object]] = {
    "hidden_act": ["silu", "swish"],
    "is_causal": [True],
    "attention_chunk_size": [None],
    "per_layer_config": [None, {}],
}
"""For the optional settings of config.json that change the logits and are not applied."""
_QWEN_2_SLIDING_WINDOW = 4096


def download_model(name: str, progress: bool) -> Path:
    """The configuration comes first, so that no weights are fetched for a model that cannot run."""
    hub = import_dependency("huggingface_hub")
    quiet = {} if progress else {"tqdm_class": partial(import_dependency("tqdm").tqdm, disable=True)}
    try:
        check_architecture(read_json(Path(hub.hf_hub_download(name, "config.json"))).get("model_type"), name)
        return Path(hub.snapshot_download(name, allow_patterns=list(_FILE_PATTERNS), **quiet))
    except (GaiaError, MemoryError):
        raise
    except Exception as error:  # The hub's client raises its own errors, and those of its HTTP library.
        cause = next(iter(str(error).splitlines()), type(error).__name__)
        raise GaiaError(f"'{name}' is no file or directory, and Hugging Face did not serve it: {cause}") from None


def read_directory(directory: Path) -> Checkpoint:
    config = read_json(directory / "config.json")
    check_architecture(config.get("model_type"), directory)
    tensors = _read_tensors(directory)
    tokenizer = read_tokenizer(directory, config)
    try:
        _check_config(config, tensors, directory)
        _tie_embeddings(config, tensors, directory)
        head_count = int(config["num_attention_heads"])
        return Checkpoint(
            source=str(directory),
            layer_count=int(config["num_hidden_layers"]),
            head_count=head_count,
            kv_head_count=int(config.get("num_key_value_heads") or head_count),
            context_length=int(config["max_position_embeddings"]),
            epsilon=float(config.get("rms_norm_eps", 1e-6)),
            rope_frequencies=_compute_frequencies(
                config, int(config.get("head_dim") or config["hidden_size"] // head_count), directory
            ),
            is_rope_interleaved=False,
            tensors=tensors,
            tokenizer=tokenizer,
            sliding_window=_get_sliding_window(config),
        )
    except (AttributeError, KeyError, TypeError, ValueError, ZeroDivisionError) as error:
        raise GaiaError(f"{directory / 'config.json'} has a missing or bad setting: {error}") from None


def _check_config(config: dict[str, Any], tensors: dict[str, CheckpointTensor], directory: Path) -> None:
    if method := (config.get("quantization_config") or {}).get("quant_method"):
        raise GaiaError(f"{directory}: unknown scheme '{method}': use the unquantized model, or a GGUF file")
    for name, supported_values in _SUPPORTED_VALUES.items():
        if config.get(name) is not None:
            check_setting(name, config[name], supported_values, directory)
    for layer_type in config.get("layer_types") or ():
        check_setting("layer_types", layer_type, ["full_attention", "sliding_attention"], directory)
    if config["model_type"] == "llama" and "blk.0.attn_q.bias" in tensors and not config.get("attention_bias"):
        raise GaiaError(f"{directory}: the weights have q_proj.bias, but attention_bias is not set in config.json")


def _get_sliding_window(config: dict[str, Any]) -> int | None:
    if config["model_type"] == "qwen2":
        window = config.get("sliding_window", _QWEN_2_SLIDING_WINDOW) if config.get("use_sliding_window") else None
    else:
        window = config.get("sliding_window")
    return int(window) if window else None


def _tie_embeddings(config: dict[str, Any], tensors: dict[str, CheckpointTensor], directory: Path) -> None:
    """Remove a tied `lm_head` from `tensors`. As in `transformers`, one that differs from the embedding is kept."""
    head = tensors.get("output.weight")
    if not config.get("tie_word_embeddings"):
        if head is None:
            raise GaiaError(f"{directory}: the tensor lm_head.weight is missing, and the embedding is not tied")
    elif head is not None:
        embedding = tensors.setdefault("token_embd.weight", head)
        if head.scheme == embedding.scheme in FLOAT_SCHEMES and np.array_equal(head.read(), embedding.read()):
            del tensors["output.weight"]


def _compute_frequencies(config: dict[str, Any], head_size: int, directory: Path) -> Array:
    """As in `transformers`, `rope_scaling` replaces all of `rope_parameters`, and top-level keys are defaults."""
    key = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    rope = config.get(key) or {}
    if layer_types := [name for name, value in rope.items() if isinstance(value, dict)]:
        raise GaiaError(f"{directory}: {key} for each layer type is not supported: {', '.join(layer_types)}")
    rotary_fraction = rope.get("partial_rotary_factor", config.get("partial_rotary_factor"))
    check_setting("partial_rotary_factor", rotary_fraction, [None, 1], directory)
    base = rope.get("rope_theta") or config.get("rope_theta", DEFAULT_ROPE_BASE)
    frequencies = compute_rope_frequencies(base, head_size)
    match rope.get("rope_type") or rope.get("type", "default"):
        case "default":
            return frequencies
        case "linear":
            return np.asarray(frequencies / np.float32(rope["factor"]))
        case "llama3":
            # For this key alone, the top-level value has priority.
            original_context = (rope | config).get("original_max_position_embeddings")
            rotations = (original_context or config["max_position_embeddings"]) * frequencies / (2 * np.pi)
            low = rope["low_freq_factor"]
            high = rope["high_freq_factor"]
            blend = np.clip((rotations - low) / (high - low), 0, 1)
            return np.asarray((1 - blend) * frequencies / rope["factor"] + blend * frequencies, np.float32)
        case other:
            raise GaiaError(f"{directory}: unknown RoPE scaling '{other}': Gaia has linear and llama3")


def _read_tensors(directory: Path) -> dict[str, CheckpointTensor]:
    safetensors = import_dependency("safetensors")
    tensors = {}
    has_single_file = (directory / "model.safetensors").is_file()
    index = {} if has_single_file else read_json(directory / "model.safetensors.index.json", optional=True)
    shards = index.get("weight_map", {})
    for path in (directory / Path(name).name for name in sorted({*shards.values()} or {"model.safetensors"})):
        if not path.is_file():
            raise GaiaError(f"{directory} has no {path.name}")
        try:
            file = safetensors.safe_open(path, "numpy")
        except safetensors.SafetensorError as error:
            raise GaiaError(f"{path} is truncated or damaged: {error}") from None
        for name in (key for key in file.keys() if not key.endswith("inv_freq")):  # noqa: SIM118
            view = file.get_slice(name)
            renamed = re.sub("|".join(map(re.escape, _GGUF_NAMES)), lambda match: _GGUF_NAMES[match[0]], name)
            tensors[renamed] = CheckpointTensor(
                tuple(view.get_shape()), view.get_dtype().lower(), partial(file.get_tensor, name)
            )
    return tensors
