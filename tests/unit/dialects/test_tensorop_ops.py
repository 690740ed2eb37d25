"""Each `tensorop` op, written by hand, against NumPy and PyTorch."""

import numpy as np
import pytest
from single_ops import (
    DTYPES,
    assert_matches,
    build_module,
    check_ops,
    get_array_type,
    lower_to_nodes,
    make_random_operand,
    run_module,
    to_compute_dtype,
)

from gaia.dialects.elements import BF16, BOOL, C64, F16, F32, F64, I8, I16, I32, I64, U8, U64, element_type, kind


def updated(base, where, value):
    result = base.copy()
    result[where] = value
    return result


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("zeros", np.zeros((2, 3), C64)),
        ("zeros", np.zeros((0, 3), F32)),
        ("ones", np.ones((3,), BOOL)),
        ("full -0.0", np.full((2, 1), -0.0, F16)),
        ("range [5, -2]", np.arange(5, -9, -2, I8)),
        ("range [0.5, 0.25]", np.arange(0.5, 3, 0.25, F32)),
        ("range [18446744073709551610, 1]", np.arange(2**64 - 6, 2**64 - 1, dtype=U64)),
        ("eye diagonal = -1", np.eye(3, 4, -1, F64)),
        ("dense [-inf, nan, -0.0, 0.0, 123456792.0]", np.array([-np.inf, np.nan, -0.0, 0, 123456792], F32)),
    ],
)
def test_constant(device, text, expected):
    check_ops(device, f"tensorop.constant {text} : {get_array_type(expected)}", [], expected, exact=True)


VIEWS = {
    "reshape %a : {}": lambda a: a.reshape(10, 1, 6),
    "transpose %a permutation = [2, 0, -2]": lambda a: a.transpose(2, 0, 1),
    "broadcast %a : {}": lambda a: np.broadcast_to(a, (2, 3, 4, 5)),
    "slice %a starts = [1, -1, 0] stops = [3, -9, 5] steps = [1, -2, 3]": lambda a: a[1:, ::-2, ::3],
    "slice %a starts = [1, 0, 0] stops = [1, 4, 5] steps = [1, 1, 1]": lambda a: a[1:1],
    "roll %a shifts = [1, 0, -7]": lambda a: np.roll(a, (1, -7), (0, 2)),
    "concat %a, %a axis = -2": lambda a: np.concatenate([a, a], 1),
}


@pytest.mark.parametrize("dtype", [BOOL, BF16, C64], ids=str)
@pytest.mark.parametrize("text", VIEWS)
def test_view(device, text, dtype):
    a = make_random_operand((3, 4, 5), dtype)
    check_ops(device, f"tensorop.{text.format(get_array_type(VIEWS[text](a)))}", [a], VIEWS[text](a), exact=True)


def test_split_has_empty_pieces(device):
    a = make_random_operand((2, 7))
    check_ops(device, "tensorop.split %a axis = 1 sizes = [2, 0, 5]", [a], *np.split(a, [2, 2], 1), exact=True)


def test_concat_of_many(device):
    arrays = [make_random_operand((2, size), I16) for size in (1, 0, 3)]
    check_ops(
        device, f"tensorop.concat {', '.join(['%a, %b, %c'] * 7)} axis = 1", arrays, np.concatenate(arrays * 7, 1)
    )


@pytest.mark.parametrize("shape", [(2, 3), (0, 3)])
def test_pad(device, shape):
    a, text = make_random_operand(shape), "tensorop.pad %a, %{} before = [1, 0] after = [2, 3]"
    check_ops(device, text.format("b"), [a, F32.type(7)], np.pad(a, [(1, 2), (0, 3)], constant_values=7), exact=True)
    zero = "%z = tensorop.constant zeros : tensor<f32>\n"
    check_ops(device, zero + text.format("z"), [a], np.pad(a, [(1, 2), (0, 3)]), exact=True)


