"""The translation table, keyed by ATen name: `add` for every overload, or `max.dim` for one.

A translation takes the op's arguments, with dtypes as NumPy's. If it names them, it is also given `expected` and
`first_example`, which describe its result and its first argument in PyTorch's example. Its results are cast to
the dtypes of `expected`. One of several may be a function, which is called only if the graph uses that result.
If a translation raises, the op falls back to PyTorch.
"""

from typing import Any

import numpy as np

from gaia.dialects.elements import DType, kind
from gaia.frontend.tracer import Tracer
from gaia.frontend.values import Value, as_array
from gaia.graphs.table import TranslationTable

translates = TranslationTable()


def converted(value: Any, dtype: DType) -> Value:
    """Convert a tensor or a number to an array of `dtype`. Integers wrap."""
    if not isinstance(value, Tracer):
        return as_array(np.array(value).astype(dtype)[()])
    return as_array(value.real if kind(value.dtype) == "c" and kind(dtype) not in "bc" else value, dtype)


def as_vector(x: Value) -> Value:
    """Reshape a tensor of rank 0 to [1], because PyTorch lets an op name its axis 0 or -1."""
    return x if x.ndim else x.reshape(1)
