"""Chooses the dynamic dimensions and their capacities, and caches the padded programs that calls share."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from math import inf
from typing import Any

import numpy as np
from xdsl.dialects.builtin import UNKNOWN_LOC, ModuleOp, TensorType

from gaia import compiler
from gaia.dialects.elements import Shape, bytes_of
from gaia.dialects.errors import GaiaError
from gaia.dialects.parsing import print_module
from gaia.dialects.rounding import round_up
from gaia.dynamic_shapes.arguments import Sizes
from gaia.dynamic_shapes.narrowed import NarrowedProgram
from gaia.passes.dynamic_shapes.padding import PaddedProgram, build_padded_program
from gaia.runtime.arrays import get_residence, is_array
from gaia.runtime.device import KernelDevice
from gaia.runtime.discovery import choose_device
from gaia.runtime.eviction import insert_with_eviction
from gaia.runtime.plan import get_interface

_SPECULATIVE_LIMIT_BYTES = 256 << 20
_PADDED_LIMIT_BYTES = 2 << 30
"""Tensor size limits for speculative and for rounded capacities. Doubling the largest tensor is always allowed."""
_EXPENSIVE_TRACE_BYTES = 256 << 10
"""A trace whose constant folding computed more bytes than this could take minutes at eight times the size."""


def _generate_capacities(sizes: Sequence[int], is_speculative: bool, fine: bool) -> Iterator[tuple[Shape, float]]:
    """Candidate capacities for `sizes`, largest first, each with its limit on a tensor's size in bytes.

    The smallest serve functions that accept sizes only up to a bound. Including the static programs that are compiled
    before a dimension becomes dynamic, lengths up to 2,048 take four compilations.
    """
    bit_counts = [(size - 1).bit_length() for size in sizes]
    eightfold = tuple(1 << (bit_count // 3 * 3 + 2) for bit_count in bit_counts)
    if is_speculative:
        if len(sizes) == 1:
            yield (max(1 << (bit_counts[0] | 1), 128) if fine else max(eightfold[0], 256),), _SPECULATIVE_LIMIT_BYTES
        yield eightfold, _SPECULATIVE_LIMIT_BYTES
    for steps in (
        [1 << bit_count for bit_count in bit_counts],
        [1 << max(bit_count - 3, 3) for bit_count in bit_counts],
        [8] * len(sizes),
    ):
        yield tuple(round_up(size, step) for size, step in zip(sizes, steps, strict=True)), _PADDED_LIMIT_BYTES
    yield tuple(sizes), inf


def _get_max_tensor_bytes(module: ModuleOp) -> int:
    values = (value for op in module.walk() for value in op.results if isinstance(value.type, TensorType))
    return max(map(bytes_of, values), default=0)


@dataclass(frozen=True)
class Call:
    """A call whose sizes no earlier call had."""

    module: ModuleOp
    """Its trace, with static shapes."""
    sizes: Sizes
    retrace: Callable[[Sizes], ModuleOp]
    """Traces the same call with other sizes."""
    marked: Sequence[Any] = ()
    """The dimensions that the user marked as dynamic. If empty, the dimensions that vary between calls are."""
    arguments: Sequence[Any] = ()
    """The arguments of `module`."""
    computed_bytes: int = 0
    """The total size of the arrays that NumPy computed while tracing."""


@dataclass(frozen=True)
class Policy:
    """A frontend's options for dynamic shapes. `buckets` are the capacities that the user specified."""

    static_limit: int | None
    """The number of static programs to compile per varying dimension before it becomes dynamic. None is no limit."""
    required: bool = False
    """Whether it is an error if sizes cannot be dynamic."""
    buckets: Sequence[int] = ()

    @staticmethod
    def of(dynamic: Any, buckets: Any, static_program_limit: int = 2) -> Policy:
        if not (isinstance(buckets, Sequence) and all(isinstance(bucket, int) and bucket > 1 for bucket in buckets)):
            raise GaiaError(f"buckets must list sizes of at least 2, not {buckets!r}")
        if not isinstance(dynamic, bool | Mapping | None):
            raise GaiaError(f"dynamic must be True, False or a dict from arguments to their axes, not {dynamic!r}")
        return Policy(
            None if dynamic is False else 0 if dynamic else static_program_limit, bool(dynamic), sorted(buckets)
        )