@pytest.mark.parametrize(
    "where", [np.s_[1:2:1, 5:0:-2], np.s_[0:4:1, 6:-9:-2], np.s_[1:4:1, 1:7:1], np.s_[2:2:1, 0:7:1]], ids=str
)
def test_update(device, where):
    base = make_random_operand((4, 7))
    value = make_random_operand(base[where].shape, seed=1)
    bounds = " ".join(f"{name}s = {[getattr(part, name) for part in where]}" for name in ("start", "stop", "step"))
    check_ops(device, f"tensorop.update %a, %b {bounds}", [base, value], updated(base, where, value), exact=True)


def test_strided_and_place(device):
    flat, value = make_random_operand((12,)), make_random_operand((2, 3))
    windows = np.lib.stride_tricks.sliding_window_view(flat, 3)[1:]
    check_ops(device, f"tensorop.strided %a offset = 1 strides = [1, 1] : {get_array_type(windows)}", [flat], windows)
    expected = updated(flat, np.array([[4, 2, 0], [10, 8, 6]]), value)
    check_ops(device, "tensorop.place %a, %b offset = 4 strides = [6, -2]", [flat, value], expected)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_sum_in_every_type(device, dtype):
    a = make_random_operand((3, 37), dtype)
    expected = to_compute_dtype(a).sum(1)
    check_ops(
        device, "tensorop.reduce sum %a axes = [-1]", [a], expected.astype(dtype) if kind(dtype) == "f" else expected
    )


@pytest.mark.parametrize("dtype", [I16, F32, C64], ids=str)
@pytest.mark.parametrize("name", ["prod", "max", "min", "all", "any", "mean"])
def test_reductions(device, name, dtype):
    a = make_random_operand((3, 4, 2), dtype)
    check_ops(device, f"tensorop.reduce {name} %a axes = [2, 0]", [a], getattr(np, name)(a, (0, 2)))


@pytest.mark.parametrize("name", ["sum", "prod", "all", "any"])
@pytest.mark.parametrize("shape", [(2, 0), (0, 2), (2, 1)])
def test_reduction_of_few_elements(device, name, shape):
    a = np.full(shape, -0.0, F32)
    check_ops(device, f"tensorop.reduce {name} %a axes = [1]", [a], getattr(np, name)(a, 1), exact=True)


@pytest.mark.parametrize("name", ["max", "min", "argmax", "argmin"])
def test_extremes_keep_the_first_nan_or_tie(device, name):
    a = np.array([[0, np.nan, 9, np.nan], [1, 5, 5, 1], [-np.inf] * 4], F32)
    check_ops(device, f"tensorop.reduce {name} %a axes = [1]", [a], getattr(np, name)(a, 1), exact=True)
    check_ops(device, f"tensorop.reduce_all {name} %a", [a[1:]], getattr(np, name)(a[1:]), exact=True)


def test_halves_accumulate_in_f32(device):
    ones = np.ones(4096, F16)
    check_ops(device, "tensorop.dot %a, %a", [ones], F16.type(4096), exact=True)
    check_ops(device, "tensorop.reduce_all sum %a", [ones], F16.type(4096), exact=True)


SCANS = {
    "sum": lambda a: np.cumsum(a, 0),
    "prod": lambda a: np.cumprod(a, 0),
    "max": lambda a: np.maximum.accumulate(a, 0),
    "any": lambda a: np.logical_or.accumulate(a, 0),
    "mean": lambda a: np.stack([a[: stop + 1].mean(0) for stop in range(len(a))]),
    "argmin": lambda a: np.stack([a[: stop + 1].argmin(0) for stop in range(len(a))]),
}


@pytest.mark.parametrize("dtype", [I8, F32, C64], ids=str)
@pytest.mark.parametrize("name", SCANS)
def test_scan(device, name, dtype):
    a = make_random_operand((11, 3), dtype)
    check_ops(device, f"tensorop.scan {name} %a axis = 0", [a], SCANS[name](a))


def test_map_and_zip(device):
    a, b = make_random_operand((2, 3)), make_random_operand((3,), I32)
    lines = """
    %m = tensorop.map %a (%x: f32) {
      %two = tensorop.literal 2.0 : f32
      %y = tensorop.scalar mul %x, %two
      tensorop.yield %y
    }
    tensorop.zip_with %m, %b (%x: f32, %n: i32) {
      %y = tensorop.scalar cast %n : f32
      %z = tensorop.scalar lt %x, %y
      tensorop.yield %z
    }"""
    check_ops(device, lines, [a, b], a * 2 < b)


