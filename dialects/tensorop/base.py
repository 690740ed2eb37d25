"""Base classes and operand checks of the `tensorop` dialect."""

from abc import ABC
from collections.abc import Sequence

from xdsl.dialects.builtin import IntegerAttr, TensorType
from xdsl.ir import SSAValue
from xdsl.irdl import prop_def, result_def, traits_def
from xdsl.traits import Pure

from gaia.dialects.elements import dtype_of, kind, normalize_axis, shape_of
from gaia.dialects.errors import require
from gaia.dialects.operation import Op, get_int
from gaia.dialects.traits import Canonicalizable


class ValueOp(Op, ABC):
    """A pure op with one tensor result."""

    result = result_def(TensorType)
    traits = traits_def(Pure(), Canonicalizable())


class AxisOp(Op, ABC):
    """Works along one axis of its first operand. A negative axis counts from the end."""

    axis = prop_def(IntegerAttr)

    @property
    def normalized_axis(self) -> int:
        """The axis, counted from the front."""
        return normalize_axis(get_int(self.axis), len(shape_of(self.operands[0])))


def check_operand_shape(value: SSAValue, shape: Sequence[int], name: str) -> None:
    if shape_of(value) != tuple(shape):
        require(False, f"the {name} must have shape {list(shape)}, not {list(shape_of(value))}")


def check_lengths(count: int, **lists: Sequence[int]) -> None:
    for name, values in lists.items():
        if len(values) != count:
            require(False, f"{name} = {list(values)} must have {count} entries")


def check_indices(indices: SSAValue) -> None:
    require(kind(dtype_of(indices)) in "iu", f"indices must be integers, not {dtype_of(indices)}")
