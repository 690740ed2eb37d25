"""What the interpreter refuses, and how it runs the host function."""

import numpy as np
import pytest
from single_ops import assert_matches, build_module, lower_to_nodes, make_random_operand

from gaia import GaiaError, interpreter
from gaia.dialects import make_context
from gaia.dialects.parsing import parse_module
from gaia.interpreter import fused
from gaia.passes import PlanMemoryPass


@pytest.mark.parametrize(
    ("load", "store", "message"),
    [
        ("[%i + 1]", "[%i]", "reaches index 4 on axis 0"),
        ("[%i - 1]", "[%i]", "reaches index -1 on axis 0"),
        ("[%i]", "[%i] if (%i < 3)", r"element \[3\] of output 0 .* is never stored"),
        ("[%i]", "[%i floordiv 2]", "writes different values to one element"),
    ],
)
def test_undefined_node_result_is_an_error(load, store, message):
    a = make_random_operand((4,))
    lines = f"""opnode.fused parallel = 1 : tensor<4xf32> (%i: !opnode.below<4>) {{
      %x = opnode.load %a{load}
      opnode.store %x{store} output = 0
    }}"""
    with pytest.raises(GaiaError, match=message):
        interpreter.run(build_module(lines, a), a)


def test_wrong_arguments_are_named():
    module = build_module("tensorop.unary exp %a", make_random_operand((4,)))
    with pytest.raises(GaiaError, match=r"must be tensor<4xf32>, not float64 of shape \[4\]"):
        interpreter.run(module, np.zeros(4))
    with pytest.raises(GaiaError, match="takes 1 arguments, not 0"):
        interpreter.run(module)


def test_large_space_runs_in_chunks(monkeypatch):
    monkeypatch.setattr(fused, "MAX_CHUNK_ITERATIONS", 20)
    a = make_random_operand((3, 7, 6))
    assert_matches(interpreter.run(lower_to_nodes(build_module("tensorop.scan sum %a axis = 2", a)), a)[0], a.cumsum(2))


def test_loop_that_depends_on_data():
    module = parse_module("""
    func.func @main(%start: tensor<i32>) -> tensor<i32> {
      %limit = tensorop.constant full 100 : tensor<i32>
      %end = scf.while (%x = %start) : (tensor<i32>) -> tensor<i32> {
        %small = tensorop.binary lt %x, %limit
        %proceed = tensorop.item %small
        scf.condition(%proceed) %x : tensor<i32>
      } do {
      ^body(%y: tensor<i32>):
        %doubled = tensorop.binary add %y, %y
        scf.yield %doubled : tensor<i32>
      }
      func.return %end : tensor<i32>
    }""")
    assert interpreter.run(module, np.int32(3)) == interpreter.run(lower_to_nodes(module), np.int32(3)) == [192]


def test_kernels_on_planned_memory():
    module = parse_module("""
    domain.func @running grid = [2] group = [4] outputs = 1 (%x: memref<2x4xf32>, %out: memref<2x4xf32>) {
      %row = domain.group_id dimension = 0 : !opnode.below<2>
      %column = domain.iota : !domain.tile<4x!opnode.below<4>, "t4:1">
      %values = domain.load %x[%row, %column]
      %sums, %total = domain.scan sum %values axis = -1
      %peak = domain.reduce max %sums axis = -1
      %shifted = domain.elementwise fma %sums, %total, %peak
      domain.store %shifted, %out[%row, %column]
    }
    func.func @main() -> tensor<2x4xf32> {
      %x = tensorop.constant dense [[1.0, -2.0, 3.0, 0.0], [0.0, 1.0, 1.0, -1.0]] : tensor<2x4xf32>
      %y = domain.call @running %x : tensor<2x4xf32>
      %z = domain.call @running %y : tensor<2x4xf32>
      func.return %z : tensor<2x4xf32>
    }""")
    expected = np.array([[1, -2, 3, 0], [0, 1, 1, -1]], np.float32)
    for _ in range(2):
        sums = expected.cumsum(1)
        expected = sums * sums[:, -1:] + sums.max(1, keepdims=True)
    assert_matches(interpreter.run(module)[0], expected)
    PlanMemoryPass().apply(make_context(), module)
    assert "memref.view" in str(module)
    assert_matches(interpreter.run(module)[0], expected)
