"""One call of a function that is not replayed."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from gaia.frontend.retrace.hooks import Hooks
from gaia.frontend.retrace.lazy_values import force
from gaia.frontend.retrace.programs import CallState, SegmentCache
from gaia.frontend.retrace.tape import Tape
from gaia.frontend.retrace.transfers import Transfers

ELEMENTS_PER_HOOK = 2000
"""Compiled operations must cover so many elements to make up for the time of one hook call."""


class Retracer:
    def __init__(self, function: Callable[..., Any], jit: Callable[..., Any]) -> None:
        self._function = function
        self._jit = jit
        self._programs = SegmentCache(jit)
        self._call_indices = itertools.count()
        self._is_profitable: dict[int, bool] = {}
        """Whether recording pays, by the bit length of the size of the largest host argument."""

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        transfers = Transfers()
        args = tuple(map(transfers.import_argument, args))
        kwargs = {name: transfers.import_argument(value) for name, value in kwargs.items()}
        sizes = (argument.size for argument in (*args, *kwargs.values()) if type(argument) is np.ndarray)
        size_class = max(sizes, default=0).bit_length()
        if transfers.home is None and not self._is_profitable.get(size_class, True):
            return self._function(*args, **kwargs)
        call = CallState(next(self._call_indices), size_class not in self._is_profitable)
        tape = Tape(transfers, partial(self._programs.run_compiled, call))
        hooks = Hooks(tape, transfers)
        try:
            if (rewritten := hooks.rewrite(self._function)) is None:
                result = self._function(*map(force, args), **{name: force(value) for name, value in kwargs.items()})
            else:
                result = rewritten(*args, **kwargs)
            tape.flush()
            if call.is_first:
                is_profitable = tape.gained_element_count >= hooks.call_count * ELEMENTS_PER_HOOK
                self._is_profitable[size_class] = is_profitable or transfers.has_device_arrays
            return transfers.export(result)
        finally:
            transfers.write_back(self._jit)
