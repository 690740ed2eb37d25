"""`gaia.ops` against PyTorch, SciPy and gguf, inside `gaia.jit` and on plain arrays."""

import numpy as np
import pytest
from against_numpy import assert_matches, check_against_numpy, make_random_array
from ml_dtypes import bfloat16, finfo
from scipy import ndimage, spatial, special

import gaia
from gaia import ops


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def test_activations(device):
    x = make_random_array(9)
    names = ("relu", "sigmoid", "silu", "erf", "softmax")
    actual = gaia.jit(lambda x: [getattr(ops, name)(x) for name in names] + [ops.rsqrt(x * x)], device=device)(x)
    expected = [
        np.maximum(x, 0),
        special.expit(x),
        x * special.expit(x),
        special.erf(x),
        special.softmax(x),
        1 / abs(x),
    ]
    assert_matches(actual, expected)


@pytest.mark.parametrize("form", ["tanh", "none"])
def test_gelu(device, torch, form):
    expected = torch.nn.functional.gelu(torch.from_numpy(x := make_random_array(9)), approximate=form)
    assert_matches(gaia.jit(ops.gelu, device=device)(x, form), expected.numpy())


HALF_FUNCTIONS = {
    "sigmoid": (ops.sigmoid, special.expit),
    "silu": (ops.silu, lambda x: x * special.expit(x)),
    "gelu": (lambda x: ops.gelu(x, "none"), lambda x: x * special.ndtr(x)),
}


@pytest.mark.parametrize("dtype", [np.float16, bfloat16])
@pytest.mark.parametrize("name", HALF_FUNCTIONS)
def test_finite_halves_are_within_one_rounding(compiled_device, name, dtype):
    function, exactly = HALF_FUNCTIONS[name]
    x = np.arange(1 << 16, dtype=np.uint16).view(dtype)
    x = x[np.isfinite(x.astype(np.float32))]
    # GELU's far tail has no digits left in the usual formula either.
    floor = max(float(finfo(dtype).smallest_subnormal), 1e-10 * (name == "gelu"))
    found, exact = gaia.jit(function, device=compiled_device)(x).astype(np.float64), exactly(x.astype(np.float64))
    np.testing.assert_allclose(found, exact, rtol=0.52 * float(finfo(dtype).eps), atol=floor)


def test_ops_take_plain_arrays():
    x = make_random_array((3, 5))
    assert_matches(ops.softmax(x, axis=0), special.softmax(x, 0))
    assert_matches(ops.top_k(x, 1), (x.max(1, keepdims=True), x.argmax(1, keepdims=True)))
    with pytest.raises(gaia.GaiaError, match=r"test_ops.py:\d+: .*axis 2"):
        ops.softmax(x, 2)


@pytest.mark.parametrize(
    ("image", "weight", "options"),
    [
        ((2, 4, 9), (6, 2, 3), {"stride": 2, "padding": 1, "groups": 2}),
        ((1, 3, 7, 6), (4, 3, 3, 2), {"stride": (2, 1), "padding": (1, 2), "dilation": (1, 2)}),
        ((1, 2, 5, 5), (2, 1, 3, 3), {"padding": "same", "groups": 2}),
        ((1, 2, 4, 3, 5), (3, 2, 2, 2, 2), {}),
    ],
)
def test_conv(device, torch, image, weight, options):
    arrays = make_random_array(image), make_random_array(weight, seed=1), make_random_array(weight[0], seed=2)
    expected = getattr(torch.nn.functional, f"conv{len(image) - 2}d")(*map(torch.from_numpy, arrays), **options)
    function = ops.conv2d if len(image) == 4 else ops.conv
    assert_matches(gaia.jit(function, device=device)(*arrays, **options), expected.numpy())


def test_pool_and_resize(device, torch):
    def images(x, max_pool, avg_pool, resize):
        return [max_pool(x, 2), max_pool(x, (3, 2), (2, 1), 1), avg_pool(x, 3, 2, 1), resize(x, (14, 3))]

    x, functional = make_random_array((2, 3, 7, 6)), torch.nn.functional
    expected = images(torch.from_numpy(x), functional.max_pool2d, functional.avg_pool2d, functional.interpolate)
    actual = gaia.jit(images, device=device)(x, ops.max_pool2d, ops.avg_pool2d, ops.resize2d)
    assert_matches(actual, [each.numpy() for each in expected])


