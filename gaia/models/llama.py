"""The Llama family as NumPy programs. Each takes the weights and a state, and updates the state in place."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from gaia import ops
from gaia.ops.quantized import QuantizedArray

_SCHEMES = {"float32": "f32", "float16": "f16", "bfloat16": "bf16"}

_MIN_TILED_ATTENTION_QUERIES = 64


@dataclass(frozen=True)
class LlamaLayer:
    """A matrix is [outputs, inputs], as a plain array or a `QuantizedArray`."""

    attention_norm: Any
    qkv: tuple[Any, ...]
    """The rows for queries, keys and values: one matrix, unless their schemes differ. RoPE pairs adjacent rows."""
    qkv_bias: Any
    output: Any
    feed_forward_norm: Any
    gate_up: Any
    """The gate and up projections, with their rows interleaved."""
    down: Any


@dataclass(frozen=True)
class LlamaWeights:
    embedding: Any
    layers: tuple[LlamaLayer, ...]
    norm: Any
    head: Any
    """None if it is tied to the embedding."""
    rope_frequencies: Any
    epsilon: float
    rope_magnitude: float = 1.0


@dataclass(frozen=True)
class DecoderState:
    kv_cache: tuple[tuple[Any, Any], ...]
    """For each layer, keys and values [context, KV heads, head size]. Matmul inputs have the same dtype."""
    token: Any
    """[1]: the next token, which is not yet in the cache."""
    position: Any
    """[1]: its position."""
    logits: Any


def apply_linear(x: Any, matrix: Any, dtype: Any = np.float32) -> Any:
    if isinstance(matrix, QuantizedArray):
        return matrix.times(x, dtype)
    return ops.gemv(matrix, x, _SCHEMES[matrix.dtype.name], dtype=dtype)


def rms_norm(x: Any, gain: Any, epsilon: float) -> Any:
    return x * ops.rsqrt((x * x).mean(-1, keepdims=True) + epsilon) * gain


def apply_rope(x: Any, cos: Any, sin: Any) -> Any:
    even, odd = x[..., 0::2], x[..., 1::2]
    return np.stack([even * cos - odd * sin, even * sin + odd * cos], -1).reshape(x.shape)


def attend_to_cache(q: Any, keys: Any, values: Any, positions: Any) -> Any:
    if len(q) < _MIN_TILED_ATTENTION_QUERIES or keys.dtype == np.float32:
        return ops.attend(q, keys, values, positions)
    causal_mask = np.arange(len(keys)) <= positions[:, None]
    return ops.attention(q.swapaxes(0, 1), keys.swapaxes(0, 1), values.swapaxes(0, 1), mask=causal_mask).swapaxes(0, 1)


def run_layers(weights: LlamaWeights, state: DecoderState, tokens: Any, positions: Any, last_index: Any = 0) -> Any:
    """Return the final hidden state of `tokens[last_index]`, and write all keys and values to the KV cache."""
    token_count = len(tokens)
    context, kv_head_count, head_size = state.kv_cache[0][0].shape
    dtype = state.kv_cache[0][0].dtype
    slots = np.clip(positions[0], 0, context - token_count) + np.arange(token_count, dtype=np.int32)
    x = weights.embedding[np.clip(tokens, 0, weights.embedding.shape[0] - 1)].astype(np.float32)
    angles = positions[:, None, None].astype(np.float32) * weights.rope_frequencies
    cos, sin = np.cos(angles), np.sin(angles)
    if weights.rope_magnitude != 1:
        cos = cos * weights.rope_magnitude
        sin = sin * weights.rope_magnitude

    def split_heads(qkv: Any) -> list[Any]:
        return np.split(qkv.reshape(*qkv.shape[:-1], -1, head_size), [-2 * kv_head_count, -kv_head_count], -2)

    for depth, (layer, (keys, values)) in enumerate(zip(weights.layers, state.kv_cache, strict=True), 1):
        h = rms_norm(x, layer.attention_norm, weights.epsilon).astype(dtype)
        q, k, v = split_heads(np.concatenate([apply_linear(h, matrix) for matrix in layer.qkv], -1))
        if layer.qkv_bias is not None:
            q, k, v = map(np.add, (q, k, v), split_heads(layer.qkv_bias))
        keys[slots] = apply_rope(k, cos, sin)
        values[slots] = v
        h = attend_to_cache(apply_rope(q, cos, sin).astype(dtype), keys, values, positions).reshape(token_count, -1)
        if depth == len(weights.layers):
            x = x[last_index][None]
            h = h[last_index][None]
        x = x + apply_linear(h, layer.output)
        h = apply_linear(rms_norm(x, layer.feed_forward_norm, weights.epsilon).astype(dtype), layer.gate_up, dtype)
        x = x + apply_linear(ops.silu(h[:, 0::2]) * h[:, 1::2], layer.down)
    return x[0]


def predict_token(weights: LlamaWeights, state: DecoderState, x: Any, position: Any) -> None:
    """Set the state's logits and greedy next token from the hidden state `x` at `position`."""
    h = rms_norm(x, weights.norm, weights.epsilon).astype(state.kv_cache[0][0].dtype)
    state.logits[:] = apply_linear(h, weights.embedding if weights.head is None else weights.head)
    next_token = state.logits.argmax()
    next_position = position + 1
    state.token[0] = next_token
    state.position[0] = next_position


def decode_token(weights: LlamaWeights, state: DecoderState) -> None:
    """Run one decode step: consume the state's token and predict the next."""
    predict_token(weights, state, run_layers(weights, state, state.token, state.position), state.position[0])


def prefill_tokens(weights: LlamaWeights, state: DecoderState, tokens: Any, bounds: Any) -> None:
    """Prefill one chunk. `bounds` holds the position of `tokens[0]` and the index of the last non-padding token."""
    start_position = bounds[0]
    last_index = np.clip(bounds[1], 0, len(tokens) - 1)
    x = run_layers(weights, state, tokens, start_position + np.arange(len(tokens)), last_index)
    predict_token(weights, state, x, start_position + last_index)
