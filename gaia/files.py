"""Atomic file writes: a reader never sees a partial file, and a killed process never leaves one."""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

PARTIAL_SUFFIX = ".partial"
_FD_DIRECTORY = "/proc/self/fd"


@contextmanager
def _create_and_link(path: Path) -> Iterator[BinaryIO]:
    """Create `path`. With `O_TMPFILE` it is linked only once it is complete, so a killed process leaves no file."""
    descriptor = None
    if os.path.isdir(_FD_DIRECTORY):
        with suppress(AttributeError, OSError):
            descriptor = os.open(path.parent, os.O_TMPFILE | os.O_WRONLY, 0o666)
    with open(path, "xb") if descriptor is None else open(descriptor, "wb") as stream:
        yield stream
        if descriptor is not None:
            stream.flush()
            # Only with a descriptor in `src_dir_fd` does Python call `linkat`, which can follow the link.
            os.link(f"{_FD_DIRECTORY}/{descriptor}", path, src_dir_fd=descriptor, follow_symlinks=True)


@contextmanager
def write_atomically(path: str | Path) -> Iterator[BinaryIO]:
    """Yield a stream whose contents replace `path` when the block exits without an exception."""
    if os.path.exists(path) and not os.path.isfile(path):
        with open(path, "wb") as stream:  # A pipe or a terminal cannot be replaced.
            yield stream
        return
    final_path = Path(os.path.realpath(path))
    partial_path = final_path.with_name(f".{os.urandom(8).hex()}{PARTIAL_SUFFIX}")
    try:
        with _create_and_link(partial_path) as stream:
            with suppress(FileNotFoundError):
                os.fchmod(stream.fileno(), stat.S_IMODE(final_path.stat().st_mode))
            yield stream
        os.replace(partial_path, final_path)
    except OSError as error:
        error.filename = str(path)
        raise
    finally:
        with suppress(OSError):
            partial_path.unlink()
