"""Checks a call's arguments against a program's interface, and finds what a program needs of a device."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from xdsl.dialects.builtin import ComplexType, ContainerType, Float64Type, ModuleOp
from xdsl.ir import Attribute

from gaia.dialects.elements import BOOL, kind
from gaia.dialects.errors import GaiaError
from gaia.dialects.tensorop.movement import has_nested_strides
from gaia.runtime.arrays import get_array_layout, may_overlap
from gaia.runtime.device import HOST
from gaia.runtime.libraries import get_library
from gaia.runtime.plan import Interface, ValueSpec


def _contains_f64(type_: Attribute) -> bool:
    if isinstance(type_, ComplexType):
        return _contains_f64(type_.element_type)
    if isinstance(type_, ContainerType):
        return _contains_f64(type_.get_element_type())
    return isinstance(type_, Float64Type)


def uses_f64(module: ModuleOp) -> bool:
    """Whether any operand or result of an op holds f64 or complex128."""
    return any(_contains_f64(value.type) for op in module.walk() for value in (*op.operands, *op.results))


def check_argument_count(interface: Interface, arguments: Sequence[Any]) -> None:
    if len(arguments) != len(interface.arguments):
        expected = ", ".join(map(str, interface.arguments))
        raise GaiaError(f"the program takes {len(interface.arguments)} arguments ({expected}), not {len(arguments)}")


def check_arguments(interface: Interface, arguments: Sequence[Any]) -> None:
    """Check all that the arguments' signatures determine: count, shapes, dtypes and writability."""
    check_argument_count(interface, arguments)
    for index, (spec, argument) in enumerate(zip(interface.arguments, arguments, strict=True)):
        try:
            if not spec.is_tensor:
                _check_scalar(spec, argument)
            elif (actual := ValueSpec(*get_array_layout(argument)[:2])) != spec:
                raise GaiaError(f"expected {spec}, not {actual}")
            elif index in interface.updated_indices:
                _check_writable(argument)
        except GaiaError as error:
            raise GaiaError(f"argument {index}: {error}") from None


def _check_scalar(spec: ValueSpec, value: object) -> None:
    """A NumPy scalar must have exactly `spec.dtype`. A Python number must be of a kind that converts to it."""
    if isinstance(value, np.generic | np.ndarray):
        if value.shape or value.dtype != spec.dtype:
            raise GaiaError(f"expected {spec}, not {ValueSpec(value.shape, value.dtype)}")
    elif not isinstance(value, bool if spec.dtype == BOOL else int | float if kind(spec.dtype) == "f" else int):
        raise GaiaError(f"expected {spec}, not {type(value).__name__}")


def _check_writable(array: object) -> None:
    library = get_library(array)
    residence, _, shape, strides, _ = library.get_geometry(array)
    if residence == HOST and not library.to_view(array).flags.writeable:
        raise GaiaError("the program writes to it, but it is read-only")
    if not has_nested_strides(shape, strides):
        raise GaiaError("the program writes to it, but its elements overlap or interleave")


def check_values(interface: Interface, arguments: Sequence[Any]) -> None:
    """Check what can differ between calls with equal signatures: aliasing, and the range of Python integers."""
    for index, (spec, argument) in enumerate(zip(interface.arguments, arguments, strict=True)):
        if spec.is_tensor:
            for updated_index in interface.updated_indices:
                if updated_index != index and may_overlap(arguments[updated_index], argument):
                    raise GaiaError(f"the program writes to argument {updated_index}, which overlaps argument {index}")
        elif isinstance(argument, int):
            try:
                spec.dtype.type(argument)
            except OverflowError:
                raise GaiaError(f"argument {index}: the number does not fit {spec.dtype}") from None
