"""NumPy baselines for the rows whose program uses `gaia.ops`, where a comparable one exists."""

from typing import Any

import numpy as np
from programs import softmax


def swiglu(x: Any, gate: Any, up: Any) -> Any:
    gated = x @ gate.T
    with np.errstate(over="ignore"):
        return gated / (1 + np.exp(-gated)) * (x @ up.T)


def attention(q: Any, k: Any, v: Any) -> Any:
    scores = q * q.shape[-1] ** -0.5 @ k.swapaxes(-1, -2)
    return softmax(np.where(np.tri(q.shape[-2], dtype=bool), scores, -np.inf)) @ v
