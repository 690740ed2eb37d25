"""Run-time sizes, against NumPy."""

import pickle
import re
import sys

import ml_dtypes
import numpy as np
import pytest
from counting import count_compilations
from random_programs import generate_random_program
from random_sizes import check_sizes

import gaia
from gaia import ops
from gaia.cli import main
from gaia.dialects.index import make_variable
from gaia.dialects.index.solving import compute_interval


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def softmax(x):
    e = np.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def attention(q, k, v):
    causal = np.arange(q.shape[-2])[:, None] >= np.arange(k.shape[-2])
    return softmax(np.where(causal, q @ k.mT / 4, -np.inf)) @ v


def differences(x):
    x[1:] -= x[:-1].copy()
    x[-1] = len(x)
    return x.sum(0)


def histogram(x):
    counts = np.zeros(4, np.float32)
    np.add.at(counts, (x > 0) + 2 * (abs(x) > 1), x)
    return counts


def with_special_rows(n):
    x = normal(4, n)
    x[0], x[1, -1], x[2, 0] = -np.inf, np.nan, np.inf
    return [x]


WEIGHTS, TABLE = normal(24, 40), normal(48, 24)

CASES = {
    "rows": (softmax, lambda n: [normal(n, 50)]),
    "columns": (softmax, with_special_rows),
    "statistics": (lambda x: (x.mean(0), x.var(), x.argmax(0), x.min(), (x < 9).all()), lambda n: [normal(n, 20)]),
    "products of all": (lambda x: (x.prod(1), np.nanmax(x, 1), np.cumsum(x, 1)), lambda n: [normal(3, n) / 8 + 1]),
    "shape arithmetic": (lambda x: x / len(x) ** 0.5 + np.arange(len(x), 0, -1), lambda n: [normal(n)]),
    "ends": (lambda x: (x[-1], x[::-1], x[1:] - x[:-1], x[len(x) // 2 :]), lambda n: [normal(n, 3)]),
    "joins": (lambda x: np.concatenate([x, 2 * x, np.pad(x, ((2, 3), (0, 0)))]), lambda n: [normal(n, 4)]),
    "merged axes": (lambda x: np.tanh(x.reshape(-1, 24) @ WEIGHTS).reshape(3, -1, 40), lambda n: [normal(3, n, 24)]),
    "merged result": (lambda x: (x.reshape(-1, 5) + 1, x.reshape(-1)[[0, 7, -2]]), lambda n: [normal(3, n, 5)]),
    "split axes": (lambda x: (x.reshape(2, -1), np.cumsum(x.T)[2:], x.T.ravel() + x.ravel()), lambda n: [normal(n, 6)]),
    "depth": (lambda x: x.T @ x, lambda n: [normal(n, 24)]),
    "square": (lambda x: x @ x.T + np.eye(len(x), dtype=np.float32), lambda n: [normal(n, 24)]),
    "table": (lambda x: x + TABLE[: len(x)], lambda n: [normal(n, 24)]),
    "attention": (attention, lambda n: [normal(2, n, 16), normal(2, n, 16) + 1, normal(2, n, 16) - 1]),
    "gather": (lambda x, at: x[at], lambda n: [normal(n, 7), np.arange(-n, n, 2)]),
    "scatter": (histogram, lambda n: [normal(n)]),
    "writes": (differences, lambda n: [normal(n, 4)]),
    "strides": (lambda x, y: 2 * x + y, lambda n: [normal(9, n).T, normal(48, 20)[:n, 3:12][::-1]]),
    "unaligned": (lambda x: x + 1, lambda n: [normal(50)[1 : n + 1]]),
    "transform": (lambda x: abs(np.fft.rfft(x)), lambda n: [normal(n, 16)]),
}


def assert_agrees(compiled, arguments, tolerance=2e-4):
    copies = [each.copy() for each in arguments]
    with np.errstate(all="ignore"):
        results = compiled(*arguments), compiled.__wrapped__(*copies)
    ours, theirs = (each if isinstance(each, tuple) else (each,) for each in results)
    for found, expected in zip([*ours, *arguments], [*theirs, *copies], strict=True):
        np.testing.assert_allclose(found, expected, rtol=tolerance, atol=tolerance, strict=True)


def check_case(name, device, **options):
    function, make = CASES[name]
    compiled = gaia.jit(function, device, dynamic=True, buckets=[48], **options)
    assert_agrees(compiled, make(9))
    with count_compilations() as built:
        for size in (5, 24, 33, 16, 46, 4):
            assert_agrees(compiled, make(size))
    assert len(built) == 1


@pytest.mark.sampled(one_in=4)
@pytest.mark.parametrize("name", CASES)
def test_dynamic_program_takes_every_size(name, device):
    check_case(name, device)


@pytest.mark.sampled(one_in=4)
@pytest.mark.parametrize("name", CASES)
def test_gpus_schedules_take_every_size(name):
    check_case(name, "interpreter", target="sm_90a", passes={"domain": []})


def test_images_of_any_height(device):
    signal, weights = pytest.importorskip("scipy.signal"), normal(1, 1, 3, 3)
    compiled = gaia.jit(lambda x: ops.conv2d(ops.conv2d(x, weights, padding=1) + 1, weights), device, dynamic={0: 2})
    for x in (normal(1, 1, 9, 6), normal(1, 1, 20, 6)):
        expected = signal.correlate2d(signal.correlate2d(x[0, 0], weights[0, 0], "same") + 1, weights[0, 0], "valid")
        np.testing.assert_allclose(compiled(x)[0, 0], expected, rtol=1e-4, atol=1e-4)


def block(x, weights):
    heads = (x @ weights).reshape(*x.shape[:2], 2, 64).swapaxes(1, 2)
    return x + ops.attention(heads, heads, heads, causal=True).swapaxes(1, 2).reshape(x.shape) @ weights


def test_tensor_cores_skip_the_padding(tile_device):
    options = {} if tile_device.startswith("cuda") else {"target": "sm_90a", "passes": {"domain": []}}
    compiled = gaia.jit(block, tile_device, dynamic={"x": 1}, buckets=[512], **options)
    for size in (70, 300):
        x, weights = (each.astype(ml_dtypes.bfloat16) for each in (normal(2, size, 128), normal(128, 128) / 16))
        expected = gaia.jit(block, "interpreter", dynamic=False)(x, weights)
        np.testing.assert_allclose(compiled(x, weights).astype(float), expected.astype(float), rtol=0.02, atol=0.04)
    lowered = compiled.lower(x, weights, target="sm_90a")
    nodes = lowered.ir("opnode").split("opnode.fused")[1:]
    assert sum("opnode.accumulate" in node for node in nodes) == 3
    assert all("opnode.within" in node for node in nodes if "opnode.accumulate" in node)
    assert lowered.source.count("wgmma.mma_async") > 3


def test_rows_of_a_run_time_length_are_not_taken_for_columns():
    compiled = gaia.jit(softmax, dynamic={0: 1}, buckets=[2048])
    assert len(compiled.lower(normal(1024, 300), target="sm_90a").kernels) == 1


def test_fifty_lengths_take_four_programs(compiled_device):
    compiled = gaia.jit(softmax, compiled_device)
    with count_compilations() as built:
        for size in range(1, 2000, 40):
            assert_agrees(compiled, [normal(size, 3)])
    assert len(built) == 4


def test_initially_equal_sizes_can_diverge():
    compiled = gaia.jit(lambda x: x.sum(0)[:, None] + x.T, "interpreter", dynamic={"x": (0, 1)})
    for shape in [(6, 6), (7, 7), (6, 9), (9, 9), (1, 5), (5, 1), (0, 5), (2, 2), (32, 32)]:
        assert_agrees(compiled, [normal(*shape)])


def test_branch_on_a_size_is_followed():
    compiled = gaia.jit(lambda x: x + 1 if len(x) == 7 or len(x) > 40 else np.sin(x), "interpreter", dynamic={0: 0})
    for size in (50, 7, 6, 40, 41, 8, 300):
        assert_agrees(compiled, [normal(size)])


def test_axis_that_is_broadcast_at_one_size_only():
    def function(x):
        return np.broadcast_to(x[:1] if len(x) == 7 else x, x.shape).sum()

    compiled = gaia.jit(function, "interpreter", dynamic={0: 0})
    for size in (6, 7, 8):
        assert_agrees(compiled, [normal(size)])


def test_large_tensor_gets_a_tight_capacity():
    lowered = gaia.jit(lambda x: x[:, None] * x, dynamic={0: 0}).lower(normal(33_000), target="opencl-cpu")
    assert "tensor<40960x40960xf32>" in lowered.ir("tensorop")


def test_trace_time_work_stays_near_the_size():
    def function(x):
        if len(x) > 512:
            pytest.fail("at eight times the size, the inverse costs 512 times as much")
        return np.linalg.inv(2 * np.eye(len(x))) @ x

    assert_agrees(gaia.jit(function, "interpreter", dynamic={0: 0}), [normal(300)])


def test_captured_values_may_change():
    state = {"activation": np.sin}
    compiled = gaia.jit(lambda x: state["activation"](x), "interpreter", dynamic={"x": 0})
    for size, state["activation"] in [(5, np.sin), (6, np.cos), (5, np.cos), (7, np.cos)]:
        assert_agrees(compiled, [normal(size)])
    assert "gaia.partial" in compiled.lower(normal(9), target="opencl-cpu").ir("tensorop")


@pytest.mark.filterwarnings("ignore::gaia.FallbackWarning")
def test_trials_at_other_sizes_leave_no_state_behind(compiled_device):
    class Statistics:
        rows = 0

    own, log, last = Statistics(), [], 0

    def note(x):
        nonlocal last
        own.last = last = len(x)
        log.append(len(x))
        return x + 1 if len(x) < 100 else sys.exit("too long")

    def count(x):
        Statistics.rows += len(x)
        return x + 1

    noting, counting = gaia.jit(note, "interpreter", dynamic={"x": 0}), gaia.jit(count, compiled_device)
    for size in (3, 4, 5):
        noting(normal(size)), counting(normal(size))
    assert (own.last, last, log, Statistics.rows) == (5, 5, [3, 4, 5], 12)


def test_index_in_the_padding_is_out_of_range(device):
    compiled = gaia.jit(lambda x, at: x[at], device, dynamic={"x": 0, "at": 0})
    for wrong in (9, -10):
        with pytest.raises(IndexError, match="out of bounds"):
            compiled(normal(9), np.array([0, 1, wrong]))
    assert_agrees(compiled, [normal(9), np.array([8, -9, 3])])


REFUSED = [
    (lambda x: sum(x[n] for n in range(len(x))), "Python loop over a size"),
    (lambda x: x[:: len(x) // 2].sum(), "the step of a slice depends on a size"),
    (np.sort, "tensorop.sort cannot work along an axis of run-time size"),
    (lambda x: abs(np.fft.fft(x)), "opnode.fft cannot work along"),
    (lambda x: ops.cond(x.sum() > 0, np.sin, np.cos, x), "scf.if cannot stand"),
]


@pytest.mark.parametrize(("function", "cause"), REFUSED)
def test_static_only_op_is_named(function, cause):
    expected = f"test_dynamic_shapes.py:\\d+: these sizes cannot be dynamic: .*{cause}"
    with pytest.raises(gaia.GaiaError, match=expected):
        gaia.jit(function, "interpreter", dynamic={0: 0})(normal(12))


@pytest.mark.parametrize("function", [each for each, _ in REFUSED[:2]])
def test_static_only_op_is_specialised(function, compiled_device):
    automatic = gaia.jit(function, compiled_device)
    for size in (2, 4, 6, 8):
        assert_agrees(automatic, [normal(size)])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dynamic": {"y": 0}}, "dynamic names 'y', which is not an array argument"),
        ({"dynamic": {"x": 2}}, "axis 2 of 'x', which has 2 axes"),
        ({"dynamic": 1}, "dynamic must be True, False or a dict"),
        ({"buckets": [0]}, "buckets must list sizes of at least 2"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(gaia.GaiaError, match=f"test_dynamic_shapes.py:\\d+: .*{message}"):
        gaia.jit(softmax, "interpreter", **options)(normal(3, 4))


OPEN = """
// Each `?` is a size of its own.
func.func @main(%x: tensor<?x?x4xf32>, %scale: f32, %bias: tensor<?xf32>) -> tensor<?x4xf32> {
  %rows = tensorop.reshape %x : tensor<?x4xf32>
  %factor = tensorop.splat %scale
  %scaled = tensorop.binary mul %rows, %factor : tensor<?x4xf32>
  %mean = tensorop.reduce_all mean %bias
  %y = tensorop.binary add %scaled, %mean
  return %y : tensor<?x4xf32>
}"""


def test_open_sizes_in_ir(device):
    program = pickle.loads(pickle.dumps(gaia.compile(OPEN, device, buckets=[8])))
    with count_compilations() as built:
        for batch, length, count in [(2, 3, 4), (8, 2, 8), (5, 5, 5)]:
            x, bias = normal(batch, length, 4), normal(count)
            np.testing.assert_allclose(program(x, 2.0, bias), 2 * x.reshape(-1, 4) + bias.mean(), atol=1e-6)
    assert len(built) == 1
    with pytest.raises(gaia.GaiaError, match=re.escape("argument 0: expected float32[2, 3, 4], not float32[2, 3, 5]")):
        program(normal(2, 3, 5), 2.0, bias)
    with pytest.raises(gaia.GaiaError, match=r"argument 2 must be an array that has the size bias\.0"):
        program(x, 2.0)


def test_gaia_run_takes_open_sizes(tmp_path, capsys):
    (path := tmp_path / "open.mlir").write_text(OPEN)
    assert main.main(["run", str(path), "--device", "interpreter", "--size", "x.0=3", "--size", "x.1=5"]) == 0
    assert "float32[15, 4]" in capsys.readouterr().out


@pytest.mark.sampled(one_in=4)
@pytest.mark.parametrize("batch", range(4))
def test_random_programs_with_a_dynamic_size(batch, device):
    count = 30 if device == "interpreter" else 8
    found = {
        seed: list(check_sizes(generate_random_program(seed), seed, device))
        for seed in range(batch * count, (batch + 1) * count)
    }
    assert {seed: each for seed, each in found.items() if set(each) - {None, "refused"}} == {}
    assert any(None in each for each in found.values())


def test_spread_of_an_index_holds_every_value():
    tile, lane = make_variable("tile", 40), make_variable("lane", 24)
    position = tile * 24 + lane
    for index in (position % 64, position // 7 % 32, 5 - position // 10, position % 100 // 3 + lane, position % 16):
        least, width = compute_interval(index, lane.variables)
        values = index.evaluate({tile.atom: np.arange(40)[:, None], lane.atom: np.arange(24)})
        start = least.evaluate({tile.atom: np.arange(40)[:, None]})
        assert np.all((start <= values) & (values <= start + width))


@pytest.mark.parametrize("function", [lambda x: x[x > 9].max(), lambda x: np.unravel_index(x * 9, x.shape)])
def test_bad_value_raises_the_same_error_as_with_static_sizes(device, function):
    with pytest.raises(ValueError, match=r"test_dynamic_shapes\.py"):
        gaia.jit(function, device, dynamic={"x": 0})(np.arange(5))
