"""Every target's schedules, on the device at hand: tile ops that it lacks lower plainly."""

import numpy as np
import pytest
from ml_dtypes import bfloat16
from numpy.lib.stride_tricks import sliding_window_view
from scheduled import run_scheduled

import gaia

TARGETS = [
    pytest.param("opencl-cpu", marks=pytest.mark.sampled(one_in=16, each=["name"])),
    pytest.param("opencl-gpu", marks=pytest.mark.sampled(one_in=8)),
    pytest.param("opencl-gpu-intel", marks=pytest.mark.sampled(one_in=12)),
    pytest.param("sm_80", marks=pytest.mark.sampled(one_in=8)),
    pytest.param("sm_90a", marks=pytest.mark.sampled(one_in=16, each=["name"])),
]
f16, f32, f64, bf16, i32, i8, c64 = np.float16, np.float32, np.float64, bfloat16, np.int32, np.int8, np.complex64


def softmax(x, axis=-1):
    e = np.exp(x - x.max(axis, keepdims=True))
    return e / e.sum(axis, keepdims=True)


def standardize(x, axis=0):
    return (x - x.mean(axis, keepdims=True)) / x.std(axis, keepdims=True)


def add_norm(x, residual, weight):
    h = x + residual
    return h, h / np.sqrt((h * h).mean(-1, keepdims=True) + 1e-5) * weight


def rope(x, cos, sin):
    a, b = np.split(x, 2, -1)
    return np.concatenate([a * cos[:, None] - b * sin[:, None], a * sin[:, None] + b * cos[:, None]], -1)


def projections(x, query, key, value):
    return x @ query.T + 1, (x @ key.T).T, np.tanh(x @ value)


def gated(x, gate, up):
    return np.tanh(x @ gate.T) * (x @ up.T)


def convolve(pooled=False, padding=0, stride=1, dilation=1, groups=1):
    """A program of `gaia.ops`, whose `oracle` is the same in plain NumPy."""

    def function(x, weight):
        image = gaia.ops.conv2d(x, weight, stride=stride, padding=padding, dilation=dilation, groups=groups)
        return gaia.ops.max_pool2d(np.maximum(image, 0), 2) if pooled else image

    def oracle(x, weight):
        padded = np.pad(x, [(0, 0), (0, 0), (padding,) * 2, (padding,) * 2])
        reach = [(size - 1) * dilation + 1 for size in weight.shape[2:]]
        windows = sliding_window_view(padded, reach, (2, 3))[:, :, ::stride, ::stride, ::dilation, ::dilation]
        parts = zip(np.split(windows, groups, 1), np.split(weight, groups), strict=True)
        image = np.concatenate([np.einsum("nchwij,ocij->nohw", *pair, optimize=True) for pair in parts], 1)
        pools = sliding_window_view(np.maximum(image, 0), (2, 2), (2, 3))[:, :, ::2, ::2]
        return pools.max((-2, -1)) if pooled else image

    function.oracle = oracle
    return function


