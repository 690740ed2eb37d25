"""Load and store vectorization: combines a thread's scalar accesses into few, wide instructions.

Schedules do not specify vector accesses. Addresses that differ by small constants are grouped here, whichever registers
or ops they belong to, and the index algebra proves their alignment.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import gcd, prod

from xdsl.ir import SSAValue

from gaia.dialects.builder import to_ssa
from gaia.dialects.elements import I32, I64, get_compute_dtype
from gaia.dialects.index import ZERO, Access, Guard, Index, Mod, as_index, at_least, less_than
from gaia.dialects.kernel import memory
from gaia.dialects.kernel.memory import get_storage_dtype
from gaia.dialects.kernel.values import register_type
from gaia.dialects.opnode.fused import get_indexed_shape
from gaia.dialects.scalars import Combiner, Scalar
from gaia.dialects.target import CPU_CACHE_LINE_BYTES
from gaia.passes.lowering.builder import Lane, ThreadBuilder, get_index_dtype
from gaia.passes.lowering.lanes import MAX_LANES, deinterleave_lanes, emit_mask

FlatAccess = Access
"""An access with one index: the element offset in the flat buffer."""


@dataclass(frozen=True)
class VectorWindow:
    """`width` adjacent elements from `base + start`. `members` are the accesses in it, as (access index, lane)."""

    base: Index
    start: int
    width: int
    members: list[tuple[int, int]]

    @property
    def address(self) -> Index:
        return self.base + self.start

    @property
    def access_indices(self) -> list[int]:
        """The indices of its accesses, in lane order."""
        return [index for index, _ in sorted(self.members, key=lambda member: member[1])]

    def split_in_half(self) -> Iterator[VectorWindow]:
        half = self.width // 2
        for offset in (0, half):
            if members := [(index, lane - offset) for index, lane in self.members if offset <= lane < offset + half]:
                yield VectorWindow(self.base, self.start + offset, half, members)

    def is_exact(self, accesses: Sequence[FlatAccess]) -> bool:
        """Return whether every lane is accessed, and all under the same guards."""
        is_full = len({lane for _, lane in self.members}) == self.width
        return is_full and len({accesses[index].guards for index, _ in self.members}) == 1


def _assign_window_starts(offsets: set[int], width: int) -> dict[int, int]:
    """Return the window start for each of `offsets`. Each window starts at the lowest offset not yet covered."""
    starts = {}
    start = min(offsets)
    for offset in sorted(offsets):
        start = starts[offset] = start if offset < start + width else offset
    return starts


def find_windows(accesses: Sequence[FlatAccess], max_width: int, unaligned: bool = False) -> Iterator[VectorWindow]:
    """Yield the widest windows that cover `accesses`. Without `unaligned`, each is aligned to its width."""
    by_base: dict[Index, list[tuple[int, int]]] = {}
    for index, access in enumerate(accesses):
        if not access.is_unreachable:
            address = access.indices[0]
            by_base.setdefault(address - address.offset, []).append((index, address.offset))
    for base, members in by_base.items():
        width = max_width
        while not unaligned and base.divisor % width:
            width //= 2
        by_start: dict[int, list[tuple[int, int]]] = {}
        starts = _assign_window_starts({offset for _, offset in members}, width) if unaligned else {}
        for index, offset in members:
            start = starts.get(offset, offset - offset % width)
            by_start.setdefault(start, []).append((index, offset - start))
        yield from (VectorWindow(base, start, width, window_members) for start, window_members in by_start.items())


def find_exact_windows(
    accesses: Sequence[FlatAccess], max_width: int, unaligned: bool = False
) -> Iterator[VectorWindow]:
    """Yield windows that cover `accesses` and no other element."""
    pending = list(find_windows(accesses, max_width, unaligned))[::-1]
    while pending:
        if (window := pending.pop()).is_exact(accesses):
            yield window
        elif window.width > 1:
            pending += list(window.split_in_half())[::-1]
        else:
            yield from (VectorWindow(window.base, window.start, 1, [member]) for member in window.members)


def get_max_vector_width(builder: ThreadBuilder, buffer: SSAValue) -> int:
    if builder.target.has_unaligned_vectors:
        return MAX_LANES
    return min(MAX_LANES, builder.target.vector_bytes // get_storage_dtype(buffer).itemsize)


def find_prefetch_windows(
    builder: ThreadBuilder, buffer: SSAValue, accesses: Sequence[FlatAccess]
) -> Iterator[VectorWindow]:
    """Return the windows to prefetch for `accesses`. On a CPU, each is one cache line."""
    if builder.target.has_unaligned_vectors:
        return find_windows(accesses, CPU_CACHE_LINE_BYTES // get_storage_dtype(buffer).itemsize, unaligned=True)
    return find_exact_windows(accesses, get_max_vector_width(builder, buffer))


def emit_base_offset(builder: ThreadBuilder, window: VectorWindow) -> SSAValue:
    """Return the non-constant part of the window's address, which windows with the same base share."""
    return to_ssa(builder.emit_index(window.base, get_index_dtype(window.address)))


