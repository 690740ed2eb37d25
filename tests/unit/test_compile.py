"""`gaia.compile` and `gaia.lower`, as a user with IR in hand meets them."""

import functools
import gc
import itertools
import pickle
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pytest
from ir_samples import EXAMPLES, IRSample
from xdsl.dialects.builtin import StringAttr
from xdsl.passes import ModulePass

import gaia
from gaia.dialects.parsing import parse_module, print_module
from gaia.runtime import program_cache
from gaia.runtime.discovery import get_device
from gaia.runtime.random_inputs import make_random_inputs

SCALE = """func.func @main(%x: tensor<2x3xf32>, %factor: f32) -> tensor<2x3xf32> {
  %f = tensorop.splat %factor
  %y = tensorop.binary mul %x, %f
  return %y : tensor<2x3xf32>
}"""
ACCUMULATE = """func.func @main(%total: tensor<4xi32>, %x: tensor<4xi32>) -> tensor<4xi32>
    attributes {gaia.updates = array<i64: 0>} {
  %sum = tensorop.binary add %total, %x
  return %sum : tensor<4xi32>
}"""
TAKE = """func.func @main(%x: tensor<3xi32>, %at: tensor<2xi64>) -> tensor<2xi32> {
  %y = tensorop.gather %x, %at axis = 0
  return %y : tensor<2xi32>
}"""
X = np.arange(6, dtype=np.float32).reshape(2, 3)


def test_result_is_the_callers(device):
    program = gaia.compile(SCALE, device)
    resident = gaia.to_device(X, device)
    for x in (X, resident):
        results = [program(x, factor) for factor in range(8)]
        np.testing.assert_array_equal(results, [X * factor for factor in range(8)])


def test_replayed_launches_see_new_contents_and_scalars(device):
    def chain(x, factor):
        for _ in range(5):
            x = np.cumsum(x, axis=0).T * factor
        return x

    compiled, x = gaia.jit(chain, device), np.arange(9.0).reshape(3, 3)
    for step, factor in enumerate([1.0] * 6 + [0.0] * 4 + [-0.0] * 4):
        found, expected = np.asarray(compiled(gaia.to_device(x + step, device), factor)), chain(x + step, factor)
        np.testing.assert_array_equal(found, expected)


def test_arguments_constants_and_duplicates_are_returned_as_copies(device):
    program = gaia.compile(
        """func.func @main(%x: tensor<2xi8>) -> (tensor<2xi8>, tensor<2xi8>, tensor<2xi8>, tensor<0x3xf32>) {
          %c = tensorop.constant dense [4, 5] : tensor<2xi8>
          %none = tensorop.constant zeros : tensor<0x3xf32>
          return %x, %c, %c, %none : tensor<2xi8>, tensor<2xi8>, tensor<2xi8>, tensor<0x3xf32>
        }""",
        device,
    )
    x = np.array([1, 2], np.int8)
    for _ in range(2):
        *results, none = program(x)
        for result, expected in zip(results, ([1, 2], [4, 5], [4, 5]), strict=True):
            assert result.tolist() == expected
            result[:] = 0
        assert none.shape == (0, 3)


@pytest.mark.parametrize("view", [slice(4), slice(1, 5), slice(None, None, -2)], ids=str)
@pytest.mark.parametrize("dtype", ["<i4", ">i4"])
def test_updates_reach_the_caller(device, view, dtype):
    memory, expected = np.arange(8).astype(dtype), np.arange(8)
    assert gaia.compile(ACCUMULATE, device)(memory[view], np.full(4, 10, np.int32)) is None
    expected[view] += 10
    np.testing.assert_array_equal(memory, expected)


