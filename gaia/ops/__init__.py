"""What NumPy lacks. Each op works inside `gaia.jit`, and on plain arrays."""

from gaia.frontend.control import cond, fori_loop, scan, while_loop
from gaia.ops.grids import avg_pool2d, conv, conv2d, max_pool2d, resize2d, stencil
from gaia.ops.neural import (
    attend,
    attention,
    erf,
    gather_dequant,
    gelu,
    gemv,
    relu,
    rope,
    rsqrt,
    sigmoid,
    silu,
    softmax,
)
from gaia.ops.sparse import frnn, knn, range_search, scatter, scatter_accum, top_k

__all__ = [
    "attend",
    "attention",
    "avg_pool2d",
    "cond",
    "conv",
    "conv2d",
    "erf",
    "fori_loop",
    "frnn",
    "gather_dequant",
    "gelu",
    "gemv",
    "knn",
    "max_pool2d",
    "range_search",
    "relu",
    "resize2d",
    "rope",
    "rsqrt",
    "scan",
    "scatter",
    "scatter_accum",
    "sigmoid",
    "silu",
    "softmax",
    "stencil",
    "top_k",
    "while_loop",
]