def _is_unaligned(window: VectorWindow) -> bool | None:
    return window.address.divisor % window.width != 0 or None


def _emit_vector_load(
    builder: ThreadBuilder, buffer: SSAValue, window: VectorWindow, guards: Sequence[Guard] = ()
) -> Scalar:
    op = memory.LoadOp.of(
        buffer,
        emit_base_offset(builder, window),
        *builder.emit_predicate_operands(guards),
        to=register_type(window.width, get_compute_dtype(get_storage_dtype(buffer))),
        displacement=window.start or None,
        unaligned=_is_unaligned(window),
    )
    return builder.wrap_value(builder.add_op(op).result)


def covers_cache_lines(buffer: SSAValue, window: VectorWindow) -> bool:
    """Return whether `window` consists of whole cache lines, given that `buffer` is aligned to one."""
    return gcd(window.address.divisor, window.width) * get_storage_dtype(buffer).itemsize % CPU_CACHE_LINE_BYTES == 0


def _emit_vector_store(
    builder: ThreadBuilder,
    buffer: SSAValue,
    window: VectorWindow,
    value: Scalar,
    guards: Sequence[Guard] = (),
    streaming: bool = False,
) -> None:
    operands = to_ssa(value), buffer, emit_base_offset(builder, window), *builder.emit_predicate_operands(guards)
    hint = (streaming and covers_cache_lines(buffer, window)) or None
    builder.add_op(
        memory.StoreOp.of(*operands, displacement=window.start or None, unaligned=_is_unaligned(window), streaming=hint)
    )


def _make_full_window(start: Index) -> VectorWindow:
    return VectorWindow(start - start.offset, start.offset, MAX_LANES, [])


def _emit_clamped_load(builder: ThreadBuilder, buffer: SSAValue, start: Index) -> Scalar:
    """Load a full vector from `start`, which may extend past an end of `buffer`. Out-of-bounds lanes are undefined."""
    start_limit = prod(get_indexed_shape(buffer)) - MAX_LANES + 1
    if not (bounds_guards := Access.of((), [at_least(start, 0), less_than(start, start_limit)]).guards):
        return _emit_vector_load(builder, buffer, _make_full_window(start))

    def emit_shifted_load() -> list[Scalar]:
        requested = builder.emit_index(start, I64)
        clamped = requested.apply("max", 0).apply("min", start_limit - 1)
        vector = _emit_vector_load(builder, buffer, _make_full_window(builder.make_variable(clamped, start_limit)))
        staging = builder.allocate_private([3 * MAX_LANES], vector.dtype)
        _emit_vector_store(builder, staging, _make_full_window(as_index(MAX_LANES)), vector)
        shift = (requested - clamped + MAX_LANES).apply("max", 0).apply("min", 2 * MAX_LANES).cast(I32)
        return [_emit_vector_load(builder, staging, _make_full_window(builder.make_variable(shift, 2 * MAX_LANES + 1)))]

    return builder.emit_if_else(
        builder.emit_predicate(bounds_guards),
        lambda: [_emit_vector_load(builder, buffer, _make_full_window(start))],
        emit_shifted_load,
    )[0]


