"""Each `opnode` class, written by hand, against NumPy, SciPy, PyTorch and gguf."""

import numpy as np
import pytest
from scipy import ndimage, spatial, special
from single_ops import FLOATS, build_module, check_ops, make_random_operand, run_module, to_compute_dtype

from gaia.dialects import opnode
from gaia.dialects.elements import BF16, BOOL, C64, C128, F16, F32, F64, I8, I32, I64, U8, U32


def test_fusible_ops_are_elementwise():
    assert [cls for cls in opnode.NAMED_OPS if cls.is_fusible()] == [opnode.ElementwiseOp]
    assert all(cls.is_barrier() != cls.is_fusible() for cls in opnode.NAMED_OPS)


@pytest.mark.parametrize("dtype", [I32, F16, F32, C64], ids=str)
def test_ops_with_alpha(device, dtype):
    a, b, c = make_random_operand((2, 3), dtype), make_random_operand((3,), dtype), make_random_operand((2, 1), dtype)
    lines = """
    %s = opnode.elementwise scale %a alpha = 3.0
    %t = opnode.elementwise bias %s alpha = -1.0
    %u = opnode.elementwise axpy %t, %b alpha = 2.0
    opnode.elementwise axpy %c, %u, %a"""
    check_ops(device, lines, [a, b, c], c * (2 * (3 * a - 1) + b) + a)


@pytest.mark.parametrize("dtype", [F16, F32], ids=str)
def test_matmul(device, dtype):
    a, b = make_random_operand((5, 19), dtype), make_random_operand((3, 19), dtype)
    check_ops(device, "opnode.matmul %a, %b trans_b = true tc = false", [a, b], a @ b.T)
    check_ops(
        device,
        "opnode.matmul %a, %b tc = true : tensor<5x3xf32>",
        [a, b.T],
        to_compute_dtype(a) @ to_compute_dtype(b).T,
    )
    check_ops(device, "opnode.gemv %a, %b", [a, b[0]], a @ b[0])


SCALE_BYTES = {"q4_0": [0], "q5_0": [0], "q8_0": [0], "q4_k": [0, 2], "q6_k": [208]}


@pytest.mark.parametrize("scheme", SCALE_BYTES)
def test_gguf_schemes(device, scheme):
    gguf = pytest.importorskip("gguf")
    quantization = gguf.GGMLQuantizationType[scheme.upper()]
    blocks = np.random.default_rng(0).integers(0, 256, (5, 3, gguf.GGML_QUANT_SIZES[quantization][1]), U8)
    for start in SCALE_BYTES[scheme]:
        blocks[..., start : start + 2] = make_random_operand((5, 3, 1), F16, start).view(U8)
    table = blocks.reshape(5, -1)
    weights = gguf.dequantize(table, quantization)
    rows, vector = np.array([4, 0, -2], I32), make_random_operand(weights.shape[1:])
    check_ops(device, f"opnode.gather_dequant %a, %b scheme = {scheme}", [table, rows], weights[rows])
    check_ops(
        device, f"opnode.gemv %a, %b scheme = {scheme}", [table, vector], (weights.astype(F64) @ vector).astype(F32)
    )


def test_ternary_scheme(device):
    codes, scales = make_random_operand((3, 64), U32) % 4, make_random_operand((3, 2), F16)
    words = (codes.reshape(3, 4, 16) << np.arange(0, 32, 2, U32)).sum(-1, U32)
    weights = np.array([0, 1, -1, 0], F32)[codes] * scales.repeat(32, 1)
    rows, vectors = np.array([2, 1]), make_random_operand((2, 64))
    check_ops(
        device, "opnode.gather_dequant %a, %b, %c scheme = ternary block = 32", [words, rows, scales], weights[rows]
    )
    check_ops(
        device, "opnode.gemv %a, %b, %c scheme = ternary block = 32", [words, vectors, scales], vectors @ weights.T
    )


def test_plain_table(device):
    table = make_random_operand((4, 3), BF16)
    check_ops(
        device,
        "opnode.gather_dequant %a, %b scheme = bf16",
        [table, [3, 3]],
        to_compute_dtype(table)[[3, 3]],
        exact=True,
    )
    with pytest.raises(IndexError):
        run_module(device, build_module("opnode.gather_dequant %a, %b", table, np.array([4])), table, np.array([4]))


