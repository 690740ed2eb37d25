"""Neural network layers on tiles. Each declares its result layout, and expands into buffers, barriers and loops."""

from __future__ import annotations

from abc import ABC
from typing import ClassVar

from xdsl.dialects.builtin import DenseArrayBase, FloatAttr, IntegerAttr, MemRefType, StringAttr
from xdsl.ir import SSAValue
from xdsl.irdl import irdl_op_definition, operand_def, opt_prop_def, prop_def, var_operand_def

from gaia.dialects.domain.layout import layout_of, tile_type
from gaia.dialects.domain.tiles import CollectiveOp, ExplicitLayoutOp
from gaia.dialects.elements import (
    BOOL,
    Shape,
    broadcast_shapes,
    check_broadcast,
    dtype_of,
    element_type,
    get_common_dtype,
    kind,
    shape_of,
)
from gaia.dialects.errors import require
from gaia.dialects.operation import Types, get_bool, get_int, get_ints


def get_padded_shape(tile: SSAValue, rank: int) -> Shape:
    """Returns the shape of `tile` at `rank`, restoring the leading axes of size 1 that its type omits."""
    shape = shape_of(tile)
    require(len(shape) <= rank, f"expected a tile of at most {rank} axes, not {list(shape)}")
    return (1,) * (rank - len(shape)) + shape


class LayerOp(ExplicitLayoutOp, CollectiveOp, ABC):
    def infer_layer_type(self, shape: Shape, *tiles: SSAValue) -> Types:
        """Checks that the declared layout has `shape`, and returns it with the common element type of `tiles`."""
        require(
            not any(isinstance(operand.type, MemRefType) for operand in self.operands),
            "the operands must be tiles",
            operands=self.operands,
        )
        dtype = get_common_dtype(*tiles)
        layout = layout_of(self.declared_type)
        actual = get_padded_shape(self.result, len(shape))
        require(actual == shape, f"the result must have shape {list(shape)}, not {list(actual)}")
        return tile_type(layout, element_type(dtype))


class MatMulLayerOp(LayerOp, ABC):
    transpose_a = opt_prop_def(IntegerAttr)
    transpose_b = opt_prop_def(IntegerAttr)

    @property
    def transposed(self) -> tuple[bool, bool]:
        return get_bool(self.transpose_a), get_bool(self.transpose_b)

    def infer_matmul_type(self, rank: int) -> Types:
        left, right = (get_padded_shape(operand, rank) for operand in self.operands)
        rows, left_k = left[:-3:-1] if self.transposed[0] else left[-2:]
        right_k, columns = right[:-3:-1] if self.transposed[1] else right[-2:]
        require(left_k == right_k, f"cannot multiply {left_k} columns by {right_k} rows")
        return self.infer_layer_type((*broadcast_shapes(left[:-2], right[:-2]), rows, columns), *self.operands)


