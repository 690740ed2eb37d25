"""The lowering rule table, and the state of one kernel's lowering: its value map and its shared memory layout."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate
from typing import Any, NamedTuple, cast

from xdsl.ir import Block, Operation, SSAValue
from xdsl.traits import IsTerminator

from gaia.dialects import domain
from gaia.dialects.builder import to_ssa
from gaia.dialects.domain.control import PipelineOp
from gaia.dialects.domain.layout import Digit, Layout, get_common_layout, get_element_type, layout_of
from gaia.dialects.domain.memory import SharedOp
from gaia.dialects.elements import I64, DType, buffer_type, bytes_of
from gaia.dialects.errors import GaiaError
from gaia.dialects.index import Access, BoundedType, Guard, Index, extent_of, less_than, linearize
from gaia.dialects.kernel import memory
from gaia.dialects.kernel.matrix import MeetOp, OrderOp
from gaia.dialects.operation import AccessOp, as_attribute, get_int, get_terminator
from gaia.dialects.rounding import round_up
from gaia.dialects.scalars import Scalar
from gaia.dialects.target import WARPGROUP_SIZE, Target
from gaia.passes.error_locations import attach_error_location
from gaia.passes.lowering.builder import ThreadBuilder

type LoweredValue = Scalar | list[Index] | SSAValue
"""A tile's registers as a vector, or as index expressions if its type is bounded; or a parameter or buffer."""


LOWERING_RULES: dict[type[Operation], Callable[[Lowering, Any], Sequence[LoweredValue] | None]] = {}
"""By `domain` op class, the rule that emits its `kernel` ops. See `register_lowering`."""

_FIRST_WARPGROUP_BARRIER = 2
"""Named barrier 0 is for all launched threads, and 1 for the consumer threads."""

MAX_SCRATCH_BYTES = 32 << 10
"""Beyond this size, exchanges between threads reuse their scratch memory, at the cost of a barrier."""


def register_lowering[Rule: Callable[..., Sequence[LoweredValue] | None]](
    *op_classes: type[Operation],
) -> Callable[[Rule], Rule]:
    """Return a decorator that registers `rule(state, op)` as the lowering of `op_classes`.

    The rule reads operands with `state.get_vector` and emits `kernel` ops with `state.builder`. It returns one lowered
    value for each result of `op`, or None if there are none or it has set `state.value_map` itself.
    """

    def register_rule(rule: Rule) -> Rule:
        LOWERING_RULES.update(dict.fromkeys(op_classes, rule))
        return rule

    return register_rule


class PingPongState(NamedTuple):
    pipeline: PipelineOp
    warpgroup_index: Index
    idle_flag: SSAValue
    """A private i32 that is 1 if the other consumer warpgroup runs the next iteration."""