@pytest.mark.parametrize(
    ("length", "dtype"), [(1, C64), (2, C64), (16, C64), (512, C64), (360, C128), (143, C64), (17, C128), (101, C64)]
)
def test_fft(device, length, dtype):
    a = make_random_operand((2, length), dtype)
    check_ops(device, "opnode.fft %a", [a], np.fft.fft(a))
    check_ops(device, "opnode.fft %a inverse = true", [a], np.fft.ifft(a))


def test_long_odd_fft(device):
    impulse = np.zeros(100003, C64)
    impulse[1] = 1
    (result,) = run_module(device, build_module("opnode.fft %a", impulse), impulse)
    np.testing.assert_allclose(result, np.exp(-2j * np.pi * np.arange(100003) / 100003), atol=5e-6)


@pytest.mark.parametrize("dtype", [F16, F32, C64], ids=str)
@pytest.mark.parametrize(
    ("name", "numpy"), [("sum", np.sum), ("max", np.max), ("mean", np.mean), ("l2", np.linalg.norm)]
)
def test_reduce(device, name, numpy, dtype):
    a = make_random_operand((3, 21, 2), dtype)
    expected = numpy(to_compute_dtype(a), axis=1)
    check_ops(device, f"opnode.reduce {name} %a axis = -2", [a], expected.astype(F16) if dtype == F16 else expected)


def test_views(device):
    a = make_random_operand((2, 1, 3), I8)
    check_ops(device, "opnode.broadcast %a shape = [2, 2, 4, 3]", [a], np.broadcast_to(a, (2, 2, 4, 3)))
    check_ops(device, "opnode.transpose %a permutation = [2, 0, 1]", [a], a.transpose(2, 0, 1))
    check_ops(device, "opnode.slice %a offset = 2 len = 3", [a], a.ravel()[2:5])


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("axis", [0, -1])
def test_softmax(device, axis, dtype):
    a = (to_compute_dtype(make_random_operand((5, 33), dtype)) + 200).astype(dtype)
    check_ops(device, f"opnode.softmax %a axis = {axis}", [a], special.softmax(to_compute_dtype(a), axis).astype(dtype))


def test_softmax_of_masked_rows(device):
    a = np.array([[-np.inf, -np.inf, -np.inf], [-np.inf, 0, 0]], F32)
    check_ops(device, "opnode.softmax %a axis = 1", [a], np.array([[np.nan] * 3, [0, 0.5, 0.5]], F32), exact=True)


@pytest.mark.parametrize(("boundary", "mode"), [("zeros", "constant"), ("clamp", "nearest"), ("wrap", "wrap")])
@pytest.mark.parametrize(
    ("kind", "weights"),
    [
        ("laplacian", [1, -2, 1]),
        ("laplacian", [1 / 90, -3 / 20, 3 / 2, -49 / 18, 3 / 2, -3 / 20, 1 / 90]),
        ("divergence", [1 / 12, -2 / 3, 0, 2 / 3, -1 / 12]),
    ],
)
def test_central_differences(device, kind, weights, boundary, mode):
    a = make_random_operand((6, 3))
    lines = f"opnode.stencil {kind} %a halo = {len(weights) // 2} axis = 0 boundary = {boundary}"
    check_ops(device, lines, [a], ndimage.correlate1d(a, weights, 0, mode=mode))


@pytest.mark.parametrize("backward", [[-1, 1, 0], [1 / 2, -2, 3 / 2, 0, 0]])
def test_advection(device, backward):
    a, velocity = make_random_operand((2, 9)), make_random_operand((9,))
    behind, ahead = (ndimage.correlate1d(a, each, mode="constant") for each in (backward, -np.flip(backward)))
    lines = f"opnode.stencil advection %a, %b halo = {len(backward) // 2} axis = 1"
    check_ops(device, lines, [a, velocity], -velocity * np.where(velocity > 0, behind, ahead))


def rope(x, positions, mode, base):
    half = x.shape[-1] // 2
    first, second = (np.s_[..., :half], np.s_[..., half:]) if mode else (np.s_[..., 0::2], np.s_[..., 1::2])
    result = x.astype(F64)
    turned = (result[first] + 1j * result[second]) * np.exp(
        1j * positions[..., None] * base ** (-np.arange(half) / half)
    )
    result[first], result[second] = turned.real, turned.imag
    return result.astype(x.dtype)


