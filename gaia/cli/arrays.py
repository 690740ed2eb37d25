"""Array files for `gaia run`. Nothing here reads or writes a pickle."""

from __future__ import annotations

import warnings
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from io import BytesIO
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np

from gaia.dialects.dynamic_dimensions import parse_argument_names
from gaia.dialects.elements import BF16, Array
from gaia.dialects.errors import GaiaError
from gaia.dialects.parsing import read_file
from gaia.files import write_atomically
from gaia.runtime.plan import ValueSpec

_MAGIC_PREFIXES = (np.lib.format.MAGIC_PREFIX, b"PK")
_BOOLEAN_LITERALS = {"true": True, "false": False}


type NamedInput = tuple[str | None, Any]
"""A value from the command line, with its name if it is in a .npz file."""


def _load_array_file(path: str) -> Iterator[NamedInput]:
    with open(path, "rb") as file:
        stream = file if file.seekable() else BytesIO(file.read())
        if not stream.read(8).startswith(_MAGIC_PREFIXES):
            raise GaiaError(f"{path} is not a .npy or .npz file")
        stream.seek(0)
        try:
            with warnings.catch_warnings(action="ignore"):
                loaded = np.load(stream, allow_pickle=False)
                arrays = [(None, loaded)] if isinstance(loaded, np.ndarray) else list(loaded.items())
        except (
            ValueError,
            EOFError,
            MemoryError,
            OSError,
            RuntimeError,
            SyntaxError,
            TokenError,
            zipfile.error,
            zlib.error,
        ) as error:
            cause = "it holds pickled objects, which are refused" if "allow_pickle" in str(error) else error
            raise GaiaError(f"cannot read {path}: {cause}") from None
    if not all(isinstance(array, np.ndarray) for _, array in arrays):
        raise GaiaError(f"{path} holds something other than arrays")
    yield from arrays


def _parse_input(argument: str) -> Iterable[NamedInput]:
    if not Path(argument).exists():
        if argument.lower() in _BOOLEAN_LITERALS:
            return [(None, _BOOLEAN_LITERALS[argument.lower()])]
        for parse in (partial(int, base=0), float):
            with suppress(ValueError):
                return [(None, parse(argument))]
    return _load_array_file(argument)


def load_inputs(arguments: Sequence[str]) -> list[NamedInput]:
    """Parse command-line `arguments`, each of which is a .npy file, a .npz file, or a scalar literal."""
    return [named_input for argument in arguments for named_input in _parse_input(argument)]


def read_argument_names(program_path: Path) -> list[str]:
    """Return the names of the program's arguments, or none for a pipe, which cannot be read twice."""
    return parse_argument_names(read_file(str(program_path))) if program_path.is_file() else []


def bind_inputs(inputs: Sequence[NamedInput], specs: Sequence[ValueSpec], argument_names: Sequence[str]) -> list[Any]:
    """Order `inputs` as arguments. One with a unique argument name binds by name, and the rest by position."""
    name_counts = Counter(name for name, _ in inputs)
    by_name = {name: value for name, value in inputs if name in argument_names and name_counts[name] == 1}
    values = [value for name, value in inputs if name not in by_name]
    for index, name in enumerate(argument_names):
        if name in by_name:
            values.insert(index, by_name[name])
    for index, (value, spec) in enumerate(zip(values, specs, strict=False)):
        # The .npy format has no name for bf16, so NumPy saves it as two raw bytes.
        if spec.dtype == BF16 and isinstance(value, np.ndarray) and value.dtype == np.dtype("V2"):
            values[index] = value.view(BF16)
    return values


def write_outputs(path: str, outputs: Mapping[str, Array]) -> None:
    is_single = path.lower().endswith(".npy")
    if is_single and len(outputs) != 1:
        raise GaiaError(f"a .npy file holds one array, and the program gives {len(outputs)}: name a .npz file")
    with write_atomically(path) as stream:
        if is_single:
            np.save(stream, next(iter(outputs.values())))
        else:
            np.savez(stream, **outputs)  # type: ignore[arg-type]
