"""Times programs that mix NumPy, SciPy and plain Python beside NumPy, and measures memory over many retraced calls.

    python tools/bench/retrace.py [NAME ...] [--device D] [--calls N]

A call's budget is 1.2 times NumPy's time, plus 50 us for each array op. The exit status is 1 if a program exceeds it,
compiles in its second call, or grows in memory.
"""

from __future__ import annotations

import argparse
import ast
import contextlib
import gc
import inspect
import os
import subprocess
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

import gaia

sys.path.append(str(Path(__file__).resolve().parents[2] / "tests" / "unit" / "support"))

from counting import count_compilations
from mixed_programs import PROGRAMS, MixedProgram, check_program

BUDGET_RATIO = 1.2
BUDGET_SECONDS_PER_OP = 50e-6
ROUND_COUNT = 7
MAX_GROWTH_BYTES = 2**21
"""Allowance for allocator noise. Over 10,000 calls, it detects a leak of about 200 bytes a call."""


class OpInstrumenter(ast.NodeTransformer):
    """Passes the result of each operator, call and subscript, and the target of each write, to `count_op`."""

    def wrap_expression(self, node: ast.expr) -> ast.expr:
        return ast.Call(ast.Name("count_op", ast.Load()), [node], [])

    def visit(self, node: ast.AST) -> Any:
        self.generic_visit(node)
        match node:
            case ast.BinOp() | ast.UnaryOp() | ast.Compare() | ast.Call() | ast.Subscript(ctx=ast.Load()):
                return self.wrap_expression(node)
            case ast.Subscript(ctx=ast.Store()):
                node.value = self.wrap_expression(node.value)
            case ast.AugAssign(target=ast.Name() | ast.Attribute()):
                return [node, ast.Expr(self.wrap_expression(ast.parse(ast.unparse(node.target), mode="eval").body))]
        return node


def count_array_ops(program: MixedProgram, large: bool) -> int:
    """Count the operations in the program's own source that yield or write a NumPy value, in an undecorated call."""
    op_count = 0

    def count_op(value: Any) -> Any:
        nonlocal op_count
        op_count += isinstance(value, np.ndarray | np.generic)
        return value

    module = sys.modules[program.function.__module__]
    tree = ast.fix_missing_locations(OpInstrumenter().visit(ast.parse(inspect.getsource(module))))
    namespace = {"__name__": module.__name__, "count_op": count_op}
    exec(compile(tree, module.__name__, "exec"), namespace)
    arguments = namespace[program.make_inputs.__name__](large)
    op_count = 0
    time_call(namespace[program.function.__name__], arguments)
    return op_count


@contextlib.contextmanager
def suppress_output() -> Iterator[None]:
    with open(os.devnull, "w") as sink, contextlib.redirect_stdout(sink), warnings.catch_warnings(action="ignore"):
        yield


def time_call(function: Callable[..., Any], arguments: tuple[Any, ...]) -> float:
    np.random.seed(0)
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def report_time(name: str, device: str, large: bool) -> bool:
    """Print one row of the table of times. Return whether the program meets its budget and compiles only once."""
    program = PROGRAMS[name]
    jitted = gaia.jit(program.function, device=device)
    with suppress_output():
        op_count = count_array_ops(program, large)
        first_seconds = time_call(jitted, program.make_inputs(large))
        with count_compilations() as builds:
            time_call(jitted, program.make_inputs(large))
        # The two alternate, so that a change in the machine's load affects both.
        rounds = [
            [time_call(function, program.make_inputs(large)) for function in (program.function, jitted)]
            for _ in range(ROUND_COUNT)
        ]
    numpy_seconds, gaia_seconds = np.min(rounds, axis=0)
    budget_seconds = BUDGET_RATIO * numpy_seconds + BUDGET_SECONDS_PER_OP * op_count
    has_passed = bool(gaia_seconds <= budget_seconds) and not builds
    print(
        f"{name:30}{'large' if large else 'small':>6}{op_count:6}{numpy_seconds * 1e3:10.2f}{gaia_seconds * 1e3:10.2f}"
        f"{gaia_seconds / budget_seconds:11.2f}{first_seconds:9.2f}{len(builds):12}{'' if has_passed else '  FAIL'}",
        flush=True,
    )
    return has_passed


def get_resident_bytes() -> int:
    gc.collect()
    return 1024 * int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(os.getpid())]))


def report_memory(name: str, device: str, call_count: int) -> bool:
    """Print resident memory after a warm-up and after each quarter of `call_count` calls. Return whether it is flat."""
    program = PROGRAMS[name]
    jitted = gaia.jit(program.function, device=device)
    samples = []
    with suppress_output():
        for batch_size in (call_count // 10, *[call_count // 4] * 4):
            for _ in range(batch_size):
                # The global generator is not reseeded, so host values differ between calls.
                jitted(*program.make_inputs(False))
            samples.append(get_resident_bytes())
    has_passed = samples[-1] - samples[0] <= MAX_GROWTH_BYTES
    columns = "".join(f"{sample / 2**20:9.1f}" for sample in samples)
    print(f"{name:30}{columns}{'' if has_passed else '  FAIL'}", flush=True)
    return has_passed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=list(PROGRAMS))
    parser.add_argument("--device", default="opencl")
    parser.add_argument("--calls", type=int, default=10_000, help="calls over which to measure memory; 0 skips that")
    options = parser.parse_args()
    if unknown_names := [name for name in options.names if name not in PROGRAMS]:
        parser.error(f"unknown programs {unknown_names}; choose from {list(PROGRAMS)}")
    print(f"{'program':30}  size   ops  NumPy ms   Gaia ms  of budget  first s  recompiled")
    outcomes = [report_time(name, options.device, large) for name in options.names for large in (False, True)]
    for name in options.names:
        check_program(name, options.device, large=True)
    if options.calls:
        print(f"\nResident MiB over {options.calls:,} calls")
        outcomes += [report_memory(name, options.device, options.calls) for name in options.names]
    return int(not all(outcomes))


if __name__ == "__main__":
    sys.exit(main())
