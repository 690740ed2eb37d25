"""The translation table, keyed by ONNX op type.

A translation takes the inputs in order, None for an omitted one, and the attributes by name, with the
standard's defaults filled in. So one parameter serves for what was an attribute in old opsets and is an input in new
ones. If it names them, it is also given the `opset` and the number of `outputs`. Each input is a traced array, or a
NumPy array if it is static. It may return `NotImplemented`, to leave a case to the standard's function body.
"""

from typing import Any

import numpy as np

from gaia.frontend.tracer import Tracer
from gaia.graphs.table import TranslationTable

translates = TranslationTable()


def to_static(value: Any) -> Any:
    """Return the contents of `value`, an input or attribute that determines a shape, as Python numbers."""
    if isinstance(value, Tracer):
        value = value.contents("it determines a shape or an axis, which Gaia must know when it compiles")
    return None if value is None else np.asarray(value).tolist()


def to_static_scalar(value: Any) -> Any:
    """As `to_static`, for a scalar, which exporters often wrap in a vector."""
    return np.asarray(to_static(value)).item()
