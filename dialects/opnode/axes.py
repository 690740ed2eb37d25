"""Named ops that move elements, or that work along one axis."""

from __future__ import annotations

from abc import ABC
from typing import ClassVar

import numpy as np
from xdsl.dialects.builtin import DenseArrayBase, IntegerAttr, StringAttr, TensorType
from xdsl.ir import Attribute, SSAValue
from xdsl.irdl import irdl_op_definition, operand_def, opt_operand_def, opt_prop_def, prop_def, result_def, traits_def
from xdsl.traits import Pure

from gaia.dialects.elements import (
    C64,
    HALF_DTYPES,
    I64,
    broadcast_shapes,
    check_broadcast,
    dtype_of,
    get_real_dtype,
    normalize_axis,
    shape_of,
    size_of,
    tensor_type,
)
from gaia.dialects.errors import require
from gaia.dialects.operation import Types, get_bool, get_int, get_ints
from gaia.dialects.opnode.base import Barrier, NamedOp, require_count, require_dtype
from gaia.dialects.traits import Canonicalizable

DEFAULT_BASE_BITS = int(np.float32(10000).view(np.uint32))
MAX_HALO = 32


class SingleInputOp(NamedOp, ABC):
    """xDSL lists the operands of a subclass first, so one that adds operands declares `input` again."""

    input = operand_def(TensorType)
    result = result_def(TensorType)
    traits = traits_def(Pure(), Barrier())


class SingleAxisOp(SingleInputOp, ABC):
    axis = prop_def(IntegerAttr)

    @property
    def normalized_axis(self) -> int:
        """The axis, counted from the front."""
        return normalize_axis(get_int(self.axis), len(shape_of(self.input)))


@irdl_op_definition
class ArgsortOp(SingleAxisOp):
    """The indices that stably sort integer keys along an axis, in ascending order."""

    name = "opnode.argsort"

    def infer(self) -> Types:
        require_dtype("biu", self.input)
        normalize_axis(get_int(self.axis), len(shape_of(self.input)))
        return tensor_type(shape_of(self.input), I64)


@irdl_op_definition
class SortOp(SingleAxisOp):
    """Sorts integer keys along an axis, in ascending order."""

    name = "opnode.sort"

    def infer(self) -> Types:
        require_dtype("biu", self.input)
        _ = self.normalized_axis
        return self.input.type


@irdl_op_definition
class BroadcastOp(SingleInputOp):
    """Repeats the input to fill `shape`, by NumPy's rule."""

    name = "opnode.broadcast"

    shape = prop_def(DenseArrayBase)
    traits = traits_def(Canonicalizable())

    def infer(self) -> Types:
        source = shape_of(self.input)
        shape = get_ints(self.shape)
        result = tensor_type(shape, dtype_of(self.input))
        check_broadcast(source, shape)
        return result


@irdl_op_definition
class TransposeOp(SingleInputOp):
    """Reorders axes: axis i of the result is axis `permutation[i]` of the input."""

    name = "opnode.transpose"

    permutation = prop_def(DenseArrayBase)
    traits = traits_def(Canonicalizable())

    def infer(self) -> Types:
        axes = get_ints(self.permutation)
        shape = shape_of(self.input)
        require(sorted(axes) == list(range(len(shape))), f"{list(axes)} is not a permutation of {len(shape)} axes")
        return tensor_type([shape[axis] for axis in axes], dtype_of(self.input))


@irdl_op_definition
class SliceOp(SingleInputOp):
    """`len` elements of the flattened input, from `offset` on."""

    name = "opnode.slice"

    offset = prop_def(IntegerAttr)
    len = prop_def(IntegerAttr)
    traits = traits_def(Canonicalizable())

    def infer(self) -> Types:
        start = require_count(self.offset, "offset", 0)
        length = require_count(self.len, "len", 0)
        size = size_of(self.input)
        require(start + length <= size, f"[{start}:{start + length}] ends past the {size} elements of the input")
        return tensor_type([length], dtype_of(self.input))


@irdl_op_definition
class ReduceOp(SingleAxisOp):
    """Removes one axis by its sum, max, mean or l2 norm."""

    name = "opnode.reduce"
    MNEMONIC: ClassVar = "kind"
    KINDS: ClassVar = {"sum": "iufc", "max": "biufc", "mean": "fc", "l2": "fc"}
    CHOICES: ClassVar = {"kind": list(KINDS)}

    kind = prop_def(StringAttr)

    @property
    def label(self) -> str:
        return self.kind.data

    def infer(self) -> Types:
        dtype = require_dtype(self.KINDS[self.kind.data], self.input)
        shape = list(shape_of(self.input))
        require(
            shape.pop(self.normalized_axis) or self.kind.data != "max",
            "an empty axis has no max",
            input=self.input,
            axis=get_int(self.axis),
        )
        return tensor_type(shape, get_real_dtype(dtype) if self.kind.data == "l2" else dtype)


@irdl_op_definition
class SoftmaxOp(SingleAxisOp):
    """exp(x - max) over its sum, along one axis.

    With `sparse`, minus infinity marks a masked element, and a matmul of the result may skip its terms.
    """

    name = "opnode.softmax"

    sparse = opt_prop_def(IntegerAttr)

    def infer(self) -> Types:
        require_dtype("f", self.input)
        normalize_axis(get_int(self.axis), len(shape_of(self.input)))
        return self.input.type


