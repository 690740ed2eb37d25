"""Makes a function that is not replayed defer and compile its array operations, however small the arrays."""

from contextlib import contextmanager
from unittest import mock

from gaia.frontend.retrace import retracer, tape


@contextmanager
def defer_all_operations():
    with (
        mock.patch.object(tape, "MIN_DEFERRED_ELEMENTS", 0),
        mock.patch.object(tape, "MIN_FUSED_OPERATIONS", 0),
        mock.patch.object(retracer, "ELEMENTS_PER_HOOK", 0),
    ):
        yield
