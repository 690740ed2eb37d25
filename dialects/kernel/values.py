"""A thread's values: scalars, short vectors, its ids, and exchanges within a subgroup (warp)."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import ClassVar

from xdsl.dialects.builtin import DenseArrayBase, IntegerAttr, StringAttr, VectorType, i32
from xdsl.ir import Attribute, SSAValue
from xdsl.irdl import irdl_op_definition, operand_def, opt_prop_def, prop_def, result_def, traits_def, var_operand_def
from xdsl.traits import Pure

from gaia.dialects.elements import BOOL, F32, F64, HALF_DTYPES, I32, I64, U32, U64, DType, dtype_of, element_type, kind
from gaia.dialects.errors import require
from gaia.dialects.operation import Op, Types, get_int, get_ints
from gaia.dialects.scalars.ops import OperatorOp, ScalarLiteralOp

INTRINSICS = frozenset({"coarse_exp", "coarse_exp2", "coarse_recip", "coarse_tanh", "coarse_div", "to_bf16", "and_or"})
"""Operators that expand into others, except on targets that have an instruction for them."""


@lru_cache(maxsize=1024)
def register_type(lanes: int, dtype: DType) -> Attribute:
    """Returns a scalar type for one lane, and otherwise a vector type."""
    return element_type(dtype) if lanes == 1 else VectorType(element_type(dtype), [lanes])


def get_lane_count(value: SSAValue | Attribute) -> int:
    type_ = getattr(value, "type", value)
    return int(type_.shape.data[0].data) if type(type_) is VectorType else 1


def check_register(value: SSAValue | Attribute) -> DType:
    """Checks that a thread can hold `value` in registers, and returns its element type."""
    type_ = getattr(value, "type", value)
    dtype = dtype_of(value)
    expected = register_type(get_lane_count(type_), dtype)
    if kind(dtype) == "c" or dtype in HALF_DTYPES or (type_ is not expected and type_ != expected):
        require(False, f"a thread cannot hold {type_}: use scalars or vectors of bool, integers, f32 or f64")
    return dtype


def get_common_lane_count(values: Sequence[SSAValue]) -> int:
    counts = {get_lane_count(value) for value in values} - {1}
    if len(counts) > 1:
        require(False, f"vectors of {' and '.join(map(str, sorted(counts)))} lanes do not mix")
    return max(counts, default=1)


@irdl_op_definition
class LiteralOp(ScalarLiteralOp):
    """A constant scalar."""

    name = "kernel.literal"

    def verify_(self) -> None:
        super().verify_()
        check_register(self.result)


@irdl_op_definition
class ApplyOp(OperatorOp):
    """An operator that has a C template or an intrinsic, on each lane. A scalar operand is broadcast."""

    name = "kernel.apply"

    arguments = var_operand_def()
    result = result_def()
    traits = traits_def(Pure())

    def infer(self) -> Types:
        dtype = self.infer_result_dtype()
        operator = self.scalar_operator
        form = operator.implementations[kind([check_register(operand) for operand in self.operands][-1])]
        require(isinstance(form, str) or operator.name in INTRINSICS, f"{operator.name} must be expanded at this tier")
        result = register_type(get_common_lane_count(self.operands), dtype)
        check_register(result)
        return result


@irdl_op_definition
class PackOp(Op):
    """Concatenates the lanes of all operands into a vector."""

    name = "kernel.pack"

    parts = var_operand_def()
    result = result_def()
    traits = traits_def(Pure())

    def infer(self) -> Types:
        dtypes = {check_register(part) for part in self.parts}
        require(len(dtypes) == 1, "the parts of a vector must have one element type", parts=self.parts)
        return register_type(sum(map(get_lane_count, self.parts)), dtypes.pop())


@irdl_op_definition
class PickOp(Op):
    """Vector extract or shuffle: the listed `lanes` of a vector, in that order."""

    name = "kernel.pick"

    vector = operand_def()
    lanes = prop_def(DenseArrayBase)
    result = result_def()
    traits = traits_def(Pure())

    def infer(self) -> Types:
        lanes = get_ints(self.lanes)
        count = get_lane_count(self.vector)
        require(lanes and all(0 <= lane < count for lane in lanes), f"cannot pick {list(lanes)} from {count} lanes")
        return register_type(len(lanes), check_register(self.vector))


@irdl_op_definition
class IdOp(Op):
    """The index of the thread in its workgroup, the workgroup in the grid, the subgroup (warp), or the lane."""

    name = "kernel.id"
    MNEMONIC: ClassVar = "level"
    CHOICES: ClassVar = {"level": ["thread", "group", "subgroup", "lane"]}

    level = prop_def(StringAttr)
    dimension = opt_prop_def(IntegerAttr)
    result = result_def(i32)
    traits = traits_def(Pure())

    def infer(self) -> Types:
        dimension_count = 3 if self.level.data in ("thread", "group") else 1
        require(0 <= get_int(self.dimension) < dimension_count, f"there is no dimension {get_int(self.dimension)}")
        return i32


@irdl_op_definition
class ShuffleOp(Op):
    """Warp shuffle: the value in lane `lane` (`index`), this lane xor `lane` (`xor`), or `lane` lanes lower (`up`).

    Where there is no such thread, it is this thread's own value. Every thread of the subgroup must take part.
    """

    name = "kernel.shuffle"
    MNEMONIC: ClassVar = "mode"
    CHOICES: ClassVar = {"mode": ["index", "xor", "up"]}

    value = operand_def()
    lane = operand_def(i32)
    mode = prop_def(StringAttr)
    result = result_def()

    def infer(self) -> Types:
        dtype = check_register(self.value)
        require(dtype in (I32, U32, F32, I64, U64, F64), f"a shuffle moves 32 or 64 bits, not {dtype}")
        return self.value.type


@irdl_op_definition
class BallotOp(Op):
    """Warp ballot: a mask with the `condition` of each thread of the subgroup."""

    name = "kernel.ballot"

    condition = operand_def(element_type(BOOL))
    result = result_def()

    def infer(self) -> Types:
        return element_type(U32)


@irdl_op_definition
class SubgroupReduceOp(Op):
    """Reduces a 32-bit integer over the subgroup (warp)."""

    name = "kernel.subgroup_reduce"
    MNEMONIC: ClassVar = "combiner"
    CHOICES: ClassVar = {"combiner": ["sum", "max", "min", "and", "or", "xor"]}

    value = operand_def()
    combiner = prop_def(StringAttr)
    result = result_def()

    def infer(self) -> Types:
        require(self.value.type in (i32, element_type(U32)), f"cannot reduce {self.value.type}: use shuffles")
        return self.value.type


@irdl_op_definition
class ReturnOp(Op):
    """Ends this thread."""

    name = "kernel.return"
