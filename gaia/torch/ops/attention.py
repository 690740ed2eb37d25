"""`scaled_dot_product_attention`. PyTorch has chosen one of four kernels by now, which differ in what they save."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gaia import ops
from gaia.frontend.registry import make_unsupported_error
from gaia.frontend.values import Value, iota
from gaia.graphs.indexing import pad_or_crop
from gaia.graphs.normalization import layer_norm, log_sum_exp, to_compute_dtype
from gaia.graphs.table import fill_defaults
from gaia.torch.ops.table import translates

_ROW_ALIGNMENT = 32
"""The memory-efficient kernel pads the query axis of its saved logsumexp to a multiple of this."""


class _AttentionCall:
    """The operands of one attention call. `q`, `k` and `v` are [batch, heads, length, head size]."""

    def __init__(self, q: Value, k: Value, v: Value, mask: Any, dropout: float, causal: bool, scale: Any) -> None:
        if dropout:
            raise make_unsupported_error("attention with dropout")
        self.q = q
        self.k = k
        self.v = v
        self.mask = mask
        self.causal = causal
        self.scale = q.shape[-1] ** -0.5 if scale is None else scale

    def compute_output(self) -> Value:
        return ops.attention(self.q, self.k, self.v, mask=self.mask, causal=self.causal, scale=self.scale)

    def _repeat_kv_heads(self, kv: Value) -> Value:
        head_count = self.q.shape[1]
        return kv if kv.shape[1] == head_count else np.repeat(kv, head_count // kv.shape[1], 1)

    def _compute_scores(self) -> Value:
        scores = to_compute_dtype(self.q) @ to_compute_dtype(self._repeat_kv_heads(self.k)).mT * self.scale
        if self.causal:
            scores = np.where(iota(scores.shape[-2])[:, None] >= iota(scores.shape[-1]), scores, -np.inf)
        return scores if self.mask is None else scores + to_compute_dtype(self.mask)

    def compute_logsumexp(self) -> Value:
        """Return the logsumexp of each query's scores, or 0 if all its keys are masked."""
        logsumexp = log_sum_exp(self._compute_scores(), (-1,), keepdims=False)
        return np.where(logsumexp == -np.inf, 0, logsumexp)

    def make_flash_results(self, compute_logsumexp: Callable[[], Value]) -> Sequence[Value]:
        """Return the result tuple of the flash and cuDNN kernels."""
        return self.compute_output(), compute_logsumexp, None, None, self.q.shape[2], self.k.shape[2], None, None, None

    def compute_gradients(self, gradient: Value, result: Value, logsumexp: Value) -> list[Value]:
        """Return the gradients of q, k, v and the scores."""
        q = self.q
        k = self._repeat_kv_heads(self.k)
        v = self._repeat_kv_heads(self.v)
        row_logsumexp = logsumexp.reshape(logsumexp.shape[:3])[..., : q.shape[2], None]
        weights = np.exp(self._compute_scores() - row_logsumexp)
        delta = (to_compute_dtype(gradient) * to_compute_dtype(result)).sum(-1, keepdims=True)
        score_gradient = weights * (to_compute_dtype(gradient @ v.mT) - delta)
        qk_gradient = (score_gradient * self.scale).astype(q.dtype)
        k_gradient = qk_gradient.mT @ q
        v_gradient = weights.astype(q.dtype).mT @ gradient
        kv_head_count = self.k.shape[1]
        if kv_head_count != q.shape[1]:
            k_gradient, v_gradient = (
                x.reshape(len(x), kv_head_count, -1, *x.shape[2:]).sum(2) for x in (k_gradient, v_gradient)
            )
        return [qk_gradient @ k, k_gradient, v_gradient, score_gradient]


@translates("_scaled_dot_product_flash_attention_for_cpu")
def flash_attention_for_cpu(
    q: Value, k: Value, v: Value, dropout: float = 0, causal: bool = False, *, attn_mask: Any = None, scale: Any = None
) -> Sequence[Value]:
    attention = _AttentionCall(q, k, v, attn_mask, dropout, causal, scale)
    return attention.compute_output(), attention.compute_logsumexp


@translates("_scaled_dot_product_flash_attention_for_cpu_backward")
def flash_attention_for_cpu_backward(
    gradient: Value, q: Value, k: Value, v: Value, *rest: Any, attn_mask: Any = None, scale: Any = None
) -> Any:
    result, logsumexp, dropout, causal = rest
    attention = _AttentionCall(q, k, v, attn_mask, dropout, causal, scale)
    return attention.compute_gradients(gradient, result, logsumexp)[:3]


def _make_flash_call(q: Value, k: Value, v: Value, dropout: float, causal: bool, scale: Any) -> _AttentionCall:
    """This kernel aligns a causal mask with the last key, not the first."""
    if causal and q.shape[2] != k.shape[2]:
        raise make_unsupported_error("causal flash attention with unequal lengths")
    return _AttentionCall(q, k, v, None, dropout, causal, scale)


@translates("_scaled_dot_product_flash_attention.default")
def flash_attention(
    q: Value, k: Value, v: Value, dropout: float = 0, causal: bool = False, debug: bool = False, *, scale: Any = None
) -> Sequence[Value]:
    attention = _make_flash_call(q, k, v, dropout, causal, scale)
    return attention.make_flash_results(attention.compute_logsumexp)


