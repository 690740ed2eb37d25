"""The kernels that fusion makes of plain NumPy programs, and what it must not change."""

import ml_dtypes
import numpy as np
import pytest
from xdsl.context import Context

import gaia
from gaia import interpreter, ops, passes
from gaia.dialects.index import extent_of, linearize
from gaia.dialects.opnode import FusedOp
from gaia.dialects.opnode.fused import get_indexed_shape
from gaia.passes.analysis.matmul import match_matmul
from gaia.passes.fusion import costs
from gaia.passes.fusion.report import fusion_plan

F32, BF16, I32 = np.float32, ml_dtypes.bfloat16, np.int32


def blank(*shape, dtype=F32):
    """An argument that is never read, so its pages are never touched."""
    return np.empty(shape, dtype)


def noise(*shape, dtype=F32):
    return np.random.default_rng(len(shape) + sum(shape)).standard_normal(shape).astype(dtype)


def traced(function, *arguments):
    return gaia.jit(function).lower(*arguments, target="sm_90a").module("tensorop")


def lowered(function, *arguments, target):
    """Through fusion alone, without the passes that add kernels for the sake of a schedule."""
    module = traced(function, *arguments)
    stage_one = (passes.TensorOpToOpNodePass(), passes.FuseElementwisePass(), passes.ExpandClassesPass())
    for each in (*stage_one, passes.FuseBarriersPass(target), passes.SplitReductionsPass(target)):
        each.apply(Context(), module)
    return module


def kernels(function, *arguments, target="sm_90a"):
    return [op for op in lowered(function, *arguments, target=target).walk() if isinstance(op, FusedOp)]


def fused_results(function, *arguments, target="sm_90a"):
    return interpreter.run(lowered(function, *arguments, target=target), *arguments)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def chain(x, y, z):
    return 0.5 * np.tanh(np.maximum(x * y + z, 0) - x) + sigmoid(y) / (2 + z * z)


def softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def rms_norm(x, weight):
    wide = x.astype(F32)
    return (wide / np.sqrt((wide * wide).mean(-1, keepdims=True) + 1e-5) * weight).astype(x.dtype)


def add_rms_norm(x, residual, weight):
    return x + residual, rms_norm(x + residual, weight)


def layer_norm(x, gain, bias):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * gain + bias


def group_norm(x, gain):
    groups = x.reshape(len(x), 4, -1)
    groups = (groups - groups.mean(-1, keepdims=True)) / groups.std(-1, keepdims=True)
    return groups.reshape(x.shape) * gain[:, None, None]


def standardize(x):
    return (x - x.mean(0)) / x.std(0)


def rope(x, cos, sin):
    half = x.shape[-1] // 2
    a, b, c, s = x[..., :half], x[..., half:], cos[:, None], sin[:, None]
    return np.concatenate([a * c - b * s, a * s + b * c], -1).astype(x.dtype)