class Lowering:
    """The state of lowering one `domain.func`, which every rule receives."""

    def __init__(self, function: domain.FuncOp, target: Target) -> None:
        self.function = function
        self.target = target
        self.body = Block(arg_types=function.body.block.arg_types)
        self.builder = ThreadBuilder(target, self.body, function.location)
        self.value_map: dict[SSAValue, LoweredValue] = dict(zip(function.parameters, self.body.args, strict=True))
        self.lowered_ops: set[Operation] = set()
        """Ops to skip once, since the rule of a neighboring op has lowered them in its batch."""
        self.producer_ops: set[Operation] | None = None
        """While lowering the producer warp: the ops that it runs. Otherwise None."""
        self.mbarriers: dict[Hashable, Any] = {}
        """Under warp specialization: the mbarriers of each pipeline, and of each buffer of `domain.fill`."""
        self.stage_counters: dict[Hashable, list[SSAValue]] = {}
        """The private counters of this thread's current stage and phase in each pipeline."""
        self.ping_pong: PingPongState | None = None
        """Set while lowering the consumers of a ping-pong schedule."""
        self.partial_parameters: set[SSAValue] = set()
        """The parameters whose allocation may end at any element that the guards exclude."""
        self.uses_multicast = False
        """Whether workgroups run in clusters of two that share tiles by TMA multicast."""
        self.uses_wgmma = False
        """Whether wgmma reads shared memory. It uses the async proxy, so each barrier needs a proxy fence."""
        self.cluster_size = get_int(function.cluster, 1) if get_int(function.cluster) <= target.max_cluster_size else 1
        """The number of hardware thread blocks that the workgroup's threads are spread over."""
        self.local_thread_count = function.thread_count // self.cluster_size
        self.workgroup_shape = function.workgroup_shape if self.cluster_size == 1 else (self.local_thread_count, 1, 1)
        """The launched threads. With a producer warp, there are more than those that hold tiles."""
        sizes = self.workgroup_shape[::-1]
        thread_ids = [self.builder.emit_id("thread", size, 2 - axis) for axis, size in enumerate(sizes)]
        cluster_rank = self.builder.emit_id("group", function.grid_shape[0] * self.cluster_size) % self.cluster_size
        self.thread_index = linearize(thread_ids, sizes) + cluster_rank * self.local_thread_count
        self.warpgroup_index = self.thread_index // WARPGROUP_SIZE
        self._needs_cluster_wait = self.cluster_size > 1
        if self._needs_cluster_wait:
            self.builder.add_op(OrderOp.of(what="started"))
        self.divergent_digits: tuple[Digit, ...] = ()
        """The thread digits along which the enclosing control flow diverges."""
        self._fixed_bytes = self._nesting_depth = self._scratch_top = 0
        self._loop_depth = 0
        self._scratch_offsets: list[tuple[memory.SharedOp, int]] = []

    # Values

    def get_vector(self, value: SSAValue, layout: Layout | None = None) -> Scalar:
        """Return the registers of the tile `value`, broadcast to `layout`. A uniform tile may be a scalar."""
        lowered = self.value_map[value]
        if isinstance(lowered, list):
            lowered = self.builder.pack_scalars(self.builder.emit_index(index, I64) for index in lowered)
        elif isinstance(lowered, SSAValue):
            lowered = self.builder.wrap_value(lowered)
        if layout is None:
            return lowered
        return self.builder.extract_lanes(lowered, layout_of(value).broadcast_registers(layout))

    def get_full_vector(self, value: SSAValue) -> Scalar:
        """Return the registers of the tile `value`, with one lane for each even if it is uniform."""
        return self.builder.broadcast_lanes(self.get_vector(value), layout_of(value).register_count)

    def get_indices(self, value: SSAValue, layout: Layout) -> list[Index]:
        """Return the index expression of the bounded tile `value` in each register of `layout`."""
        indices = cast(list[Index], self.value_map[value])
        return [indices[register] for register in layout_of(value).broadcast_registers(layout)]

    def get_buffer(self, value: SSAValue) -> SSAValue:
        return cast(SSAValue, self.value_map[value])

    def get_accesses(self, op: AccessOp, layout: Layout | None = None, access: Access | None = None) -> list[Access]:
        """Return the access of `op`, or `access` over the same variables, in each register of `layout`."""
        bindings = list(op.get_bindings())
        symbol_layout = get_common_layout(symbol for _, symbol in bindings)
        access = access or op.access.data
        bound_indices = [(variable, self.get_indices(symbol, symbol_layout)) for variable, symbol in bindings]
        accesses = [
            access.substitute({variable: indices[register] for variable, indices in bound_indices})
            for register in range(symbol_layout.register_count)
        ]
        if layout is None:
            return accesses
        return [accesses[register] for register in symbol_layout.broadcast_registers(layout)]

    def bind_values(self, values: Iterable[SSAValue], lowered: Iterable[LoweredValue]) -> None:
        for value, result in zip(values, lowered, strict=True):
            if isinstance(result, Scalar) and isinstance(get_element_type(value), BoundedType):
                lanes = range(layout_of(value).register_count)
                self.value_map[value] = [self.builder.make_variable(result, extent_of(value), lane) for lane in lanes]
            else:
                self.value_map[value] = result

    # Ops

    def lower_ops(self, ops: Iterable[Operation]) -> None:
        outer_location = self.builder.location
        for op in ops:
            if op in self.lowered_ops:
                self.lowered_ops.remove(op)
            elif not op.has_trait(IsTerminator) and (self.producer_ops is None or op in self.producer_ops):
                if type(op) not in LOWERING_RULES:
                    raise GaiaError(f"{op.name} has no lowering inside a domain.func", op.location)
                self.builder.location = op.location
                try:
                    results = LOWERING_RULES[type(op)](self, op)
                except Exception as error:
                    attach_error_location(error, op)
                    raise
                if results is not None:
                    self.bind_values(op.results, results)
        self.builder.location = outer_location

    def get_carried_values(self, values: Iterable[SSAValue]) -> list[Scalar]:
        """Return `values` as loop-carried vectors. The producer warp carries none."""
        return [self.get_full_vector(value) for value in values] if self.producer_ops is None else []

    def lower_block(self, block: Block, counters: Sequence[Index], state: Sequence[Scalar]) -> list[Scalar]:
        """Lower `block` with its arguments bound to `counters` and `state`, and return the values that it yields."""
        self.bind_values(block.args[: len(counters) + len(state)], [*([counter] for counter in counters), *state])
        self.lower_ops(block.ops)
        yielded = self.get_carried_values(get_terminator(block).operands)
        for op in block.ops:
            for result in () if isinstance(op, SharedOp) else op.results:
                self.value_map.pop(result, None)
        return yielded

    @contextmanager
    def enter_control_flow(self, divergence: Layout, repeats: bool = True) -> Iterator[None]:
        """Lower inside a loop, or without `repeats` a condition, that diverges along the digits of `divergence`."""
        outer_digits = self.divergent_digits
        outer_scratch_top = self._scratch_top
        self.divergent_digits = (*outer_digits, *divergence.thread_digits)
        self._nesting_depth = self._nesting_depth + 1
        self._loop_depth += repeats
        yield
        self._loop_depth -= repeats
        self.divergent_digits = outer_digits
        self._nesting_depth = self._nesting_depth - 1
        self._scratch_top = max(outer_scratch_top, self._scratch_top)

    # Threads

    def elect_thread(self, digits: Iterable[Digit]) -> list[Guard]:
        """Return guards that select one thread from each set of threads that agree in all of `digits`."""
        guards = []
        covered_threads = 1
        for digit in sorted({*digits, *self.divergent_digits}, key=lambda digit: digit.stride):
            if digit.stride > covered_threads:
                guards.append(less_than(self.thread_index % digit.stride, covered_threads))
            covered_threads = max(covered_threads, digit.stride * digit.size)
        return [*guards, less_than(self.thread_index, covered_threads)]

    def emit_barrier(self) -> None:
        if self.uses_wgmma:
            self.builder.add_op(OrderOp.of(what="copy_engine"))
        if self.mbarriers:
            self.builder.add_op(memory.BarrierOp.of(threads=self.function.thread_count, number=1))
        elif self.local_thread_count > 1:
            self.builder.add_op(memory.BarrierOp.of())

    def emit_named_barrier(self, warpgroup_index: Index, wait: bool = False) -> None:
        """Arrive at, or with `wait` wait at, the barrier on which a warpgroup waits for its predecessor."""
        barrier_id = to_ssa(self.builder.emit_index(warpgroup_index + _FIRST_WARPGROUP_BARRIER))
        self.builder.add_op(MeetOp.of(barrier_id, threads=2 * WARPGROUP_SIZE, wait=wait or None))

    # Shared memory

    def allocate_shared(self, shape: Sequence[int], dtype: DType, alignment: int = 16) -> SSAValue:
        """Return a shared buffer that is never reused. On a CPU it is on the thread's stack, which is larger."""
        if self.function.thread_count == 1 and self.target.is_cpu:
            return self.builder.allocate_private(shape, dtype)
        offset = round_up(self._fixed_bytes, alignment)
        buffer = self.builder.add_op(memory.SharedOp.of(to=buffer_type(tuple(shape), dtype), offset=offset)).result
        self._fixed_bytes = offset + bytes_of(buffer)
        return buffer

    def allocate_scratch(self, size: int, dtypes: Sequence[DType]) -> list[SSAValue]:
        """Return a shared buffer of `size` elements for each of `dtypes`, valid for one store, barrier and load."""
        sizes = [round_up(size * dtype.itemsize, 16) for dtype in dtypes]
        capacity = min(MAX_SCRATCH_BYTES, self.target.shared_bytes - round_up(self._fixed_bytes, 16))
        if self._nesting_depth or (self._scratch_top and self._scratch_top + sum(sizes) > capacity):
            self.emit_barrier()
            self._scratch_top = 0
        ops = [self.builder.add_op(memory.SharedOp.of(to=buffer_type((size,), dtype), offset=0)) for dtype in dtypes]
        self._scratch_offsets += zip(ops, accumulate(sizes, initial=self._scratch_top), strict=False)
        self._scratch_top += sum(sizes)
        return [op.result for op in ops]

    def allocate_cluster_scratch(self, size: int, dtypes: Sequence[DType]) -> list[SSAValue]:
        """As `allocate_scratch`, for buffers that the cluster's other workgroups write."""
        # A loop would overwrite the buffers, and the first exchange has a wait that every workgroup must reach.
        if self._loop_depth or (self._nesting_depth and self._needs_cluster_wait):
            raise GaiaError(
                f"the {self.cluster_size} workgroups of a cluster cannot exchange values under control flow",
                self.builder.location,
            )
        if self._needs_cluster_wait:
            self.builder.add_op(OrderOp.of(what="all_started"))
            self._needs_cluster_wait = False
        return [self.allocate_shared([size], dtype) for dtype in dtypes]

    def finalize_shared_memory(self) -> int:
        """Lay out the scratch buffers after the fixed ones, and return the total bytes of shared memory."""
        if self._needs_cluster_wait:
            self.builder.add_op(OrderOp.of(what="all_started"))
        start = round_up(self._fixed_bytes, 16)
        for op, offset in self._scratch_offsets:
            op.properties["offset"] = as_attribute(start + offset)
        return max([self._fixed_bytes, *(start + offset + bytes_of(op.result) for op, offset in self._scratch_offsets)])
