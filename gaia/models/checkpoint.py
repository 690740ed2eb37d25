"""A model's settings and tensors, independent of the file format. Tensors have their GGUF names."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import numpy as np

from gaia.dialects.elements import Array, Shape
from gaia.dialects.errors import GaiaError
from gaia.models.tokenizer import Tokenizer

ARCHITECTURES = ("llama", "qwen2")
FLOAT_SCHEMES = ("f32", "f16", "bf16")
DEFAULT_ROPE_BASE = 1e4


def import_dependency(name: str) -> Any:
    try:
        return import_module(name)
    except ImportError:
        raise GaiaError(f"language models need the package {name}: pip install 'gaia-compiler[llm]'") from None


def check_architecture(name: object, source: object) -> None:
    if name not in ARCHITECTURES:
        raise GaiaError(f"{source}: unknown architecture '{name}': Gaia runs {' and '.join(ARCHITECTURES)}")


def check_setting(name: str, value: object, supported_values: Sequence[object], source: object) -> None:
    if value not in supported_values:
        supported = " or ".join(map(repr, supported_values))
        raise GaiaError(f"{source}: the setting {name} = {value!r} is not supported: it must be {supported}")


@dataclass(frozen=True)
class CheckpointTensor:
    shape: Shape
    scheme: str
    read: Callable[[], Array]
    """Returns floats, or the bytes of each row for a quantized matrix."""


@dataclass(frozen=True)
class Checkpoint:
    source: str
    layer_count: int
    head_count: int
    kv_head_count: int
    context_length: int
    """The maximum sequence length in training."""
    epsilon: float
    rope_frequencies: Array
    """The angular frequency of each pair of a head's elements."""
    is_rope_interleaved: bool
    """Whether RoPE pairs adjacent rows of the queries and keys, rather than the two halves of a head."""
    tensors: Mapping[str, CheckpointTensor]
    tokenizer: Tokenizer | None
    rope_magnitude: float = 1.0
    """The factor of RoPE's cosines and sines."""
    sliding_window: int | None = None
    """Attention is always full, which equals sliding-window attention only in a context of up to this many tokens."""

    def __post_init__(self) -> None:
        counts = self.layer_count, self.head_count, self.kv_head_count, self.context_length
        if min(counts) < 1 or self.head_count % self.kv_head_count:
            raise GaiaError(
                f"{self.source}: the sizes are invalid: {self.layer_count} layers, {self.head_count} heads, "
                f"{self.kv_head_count} key heads, context {self.context_length}"
            )
        if not (np.isfinite(self.rope_frequencies) & (self.rope_frequencies >= 0)).all():
            raise GaiaError(f"{self.source}: the RoPE base and scaling factors must be positive")


def compute_rope_frequencies(base: float, head_size: int) -> Array:
    """Compute in f32 throughout, to match the rounding in training."""
    return 1 / np.float32(base) ** (np.arange(0, head_size, 2, dtype=np.float32) / np.float32(head_size))