def resize_pool(x):
    return ops.max_pool2d(ops.resize2d(x, (x.shape[2] * 3 // 2,) * 2), 3, 2)


def swiglu(x, gate, up):
    gated = x @ gate.T
    return gated * sigmoid(gated) * (x @ up.T)


def gravity(positions, masses):
    apart = positions[None] - positions[:, None]
    return (apart * (((apart * apart).sum(-1) + 0.1) ** -1.5 * masses)[..., None]).sum(1)


def heat(u):
    for _ in range(16):
        u = u + 0.1 * (np.roll(u, 1, 0) + np.roll(u, -1, 0) + np.roll(u, 1, 1) + np.roll(u, -1, 1) - 4 * u)
    return u


# Each program has shapes in terms of one size, and its loads if it is one kernel.
ONE_KERNEL = {
    "chain": (chain, lambda n: [(n, 8, n)] * 3, 3),
    "softmax": (softmax, lambda n: [(n, 8, n)], 1),
    "add_rms_norm": (add_rms_norm, lambda n: [(n, n), (n, n), (n,)], 3),
    "layer_norm": (layer_norm, lambda n: [(2, n, n), (n,), (n,)], 3),
    "group_norm": (group_norm, lambda n: [(n, 8, 6, n), (8,)], 2),
    "standardize": (standardize, lambda n: [(n, 8 * n)], 1),
    "transpose_add": (lambda x, y: x.T + y, lambda n: [(n, n)] * 2, 2),
    "rope": (rope, lambda n: [(2, n, 8, 128), (n, 64), (n, 64)], 4),
    "resize_pool": (resize_pool, lambda n: [(2, 3, n, n)], 1),
    "gemv": (lambda w, x: w @ x, lambda n: [(n, n), (n,)], 2),
    "linear": (lambda x, w, bias: np.maximum(x @ w + bias, 0), lambda n: [(2, n, n), (n, n), (n,)], 3),
    "swiglu": (swiglu, lambda n: [(n, n), (2 * n, n), (2 * n, n)], 3),
    "scan_of_map": (lambda x: np.cumsum(np.maximum(x, 0), 1) * 2, lambda n: [(n, n)], 1),
    "siblings": (lambda x: (x.min(1), x.max(1), x.argmax(1)), lambda n: [(n, n)], 1),
    "gravity": (gravity, lambda n: [(n, 3), (n,)], 7),
}


@pytest.mark.parametrize("target", ["sm_90a", "opencl-cpu"])
@pytest.mark.parametrize("size", [37, 2048])
@pytest.mark.parametrize("name", ONE_KERNEL)
def test_fused_kernel_loads_each_input_once(name, size, target):
    function, shapes, loads = ONE_KERNEL[name]
    (node,) = kernels(function, *(blank(*shape) for shape in shapes(size)), target=target)
    assert len(list(node.iter_loads())) == loads


@pytest.mark.parametrize("name", ONE_KERNEL)
def test_fused_kernel_gives_numpys_result(name):
    function, shapes, _ = ONE_KERNEL[name]
    arguments = [noise(*shape) + number / 8 for number, shape in enumerate(shapes(22))]
    expected = function(*(each.astype(np.float64) for each in arguments))
    expected = expected if isinstance(expected, tuple) else (expected,)
    for found, wanted in zip(fused_results(function, *arguments), expected, strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-4, atol=1e-4)


def test_rope_is_written_out_with_linear_unguarded_accesses():
    (node,) = kernels(rope, blank(8, 512, 32, 128, dtype=BF16), blank(512, 64), blank(512, 64))
    for load in node.iter_loads():
        assert not load.access.data.guards
        assert linearize(load.access.data.indices, get_indexed_shape(load.source)).depth == 0


def test_map_has_one_axis():
    (node,) = kernels(chain, *(blank(5, 6, 7) for _ in range(3)))
    assert list(map(extent_of, node.parallel_axes)) == [210]


def test_gather_joins_scatter_add():
    def spread(x, sources, destinations):
        total = np.zeros_like(x)
        np.add.at(total, destinations, x[sources])
        return total

    fill, scatter = kernels(spread, blank(1000, 64), blank(5000, dtype=I32), blank(5000, dtype=I32))
    assert not fill.inputs and len(scatter.inputs) == 3


@pytest.mark.parametrize(
    "use", [lambda y: y[:2] * 2, lambda y: y[::2].sum(), lambda y: np.pad(y, 1)[:4], lambda y: y[-1:], lambda y: y + 1]
)
def test_fused_gather_checks_every_index(use):
    with pytest.raises(IndexError):
        fused_results(lambda x, indices: use(x[indices]), noise(10), np.array([0, 1, 2, 10, 4, 5]))


def test_contractions_keep_their_form():
    x, weight = blank(4, 256, 512, dtype=BF16), blank(1024, 512, dtype=BF16)
    (node,) = kernels(swiglu, x, weight, weight.copy())
    found = match_matmul(node)
    assert [list(map(extent_of, axes)) for axes in (found.batch_axes, found.m_axes, found.n_axes)] == [
        [],
        [1024],
        [1024],
    ]
    assert len(found.terms) == 2 and found.terms[0].left is found.terms[1].left
    (node,) = kernels(lambda w, v: w @ v, weight, blank(512, dtype=BF16))
    assert match_matmul(node) is None


@pytest.mark.parametrize(
    ("rows", "depth", "dtype", "target", "count"),
    [
        (128, 768, BF16, "sm_90a", 2),
        (4096, 768, BF16, "sm_90a", 4),
        (128, 64, BF16, "sm_90a", 4),
        (128, 768, F32, "sm_90a", 4),
        (128, 768, BF16, "opencl-cpu", 4),
    ],
)
def test_brief_products_of_one_operand_go_in_threes(rows, depth, dtype, target, count):
    def projections(x, *weights):
        return [x @ each.T for each in weights]

    arguments = blank(rows, depth, dtype=dtype), *(blank(768, depth, dtype=dtype) for _ in range(4))
    assert len(kernels(projections, *arguments, target=target)) == count


def test_residual_is_an_epilogue_and_its_square_is_not_stored():
    def block(x, gain, weight):
        hidden = x + rms_norm(x, gain) @ weight
        return hidden, rms_norm(hidden, gain)

    nodes = kernels(block, blank(512, 512, dtype=BF16), blank(512, dtype=BF16), blank(512, 512, dtype=BF16))
    assert [len(node.results) for node in nodes] == [1, 1, 1]
    assert match_matmul(nodes[1]) is not None and len(nodes[1].inputs) == 3


def test_boundary_conditions_are_selects_unless_the_grid_is_large():
    def step(u):
        u = u + np.roll(u, 1, 0)
        u[0], u[-1], u[:, 0] = 0, 1, np.arange(len(u))
        return u

    assert [len(kernels(step, blank(size, size))) for size in (256, 4096)] == [1, 4]
    np.testing.assert_array_equal(fused_results(step, noise(9, 9))[0], step(noise(9, 9)))


def test_costly_elements_make_a_row_long():
    def total(x):
        return (np.tanh(np.sin(x) ** np.cos(x)) + np.log(x)).sum()

    assert [len(kernels(each, blank(30_000))) for each in (lambda x: x.sum(), total)] == [1, 2]


@pytest.mark.parametrize("size", [32, 4096])
def test_long_stencil_does_not_blow_up(size):
    nodes = kernels(heat, blank(size, size))
    assert len(nodes) <= 16
    assert max(len(list(node.iter_loads())) for node in nodes) <= 25


def test_unrolled_loop_is_cut_into_equal_kernels():
    def iterate(x, c):
        for _ in range(300):
            x = np.tanh(x * c - x) * x + np.abs(x) / c
        return x

    nodes = kernels(iterate, blank(100), blank(100))
    assert max(len(list(node.body.ops)) for node in nodes) <= costs.MAX_BODY_OPS + 8
    assert len(nodes) >= 5 and len({node.members.data for node in nodes}) <= 3


def test_fusion_respects_parameter_limit():
    arguments = [np.full(1, number, F32) for number in range(300)]
    nodes = kernels(lambda *terms: sum(terms), *arguments)
    assert max(len(node.inputs) + len(node.results) for node in nodes) <= costs.get_parameter_limit()
    assert fused_results(lambda *terms: sum(terms), *arguments) == [[44850]]


def test_long_chain_of_views_needs_no_deep_recursion():
    def shuffle(x):
        for _ in range(300):
            x = np.roll(x.reshape(4, 6).T, 1).reshape(24) + 1
        return x

    x = np.arange(24)
    np.testing.assert_array_equal(fused_results(shuffle, x)[0], shuffle(x))


@pytest.mark.parametrize("half", [np.float16, BF16])
def test_explicit_cast_rounds_for_its_readers_only(half):
    def both(x):
        wide = x + x
        narrow = wide.astype(half)
        return narrow, narrow.T.astype(F32), (wide * wide).T

    x = noise(16, 16)
    for found, wanted in zip(fused_results(both, x), both(x), strict=True):
        np.testing.assert_array_equal(found, wanted)


@pytest.mark.parametrize("shape", [(8, 100), (100_000,)])
def test_recomputed_half_equals_its_maximum(shape):
    def peaks(x):
        square = x * x
        return square == square.max(-1, keepdims=True)

    assert fused_results(peaks, noise(*shape, dtype=np.float16))[0].any(-1).all()


LONG_ROWS = {
    "sum": (lambda x: x.sum(), (200_003,), 2),
    "argmax": (lambda x: np.round(x).argmax(), (200_003,), 2),
    "columns": (lambda x: x.mean(0), (50_000, 3), 2),
    "channels": (lambda x: x.max((0, 2)), (40, 3, 1001), 2),
    "cumsum": (lambda x: np.cumsum(np.abs(x)), (100_003,), 3),
    "softmax": (softmax, (2, 70_001), 5),
    "softmax_class": (ops.softmax, (2, 70_001), 5),
    "stored_on_the_way": (lambda x: (x * 2, (x * 2).sum()), (100_003,), 2),
    "gram": (lambda x: x.T @ x, (4003, 12), 2),
}


@pytest.mark.parametrize("name", LONG_ROWS)
def test_long_rows_are_split(name):
    function, shape, count = LONG_ROWS[name]
    x = noise(*shape)
    assert len(kernels(function, x, target="opencl-gpu")) == count
    expected = function(x.astype(np.float64))
    expected = expected if isinstance(expected, tuple) else (expected,)
    for found, wanted in zip(fused_results(function, x, target="opencl-gpu"), expected, strict=True):
        np.testing.assert_allclose(found, wanted, rtol=0, atol=1e-5 * np.abs(wanted).max())


def test_cpu_needs_few_parts():
    first, _ = kernels(lambda x: x.sum(), blank(1 << 24), target="opencl-cpu")
    assert list(map(extent_of, first.parallel_axes)) == [32]
    assert len(kernels(softmax, blank(16, 1 << 20), target="opencl-cpu")) == 1


def test_plan_gives_members_lines_bytes_and_reasons():
    def layer(x, weight):
        weights = np.exp(x)
        return np.tanh(weights @ weight)

    first, second = fusion_plan(traced(layer, blank(64, 64), blank(64, 64)), "sm_90a")
    tensor, line = 64 * 64 * 4, layer.__code__.co_firstlineno
    assert (first.members, first.lines, first.cuts) == (("exp",), ((__file__, line + 1),), ())
    assert (second.members, second.lines) == (("matmul", "tanh"), ((__file__, line + 2),))
    assert (second.bytes_before, second.bytes_after) == (5 * tensor, 3 * tensor)
    (cut,) = second.cuts
    assert cut.producer == 0 and "a contraction takes only views" in cut.reason


def test_relu_comes_before_the_rounding_to_bf16(device):
    function = gaia.jit(lambda x: gaia.ops.relu(x.astype(ml_dtypes.bfloat16)), device)
    x = np.array([-np.inf, -1.004, -1e-45, 0, 1.004, 1.003, 3.4e38, np.nan], np.float32)
    np.testing.assert_array_equal(function(x).astype("f"), np.maximum(x.astype(ml_dtypes.bfloat16).astype("f"), 0))
    assert "from_bf16" not in function.lower(x, target="sm_90a").ir("domain")


def test_maximum_that_is_rounded_for_another_kernel_still_bounds_its_row():
    def function(x, y):
        scores = x * 0.3
        peak = scores.max(-1, keepdims=True)
        weights = np.exp(scores - peak)
        return weights / weights.sum(-1, keepdims=True), y * peak

    x = (noise(300, 512) * 1e6).astype(ml_dtypes.bfloat16)
    weights, _ = fused_results(function, x, x[:, :7].copy())
    np.testing.assert_allclose(weights.astype(np.float32).sum(-1), 1, rtol=2**-7)


GATES = {
    "halves": (1, lambda x, w: sigmoid((h := np.split(x @ w.T, 2, -1))[0]) * h[1]),
    "alternate rows of the weights": (1, lambda x, w: sigmoid((h := x @ w.T)[..., 0::2]) * h[..., 1::2]),
    "alternate columns of the weights": (2, lambda x, w: (h := x @ w)[..., 0::2] * h[..., 1::2]),
    "one half has gaps": (2, lambda x, w: (h := x @ w)[..., :48] * h[..., 1::2]),
    "the product is kept too": (2, lambda x, w: ((h := x @ w)[..., :48] * h[..., 48:], h)),
}


@pytest.mark.parametrize("name", GATES)
def test_gated_product_is_not_stored(name):
    (count, function), x, w = GATES[name], noise(2, 40, 96), noise(96, 96) / 8
    assert len(kernels(function, x, w)) == count
    expected = function(x, w)
    for found, wanted in zip(
        fused_results(function, x, w), expected if name.endswith("too") else [expected], strict=True
    ):
        np.testing.assert_allclose(found, wanted, rtol=1e-4, atol=1e-4)
