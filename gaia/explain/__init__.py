"""Reports on each kernel of a program: its source lines, its fusion boundaries and its cost."""

from gaia.explain.report import KernelProfile, ProgramReport
from gaia.explain.report_builder import build_report
from gaia.explain.timing import BenchmarkCompiler

__all__ = ["BenchmarkCompiler", "KernelProfile", "ProgramReport", "build_report"]
