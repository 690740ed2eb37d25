"""Tensor core, TMA and mbarrier instructions. Each op is one PTX instruction.

A fragment of 16-bit floats is a vector of u32, two elements to a lane, the first in the low half.
"""

from __future__ import annotations

from abc import ABC
from typing import ClassVar

from xdsl.dialects.builtin import IntegerAttr, MemRefType, StringAttr, f32, i32
from xdsl.ir import SSAValue
from xdsl.irdl import (
    irdl_op_definition,
    operand_def,
    opt_operand_def,
    opt_prop_def,
    prop_def,
    result_def,
    traits_def,
    var_operand_def,
    var_result_def,
)
from xdsl.traits import Pure

from gaia.dialects.elements import F32, F64, MMA_FORMATS, U32, U64, dtype_of, element_type
from gaia.dialects.errors import require
from gaia.dialects.kernel.host import TensorMapType
from gaia.dialects.kernel.memory import SharedOp
from gaia.dialects.kernel.values import get_lane_count, register_type
from gaia.dialects.operation import Op, Types, get_bool, get_int

_FORMATS = {"format": list(MMA_FORMATS.values())}
_WORD_TYPE = element_type(U32)
_DESCRIPTOR_TYPE = element_type(U64)


def _check_shared(buffer: SSAValue) -> None:
    require(isinstance(buffer.owner, SharedOp), "the buffer must be in shared memory", buffer=buffer)


