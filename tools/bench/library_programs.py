"""Rows for which a library has a better algorithm than PyTorch and JAX can be given."""

from __future__ import annotations

from typing import Any

import cupy
from cupyx.scipy.spatial import KDTree


def knn(queries: Any, points: Any) -> Any:
    return KDTree(cupy.from_dlpack(points)).query(cupy.from_dlpack(queries), 16)[0]
