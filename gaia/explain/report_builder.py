"""Builds a `ProgramReport` from the provenance, static estimates and timings of a module's kernels."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from xdsl.dialects import gpu
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from gaia.dialects.elements import F32
from gaia.dialects.errors import GaiaError
from gaia.dialects.target import Target, get_target
from gaia.explain.provenance import KernelDependency, KernelProvenance, ProvenanceTracker
from gaia.explain.registers import query_register_usage
from gaia.explain.report import KernelProfile, ProgramReport
from gaia.explain.timing import BenchmarkCompiler, RooflinePeaks, time_kernels
from gaia.explain.warp_traffic import analyze_traffic
from gaia.explain.work_estimate import ExecutionCounts, estimate_work
from gaia.passes.fusion.report import collect_source_lines
from gaia.runtime.device import KernelDevice
from gaia.runtime.discovery import get_device
from gaia.runtime.plan_reader import read_plan


def _get_timing_device(name: str, target: Target) -> KernelDevice:
    if not isinstance(device := get_device(name), KernelDevice):
        raise GaiaError(f"{name} runs no kernels, so it cannot time them")
    if get_target(device.target).language != target.language:
        raise GaiaError(f"{device.name} cannot time kernels for {target.name}: its target is {device.target}")
    return device


def build_report(
    module: ModuleOp,
    target_name: str,
    passes_until: Callable[[str], Sequence[ModulePass]],
    device_name: str | None,
    inputs: Sequence[Any] | None,
    compiler: BenchmarkCompiler,
) -> ProgramReport:
    """Report on `module`, which is not modified. `passes_until(tier)` returns the pipeline up to `tier`."""
    target = get_target(target_name)
    device = None if device_name is None else _get_timing_device(device_name, target)
    tracker = ProvenanceTracker(module, target_name, passes_until)
    outlined = tracker.tiers["gpu"]
    names = tracker.outlined_names
    provenance_by_name = {names[name]: provenance for name, provenance in tracker.provenance.items() if name in names}
    functions = {op.sym_name.data: op for op in outlined.walk() if isinstance(op, gpu.FuncOp)}
    launches = read_plan(outlined).launches
    launch_counts = Counter(launch.name for launch in launches)
    registers = query_register_usage(outlined, target) if launches else {}
    peaks = RooflinePeaks(device, compiler) if device and launches else None
    seconds = time_kernels(outlined, peaks.device, inputs, peaks.flush_caches) if peaks else {}

    kernels = []
    for name, launch in {launch.name: launch for launch in launches}.items():
        provenance = provenance_by_name.get(name, KernelProvenance())
        work = None
        traffic = None
        if provenance.function is not None:
            execution_counts = ExecutionCounts(provenance.function)
            work = estimate_work(execution_counts)
            traffic = analyze_traffic(provenance.function, execution_counts.counts_by_op, target)
        dependencies = (
            KernelDependency(tensor, spec, names[producer], reason)
            for (producer, spec, reason), tensor in provenance.dependencies.items()
        )
        timing = None
        if peaks and name in seconds:
            timing = peaks.make_timing(seconds[name], work.dtype if work else F32)
        kernel = KernelProfile(
            name=name,
            launch_count=launch_counts[name],
            grid=launch.grid,
            group=launch.group,
            shared_bytes=launch.shared_bytes,
            lines=tuple(sorted({*provenance.lines, *collect_source_lines([functions[name]])})),
            cuts=tuple(dependencies),
            work=work,
            traffic=traffic or (),
            registers=registers.get(name),
            timing=timing,
        )
        kernels.append(kernel)
    return ProgramReport(target_name, device.description if device else None, tuple(kernels), tracker.tiers)
