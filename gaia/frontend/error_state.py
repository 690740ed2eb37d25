"""`np.errstate`. Kernels report no floating-point errors, so they run only where NumPy would at most warn."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import Context

import numpy as np

from gaia.frontend.trace import Trace


def _make_state_reader() -> Callable[[], object]:
    """Returns a function whose result is the same object only while NumPy's error state is unchanged.

    `np.seterr` sets a context variable. Reading that takes 30 ns, and `np.geterr` a microsecond.
    """
    context = Context()
    context.run(np.seterr, all="ignore")
    return next((variable.get for variable in context), object)


_get_error_state = _make_state_reader()

SILENT_MODES = {None, "ignore", "warn"}
TRAP_CAUSE = "kernels do not report floating-point errors, as np.errstate asks"


def traps_float_errors() -> bool:
    """Whether `np.errstate` asks for more than a warning."""
    return not SILENT_MODES.issuperset(np.geterr().values())


def guard_error_state(trace: Trace) -> None:
    if traps_float_errors():
        trace.abort(TRAP_CAUSE)
    script = trace.script
    is_unchanged = f"{script.call(_get_error_state)} is {script.bind(_get_error_state())}"
    script.require(f"{is_unchanged} or not {script.call(traps_float_errors)}")
