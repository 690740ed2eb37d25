"""Loads, stores and copies of tiles. Buffers are indexed as the tensors of a fused node are."""

from __future__ import annotations

from math import prod
from typing import ClassVar

from xdsl.dialects.builtin import DenseArrayBase, IntegerAttr, MemRefType, StringAttr
from xdsl.ir import SSAValue
from xdsl.irdl import irdl_op_definition, operand_def, opt_prop_def, prop_def, result_def, var_operand_def

from gaia.dialects.domain.layout import get_common_layout, join_layouts, layout_of, tile_type
from gaia.dialects.domain.tiles import ExplicitLayoutOp, get_enclosing_kernel
from gaia.dialects.elements import I32, U64, bytes_of, dtype_of, element_type, get_real_dtype, kind, shape_of, size_of
from gaia.dialects.errors import require
from gaia.dialects.operation import AccessOp, Op, Types, get_int, get_ints
from gaia.dialects.opnode.fused import get_indexed_shape, get_register_dtype
from gaia.dialects.scalars import COMBINERS


@irdl_op_definition
class SharedOp(Op):
    """A buffer in the workgroup's shared memory. Its initial contents are undefined.

    With `swizzle`, the last two axes are stored as tensor cores read them: in column blocks of `swizzle` bytes, with
    the 16-byte chunks of each row permuted by the row index. Logical indices do not change.
    """

    name = "domain.shared"

    swizzle = opt_prop_def(IntegerAttr)
    result = result_def(MemRefType)

    def infer(self) -> Types:
        shape = shape_of(self.declared_type)
        dtype = dtype_of(self.declared_type)
        swizzle = get_int(self.swizzle)
        require(bytes_of(self.declared_type) > 0, "a shared buffer must not be empty", shape=shape)
        require(swizzle in (0, 32, 64, 128), "the swizzle is 32, 64 or 128 bytes", swizzle=swizzle)
        if swizzle:
            is_divisible = len(shape) >= 2 and shape[-2] % 8 == 0 and shape[-1] * dtype.itemsize % swizzle == 0
            if not is_divisible or kind(dtype) == "c":
                require(False, f"{self.declared_type} is not whole blocks of 8 rows by {swizzle} bytes")
        return self.declared_type


def get_swizzle(buffer: SSAValue) -> int:
    return get_int(buffer.owner.swizzle) if isinstance(buffer.owner, SharedOp) else 0


def is_shared(buffer: SSAValue) -> bool:
    return isinstance(buffer.owner, SharedOp)


@irdl_op_definition
class LoadOp(AccessOp):
    """Loads buffer elements or a scalar parameter. Where a guard is false, it reads nothing and returns 0."""

    name = "domain.load"

    source = operand_def()
    symbols = var_operand_def()
    result = result_def()

    def infer(self) -> Types:
        self.check_access(self.symbols, len(get_indexed_shape(self.source)))
        return tile_type(get_common_layout(self.symbols), element_type(get_register_dtype(self.source)))


@irdl_op_definition
class PrefetchOp(AccessOp):
    """A hint that some workgroup will soon load these elements."""

    name = "domain.prefetch"

    source = operand_def(MemRefType)
    symbols = var_operand_def()

    def infer(self) -> Types:
        self.check_access(self.symbols, len(get_indexed_shape(self.source)))
        get_common_layout(self.symbols)
        return ()


@irdl_op_definition
class AwaitOp(AccessOp):
    """Spins until elements of a u64 output are nonzero, and returns them. Only earlier workgroups may set them."""

    name = "domain.await"

    source = operand_def(MemRefType)
    symbols = var_operand_def()
    result = result_def()

    def infer(self) -> Types:
        self.check_access(self.symbols, len(shape_of(self.source)))
        require(dtype_of(self.source) == U64, f"only u64 elements can be awaited, not {dtype_of(self.source)}")
        return tile_type(get_common_layout(self.symbols), element_type(U64))


@irdl_op_definition
class TicketOp(AccessOp, ExplicitLayoutOp):
    """Atomic fetch-and-increment: for each result element, adds 1 to an i32 of an output and returns the old value.

    No two threads may hold the same result element. Where a guard is false, it adds nothing and returns 0.
    """

    name = "domain.ticket"

    buffer = operand_def(MemRefType)
    symbols = var_operand_def()

    def infer(self) -> Types:
        self.check_access(self.symbols, len(shape_of(self.buffer)))
        require(dtype_of(self.buffer) == I32, "the counter must be i32", buffer=self.buffer)
        layout = join_layouts([get_common_layout(self.symbols), layout_of(self.declared_type)])
        return tile_type(layout, element_type(I32))

    def verify_(self) -> None:
        super().verify_()
        kernel = get_enclosing_kernel(self)
        distinct_count = prod(digit.size for digit in layout_of(self.result).thread_digits)
        require(self.buffer in kernel.output_parameters, "the counter must be in an output", buffer=self.buffer)
        require(
            distinct_count == kernel.thread_count,
            f"only {distinct_count} of {kernel.thread_count} threads hold distinct elements",
        )