@irdl_op_definition
class FftOp(SingleInputOp):
    """The discrete Fourier transform along the last axis, of any length. Only the inverse is scaled, by 1 / length.

    `real` is the length of a real signal. Its spectrum holds only the first `real // 2 + 1` frequencies.
    """

    name = "opnode.fft"

    inverse = opt_prop_def(IntegerAttr)
    real = opt_prop_def(IntegerAttr)

    def infer(self) -> Types:
        from_real = self.real is not None and not get_bool(self.inverse)
        dtype = require_dtype("f" if from_real else "c", self.input)
        shape = shape_of(self.input)
        require(shape and shape[-1], f"a transform needs a last axis with elements, not shape {list(shape)}")
        if self.real is None:
            return self.input.type
        length = require_count(self.real, "real", 1)
        in_length, out_length = (length, length // 2 + 1) if from_real else (length // 2 + 1, length)
        require(shape[-1] == in_length, f"a real signal of {length} needs a last axis of {in_length}, not {shape[-1]}")
        require(dtype not in HALF_DTYPES, f"cannot transform {dtype}")
        return tensor_type(
            (*shape[:-1], out_length), np.result_type(dtype, C64) if from_real else get_real_dtype(dtype)
        )


class RotaryOp(SingleInputOp, ABC):
    """Rotates pair j of each head by the angle position * base^(-2j / head_dim)."""

    mode = opt_prop_def(IntegerAttr)
    base_bits = opt_prop_def(IntegerAttr)

    @property
    def base(self) -> float:
        return float(np.uint32(get_int(self.base_bits, DEFAULT_BASE_BITS)).view(np.float32))

    def infer_rotary_type(self, position: SSAValue, axis: int, head_dim: int) -> Attribute:
        require_dtype("f", self.input)
        require_dtype("iu", position)
        batch_shape = list(shape_of(self.input))
        length = batch_shape.pop(axis)
        require(head_dim > 0 and head_dim % 2 == 0, f"a head is a positive, even number of elements, not {head_dim}")
        require(length % head_dim == 0, f"an axis of {length} is not whole heads of {head_dim}")
        require(get_int(self.mode) in (0, 1), f"the mode is 0 or 1, not {get_int(self.mode)}")
        is_valid_base = 0 <= get_int(self.base_bits) < 1 << 31 and 0 < self.base < np.inf
        require(is_valid_base, f"base_bits = {get_int(self.base_bits)} is not a positive, finite f32")
        is_broadcastable = broadcast_shapes(tuple(batch_shape), shape_of(position)) == tuple(batch_shape)
        require(is_broadcastable, f"positions of shape {list(shape_of(position))} do not broadcast to {batch_shape}")
        return self.input.type


@irdl_op_definition
class RopeOp(RotaryOp):
    """Rotary embedding of the last axis, whole or in heads of `head_dim`. Positions broadcast to the other axes.

    Mode 0 pairs (2j, 2j + 1), and mode 1 pairs (j, j + head_dim / 2). `base_bits` is an f32: 10000 by default.
    """

    name = "opnode.rope"

    input = operand_def(TensorType)
    position = operand_def()
    head_dim = opt_prop_def(IntegerAttr)

    @property
    def head_size(self) -> int:
        return get_int(self.head_dim, shape_of(self.input)[-1])

    def infer(self) -> Types:
        return self.infer_rotary_type(self.position, normalize_axis(-1, len(shape_of(self.input))), self.head_size)


@irdl_op_definition
class StencilOp(SingleAxisOp, RotaryOp):
    """Finite differences over `halo` neighbours on each side, at unit spacing. `boundary` extends the input.

    `laplacian` and `divergence` are the central second and first derivatives. `advection` is -v times the one-sided
    first derivative from upwind, with v as the second operand. `rope_pair` is `opnode.rope` along `axis`, with the
    positions as the second operand.
    """

    name = "opnode.stencil"
    MNEMONIC: ClassVar = "kind"
    CHOICES: ClassVar = {
        "kind": ["laplacian", "divergence", "advection", "rope_pair"],
        "boundary": ["zeros", "clamp", "wrap"],
    }

    input = operand_def(TensorType)
    second = opt_operand_def()
    kind = prop_def(StringAttr)
    halo = opt_prop_def(IntegerAttr)
    boundary = opt_prop_def(StringAttr)

    @property
    def label(self) -> str:
        return self.kind.data

    def infer(self) -> Types:
        kind = self.kind.data
        shape = shape_of(self.input)
        axis = self.normalized_axis
        operand_count = 2 if kind in ("advection", "rope_pair") else 1
        require(len(self.operands) == operand_count, f"{kind} takes {operand_count} operands, not {len(self.operands)}")
        require(
            require_count(self.halo, "halo", 1) <= MAX_HALO, f"a halo is at most {MAX_HALO}", halo=get_int(self.halo)
        )
        if kind == "rope_pair":
            return self.infer_rotary_type(self.operands[1], axis, shape[axis])
        require(
            self.mode is None and self.base_bits is None,
            f"{kind} has no mode or base",
            mode=self.mode,
            base_bits=self.base_bits,
        )
        require_dtype("f" if kind == "advection" else "fc", *self.operands)
        velocity_shape = shape_of(self.operands[-1])
        check_broadcast(velocity_shape, shape)
        return self.input.type
