"""A value has one bit pattern wherever it is computed, and 16-bit work that reaches a comparison rounds as NumPy's."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

import gaia
from gaia import ops

HALF_TYPES = [np.float16, bfloat16]


def make_uniform(shape, dtype, low=-2, high=2, seed=0):
    return np.random.default_rng(seed).uniform(low, high, shape).astype(dtype)


def assert_matches_eager(function, arguments, device, **options):
    actual = gaia.jit(function, device=device, **options)(*arguments)
    for index, expected in enumerate(function(*arguments)):
        np.testing.assert_array_equal(actual[index], expected, f"result {index}", strict=True)


@pytest.mark.parametrize("target", [None, "opencl-gpu"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_cosine_equals_its_maximum_beside_sine(device, dtype, target):
    def select_sine_at_maximum(x):
        cosine = np.cos(x)
        return np.where(cosine == cosine.max(0), np.sin(x), 0).sum(0)

    if target and not device.startswith("opencl"):
        pytest.skip("the target is OpenCL's")
    x = make_uniform((6, 200), dtype, 1, 3)
    actual = gaia.jit(select_sine_at_maximum, device=device, target=target)(x)
    np.testing.assert_allclose(actual, select_sine_at_maximum(x), rtol=1e-5)


UNARY_FUNCTIONS = [
    np.exp, np.exp2, np.expm1, np.log, np.log1p, np.sin, np.cos, np.tan, np.arcsin, np.arccos, np.arctan, np.sinh,
    np.cosh, np.tanh, np.cbrt, ops.erf, ops.rsqrt, lambda x: x**x, lambda x: np.arctan2(x, 1 - x),
]  # fmt: skip


@pytest.mark.sampled(one_in=2)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_elementary_functions_ignore_vector_width(device, dtype):
    evaluate = gaia.jit(lambda x: [function(x) for function in UNARY_FUNCTIONS], device=device, dynamic=False)
    x = make_uniform(256, dtype, 0, 1)
    expected = np.stack(evaluate(x))
    for width in (1, 2):
        actual = np.concatenate([np.stack(evaluate(part)) for part in x.reshape(-1, width)], axis=1)
        np.testing.assert_array_equal(actual, expected, f"width {width}")


def test_elementary_functions_ignore_constant_folding(device):
    """Each piece of a short concatenation is compiled apart, so that there the argument is a literal."""
    constants = make_uniform(3, np.float32, 0, 1)

    def evaluate(x):
        padded = np.concatenate([x[:, :1], *(np.full_like(x[:, :1], constant) for constant in constants)], 1)
        return [function(padded) for function in UNARY_FUNCTIONS]

    x = np.tile(np.concatenate([constants[:1], constants]), (32, 1))
    expected = gaia.jit(lambda x: [function(x) for function in UNARY_FUNCTIONS], device=device)(x)
    np.testing.assert_array_equal(gaia.jit(evaluate, device=device)(x), expected)


def test_trigonometric_functions_ignore_other_lanes(device):
    evaluate = gaia.jit(lambda x: (np.sin(x), np.cos(x), np.tan(x)), device=device)
    x = make_uniform((64, 16), np.float32) * np.logspace(-30, 6, 64, dtype=np.float32)[:, None]
    expected = np.stack(evaluate(x))[..., 1:]
    for neighbor in (2.0**23, 1e30, np.inf, np.nan):
        x[:, 0] = neighbor
        actual = np.stack(evaluate(x))
        np.testing.assert_array_equal(actual[..., 1:], expected, f"beside {neighbor}")
        with np.errstate(invalid="ignore"):
            np.testing.assert_allclose(actual, [np.sin(x), np.cos(x), np.tan(x)], rtol=1e-6)


@pytest.mark.parametrize("target", [None, "opencl-gpu"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_loop_recurrence_is_not_reassociated(device, dtype, target):
    def iterate(zero, factor, step):
        product = ops.fori_loop(0, 200, lambda _, x: x * factor, zero)
        total = ops.fori_loop(0, 200, lambda _, x: x + step, zero)
        difference = ops.fori_loop(0, 200, lambda _, x: x - step - factor, zero)
        return product, total, difference

    if target and not device.startswith("opencl"):
        pytest.skip("the target is OpenCL's")
    assert_matches_eager(iterate, (dtype(0), dtype(1e30), dtype(0.1)), device, target=target)


def test_unrolled_arithmetic_is_not_reassociated_or_contracted(device):
    def evaluate(x):
        return sum(x[index] for index in range(32)), x * x - x[::-1], x / 3, (x + 1e4) - 1e4

    assert_matches_eager(evaluate, (make_uniform(32, np.float32),), device)


@pytest.mark.parametrize("dtype", HALF_TYPES)
@pytest.mark.filterwarnings("ignore:overflow")
def test_16_bit_work_rounds_before_discontinuous_ops(device, dtype):
    def evaluate(x, y, expected):
        chain = (x * y + x) * y - x / y
        return (
            x * dtype(3) == expected,
            chain > y,
            np.floor(chain * dtype(40)),
            (chain * dtype(100)).astype(np.int32),
            (x * y).astype(np.float32) * 2 < x.astype(np.float32) * y * 2,
            np.sign(x * y / y - x),
            np.isinf(x * dtype(60000) / dtype(60000)),
            (x + y) * dtype(9) % y,
        )

    x = make_uniform(500, dtype)
    assert_matches_eager(evaluate, (x, make_uniform(500, dtype, 0.5, 2, seed=1), x * dtype(3)), device)


@pytest.mark.sampled(one_in=2)
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("dtype", HALF_TYPES)
def test_16_bit_rounding_passes_through_reductions_and_views(device, dtype, dynamic):
    def evaluate(x, y, indices):
        ties = (x * y + dtype(200)) - dtype(200)
        peak = np.maximum(x * x + y, dtype(0)).max(1)
        moved = np.concatenate([x * y - y, x], 1)[:, indices].T
        return ties.argmax(1), np.argsort(ties, 1, kind="stable"), (peak * dtype(500)).astype(int), moved * moved > 1

    arguments = make_uniform((37, 30), dtype), make_uniform((37, 30), dtype, seed=1), np.arange(0, 60, 2)
    assert_matches_eager(evaluate, arguments, device, dynamic=dynamic)


@pytest.mark.parametrize("dtype", HALF_TYPES)
def test_16_bit_rounding_passes_through_control_flow(device, dtype):
    def evaluate(x, y):
        def step(state):
            count, value = state
            return count + 1, value * y + x

        counted = ops.fori_loop(0, 3, lambda _, value: value * y + x, x * y - y)
        _, repeated = ops.while_loop(lambda state: state[0] < 3, step, (np.int32(0), x * x - y))
        selected = ops.cond(x[0] < 5, lambda: x * y * y + y, lambda: x)
        return [(each * dtype(1024)).astype(np.int32) for each in (counted, repeated, selected)]

    assert_matches_eager(evaluate, (make_uniform(200, dtype), make_uniform(200, dtype, -1, 1, seed=1)), device)


def test_16_bit_product_rounds_before_comparison(device):
    a = np.random.default_rng(0).integers(0, 40, (32, 32)).astype(np.float16)
    assert_matches_eager(lambda a, b: (a @ a == b, (a * a).sum(1).astype(int)), (a, a @ a), device)


def test_16_bit_rounding_applies_to_ir_text(device):
    program = """
    func.func @main(%x: tensor<300xf16>, %y: tensor<300xf16>) -> tensor<300xi1> {
      %cube = tensorop.map %x : tensor<300xf16> (%a: f16) {
        %square = tensorop.scalar mul %a, %a : f16
        %result = tensorop.scalar mul %square, %a : f16
        tensorop.yield %result
      }
      %sum = opnode.elementwise add %cube, %x : tensor<300xf16>
      %equal = opnode.elementwise eq %sum, %y : tensor<300xi1>
      func.return %equal : tensor<300xi1>
    }
    """
    x = make_uniform(300, np.float16)
    assert gaia.compile(program, device)(x, x * x * x + x).all()


@pytest.mark.parametrize("dtype", HALF_TYPES)
def test_stored_16_bit_result_equals_its_uses(device, dtype):
    def evaluate(x):
        total = x.sum(1)
        return total, total.astype(np.float32)

    total, widened = gaia.jit(evaluate, device=device)(make_uniform((40, 64), dtype))
    np.testing.assert_array_equal(widened, total.astype(np.float32))


def test_continuous_16_bit_work_is_not_rounded():
    lowered = gaia.jit(lambda x: np.maximum(x * x + x, 0).max(1)).lower(np.zeros((8, 64), np.float16), target="sm_90a")
    assert "to_f16" not in lowered.ir("opnode")


@pytest.mark.parametrize(("dtype_name", "dynamic"), [("bfloat16", False), ("float16", True), ("float32", False)])
def test_amax_gradient_of_recomputed_value_matches_eager(device, dtype_name, dynamic):
    torch = pytest.importorskip("torch")

    def pool(x, weight):
        pair_sums = (x * weight).unflatten(1, (5, 2)).sum(2)
        return (x * weight).amax(1) + ((x * x + weight) * x).float().amin(1) + pair_sums.amax(1)

    torch._dynamo.reset()
    generator = torch.Generator().manual_seed(0)
    x, weight = (torch.randn(shape, generator=generator).to(getattr(torch, dtype_name)) for shape in ((60, 10), (10,)))
    x.requires_grad_()
    compiled = torch.compile(pool, backend="gaia", dynamic=dynamic, options={"device": device})
    expected, actual = (torch.autograd.grad(function(x, weight).sum(), x)[0] for function in (pool, compiled))
    torch.testing.assert_close(actual, expected, rtol=0.03, atol=0.03)
