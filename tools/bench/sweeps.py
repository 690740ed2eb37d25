"""Many shapes of one op, beside the vendor's library: seeded products, ResNet-50's convolutions, seeded attention."""

from __future__ import annotations

import random
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import measure
import torch
from torch.nn import functional

import gaia


class SweepCase(NamedTuple):
    name: str
    program: Callable[..., Any]
    vendor: Callable[..., Any]
    inputs: list[tuple[int, ...]]


def generate_products(seed: int) -> Iterator[SweepCase]:
    """Yields matmuls with dimensions from 64 to 16384. Every third may have odd sizes."""
    generator = random.Random(seed)
    for number in range(30):
        unit = 1 if number % 3 == 2 else 8
        m, k, n = (round(2 ** generator.uniform(6, 14) / unit) * unit for _ in range(3))
        if number % 2:
            yield SweepCase(f"{m}x{k}x{n} nt", lambda a, b: a @ b.T, lambda a, b: a @ b.T, [(m, k), (n, k)])
        else:
            yield SweepCase(f"{m}x{k}x{n} nn", lambda a, b: a @ b, torch.matmul, [(m, k), (k, n)])


def _iterate_resnet_layers() -> Iterator[tuple[int, int, int, int, int]]:
    """Yields the input channels, output channels, input size, kernel size and stride of each convolution."""
    yield 3, 64, 224, 7, 2
    wide, side = 64, 56
    for narrow, stride in ((64, 1), (128, 2), (256, 2), (512, 2)):
        yield from ((wide, narrow, side, 1, 1), (narrow, narrow, side, 3, stride), (wide, 4 * narrow, side, 1, stride))
        wide, side = 4 * narrow, side // stride
        yield from ((narrow, wide, side, 1, 1), (wide, narrow, side, 1, 1), (narrow, narrow, side, 3, 1))


def _convolve(x: Any, weight: Any, stride: int) -> Any:
    return gaia.ops.conv2d(x, weight, stride=stride, padding=weight.shape[-1] // 2)


def generate_convolutions(seed: int) -> Iterator[SweepCase]:
    for batch in (1, 64):
        for channels, filters, side, window, stride in dict.fromkeys(_iterate_resnet_layers()):
            yield SweepCase(
                f"{batch}x{channels}x{side} {filters}x{window}/{stride}",
                lambda x, weight, stride=stride: _convolve(x, weight, stride),
                partial(functional.conv2d, stride=stride, padding=window // 2),
                [(batch, channels, side, side), (filters, channels, window, window)],
            )


def generate_attentions(seed: int) -> Iterator[SweepCase]:
    generator = random.Random(seed)
    for number in range(10):
        batch, heads, width = (
            generator.randint(1, 8),
            generator.choice((8, 12, 16, 32)),
            generator.choice((32, 64, 128, 256)),
        )
        length, causal = round(2 ** generator.uniform(8, 12.5)), bool(number % 2)
        yield SweepCase(
            f"{batch}x{heads}x{length}x{width}{' causal' * causal}",
            lambda q, k, v, causal=causal: gaia.ops.attention(q, k, v, causal=causal),
            partial(functional.scaled_dot_product_attention, is_causal=causal),
            [(batch, heads, length, width)] * 3,
        )


SWEEPS = {"products": generate_products, "convolutions": generate_convolutions, "attentions": generate_attentions}


def compare_with_vendor(shape: SweepCase, function: Callable[..., Any]) -> tuple[float, float, float]:
    """Gaia's microseconds, the vendor's, and the error against f32. Both run as CUDA graphs, as many are short."""
    inputs = [torch.randn(each, device="cuda", dtype=torch.bfloat16) for each in shape.inputs]
    torch.backends.cudnn.benchmark = False
    expected = shape.vendor(*(x.float() for x in inputs))
    error = float((function(*inputs) - expected).norm() / expected.norm())
    torch.backends.cudnn.benchmark = True
    return measure.time_replays(function, inputs), measure.time_replays(shape.vendor, inputs), error


def report_sweep(name: str, seed: int) -> int:
    ratios, wrong = [], 0
    print(f"{name:30}{'gaia us':>9}{'vendor':>9}{'ratio':>7}{'error':>9}")
    for shape in SWEEPS[name](seed):
        own, vendor, error = compare_with_vendor(shape, gaia.jit(shape.program))
        ratios.append(vendor / own)
        wrong += not error <= measure.TOLERANCES["bfloat16"]
        print(f"{shape.name:30}{own:9.1f}{vendor:9.1f}{ratios[-1]:7.2f}{error:9.1e}", flush=True)
    print(f"Vendor over Gaia: geometric mean {statistics.geometric_mean(ratios):.2f}, least {min(ratios):.2f}")
    return 1 if wrong else 0