PROGRAMS = {
    "map": (lambda x, y: x * y + 1, [(70_000,), (70_000,)], (f32, bf16, f64, i8, c64)),
    "map with a tail": (lambda x: x * 3, [(300_007,)], (f32, f16)),
    "one point": (lambda x: x + 1, [()], (f32,)),
    "odd rows and a bias": (lambda x, b: x + b, [(301, 1001), (1001,)], (f32, bf16)),
    "shifted slices": (lambda x: x[:, 2:] + x[:, :-2] - x[:, 1:-1], [(200, 1024)], (f32,)),
    "rolled": (lambda x: np.roll(x, 1, 0) + np.roll(x, -1, 1) + x, [(600, 512)], (f32, f16)),
    "reversed": (lambda x: x[::-1, ::-1] + x, [(500, 640)], (f32,)),
    "joined halves": (rope, [(2, 70, 16, 128), (70, 64), (70, 64)], (f32, bf16)),
    "shared divisions": (lambda x: x.repeat(3, 1)[:, ::2, ::3] + 1, [(203, 62, 93)], (f32,)),
    "transpose": (lambda x, y: x.T + y, [(192, 256), (256, 192)], (f32, bf16, f64, c64)),
    "odd transpose": (lambda x: x.transpose(0, 2, 1) * 2, [(3, 67, 131)], (f32, i8)),
    "resident rows": (softmax, [(300, 4096)], (f32, bf16)),
    "odd rows": (softmax, [(1201, 1001)], (f32,)),
    "short rows": (softmax, [(40_001, 10)], (f32,)),
    "long rows": (softmax, [(270, 40_004)], (f32,)),
    "two results": (add_norm, [(300, 768), (300, 768), (768,)], (f32, f16)),
    "columns": (standardize, [(700, 1000)], (f32, f64)),
    "short columns": (standardize, [(5, 100_000)], (f32,)),
    "middle axis": (lambda x: x.max(1), [(30, 257, 66)], (f32, i8, c64)),
    "everything": (lambda x: (x * x).sum(), [(3_000_001,)], (f32, i32)),
    "positions": (lambda x: (x.argmax(0), x.argmin(1)), [(513, 700)], (f32, i8)),
    "scan of rows": (lambda x: np.cumsum(x, 1), [(70, 1000)], (f32, i32)),
    "scan of long rows": (lambda x: np.cumsum(x * x, 1), [(270, 20_001)], (i32,)),
    "scan of columns": (lambda x: np.maximum.accumulate(x, 0), [(900, 333)], (f32,)),
    "scan of a vector": (lambda x: np.cumsum(x), [(2_200_000,)], (i32, f32)),
    "scan of an odd vector": (lambda x: np.cumsum(x), [(70_003,)], (f32,)),
    "product of few columns": (lambda x: x.T @ x, [(9001, 15)], (f32,)),
    "product of an odd depth": (np.matmul, [(72, 44), (44, 88)], (f32,)),
    "scan of a few rows": (lambda x: np.cumsum(x, 1), [(3, 70_001)], (f64, c64)),
    "matrix and vector": (lambda w, x: w @ x, [(700, 8192), (8192,)], (f32, bf16)),
    "vector and matrix": (lambda x, w: x @ w, [(900,), (900, 2000)], (f32,)),
    "product": (lambda a, b: a @ b, [(256, 192), (192, 512)], (f32, bf16, f64, i32, c64)),
    "product of transposes": (lambda a, b: a.T @ b.T, [(136, 200), (328, 136)], (f32, f16)),
    "odd product": (lambda a, b, c: np.maximum(a @ b + c, 0), [(131, 77), (77, 93), (93,)], (f32, bf16)),
    "many tiles": (lambda a, b: a @ b, [(2304, 72), (72, 2048)], (bf16,)),
    "relayed tiles": (lambda a, b, c: np.tanh(a @ b.T / 64 + c), [(2500, 200), (2000, 200), (2000,)], (bf16,)),
    "few rows": (lambda x, w: x @ w.T, [(16, 512), (640, 512)], (f32, bf16)),
    "batch of products": (lambda a, b: a @ b, [(3, 5, 70, 64), (5, 64, 40)], (f32, f16)),
    "unaligned product": (lambda a, b: a @ b, [(131, 203), (203, 141)], (f32, bf16)),
    "split product": (lambda a, b: a @ b.T + 1, [(1290, 1300), (1300, 1300)], (f32,)),
    "convolution": (convolve(padding=1), [(3, 40, 14, 14), (72, 40, 3, 3)], (f32, bf16)),
    "strided convolution": (convolve(padding=1, stride=2), [(2, 64, 17, 16), (32, 64, 3, 3)], (bf16,)),
    "dilated groups": (convolve(dilation=2, groups=2), [(2, 64, 12, 13), (64, 32, 3, 2)], (f16,)),
    "pooled convolution": (convolve(pooled=True, padding=1), [(3, 64, 15, 28), (72, 64, 3, 3)], (bf16,)),
    "windows in NumPy": (convolve(padding=1, stride=2).oracle, [(2, 64, 17, 16), (32, 64, 3, 3)], (bf16,)),
    "few channels": (convolve(padding=3, stride=2), [(2, 3, 30, 30), (64, 3, 7, 7)], (bf16,)),
    "rows of a cluster": (softmax, [(70, 70_000)], (f32,)),
    "lines of a cluster": (lambda x: x - x.mean((0, 2), keepdims=True), [(47, 3, 1597)], (f32,)),
    "long lines of a cluster": (lambda x: x / np.abs(x).max((0, 2), keepdims=True), [(11, 3, 7001)], (bf16,)),
    "many sums": (lambda x: tuple((x**power).sum(0) for power in range(1, 4)), [(9000, 16)], (f64,)),
    "columns of a cluster": (standardize, [(3000, 2200)], (f32,)),
    "two products": (gated, [(130, 128), (200, 128), (200, 128)], (f32, bf16)),
    "sibling products": (projections, [(70, 320), (88, 320), (88, 320), (320, 88)], (f16,)),
    "deep sibling products": (projections, [(24, 4100), (40, 4100), (40, 4100), (4100, 40)], (bf16,)),
}
CASES = [(name, np.dtype(dtype)) for name, (_, _, dtypes) in PROGRAMS.items() for dtype in dtypes]


def random_array(generator, shape, dtype):
    if dtype.kind == "i":
        return generator.integers(-100, 100, shape).astype(dtype)
    values = generator.standard_normal((2, *shape), f32)
    if dtype.itemsize == 2:
        values = np.round(values * 16) / 16  # So that a sum of two is exact, whether or not it is stored.
    return np.asarray(values[0] + 1j * values[1] if dtype.kind == "c" else values[0]).astype(dtype)


def as_tuple(results):
    return results if isinstance(results, tuple) else (results,)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("name", "dtype"), CASES, ids=[f"{name}-{dtype}" for name, dtype in CASES])
def test_schedule_gives_numpys_result(compiled_device, target, name, dtype):
    if target == "opencl-cpu" and compiled_device.startswith("cuda"):
        pytest.skip("a GPU takes minutes over what is meant for a few CPU threads")
    function, shapes, _ = PROGRAMS[name]
    generator = np.random.default_rng(0)
    arguments = [random_array(generator, shape, dtype) for shape in shapes]
    results, _ = run_scheduled(function, arguments, compiled_device, target)

    # The bound is a few times NumPy's own error in the working precision, and one rounding of the result.
    wide = {"i": dtype, "c": np.complex128}.get(dtype.kind, np.longdouble if dtype == f64 else f64)
    oracle = getattr(function, "oracle", function)
    working = f32 if dtype.type in (f16, bf16) else dtype
    exact, usual = (as_tuple(oracle(*(x.astype(each) for x in arguments))) for each in (wide, working))
    for result, expected, own in zip(as_tuple(results), exact, usual, strict=True):
        if np.asarray(expected).dtype.kind == "i":
            np.testing.assert_array_equal(result, expected)
        else:
            error = max(np.abs(own - expected).max(), 4 * np.finfo(working).eps * np.abs(expected).max())
            rounding = {f16: 2**-11, bf16: 2**-8}.get(dtype.type, 0)
            np.testing.assert_allclose(result.astype(wide), expected, rtol=rounding, atol=4 * error)
