"""The part of a call's cache key that each argument gives. Guards check the rest, so no key holds a user's object."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from gaia import dynamic_shapes
from gaia.frontend.allowlist import is_constant
from gaia.frontend.capture import is_traceable_array
from gaia.frontend.program import KEYED_TYPES
from gaia.frontend.registry import Traced
from gaia.frontend.scalars import is_run_time_scalar
from gaia.frontend.trees import unpack_container
from gaia.runtime.arrays import SIGNATURES

_MAX_TYPES = 512


class NotFlat(Exception):
    """An argument is a container or is traced, so the call takes the general path."""


def _get_value_key(value: Hashable) -> Hashable:
    return type(value), value


def _reject_container(_: object) -> Hashable:
    raise NotFlat


def _select_key_function(value: Any) -> Callable[[Any], Hashable]:
    cls = type(value)
    if issubclass(cls, Traced) or unpack_container(value) is not None:
        return _reject_container
    if cls in KEYED_TYPES:
        return _get_value_key
    if cls is np.ndarray or cls is np.memmap or is_traceable_array(value):
        SIGNATURES[cls](value)
        get_signature: Callable[[Any], Hashable] = SIGNATURES[cls]
        return get_signature
    return type


class _KeyFunctions(dict[type, Callable[[Any], Hashable]]):
    def __missing__(self, cls: type) -> Callable[[Any], Hashable]:
        def select_and_apply(value: Any) -> Hashable:
            if len(self) >= _MAX_TYPES:  # A caller may make a class anew for each call.
                self.clear()
            self[cls] = function = _select_key_function(value)
            return function(value)

        return select_and_apply


ARGUMENT_KEYS = _KeyFunctions()
"""`ARGUMENT_KEYS[type(argument)](argument)` is the argument's part of the key."""


def get_family_key(leaf: Any) -> Hashable:
    """Equal for the arguments of calls that differ only in their sizes."""
    if is_traceable_array(leaf):
        return dynamic_shapes.describe_without_sizes(leaf)
    cls: Any = type(leaf)
    return cls if is_run_time_scalar(cls) else (cls, leaf if is_constant(leaf) else id(leaf))