@pytest.mark.parametrize("length", [0, 1, 9])
@pytest.mark.parametrize(("operator", "ufunc"), [("sub", np.subtract), ("add", np.add), ("max", np.maximum)])
def test_fold(device, operator, ufunc, length):
    start, a = make_random_operand((3,), I8), make_random_operand((length, 3), I8)
    lines = f"tensorop.fold %a, %b (%s: i8, %x: i8) {{ %t = tensorop.scalar {operator} %s, %x \n tensorop.yield %t }}"
    check_ops(device, lines, [start, a], ufunc.reduce(np.concatenate([start[None], a]), 0, I8))


@pytest.mark.parametrize(
    ("op", "left", "right", "dtype"),
    [
        *(("matmul", (5, 7), (7, 3), dtype) for dtype in (BOOL, U8, I64, BF16, F32, F64, C64)),
        ("matmul", (2, 0), (0, 2), F32),
        ("matmul", (4, 1), (1, 3), F32),
        ("matmul", (5, 7), (7,), F16),
        ("matmul", (7,), (7, 2), F32),
        ("batch_matmul", (2, 1, 3, 4), (5, 4, 2), F32),
        ("dot", (9,), (9,), C64),
    ],
    ids=str,
)
def test_matmul(device, op, left, right, dtype):
    a, b = make_random_operand(left, dtype), make_random_operand(right, dtype, 1)
    check_ops(
        device, f"tensorop.{op} %a, %b", [a, b], np.asarray(to_compute_dtype(a) @ to_compute_dtype(b)).astype(dtype)
    )


def test_outer(device):
    a, b = make_random_operand((2, 3)), make_random_operand((4,))
    check_ops(device, "tensorop.outer %a, %b", [a, b], np.outer(a, b))


@pytest.mark.parametrize(
    ("image", "weight", "padding", "strides", "dilations", "groups"),
    [
        ((2, 3, 9), (4, 3, 3), [2, 0], [2], [2], 1),
        ((2, 3, 6, 7), (4, 3, 3, 2), [1, 1, 0, 0], [2, 1], [1, 1], 1),
        ((1, 4, 6, 7), (6, 2, 3, 2), [1, 0, 2, 1], [1, 2], [2, 1], 2),
        ((1, 3, 4, 4, 3), (3, 1, 2, 3, 1), [0, 1, 1, 1, 0, 0], [1, 1, 1], [1, 1, 1], 3),
    ],
)
def test_conv(device, image, weight, padding, strides, dilations, groups):
    torch = pytest.importorskip("torch")
    a, b = make_random_operand(image), make_random_operand(weight)
    padded = np.pad(a, [(0, 0), (0, 0), *zip(padding[::2], padding[1::2], strict=True)])
    convolve = getattr(torch.nn.functional, f"conv{len(strides)}d")
    expected = convolve(torch.from_numpy(padded), torch.from_numpy(b), None, strides, 0, dilations, groups)
    lines = f"tensorop.conv %a, %b {padding = } {strides = } {dilations = } {groups = }"
    check_ops(device, lines, [a, b], expected.numpy())


@pytest.mark.parametrize("dtype", [I8, I64, U8, U64], ids=str)
def test_gather(device, dtype):
    a, indices = make_random_operand((2, 300, 3)), make_random_operand((4, 2), dtype)
    check_ops(device, "tensorop.gather %a, %b axis = 1", [a, indices], np.take(a, indices.astype(I64), 1), exact=True)
    check_ops(device, "tensorop.wrap_index %a size = 300", [indices], indices.astype(I64) % 300)


@pytest.mark.parametrize(
    ("op", "size", "index"),
    [
        ("gather %a, %b", 0, 0),
        *(
            (op, size, index)
            for op in ("gather %a, %b", "scatter set %a, %b, %c", "scatter mul %a, %b, %c")
            for size, index in ((3, 3), (3, -4), (3, 2**32), (1, 1))
        ),
    ],
)
def test_index_out_of_range_raises(device, op, size, index):
    arrays = make_random_operand((size,)), np.array([0, index]), make_random_operand((2,))
    module = build_module(f"tensorop.{op} axis = 0", *arrays)
    for each in (module, lower_to_nodes(module)):
        with pytest.raises(IndexError, match=f"out of bounds for an axis of size {size}"):
            run_module(device, each, *arrays)