@translates("_scaled_dot_product_flash_attention_backward")
def flash_attention_backward(
    gradient: Value, q: Value, k: Value, v: Value, *rest: Any, scale: Any = None
) -> Sequence[Value]:
    result, logsumexp, *_, dropout, causal, _seed, _offset = rest
    return _make_flash_call(q, k, v, dropout, causal, scale).compute_gradients(gradient, result, logsumexp)[:3]


@translates("_scaled_dot_product_efficient_attention")
def efficient_attention(
    q: Value, k: Value, v: Value, mask: Any, saves: bool, dropout: float = 0, causal: bool = False, *, scale: Any = None
) -> Sequence[Value]:
    attention = _AttentionCall(q, k, v, mask, dropout, causal, scale)
    length = q.shape[2]
    widths = [(0, -length % _ROW_ALIGNMENT if saves else -length)]
    return attention.compute_output(), lambda: pad_or_crop(attention.compute_logsumexp(), widths), None, None


@translates("_scaled_dot_product_efficient_attention_backward")
def efficient_attention_backward(
    gradient: Value, q: Value, k: Value, v: Value, *rest: Any, scale: Any = None
) -> Sequence[Value]:
    mask, result, logsumexp, _seed, _offset, dropout, _output_mask, causal = fill_defaults(rest, *[False] * 8)
    return _AttentionCall(q, k, v, mask, dropout, causal, scale).compute_gradients(gradient, result, logsumexp)


@translates("_scaled_dot_product_cudnn_attention")
def cudnn_attention(
    q: Value, k: Value, v: Value, mask: Any, _: bool, *rest: Any, scale: Any = None, expected: Any
) -> Any:
    dropout, causal = fill_defaults(rest, 0, False)[:2]
    attention = _AttentionCall(q, k, v, mask, dropout, causal, scale)
    shape = (*q.shape[:3], 1)[: len(expected[1].shape)]
    return attention.make_flash_results(lambda: attention.compute_logsumexp().reshape(shape))


@translates("_scaled_dot_product_cudnn_attention_backward")
def cudnn_attention_backward(
    gradient: Value, q: Value, k: Value, v: Value, *rest: Any, scale: Any = None
) -> Sequence[Value]:
    result, logsumexp, _seed, _offset, mask, *_, dropout, causal = rest
    return _AttentionCall(q, k, v, mask, dropout, causal, scale).compute_gradients(gradient, result, logsumexp)[:3]


def _apply_linear(x: Value, weight: Value, bias: Value) -> Value:
    return x @ weight.T + bias


@translates("_native_multi_head_attention")
def multi_head_attention(q: Value, k: Value, v: Value, width: int, heads: int, *rest: Any) -> Sequence[Value]:
    """The inference fast path of `nn.MultiheadAttention`. Its mask is true where a key is masked out."""
    weight, bias, *output_projection = rest[:4]
    mask, need_weights, average_weights, mask_type = fill_defaults(rest[4:], None, True, True, None)
    if q is k is v:
        parts = np.split(_apply_linear(q, weight, bias), 3, -1)
    else:
        parts = list(map(_apply_linear, (q, k, v), np.split(weight, 3), np.split(bias, 3)))
    q, k, v = (part.reshape(*part.shape[:2], heads, width // heads).swapaxes(1, 2) for part in parts)
    if mask is None and not need_weights:
        weights = None
        attended = ops.attention(q, k, v)
    else:
        scores = (q @ k.mT) * (width // heads) ** -0.5
        if mask is not None:
            scores = np.where(mask[:, None, None] if mask.ndim == 2 and mask_type != 0 else mask, -np.inf, scores)
        weights = ops.softmax(scores)
        attended = weights @ v
    result = _apply_linear(attended.swapaxes(1, 2).reshape(len(q), q.shape[2], width), *output_projection)
    return result, None if weights is None or not need_weights else weights.mean(1) if average_weights else weights


@translates("_transformer_encoder_layer_fwd")
def transformer_encoder_layer(x: Value, width: int, heads: int, *rest: Any) -> Value:
    """The inference fast path of `nn.TransformerEncoderLayer`."""
    projections = rest[:4]
    use_gelu, norm_first, epsilon = rest[4:7]
    norms = rest[7:11]
    dense = rest[11:15]
    mask, mask_type = fill_defaults(rest[15:], None, None)

    def apply_attention(x: Value) -> Value:
        return multi_head_attention(x, x, x, width, heads, *projections, mask, False, False, mask_type)[0]

    def apply_feed_forward(x: Value) -> Value:
        hidden = _apply_linear(x, *dense[:2])
        return _apply_linear(ops.gelu(hidden, "none") if use_gelu else ops.relu(hidden), *dense[2:])

    for layer, (weight, bias) in ((apply_attention, norms[:2]), (apply_feed_forward, norms[2:])):
        normalized = layer_norm(x if norm_first else x + layer(x), [-1], weight, bias, epsilon)[0].astype(x.dtype)
        x = x + layer(normalized) if norm_first else normalized
    return x
