"""Attaches a source location to an exception inside a pass, for `run_pass` to report. Its type does not change."""

from xdsl.dialects.builtin import LocationAttr
from xdsl.ir import Operation

from gaia.dialects.verification import find_location

_LOCATION_ATTRIBUTE = "gaia_location"


def attach_error_location(error: Exception, op: Operation) -> None:
    """Records that `error` was raised while `op` was being rewritten. The first record is the innermost, and stays."""
    vars(error).setdefault(_LOCATION_ATTRIBUTE, find_location(op))


def get_error_location(error: Exception) -> LocationAttr | None:
    return vars(error).get(_LOCATION_ATTRIBUTE)
