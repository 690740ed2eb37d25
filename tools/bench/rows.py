"""The rows: which program runs on which inputs, at the listed sizes and at sizes drawn from a seed."""

from __future__ import annotations

import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from importlib import import_module
from itertools import count
from pathlib import Path
from pkgutil import iter_modules
from typing import Any

Shape = tuple[int, ...]
Input = tuple[Shape, str | int | None]
"""A shape, and a dtype for normal noise, a bound for random integers, or None for the row's dtype."""

F32, F64, F16, BF16, C64 = "float32", "float64", "float16", "bfloat16", "complex64"


@dataclass(frozen=True)
class Row:
    name: str
    family: str
    target: float
    """Microseconds on an H100, at the listed sizes."""
    inputs: Callable[..., Sequence[Input | Shape]]
    sizes: Mapping[str, int]
    cpu_sizes: Mapping[str, int]
    dtypes: tuple[str, ...]
    """The first is the default."""
    program: str = ""
    """Its name in each module of programs, if that is not the row's."""
    batched: tuple[int, ...] = ()
    """The inputs that share their first axis with the results. The check samples that axis if it is too large."""
    sample: int = 0
    module: str = ""
    """The module in families/ that has its programs, if one does."""

    def get_function(self, side: str = "") -> Any:
        """Returns the implementation for `side`: Gaia's by default, "torch", "jax", or "exactly" for the oracle."""
        if self.module:
            module, name = self.module, f"{self.program}_{side}".rstrip("_")
        elif side == "exactly":
            module, name = "torch_programs", f"{self.program}_exactly"
        else:
            module, name = f"{side}_programs".lstrip("_"), self.program
        found = getattr(import_module(module), name, None)
        return self.get_function("torch") if found is None and side == "exactly" else found


@dataclass(frozen=True)
class RowCase:
    row: Row
    sizes: Mapping[str, int] = field(hash=False)
    dtype: str

    @property
    def inputs(self) -> list[tuple[Shape, str | int]]:
        given = self.row.inputs(**self.sizes)
        pairs = [each if isinstance(each[0], tuple) else (each, None) for each in given]
        return [(shape, kind or self.dtype) for shape, kind in pairs]  # type: ignore[misc]

    def __str__(self) -> str:
        return f"{'x'.join(map(str, self.sizes.values()))} {self.dtype}"


def make_listed_case(row: Row, on_cpu: bool) -> RowCase:
    return (
        RowCase(row, row.cpu_sizes, F32 if row.dtypes[0] == BF16 else row.dtypes[0])
        if on_cpu
        else RowCase(row, row.sizes, row.dtypes[0])
    )


