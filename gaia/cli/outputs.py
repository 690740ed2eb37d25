"""Prevents a command from overwriting a file that it reads."""

import os
import sys
from collections.abc import Sequence
from contextlib import suppress

from gaia.dialects.errors import GaiaError


def check_output_path(output_path: str | None, program_path: str, input_paths: Sequence[str] = ()) -> None:
    """Reject an `output_path` that is the same file as the program or an input. A program of `-` is standard input."""
    if output_path is None or not os.path.isfile(output_path):
        return
    read_paths = [program_path, *input_paths]
    if program_path.lower().endswith(".onnx"):
        from gaia.onnx.loading import list_external_files

        read_paths += map(str, list_external_files(program_path))
    for path in read_paths:
        with suppress(OSError, ValueError):  # An input may be a number, and a missing file gets its own error later.
            if os.path.samestat(os.stat(output_path), os.stat(sys.stdin.fileno() if path == "-" else path)):
                name = "standard input" if path == "-" else path
                raise GaiaError(f"the output {output_path} would overwrite {name}, which this command reads")