def _find_contiguous_runs(accesses: Sequence[FlatAccess]) -> Iterator[tuple[range, Index]]:
    """Yield each range of `accesses` that is one vector in order, and its start address. Some may be unreachable."""
    position = 0
    while position + MAX_LANES <= len(accesses):
        run = range(position, position + MAX_LANES)
        reachable = [member for member in run if not accesses[member].is_unreachable]
        start = accesses[reachable[0]].indices[0] - (reachable[0] - position) if reachable else ZERO
        fits = len(reachable) == MAX_LANES or (
            position % MAX_LANES == 0 and len(reachable) not in (0, *memory.VECTOR_LANES)
        )
        if fits and all(accesses[member].indices[0] is start + (member - position) for member in reachable):
            yield run, start
            position += MAX_LANES - 1
        position += 1


def _find_wrapping_runs(accesses: Sequence[FlatAccess]) -> Iterator[tuple[range, Index, Guard]]:
    """Yield each range of `accesses` that is one vector unless a modulo wraps, its address, and the no-wrap guard."""
    for run in (range(start, start + MAX_LANES) for start in range(0, len(accesses) - MAX_LANES + 1, MAX_LANES)):
        if any(accesses[index].guards for index in run):
            continue
        first_address = accesses[run.start].indices[0]
        for atom in (atom for atom, step in first_address.terms if step == 1 and isinstance(atom, Mod)):
            extent = atom.right.offset
            rest = first_address - atom.left % atom.right.offset
            wrapped = (rest + (atom.left + lane) % extent for lane in range(MAX_LANES))
            pairs = zip(run, wrapped, strict=True)
            if extent > 4 * MAX_LANES and all(accesses[index].indices[0] is address for index, address in pairs):
                yield run, first_address, less_than(first_address - rest, extent - MAX_LANES + 1)


def _emit_load_with_fallback(
    builder: ThreadBuilder, buffer: SSAValue, accesses: Sequence[FlatAccess], start: Index, guards: Sequence[Guard]
) -> Scalar:
    """Load one vector from `start` if `guards` hold, and otherwise load `accesses` lane by lane."""
    return builder.emit_if_else(
        builder.emit_predicate(guards),
        lambda: [_emit_vector_load(builder, buffer, _make_full_window(start))],
        lambda: [builder.gather_lanes(_load_windows(builder, buffer, accesses, allow_overread=False))],
    )[0]