SCATTERS = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


@pytest.mark.parametrize("dtype", [BOOL, I8, I64, F16, F32, C64], ids=str)
@pytest.mark.parametrize("mode", SCATTERS)
def test_scatter_combines_duplicates(device, mode, dtype):
    base, indices, updates = (
        make_random_operand((2, 10), dtype),
        make_random_operand((3, 4), I32),
        make_random_operand((2, 3, 4), dtype),
    )
    expected = to_compute_dtype(base)
    SCATTERS[mode].at(expected, (slice(None), indices), to_compute_dtype(updates))
    check_ops(device, f"tensorop.scatter {mode} %a, %b, %c axis = 1", [base, indices, updates], expected.astype(dtype))


@pytest.mark.parametrize("count", [0, 1, 12, 100])
def test_last_duplicate_is_set(device, count):
    base, indices, updates = (
        make_random_operand((11, 2)),
        make_random_operand((count,), I64),
        make_random_operand((count, 2)),
    )
    expected = updated(base, indices, updates)
    check_ops(device, "tensorop.scatter set %a, %b, %c axis = 0", [base, indices, updates], expected, exact=True)


def test_deterministic_scatter_has_no_combining_store(device):
    arrays = base, indices, updates = (
        make_random_operand((10,)),
        make_random_operand((70,), I32),
        make_random_operand((70,)),
    )
    module = lower_to_nodes(build_module("tensorop.scatter add %a, %b, %c axis = 0", *arrays), deterministic=True)
    assert "combiner" not in str(module)
    expected = base.copy()
    np.add.at(expected, indices, updates)
    assert_matches(run_module(device, module, *arrays)[0], expected)


@pytest.mark.parametrize(
    ("length", "dtype"), [(1, F32), (7, BOOL), (33, U64), (64, BF16), (201, F32), (70, F64)], ids=str
)
def test_argsort_is_stable_with_nan_last(device, length, dtype):
    a = make_random_operand((length, 2), I8).astype(dtype)
    if kind(dtype) == "f":
        a[::5, 0] = np.resize([np.nan, -0.0, -np.inf, -np.nan, 0.0, np.inf], len(a[::5]))
    check_ops(device, "tensorop.argsort %a axis = 0", [a], np.argsort(to_compute_dtype(a), 0, kind="stable"))
    if kind(dtype) == "f":
        a[a == 0] = 0
    check_ops(device, "tensorop.sort %a axis = 0", [a], np.sort(to_compute_dtype(a), 0).astype(dtype))


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("length", [0, 1, 8, 13])
def test_searchsorted(device, side, length):
    table = np.sort(np.resize(np.array([1, np.nan, 0, 3, 3, -2, np.inf], F32), length))
    values = np.array([-5, -0.0, 1, 2, 3, np.inf, np.nan], F32)
    check_ops(device, f"tensorop.searchsorted {side} %a, %b", [table, values], np.searchsorted(table, values, side))


@pytest.mark.parametrize(("dtype", "exponent"), [(F32, 2), (F32, 3), (F32, 7), (C64, 2), (I32, 21), (I32, 0)], ids=str)
def test_constant_power(device, dtype, exponent):
    a, literal = make_random_operand((6,), dtype), f"({exponent}, 0)" if dtype == C64 else exponent
    lines = f"%n = tensorop.constant full {literal} : tensor<{element_type(dtype)}>\ntensorop.binary pow %a, %n"
    check_ops(device, lines, [a], a**exponent)


def test_negative_integer_power_raises(device):
    arrays = np.array([2, 2]), np.array([1, -1])
    module = build_module("tensorop.binary pow %a, %b", *arrays)
    for each in (module, lower_to_nodes(module)):
        with pytest.raises(ValueError, match=r"^(<ir>:\d+: )?an integer cannot be raised to a negative power"):
            run_module(device, each, *arrays)
