"""Lets each op, which is written for traced arrays, take plain ones too."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, cast

from gaia.frontend.jit import Jitted
from gaia.frontend.trace import active_trace


def op[FunctionT: Callable[..., Any]](function: FunctionT) -> FunctionT:
    """Inside `gaia.jit`, `function` is traced into the current program. Outside, it is compiled on its own."""
    # All callers share this object, so varying sizes do not indicate a dynamic dimension.
    jitted = Jitted(function, strict=True, dynamic=False)

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return (function if active_trace() else jitted)(*args, **kwargs)

    return cast(FunctionT, wrapper)