@irdl_op_definition
class StoreOp(AccessOp):
    """Stores each element of a tile once, where the guards hold. With a combiner, it combines atomically."""

    name = "domain.store"
    CHOICES: ClassVar = {"combiner": [name for name, combiner in COMBINERS.items() if combiner.width == 1]}

    value = operand_def()
    buffer = operand_def(MemRefType)
    symbols = var_operand_def()
    combiner = opt_prop_def(StringAttr)

    def infer(self) -> Types:
        self.check_access(self.symbols, len(get_indexed_shape(self.buffer)))
        get_common_layout([self.value, *self.symbols])
        expected = get_register_dtype(self.buffer)
        require(dtype_of(self.value) == expected, f"the buffer takes {expected}, not {dtype_of(self.value)}")
        if self.combiner:
            COMBINERS[self.combiner.data].check_dtypes([expected])
            itemsize = get_real_dtype(dtype_of(self.buffer)).itemsize
            require(itemsize >= 4, "a combining store needs elements of 32 or 64 bits", buffer=self.buffer)
        return ()

    def verify_(self) -> None:
        super().verify_()
        is_writable = is_shared(self.buffer) or self.buffer in get_enclosing_kernel(self).output_parameters
        require(is_writable, "only outputs and shared buffers can be written", buffer=self.buffer)


@irdl_op_definition
class CopyOp(AccessOp):
    """Copies a box of a strided view of `source` to one stage of a shared buffer [stages, rows, columns].

    The view starts at element `offset`, and has `sizes` and `strides`, outermost first. The indices are the stage, and
    then the box's origin in the view. The last axis of `box` gives the columns, and the others the rows. Its elements
    are `steps` apart, and those outside the view are 0. The op belongs in a pipeline's producer region.

    `paired` allows TMA multicast in a cluster of two: workgroups 2n and 2n + 1 run the same iterations and copy the
    same box, so each may fetch half. `once` selects the L2 evict-first policy, for data that is not read again soon.
    """

    name = "domain.copy"

    source = operand_def(MemRefType)
    destination = operand_def(MemRefType)
    symbols = var_operand_def()
    offset = prop_def(IntegerAttr)
    sizes = prop_def(DenseArrayBase)
    strides = prop_def(DenseArrayBase)
    box = prop_def(DenseArrayBase)
    steps = opt_prop_def(DenseArrayBase)
    paired = opt_prop_def(IntegerAttr)
    once = opt_prop_def(IntegerAttr)

    @property
    def step_sizes(self) -> tuple[int, ...]:
        return get_ints(self.steps) or (1,) * len(self.box)

    def infer(self) -> Types:
        sizes, strides, box = get_ints(self.sizes), get_ints(self.strides), get_ints(self.box)
        require(
            len(sizes) == len(strides) == len(box) >= 1,
            "sizes, strides and box must have one rank",
            sizes=sizes,
            strides=strides,
            box=box,
        )
        require(
            len(self.step_sizes) == len(box) and min(self.step_sizes) >= 1,
            "each axis has a positive step",
            steps=self.step_sizes,
        )
        self.check_access(self.symbols, 1 + len(sizes))
        guards = self.access.data.guards
        is_uniform = not guards and not get_common_layout(self.symbols).axes
        require(is_uniform, "the origin of a copy must be uniform and unguarded", symbols=self.symbols, guards=guards)
        shape = shape_of(self.destination)
        require(
            is_shared(self.destination) and len(shape) == 3,
            "a copy goes to a shared [stages, rows, columns]",
            destination=self.destination,
        )
        require(
            dtype_of(self.source) == dtype_of(self.destination),
            "a copy cannot convert",
            source=self.source,
            destination=self.destination,
        )
        rows = prod(box[:-1]) if min(box) > 0 else 0
        require((rows, box[-1]) == shape[1:], f"a box of {list(box)} does not fill a slot of {list(shape[1:])}")
        offset = get_int(self.offset)
        last_index = offset + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
        in_bounds = min(*sizes, *strides) > 0 and offset >= 0 and last_index < size_of(self.source)
        require(
            in_bounds,
            "the view reaches outside its buffer",
            offset=offset,
            sizes=sizes,
            strides=strides,
            source=self.source,
        )
        return ()
