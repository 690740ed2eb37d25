"""The CPU schedules at sizes that leave edges and tails, for both widths of registers; and the memory of results."""

import gc
import os
import random

import numpy as np
import pytest
import scipy.signal
import scipy.special
from against_numpy import BF16, assert_matches, check_against_numpy, make_random_array
from quantized_blocks import F16_FIELD_OFFSETS, make_random_blocks

import gaia
from gaia import ops

TARGETS = ("opencl-cpu", "opencl-cpu-256")
f16, f32, f64, i32, i8, c64 = np.float16, np.float32, np.float64, np.int32, np.int8, np.complex64


@pytest.fixture
def cpu(compiled_device):
    from gaia.runtime.discovery import get_device

    if get_device(compiled_device).target not in TARGETS:
        pytest.skip("the device is not a CPU")
    return compiled_device


def softmax(x, axis=-1):
    e = np.exp(x - x.max(axis, keepdims=True))
    return e / e.sum(axis, keepdims=True)


def windowed_attention(q, k, v):
    distance = np.arange(q.shape[-2])[:, None] * k.shape[-2] // q.shape[-2] - np.arange(k.shape[-2])
    near = np.arange(q.shape[-2])[:, None] - np.arange(k.shape[-2]) > -60
    return softmax(np.where(near & (distance < 70), q @ k.swapaxes(-1, -2) / 4, -np.inf)) @ v


def added_rows(x, rows):
    total = np.zeros_like(x)
    np.add.at(total, rows.astype(i32) * 3 % len(x), x)
    return total


def largest_in_bins(x):
    bins = np.full(7, -np.inf, x.dtype)
    np.maximum.at(bins, (abs(x) * 50).astype(i32) % 7, x)
    return bins


# A shape is spelled in a, b and c, which are drawn for each case.
PROGRAMS = {
    "rolls": (lambda x: np.roll(x, 3, 1) + np.roll(x, -1, 0), lambda a, b, c: [(a, b)], (f32, i8)),
    "pads": (lambda x: np.pad(x, (2, 19)) + np.pad(x, (19, 2), "edge"), lambda a, b, c: [(a, b)], (f32, f64)),
    "triangle": (lambda x: np.tril(x[:, ::-1], 2), lambda a, b, c: [(a, b)], (f32, BF16)),
    "joined": (lambda x, y: np.concatenate([x, y > 0, x], 1), lambda a, b, c: [(c, a), (c, b)], (f32,)),
    "short last axis": (lambda x, y: x * y, lambda a, b, c: [(a * b, 3), (3,)], (f32, c64)),
    "turned": (lambda x, y: x.swapaxes(1, 2) + y, lambda a, b, c: [(2, a, b), (b, a)], (f32, f64, i8)),
    "rows": (softmax, lambda a, b, c: [(a, b * c)], (f32, f64)),
    "short rows": (softmax, lambda a, b, c: [(a * b, c % 30 + 2)], (f32,)),
    "strips": (lambda x: (x - x.mean(0)) / x.std(0), lambda a, b, c: [(a + 300, b * 3 + 300)], (f32,)),
    "running strips": (lambda x: (x.cumsum(0), x.argmin(0)), lambda a, b, c: [(a + 300, b * 3 + 300)], (i32,)),
    "running rows": (lambda x: x.reshape(len(x), -1).cumsum(1), lambda a, b, c: [(c, a, b)], (i32,)),
    "two short axes": (lambda x: x.max((0, 2)), lambda a, b, c: [(a, b, 3)], (f32,)),
    "rotated points": (lambda x, y: x @ y, lambda a, b, c: [(a * b, 3), (3, 3)], (f32,)),
    "product": (lambda x, y: x @ y + 1, lambda a, b, c: [(a * 3, c * 7), (c * 7, b * 2)], (f32, f64, i32)),
    "prefetched": (lambda x, y: x @ y.T, lambda a, b, c: [(a + 700, c + 380), (b + 700, c + 380)], (f32,)),
    "few rows": (lambda x, y: x @ y, lambda a, b, c: [(c % 40 + 2, a + 300), (a + 300, b + 300)], (f32, f64, f16)),
    "few vectors": (lambda x, y: x @ y.T, lambda a, b, c: [(c % 3 + 2, a + 600), (b + 500, a + 600)], (f32,)),
    "turned product": (lambda x, y: (abs(x).T @ y.T).T, lambda a, b, c: [(c * 7, a), (b, c * 7)], (f32, f64)),
    "many axes": (lambda x, y: np.einsum("aicj,jbi->bac", x, y), lambda a, b, c: [(3, 5, a, c), (c, b, 5)], (f32,)),
    "attention": (windowed_attention, lambda a, b, c: [(2, a + 16, c), (2, b + 16, c), (2, b + 16, 21)], (f32, f64)),
    "transforms": (lambda x: np.fft.ifft(np.fft.fft(x) * x[0]), lambda a, b, c: [(a + 64, 16 * (8 + c % 3))], (c64,)),
    "owned columns": (added_rows, lambda a, b, c: [(a * 20, b), (a * 20,)], (f32, i32)),
    "private bins": (largest_in_bins, lambda a, b, c: [(a * b + 100_000,)], (f32,)),
}  # fmt: skip
CASES = [(name, np.dtype(dtype)) for name, (_, _, dtypes) in PROGRAMS.items() for dtype in dtypes]