@pytest.mark.parametrize("case", ["plain", "causal", "bool mask", "float mask", "grouped"])
def test_attention(device, torch, case):
    groups = 2 if case == "grouped" else 4
    arrays = (
        make_random_array((2, 4, 5, 8)),
        make_random_array((2, groups, 7, 8), seed=1),
        make_random_array((2, groups, 7, 3), seed=2),
    )
    mask = {"bool mask": make_random_array((5, 7), bool), "float mask": make_random_array((4, 1, 7))}.get(case)
    options = {"causal": case == "causal", "scale": 0.3 if case == "causal" else None}
    expected = torch.nn.functional.scaled_dot_product_attention(
        *map(torch.from_numpy, arrays),
        attn_mask=None if mask is None else torch.from_numpy(mask),
        is_causal=options["causal"],
        scale=options["scale"],
        enable_gqa=True,
    )
    assert_matches(gaia.jit(ops.attention, device=device)(*arrays, mask=mask, **options), expected.numpy())


def test_rope_takes_its_position_at_run_time(device):
    x, positions = make_random_array((3, 8)), np.array([0, 5, 900])
    turned = (x[:, :4] + 1j * x[:, 4:]) * np.exp(1j * positions[:, None] * 500.0 ** (-np.arange(4) / 4))
    rope = gaia.jit(lambda x, positions: ops.rope(x, positions, mode=1, base=500.0), device=device)
    assert_matches(rope(x, positions), np.hstack([turned.real, turned.imag]).astype(np.float32))
    assert len({rope.lower(x, np.int32(at), target="sm_80").source for at in (1, 2)}) == 1


@pytest.mark.parametrize(("boundary", "mode"), [("zeros", "constant"), ("clamp", "nearest"), ("wrap", "wrap")])
def test_stencil(device, boundary, mode):
    def differences(x):
        first, second = (ops.stencil(x, kind, 0, boundary=boundary) for kind in ("divergence", "laplacian"))
        return [first, second, ops.stencil(x, "advection", 0, boundary=boundary, velocity=2.0)]

    x = make_random_array((6, 3))
    expected = [ndimage.correlate1d(x, taps, 0, mode=mode) for taps in ([-0.5, 0, 0.5], [1, -2, 1], [2, -2, 0])]
    assert_matches(gaia.jit(differences, device=device)(x), expected)


def test_scatters(device):
    def scatters(base, indices, values):
        merged = [ops.scatter(base, indices, values, mode=mode) for mode in ("set", "add", "mul", "max", "min")]
        return np.stack([*merged, ops.scatter_accum(values, indices, 3)])

    actual = gaia.jit(scatters, device=device)(np.array([1, 2, 3]), np.array([2, 0, 2]), np.array([5, -1, 2]))
    assert actual.tolist() == [[-1, 2, 2], [0, 2, 10], [-1, 2, 30], [1, 2, 5], [-1, 2, 2], [-1, 0, 7]]


def test_top_k(device):
    x = np.array([[1, 5, 5, np.nan, 0], [3, 2, 2, 1, 1]], np.float32)
    (values, indices), (_, least) = gaia.jit(lambda x: (ops.top_k(x, 3), ops.top_k(x, 2, largest=False)), device)(x)
    assert (indices.tolist(), least.tolist()) == ([[3, 1, 2], [0, 1, 2]], [[4, 0], [3, 4]])
    assert_matches(values, np.take_along_axis(x, indices, 1))


def test_neighbours(device):
    points, queries = make_random_array((40, 3)), make_random_array((6, 3), seed=1)
    search = gaia.jit(lambda *x: (ops.knn(*x, 4), ops.frnn(*x, 1.0, 40), ops.range_search(*x, 1.0, 40)), device)
    (nearest, ball, box), tree = search(points, queries), spatial.KDTree(points)
    distances, indices = tree.query(queries, 4)
    assert_matches(nearest, (indices, distances.astype(np.float32)))
    for (found, counts), norm in ((ball, 2), (box, np.inf)):
        expected = tree.query_ball_point(queries, 1.0, norm, return_sorted=True).tolist()
        assert [row[:count].tolist() for row, count in zip(found, counts, strict=True)] == expected


