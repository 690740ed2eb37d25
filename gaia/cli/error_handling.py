"""Turns a command's exceptions into a one-line message and an exit status."""

import atexit
import gc
import os
import sys
import traceback
import warnings
from collections.abc import Callable


def run_command(program: str, command: Callable[[], int], *, show_traceback: bool) -> int:
    """Run `command` and return its exit status. An exception is printed as one message, unless `show_traceback`."""
    # Imports and IR create many objects and little garbage. By default, collection takes a third of the run time.
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: sys.stderr.write(f"{program}: warning: {message}\n")  # type: ignore[assignment]
            status = command()
        sys.stdout.flush()
        return status
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Exception as error:
        if show_traceback:
            raise
        print(f"{program}: error: {_format_error(error)}", file=sys.stderr)
        return 1


def _format_error(error: Exception) -> str:
    from xdsl.utils.exceptions import DiagnosticException

    if isinstance(error, DiagnosticException):
        return str(error)
    if isinstance(error, OSError):
        return f"{error.filename}: {error.strerror}" if error.filename else str(error)
    if isinstance(error, MemoryError):
        return str(error) or "out of memory"
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return (
        f"a fault in Gaia: {type(error).__name__}: {error} (at {os.path.basename(frame.filename)}:{frame.lineno}). "
        "Please report it, with the output of --traceback."
    )
