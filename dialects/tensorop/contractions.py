"""Sums of products. The operands and the result have one element type."""

from abc import ABC

from xdsl.dialects.builtin import DenseArrayBase, IntegerAttr, TensorType
from xdsl.irdl import irdl_op_definition, operand_def, opt_prop_def

from gaia.dialects.elements import (
    Shape,
    broadcast_shapes,
    get_common_dtype,
    shape_of,
    size_of,
    tensor_type,
)
from gaia.dialects.errors import require
from gaia.dialects.operation import Types, get_int, get_ints
from gaia.dialects.tensorop.base import ValueOp, check_lengths


class ContractionOp(ValueOp, ABC):
    lhs = operand_def(TensorType)
    rhs = operand_def(TensorType)

    def infer_matmul_type(self, ranks: range, description: str) -> Types:
        """Returns the result type of `np.matmul`. Operand ranks must be in `ranks`, which `description` names."""
        left, right = shape_of(self.lhs), shape_of(self.rhs)
        require(
            len(left) in ranks and len(right) in ranks, f"expected {description}, not {list(left)} and {list(right)}"
        )
        k_size = right[-2:][0]
        require(left[-1] == k_size, f"cannot multiply {list(left)} by {list(right)}: {left[-1]} is not {k_size}")
        shape = (*broadcast_shapes(left[:-2], right[:-2]), *left[-2:-1], *right[-2:][1:])
        return tensor_type(shape, get_common_dtype(self.lhs, self.rhs))


@irdl_op_definition
class MatMulOp(ContractionOp):
    """[m, k] x [k, n]. Either operand may be a vector [k], whose other axis the result then lacks."""

    name = "tensorop.matmul"

    def infer(self) -> Types:
        return self.infer_matmul_type(range(1, 3), "matrices or vectors")


@irdl_op_definition
class BatchMatMulOp(ContractionOp):
    """[..., m, k] x [..., k, n]. The leading axes broadcast."""

    name = "tensorop.batch_matmul"

    def infer(self) -> Types:
        return self.infer_matmul_type(range(2, 64), "stacks of matrices")


@irdl_op_definition
class DotOp(ContractionOp):
    """[k] . [k], with no conjugate."""

    name = "tensorop.dot"

    def infer(self) -> Types:
        return self.infer_matmul_type(range(1, 2), "vectors")


@irdl_op_definition
class OuterOp(ContractionOp):
    """The product of each pair of elements, as a matrix. The operands are flattened first."""

    name = "tensorop.outer"

    def infer(self) -> Types:
        return tensor_type((size_of(self.lhs), size_of(self.rhs)), get_common_dtype(self.lhs, self.rhs))


@irdl_op_definition
class ConvOp(ValueOp):
    """Cross-correlation of [batch, channels, *space] with [filters, channels / groups, *window], in 1 to 3 dimensions.

    `padding` lists the zeros before and after the first spatial axis, then the next.
    """

    name = "tensorop.conv"

    input = operand_def(TensorType)
    weight = operand_def(TensorType)
    padding = opt_prop_def(DenseArrayBase)
    strides = opt_prop_def(DenseArrayBase)
    dilations = opt_prop_def(DenseArrayBase)
    groups = opt_prop_def(IntegerAttr)

    @property
    def spatial_rank(self) -> int:
        return len(shape_of(self.input)) - 2

    @property
    def padding_pairs(self) -> list[tuple[int, int]]:
        padding = get_ints(self.padding) or (0, 0) * self.spatial_rank
        check_lengths(2 * self.spatial_rank, padding=padding)
        return list(zip(padding[::2], padding[1::2], strict=True))

    @property
    def stride_per_axis(self) -> Shape:
        return get_ints(self.strides) or (1,) * self.spatial_rank

    @property
    def dilation_per_axis(self) -> Shape:
        return get_ints(self.dilations) or (1,) * self.spatial_rank

    @property
    def group_count(self) -> int:
        return get_int(self.groups, 1)

    def infer(self) -> Types:
        image, weight = shape_of(self.input), shape_of(self.weight)
        groups = self.group_count
        shapes = f"input {list(image)} and weight {list(weight)}"
        require(1 <= self.spatial_rank <= 3 and len(weight) == len(image), f"{shapes} must both have rank 3, 4 or 5")
        has_valid_groups = groups > 0 and image[1] == weight[1] * groups and weight[0] % groups == 0
        require(has_valid_groups, f"the channels of {shapes} do not make {groups} groups")
        strides, dilations = self.stride_per_axis, self.dilation_per_axis
        check_lengths(self.spatial_rank, strides=strides, dilations=dilations)
        require(min(strides + dilations) > 0, f"strides {list(strides)} and dilations {list(dilations)} must be > 0")
        spatial_sizes = []
        for axis, pair in enumerate(self.padding_pairs):
            require(min(pair) >= 0, f"cannot pad by {list(pair)}")
            padded = image[2 + axis] + sum(pair)
            window = (weight[2 + axis] - 1) * dilations[axis] + 1
            require(0 < window <= padded, f"a window of {window} does not fit the {padded} elements of axis {2 + axis}")
            spatial_sizes.append((padded - window) // strides[axis] + 1)
        return tensor_type((image[0], weight[0], *spatial_sizes), get_common_dtype(self.input, self.weight))