def draw_random_case(row: Row, on_cpu: bool, seed: int, number: int) -> RowCase:
    """Scales each size by a random factor. Draws cycle through multiples of 64, arbitrary sizes and primes."""
    generator, base = random.Random(f"{row.name} {seed} {number}"), make_listed_case(row, on_cpu)
    reach = 3 / max(len(base.sizes), 2)
    sizes = {name: max(2, round(size * 2 ** generator.uniform(-reach, reach / 3))) for name, size in base.sizes.items()}
    adjust = (lambda size: max(size // 64 * 64, min(size, 64)), int, _find_next_prime)[number % 3]
    return RowCase(
        row,
        {name: adjust(size) for name, size in sizes.items()},
        base.dtype if on_cpu else generator.choice(row.dtypes),
    )


def _find_next_prime(start: int) -> int:
    return next(n for n in count(start) if all(n % divisor for divisor in range(2, int(n**0.5) + 1)))


def _make_row(
    name: str,
    family: str,
    target: float,
    inputs: Callable[..., Sequence[Input | Shape]],
    dtypes: tuple[str, ...],
    program: str = "",
    batched: tuple[int, ...] = (),
    sample: int = 0,
    **sizes: tuple[int, int],
) -> Row:
    """Each size is a pair: on a GPU, and on a CPU."""
    gpu, cpu = ({key: pair[which] for key, pair in sizes.items()} for which in (0, 1))
    return Row(name, family, target, inputs, gpu, cpu, dtypes, program or name, batched, sample)


def make_family_row(
    module: str, name: str, inputs: Callable[..., Sequence[Input | Shape]], dtypes: tuple[str, ...], **options: Any
) -> Row:
    """A row of a module in families/."""
    return replace(_make_row(name, module.rpartition(".")[2], float("nan"), inputs, dtypes, **options), module=module)


def load_all_rows() -> dict[str, Row]:
    """The listed rows, and those of each module in families/."""
    directory = Path(__file__).with_name("families")
    families = (import_module(f"families.{each.name}") for each in iter_modules([str(directory)]))
    return ROWS | {row.name: row for family in families for row in family.ROWS}


_SINGLE, _HALF, _ANY = (F32, F32, F64), (BF16, F16), (BF16, F16, F32)
_QKV: dict[str, Any] = {"batched": (0, 1, 2), "sample": 1, "b": (4, 1), "h": (32, 4), "s": (4096, 2048)}

# fmt: off
ROWS = {row.name: row for row in (
    _make_row("chain", "maps", 350, lambda n: [(n,)] * 3, (F32, BF16, F16), n=(1 << 26, 1 << 23)),
    _make_row("softmax", "maps", 182, lambda m, n: [(m, n)], _ANY, m=(32768, 2048), n=(4096, 4096)),
    _make_row("add_rmsnorm", "maps", 360, lambda m, n: [(m, n), (m, n), (n,)], _ANY, m=(32768, 2048), n=(4096, 4096)),
    _make_row("transpose_add", "maps", 270,
              lambda m, n: [(m, n), (n, m)], (F32, BF16, F64), m=(8192, 3072), n=(8192, 3072)),
    _make_row("rope", "maps", 185, lambda b, s, h: [(b, s, h, 128), ((s, 64), F32), ((s, 64), F32)], _ANY,
         b=(8, 2), s=(4096, 1024), h=(32, 32)),
    _make_row("resize_pool", "maps", 76, lambda b, c, h, w: [(b, c, h, w)], (F32, BF16, F16),
         b=(32, 4), c=(64, 64), h=(128, 128), w=(128, 128)),
    _make_row("gemv", "maps", 150, lambda m, n: [(m, n), (n,)], _ANY, "product", m=(28672, 4096), n=(8192, 4096)),
    _make_row("softmax_long", "barriers", 370, lambda m, n: [(m, n)], (F32, BF16), "softmax",
         m=(1024, 64), n=(131072, 131072)),
    _make_row("standardize_cols", "barriers", 420, lambda m, n: [(m, n)], _SINGLE, m=(16384, 4096), n=(8192, 2048)),
    _make_row("cumsum_relu", "barriers", 200, lambda n: [(n,)], _SINGLE, n=(1 << 26, 1 << 23)),
    _make_row("cumsum_cols", "barriers", 210, lambda m, n: [(m, n)], _SINGLE, m=(16384, 4096), n=(4096, 2048)),
    _make_row("gather_scatter", "barriers", 480, lambda n, d, e: [(n, d), ((e,), n), ((e,), n)], _SINGLE,
         n=(1 << 18, 1 << 15), d=(64, 64), e=(1 << 22, 1 << 18)),
    _make_row("histogram", "barriers", 190, lambda n: [(n,), ((n,), 256)], _SINGLE, n=(1 << 26, 1 << 23)),
    _make_row("heat16", "barriers", 650, lambda m, n: [(m, n)], _SINGLE, m=(8192, 2048), n=(8192, 2048)),
    _make_row("fft", "barriers", 184, lambda m, n: [(m, n)], (C64,), m=(8192, 512), n=(4096, 4096)),
    _make_row("fft_conv", "barriers", 260, lambda m, n: [(m, n), (n,)], (C64,), m=(8192, 512), n=(4096, 4096)),
    _make_row("knn", "barriers", 1400, lambda q, n: [(q, 3), (n, 3)], (F32,), batched=(0,), sample=256,
         q=(16384, 1024), n=(131072, 16384)),
    _make_row("depthwise", "barriers", 80,
              lambda b, c, h, w: [(b, c, h, w), (c, 1, 7, 7)], _ANY, batched=(0,), sample=2,
         b=(64, 8), c=(128, 128), h=(56, 56), w=(56, 56)),
    _make_row("gemm_bf16", "tensor", 183, lambda m, k, n: [(m, k), (k, n)], _HALF, "product",
         m=(4096, 1024), k=(4096, 1024), n=(4096, 1024)),
    _make_row("gemm_f32", "tensor", 1320, lambda m, k, n: [(m, k), (k, n)], (F32,), "product",
         m=(4096, 2048), k=(4096, 2048), n=(4096, 2048)),
    _make_row("gemm_skinny", "tensor", 158, lambda m, k, n: [(m, k), (n, k)], _HALF,
         m=(16, 16), k=(8192, 4096), n=(28672, 4096)),
    _make_row("swiglu", "tensor", 1380, lambda m, k, n: [(m, k), (n, k), (n, k)], _HALF, batched=(0,), sample=512,
         m=(4096, 512), k=(4096, 1024), n=(14336, 3584)),
    _make_row("tiny_mlp", "tensor", 115, lambda m: [(m, 64), *[(64, 64)] * 4], _HALF, m=(1 << 20, 1 << 17)),
    _make_row("attention", "tensor", 930, lambda b, h, s: [(b, h, s, 128)] * 3, _HALF, **_QKV),
    _make_row("attention_window", "tensor", 650, lambda b, h, s: [(b, h, s, 128)] * 3, _HALF, **_QKV),
    _make_row("conv_relu_pool", "tensor", 120, lambda b, c, h, w: [(b, c, h, w), (c, c, 3, 3), (c,)], _HALF,
         batched=(0,), sample=2, b=(64, 4), c=(128, 128), h=(56, 56), w=(56, 56)),
)}
# fmt: on
