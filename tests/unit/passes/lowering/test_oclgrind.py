"""GPU schedules of small programs under Oclgrind, which finds races and stray accesses but reports them only as text.

Its device does not share the host's memory, so this also runs the path that OpenCL GPUs take.
"""

import re
import shutil
import subprocess
import sys
from itertools import product

import numpy as np
import pytest

import gaia
from gaia import ops

RACE = """
kernel.func @race grid = [2] group = [4] outputs = 1 (%out: memref<i32>) {
  %zero = kernel.literal 0 : i32
  %old = kernel.load %out, %zero : i32
  %new = kernel.apply not %old
  kernel.store %new, %out, %zero
}
func.func @main() -> tensor<i32> {
  %out = domain.call @race : tensor<i32>
  return %out : tensor<i32>
}"""


def softmax(x):
    e = np.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def reverse_in_place(x):
    x += x[::-1]
    return x.sum(0)


PROGRAMS = [
    (lambda x, y: np.maximum(x * y + 1, 0), [(7, 37), (37,)]),
    (lambda x: x.T + 1, [(67, 45)]),
    (softmax, [(5, 301)]),
    (lambda x: (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5), [(3, 1100)]),
    (lambda x: x.sum(0), [(130, 35)]),
    (lambda x: x.max(), [(5003,)]),
    (lambda x: x.argmax(1), [(9, 70)]),
    (lambda x: np.cumsum(x, 1), [(3, 200)]),
    (lambda a, b, c: np.tanh(a @ b + c), [(35, 40), (40, 33), (33,)]),
    (lambda a, v: a @ v, [(19, 130), (130,)]),
    (lambda x, y: x[y.argmax(1)], [(6, 9), (4, 6)]),
    (lambda x: ops.fori_loop(0, 3, lambda _, y: np.roll(y, 1) - y, x), [(70,)]),
    (lambda x: ops.fori_loop(0, 2, lambda _, y: np.roll(y, 1, 0) - np.roll(y, (1, -1), (1, 2)) + y, x), [(4, 5, 18)]),
    (lambda x: np.histogram(x, 5, (-2, 2))[0], [(5003,)]),
    (lambda x: np.sort(x), [(2, 75)]),
    (reverse_in_place, [(33, 9)]),
]


SIZED_PROGRAMS = [
    (lambda x: x.T + 1, lambda n: [(n, 19)]),
    (softmax, lambda n: [(3, n)]),
    (lambda a, b: np.tanh(a @ b), lambda n: [(n, 16), (16, 17)]),
    (reverse_in_place, lambda n: [(n, 3)]),
]


def run_programs(device):
    random = np.random.default_rng(0)
    for function, shapes in PROGRAMS:
        ours = [random.standard_normal(shape, np.float32) for shape in shapes]
        theirs = [each.copy() for each in ours]
        found = gaia.jit(function, device, target="opencl-gpu")(*ours)
        for mine, expected in zip([found, *ours], [function(*theirs), *theirs], strict=True):
            np.testing.assert_allclose(mine, expected, rtol=1e-4, atol=1e-4)


def run_with_sizes(device):
    """Its buffers are just as long as the arrays, so it sees a load from the padding of an argument."""
    random = np.random.default_rng(0)
    for target, (function, shapes) in product(("opencl-gpu", "opencl-cpu"), SIZED_PROGRAMS):
        compiled = gaia.jit(function, device, target=target, dynamic={0: shapes(-1)[0].index(-1)}, buckets=[48])
        for size in (5, 33):
            ours = [random.standard_normal(shape, np.float32) for shape in shapes(size)]
            theirs = [each.copy() for each in ours]
            for mine, expected in zip([compiled(*ours), *ours], [function(*theirs), *theirs], strict=True):
                np.testing.assert_allclose(mine, expected, rtol=1e-4, atol=1e-4)


def report_of(mode):
    if shutil.which("oclgrind") is None:
        pytest.skip("oclgrind is not installed")
    pytest.importorskip("pyopencl")
    command = ["oclgrind", "--data-races", "--max-errors", "5", sys.executable, __file__, mode]
    finished = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert finished.returncode == 0, finished.stderr
    return re.sub(r"\d+ warnings? generated.\n", "", finished.stdout + finished.stderr)


def test_generated_kernels_have_no_races_or_stray_accesses():
    assert report_of("programs") == ""


def test_run_time_sizes_keep_inside_their_arrays():
    assert report_of("sizes") == ""


def test_race_would_be_seen():
    assert "data race" in report_of("race")


if __name__ == "__main__":
    if sys.argv[1] == "race":
        gaia.compile(RACE, "opencl:oclgrind")()
    elif sys.argv[1] == "sizes":
        run_with_sizes("opencl:oclgrind")
    else:
        run_programs("opencl:oclgrind")