def test_index_error_names_the_line_and_the_next_call_works(device):
    take, x = gaia.compile(TAKE, device), np.array([10, 20, 30], np.int32)
    with pytest.raises(IndexError, match="<ir>:2: "):
        take(x, np.array([0, 3]))
    assert take(x, np.array([-1, 0])).tolist() == [30, 10]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((X,), r"<ir>:1: the program takes 2 arguments \(float32\[2, 3\], a scalar float32\), not 1"),
        ((X.T, 1.0), r"argument 0: expected float32\[2, 3\], not float32\[3, 2\]"),
        ((X.astype("f8"), 1.0), r"argument 0: expected float32\[2, 3\], not float64\[2, 3\]"),
        ((X.tolist(), 1.0), "argument 0: expected a NumPy, CuPy, torch or other DLPack array, not list"),
        ((X.astype(object), 1.0), "argument 0: object is not an element type"),
        ((np.ma.array(X), 1.0), "argument 0: a MaskedArray has arithmetic of its own"),
        ((X, "1"), "argument 1: expected a scalar float32, not str"),
        ((X, np.float64(1)), r"argument 1: expected a scalar float32, not float64\[\]"),
        ((X, 10**400), "argument 1: the number does not fit float32"),
    ],
)
def test_wrong_arguments_are_named_even_after_a_right_call(arguments, message):
    program = gaia.compile(SCALE, "interpreter")
    program(X, 1.0), program(X, 1)
    with pytest.raises(gaia.GaiaError, match=message):
        program(*arguments)


def test_updated_argument_must_be_writable_and_apart():
    program, x = gaia.compile(ACCUMULATE, "interpreter"), np.zeros(8, np.int32)
    with pytest.raises(gaia.GaiaError, match="writes to argument 0, which overlaps argument 1"):
        program(x[:4], x[2:6])
    with pytest.raises(gaia.GaiaError, match="argument 0: the program writes to it, but it is read-only"):
        program(np.frombuffer(bytes(16), np.int32), x[:4])


@pytest.mark.parametrize("name", ["cuda:99", "opencl:no such chip", "tpu"])
def test_missing_device_is_never_swapped(name):
    with pytest.raises(gaia.GaiaError, match=f"device '{name}'"):
        gaia.compile(SCALE, name)


def test_gaia_device_chooses_the_default(monkeypatch):
    monkeypatch.setenv("GAIA_DEVICE", "interpreter")
    assert gaia.to_device(X).device.name == "interpreter"


def test_out_of_memory_is_an_error_and_the_next_call_works(compiled_device):
    text = """func.func @main(%x: tensor<f32>) -> tensor<1048576x262144xf32> {
      %y = tensorop.broadcast %x : tensor<1048576x262144xf32>
      return %y : tensor<1048576x262144xf32>
    }"""
    with pytest.raises(gaia.GaiaError, match="is out of memory"):
        gaia.compile(text, compiled_device)(np.float32(1))
    np.testing.assert_array_equal(gaia.compile(SCALE, compiled_device)(X, 2.0), 2 * X)


def test_eight_threads_compile_and_call_at_once(device):
    shared = gaia.compile(SCALE, device)

    def work(number):
        own = gaia.jit(lambda x: np.cumsum(x + number % 3, axis=1).sum(0), device)
        for step in range(30):
            np.testing.assert_array_equal(shared(X + number, step), (X + number) * step)
            np.testing.assert_array_equal(own(X + step), np.cumsum(X + step + number % 3, axis=1).sum(0))

    with ThreadPoolExecutor(8) as threads:
        assert len(list(threads.map(work, range(8)))) == 8


def test_calls_and_compilations_keep_no_objects(device):
    def objects_after(rounds):
        for step in range(rounds):
            program_cache._entries.clear()
            double = gaia.jit(lambda x, a: x * a, device, target=get_device(device).target)
            assert [double(X, float(step))[0, 1] for _ in range(20)] == [step] * 20
        gc.collect()
        return len(gc.get_objects())

    # One function and its program are about a thousand objects.
    assert objects_after(3) + 500 > objects_after(20)


