"""The proxy for an array: a view of a storage whose contents are an SSA value."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from math import prod
from types import SimpleNamespace
from typing import Any

import numpy as np
from xdsl.ir import SSAValue

from gaia.dialects.elements import DType, Shape, dtype_of, get_row_major_strides, kind, shape_of
from gaia.dialects.errors import GaiaError
from gaia.frontend.arithmetic import COMPARISONS, Arithmetic, Operator
from gaia.frontend.errors import GaiaAttributeError, get_user_location
from gaia.frontend.registry import call
from gaia.frontend.scalars import HostScalar
from gaia.frontend.trace import Known, Scope, Trace, get_current_trace
from gaia.frontend.views import Reshape, ViewStep

_BOOL_PRESERVING_OPERATORS = (*COMPARISONS, operator.and_, operator.or_, operator.xor, operator.invert)
"""For any other operator, a Python bool is the integer 0 or 1."""


@dataclass(eq=False)
class Storage:
    """The buffer that views share. A write replaces `value`."""

    value: SSAValue
    scope: Scope
    is_order_known: bool = True
    """Whether NumPy's array is known to have the tracer's layout. NumPy often follows the memory order of an input."""
    possible_aliases: tuple[Storage, ...] = ()
    """Reshapes that NumPy may have made as views or as copies. After a write to one, the others cannot be read."""
    is_invalidated: bool = False
    is_frozen: bool = False
    """Whether NumPy's array shares memory with one that the trace holds as a copy."""

    def invalidate_aliases(self) -> None:
        pending = list(self.possible_aliases)
        while pending:
            if (alias := pending.pop()) is not self and not alias.is_invalidated:
                alias.is_invalidated = True
                pending += alias.possible_aliases