@pytest.mark.parametrize("scheme", ["Q4_0", "Q8_0"])
def test_quantised_weights(device, scheme):
    gguf = pytest.importorskip("gguf")
    stored = gguf.quantize(make_random_array((5, 64)), gguf.GGMLQuantizationType[scheme])
    weights, x, rows = (
        gguf.dequantize(stored, gguf.GGMLQuantizationType[scheme]),
        make_random_array(64),
        np.array([4, 0]),
    )

    def use(stored, x, rows):
        return ops.gemv(stored, x, scheme), ops.gather_dequant(stored, rows, scheme, dtype=np.float16)

    assert_matches(gaia.jit(use, device=device)(stored, x, rows), (weights @ x, weights[rows].astype(np.float16)))


def test_fori_loop_with_indexing_and_a_python_number_in_its_state(device):
    def running(x, count):
        def body(i, state):
            state["rows"][i] = x[i] * i + state["total"]
            return {"rows": state["rows"], "total": state["total"] + x[i].sum()}

        return ops.fori_loop(1, count, body, {"rows": np.zeros_like(x), "total": 0.0})

    check_against_numpy(device, running, make_random_array((5, 3)), np.int64(4))
    check_against_numpy(device, running, make_random_array((5, 3)), 5)


def test_nested_loops_stay_rolled(device):
    def halve(x, count):
        return ops.fori_loop(0, count, lambda i, x: ops.fori_loop(0, i, lambda _, x: x * 0.5 + 1, x), x)

    check_against_numpy(device, halve, make_random_array(3), 4)
    assert len(gaia.jit(halve).lower(make_random_array(3), 10**6, target="sm_80").ir("tensorop").splitlines()) < 30


def test_while_loop(device):
    def newton(a):
        def improve(state):
            return (state[0] + a / state[0]) / 2, state[1] + 1

        return ops.while_loop(lambda state: np.max(abs(state[0] ** 2 - a)) > 1e-3, improve, (a, 0))

    assert check_against_numpy(device, newton, np.array([2.0, 100.0]))[1] == 7


@pytest.mark.parametrize("sign", [1, -1])
def test_cond(device, sign):
    def choose(x):
        return ops.cond(x.sum() > 0, lambda y: (y * 2, 1), lambda y: (x - y[::-1], 0), x)

    check_against_numpy(device, choose, sign * np.arange(4.0))


def test_cond_runs_only_the_chosen_branch(device):
    pick = gaia.jit(lambda x, i: ops.cond(i[0] < 3, lambda: x[i], lambda: x[:1]), device=device)
    assert pick(np.arange(3.0), np.array([7])) == 0


def test_scan(device):
    def smooth(xs, weight):
        def step(mean, x):
            mean = weight * mean + (1 - weight) * x["value"].sum()
            return mean, (mean, x["value"] - mean)

        return ops.scan(step, 0.0, {"value": xs}), ops.scan(lambda s, _: (s * 2, None), xs[0], length=3)

    check_against_numpy(device, smooth, make_random_array((6, 2)), 0.75)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: ops.fori_loop(0, 2, lambda i, s: s[1:], x), "one shape and dtype"),
        (lambda x: ops.fori_loop(0, 2, lambda i, s: s.astype("f8"), x), "one shape and dtype"),
        (lambda x: ops.fori_loop(0, 2, lambda i, s: (s, s), x), "structure"),
        (lambda x: ops.fori_loop(0, 2, lambda i, s: np.add(x, 1, out=x), x), "array from outside"),
        (lambda x: ops.fori_loop(0, x[0], lambda i, s: s, x), "expected an integer"),
        (lambda x: ops.cond(x[0] > 0, lambda: x, lambda: x[1:]), "one shape and dtype"),
        (lambda x: ops.while_loop(lambda s: s > 0, lambda s: s, x), "one truth value"),
        (lambda x: ops.conv2d(x, x), "rank 4"),
        (lambda x: ops.gemv(x[None], x, "q3"), "unknown scheme"),
        (lambda x: ops.top_k(x, 4), "top 4 of 3"),
    ],
)
def test_misuse_names_the_line(function, message):
    with pytest.raises(gaia.GaiaError, match=rf"test_ops.py:{function.__code__.co_firstlineno}: .*{message}"):
        gaia.jit(function, device="interpreter", strict=True)(make_random_array(3))
