"""Measures how compile time scales with program length."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

import numpy as np

import gaia


def chain(x: Any, steps: int) -> Any:
    for step in range(steps):
        x = x * 0.99 + np.sin(x) / (2 + step)
    return x


def norms(x: Any, steps: int) -> Any:
    for step in range(steps):
        x = np.tanh(x * (1 + step / 1000))
        x = x - x.mean(-1, keepdims=True)
    return x


def stencils(x: Any, steps: int) -> Any:
    for _ in range(steps):
        x = 0.25 * (np.roll(x, 1, 0) + np.roll(x, -1, 0) + np.roll(x, 1, 1) + np.roll(x, -1, 1))
    return x


def layers(x: Any, steps: int) -> Any:
    for step in range(steps):
        x = np.tanh(x @ x.T / (256 + step)) + x
    return x


PROGRAMS: list[Callable[[Any, int], Any]] = [chain, norms, stencils, layers]


def _count_ops(program: Callable[[Any, int], Any], x: Any, steps: int) -> int:
    return sum(1 for _ in gaia.jit(program).lower(x, steps, target="opencl-cpu").module("tensorop").walk())


def report_compile_times(device: str) -> int:
    """The time is that of a first call: tracing, every pass, the driver's compiler, and a run on 256 x 256 elements."""
    x = np.random.default_rng(0).standard_normal((256, 256), np.float32)
    gaia.jit(layers, device=device)(x[:8, :8], 1)
    print(f"{'program':10}{'ops':>7}{'seconds':>9}{'ops':>7}{'seconds':>9}")
    for program in PROGRAMS:
        line, per_step = f"{program.__name__:10}", (_count_ops(program, x, 20) - _count_ops(program, x, 10)) / 10
        for ops in (500, 5000):
            start = time.perf_counter()
            gaia.jit(program, device=device)(x, round(ops / per_step))
            line += f"{ops:7}{time.perf_counter() - start:9.2f}"
        print(line, flush=True)
    return 0
