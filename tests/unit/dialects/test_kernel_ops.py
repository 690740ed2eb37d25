"""Kernels written by hand at the `kernel` tier."""

from contextlib import nullcontext

import numpy as np
import pytest
from scheduled import require_subgroups
from single_ops import format_argument_name, get_array_type, make_random_operand

import gaia
from gaia.dialects.elements import F16, F32, F64, I32, I64, U32, U64, buffer_type
from gaia.dialects.parsing import parse_module
from gaia.dialects.target import get_target
from gaia.runtime.discovery import get_device

THREADS = 64


@pytest.fixture(params=["own", "opencl-gpu-intel"])
def target(request, compiled_device):
    """The device's own, and one with OpenCL's subgroups."""
    if request.param != "own":
        require_subgroups(compiled_device)
    return get_target(get_device(compiled_device).target if request.param == "own" else request.param)


def program(body, arrays, initial, threads=THREADS):
    """One group runs `body` on %a, %b, ... and %out, which starts as `initial`. %thread is its number."""
    names = [*map(format_argument_name, range(len(arrays))), "%out"]
    pairs = list(zip(names, [*arrays, initial], strict=True))
    buffers = ", ".join(f"{name}: {buffer_type(array.shape, array.dtype)}" for name, array in pairs)
    tensors = ", ".join(f"{name}: {get_array_type(array)}" for name, array in pairs)
    return parse_module(f"""
    kernel.func @threads grid = [1] group = [{threads}] outputs = 1 shared = 1024 ({buffers}) {{
      %thread = kernel.id thread
      %zero = kernel.literal 0 : i32
      %one = kernel.literal 1 : i32
      {body}
    }}
    func.func @main({tensors}) -> {get_array_type(initial)} {{
      %result = domain.call @threads {", ".join(names)} initialized = [0] : {get_array_type(initial)}
      func.return %result : {get_array_type(initial)}
    }}""")


def check(device, body, arrays, expected, initial=None, threads=THREADS, target=None):
    initial = np.zeros_like(expected) if initial is None else initial
    module = program(body, arrays, initial, threads)
    result = gaia.compile(module, device, target=target and target.name)(*arrays, initial)
    np.testing.assert_array_equal(result, expected, strict=True)


@pytest.mark.parametrize("level", ["subgroup", "lane"])
def test_ids(compiled_device, target, level):
    expected = divmod(np.arange(THREADS, dtype=I32), target.subgroup_size)[level == "lane"]
    check(compiled_device, f"%id = kernel.id {level}\nkernel.store %id, %out, %thread", [], expected, target=target)


@pytest.mark.parametrize("dtype", [I32, F32, U64, F64], ids=str)
@pytest.mark.parametrize("mode", ["index", "xor", "up"])
def test_shuffle(compiled_device, target, mode, dtype):
    size, a = target.subgroup_size, make_random_operand((THREADS,), dtype)
    lanes = np.arange(size)
    sources = {"index": 0 * lanes + 3, "xor": lanes ^ 3, "up": lanes - 3}[mode]
    expected = a.reshape(-1, size)[:, np.where((sources >= 0) & (sources < size), sources, lanes)].ravel()
    body = f"""
    %own = kernel.load %a, %thread
    %three = kernel.literal 3 : i32
    %other = kernel.shuffle {mode} %own, %three
    kernel.store %other, %out, %thread"""
    check(compiled_device, body, [a], expected, target=target)


def test_ballot(compiled_device, target):
    size, a = target.subgroup_size, make_random_operand((THREADS,), bool)
    expected = (a.reshape(-1, size) << np.arange(size, dtype=U32)).sum(1, U32).repeat(size)
    check(
        compiled_device,
        "%vote = kernel.load %a, %thread\n%votes = kernel.ballot %vote\nkernel.store %votes, %out, %thread",
        [a],
        expected,
        target=target,
    )


UFUNCS = {
    "sum": np.add,
    "max": np.maximum,
    "min": np.minimum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}


@pytest.mark.parametrize("dtype", [I32, U32], ids=str)
@pytest.mark.parametrize("combiner", UFUNCS)
def test_subgroup_reduce(compiled_device, target, combiner, dtype):
    size, a = target.subgroup_size, make_random_operand((THREADS,), I32).astype(dtype)
    body = f"""
    %own = kernel.load %a, %thread
    %all = kernel.subgroup_reduce {combiner} %own
    kernel.store %all, %out, %thread"""
    expected = UFUNCS[combiner].reduce(a.reshape(-1, size), 1, dtype).repeat(size)
    check(compiled_device, body, [a], expected, target=target)


@pytest.mark.parametrize(
    ("combiner", "dtype"),
    [*((name, dtype) for name in UFUNCS for dtype in (I32, U32, I64, U64)), ("sum", F32), ("sum", F64)],
    ids=str,
)
def test_atomic(compiled_device, combiner, dtype):
    a, initial = make_random_operand((THREADS,), I32).astype(dtype), np.array([5, 6], dtype)
    body = f"""
    %value = kernel.load %a, %thread
    %place = kernel.apply and %thread, %one
    kernel.atomic {combiner} %value, %out, %place"""
    # OpenCL has no float atomics: its lowering builds them from kernel.compare_exchange.
    is_missing = dtype in (F32, F64) and compiled_device.startswith("opencl")
    with pytest.raises(gaia.GaiaError, match="atomic has no form in OpenCL") if is_missing else nullcontext():
        check(compiled_device, body, [a], UFUNCS[combiner].reduce([initial, *a.reshape(-1, 2)], 0, dtype), initial)


