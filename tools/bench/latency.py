"""The time of one small call, and of a first call with an empty cache and from the disk cache."""

from __future__ import annotations

import multiprocessing
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import measure
import rows
import torch

import gaia


def _small(x: Any, y: Any) -> Any:
    return x * y + 1


def _measure_call_overhead(device: str) -> dict[str, float]:
    function, x = gaia.jit(_small, device=device), torch.randn(1000)
    if not device.startswith("cuda"):
        array = x.numpy()
        return {"NumPy": measure.microseconds(lambda: function(array, array), lambda _: None)}
    import cupy

    arrays = {"CuPy": cupy.asarray(x.numpy()), "torch": x.to(device)}
    return {
        name: measure.microseconds(lambda array=array: function(array, array), lambda _: torch.cuda.synchronize())
        for name, array in arrays.items()
    }


def _time_first_calls(names: Sequence[str], device: str) -> tuple[list[float], dict[str, float]]:
    """Runs in a subprocess. A warm-up call excludes imports and driver initialization from the timings."""
    on_cpu, overhead, seconds = not device.startswith("cuda"), _measure_call_overhead(device), []
    gaia.jit(lambda x: (x / x.sum()).T @ x, device=device)(torch.ones(2, 2, device="cpu" if on_cpu else device))
    for row in map(rows.ROWS.__getitem__, names):
        inputs = measure.make_case_inputs(rows.make_listed_case(row, on_cpu), "cpu" if on_cpu else device)
        function = gaia.jit(row.get_function(), device=device)
        start = time.perf_counter()
        function(*([x.numpy() for x in inputs] if on_cpu else inputs))
        if not on_cpu:
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    return seconds, overhead


def report_latency(chosen: Sequence[rows.Row], device: str) -> int:
    names = [row.name for row in chosen]
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as processes:
        (cold, overhead), (warm, _) = (processes.submit(_time_first_calls, names, device).result() for _ in range(2))
    for library, microseconds in overhead.items():
        print(f"One call on 1,000 elements, {library} arrays: {microseconds:.1f} us")
    print(f"{'first call':17}{'empty cache s':>14}{'from disk s':>13}")
    for name, *seconds in zip(names, cold, warm, strict=True):
        print(f"{name:17}{seconds[0]:14.3f}{seconds[1]:13.3f}")
    return 0
