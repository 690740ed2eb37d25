"""The launch plan: the host function of an outlined module, as plain data that a cache can hold."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from math import prod

from xdsl.dialects.builtin import IndexType, MemRefType, ModuleOp, TensorType
from xdsl.ir import Attribute
from xdsl.utils.exceptions import VerifyException

from gaia.dialects.elements import I64, DType, Shape, dtype_of, element_type, shape_of
from gaia.dialects.errors import GaiaError
from gaia.dialects.index import BoundedType
from gaia.dialects.program import get_host_function, get_updated_arguments
from gaia.dialects.tensorop.constants import is_host_scalar

type Name = str
"""A value of the host function, as a Python identifier."""


@dataclass(frozen=True)
class ValueSpec:
    """The type of a tensor, or of a scalar that is passed by value."""

    shape: Shape
    dtype: DType
    is_tensor: bool = True

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}" if self.is_tensor else f"a scalar {self.dtype}"


def get_value_spec(type_: Attribute) -> ValueSpec:
    if isinstance(type_, TensorType | MemRefType):
        return ValueSpec(shape_of(type_), dtype_of(type_))
    if isinstance(type_, IndexType | BoundedType):
        return ValueSpec((), I64, is_tensor=False)
    if type_ != element_type(dtype_of(type_)) or not is_host_scalar(dtype_of(type_)):
        raise VerifyException(f"{type_} is neither a tensor nor a scalar that can go by value")
    return ValueSpec((), dtype_of(type_), is_tensor=False)


@dataclass(frozen=True)
class Interface:
    """A program's signature. The new contents of the arguments in `updated_indices` are not among the results."""

    arguments: tuple[ValueSpec, ...]
    results: tuple[ValueSpec, ...]
    updated_indices: tuple[int, ...]


def get_interface(module: ModuleOp) -> Interface:
    function = get_host_function(module)
    updated_indices = get_updated_arguments(function)
    signature = function.function_type
    try:
        arguments = tuple(map(get_value_spec, signature.inputs))
        results = tuple(map(get_value_spec, signature.outputs))
    except VerifyException as error:
        raise GaiaError(str(error), function.location) from None
    if not all(result.is_tensor for result in results):
        raise GaiaError("a program returns tensors only: make a scalar one with tensorop.splat", function.location)
    return Interface(arguments, results[: len(results) - len(updated_indices)], updated_indices)


@dataclass(frozen=True)
class AllocateStep:
    """Allocates a buffer: a result that the caller will own if `returned`, or else scratch memory for the call."""

    name: Name
    spec: ValueSpec
    returned: bool


@dataclass(frozen=True)
class BufferViewStep:
    """Defines a buffer that starts `offset` bytes into `source`."""

    name: Name
    source: Name
    offset: int


@dataclass(frozen=True)
class ConstantStep:
    """A buffer that is uploaded once."""

    name: Name
    data: bytes


@dataclass(frozen=True)
class ScalarStep:
    """Converts a literal, or another scalar, to `dtype`."""

    name: Name
    dtype: DType
    value: Name | int | float


@dataclass(frozen=True)
class ReadStep:
    """Reads the first element of a buffer, which synchronizes the host with the device."""

    name: Name
    dtype: DType
    source: Name


@dataclass(frozen=True)
class ClearStep:
    """Sets one i32 to zero."""

    buffer: Name


@dataclass(frozen=True)
class CheckStep:
    """If `code` is not zero, raises the error for `Plan.check_messages[code - 1]`."""

    code: Name


@dataclass(frozen=True)
class CopyStep:
    """Copies between two buffers, which are either disjoint or identical."""

    source: Name
    destination: Name
    nbytes: int


@dataclass(frozen=True)
class TensorMapStep:
    """Encodes a tensor map (TMA descriptor). `kernel.describe` documents the fields."""

    name: Name
    buffer: Name
    dtype: DType
    offset: int
    sizes: Shape
    strides: Shape
    box: Shape
    steps: Shape
    swizzle: int


@dataclass(frozen=True)
class Launch:
    """One launch of a kernel. A parameter is "buffer", "map", or the name of a scalar's dtype."""

    name: str
    grid: Shape
    group: Shape
    cluster: Shape | None
    shared_bytes: int
    overlaps: bool
    parameters: tuple[str, ...]
    arguments: tuple[Name, ...]

    @property
    def configuration(self) -> tuple[object, ...]:
        """Equal for launches that differ only in their arguments."""
        return self.name, self.grid, self.group, self.cluster, self.shared_bytes, self.overlaps, self.parameters


@dataclass(frozen=True)
class AssignStep:
    """A parallel assignment: every value is read before any name is written."""

    names: tuple[Name, ...]
    values: tuple[Name, ...]


@dataclass(frozen=True)
class CallbackStep:
    """Calls a profiler. A plan that holds one is never cached."""

    callback: Callable[[], None]


@dataclass(frozen=True)
class ForStep:
    counter: Name
    dtype: DType
    bounds: tuple[Name, Name, Name]
    body: Steps
    location_prefix: str
    """The loop's file and line, as a prefix for a message."""


@dataclass(frozen=True)
class WhileStep:
    before: Steps
    condition: Name
    after: Steps


@dataclass(frozen=True)
class IfStep:
    condition: Name
    then: Steps
    otherwise: Steps


type DeviceStep = (
    AllocateStep | BufferViewStep | ConstantStep | ReadStep | ClearStep | CopyStep | TensorMapStep | Launch
)
type Step = DeviceStep | ScalarStep | CheckStep | AssignStep | CallbackStep | ForStep | WhileStep | IfStep
type Steps = tuple[Step, ...]


@dataclass(frozen=True)
class Plan:
    interface: Interface
    arguments: tuple[Name, ...]
    steps: Steps
    results: tuple[Name, ...]
    launches: tuple[Launch, ...]
    """Every `Launch` in `steps`, at any nesting depth."""
    check_messages: tuple[str, ...]

    def narrow_to(self, interface: Interface) -> Plan:
        """Return the plan for calls whose partial tensors hold only the leading elements, as shaped in `interface`."""
        if interface == self.interface:
            return self
        specs = dict(zip((*self.arguments, *self.results), (*interface.arguments, *interface.results), strict=True))

        def narrow_step(step: Step) -> Step:
            if isinstance(step, AllocateStep) and step.name in specs:
                return replace(step, spec=specs[step.name])
            if isinstance(step, CopyStep):
                buffer_bytes = [specs[name].nbytes for name in (step.source, step.destination) if name in specs]
                return replace(step, nbytes=min([step.nbytes, *buffer_bytes]))
            return step

        return replace(self, interface=interface, steps=tuple(map(narrow_step, self.steps)))
