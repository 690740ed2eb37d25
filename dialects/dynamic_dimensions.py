"""Substitutes sizes for the dynamic dimensions (`?`) of a function's arguments. The parser infers all others."""

import re
from collections.abc import Mapping

from gaia.dialects.errors import GaiaError

_HEADER = re.compile(r"^[ \t]*(?:(?:builtin\.)?module\s*\{\s*)?func\.func[^(\n]*\([^{]*?(?=->|\{|\Z)", re.MULTILINE)
_ARGUMENT = re.compile(r"%([\w$.-]+)\s*:\s*(?:tensor<((?:[?\d]+x)*))?")
_SIGNATURE = re.compile(r'func\.func\s+(?:\w+\s+)?@[^(]+\([^{]*|"func\.func"[^^]*\^.*')
"""Matches a function in custom or generic form, through its arguments."""


def parse_argument_names(text: str) -> list[str]:
    """Returns the argument names of the only function, or of `main`, as written. The parser would drop a `_1`."""
    signatures = _SIGNATURE.findall(re.sub(r"(?m)^\s*//.*", "", text))
    main_signatures = [signature for signature in signatures if re.search(r'@main\s*\(|sym_name = "main"', signature)]
    return [name for signature in (main_signatures or signatures)[:1] for name, _ in _ARGUMENT.findall(signature)]


def find_dynamic_dimensions(text: str) -> dict[str, tuple[int, int]]:
    """Maps the name of each dynamic dimension, such as `x.0`, to its argument index and axis."""
    header = _HEADER.search(text) if "?" in text else None
    arguments = enumerate(_ARGUMENT.findall(header[0]) if header else ())
    return {
        f"{name}.{axis}": (index, axis)
        for index, (name, shape) in arguments
        for axis, size in enumerate(shape.split("x"))
        if size == "?"
    }


def substitute_sizes(text: str, sizes: Mapping[str, int]) -> str:
    """Returns `text` with `sizes` substituted for the dynamic dimensions. A size that is not given is 1."""
    names = find_dynamic_dimensions(text)
    if names and (unknown := sorted(sizes.keys() - names.keys())):
        raise GaiaError(f"the program has no sizes named {unknown}; its open sizes are {list(names)}")

    def substitute_argument(argument: re.Match[str]) -> str:
        argument_sizes = (str(sizes.get(name, 1)) for name in names if name.rpartition(".")[0] == argument[1])
        return re.sub(r"\?", lambda _: next(argument_sizes), argument[0])

    return _HEADER.sub(lambda header: _ARGUMENT.sub(substitute_argument, header[0]), text, count=1) if names else text
