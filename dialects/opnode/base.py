"""The base class of named ops, the traits that fusion queries, and operand checks."""

from abc import ABC

from xdsl.dialects.builtin import IntegerAttr
from xdsl.ir import SSAValue
from xdsl.traits import OpTrait

from gaia.dialects.elements import DType, Shape, get_common_dtype, kind, shape_of
from gaia.dialects.errors import require
from gaia.dialects.operation import Op, get_int

NO_TENSOR_CORES = "gaia.no_tensor_cores"
"""A unit attribute on a fused node whose matmuls may not use tensor cores."""

SPARSE_SOFTMAX = "gaia.sparse_softmax"
"""A unit attribute on a fused node that holds an `opnode.softmax` with `sparse`."""

_KIND_NAMES = {"b": "bool", "i": "signed integer", "u": "unsigned integer", "f": "float", "c": "complex"}


class Fusible(OpTrait):
    """Each result element depends on one element of each operand, so connected ops of this kind form a fusion group."""


class Barrier(OpTrait):
    """The op changes the iteration space, so the first stage of fusion leaves it in a fusion group of its own."""


class NamedOp(Op, ABC):
    """A node of the compute DAG: a named computation on whole tensors, which `expand-classes` decomposes."""

    @classmethod
    def is_fusible(cls) -> bool:
        """Whether the op is elementwise, so that connected ops of this kind form one fusion group."""
        return cls.has_trait(Fusible)

    @classmethod
    def is_barrier(cls) -> bool:
        """Whether the op changes the iteration space, so that the first stage of fusion leaves it on its own."""
        return cls.has_trait(Barrier)

    @property
    def label(self) -> str:
        """The op's name in reports."""
        return self.name.partition(".")[2]


def require_dtype(kinds: str, *values: SSAValue) -> DType:
    """Returns the common element type of `values`, whose kind letter must be in `kinds`."""
    dtype = get_common_dtype(*values)
    if kind(dtype) not in kinds:
        require(False, f"expected {' or '.join(_KIND_NAMES[letter] for letter in kinds)} elements, not {dtype}")
    return dtype


def require_rank(value: SSAValue, rank: int, role: str) -> Shape:
    shape = shape_of(value)
    require(len(shape) == rank, f"the {role} must have rank {rank}, not shape {list(shape)}")
    return shape


def require_count(attribute: IntegerAttr | None, name: str, minimum: int) -> int:
    """Returns the integer property `name`, which defaults to `minimum` and must not be less."""
    count = get_int(attribute, minimum)
    require(count >= minimum, f"{name} must be at least {minimum}, not {count}")
    return count
