"""A thread's memory ops. Buffers are flat: an address is `offset + displacement` elements from the start.

A complex buffer is twice as many reals. 16-bit floats widen to f32 when loaded, and round when stored.
"""

from __future__ import annotations

from abc import ABC
from typing import ClassVar

from xdsl.dialects.builtin import IntegerAttr, MemRefType, StringAttr, i1, i32, i64
from xdsl.ir import SSAValue
from xdsl.irdl import irdl_op_definition, operand_def, opt_operand_def, opt_prop_def, prop_def, result_def

from gaia.dialects.dense import DenseAttr
from gaia.dialects.elements import (
    F32,
    I32,
    U64,
    DType,
    bytes_of,
    dtype_of,
    element_type,
    get_compute_dtype,
    get_real_dtype,
    get_unsigned_dtype,
    kind,
)
from gaia.dialects.errors import require
from gaia.dialects.kernel.values import check_register, get_lane_count
from gaia.dialects.operation import Op, Types, get_bool, get_int

VECTOR_LANES = (1, 2, 4, 8, 16)
MAX_CONSTANT_BYTES = 1 << 16


def get_storage_dtype(buffer: SSAValue) -> DType:
    """Returns the dtype of one addressable element of `buffer`, which for a complex buffer is real."""
    return get_real_dtype(dtype_of(buffer))


class AllocationOp(Op, ABC):
    result = result_def(MemRefType)

    def infer(self) -> Types:
        require(bytes_of(self.declared_type) > 0, "the buffer must not be empty", type=self.declared_type)
        return self.declared_type


@irdl_op_definition
class SharedOp(AllocationOp):
    """A buffer in the workgroup's shared memory, `offset` bytes from its start."""

    name = "kernel.shared"

    offset = prop_def(IntegerAttr)

    def infer(self) -> Types:
        offset = get_int(self.offset)
        require(offset >= 0 and offset % 16 == 0, "the offset must be a multiple of 16", offset=offset)
        return super().infer()


@irdl_op_definition
class PeerOp(Op):
    """Distributed shared memory: the instance of a shared buffer in the cluster's block `rank`."""

    name = "kernel.peer"

    buffer = operand_def(MemRefType)
    rank = operand_def(i32)
    result = result_def(MemRefType)

    def infer(self) -> Types:
        require(isinstance(self.buffer.owner, SharedOp), "only shared buffers have peers", buffer=self.buffer)
        return self.buffer.type


@irdl_op_definition
class PrivateOp(AllocationOp):
    """A thread-private buffer. It stays in registers if all of its indices are constants."""

    name = "kernel.private"


@irdl_op_definition
class ConstantOp(AllocationOp):
    """A table in constant memory."""

    name = "kernel.constant"
    MNEMONIC: ClassVar = "kind"
    CHOICES: ClassVar = {"kind": ["dense"]}

    kind = prop_def(StringAttr)
    literal = prop_def(DenseAttr)

    def infer(self) -> Types:
        check_register(element_type(dtype_of(self.declared_type)))
        size = bytes_of(self.declared_type)
        literal_size = len(self.literal.data.data)
        require(literal_size == size, "the literal must fill the table", literal_bytes=literal_size, table_bytes=size)
        require(size <= MAX_CONSTANT_BYTES, f"a table is at most {MAX_CONSTANT_BYTES} bytes, not {size}")
        return super().infer()


class AddressedOp(Op, ABC):
    """An op on one address of a buffer. A vector's address is a multiple of its lane count, unless `unaligned`."""

    displacement = opt_prop_def(IntegerAttr)

    def check_address(self, buffer: SSAValue, offset: SSAValue, value: SSAValue | None = None) -> None:
        if offset.type not in (i32, i64):
            require(False, f"an offset is i32 or i64, not {offset.type}")
        if value is not None:
            if check_register(value) != (expected := get_compute_dtype(get_storage_dtype(buffer))):
                require(False, f"the buffer's elements are {expected}, not {dtype_of(value)}")
            if (lane_count := get_lane_count(value)) not in VECTOR_LANES:
                require(False, f"memory moves {list(VECTOR_LANES)} lanes, not {lane_count}")


@irdl_op_definition
class LoadOp(AddressedOp):
    """Loads contiguous elements. If the predicate is false, it reads nothing and returns zeros."""

    name = "kernel.load"

    buffer = operand_def(MemRefType)
    offset = operand_def()
    predicate = opt_operand_def(i1)
    unaligned = opt_prop_def(IntegerAttr)
    result = result_def()

    def infer(self) -> Types:
        self.check_address(self.buffer, self.offset, self.result if self.results else None)
        return self.declared_type if self.results else element_type(get_compute_dtype(get_storage_dtype(self.buffer)))


@irdl_op_definition
class StoreOp(AddressedOp):
    """Stores contiguous elements if the predicate is true. `streaming` makes the store non-temporal."""

    name = "kernel.store"

    value = operand_def()
    buffer = operand_def(MemRefType)
    offset = operand_def()
    predicate = opt_operand_def(i1)
    unaligned = opt_prop_def(IntegerAttr)
    streaming = opt_prop_def(IntegerAttr)

    def infer(self) -> Types:
        self.check_address(self.buffer, self.offset, self.value)
        require(not isinstance(self.buffer.owner, ConstantOp), "constant memory cannot be written", buffer=self.buffer)
        return ()


