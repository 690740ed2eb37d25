"""Times each kernel within its program, and measures the device's roofline peaks in the same way."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from statistics import fmean
from typing import Any

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from gaia.dialects.elements import HALF_DTYPES, DType, element_type
from gaia.dialects.errors import GaiaError
from gaia.dialects.target import get_target
from gaia.explain.work_estimate import KernelWork
from gaia.runtime import plan
from gaia.runtime.checks import check_arguments, check_values
from gaia.runtime.device import KernelDevice
from gaia.runtime.plan_reader import read_plan
from gaia.runtime.random_inputs import make_random_inputs
from gaia.runtime.transfers import add_transfers, to_device

_ROUND_COUNT = 5
_STREAM_BYTES = {"cuda": 512 << 20, "opencl": 64 << 20}
_CUDA_CORE_MATMUL_K = 240
"""An f32 matmul with a larger K would be scheduled on tensor cores."""


@dataclass(frozen=True)
class KernelTiming:
    """The time of one launch, and the peaks to compare it with."""

    seconds: float
    bytes_per_second: float
    """The device's peak bandwidth."""
    operations_per_second: float
    """The device's peak rate for the kernel's arithmetic type."""

    def compute_roofline_bound(self, work: KernelWork) -> tuple[float, str]:
        """Return the roofline's lower bound on the time, and whether "memory" or "arithmetic" sets it."""
        memory_seconds = work.total_bytes / self.bytes_per_second
        arithmetic_seconds = work.operation_count / self.operations_per_second
        return max((memory_seconds, "memory"), (arithmetic_seconds, "arithmetic"))


def _instrument_steps(steps: plan.Steps, record: Callable[[str], None]) -> Iterator[plan.Step]:
    """Yield `steps`, with a call of `record(kernel_name)` before and after each launch."""

    def instrument_body(steps: plan.Steps) -> plan.Steps:
        return tuple(_instrument_steps(steps, record))

    for step in steps:
        match step:
            case plan.Launch(name):
                yield from (callback := plan.CallbackStep(partial(record, name)), step, callback)
            case plan.ForStep():
                yield replace(step, body=instrument_body(step.body))
            case plan.WhileStep():
                yield replace(step, before=instrument_body(step.before), after=instrument_body(step.after))
            case plan.IfStep():
                yield replace(step, then=instrument_body(step.then), otherwise=instrument_body(step.otherwise))
            case _:
                yield step


def time_kernels(
    outlined: ModuleOp, device: KernelDevice, inputs: Sequence[Any] | None, prepare: Callable[[], object] = tuple
) -> dict[str, float]:
    """Return each kernel's mean launch time in its fastest call, in seconds. `prepare` runs before each call."""
    launch_plan = read_plan(outlined)
    timestamps = defaultdict[str, list[Any]](list)
    if not launch_plan.launches:
        return {}
    interface = launch_plan.interface
    inputs = make_random_inputs(interface.arguments) if inputs is None else inputs
    check_arguments(interface, inputs)
    check_values(interface, inputs)
    steps = tuple(_instrument_steps(launch_plan.steps, lambda name: timestamps[name].append(device.record_timestamp())))
    loaded = device.load_program(replace(launch_plan, steps=steps), device.build_binaries(outlined.clone()))
    pairs = zip(inputs, interface.arguments, strict=True)
    arguments = [to_device(value, device.name) if spec.is_tensor else value for value, spec in pairs]
    launch = add_transfers(loaded, interface, device, arguments)
    best_seconds = dict[str, float]()
    for _ in range(_ROUND_COUNT):
        for index in interface.updated_indices:
            arguments[index] = to_device(inputs[index], device.name)
        prepare()
        try:
            launch(*arguments)
        except (IndexError, ValueError) as error:
            raise GaiaError(f"the program cannot be timed on these inputs: {error}") from None
        device.synchronize()
        while timestamps:
            name, kernel_timestamps = timestamps.popitem()
            seconds = fmean(map(device.get_elapsed_seconds, kernel_timestamps[::2], kernel_timestamps[1::2]))
            best_seconds[name] = min(seconds, best_seconds.get(name, seconds))
    return best_seconds


def _format_benchmark_ir(operation: str, *types: str) -> str:
    """Return a function of one op. `types` are those of the arguments, then that of the result."""
    arguments = ", ".join(f"%x{index}: tensor<{type_}>" for index, type_ in enumerate(types[:-1]))
    result_type = f"tensor<{types[-1]}>"
    return f"func.func @main({arguments}) -> {result_type} {{ %y = {operation}\n return %y : {result_type} }}"


@dataclass(frozen=True)
class BenchmarkCompiler:
    """The compiler's entry points for the roofline benchmarks. They are passed in because it imports this package."""

    compile_ir: Callable[[str, str], Callable[..., object]]
    """Takes IR text and a device name, and returns an executable."""
    lower_ir: Callable[[str, str], ModuleOp]
    """Takes IR text and a target name, and returns the outlined module."""


class RooflinePeaks:
    """The rates that Gaia's own streaming kernel and matmul reach on a device."""

    def __init__(self, device: KernelDevice, compiler: BenchmarkCompiler) -> None:
        self._compiler = compiler
        self.device = device
        self.target = get_target(device.target)
        element_count = _STREAM_BYTES[self.target.language] // 4
        text = _format_benchmark_ir("tensorop.unary neg %x0", *[f"{element_count}xf32"] * 2)
        ones = np.ones(element_count, np.float32)
        stream_program = compiler.compile_ir(text, device.name)
        device_ones = to_device(ones, device.name)
        self.flush_caches = partial(stream_program, device_ones)
        """Evicts the caches, and keeps a GPU busy while the host enqueues the work to time."""
        self.bytes_per_second = 2 * ones.nbytes / self._time_program(text, [device_ones])
        self.get_peak_rate = cache(self._measure_matmul_rate)

    def _time_program(self, text: str, inputs: Sequence[Any] | None) -> float:
        outlined = self._compiler.lower_ir(text, self.target.name)
        return max(time_kernels(outlined, self.device, inputs, self.flush_caches).values())

    def _measure_matmul_rate(self, dtype: DType) -> float:
        m = n = 1024 if self.target.is_cpu else 4096
        k = m if dtype in HALF_DTYPES else _CUDA_CORE_MATMUL_K
        types = (f"{rows}x{columns}x{element_type(dtype)}" for rows, columns in ((m, k), (k, n), (m, n)))
        text = _format_benchmark_ir("tensorop.matmul %x0, %x1", *types)
        return 2 * m * n * k / self._time_program(text, None)

    def make_timing(self, seconds: float, dtype: DType) -> KernelTiming:
        return KernelTiming(seconds, self.bytes_per_second, self.get_peak_rate(dtype))
