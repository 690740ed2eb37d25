"""The examples, beside the same code without the decorator: on NumPy for a CPU, and on CuPy for a GPU."""

from __future__ import annotations

import runpy
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from types import FunctionType
from typing import Any

import numpy as np

import gaia

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"


def load_examples() -> Iterator[tuple[str, Callable[..., Any], tuple[Any, ...]]]:
    for path in sorted(EXAMPLES.glob("*.py")):
        if "make_inputs" in (names := runpy.run_path(str(path))):
            yield path.stem, names["program"].__wrapped__, names["make_inputs"](large=True)


def _rebind_to_cupy(function: Callable[..., Any]) -> Callable[..., Any]:
    """A copy of an example, and of its helpers, in which `np` is CuPy."""
    import cupy

    names = {**function.__globals__, "np": cupy, "sliding_window_view": cupy.lib.stride_tricks.sliding_window_view}
    for name, value in function.__globals__.items():
        plain = getattr(value, "__wrapped__", value)
        if isinstance(plain, FunctionType) and plain.__globals__ is function.__globals__:
            names[name] = FunctionType(plain.__code__, names, argdefs=plain.__defaults__)
    return FunctionType(function.__code__, names, argdefs=function.__defaults__)


def _copy_to_gpu(x: Any) -> Any:
    import cupy

    if isinstance(x, dict):
        return {name: _copy_to_gpu(value) for name, value in x.items()}
    return cupy.asarray(x) if isinstance(x, np.ndarray) else x


def _time_calls(call: Callable[[], object], wait: Callable[[], object]) -> tuple[float, float]:
    """Returns the seconds of the first call, and the minimum of three more."""
    times = []
    for _ in range(4):
        start = time.perf_counter()
        call(), wait()
        times.append(time.perf_counter() - start)
    return times[0], min(times[1:])


def report_examples(device: str) -> int:
    on_cuda = device.startswith("cuda")
    print(f"{'example':22}{'gaia ms':>9}{'CuPy ms' if on_cuda else 'NumPy ms':>10}{'ratio':>8}{'first s':>9}")
    for name, function, inputs in load_examples():
        peer, wait = function, lambda: None
        if on_cuda:
            import cupy

            peer, wait = _rebind_to_cupy(function), cupy.cuda.runtime.deviceSynchronize
            inputs = tuple(map(_copy_to_gpu, inputs))
        first, own = _time_calls(partial(gaia.jit(function, device=device), *inputs), wait)
        _, theirs = _time_calls(partial(peer, *inputs), wait)
        print(f"{name:22}{own * 1e3:9.2f}{theirs * 1e3:10.2f}{theirs / own:8.1f}{first:9.2f}", flush=True)
    return 0
