"""Named ops on NCHW images."""

from abc import ABC
from typing import ClassVar

from xdsl.dialects.builtin import IntegerAttr, StringAttr, TensorType
from xdsl.irdl import irdl_op_definition, operand_def, opt_operand_def, opt_prop_def, prop_def

from gaia.dialects.elements import Shape, dtype_of, shape_of, tensor_type
from gaia.dialects.errors import require
from gaia.dialects.operation import Types
from gaia.dialects.opnode.axes import SingleInputOp
from gaia.dialects.opnode.base import require_count, require_dtype, require_rank


class WindowOp(SingleInputOp, ABC):
    """Slides a window over the last two axes. A stride is 1 by default, and padding 0."""

    stride_h = opt_prop_def(IntegerAttr)
    stride_w = opt_prop_def(IntegerAttr)
    pad_h = opt_prop_def(IntegerAttr)
    pad_w = opt_prop_def(IntegerAttr)

    @property
    def strides(self) -> Shape:
        return require_count(self.stride_h, "stride_h", 1), require_count(self.stride_w, "stride_w", 1)

    @property
    def padding(self) -> Shape:
        return require_count(self.pad_h, "pad_h", 0), require_count(self.pad_w, "pad_w", 0)

    def compute_output_sizes(self, window: Shape) -> list[int]:
        """Returns the output height and width for a window of the shape `window`."""
        padded = [size + 2 * pad for size, pad in zip(shape_of(self.input)[2:], self.padding, strict=True)]
        max_offsets = [size - extent for size, extent in zip(padded, window, strict=True)]
        is_valid = min(max_offsets) >= 0 and min(window) > 0
        require(is_valid, f"a window of {list(window)} does not fit an image of {padded}")
        return [offset // stride + 1 for offset, stride in zip(max_offsets, self.strides, strict=True)]


@irdl_op_definition
class Pool2dOp(WindowOp):
    """The `max` or `average` of each window of `kh` x `kw`. Padding is never the max, and is zeros in an average."""

    name = "opnode.pool2d"
    MNEMONIC: ClassVar = "kind"
    CHOICES: ClassVar = {"kind": ["max", "average"]}

    kind = prop_def(StringAttr)
    kh = prop_def(IntegerAttr)
    kw = prop_def(IntegerAttr)

    @property
    def window(self) -> Shape:
        return require_count(self.kh, "kh", 1), require_count(self.kw, "kw", 1)

    def infer(self) -> Types:
        shape = require_rank(self.input, 4, "image")
        dtype = require_dtype("biuf" if self.kind.data == "max" else "f", self.input)
        is_valid = all(pad < extent for pad, extent in zip(self.padding, self.window, strict=True))
        require(is_valid, f"padding of {list(self.padding)} must be smaller than the window, {list(self.window)}")
        return tensor_type((*shape[:2], *self.compute_output_sizes(self.window)), dtype)


@irdl_op_definition
class Resize2dOp(SingleInputOp):
    """Nearest-neighbour resizing: the source of a coordinate is coordinate x size // new size."""

    name = "opnode.resize2d"

    h_out = prop_def(IntegerAttr)
    w_out = prop_def(IntegerAttr)

    def infer(self) -> Types:
        shape = require_rank(self.input, 4, "image")
        sizes = require_count(self.h_out, "h_out", 0), require_count(self.w_out, "w_out", 0)
        require(
            min(shape[2:]) > 0 or min(sizes) == 0, "an empty image has no pixel to repeat", input=shape, output=sizes
        )
        return tensor_type((*shape[:2], *sizes), dtype_of(self.input))


@irdl_op_definition
class Conv2dOp(WindowOp):
    """Cross-correlation with weights [c_out, c_in, kh, kw] under zero padding, plus a bias [c_out] if one is given."""

    name = "opnode.conv2d"

    input = operand_def(TensorType)
    weight = operand_def(TensorType)
    bias = opt_operand_def(TensorType)

    def infer(self) -> Types:
        shape = require_rank(self.input, 4, "image")
        weight = require_rank(self.weight, 4, "weight")
        require(shape[1] == weight[1], f"the image has {shape[1]} channels, and the weight takes {weight[1]}")
        if self.bias is not None:
            bias_shape = list(shape_of(self.bias))
            require(bias_shape == [weight[0]], f"the bias must have shape {[weight[0]]}, not {bias_shape}")
        output_sizes = self.compute_output_sizes(weight[2:])
        return tensor_type((shape[0], weight[0], *output_sizes), require_dtype("iufc", *self.operands))
