"""Long reductions: batch statistics of images, norms of long signals, and softmax over a very long row."""

from typing import Any

import numpy as np
import torch
from rows import BF16, F32, make_family_row

_DTYPES = (F32, BF16, F32)
ROWS = [
    make_family_row(
        __name__,
        "batch_norm",
        lambda b, c, s: [(b, c, s), (c, 1), (c, 1)],
        _DTYPES,
        b=(64, 16),
        c=(256, 128),
        s=(3136, 3136),
    ),
    make_family_row(__name__, "signal_norm", lambda m, n: [(m, n)], _DTYPES, m=(512, 64), n=(160000, 160000)),
    make_family_row(__name__, "log_softmax", lambda m, n: [(m, n)], _DTYPES, m=(32, 4), n=(1 << 21, 1 << 21)),
]


def batch_norm(x: Any, scale: Any, shift: Any) -> Any:
    normal = (x - x.mean((0, 2), keepdims=True)) / np.sqrt(x.var((0, 2), keepdims=True) + 1e-5)
    return np.maximum(normal * scale + shift, 0)


def batch_norm_torch(x: Any, scale: Any, shift: Any) -> Any:
    return torch.nn.functional.batch_norm(x, None, None, scale[:, 0], shift[:, 0], training=True).relu()


def batch_norm_jax(x: Any, scale: Any, shift: Any) -> Any:
    import jax

    return jax.nn.relu(jax.nn.standardize(x.astype("float32"), (0, 2)) * scale + shift).astype(x.dtype)


def signal_norm(x: Any) -> Any:
    centred = x - x.mean(1, keepdims=True)
    return centred / np.abs(centred).max(1, keepdims=True)


def signal_norm_torch(x: Any) -> Any:
    centred = x - x.mean(1, keepdim=True)
    return centred / centred.abs().amax(1, keepdim=True)


def signal_norm_jax(x: Any) -> Any:
    centred = x - x.mean(1, keepdims=True)
    return centred / abs(centred).max(1, keepdims=True)


def log_softmax(x: Any) -> Any:
    shifted = x - x.max(1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(1, keepdims=True))


def log_softmax_torch(x: Any) -> Any:
    return x.log_softmax(1)


def log_softmax_jax(x: Any) -> Any:
    import jax

    return jax.nn.log_softmax(x.astype("float32"), 1).astype(x.dtype)