class Tracer(Arithmetic):
    __slots__ = ("_dtype", "_shape", "is_external", "is_scalar", "is_weak", "layout", "steps", "storage", "writeable")

    def __init__(self, storage: Storage, layout: Shape | None = None) -> None:
        self.storage = storage
        self.steps: tuple[ViewStep, ...] = ()
        self._shape = shape_of(storage.value)
        self._dtype = dtype_of(storage.value)
        self.layout = layout
        """The strides, in elements, that NumPy's array would have; None for row-major. They decide what is a view."""
        self.writeable = True
        self.is_external = False
        """Whether it represents an array object that the caller holds."""
        self.is_scalar = False
        """Whether NumPy would have an immutable scalar here."""
        self.is_weak = False
        """Whether it represents a Python number, which is weakly typed in NumPy's promotion rules."""

    @staticmethod
    def of(value: SSAValue, layout: Shape | None = None) -> Tracer:
        """A tracer for `value`, with a new storage."""
        return Tracer(Storage(value, get_current_trace().scope), layout)

    @property
    def owner(self) -> Trace:
        trace = get_current_trace()
        scope = self.storage.scope
        if scope.trace is not trace or not scope.is_open:
            raise GaiaError("a traced value was used outside the call, loop or branch that made it; return it instead")
        return trace

    @property
    def ssa(self) -> SSAValue:
        """The SSA value of the current contents. Reading it emits the ops of the view."""
        trace = self.owner
        value = self.storage.value
        if self.storage.is_invalidated:
            cause = "whether a write reached this array through a reshape depends on NumPy's choice of memory order"
            raise GaiaError(f"{cause}; call np.ascontiguousarray before reshaping")
        for step in self.steps:
            value = step.read(trace, value)
        return value

    def assign(self, value: SSAValue) -> None:
        """Replace the contents with `value`. All views of the storage see the write."""
        trace = self.owner
        bases = [self.storage.value]
        if self.is_scalar:
            raise TypeError("a scalar cannot be written to")
        if not self.writeable:
            raise ValueError("assignment destination is read-only")
        if self.storage.is_frozen:
            raise GaiaError("cannot write to an array that shares memory with the result of an uncompiled function")
        if self.storage.scope is not trace.scope:
            raise GaiaError("a loop or branch cannot write to an array from outside it; pass it in and return it")
        if self.size:
            for step in self.steps[:-1]:
                bases.append(step.read(trace, bases[-1]))
            for step, base in reversed(list(zip(self.steps, bases, strict=False))):
                value = step.write(trace, base, value)
            self.storage.value = value
            self.storage.invalidate_aliases()

    def make_view(
        self, step: ViewStep | None, shape: Shape, layout: Shape | None, dtype: DType | None = None
    ) -> Tracer:
        """A view of the same storage, with `step` appended to the view chain."""
        view = Tracer(self.storage, None if layout is None or layout == get_row_major_strides(shape) else layout)
        view._shape = shape
        view._dtype = self.dtype if dtype is None else dtype
        view.writeable = self.writeable
        view.steps = self.steps
        if step is not None:
            view.steps = (*self.steps[:-1], *self.steps[-1].compose(step)) if self.steps else (step,)
        if self.is_scalar:
            view.storage = Storage(self.storage.value, self.storage.scope)
        return view

    def as_result(self, weak: bool = False) -> Tracer:
        """Convert an array of rank 0 to a scalar, as NumPy does with results. `weak` makes it a Python number."""
        if self.shape:
            return self
        scalar = Tracer.of(self.ssa)
        scalar.is_scalar = True
        scalar.is_weak = weak
        if weak and kind(self.dtype) == "b":
            self.owner.python_bool_location = get_user_location()
        return scalar

    def freeze(self) -> None:
        self.storage.is_frozen = True

    @property
    def apparent_type(self) -> type:
        if not self.is_scalar:
            return np.ndarray
        return type(self.dtype.type(0).item()) if self.is_weak else self.dtype.type

    @property
    def known(self) -> Known:
        return self.owner.known(self.ssa)

    def contents(self, purpose: str) -> Any:
        if self.known is Known.AT_RUN_TIME:
            raise GaiaError(f"this value is known only when the program runs, and {purpose}")
        array = self.owner.contents(self.ssa)
        return array.item() if self.is_weak else array[()] if self.is_scalar else array

    def apply_operator(self, function: Operator, *operands: Any) -> Any:
        if not all(map(is_weak, operands)):
            return super().apply_operator(function, *operands)
        if function not in _BOOL_PRESERVING_OPERATORS:
            operands = tuple(map(_as_number, operands))
        result = super().apply_operator(function, *operands)
        return tuple(value.as_result(True) for value in result) if function is divmod else result.as_result(True)

    def apply_in_place(self, function: Operator, other: Any) -> Any:
        return self.apply_operator(function, self, other) if self.is_scalar else super().apply_in_place(function, other)

    @property
    def shape(self) -> Shape:
        return self._shape

    @shape.setter
    def shape(self, shape: Any) -> None:
        if self.is_external:
            raise GaiaError("cannot set the shape of an array from outside the function; use reshape")
        view = self.reshape(shape, copy=False)
        self._shape = view.shape
        self.steps = view.steps
        self.layout = view.layout

    @property
    def dtype(self) -> DType:
        return self._dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.size * self.itemsize

    @property
    def element_strides(self) -> Shape:
        return get_row_major_strides(self.shape) if self.layout is None else self.layout

    @property
    def is_row_major(self) -> bool:
        """Whether the strides are known to decrease, ignoring broadcast axes. NumPy's results then are row-major."""
        strides = [abs(step) for step, size in zip(self.layout or (), self.shape, strict=False) if step and size > 1]
        return self.storage.is_order_known and strides == sorted(strides, reverse=True)

    @property
    def strides(self) -> Shape:
        return tuple(stride * self.itemsize for stride in self.element_strides)

    def make_layout_array(self) -> Any:
        """A NumPy array with this shape and layout, for layout queries. It has no memory and must not be read."""
        return np.lib.stride_tricks.as_strided(np.empty(0, np.uint8), self.shape, self.element_strides, writeable=False)

    @property
    def flags(self) -> Any:
        flags = self.make_layout_array().flags
        names = ("c_contiguous", "f_contiguous", "contiguous", "fnc")
        return _Flags(writeable=self.writeable, **{name: getattr(flags, name) for name in names})

    device = "cpu"
    T = property(np.transpose)
    mT = property(np.matrix_transpose)
    real = property(np.real, lambda self, value: call(np.copyto, self.real, value, "unsafe"))
    imag = property(np.imag, lambda self, value: call(np.copyto, self.imag, value, "unsafe"))

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of unsized object")
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        if not self.shape:
            raise TypeError("iteration over a 0-d array")
        return (self[index] for index in range(len(self)))

    def __contains__(self, value: Any) -> bool:
        return bool(call(np.any, self == value))

    def __hash__(self) -> int:
        if not self.is_scalar:
            raise TypeError("unhashable type: 'numpy.ndarray'")
        return hash(self.contents("it cannot be a key"))

    def __getitem__(self, index: Any) -> Any:
        return call(operator.getitem, self, index)

    def __setitem__(self, index: Any, value: Any) -> None:
        call(operator.setitem, self, index, value)

    def __round__(self, digits: int | None = None) -> Any:
        rounded = call(np.round, self, digits or 0)
        if digits is not None:
            return rounded.as_result(self.is_weak)
        return rounded.as_result(weak=True).astype(int).as_result(weak=True)

    def __copy__(self) -> Any:
        return call(np.copy, self)

    def __deepcopy__(self, _: Any) -> Any:
        return call(np.copy, self)

    def __array_wrap__(self, array: Any, *_: Any) -> Any:
        return array

    def describe(self) -> str:
        return f"<traced {self.dtype}{list(self.shape)}>"

    def item(self, *index: int) -> Any:
        element = self[index] if len(index) > 1 else self.ravel()[index] if index else self.reshape(())
        python_dtype = np.dtype(type(self.dtype.type(0).item()))
        return element.astype(element.dtype if element.dtype == np.uint64 else python_dtype).as_result(weak=True)

    def tolist(self) -> Any:
        if self.known is not Known.AT_RUN_TIME:
            return np.asarray(self).tolist()
        return [row.tolist() for row in self] if self.shape else self.item()

    def reshape(self, *shape: Any, **kwargs: Any) -> Any:
        return call(np.reshape, self, shape[0] if len(shape) == 1 else shape, **kwargs)

    def transpose(self, *axes: Any) -> Any:
        return call(np.transpose, self, axes[0] if len(axes) == 1 else axes or None)

    def flatten(self, order: str = "C") -> Any:
        return call(np.ravel, self, order).copy()

    def copy(self, order: str = "C") -> Any:
        copied = call(np.copy, self, order)
        return copied.as_result() if self.is_scalar else copied

    def conjugate(self) -> Any:
        return np.conjugate(self) if kind(self.dtype) == "c" else self

    conj = conjugate

    @property
    def flat(self) -> Tracer:
        return self.make_view(Reshape((self.size,)), (self.size,), None)

    def clip(self, min: Any = None, max: Any = None, out: Any = None) -> Any:
        return call(np.clip, self, min, max, out=out)

    def fill(self, value: Any) -> None:
        self[...] = value

    def sort(self, *args: Any, **kwargs: Any) -> None:
        self[...] = call(np.sort, self, *args, **kwargs)

    def partition(self, *args: Any, **kwargs: Any) -> None:
        self[...] = call(np.partition, self, *args, **kwargs)

    def to_device(self, device: Any, stream: Any = None) -> Tracer:
        return self

    def __getattr__(self, name: str) -> Any:
        if name in METHODS:
            return lambda *args, **kwargs: call(METHODS[name], self, *args, **kwargs)
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"an array has no attribute '{name}'")
        raise GaiaAttributeError(f"Gaia cannot compile numpy.ndarray.{name}", get_user_location())


