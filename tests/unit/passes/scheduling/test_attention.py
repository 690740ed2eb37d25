"""Attention in one kernel, against the same program in NumPy on float64."""

import numpy as np
import pytest
from ml_dtypes import bfloat16
from scheduled import run_scheduled

import gaia
from gaia import ops

f16, f32, f64, bf16, i32 = np.float16, np.float32, np.float64, bfloat16, np.int32
ERRORS = {bf16: 2**-7, f16: 2**-10, f32: 2**-19, f64: 2**-48}
TARGETS = ("sm_90a", "sm_80", "opencl-gpu")


def softmax(x):
    e = np.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def positions(q, k):
    return np.arange(q.shape[-2])[:, None], np.arange(k.shape[-2])


def plain(q, k, v):
    return softmax(q @ k.mT / 8).astype(v.dtype) @ v


def masked_by(keeps):
    def function(q, k, v, *more):
        return softmax(np.where(keeps(*positions(q, k), *more), q @ k.mT * 0.125, -np.inf)).astype(v.dtype) @ v

    return function


def in_numpy(causal=False, scale=None):
    """What `gaia.ops.attention` promises."""

    def function(q, k, v, mask=None):
        k, v = (np.repeat(each, q.shape[-3] // each.shape[-3], -3) for each in (k, v))
        scores = q @ k.mT * (scale or q.shape[-1] ** -0.5)
        scores = np.where(np.greater_equal(*positions(q, k)), scores, -np.inf) if causal else scores
        if mask is not None:
            scores = np.where(mask, scores, -np.inf) if mask.dtype == bool else scores + mask
        return np.where(scores.max(-1, keepdims=True) == -np.inf, 0, softmax(scores) @ v)

    return function


def library(**options):
    def function(q, k, v, mask=None):
        return ops.attention(q, k, v, mask=mask, **options)

    function.oracle = in_numpy(**options)
    return function


def capped_window(q, k, v):
    distance = np.subtract(*positions(q, k))
    scores = np.where((distance >= 0) & (distance < 100), 4 * np.tanh(q @ k.mT / 32), -np.inf)
    return softmax(scores).astype(v.dtype) @ v


def added_triangle(q, k, v):
    return softmax(q @ k.mT / 8 + np.triu(np.full((len(q), len(k)), -np.inf, q.dtype), 1)) @ v


def slopes(q, k, v, slope):
    i, j = positions(q, k)
    return softmax(np.where(j > i, -np.inf, q @ k.mT / 8 - abs(slope) * (i - j).astype(q.dtype) / 16)) @ v


def one_projection(x, gate):
    q, k, v = (each.reshape(*x.shape[:2], 2, -1).transpose(0, 2, 1, 3) for each in np.split(x, 3, -1))
    return plain(q, k, v).transpose(0, 2, 1, 3).reshape(gate.shape) * gate + 1


def divided_last(q, k, v):
    scores = q @ k.mT / 8
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights @ v / weights.sum(-1, keepdims=True)


def with_normalizers(q, k, v):
    scores = q @ k.mT / 8
    top = scores.max(-1, keepdims=True)
    weights = np.exp(scores - top)
    total = weights.sum(-1, keepdims=True)
    return (weights / total) @ v, top + np.log(total)


def by_einsum(q, k, v):
    return np.einsum("bhij,bjhd->bihd", softmax(np.einsum("bihd,bjhd->bhij", q, k) / 8), v)


def in_windows(x, bias):
    windows = x.reshape(2, 7, 2, 7, 2, 32).transpose(0, 2, 4, 1, 3, 5).reshape(4, 2, 49, 32)
    result = softmax(windows @ windows.mT / 8 + bias) @ windows
    return result.reshape(2, 2, 2, 7, 7, 32).transpose(0, 3, 1, 4, 2, 5).reshape(x.shape)


def qkv(*batch, n=150, m=150, d=64, e=None):
    return [(*batch, n, d), (*batch, m, d), (*batch, m, e or d)]


ROWS_LEFT_OUT = np.random.default_rng(1).random((2, 1, 70, 150)) < np.linspace(-0.1, 1, 70)[:, None]
GROUPED = [(2, 4, 70, 32), (2, 2, 150, 32), (2, 2, 150, 32)]

PROGRAMS = {
    "plain": (plain, qkv(), (bf16, f16, f32, f64)),
    "causal": (library(causal=True), qkv(3, n=300, m=300, d=128), (bf16, f32)),
    "causal, more queries": (library(causal=True), qkv(1, n=290, m=70, d=32), (f16,)),
    "causal, grouped": (library(causal=True, scale=0.3), GROUPED, (bf16,)),
    "wide heads": (library(), qkv(1, n=80, m=170, d=256), (bf16, f32)),
    "odd heads": (library(), qkv(2, n=33, m=47, d=72, e=40), (f16,)),
    "one key tile": (library(), qkv(5, n=7, m=7, d=24), (bf16,)),
    "bool mask": (library(), [*GROUPED, ROWS_LEFT_OUT], (bf16, f32)),
    "float mask": (library(), [*GROUPED, np.where(ROWS_LEFT_OUT, 1, -np.inf).astype(f32)], (f16,)),
    "zeros by hand": (in_numpy(), [*GROUPED, ROWS_LEFT_OUT], (f16,)),
    "capped window": (capped_window, qkv(n=420, m=420), (bf16, f16)),
    "added triangle": (added_triangle, qkv(n=270, m=270, d=32), (bf16, f32)),
    "slopes": (slopes, [*qkv(2), (2, 1, 1)], (f32,)),
    "band": (masked_by(lambda i, j: abs(i - j) <= 40), qkv(n=400, m=400, d=32), (bf16,)),
    "only later keys": (masked_by(lambda i, j: ~(2 * j <= 3 * i + 5)), qkv(n=270, m=330, d=32), (bf16,)),
    "prefix": (masked_by(lambda i, j: (j <= i) | (j < 140)), qkv(n=270, m=270, d=32), (bf16,)),
    "blocks": (masked_by(lambda i, j: j // 48 <= i // 48), qkv(d=32), (f16,)),
    "lengths": (
        masked_by(lambda i, j, lengths: j < lengths[:, None, None]),
        [*qkv(5, n=40, m=300, d=32), np.array([300, 1, 0, 129, 2**31 - 1], i32)],
        (bf16, f32),
    ),
    "offsets": (
        masked_by(lambda i, j, past: (j <= i + past[:, None, None]) & (i + past[:, None, None] - j < 200)),
        [*qkv(3, n=70, m=400, d=32), np.array([330, -20, 100])],
        (f16,),
    ),
    "wrapping positions": (masked_by(lambda i, j: j.astype(np.int8) <= i.astype(np.int8)), qkv(n=260, m=260), (bf16,)),
    "one projection": (one_projection, [(2, 100, 192), (2, 100, 64)], (bf16, f32)),
    "divided last": (divided_last, qkv(), (f16, f32)),
    "normalizers": (with_normalizers, qkv(2), (f32, bf16)),
    "windows": (in_windows, [(14, 14, 64), (2, 49, 49)], (f16,)),
    "einsum": (by_einsum, [(2, 70, 3, 32)] * 3, (bf16,)),
    "keys stored across": (lambda q, k, v: softmax(q @ k / 8) @ v, [(70, 32), (32, 90), (90, 32)], (bf16,)),
    "unaligned heads": (library(), qkv(2, n=40, m=50, d=21, e=13), (bf16, f32)),
    "wider values": (lambda q, k, v: softmax((q @ k.mT).astype(f32) / 8) @ v.astype(f32), qkv(d=32), (bf16,)),
}  # fmt: skip
CASES = [(name, dtype) for name, (_, _, dtypes) in PROGRAMS.items() for dtype in dtypes]
IDS = [f"{name}-{np.dtype(dtype)}" for name, dtype in CASES]


def arguments_for(shapes, dtype):
    generator = np.random.default_rng(0)
    return [each if isinstance(each, np.ndarray) else generator.standard_normal(each).astype(dtype) for each in shapes]


def as_tuple(results):
    return results if isinstance(results, tuple) else (results,)


def check(function, arguments, results, dtype):
    with np.errstate(all="ignore"):
        exact = getattr(function, "oracle", function)(
            *(x.astype(f64) if x.dtype.kind not in "bi" else x for x in arguments)
        )
    for result, expected in zip(as_tuple(results), as_tuple(exact), strict=True):
        np.testing.assert_allclose(
            result.astype(f64), expected, rtol=0, atol=ERRORS[dtype] * np.nanmax(abs(expected), initial=0)
        )


@pytest.mark.sampled(one_in=8, each=["name"])
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("name", "dtype"), CASES, ids=IDS)
def test_schedule_gives_numpys_result(tile_device, target, name, dtype):
    function, shapes, _ = PROGRAMS[name]
    arguments = arguments_for(shapes, dtype)
    results, tiles = run_scheduled(function, arguments, tile_device, target)
    assert tiles.count("domain.fill") and "domain.mma" in tiles
    check(function, arguments, results, dtype)


@pytest.mark.sampled(one_in=6)
@pytest.mark.parametrize(("name", "dtype"), CASES, ids=IDS)
def test_merged_node_means_the_same(name, dtype):
    function, shapes, _ = PROGRAMS[name]
    arguments = arguments_for(shapes, dtype)
    nodes = gaia.jit(function).lower(*arguments, target="sm_90a").ir("opnode")
    assert nodes.count("opnode.loop") == 1
    check(function, arguments, gaia.compile(nodes, "interpreter")(*arguments), dtype)


@pytest.mark.sampled(one_in=3)
@pytest.mark.parametrize(("target", "dtype"), [("sm_90a", bf16), ("sm_80", f16), ("opencl-gpu", f32)])
def test_tiles_lower_for_any_device(compiled_device, target, dtype):
    arguments = arguments_for(qkv(2, n=40, m=40, d=32), dtype)
    function = library(causal=True)
    check(function, arguments, run_scheduled(function, arguments, compiled_device, target)[0], dtype)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", [bf16, f32])
@pytest.mark.parametrize("large", [3e10, -3e10, 3e37, 1e8])
def test_large_scores_keep_their_weights(tile_device, target, dtype, large):
    q, k, v = np.zeros((32, 32), dtype), np.zeros((300, 32), dtype), *arguments_for([(300, 32)], dtype)
    q[:, 0], k[:, 0], k[[3, 299], 0] = 1, min(2 * large, 0), large
    result, _ = run_scheduled(lambda q, k, v: softmax(q @ k.T * 0.3) @ v, [q, k, v], tile_device, target)
    check(lambda v: np.tile((v[3] + v[299]) / 2, (32, 1)), [v], result, dtype)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", [f16, f32])
def test_scores_that_are_not_finite(tile_device, target, dtype):
    q, k, v = arguments_for(qkv(n=16, m=1024, d=32), dtype)
    bias = np.zeros((16, k.shape[-2]), dtype)
    bias[0], bias[1, :-2], bias[2, 500], bias[3, 700], bias[4, 2:] = -np.inf, -np.inf, np.nan, np.inf, -np.inf

    def function(q, k, v, bias):
        return softmax(q @ k.mT / 8 + bias) @ v

    result, tiles = run_scheduled(function, [q, k, v, bias], tile_device, target)
    assert tiles.count("domain.call") == 1
    check(function, [q, k, v, bias], result, dtype)


def run_on_target(function, arguments, device, target):
    """With no `target`, the device runs its own schedule."""
    if target is None:
        return gaia.jit(function, device=device)(*arguments)
    return run_scheduled(function, arguments, device if device.startswith("cuda") else "interpreter", target)[0]


@pytest.mark.parametrize("target", TARGETS)
def test_library_attention_skips_masked_tiles_in_one_launch(tile_device, target):
    q, k, v = arguments_for(qkv(1, n=128, m=1024, d=32), bf16)
    poisoned = v.copy()
    poisoned[:, 384:] = np.nan
    result, tiles = run_scheduled(library(causal=True), [q, k, poisoned], tile_device, target)
    assert tiles.count("domain.call") == 1
    check(library(causal=True), [q, k, v], result, bf16)


SKIPPING_MASKS = {
    "causal": lambda i, j, length: j <= i,
    "band": lambda i, j, length: abs(j - i - 250) < 30,
    "falling band": lambda i, j, length: abs(j + 2 * i - 700) < 30,
    "length": lambda i, j, length: j < length[0],
}


@pytest.mark.sampled(one_in=4, each=["mask_name"])
@pytest.mark.parametrize("target", [*TARGETS, None])
@pytest.mark.parametrize("dtype", [bf16, f32])
@pytest.mark.parametrize("mask_name", SKIPPING_MASKS)
def test_nonfinite_value_under_masked_tile_reaches_every_query(compiled_device, target, dtype, mask_name):
    function = masked_by(SKIPPING_MASKS[mask_name])
    q, k, v = arguments_for(qkv(2, n=260, m=800, d=32), dtype)
    for key_index, value in ((3, np.nan), (270, np.inf), (799, -np.inf)):
        poisoned = v.copy()
        poisoned[1, key_index, 7] = value
        arguments = [q, k, poisoned, np.array([100])]
        result = run_on_target(function, arguments, compiled_device, target)
        assert not np.isfinite(result[1, :, 7]).any()
        with np.errstate(all="ignore"):
            expected = function(q.astype(f64), k.astype(f64), poisoned.astype(f64), arguments[-1])
        np.testing.assert_allclose(result.astype(f64), expected, rtol=0, atol=4 * ERRORS[dtype])


@pytest.mark.parametrize("target", [TARGETS[0], None])
def test_nan_key_under_added_mask_reaches_every_query(compiled_device, target):
    q, k, v = arguments_for(qkv(n=400, m=400, d=32), bf16)
    k[-1, 0] = np.nan
    assert np.isnan(run_on_target(added_triangle, [q, k, v], compiled_device, target)).all()


def test_masked_attention_with_dynamic_sizes_propagates_nan(compiled_device):
    function = masked_by(lambda i, j: abs(i - j) < 20)
    compiled = gaia.jit(function, device=compiled_device, dynamic={"q": 0, "k": 0, "v": 0})
    for query_count, key_count in ((140, 450), (200, 330)):
        q, k, v = arguments_for(qkv(n=query_count, m=key_count, d=32), f32)
        v[-1, 2] = np.nan
        check(function, [q, k, v], compiled(q, k, v), f32)


def test_padding_mask_needs_no_second_launch():
    function = gaia.jit(plain, dynamic={"q": 0, "k": 0, "v": 0})
    tiles = function.lower(*arguments_for(qkv(n=300, m=300), bf16), target="sm_90a").ir("domain")
    assert len([line for line in tiles.splitlines() if "domain.call" in line and "matmul" in line]) == 1


@pytest.mark.sampled(one_in=3, each=["dtype"])
@pytest.mark.parametrize("target", [*TARGETS, None])
@pytest.mark.parametrize("score", [0, -(2.0**30)])
@pytest.mark.parametrize(("dtype", "magnitude"), [(bf16, 1e38), (f32, 1e38), (f32, 1e-37), (f64, 1e308)])
def test_values_at_ends_of_float_range_keep_their_magnitude(compiled_device, target, dtype, magnitude, score):
    q, k = np.ones((32, 32), dtype), np.full((600, 32), score, dtype)
    v = (np.random.default_rng(0).uniform(0.5, 1, k.shape) * magnitude).astype(dtype)
    check(plain, [q, k, v], run_on_target(plain, [q, k, v], compiled_device, target), dtype)


@pytest.mark.parametrize("dtype", [bf16, f32])
def test_cache_attention_of_large_values_is_finite(device, dtype):
    q, keys = np.zeros((1, 4, 64), dtype), np.zeros((1000, 2, 64), dtype)
    values = (np.random.default_rng(0).uniform(0.5, 1, keys.shape) * 1e38).astype(dtype)
    result = gaia.jit(ops.attend, device=device)(q, keys, values, np.array([899]))
    check(lambda values: values[:900].mean(0).repeat(2, 0)[None], [values], result, dtype)


APART = {
    "the weights are a result": (lambda q, k, v: ((p := softmax(q @ k.T / 8)) @ v, p), qkv()),
    "softmax of the columns": (lambda q, k, v: softmax((q @ k.T / 8).T).T @ v, qkv()),
    "weights read backwards": (lambda q, k, v: softmax(q @ k.T / 8)[:, ::-1] @ v, qkv()),
    "weights squared": (lambda q, k, v: softmax(q @ k.T / 8) ** 2 @ v, qkv()),
    "some of the weights": (lambda q, k, v: softmax(q @ k.T / 8)[:, :100] @ v[:100], qkv()),
    "decoding": (plain, qkv(2, n=1, m=500)),
    "very wide heads": (plain, qkv(n=40, m=40, d=320)),
}


@pytest.mark.parametrize("name", APART)
def test_unmatched_attention_keeps_its_meaning(name):
    function, shapes = APART[name]
    arguments = arguments_for(shapes, f32)
    nodes = gaia.jit(function).lower(*arguments, target="sm_90a").ir("opnode")
    check(function, arguments, gaia.compile(nodes, "interpreter")(*arguments), f32)


@pytest.mark.sampled(one_in=4)
@pytest.mark.parametrize("seed", range(16))
def test_random_linear_masks(tile_device, seed):
    generator = np.random.default_rng(seed)
    orders = generator.choice([np.less, np.less_equal, np.greater, np.greater_equal], 2).tolist()
    weights, shifts = generator.integers(-2, 3, (2, 3)).tolist(), generator.integers(-200, 200, 2).tolist()

    def keeps(i, j, bound):
        first, second = (
            order(down * i + across * j, late * bound[0] + shift)
            for order, (down, across, late), shift in zip(orders, weights, shifts, strict=True)
        )
        return first & second if seed % 2 else ~(first | second)

    function, (n, m) = masked_by(keeps), generator.integers(100, 300, 2).tolist()
    arguments = arguments_for([*qkv(n=n, m=m, d=32), generator.integers(-100, 100, 1)], f16)
    check(function, arguments, run_scheduled(function, arguments, tile_device, TARGETS[seed % 3])[0], f16)


@pytest.mark.sampled(one_in=8)
@pytest.mark.parametrize(("name", "dtype"), CASES, ids=IDS)
def test_native_schedule_gives_numpys_result(compiled_device, name, dtype):
    function, shapes, _ = PROGRAMS[name]
    arguments = arguments_for(shapes, dtype)
    check(function, arguments, gaia.jit(function, device=compiled_device)(*arguments), dtype)