def test_compare_exchange_has_one_winner(compiled_device):
    body = """
    %free = kernel.literal 0 : ui32
    %taken = kernel.literal 9 : ui32
    %found = kernel.compare_exchange %out, %zero, %free, %taken
    %won = kernel.apply eq %found, %free
    kernel.atomic sum %one, %out, %one, %won"""
    check(compiled_device, body, [], np.array([9, 1], I32))


def test_constant_and_private_memory(compiled_device):
    body = """
    %table = kernel.constant dense [-0.0, 2.5] : memref<2xf32>
    %own = kernel.private : memref<2xf32>
    %pair = kernel.load %table, %zero : vector<2xf32>
    %swapped = kernel.pick %pair lanes = [1, 0]
    kernel.store %swapped, %own, %zero
    %place = kernel.apply and %thread, %one
    %value = kernel.load %own, %place
    kernel.store %value, %out, %thread"""
    check(compiled_device, body, [], np.resize(np.array([2.5, -0.0], F32), THREADS))


def test_async_copy_through_shared_memory(compiled_device):
    a = make_random_operand((THREADS, 4))
    body = """
    %buffer = kernel.shared offset = 0 : memref<256xf32>
    %four = kernel.literal 4 : i32
    %last = kernel.literal 252 : i32
    %place = kernel.apply times %thread, %four
    %wanted = kernel.apply gt %thread, %zero
    kernel.async_copy %a, %place, %buffer, %place, %wanted elements = 4
    kernel.order copy_commit
    kernel.async_wait pending = 0
    kernel.barrier
    %mirror = kernel.apply sub %last, %place
    %values = kernel.load %buffer, %mirror : vector<4xf32>
    kernel.store %values, %out, %place"""
    check(compiled_device, body, [a], np.concatenate([a[:0:-1], np.zeros((1, 4), F32)]))


def test_return_and_loops(compiled_device):
    body = """
    %limit = kernel.literal 10 : i32
    %late = kernel.apply ge %thread, %limit
    scf.if %late {
      kernel.return
    }
    %total = scf.for %step = %zero to %thread step %one iter_args(%sum = %zero) -> (i32) : i32 {
      %next = kernel.apply add %sum, %step
      scf.yield %next : i32
    }
    kernel.store %total, %out, %thread"""
    expected = np.array([sum(range(thread)) if thread < 10 else -1 for thread in range(THREADS)], I32)
    check(compiled_device, body, [], expected, np.full(THREADS, -1, I32))


def test_trap_raises_and_the_device_goes_on(compiled_device):
    body = """
    %value = kernel.load %a, %thread
    %negative = kernel.apply lt %value, %zero
    scf.if %negative {
      kernel.trap message = "a count is negative"
    }
    kernel.store %value, %out, %thread"""
    counts = np.arange(THREADS, dtype=I32)
    compiled = gaia.compile(program(body, [counts], counts), compiled_device)
    with pytest.raises(IndexError, match="a count is negative"):
        compiled(counts - 1, counts)
    np.testing.assert_array_equal(compiled(counts + 1, counts), counts + 1)


MMA = """
%two = kernel.literal 2 : i32
%left_place = kernel.apply shl %thread, %two
%right_place = kernel.apply shl %thread, %one
%left = kernel.load %a, %left_place : vector<4xui32>
%right = kernel.load %b, %right_place : vector<2xui32>
%start = kernel.literal 1.0 : f32
%s0, %s1, %s2, %s3 = kernel.mma f16 %left, %right, %start, %start, %start, %start
%sums = kernel.pack %s0, %s1, %s2, %s3
kernel.store %sums, %out, %left_place"""


def fragments(matrix):
    """What each of 32 threads holds of a matrix: a pair from each 8 x 8 block, down the blocks first."""
    rows, columns = matrix.shape
    return matrix.reshape(rows // 8, 8, columns // 8, 4, 2).transpose(1, 3, 2, 0, 4).reshape(32, -1)


def test_mma(compiled_device):
    a, b = (make_random_operand(shape, I32).astype(F16) for shape in ((16, 16), (16, 8)))
    arrays, expected = [fragments(a).view(U32), fragments(b.T).view(U32)], fragments(a.astype(F32) @ b + 1)
    if compiled_device.startswith("cuda"):
        check(compiled_device, MMA, arrays, expected, threads=32)
        return
    with pytest.raises(gaia.GaiaError, match="mma has no form in OpenCL"):
        check(compiled_device, MMA, arrays, expected, threads=32)
    assert "mma.sync.aligned.m16n8k16" in gaia.lower(program(MMA, arrays, expected, 32), "sm_80").source