def test_new_shapes_fill_only_caches_that_have_a_bound():
    def objects_after(lengths):
        for length, target in itertools.product(lengths, ("sm_90a", "opencl-cpu")):
            x = np.empty((3, length), np.float32)
            assert gaia.jit(lambda x: (x - x.max(1, keepdims=True)).T[1:] @ x).lower(x, target=target).source
        cache_type = type(functools.cache(len))
        for cache in [each for each in gc.get_objects() if type(each) is cache_type]:
            if str(cache.__module__).startswith("gaia.") and cache.cache_info().maxsize is not None:
                cache.cache_clear()
        gc.collect()
        homes = (str(type(each).__module__) for each in gc.get_objects())
        # Dead index expressions wait for their table's next sweep.
        return sum(each.startswith(("gaia.", "xdsl.")) and each != "gaia.dialects.index.expression" for each in homes)

    assert objects_after(range(20, 24)) + 50 > objects_after(range(36, 44))


@pytest.mark.parametrize("name", ['josé "数据"\\.mlir', "\udcff.mlir"], ids=["unicode", "bytes"])
def test_file_name_survives_pickles_and_text(device, tmp_path, name):
    (path := tmp_path / name).write_text("// naïve\n" + SCALE.replace("@main", '@"größe"'))
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(gaia.compile(path, device)))(X, 2.0), 2 * X)
    text = gaia.lower(path, "sm_90a").ir("kernel", locations=True)
    assert gaia.lower(text).ir(locations=True).count(tmp_path.name) >= text.count(tmp_path.name) > 0


def test_pickle_holds_no_device_state(device):
    program = gaia.compile(TAKE, device)
    program(np.zeros(3, np.int32), np.array([0, 1]))
    with pytest.raises(IndexError, match="<ir>:2: "):
        pickle.loads(pickle.dumps(program))(np.zeros(3, np.int32), np.array([0, 3]))


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_ir_with_regions_pickles(path):
    program = gaia.compile(path)
    assert pickle.loads(pickle.dumps(program)).interface == program.interface


@dataclass(frozen=True)
class MulToAdd(ModulePass):
    name = "mul-to-add"

    def apply(self, ctx, op):
        for each in op.walk():
            if each.properties.get("operator") == StringAttr("mul"):
                each.properties["operator"] = StringAttr("add")


def test_users_pass_runs_and_the_users_module_is_kept(device):
    module = parse_module(SCALE)
    before = print_module(module)
    np.testing.assert_array_equal(gaia.compile(module, device)(X, 3.0), X * 3)
    np.testing.assert_array_equal(gaia.compile(module, device, passes={"tensorop": [MulToAdd()]})(X, 3.0), X + 3)
    assert print_module(module) == before


@pytest.mark.parametrize(("target", "keyword"), [("sm_90a", "__global__"), ("opencl-gpu", "kernel")])
def test_lowering_needs_no_device(target, keyword):
    lowered = gaia.lower(SCALE, target)
    marks = {"tensorop": "tensorop.binary", "opnode": "opnode.fused", "domain": "domain.call", "kernel": "kernel.func"}
    assert all(mark in lowered.ir(tier) for tier, mark in marks.items())
    (launch,) = lowered.kernels
    assert keyword in lowered.source and launch.name in lowered.source
    with pytest.raises(gaia.GaiaError, match="unknown tier 'llvm'"):
        lowered.ir("llvm")


@pytest.mark.sampled(one_in=4)
@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_ir_printed_after_each_pass_resumes_to_the_same_bits(compiled_device, path):
    whole = gaia.compile(path, compiled_device)
    inputs = make_random_inputs(whole.interface.arguments)
    expected = whole(*inputs)
    for name, text in (
        IRSample(path.stem, path.read_text(), get_device(compiled_device).target).collect_stages().items()
    ):
        np.testing.assert_array_equal(gaia.compile(text, compiled_device)(*inputs), expected, f"after {name}")