class ConvLayerOp(LayerOp, ABC):
    stride = opt_prop_def(DenseArrayBase)
    padding = opt_prop_def(DenseArrayBase)
    dilation = opt_prop_def(DenseArrayBase)
    groups = opt_prop_def(IntegerAttr)

    @property
    def geometry(self) -> list[tuple[int, int, int]]:
        """The stride, padding and dilation of the height, and of the width."""
        parameters = (
            get_ints(self.stride) or (1, 1),
            get_ints(self.padding) or (0, 0),
            get_ints(self.dilation) or (1, 1),
        )
        require(
            all(len(values) == 2 for values in parameters),
            "stride, padding and dilation each have two entries",
            entries=parameters,
        )
        return list(zip(*parameters, strict=True))

    def infer_convolution_type(self) -> Types:
        image, weight = (get_padded_shape(operand, 4) for operand in self.operands)
        groups = get_int(self.groups, 1)
        has_valid_groups = groups > 0 and image[1] == weight[1] * groups and weight[0] % groups == 0
        require(has_valid_groups, f"the channels of {list(image)} and {list(weight)} do not make {groups} groups")
        spatial_sizes = []
        for size, window, (stride, padding, dilation) in zip(image[2:], weight[2:], self.geometry, strict=True):
            require(
                min(stride, padding + 1, dilation) > 0,
                "stride and dilation are positive, and padding not negative",
                stride=stride,
                padding=padding,
                dilation=dilation,
            )
            spatial_sizes.append((size + 2 * padding - (window - 1) * dilation - 1) // stride + 1)
        return self.infer_layer_type((image[0], weight[0], *spatial_sizes), *self.operands)


@irdl_op_definition
class MatMulOp(MatMulLayerOp):
    """A matmul of two tiles, each of which may be stored transposed."""

    name = "domain.matmul"

    a = operand_def()
    b = operand_def()

    def infer(self) -> Types:
        return self.infer_matmul_type(2)


@irdl_op_definition
class Conv2DOp(ConvLayerOp):
    """Cross-correlation of [images, channels, height, width] with [filters, channels / groups, height, width]."""

    name = "domain.conv2d"

    image = operand_def()
    weight = operand_def()

    def infer(self) -> Types:
        return self.infer_convolution_type()


@irdl_op_definition
class NeuralOp(MatMulLayerOp, ConvLayerOp):
    """A neural network layer: a matmul, a batched matmul, a convolution, or attention.

    Attention takes queries [batch, S, D], keys [batch, T, D], values [batch, T, E], and perhaps a mask that broadcasts
    to [batch, S, T]: a bool selects keys, and a float is added to the scores. A query with no key gives zeros.
    `multi_head_attention` divides D and E among `heads`. `scale` defaults to 1 / sqrt(head size).
    """

    name = "domain.neural"
    MNEMONIC: ClassVar = "kind"
    PROPERTIES_BY_KIND: ClassVar = {
        "matmul": ("transpose_a", "transpose_b"),
        "batch_matmul": ("transpose_a", "transpose_b"),
        "convolution": ("stride", "padding", "dilation", "groups"),
        "flash_attention": ("scale",),
        "multi_head_attention": ("scale", "heads"),
    }
    CHOICES: ClassVar = {"kind": list(PROPERTIES_BY_KIND)}

    inputs = var_operand_def()
    kind = prop_def(StringAttr)
    scale = opt_prop_def(FloatAttr)
    heads = opt_prop_def(IntegerAttr)

    @property
    def is_attention(self) -> bool:
        return self.kind.data.endswith("attention")

    def infer(self) -> Types:
        layer = self.kind.data
        count = len(self.inputs)
        for name in self.properties:
            require(name in ("kind", *self.PROPERTIES_BY_KIND[layer]), f"{layer} takes no {name}")
        require(count in ((3, 4) if self.is_attention else (2,)), f"{layer} cannot take {count} operands")
        if self.is_attention:
            return self._infer_attention_type()
        if layer == "convolution":
            return self.infer_convolution_type()
        return self.infer_matmul_type(2 if layer == "matmul" else 3)

    def _infer_attention_type(self) -> Types:
        queries, keys, values, *masks = shapes = [get_padded_shape(operand, 3) for operand in self.inputs]
        heads = get_int(self.heads, 1)
        dtype = dtype_of(self.inputs[0])
        require(kind(dtype) == "f", f"attention is on floats, not {dtype}")
        is_valid = queries[2] == keys[2] and keys[1] == values[1]
        require(is_valid, f"queries {list(queries)}, keys {list(keys)} and values {list(values)} do not fit each other")
        is_divisible = heads > 0 and keys[2] % heads == 0 and values[2] % heads == 0
        require(is_divisible, f"depths of {keys[2]} and {values[2]} do not make {heads} heads")
        scores = (*broadcast_shapes(*(shape[:1] for shape in shapes)), queries[1], keys[1])
        for mask in masks:
            check_broadcast(mask, scores)
            require(dtype_of(self.inputs[3]) in (BOOL, dtype), f"a mask is bool or {dtype}", mask=self.inputs[3])
        return self.infer_layer_type((*scores[:2], values[2]), *self.inputs[:3])