def check_drawn(device, name, dtype, seed):
    function, shapes, _ = PROGRAMS[name]
    draw = random.Random(f"{name} {dtype} {seed}")
    sizes = [draw.choice([draw.randint(2, most), draw.randint(2, 20), most // 32 * 16]) for most in (200, 200, 70)]
    arguments = [make_random_array(shape, dtype, number) for number, shape in enumerate(shapes(*sizes))]
    program = gaia.jit(function).lower(*arguments, target=(target := draw.choice(TARGETS))).ir("domain")
    assert_matches(gaia.compile(program, device, target=target)(*arguments), function(*arguments), roundings=64)


@pytest.mark.parametrize(("name", "dtype"), CASES, ids=[f"{name}-{dtype}" for name, dtype in CASES])
@pytest.mark.sampled(one_in=2, each=["name"])
def test_schedule_gives_numpys_result(cpu, name, dtype):
    check_drawn(cpu, name, dtype, seed=0)


@pytest.mark.parametrize(("channels", "groups", "width"), [(10, 1, 21), (12, 12, 37)])
def test_convolution_gives_scipys_result(cpu, channels, groups, width):
    x, weight = make_random_array((2, channels, 9, width)), make_random_array((24, channels // groups, 3, 3), seed=1)
    result = gaia.jit(lambda x, weight: ops.conv2d(x, weight, padding=1, groups=groups), device=cpu)(x, weight)
    padded = np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)]).reshape(2, groups, channels // groups, 11, -1)
    planes = [scipy.signal.correlate(padded[:, n * groups // 24], weight[n, None], "valid") for n in range(24)]
    assert_matches(result, np.concatenate(planes, 1))


@pytest.mark.parametrize("leading", [(), (2, 2), (7, 19)], ids=str)
@pytest.mark.parametrize("scheme", F16_FIELD_OFFSETS)
@pytest.mark.sampled(one_in=8, each=["leading"])
def test_quantised_product_gives_ggufs_result(cpu, scheme, leading):
    blocks, weights = make_random_blocks(scheme, 41, 512 if scheme.endswith("k") else 160)
    w, x = (
        gaia.QuantizedArray.from_blocks(blocks, scheme, "interpreter"),
        make_random_array((*leading, weights.shape[1])),
    )
    target = TARGETS[scheme.endswith("1")]
    program = gaia.jit(lambda w, x: x @ w.T).lower(w, x, target=target).ir("domain")
    found = gaia.compile(program, cpu, target=target)(np.asarray(w.words), x)
    np.testing.assert_allclose(found, x @ weights.T.astype(f64), rtol=0, atol=3e-6)


@pytest.mark.parametrize(("shape", "axis"), [((3, 67, 2), 1), ((70, 1001), 1), ((40_003, 2), 0)], ids=str)
@pytest.mark.parametrize("dtype", [f32, f64, f16, i8, np.int16, np.uint32, np.int64, bool])
@pytest.mark.sampled(one_in=4, each=["shape"])
def test_sort_by_digits_is_numpys_stable_sort(cpu, dtype, shape, axis):
    generator = np.random.default_rng(0)
    pool = generator.integers(0, 2 if dtype is bool else 256, (500, np.dtype(dtype).itemsize), np.uint8).view(dtype)
    x = generator.choice(np.append(pool, np.array([0, -0.0]).astype(dtype)), shape)
    found = gaia.jit(lambda x: np.argsort(x, axis, stable=True), device=cpu)(x)
    np.testing.assert_array_equal(found, np.argsort(x, axis, stable=True))


@pytest.mark.parametrize(("shape", "axis"), [((5, 9), 1), ((3, 67, 2), 1), ((70, 1001), 1), ((140_003, 2), 0)], ids=str)
@pytest.mark.parametrize("dtype", [f32, f64, f16, i8, np.uint32, np.uint64, bool])
@pytest.mark.sampled(one_in=7, each=["shape"])
def test_sort_by_a_network_keeps_every_value(cpu, dtype, shape, axis):
    generator = np.random.default_rng(0)
    pool = generator.integers(0, 2 if dtype is bool else 256, (5000, np.dtype(dtype).itemsize), np.uint8).view(dtype)
    x = generator.choice(np.append(pool, np.array([0, -0.0] * 500).astype(dtype)), shape)
    found = gaia.jit(lambda x: np.sort(x, axis), device=cpu)(x)
    np.testing.assert_array_equal(found, np.sort(x, axis, stable=True))
    assert np.signbit(found[found == 0]).sum() == np.signbit(x[x == 0]).sum()


@pytest.mark.parametrize("shape", [(4, 333), (4, 300_007)], ids=str)
def test_first_of_equal_extremes_wins(cpu, shape):
    x = np.random.default_rng(0).integers(-3, 3, shape).astype(f32)
    x[0], x[1, [200, -1]], x[2, :-1] = -np.inf, np.nan, -np.inf
    found = gaia.jit(lambda x: (x.argmax(1), x[:, ::-1].argmin(1)), device=cpu)(x)
    np.testing.assert_array_equal(found, (x.argmax(1), x[:, ::-1].argmin(1)))


def test_lanes_that_meet_in_a_scatter_merge_in_order(cpu):
    def program(x, places, values):
        np.add.at(x, (places, places % 3), values)
        return x

    x, places, values = (
        make_random_array((70_000, 3)),
        np.random.default_rng(0).integers(-9, 9, 1001),
        make_random_array(1001),
    )
    np.testing.assert_array_equal(gaia.jit(program, device=cpu)(x.copy(), places, values), program(x, places, values))


def test_long_chain_of_choices_compiles(cpu):
    """Each value is chosen from two that were chosen before, so there are 2 ** 60 paths back through them."""

    def program(x, y):
        for _ in range(60):
            x, y = np.where(x & 1 == 0, x, y), np.where(x & 2 == 0, y, x)
        return x, y

    x, y = np.random.default_rng(0).integers(0, 100, (2, 40), i32)
    np.testing.assert_array_equal(gaia.jit(program, device=cpu)(x, y), program(x, y))


def test_batch_goes_on_after_workers_have_stopped_waiting(cpu):
    """The scatter is one long group, and the loop has more launches than a batch holds."""

    def program(x, places):
        np.add.at(x, places, 1)
        return ops.fori_loop(0, 700, lambda step, y: y[::-1] + step, x[: 1 << 18] * 2)

    places = np.random.default_rng(0).integers(0, 1 << 20, 1 << 22)
    expected = np.bincount(places, minlength=1 << 20)[: 1 << 18] * 2 + sum(range(700))
    np.testing.assert_array_equal(gaia.jit(program, device=cpu)(np.zeros(1 << 20, i32), places), expected)


@pytest.mark.parametrize("skipped", [0, 4])
def test_result_past_the_caches_may_start_anywhere_in_a_line(cpu, skipped):
    def fill(out, x):
        out[:] = x[:, None] + x

    x, memory = make_random_array(2048), np.zeros(2048**2 + 64, f32)
    out = memory[-memory.ctypes.data % 64 // 4 + skipped :][: 2048**2].reshape(2048, 2048)
    function = gaia.jit(fill, device=cpu)
    assert "streaming" in function.lower(out, x).ir("kernel")
    function(out, x)
    np.testing.assert_array_equal(out, x[:, None] + x)
    assert np.count_nonzero(memory) == np.count_nonzero(out)


@pytest.mark.parametrize("axis", [0, 1])
def test_long_sum_stays_exact_to_a_few_roundings(cpu, axis):
    x = np.moveaxis(np.full((40_000, 130), 0.1, f32), 0, axis).copy()
    np.moveaxis(x, axis, 0)[7, :2] = np.inf, np.nan
    assert_matches(gaia.jit(lambda x: x.sum(axis), device=cpu)(x), x.sum(axis, f64).astype(f32), roundings=4)


@pytest.mark.parametrize("dtype", [f32, f64])
def test_lane_does_not_depend_on_its_neighbours(cpu, dtype):
    limits, generator = np.finfo(dtype), np.random.default_rng(0)
    special = np.array([0, -0.0, 1, -3, np.inf, np.nan, limits.tiny, limits.max, limits.smallest_subnormal], dtype)
    pool = np.concatenate(
        [np.frombuffer(generator.bytes(8000), dtype), make_random_array(1000, dtype), special.repeat(30)]
    )
    x, y = (
        np.concatenate([generator.permutation(pool), make_random_array(320, dtype, seed) * 99**seed]) for seed in (1, 0)
    )

    def functions(x, y):
        return np.fmod(x, y), np.sin(x), np.cos(x), np.tan(x), np.exp(x), np.log(x), x**y

    with np.errstate(all="ignore"):
        expected = [each.astype(dtype) for each in functions(x.astype(f64), y.astype(f64))]
    results = gaia.jit(functions, device=cpu)(x, y)
    np.testing.assert_array_equal(results[0], expected[0])
    for result, exact in zip(results, expected, strict=True):
        np.testing.assert_allclose(result, exact, rtol=4 * limits.eps, atol=2 * limits.smallest_subnormal)


def test_erf_is_within_two_roundings(cpu):
    x = np.arange(0, 1 << 32, 4099).astype(np.uint32).view(f32)
    x = np.append(x[~np.isnan(x)], f32([-0.0, np.inf, -np.inf, np.nan]))
    found, exact = gaia.jit(lambda x: scipy.special.erf(x), device=cpu)(x), scipy.special.erf(x.astype(f64))
    assert (abs(found - exact) <= 2 * np.spacing(abs(exact).astype(f32)))[:-1].all()
    assert [str(each) for each in found[-4:]] == ["-0.0", "1.0", "-1.0", "nan"]


def test_shifted_vector_at_the_ends_of_a_buffer(cpu):
    check_against_numpy(
        cpu, lambda x, k: np.convolve(x, k, "same"), make_random_array(300), make_random_array(90, seed=1)
    )


def test_long_calls_leave_the_threads_affinity_as_it_was(cpu):
    if not hasattr(os, "sched_getaffinity"):
        pytest.skip("the system has no affinities")
    function, x, allowed = gaia.jit(lambda x: x + 1, device=cpu), np.zeros(1 << 22, f32), os.sched_getaffinity(0)
    for _ in range(3):
        os.sched_setaffinity(0, [max(allowed)])
        os.sched_setaffinity(0, allowed)
        assert function(x).min() == 1
        assert os.sched_getaffinity(0) == allowed


def test_view_keeps_its_result_from_being_reused(cpu):
    function, x = gaia.jit(lambda x, step: x + step, device=cpu), np.zeros(1 << 16, f32)
    first = function(x, 1.0)
    address, view = first.ctypes.data, memoryview(first[5:].view(np.uint32)[::2])
    del first
    gc.collect()
    second = function(x, 2.0)
    assert second.ctypes.data != address
    np.testing.assert_array_equal(np.asarray(view).view(f32), 1)
    del view
    third = function(x, 3.0)
    assert third.ctypes.data == address
    np.testing.assert_array_equal([second.min(), second.max(), third.min(), third.max()], [2, 2, 3, 3])


def test_discrete_device_allocates_from_its_arena(cpu, monkeypatch):
    """Kernels, copies and the host's reads all meet buffers that start part of the way in, and that loops swap."""
    from gaia.runtime.discovery import get_device
    from gaia.runtime.opencl.device import OpenCLDevice

    (apart := OpenCLDevice(get_device(cpu).device, "apart")).shares_host_memory = False
    monkeypatch.setattr("gaia.compiler.choose_device", lambda *_: apart)

    def step(state):
        return np.roll(state[1], 1) + state[0].sum().astype(np.int8), state[0][::-1] * 2

    def program(x):
        return gaia.ops.while_loop(lambda state: state[0].max() < 9000, step, (x, np.cumsum(x)))

    lowered = gaia.jit(program).lower(x := np.arange(50.0), target="opencl-gpu")
    assert "memref.view" in lowered.ir()
    assert_matches(gaia.compile(lowered.ir())(x), program(x))


def test_device_with_its_own_memory_reuses_only_dropped_results(cpu, monkeypatch):
    from gaia.runtime.discovery import get_device
    from gaia.runtime.opencl.device import OpenCLDevice

    (apart := OpenCLDevice(get_device(cpu).device, "apart")).shares_host_memory = False
    first, second = (apart.upload_array(np.full(1000, each, f32)) for each in (1, 2))
    dropped = first.int_ptr
    del first
    third = apart.upload_array(np.full(1000, 3, f32))
    assert third.int_ptr == dropped != second.int_ptr
    assert [apart.download_array(each, (1000,), np.dtype(f32)).mean() for each in (second, third)] == [2, 3]
    monkeypatch.setattr(apart, "_max_idle_bytes", 5000)
    del second, third
    assert apart.allocate_pooled(64).size >= 64
    assert apart._pool.managed_bytes < 1000