@pytest.mark.parametrize("mode", [0, 1])
@pytest.mark.parametrize(("dtype", "far"), [(BF16, 131071), (F32, 131071), (F64, -7)], ids=str)
def test_rope(device, mode, dtype, far):
    x, positions = make_random_operand((3, 2, 12), dtype), np.array([[0], [1], [far]], I32)
    expected, bits = rope(x, positions, mode, 5e5), F32.type(5e5).view(U32)
    lines = f"opnode.rope %a, %b head_dim = 12 mode = {mode} base_bits = {bits}"
    check_ops(device, lines, [x.reshape(3, 24), positions[:, 0]], expected.reshape(3, 24))
    lines = f"opnode.stencil rope_pair %a, %b axis = 1 mode = {mode} base_bits = {bits}"
    check_ops(device, lines, [x.swapaxes(1, 2), positions], expected.swapaxes(1, 2))


@pytest.mark.parametrize("dtype", [I8, BF16, F32, F64], ids=str)
def test_scatter_accum(device, dtype):
    values, indices = make_random_operand((20, 3), dtype), make_random_operand((20,), U8)
    sums = np.zeros((12, 3), to_compute_dtype(values).dtype)
    largest = np.full_like(sums, -128 if dtype == I8 else -np.inf)
    np.add.at(sums, indices, to_compute_dtype(values))
    np.maximum.at(largest, indices, to_compute_dtype(values))
    check_ops(device, "opnode.scatter_accum add %a, %b size = 12", [values, indices], sums.astype(dtype))
    check_ops(device, "opnode.scatter_accum max %a, %b size = 12", [values, indices], largest.astype(dtype), exact=True)


@pytest.mark.parametrize(("points", "dims", "k", "dtype"), [(5, 2, 5, F64), (601, 3, 19, F32), (40, 11, 1, F16)])
def test_knn_breaks_ties_by_index(device, points, dims, k, dtype):
    a, b = (make_random_operand((count, dims), I8).astype(dtype) for count in (points, 4))
    distances = spatial.distance.cdist(b, a)
    nearest = np.argsort(distances, 1, kind="stable")[:, :k]
    expected = np.take_along_axis(distances, nearest, 1).astype(dtype)
    check_ops(device, f"opnode.neighbor knn %a, %b k_or_r = {k} enc = project", [a, b], nearest, expected)


@pytest.mark.parametrize(("points", "capacity"), [(90, 6), (90, 1), (90, 0), (1, 2), (0, 2)])
@pytest.mark.parametrize(("kind", "norm"), [("frnn", 2), ("range", np.inf)])
def test_points_within_a_radius(device, kind, norm, points, capacity):
    a, b = (make_random_operand((count, 3), I8).astype(F32) for count in (points, 7))
    found = spatial.KDTree(a).query_ball_point(b, 5, norm, return_sorted=True)
    indices = np.array([(each + [-1] * capacity)[:capacity] for each in found], I64)
    lines = f"opnode.neighbor {kind} %a, %b k_or_r = 5 capacity = {capacity}"
    check_ops(device, lines, [a, b], indices, [len(each) for each in found])


@pytest.mark.parametrize(("kind", "function"), [("max", "max_pool2d"), ("average", "avg_pool2d")])
def test_pool(device, kind, function):
    torch = pytest.importorskip("torch")
    a = make_random_operand((2, 3, 7, 8)) - 4
    expected = getattr(torch.nn.functional, function)(torch.from_numpy(a), (3, 2), (2, 1), (1, 0))
    check_ops(device, f"opnode.pool2d {kind} %a kh = 3 kw = 2 stride_h = 2 pad_h = 1", [a], expected.numpy())


def test_resize(device):
    a = make_random_operand((1, 2, 5, 7), BOOL)
    expected = a[:, :, np.arange(8) * 5 // 8][..., np.arange(3) * 7 // 3]
    check_ops(device, "opnode.resize2d %a h_out = 8 w_out = 3", [a], expected)


def test_conv2d(device):
    torch = pytest.importorskip("torch")
    arrays = make_random_operand((2, 3, 7, 6)), make_random_operand((4, 3, 3, 2)), make_random_operand((4,))
    expected = torch.nn.functional.conv2d(*map(torch.from_numpy, arrays), (2, 1), (1, 2))
    check_ops(device, "opnode.conv2d %a, %b, %c stride_h = 2 pad_h = 1 pad_w = 2", arrays, expected.numpy())