class DynamicProgramCache:
    """The program cache for calls that differ only in their sizes. The caller must hold a lock."""

    def __init__(self, policy: Policy, device: str | None, options: Mapping[str, Any]) -> None:
        self.policy = policy
        self.device = device
        self.options = options
        self._first_sizes: Sizes = {}
        self._seen_sizes: set[Hashable] = set()
        self._history_hashes: dict[Any, int] = {}
        """Per dimension. Two hashes are equal if their dimensions have had equal sizes in every call."""
        self._varying_dimensions: set[Any] = set()
        self._traces: dict[Hashable, Sequence[ModuleOp] | GaiaError] = {}
        self._executables: dict[str, compiler.Executable] = {}
        self._derived_families: dict[Hashable, DynamicProgramCache] = {}

    def get_derived_family(self, derivation: Hashable, device: str) -> DynamicProgramCache:
        """The family on `device` of the programs that `derivation` makes from these. They may have static sizes."""
        family = DynamicProgramCache(replace(self.policy, required=False), device, {**self.options, "tune": False})
        return self._derived_families.setdefault((derivation, device), family)

    def compile(self, call: Call) -> compiler.Executable | NarrowedProgram:
        residences = [get_residence(argument) for argument in call.arguments if is_array(argument)]
        # The interpreter has no compile time to save.
        should_pad = self.policy.required or isinstance(choose_device(self.device, residences), KernelDevice)
        if not should_pad or (padded := self.padded(call)) is None:
            return compiler.compile(call.module, self.device, **self.options)
        if (text := print_module(padded.module)) not in self._executables:
            insert_with_eviction(self._executables, text, compiler.compile(padded.module, self.device, **self.options))
        return NarrowedProgram(self._executables[text], padded, get_interface(call.module))

    def padded(self, call: Call) -> PaddedProgram | None:
        """The padded program for `call`, or None if its sizes get a static program."""
        module = call.module
        sizes = call.sizes
        symbols = self._record_sizes(sizes, call.marked)
        errors: list[GaiaError] = []
        # Results are arrays of the arguments' library, even if the program reads none of those.
        kept_indices = [i for i, x in enumerate(call.arguments) if is_array(x) and type(x) is not np.ndarray]
        actual = [sizes[group[0]] for group in symbols]
        is_special_case = False
        for capacity, max_bytes in dict.fromkeys(self._list_capacities(actual, call)) if symbols else ():
            # A probe trace distinguishes the dimensions from each other, and from constants of equal value.
            probe = [max(size - (index % 6 + 1) * max(size // 8, 1), 1) for index, size in enumerate(capacity)]
            samples = [
                {**sizes, **{dim: size for group, size in zip(symbols, sample, strict=True) for dim in group}}
                for sample in (capacity, probe)
            ]
            if (key := tuple(tuple(sample.items()) for sample in samples)) not in self._traces:
                probe_sizes = list(zip(capacity, probe, probe, strict=True))
                insert_with_eviction(self._traces, key, _trace_bucket(call, samples, probe_sizes))
            if isinstance(traces := self._traces[key], GaiaError):
                errors.append(traces)
            elif _get_max_tensor_bytes(traces[0]) <= max(max_bytes, 2 * _get_max_tensor_bytes(module)):
                call_sizes = list(zip(capacity, probe, actual, strict=True))
                with suppress(GaiaError):
                    return build_padded_program([*traces, module], call_sizes, kept_indices)
                is_special_case = True
        if errors and self.policy.required and not is_special_case:
            raise GaiaError(f"these sizes cannot be dynamic: {errors[0].cause}", errors[0].location)
        return None

    def _record_sizes(self, sizes: Sizes, marked: Sequence[Any]) -> list[list[Any]]:
        """Record the `sizes` of a call, and return its dynamic dimensions, grouped by equal size history."""
        self._first_sizes = self._first_sizes or sizes
        self._varying_dimensions.update(dim for dim, size in sizes.items() if size != self._first_sizes[dim])
        self._history_hashes = {dim: hash((self._history_hashes.get(dim), size)) for dim, size in sizes.items()}
        groups: dict[int, list[Any]] = {}
        for dim, size in sizes.items():
            # A dimension of size 1 stays static, because it broadcasts.
            if dim in (marked or self._varying_dimensions) and size > 1:
                groups.setdefault(self._history_hashes[dim], []).append(dim)
        if self.policy.static_limit is None or 0 in sizes.values():
            return []
        # If many dimensions vary, the calls are more likely to be a few distinct static problems.
        if len(self._seen_sizes) <= (static_limit := self.policy.static_limit * max(len(groups), 1)):
            self._seen_sizes.add(tuple(sizes.values()))
        return list(groups.values()) if len(self._seen_sizes) > static_limit else []

    def _list_capacities(self, sizes: Sequence[int], call: Call) -> Iterator[tuple[Shape, float]]:
        buckets = self.policy.buckets
        if buckets and max(sizes) <= buckets[-1]:
            yield tuple(next(bucket for bucket in buckets if bucket >= size) for size in sizes), inf
        is_cheap = call.computed_bytes <= _EXPENSIVE_TRACE_BYTES
        yield from _generate_capacities(sizes, is_cheap, fine=self.policy.static_limit in (0, 1))

    def forget_traces(self) -> None:
        self._traces.clear()
        for family in self._derived_families.values():
            family.forget_traces()


def _trace_bucket(call: Call, samples: Sequence[Sizes], symbols: Sequence[Shape]) -> Sequence[ModuleOp] | GaiaError:
    """The traces of `call` at the sizes in `samples`, or the error that rules out a padded program for them."""
    try:
        traces = [call.retrace(sample) for sample in samples]
    except (Exception, SystemExit) as error:  # The user's function has never been called with such sizes.
        cause = f"with sizes of {[symbol[0] for symbol in symbols]}, {getattr(error, 'cause', repr(error))}"
        return GaiaError(cause, getattr(error, "location", UNKNOWN_LOC))
    try:
        build_padded_program([*traces, traces[-1]], symbols)
    except GaiaError as error:
        return GaiaError(error.cause, error.location)
    return traces