def emit_loads(
    builder: ThreadBuilder, buffer: SSAValue, accesses: Sequence[FlatAccess], allow_overread: bool = False
) -> list[Lane]:
    """Load `accesses` from `buffer`, and return the lane of each.

    `allow_overread` says that no thread writes `buffer`, so a vector may include elements that were not requested.
    """
    if not builder.target.has_unaligned_vectors or prod(get_indexed_shape(buffer)) < MAX_LANES:
        return _load_windows(builder, buffer, accesses, allow_overread)
    # With unaligned vectors, a second load is cheaper than shifting lanes between neighboring vectors.
    allow_overread |= isinstance(buffer.owner, memory.PrivateOp)
    lanes_by_access: dict[int, Lane] = {}
    vectors: dict[Index, Scalar] = {}
    for run, address in _find_contiguous_runs(accesses):
        guards = [accesses[index].guards for index in run]
        if any(guards) and not (allow_overread and len({*guards}) > 1):
            continue
        if address not in vectors:
            vectors[address] = (
                _emit_clamped_load(builder, buffer, address)
                if any(guards)
                else _emit_vector_load(builder, buffer, _make_full_window(address))
            )
        vector = emit_mask(builder, guards).select(vectors[address], 0)
        lanes_by_access.update((index, (vector, lane)) for lane, index in enumerate(run))
    for run, address, no_wrap_guard in _find_wrapping_runs(accesses):
        if lanes_by_access.keys().isdisjoint(run):
            vector = _emit_load_with_fallback(builder, buffer, accesses[run.start : run.stop], address, [no_wrap_guard])
            lanes_by_access.update((index, (vector, lane)) for lane, index in enumerate(run))
    remaining = [index for index in range(len(accesses)) if index not in lanes_by_access]
    remaining_lanes = _load_windows(builder, buffer, [accesses[index] for index in remaining], allow_overread)
    deinterleaved = [
        lane
        for start in range(0, len(remaining), MAX_LANES)
        for lane in deinterleave_lanes(builder, remaining_lanes[start : start + MAX_LANES])
    ]
    lanes_by_access.update(zip(remaining, deinterleaved, strict=True))
    return [lanes_by_access[index] for index in range(len(accesses))]


def _load_windows(
    builder: ThreadBuilder, buffer: SSAValue, accesses: Sequence[FlatAccess], allow_overread: bool
) -> list[Lane]:
    dtype = get_compute_dtype(get_storage_dtype(buffer))
    size = prod(get_indexed_shape(buffer))
    zero = builder.emit_literal(0, dtype)
    max_width = get_max_vector_width(builder, buffer)
    lanes: list[Lane] = [(zero, 0)] * len(accesses)
    masks: dict[int, list[Guard]] = {}

    def load_window(window: VectorWindow, guards: Sequence[Guard]) -> None:
        vector = _emit_vector_load(builder, buffer, window, guards)
        for index, lane in window.members:
            lanes[index] = vector, lane
            if extra_guards := [guard for guard in accesses[index].guards if guard not in guards]:
                masks[index] = extra_guards

    def cover_window(window: VectorWindow) -> None:
        halves = list(window.split_in_half())
        member_guards = [accesses[index].guards for index, _ in window.members]
        common = [guard for guard in member_guards[0] if all(guard in guards for guards in member_guards)]
        bounds_guards = Access.of(
            (), [at_least(window.address, 0), less_than(window.address + window.width - 1, size)]
        ).guards
        # If the buffer's size is a multiple of the width, an aligned window is entirely inside or outside it.
        is_all_or_none = not bounds_guards or (size % window.width == 0 and not _is_unaligned(window))
        if window.width > 1 and (len(halves) == 1 or not (is_all_or_none or window.is_exact(accesses))):
            for half in halves:
                cover_window(half)
        else:
            is_in_bounds = any(len(guards) == len(common) for guards in member_guards)
            load_window(window, common if is_in_bounds else [*common, *bounds_guards])

    if allow_overread:
        for window in find_windows(accesses, max_width, builder.target.has_unaligned_vectors):
            cover_window(window)
    else:
        for window in find_exact_windows(accesses, max_width, builder.target.has_unaligned_vectors):
            load_window(window, accesses[window.members[0][0]].guards)
    for index, guards in masks.items():
        lanes[index] = builder.emit_predicate(guards).select(builder.gather_lanes([lanes[index]]), zero), 0
    return lanes


def emit_stores(
    builder: ThreadBuilder,
    buffer: SSAValue,
    accesses: Sequence[FlatAccess],
    lanes: Sequence[Lane],
    streaming: bool = False,
) -> None:
    max_width = get_max_vector_width(builder, buffer)
    for window in find_exact_windows(accesses, max_width, builder.target.has_unaligned_vectors):
        latest = {lane: index for index, lane in window.members}
        value = builder.gather_lanes(deinterleave_lanes(builder, [lanes[latest[lane]] for lane in range(window.width)]))
        _emit_vector_store(builder, buffer, window, value, accesses[latest[0]].guards, streaming)


