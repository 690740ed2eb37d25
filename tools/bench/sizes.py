"""Run-time sizes beside static kernels: compilations for fifty lengths, and times at some of them.

python tools/bench/sizes.py [--device opencl] [--lengths 37 300] [CASE ...]
"""

from __future__ import annotations

import argparse
import time
from collections.abc import Callable, Sequence
from functools import partial
from statistics import geometric_mean
from typing import Any
from unittest import mock

import numpy as np

import gaia
from gaia import ops
from gaia.compiler import Executable
from gaia.runtime.discovery import choose_device

SWEEP_LENGTHS = range(17, 512, 10)
WIDTH, HEAD_COUNT = 384, 6


def make_normal_array(*shape: int) -> Any:
    return np.random.default_rng(len(shape)).standard_normal(shape, np.float32) / 8


def softmax(x: Any) -> Any:
    e = np.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def norm(x: Any) -> Any:
    return (x - x.mean(-1, keepdims=True)) * ops.rsqrt(x.var(-1, keepdims=True) + 1e-5)


def feed_forward(x: Any, up: Any, down: Any) -> Any:
    return x + ops.gelu(norm(x) @ up) @ down


def block(x: Any, qkv: Any, out: Any, up: Any, down: Any) -> Any:
    q, k, v = (each.reshape(*x.shape[:2], HEAD_COUNT, -1).swapaxes(1, 2) for each in np.split(norm(x) @ qkv, 3, -1))
    return feed_forward(x + ops.attention(q, k, v, causal=True).swapaxes(1, 2).reshape(x.shape) @ out, up, down)


DENSE = [(WIDTH, 4 * WIDTH), (4 * WIDTH, WIDTH)]
LAYER = [(WIDTH, 3 * WIDTH), (WIDTH, WIDTH), *DENSE]
CASES: dict[str, tuple[Callable[..., Any], Callable[[int], Sequence[Sequence[int]]]]] = {
    "block": (block, lambda n: [(1, n, WIDTH), *LAYER]),
    "block_of_4": (block, lambda n: [(4, n, WIDTH), *LAYER]),
    "feed_forward": (feed_forward, lambda n: [(n, WIDTH), *DENSE]),
    "attention": (ops.attention, lambda n: [(2, 8, n, 64)] * 3),
    "norm": (norm, lambda n: [(8, n, 768)]),
    "softmax": (softmax, lambda n: [(1024, n)]),
    "pooling": (lambda x: x.mean(1), lambda n: [(8, n, 768)]),
}
"""A function, and the shapes of its arguments for a length."""


def time_calls(calls: Sequence[Callable[[], object]], synchronize: Callable[[], None]) -> list[float]:
    """Times `calls` interleaved, and returns the minimum seconds of each."""
    best, stop = [float("inf")] * len(calls), time.perf_counter() + 0.5
    while time.perf_counter() < stop:
        for number, call in enumerate(calls):
            start = time.perf_counter()
            for _ in range(3):
                call()
            synchronize()
            best[number] = min(best[number], (time.perf_counter() - start) / 3)
    return best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", help=f"of {', '.join(CASES)}")
    parser.add_argument("--device")
    parser.add_argument("--lengths", type=int, nargs="+", default=SWEEP_LENGTHS[2::9], help="those to time")
    parser.add_argument("--dynamic", action="store_true", help="use dynamic=True rather than the default")
    options = parser.parse_args()
    device = choose_device(options.device)
    for name in options.cases or CASES:
        function, shapes = CASES[name]

        def arguments(length: int, shapes: Any = shapes) -> list[Any]:
            arrays = [make_normal_array(*shape) for shape in shapes(length)]
            return arrays if device.shares_host_memory else [gaia.to_device(each, device.name) for each in arrays]

        automatic, static = (
            gaia.jit(function, device.name, dynamic=options.dynamic or None),
            gaia.jit(function, device.name, dynamic=False),
        )
        with mock.patch.object(
            Executable, "_build_program", autospec=True, side_effect=Executable._build_program
        ) as builds:
            for length in SWEEP_LENGTHS:
                automatic(*arguments(length))
        cells, ratios = [], []
        for length in options.lengths:
            calls = [partial(each, *arguments(length)) for each in (automatic, static)]
            np.testing.assert_allclose(*(np.asarray(call()) for call in calls), rtol=1e-3, atol=1e-3)
            ours, theirs = time_calls(calls, device.synchronize)
            ratios.append(ours / theirs)
            cells.append(f"{length}: {ratios[-1]:.2f} of {theirs * 1e6:.0f} us")
        print(f"{name}: {builds.call_count} compilations, {geometric_mean(ratios):.2f}x the time ({'; '.join(cells)})")


if __name__ == "__main__":
    main()