@irdl_op_definition
class PairOp(Op):
    """Packs to f16x2 or bf16x2: rounds f32 lanes to 16-bit floats, as a fragment of half as many lanes."""

    name = "kernel.pair"
    MNEMONIC: ClassVar = "format"
    CHOICES: ClassVar = _FORMATS

    values = operand_def()
    format = prop_def(StringAttr)
    result = result_def()
    traits = traits_def(Pure())

    def infer(self) -> Types:
        lane_count = get_lane_count(self.values)
        is_valid = dtype_of(self.values) == F32 and lane_count % 2 == 0
        require(is_valid, "expected an even number of f32 lanes", values=self.values)
        return register_type(lane_count // 2, U32)


@irdl_op_definition
class LoadMatrixOp(Op):
    """`ldmatrix`: the warp loads four 8 x 8 fragments from shared memory. Each thread gives the offset of one row."""

    name = "kernel.load_matrix"

    buffer = operand_def(MemRefType)
    offset = operand_def(i32)
    transpose = opt_prop_def(IntegerAttr)
    result = result_def()

    def infer(self) -> Types:
        _check_shared(self.buffer)
        require(dtype_of(self.buffer).itemsize == 2, "a fragment has 16-bit elements", buffer=self.buffer)
        return register_type(4, U32)


@irdl_op_definition
class MmaOp(Op):
    """`mma.m16n8k16`: the warp adds a 16 x 16 times a 16 x 8 fragment to four f32 accumulators in each thread."""

    name = "kernel.mma"
    MNEMONIC: ClassVar = "format"
    CHOICES: ClassVar = _FORMATS

    left = operand_def(register_type(4, U32))
    right = operand_def(register_type(2, U32))
    accumulators = var_operand_def(f32)
    format = prop_def(StringAttr)
    sums = var_result_def(f32)

    def infer(self) -> Types:
        require(len(self.accumulators) == 4, f"expected 4 accumulators, not {len(self.accumulators)}")
        return [f32] * 4


@irdl_op_definition
class DoubleMmaOp(Op):
    """f64 MMA, m16n8k4: a thread has two elements of the left operand, one of the right, and four accumulators."""

    name = "kernel.double_mma"

    left = operand_def(register_type(2, F64))
    right = operand_def(register_type(1, F64))
    accumulators = operand_def(register_type(4, F64))
    result = result_def()

    def infer(self) -> Types:
        return self.accumulators.type


@irdl_op_definition
class SharedAddressOp(Op):
    """The byte address of a buffer in the shared window, for a matrix descriptor."""

    name = "kernel.shared_address"

    buffer = operand_def(MemRefType)
    result = result_def()
    traits = traits_def(Pure())

    def infer(self) -> Types:
        _check_shared(self.buffer)
        return _WORD_TYPE


@irdl_op_definition
class GroupMmaOp(Op):
    """Warpgroup MMA (`wgmma`), m64nNk16: asynchronously adds a matmul to N / 2 accumulators in each thread.

    An operand in shared memory is a u64 descriptor; the left one may also be a fragment. The result must not be read
    before a `kernel.mma_wait` covers it. `fresh` zero-initializes the accumulators (scale-d = 0).
    """

    name = "kernel.group_mma"
    MNEMONIC: ClassVar = "format"
    CHOICES: ClassVar = _FORMATS

    accumulators = operand_def()
    left = operand_def()
    right = operand_def(_DESCRIPTOR_TYPE)
    format = prop_def(StringAttr)
    transpose_left = opt_prop_def(IntegerAttr)
    transpose_right = opt_prop_def(IntegerAttr)
    fresh = opt_prop_def(IntegerAttr)
    result = result_def()

    def infer(self) -> Types:
        lane_count = get_lane_count(self.accumulators)
        is_valid = dtype_of(self.accumulators) == F32 and lane_count % 4 == 0 and lane_count <= 128
        require(is_valid, f"the accumulators are 4 to 128 f32 lanes in steps of 4, not {self.accumulators.type}")
        in_registers = self.left.type == register_type(4, U32) and not get_bool(self.transpose_left)
        require(
            in_registers or self.left.type == _DESCRIPTOR_TYPE,
            "the left operand is a descriptor or a fragment",
            left=self.left,
        )
        return self.accumulators.type


@irdl_op_definition
class MmaBeginOp(Op):
    """`wgmma.fence`: opens a batch of `kernel.group_mma`, and forwards the registers that the batch uses."""

    name = "kernel.mma_begin"

    registers = var_operand_def()
    ready = var_result_def()

    def infer(self) -> Types:
        require(
            all(dtype_of(value) in (F32, U32) for value in self.registers),
            "expected accumulators and fragments",
            registers=self.registers,
        )
        return [value.type for value in self.registers]


@irdl_op_definition
class MmaWaitOp(Op):
    """`wgmma.wait_group`: waits until at most `pending` committed batches remain, and forwards the accumulators."""

    name = "kernel.mma_wait"

    accumulators = var_operand_def()
    pending = prop_def(IntegerAttr)
    ready = var_result_def()

    def infer(self) -> Types:
        require(0 <= get_int(self.pending) <= 7, "from 0 to 7 batches can be pending", pending=get_int(self.pending))
        require(
            all(dtype_of(value) == F32 for value in self.accumulators),
            "accumulators are f32",
            accumulators=self.accumulators,
        )
        return [value.type for value in self.accumulators]


@irdl_op_definition
class OrderOp(Op):
    """A fence, a commit group or a barrier, according to `what`.

    `mma_commit` commits a batch of `kernel.group_mma`, and `copy_commit` one of `kernel.async_copy`. `copy_engine` is
    the async proxy fence, which makes this thread's writes to shared memory visible to the TMA and the tensor cores.
    `subgroup` synchronizes the warp. `started` arrives at the cluster barrier, and `all_started` waits on it.
    """

    name = "kernel.order"
    MNEMONIC: ClassVar = "what"
    CHOICES: ClassVar = {"what": ["mma_commit", "copy_commit", "copy_engine", "subgroup", "started", "all_started"]}

    what = prop_def(StringAttr)


@irdl_op_definition
class RegistersOp(Op):
    """`setmaxnreg`: a warpgroup releases or acquires registers, until each thread has `count`."""

    name = "kernel.registers"
    MNEMONIC: ClassVar = "change"
    CHOICES: ClassVar = {"change": ["dec", "inc"]}

    change = prop_def(StringAttr)
    count = prop_def(IntegerAttr)

    def infer(self) -> Types:
        require(
            get_int(self.count) in range(24, 257, 8),
            "a thread has 24 to 256 registers, in steps of 8",
            count=get_int(self.count),
        )
        return ()


@irdl_op_definition
class MeetOp(Op):
    """Named barrier: arrives at barrier `number`, which completes after `threads` arrivals. With `wait`, syncs."""

    name = "kernel.meet"

    number = operand_def(i32)
    threads = prop_def(IntegerAttr)
    wait = opt_prop_def(IntegerAttr)

    def infer(self) -> Types:
        require(
            get_int(self.threads) in range(32, 1025, 32),
            "threads must be a multiple of 32, from 32 to 1024",
            threads=get_int(self.threads),
        )
        return ()


@irdl_op_definition
class PrefetchMapOp(Op):
    """Prefetches a tensor map (TMA descriptor), so that the first copy does not wait for it."""

    name = "kernel.prefetch_map"

    map = operand_def(TensorMapType)


class MbarrierOp(Op, ABC):
    """An op on an mbarrier: element `slot` of the u64 buffer `signals` in shared memory.

    xDSL lists inherited operands last, so an op with more operands declares these two again.
    """

    signals = operand_def(MemRefType)
    slot = operand_def(i32)

    def infer(self) -> Types:
        _check_shared(self.signals)
        require(dtype_of(self.signals) == U64, "mbarriers are u64", signals=self.signals)
        return ()


@irdl_op_definition
class SignalInitOp(MbarrierOp):
    """Initializes an mbarrier with the number of `arrivals` that complete each phase."""

    name = "kernel.signal_init"

    arrivals = prop_def(IntegerAttr)


@irdl_op_definition
class SignalArriveOp(MbarrierOp):
    """Arrives at an mbarrier, in the cluster's block `rank` if given. With `bytes`, also expects that many from TMA."""

    name = "kernel.signal_arrive"

    signals = operand_def(MemRefType)
    slot = operand_def(i32)
    rank = opt_operand_def(i32)
    bytes = opt_prop_def(IntegerAttr)


@irdl_op_definition
class SignalWaitOp(MbarrierOp):
    """Waits until an mbarrier completes the phase with the given `parity`."""

    name = "kernel.signal_wait"

    signals = operand_def(MemRefType)
    slot = operand_def(i32)
    parity = operand_def(i32)


@irdl_op_definition
class BulkCopyOp(MbarrierOp):
    """TMA load: asynchronously copies a tensor map's box to shared memory. The coordinates are innermost first.

    With `groups`, it multicasts to the same address in the first `groups` blocks of the cluster, and signals each one's
    mbarrier. `once` selects the L2 evict-first cache policy.
    """

    name = "kernel.bulk_copy"

    signals = operand_def(MemRefType)
    slot = operand_def(i32)
    map = operand_def(TensorMapType)
    destination = operand_def(MemRefType)
    offset = operand_def(i32)
    coordinates = var_operand_def(i32)
    groups = opt_prop_def(IntegerAttr)
    once = opt_prop_def(IntegerAttr)

    def infer(self) -> Types:
        _check_shared(self.destination)
        require(1 <= len(self.coordinates) <= 5, "a box has 1 to 5 coordinates", count=len(self.coordinates))
        return super().infer()
