"""Autotuning: times each candidate build of a program on a call's arguments."""

from __future__ import annotations

import time
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from gaia.dialects.elements import Array
from gaia.dialects.errors import GaiaError
from gaia.runtime.arrays import get_residence
from gaia.runtime.comparison import count_mismatches
from gaia.runtime.device import Device, Launcher, Program
from gaia.runtime.plan import Interface
from gaia.runtime.transfers import add_transfers, to_device, to_host

CANDIDATE_COUNT = 8
"""The number of the cost model's best configurations that are timed."""

_ROUND_COUNT = 5
_BATCH_SECONDS = 0.002
_MAX_TIME_RATIO = 0.98
"""A later candidate must take at most this fraction of the first's time, so that noise cannot select it."""


class _CandidateRunner:
    """Runs candidates on device arrays, so that transfers are not timed. The caller's arrays are never modified."""

    def __init__(self, interface: Interface, device: Device, examples: Sequence[Any]) -> None:
        self.interface = interface
        self.device = device
        self.device_arguments = [
            to_device(example, device.name) if spec.is_tensor and get_residence(example) != device.name else example
            for example, spec in zip(examples, interface.arguments, strict=True)
        ]

    def make_arguments(self) -> list[Any]:
        updated = self.interface.updated_indices
        return [
            to_device(argument, self.device.name) if index in updated else argument
            for index, argument in enumerate(self.device_arguments)
        ]

    def make_launcher(self, program: Program) -> Launcher:
        return add_transfers(program, self.interface, self.device, self.make_arguments())

    def compute_outputs(self, launch: Launcher) -> list[Array]:
        arguments = self.make_arguments()
        results = launch(*arguments)
        updated = [arguments[index] for index in self.interface.updated_indices]
        return [to_host(output) for output in (*results, *updated)]

    def time_launcher(self, launch: Launcher, call_count: int) -> float:
        arguments = self.make_arguments()
        self.device.synchronize()
        start = time.perf_counter()
        for _ in range(call_count):
            launch(*arguments)
        self.device.synchronize()
        return (time.perf_counter() - start) / call_count

    def time_candidates(self, launchers: dict[int, Launcher]) -> dict[int, float]:
        """Return each candidate's best time. Rounds interleave them, so that clock or load changes affect all alike."""
        call_seconds = self.time_launcher(next(iter(launchers.values())), 1)
        # A second call on updated arguments would see other values, and might do other work.
        call_count = 1 if self.interface.updated_indices else max(int(_BATCH_SECONDS / call_seconds), 1)
        rounds = [
            {index: self.time_launcher(launch, call_count) for index, launch in launchers.items()}
            for _ in range(_ROUND_COUNT)
        ]
        return {index: min(seconds[index] for seconds in rounds) for index in launchers}


def find_fastest_candidate(
    candidate_indices: Sequence[int],
    build: Callable[[int], Program],
    interface: Interface,
    device: Device,
    examples: Sequence[Any],
) -> int | None:
    """Return the fastest candidate whose results match the first's, or None if the first fails on `examples`."""
    first, *others = candidate_indices
    if not others:
        return first
    runner = _CandidateRunner(interface, device, examples)
    launchers = {first: runner.make_launcher(build(first))}
    try:
        expected = runner.compute_outputs(launchers[first])
    except (IndexError, ValueError):
        return None
    for index in others:
        try:
            actual = runner.compute_outputs(launch := runner.make_launcher(build(index)))
        except GaiaError:
            continue  # The candidate exceeds a limit of this device.
        if any(map(count_mismatches, actual, expected)):
            warnings.warn(f"tuning dropped choice {index}, whose results differ", RuntimeWarning, stacklevel=2)
        else:
            launchers[index] = launch
    times = runner.time_candidates(launchers)
    times[first] *= _MAX_TIME_RATIO
    return min(times, key=times.__getitem__)
