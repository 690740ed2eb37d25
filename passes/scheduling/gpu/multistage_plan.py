"""Plans a multistage kernel: each thread's points, what stays in registers, and the allocation of shared memory."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from xdsl.ir import SSAValue

from gaia.dialects.domain.layout import Layout, thread_digit
from gaia.dialects.elements import HALF_DTYPES, Array, DType, bytes_of, dtype_of, kind, size_of
from gaia.dialects.index import Access, Index, less_than, make_variable
from gaia.dialects.opnode import fused
from gaia.dialects.rounding import ceil_divide, clamp, floor_power_of_two, next_power_of_two, round_up
from gaia.dialects.target import REGISTERS_PER_COMPUTE_UNIT, WARP_SIZE, Target
from gaia.passes.scheduling.common.multistage_matching import StageChain, get_batch_stride
from gaia.passes.scheduling.gpu.bank_conflicts import BankPadding, choose_bank_padding

TENSOR_BYTES_PER_THREAD = 128
"""The usual bytes of one tensor that a thread holds in registers."""

MAX_KERNEL_INSTRUCTIONS = 12_000
"""A longer kernel is slow to compile and misses the instruction cache."""

COALESCED_BYTES = 64
"""If memory is contiguous along the batch, a workgroup takes enough batch elements to access runs this long."""

UnrolledAccess = tuple[fused.LoadOp | fused.StoreOp, int]
"""A load or store, and the index of one of a thread's unrolled iterations."""

_MAX_IDLE_WORK_RATIO = 1.15
"""More threads are preferred while they execute at most this many times the fewest instructions."""


@dataclass(frozen=True)
class MultistageConfig:
    threads_per_batch: int
    """The threads for each batch element."""
    batches_per_workgroup: int
    """The batch elements for each workgroup."""
    is_batch_minor: tuple[bool, ...]
    """For each stage, whether adjacent threads take adjacent batch elements rather than adjacent points."""
    occupancy: int | None = None

    def make_layout(self, stage: int) -> Layout:
        if self.is_batch_minor[stage]:
            return Layout.of(
                [thread_digit(self.batches_per_workgroup)],
                [thread_digit(self.threads_per_batch, self.batches_per_workgroup)],
            )
        return Layout.of(
            [thread_digit(self.batches_per_workgroup, self.threads_per_batch)], [thread_digit(self.threads_per_batch)]
        )


