"""Formats a report's table and findings, for both the terminal and the HTML page."""

from __future__ import annotations

import linecache
import os
from collections.abc import Callable, Iterator
from math import prod
from typing import TYPE_CHECKING

from gaia.dialects.target import SECTOR_BYTES
from gaia.explain.provenance import KernelDependency, SourceLine
from gaia.explain.warp_traffic import WarpTraffic

if TYPE_CHECKING:
    from gaia.explain.report import KernelProfile, ProgramReport

_UNKNOWN = "-"
_SOURCE_SUFFIXES = (".py", ".mlir")
"""IR can name any file as its source, and a report must not quote one of another kind."""

_MIN_REPORTED_OVERHEAD = 1.3
_MAX_SOURCE_LENGTH = 160


def format_si(value: float, unit: str = "") -> str:
    """Format `value` with three significant digits and an SI prefix."""
    value = float(f"{value:.3g}")
    for power, prefix in zip(range(15, -10, -3), ("P", "T", "G", "M", "k", "", "m", "u", "n"), strict=True):
        if value >= 10.0**power:
            return f"{value / 10.0**power:.3g} {prefix}{unit}".rstrip()
    return f"0 {unit}".rstrip()


def read_source_line(line: SourceLine) -> str:
    filename, line_number = line
    is_source = filename.endswith(_SOURCE_SUFFIXES) and os.path.isfile(filename)
    return linecache.getline(filename, line_number).rstrip()[:_MAX_SOURCE_LENGTH] if is_source else ""


def format_location(line: SourceLine) -> str:
    return f"{os.path.basename(line[0])}:{line[1]}"


def _get_bound_prefix(kernel: KernelProfile) -> str:
    return "<" if kernel.work and kernel.work.depends_on_data else ""


def _format_peak_fraction(kernel: KernelProfile) -> str | None:
    if not (kernel.timing and kernel.work):
        return None
    seconds, limit = kernel.timing.compute_roofline_bound(kernel.work)
    return f"{_get_bound_prefix(kernel)}{seconds / kernel.timing.seconds:.0%} of {limit}"


_COLUMNS: dict[str, Callable[[KernelProfile], object]] = {
    "kernel": lambda kernel: kernel.name,
    "launches": lambda kernel: kernel.launch_count,
    "threads": lambda kernel: f"{prod(kernel.grid)} x {prod(kernel.group)}",
    "bytes": lambda kernel: kernel.work and _get_bound_prefix(kernel) + format_si(kernel.work.total_bytes, "B"),
    "operations": lambda kernel: kernel.work and _get_bound_prefix(kernel) + format_si(kernel.work.operation_count),
    "registers": lambda kernel: kernel.registers and kernel.registers.count,
    "spills": lambda kernel: kernel.registers and format_si(kernel.registers.spilled_bytes, "B"),
    "shared": lambda kernel: format_si(kernel.shared_bytes, "B"),
    "coalescing": lambda kernel: kernel.coalescing and f"{kernel.coalescing:.0%}",
    "banks": lambda kernel: kernel.bank_conflicts and f"{kernel.bank_conflicts:.1f}x",
    "time": lambda kernel: kernel.timing and format_si(kernel.timing.seconds, "s"),
    "roofline": _format_peak_fraction,
}


def build_table(report: ProgramReport) -> list[list[str]]:
    """Return the headings, then a row for each kernel. A column that no kernel has a value for is omitted."""
    columns = [[heading, *map(cell, report.kernels)] for heading, cell in _COLUMNS.items()]
    populated = [column for column in columns if any(cell is not None for cell in column[1:])]
    return [[_UNKNOWN if cell is None else str(cell) for cell in row] for row in zip(*populated, strict=True)]


def iter_summary_lines(report: ProgramReport) -> Iterator[str]:
    count = len(report.kernels)
    yield f"{count} kernel{'s' * (count != 1)} for {report.target}"
    if timed := [kernel for kernel in report.kernels if kernel.timing]:
        rates = {format_si(kernel.timing.bytes_per_second, "B/s"): None for kernel in timed if kernel.timing}
        for kernel in timed:
            if kernel.timing and kernel.work:
                rates[f"{format_si(kernel.timing.operations_per_second, 'op/s')} of {kernel.work.dtype}"] = None
        yield f"Timed on {report.device}. Measured peaks: {', '.join(rates)}"


def format_dependency(dependency: KernelDependency) -> str:
    return f"loads %{dependency.tensor} ({dependency.spec}) from {dependency.producer}: {dependency.reason}"


def _format_traffic(traffic: WarpTraffic) -> str:
    accesses = f"{'stores to' if traffic.is_store else 'loads of'} {'shared ' * traffic.is_shared}{traffic.spec}"
    location = f" at {format_location(traffic.lines[0])}" if traffic.lines else ""
    unit = "passes over the banks" if traffic.is_shared else f"sectors of {SECTOR_BYTES} bytes"
    caveat = ", if the indices are random" if traffic.depends_on_data else ""
    cost = f"{traffic.actual_transactions} {unit} where {traffic.ideal_transactions} would do"
    return f"a warp's {accesses}{location} take {cost}{caveat}"


def list_findings(kernel: KernelProfile) -> list[str]:
    """Return the reasons for the kernel's fusion boundaries, then its uncoalesced or conflicting accesses."""
    inefficient = (
        access
        for access in kernel.traffic
        if access.actual_transactions >= _MIN_REPORTED_OVERHEAD * access.ideal_transactions
    )
    return list(dict.fromkeys([*map(format_dependency, kernel.cuts), *map(_format_traffic, inefficient)]))


def _replace_unprintable(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text).rstrip()


def format_report(report: ProgramReport) -> str:
    rows = build_table(report)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [*iter_summary_lines(report), ""]
    for name, *cells in rows:
        lines.append("  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]))
    for kernel in report.kernels:
        lines += [
            "",
            kernel.name,
            *(f"  {format_location(line)}  {read_source_line(line).strip()}" for line in kernel.lines),
        ]
        lines += [f"  * {finding}" for finding in list_findings(kernel)]
    return "\n".join(map(_replace_unprintable, lines)).rstrip()