@irdl_op_definition
class AtomicOp(AddressedOp):
    """Atomic read-modify-write of each lane. Floats take only `sum`, and only f32 sums take vectors."""

    name = "kernel.atomic"
    MNEMONIC: ClassVar = "combiner"
    CHOICES: ClassVar = {"combiner": ["sum", "max", "min", "and", "or", "xor"]}

    value = operand_def()
    buffer = operand_def(MemRefType)
    offset = operand_def()
    predicate = opt_operand_def(i1)
    combiner = prop_def(StringAttr)

    def infer(self) -> Types:
        self.check_address(self.buffer, self.offset, self.value)
        dtype = get_storage_dtype(self.buffer)
        require(dtype.itemsize >= 4, f"an atomic works on 32 or 64 bits, not on {dtype}")
        require(kind(dtype) != "f" or self.combiner.data == "sum", f"no atomic {self.combiner.data} on {dtype}")
        require(get_lane_count(self.value) <= (4 if dtype == F32 else 1), f"no atomic on {self.value.type}")
        return ()


@irdl_op_definition
class TicketOp(AddressedOp):
    """Atomic fetch-and-increment: adds 1 to an i32 element, and returns its previous value."""

    name = "kernel.ticket"

    buffer = operand_def(MemRefType)
    offset = operand_def()
    result = result_def()

    def infer(self) -> Types:
        self.check_address(self.buffer, self.offset)
        require(get_storage_dtype(self.buffer) == I32, "the counter must be i32", buffer=self.buffer)
        return i32


@irdl_op_definition
class CompareExchangeOp(AddressedOp):
    """Atomic compare-and-swap: returns an element's bits, and replaces them with `desired` if they equal `expected`."""

    name = "kernel.compare_exchange"

    buffer = operand_def(MemRefType)
    offset = operand_def()
    expected = operand_def()
    desired = operand_def()
    result = result_def()

    def infer(self) -> Types:
        self.check_address(self.buffer, self.offset)
        require(get_storage_dtype(self.buffer).itemsize >= 4, "an atomic works on 32 or 64 bits", buffer=self.buffer)
        bits = element_type(get_unsigned_dtype(get_storage_dtype(self.buffer)))
        require(
            self.expected.type == self.desired.type == bits,
            f"the expected and desired bits must be {bits}",
            expected=self.expected,
            desired=self.desired,
        )
        return bits


@irdl_op_definition
class PrefetchOp(AddressedOp):
    """Prefetches an element's cache line into the last-level cache, if the predicate is true."""

    name = "kernel.prefetch"

    buffer = operand_def(MemRefType)
    offset = operand_def()
    predicate = opt_operand_def(i1)

    def infer(self) -> Types:
        self.check_address(self.buffer, self.offset)
        return ()


@irdl_op_definition
class PollOp(AddressedOp):
    """A coherent load of a u64 that another workgroup may be writing. It bypasses every cache that could be stale."""

    name = "kernel.poll"

    buffer = operand_def(MemRefType)
    offset = operand_def()
    result = result_def()

    def infer(self) -> Types:
        self.check_address(self.buffer, self.offset)
        require(dtype_of(self.buffer) == U64, f"only u64 elements can be polled, not {dtype_of(self.buffer)}")
        return element_type(U64)


@irdl_op_definition
class BarrierOp(Op):
    """Synchronizes the workgroup, or with `cluster` the cluster, and orders memory accesses.

    With `threads`, only that many threads take part, at the named barrier `number`.
    """

    name = "kernel.barrier"

    threads = opt_prop_def(IntegerAttr)
    number = opt_prop_def(IntegerAttr)
    cluster = opt_prop_def(IntegerAttr)

    def infer(self) -> Types:
        threads = get_int(self.threads)
        require(threads >= 0 and threads % 32 == 0, "threads must be a multiple of 32", threads=threads)
        require(0 <= get_int(self.number) < 16, "a group has barriers 0 to 15", number=get_int(self.number))
        require(not (get_bool(self.cluster) and self.threads), "a cluster's barrier takes all threads", threads=threads)
        return ()


@irdl_op_definition
class AsyncCopyOp(Op):
    """`cp.async`: copies 4, 8 or 16 aligned bytes from global to shared memory, or zeros if the predicate is false."""

    name = "kernel.async_copy"

    source = operand_def(MemRefType)
    source_offset = operand_def()
    destination = operand_def(MemRefType)
    destination_offset = operand_def(i32)
    predicate = opt_operand_def(i1)
    elements = prop_def(IntegerAttr)

    @property
    def byte_count(self) -> int:
        return get_int(self.elements) * get_storage_dtype(self.source).itemsize

    def infer(self) -> Types:
        require(
            isinstance(self.destination.owner, SharedOp),
            "an async copy goes to shared memory",
            destination=self.destination,
        )
        require(
            get_storage_dtype(self.source) == get_storage_dtype(self.destination),
            "an async copy cannot convert",
            source=self.source,
            destination=self.destination,
        )
        require(self.byte_count in (4, 8, 16), f"an async copy moves 4, 8 or 16 bytes, not {self.byte_count}")
        return ()


@irdl_op_definition
class AsyncWaitOp(Op):
    """Waits until at most `pending` of this thread's committed batches of async copies are unfinished."""

    name = "kernel.async_wait"

    pending = prop_def(IntegerAttr)

    def infer(self) -> Types:
        require(
            get_int(self.pending) >= 0, "the count of pending batches cannot be negative", pending=get_int(self.pending)
        )
        return ()