def load_private_index(builder: ThreadBuilder, buffer: SSAValue, extent: int) -> Index:
    """Load an index below `extent` from a private `buffer` of one element."""
    return builder.make_variable(emit_loads(builder, buffer, [Access.of([0])])[0][0], extent)


def store_private_index(builder: ThreadBuilder, buffer: SSAValue, value: Scalar) -> None:
    emit_stores(builder, buffer, [Access.of([0])], [(value, 0)])


def _find_boundary_runs(
    builder: ThreadBuilder, accesses: Sequence[FlatAccess]
) -> Iterator[tuple[range, Index, list[Guard]]]:
    """Yield each full vector whose lanes have different guards: its range, its start address, and all the guards."""
    for run, start in _find_contiguous_runs(accesses) if builder.target.has_unaligned_vectors else ():
        guards_differ = len({accesses[index].guards for index in run}) > 1
        if guards_differ and not any(accesses[index].is_unreachable for index in run):
            yield run, start, [guard for index in run for guard in accesses[index].guards]


def emit_partial_loads(builder: ThreadBuilder, buffer: SSAValue, accesses: Sequence[FlatAccess]) -> list[Lane]:
    """As `emit_loads`, where `buffer` may end anywhere. Only the vector at a dynamic boundary is loaded by lanes."""
    lanes_by_access: dict[int, Lane] = {}
    for run, start, guards in _find_boundary_runs(builder, accesses):
        vector = _emit_load_with_fallback(builder, buffer, accesses[run.start : run.stop], start, guards)
        lanes_by_access.update((index, (vector, lane)) for lane, index in enumerate(run))
    remaining = [index for index in range(len(accesses)) if index not in lanes_by_access]
    lanes_by_access.update(
        zip(remaining, emit_loads(builder, buffer, [accesses[index] for index in remaining]), strict=True)
    )
    return [lanes_by_access[index] for index in range(len(accesses))]


def emit_partial_stores(
    builder: ThreadBuilder, buffer: SSAValue, accesses: Sequence[FlatAccess], lanes: Sequence[Lane]
) -> None:
    remaining = set(range(len(accesses)))
    for run, start, guards in _find_boundary_runs(builder, accesses):
        remaining.difference_update(run)
        value = builder.gather_lanes(deinterleave_lanes(builder, lanes[run.start : run.stop]))
        is_whole = builder.emit_predicate(guards)
        with builder.emit_if(is_whole):
            _emit_vector_store(builder, buffer, _make_full_window(start), value)
        with builder.emit_if(~is_whole):
            emit_stores(builder, buffer, accesses[run.start : run.stop], [(value, lane) for lane in range(MAX_LANES)])
    emit_stores(
        builder, buffer, [accesses[index] for index in sorted(remaining)], [lanes[index] for index in sorted(remaining)]
    )


def emit_read_modify_write(
    builder: ThreadBuilder, buffer: SSAValue, accesses: Sequence[FlatAccess], lanes: Sequence[Lane], combiner: Combiner
) -> None:
    """Combine `lanes` into a thread-private `buffer`. Only provably distinct addresses share a vector."""
    are_distinct = len({access.indices[0] for access in accesses}) == len(accesses)
    max_width = get_max_vector_width(builder, buffer) if are_distinct else 1
    for window in find_exact_windows(accesses, max_width, builder.target.has_unaligned_vectors):
        for indices in [window.access_indices] if window.width > 1 else [[index] for index in window.access_indices]:
            with builder.emit_if(builder.emit_predicate(accesses[indices[0]].guards)):
                previous = _emit_vector_load(builder, buffer, window)
                (total,) = combiner.combine_states(
                    [previous], [builder.gather_lanes(lanes[index] for index in indices)]
                )
                _emit_vector_store(builder, buffer, window, total)
