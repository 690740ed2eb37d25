"""ATen's ops as NumPy and `gaia.ops` calls on traced arrays."""

from gaia.torch.ops import attention, elementwise, indexing, layers, ranges, reductions, shapes  # noqa: F401
from gaia.torch.ops.table import translates as TRANSLATIONS

BORROWED_DECOMPOSITIONS = (
    "_batch_norm_no_update", "_batch_norm_with_update_functional", "_native_batch_norm_legit",
    "_native_batch_norm_legit_functional", "adaptive_max_pool2d", "addmv", "batch_norm_backward", "dist", "elu",
    "linalg_vector_norm", "narrow_copy", "native_batch_norm", "rot90", "unbind_copy", "upsample_nearest2d_backward",
)  # fmt: skip
"""Ops outside PyTorch's table for Core ATen, whose decompositions by PyTorch serve all the same."""

__all__ = ["BORROWED_DECOMPOSITIONS", "TRANSLATIONS"]
