"""The flat form as JSON. An object has the fields of its dataclass, without those that are at their default."""

import json
import re
from dataclasses import MISSING, fields, is_dataclass
from functools import cache
from types import UnionType
from typing import Any, get_args, get_origin, get_type_hints

from gaia.dialects.errors import GaiaError
from gaia.dialects.kernel.flat import FlatModule

FORMAT = {"format": "gaia-kernels", "version": 1}

_SURROGATE = re.compile(r"[\ud800-\udfff]")
_get_field_types = cache(get_type_hints)


def _encode_value(value: Any) -> Any:
    if is_dataclass(value):
        present = ((field, getattr(value, field.name)) for field in fields(value))
        return {field.name: _encode_value(item) for field, item in present if item != field.default}
    return [_encode_value(item) for item in value] if isinstance(value, tuple) else value


def to_json(module: FlatModule) -> str:
    """Returns the JSON of `module`, with one op on each line."""
    return json.dumps(FORMAT | _encode_value(module)).replace(' {"kind": {', '\n{"kind": {') + "\n"


def _decode_value(value: Any, type_: Any, path: str) -> Any:
    def check_value(condition: bool, expected: str) -> None:
        if not condition:
            raise GaiaError(f"{path} must be {expected}")

    if isinstance(type_, UnionType):
        return None if value is None else _decode_value(value, get_args(type_)[0], path)
    if get_origin(type_) is tuple:
        check_value(isinstance(value, list), "a list")
        types = get_args(type_)[:1] * len(value) if ... in get_args(type_) else get_args(type_)
        check_value(len(value) == len(types), f"a list of {len(types)}")
        return tuple(_decode_value(item, types[index], f"{path}[{index}]") for index, item in enumerate(value))
    if isinstance(type_, type) and is_dataclass(type_):
        field_types = _get_field_types(type_)
        required = {field.name for field in fields(type_) if field.default is MISSING}
        has_valid_fields = isinstance(value, dict) and required <= value.keys() <= field_types.keys()
        field_names = ", ".join(name + "?" * (name not in required) for name in field_types)
        check_value(has_valid_fields, f"an object with the fields {field_names}")
        return type_(**{name: _decode_value(item, field_types[name], f"{path}.{name}") for name, item in value.items()})
    if type_ is int:
        check_value(type(value) is int and 0 <= value < 1 << 32, "an unsigned 32-bit integer")
    check_value(type(value) is type_, "true or false" if type_ is bool else "a string")
    check_value(type_ is not str or not _SURROGATE.search(value), "text, with no lone surrogate")
    return value


def from_json(text: str) -> FlatModule:
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise GaiaError(f"this is not valid JSON: {error}") from None
    header = {name: document.pop(name, None) if isinstance(document, dict) else None for name in FORMAT}
    if header != FORMAT:
        raise GaiaError(f"expected {json.dumps(FORMAT)}, not {json.dumps(header)}")
    module: FlatModule = _decode_value(document, FlatModule, "module")
    return module