def choose_multistage_config(chain: StageChain, target: Target) -> MultistageConfig | None:
    is_batch_minor = _choose_thread_orders(chain)
    itemsize = max(dtype_of(tensor).itemsize for tensor in chain.intermediates)
    max_batches = max(min(chain.batch_size, target.shared_bytes * 7 // 8 // chain.bytes_per_batch), 1)
    # Runs of half the length are still whole sectors, and leave room for a second workgroup on an SM.
    run_length = clamp(
        target.shared_bytes // 3 // chain.bytes_per_batch, COALESCED_BYTES // 2 // itemsize, COALESCED_BYTES // itemsize
    )
    min_batches = floor_power_of_two(min(run_length, max_batches)) if any(is_batch_minor) else 1
    if (thread_count := _choose_threads_per_batch(chain, target, target.max_threads // min_batches)) is None:
        return None
    spread_batches = max(ceil_divide(chain.batch_size, 2 * target.compute_unit_count), WARP_SIZE // thread_count)
    counts = range(
        min_batches,
        clamp(min(256 // thread_count, spread_batches), min_batches, max(max_batches, min_batches)) + 1,
        min_batches,
    )
    # Among the counts that fill their last warp about equally well, take the first with 128 threads.
    batch_count = max(
        counts,
        key=lambda count: (
            round(8 * count * thread_count / round_up(count * thread_count, WARP_SIZE)),
            min(count * thread_count, 128),
        ),
    )
    occupancy = _choose_occupancy(chain, thread_count, batch_count, target)
    return MultistageConfig(
        thread_count, batch_count, is_batch_minor if batch_count > 1 else (False,) * len(is_batch_minor), occupancy
    )


def _choose_occupancy(chain: StageChain, thread_count: int, batch_count: int, target: Target) -> int:
    """Return the workgroups per SM. With no hint, the compiler saves registers by delaying loads, which is slower."""
    producer_stages: dict[SSAValue, int] = {
        tensor: stage_index for stage_index, stage in enumerate(chain.stages) for tensor in stage.node.results
    }
    last_reads = {tensor: stage_index for stage_index, stage in enumerate(chain.stages) for tensor in stage.node.inputs}
    live_bytes = max(
        sum(
            bytes_of(tensor)
            for tensor in chain.intermediates
            if producer_stages[tensor] <= stage_index < last_reads[tensor]
        )
        for stage_index in range(len(chain.stages))
    )
    load_bytes = max(
        split.inner_size
        * sum(dtype_of(load.result).itemsize for load in stage.node.body.block.ops if isinstance(load, fused.LoadOp))
        for stage, split in zip(chain.stages, chain.batch_splits, strict=True)
    )
    registers = clamp(max(2 * live_bytes // chain.batch_size, load_bytes) // thread_count // 4, 64, 255)
    register_limit = REGISTERS_PER_COMPUTE_UNIT // (
        registers * ceil_divide(thread_count * batch_count, WARP_SIZE) * WARP_SIZE
    )
    return clamp(min(register_limit, target.shared_bytes * 7 // 8 // (chain.bytes_per_batch * batch_count)), 1, 16)


def _choose_thread_orders(chain: StageChain) -> tuple[bool, ...]:
    """Return `is_batch_minor`. A stage that does not access global memory follows the nearest one that does."""
    preferences = {}
    for stage_index, (stage, split) in enumerate(zip(chain.stages, chain.batch_splits, strict=True)):
        excluded = [access for access in stage.accesses.memory_accesses if access.tensor in chain.intermediates]
        if primary_access := stage.find_primary_access(excluded):
            preferences[stage_index] = primary_access.fastest_axis not in split.inner_extents
    nearest = (
        min(preferences, key=lambda other: abs(other - stage_index), default=0)
        for stage_index in range(len(chain.stages))
    )
    return tuple(preferences.get(stage_index, False) for stage_index in nearest)


def _choose_threads_per_batch(chain: StageChain, target: Target, limit: int) -> int | None:
    """Return the most threads for a batch element, up to `limit`, that leave few idle; or None if no count fits."""
    stages = [(split.inner_size, stage.accesses) for stage, split in zip(chain.stages, chain.batch_splits, strict=True)]
    preferred_count = max(
        next_power_of_two(chain.bytes_per_batch // TENSOR_BYTES_PER_THREAD),
        256 if chain.batch_size >= target.compute_unit_count else 1024,
    )

    def count_iterations(thread_count: int) -> list[int]:
        return [ceil_divide(point_count, thread_count) for point_count, _ in stages]

    def count_instructions(thread_count: int) -> int:
        return thread_count * sum(
            count * accesses.dynamic_instructions
            for count, (_, accesses) in zip(count_iterations(thread_count), stages, strict=True)
        )

    def is_feasible(thread_count: int) -> bool:
        size = sum(
            count * accesses.static_instructions
            for count, (_, accesses) in zip(count_iterations(thread_count), stages, strict=True)
        )
        return (
            thread_count <= limit
            and size <= MAX_KERNEL_INSTRUCTIONS
            and chain.bytes_per_batch <= 3 * TENSOR_BYTES_PER_THREAD * thread_count
        )

    # The stages with the fewest points divide evenly, so the others tend to meet their elements in the same threads.
    min_points = min(point_count for point_count, _ in stages)
    counts = {
        ceil_divide(point_count, count)
        for point_count, _ in stages
        if point_count <= 4 * min_points
        for count in range(1, 33)
    }
    candidates = list(filter(is_feasible, counts))
    candidates = [thread_count for thread_count in candidates if thread_count <= preferred_count] or candidates
    min_instructions = min(map(count_instructions, candidates), default=0)
    efficient = max(
        (
            thread_count
            for thread_count in candidates
            if count_instructions(thread_count) <= _MAX_IDLE_WORK_RATIO * min_instructions
        ),
        default=None,
    )
    if efficient is None or chain.batch_size > target.compute_unit_count:
        return efficient
    # With spare SMs, idle threads cost nothing, and the time is that of one thread.
    wide_candidates = filter(
        is_feasible, (ceil_divide(point_count, ceil_divide(point_count, limit)) for point_count, _ in stages)
    )
    fastest = min(
        wide_candidates,
        key=lambda thread_count: (count_instructions(thread_count) // thread_count, thread_count),
        default=efficient,
    )
    is_much_faster = 2 * count_instructions(fastest) // fastest <= count_instructions(efficient) // efficient
    return fastest if is_much_faster else efficient


@dataclass(eq=False)
class IntermediateBuffer:
    dtype: DType
    size: int = 0
    last_read_stage: int = 0
    """The stage after whose loads another tensor may reuse the buffer."""


@dataclass
class MultistagePlan:
    chain: StageChain
    config: MultistageConfig
    target: Target
    forwarded_loads: dict[UnrolledAccess, UnrolledAccess] = field(default_factory=dict)
    """Maps each load whose value is in a register to the store that put it there."""
    allocations: dict[SSAValue, tuple[IntermediateBuffer, BankPadding]] = field(default_factory=dict)
    """The buffer and padding of each intermediate that passes through shared memory."""

    def __post_init__(self) -> None:
        self.lane = make_variable("lane", self.config.threads_per_batch)
        for stage_index, stage in enumerate(self.chain.stages):
            for tensor in (result for result in stage.node.results if result in self.chain.intermediates):
                if (forwarded := self._find_forwarded_loads(tensor, stage_index)) is None:
                    self._allocate_buffer(tensor, stage_index)
                self.forwarded_loads.update(forwarded or {})

    @property
    def buffers(self) -> list[IntermediateBuffer]:
        return list(dict.fromkeys(buffer for buffer, _ in self.allocations.values()))

    @property
    def shared_bytes(self) -> int:
        return sum(round_up(buffer.size * buffer.dtype.itemsize, 128) for buffer in self.buffers)

    def list_thread_points(self, stage: int, lane: Index) -> list[Index]:
        """Return a thread's point for each iteration. Two that read the parts of one complex number stay together."""
        point_count = self.chain.batch_splits[stage].inner_size
        thread_count = self.config.threads_per_batch
        run_length = self.chain.points_per_element[stage]
        return [
            (iteration * thread_count + lane) * run_length + part
            for iteration in range(ceil_divide(point_count, thread_count * run_length))
            for part in range(run_length)
        ]

    @cached_property
    def _intermediate_accesses(self) -> dict[SSAValue, list[tuple[int, UnrolledAccess, Access]]]:
        """For each intermediate: the stage of each unrolled load or store, and its access within a batch element."""
        chain = self.chain
        accesses = dict[SSAValue, list[tuple[int, UnrolledAccess, Access]]]()
        batch_index = make_variable("item", chain.batch_size)
        for stage_index, (stage, split) in enumerate(zip(chain.stages, chain.batch_splits, strict=True)):
            for iteration, point in enumerate(self.list_thread_points(stage_index, self.lane)):
                values = stage.make_substitution(split.compute_axis_indices(batch_index, point))
                for memory_access in (
                    access for access in stage.accesses.memory_accesses if access.tensor in chain.intermediates
                ):
                    access = memory_access.access.substitute(values).add_guards([less_than(point, split.inner_size)])
                    if not access.is_unreachable:
                        batch_offset = batch_index * get_batch_stride(memory_access.tensor, chain.batch_size)
                        local_access = Access((access.indices[0] - batch_offset,), access.guards)
                        accesses.setdefault(memory_access.tensor, []).append(
                            (stage_index, (memory_access.op, iteration), local_access)
                        )
        return accesses

    def _find_forwarded_loads(self, tensor: SSAValue, writer: int) -> dict[UnrolledAccess, UnrolledAccess] | None:
        """Return the store for each load of `tensor`, or None unless each thread loads only what it stored itself.

        A 16-bit float is never forwarded, because the store to memory is what rounds it.
        """
        accesses = self._intermediate_accesses.get(tensor, [])
        is_batch_minor = self.config.is_batch_minor
        stores = {
            access.indices[0]: (unrolled_access, access)
            for stage, unrolled_access, access in accesses
            if stage == writer
        }
        forwarded = {}
        for stage, unrolled_access, access in (entry for entry in accesses if entry[0] != writer):
            source, stored = stores.get(access.indices[0], (None, access))
            is_lane_only = (access.indices[0].variables | frozenset(stored.variables)) <= self.lane.variables
            if (
                source is None
                or not is_lane_only
                or is_batch_minor[stage] != is_batch_minor[writer]
                or access.add_guards(stored.guards) != access
            ):
                return None
            forwarded[unrolled_access] = source
        return None if dtype_of(tensor) in HALF_DTYPES else forwarded

    def _allocate_buffer(self, tensor: SSAValue, writer: int) -> None:
        dtype = dtype_of(tensor)
        batch_count = self.config.batches_per_workgroup
        free_buffers = (
            candidate for candidate in self.buffers if candidate.dtype == dtype and candidate.last_read_stage <= writer
        )
        buffer = next(free_buffers, None) or IntermediateBuffer(dtype)
        other_bytes = self.shared_bytes - buffer.size * dtype.itemsize
        max_size = (self.target.shared_bytes - other_bytes) // dtype.itemsize // batch_count
        batch_elements = size_of(tensor) // self.chain.batch_size
        padding = choose_bank_padding(batch_elements, dtype.itemsize, max_size, list(self._sample_accesses(tensor)))
        buffer.size = max(buffer.size, batch_count * padding.pitch)
        buffer.last_read_stage = max(
            [writer + 1, *(stage for stage, _, _ in self._intermediate_accesses.get(tensor, []))]
        )
        self.allocations[tensor] = buffer, padding

    def _sample_accesses(self, tensor: SSAValue) -> Iterator[tuple[Array, Array]]:
        """Yield the first threads' batch and element indices, for each distinct access pattern of `tensor`."""
        config = self.config
        seen = set[tuple[int, Index]]()
        thread = np.arange(min(config.threads_per_batch * config.batches_per_workgroup, 64))
        part_count = 2 if kind(dtype_of(tensor)) == "c" else 1
        for stage, (_, iteration), access in self._intermediate_accesses.get(tensor, []):
            address = access.indices[0]
            if (
                not iteration
                and address.variables <= self.lane.variables
                and (stage, address - address.offset) not in seen
            ):
                seen.add((stage, address - address.offset))
                batch_index, lane = (
                    divmod(thread, config.batches_per_workgroup)[::-1]
                    if config.is_batch_minor[stage]
                    else divmod(thread, config.threads_per_batch)
                )
                yield batch_index, (address.evaluate(dict.fromkeys(address.variables, lane)) + 0 * lane) // part_count
