"""Kinds of fault that users have met in other tensor compilers, each as one small input with its right result."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gaia
from gaia import ops
from gaia.dialects.parsing import parse_module, print_module

nan, inf = np.nan, np.inf
INT32_MIN = -(2**31)
K = 2


def f32(*values):
    return np.array(values, np.float32)


@pytest.fixture
def run(device):
    return lambda function, *arguments: gaia.jit(function, device=device)(*arguments)


@pytest.fixture
def cupy(device):
    if not device.startswith("cuda"):
        pytest.skip("needs a CUDA device")
    return pytest.importorskip("cupy")


def test_offsets_past_32_bits(run, cupy):
    table = cupy.zeros((262144, 8960), np.uint8)
    table[-1] = 7
    assert_array_equal(run(lambda table, row: table[row], table, cupy.asarray([262143])).get(), np.full((1, 8960), 7))


def test_unaligned_vector_load(run):
    x = np.arange(9, dtype=np.float16)
    assert_array_equal(run(lambda x: x[1:] + 1, x), np.arange(2, 10))
    assert_array_equal(run(lambda x: x + 1, x[1:]), np.arange(2, 10))


def test_unaligned_vector_load_of_a_device_array(run, cupy):
    assert_array_equal(run(lambda x: x + 1, cupy.arange(9, dtype=np.float16)[1:]).get(), np.arange(2, 10))


def test_strides(run):
    x = np.arange(6, dtype=np.float32).reshape(2, 3)
    assert run(np.sum, np.broadcast_to(f32(1), 1000)) == 1000
    assert_array_equal(run(lambda x: x.copy(), x.T), x.T)


def test_empty_tensors(run):
    assert_array_equal(run(np.matmul, np.zeros((2, 0), np.float32), np.zeros((0, 2), np.float32)), np.zeros((2, 2)))
    assert run(lambda x: np.argmin(x, 1), np.zeros((0, 3), np.float32)).shape == (0,)


def test_index_range(device):
    take = gaia.jit(np.take, device=device)
    assert_array_equal(take(f32(10, 20, 30), np.array([-1, 0])), [30, 10])
    for bad in (3, -4):
        with pytest.raises(IndexError):
            take(f32(10, 20, 30), np.array([bad, 0]))
    assert_array_equal(take(f32(10, 20, 30), np.array([1, 1])), [20, 20])


def test_duplicate_scatter_indices(run):
    total, product = f32(0, 0), np.array([5], np.int32)
    run(lambda *arguments: np.add.at(*arguments), total, np.array([0, 0, 1]), f32(1, 2, 4))
    run(lambda *arguments: np.multiply.at(*arguments), product, np.array([0]), np.array([4], np.int32))
    assert (total.tolist(), product.tolist()) == ([3, 4], [20])


def test_write_fused_with_a_shifted_read(run):
    def add_reverse(x):
        x += x[::-1]

    x = np.arange(2**20, dtype=np.float32)
    run(add_reverse, x)
    assert (x == 1048575).all()


def test_grid_limit(run):
    x = np.ones((70000, 2, 2), np.float32)
    assert_array_equal(run(np.matmul, x, x.copy()), 2 * x)


def test_kernel_takes_many_arguments(run):
    assert_array_equal(run(lambda *xs: sum(xs), *(f32(1) for _ in range(300))), [300])


def test_nan_is_not_dropped(run):
    assert_array_equal(run(np.maximum, f32(nan, 2), f32(2, nan)), [nan, nan])
    assert run(np.argmax, f32(0, nan, 9)) == run(np.argmax, f32(1, 5, 5)) == 1


def test_integer_division(run):
    quotient, remainder = run(divmod, np.array([-7, 7, 5, INT32_MIN], np.int32), np.array([2, -2, 0, -1], np.int32))
    assert (quotient.tolist(), remainder.tolist()) == ([-4, -4, 0, INT32_MIN], [1, -1, 0, 0])


def test_folding_is_sound(run):
    assert_array_equal(run(lambda x: (x * 0, x - x), f32(inf)), [[nan], [nan]])


def test_cast_is_kept(run):
    assert_array_equal(run(lambda x: x.astype(np.float16).astype(np.float32), f32(1.0001, 70000)), [1, inf])


def test_python_float_does_not_promote(run):
    assert run(lambda x, a: x * a, f32(1), 2.5).dtype == np.float32


def test_subnormals(run):
    assert run(lambda x: x / 2, f32(2.0**-126)) == np.float32(5.877472e-39)


def plain_softmax(x):
    e = np.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


softmaxes = pytest.mark.parametrize("softmax", [plain_softmax, ops.softmax], ids=["numpy", "op"])


@softmaxes
def test_fully_masked_row(run, softmax):
    assert_array_equal(run(softmax, f32(-inf, -inf)), [nan, nan])


def test_fully_masked_row_in_attention(run):
    x, mask = np.ones((2, 4), np.float32), np.array([[False, False], [True, False]])
    assert_array_equal(run(lambda x, mask: ops.attention(x, x, x, mask=mask), x, mask), [[0] * 4, [1] * 4])


@softmaxes
def test_softmax_on_a_masked_prefix(run, softmax):
    assert_array_equal(run(softmax, f32(*[-inf] * 4096, 0, 0)), [0] * 4096 + [0.5, 0.5])


@softmaxes
def test_recomputed_value_is_contracted_alike(run, softmax):
    assert_array_equal(run(lambda x: softmax(x * 0.3), f32(3e10, 0)), [1, 0])


def test_variance_does_not_cancel(run):
    normalized = run(lambda x: (x - x.mean()) / np.sqrt(x.var() + 1e-5), 40000 + f32(0, 1, 2, 3))
    assert_allclose(normalized, [-1.34164, -0.44721, 0.44721, 1.34164], atol=1e-5)


def test_tanh_saturates(run):
    assert_array_equal(run(np.tanh, f32(100, -100)), [1, -1])


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_half_accumulator(run, dtype):
    assert list(map(float, run(lambda x: (x.dot(x), x.sum(), x.mean()), np.ones(4096, dtype)))) == [4096, 4096, 1]


def test_matmul_never_uses_tf32(run):
    assert (run(np.matmul, np.full((64, 64), 2049, np.float32), np.eye(64, dtype=np.float32)) == 2049).all()


def test_long_odd_fft(run):
    impulse = np.zeros(100003, np.complex64)
    impulse[1] = 1
    assert_allclose(run(np.fft.fft, impulse), np.exp(-2j * np.pi * np.arange(100003) / 100003), atol=5e-6)


def test_max_pool_does_not_pad_with_zero(run):
    pooled = run(lambda x: ops.max_pool2d(x, (1, 3), 1, (0, 1)), f32(-1, -2, -3).reshape(1, 1, 1, 3))
    assert_array_equal(pooled.ravel(), [-1, -1, -2])


def test_rope_at_a_large_position(run):
    assert_allclose(run(ops.rope, f32(1, 0), np.int32(131071)), [-0.8179835, -0.5752417], atol=1e-6)


def test_rope_pairing(run):
    rotated = run(lambda x, at: [ops.rope(x, at, mode=mode) for mode in (0, 1)], f32(1, 0, 0, 0), np.int32(1))
    assert_allclose(rotated, [[0.5403, 0.8415, 0, 0], [0.5403, 0, 0.8415, 0]], atol=1e-4)


def test_quantised_row_is_not_read_past_its_end(run):
    block = [*np.float16([1]).view(np.uint8), *[0x99] * 16]
    memory = np.array(block * 3 + [0xFF] * 74, np.uint8)
    assert run(lambda w, x: ops.gemv(w, x, "q4_0"), memory[None, :54], np.ones(96, np.float32)) == [96]


def test_quantised_product_does_not_overflow_half(run):
    scales = [1] * 4 + [0] * 4 + [1] * 4
    row = np.array([[*np.float16([1, 0]).view(np.uint8), *scales, *[0x11] * 128]], np.uint8)
    assert_allclose(run(lambda w, x: ops.gemv(w, x, "q4_k"), row, np.full(256, 3000, np.float32)), [768000], 1e-3)


def test_later_call_leaves_a_result_alone(device):
    f = gaia.jit(lambda x: x + 1, device=device)
    for place in (lambda x: x, lambda x: gaia.to_device(x, device)):
        results = [f(place(f32(value))) for value in range(1, 6)]
        assert [np.asarray(result).item() for result in results] == [2, 3, 4, 5, 6]


def test_input_filled_on_another_stream(run, cupy):
    f, x = gaia.jit(lambda x: x + 1), cupy.zeros(1 << 26, np.float32)
    f(x)
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True):
        for _ in range(20):
            x += 1
        assert bool((f(x) == 21).all())


def test_changed_global(device, monkeypatch):
    f = gaia.jit(lambda x: x * K, device=device)
    assert f(f32(1)) == 2
    monkeypatch.setitem(globals(), "K", 3)
    assert f(f32(1)) == 3


def test_names_that_are_keywords(run):
    def double(kernel, half, max):
        return kernel * half + max

    assert run(double, f32(2), f32(3), 4.0) == 10


def test_constants_survive_text(device):
    values = f32(-inf, nan, -0.0, 0.0, 123456792.0)
    text = (
        gaia.jit(lambda: np.array([-inf, nan, -0.0, 0.0, 123456792.0], np.float32)).lower(target="sm_80").ir("tensorop")
    )
    assert gaia.compile(print_module(parse_module(text)), device)().tobytes() == values.tobytes()


def test_results_are_bitwise_reproducible(compiled_device):
    def sums(x, places):
        bins = np.zeros(7, np.float32)
        np.add.at(bins, places, x)
        rows = x.reshape(64, -1)
        return bins, x.sum(), x.cumsum(), rows.sum(0), rows @ rows.T

    generator = np.random.default_rng(0)
    arguments = generator.standard_normal(1 << 15, np.float32), generator.integers(7, size=1 << 15)
    compiled = gaia.jit(sums, compiled_device, deterministic=True)
    assert len({b"".join(each.tobytes() for each in compiled(*arguments)) for _ in range(8)}) == 1
