"""Prints a digest of the generated source of each benchmark row and example, for each target. It needs no device.

A refactoring must leave the output unchanged: `python tools/bench/digests.py [TARGET ...] > before.txt`.
"""

from __future__ import annotations

import hashlib
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

sys.path.insert(1, str(Path(__file__).resolve().parents[2]))

import numpy as np
import rows
from ml_dtypes import bfloat16
from scientific import load_examples

import gaia
from gaia.dialects.target import TARGETS

type NamedProgram = tuple[str, Callable[..., Any], Sequence[Any]]


def list_decode_programs() -> Iterator[NamedProgram]:
    """Yields the kernels of a decode step: quantised GEMV, and attention to a KV cache."""
    weights = gaia.QuantizedArray.from_blocks(np.zeros((512, 1024 // 32 * 18), np.uint8), "q4_0")
    for name, vector_count in (("gemv_q4", 1), ("gemm_q4", 16)):
        yield name, lambda weights, x: x @ weights.T, (weights, np.empty((vector_count, 1024), bfloat16))
    cache = np.empty((8192, 8, 64), bfloat16)
    yield "attend", gaia.ops.attend, (np.empty((1, 32, 64), bfloat16), cache, cache.copy(), np.zeros(1, np.int32))


def list_row_programs(on_cpu: bool) -> Iterator[NamedProgram]:
    for row in rows.load_all_rows().values():
        inputs = rows.make_listed_case(row, on_cpu).inputs
        arguments = [np.empty(shape, np.int32 if isinstance(dtype, int) else dtype) for shape, dtype in inputs]
        yield row.name, row.get_function(), arguments


def main() -> None:
    shared_programs = [*load_examples(), *list_decode_programs()]
    start = time.process_time()
    for target in sys.argv[1:] or TARGETS:
        for name, function, arguments in (*list_row_programs("cpu" in target), *shared_programs):
            source = gaia.jit(function).lower(*arguments, target=target).source
            print(target, name, hashlib.sha256(source.encode()).hexdigest()[:16], flush=True)
    print(f"Compiling took {time.process_time() - start:.1f} s of CPU time.", file=sys.stderr)


if __name__ == "__main__":
    main()