class _Flags(SimpleNamespace):
    def __getitem__(self, name: str) -> Any:
        return getattr(self, name.lower())

    def __setattr__(self, name: str, value: object) -> None:
        raise GaiaError(f"Gaia cannot compile setting the flag '{name}' of an array")


METHODS: dict[str, Callable[..., Any]] = {
    **{
        name: getattr(np, name)
        for name in (
            "all", "any", "argmax", "argmin", "argpartition", "argsort", "choose", "cumprod",
            "cumsum", "diagonal", "dot", "max", "mean", "min", "nonzero", "prod", "put", "ravel", "repeat", "round",
            "searchsorted", "squeeze", "std", "sum", "swapaxes", "take", "trace", "var",
        )
    },
    "astype": np.ndarray.astype,
    "view": np.ndarray.view,
}  # fmt: skip
"""Array methods that call a function in `REGISTRY`, with the array as the first argument."""


def _as_number(value: Any) -> Any:
    if isinstance(value, Tracer):
        return value.astype(int).as_result(weak=True) if kind(value.dtype) == "b" else value
    return int(value) if type(value) is bool else value


def is_weak(value: Any) -> bool:
    if isinstance(value, Tracer):
        return value.is_weak
    return type(value.value if isinstance(value, HostScalar) else value) in (bool, int, float, complex)
