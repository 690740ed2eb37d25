"""The layers of the `domain` dialect, in kernels written on the tile builder, against NumPy and PyTorch."""

import numpy as np
import pytest
from single_ops import assert_matches, make_random_operand, run_module
from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp, SymbolRefAttr
from xdsl.ir import Block, Region

from gaia.dialects import domain
from gaia.dialects.builder import to_ssa
from gaia.dialects.domain import neural
from gaia.dialects.domain.builder import TileBuilder
from gaia.dialects.domain.layout import Layout, register_digit, thread_digit, tile_type
from gaia.dialects.elements import BOOL, F32, I32, buffer_type, element_type, tensor_type
from gaia.dialects.index import less_than
from gaia.dialects.parsing import parse_module, print_module

THREADS = 4


def layout_for(shape):
    """The last axis that divides among the threads does so."""
    spread = max((axis for axis, size in enumerate(shape) if size % THREADS == 0), default=None)
    return Layout.of(
        *(
            [register_digit(size // THREADS), thread_digit(THREADS)] if axis == spread else [register_digit(size)]
            for axis, size in enumerate(shape)
        )
    )


def check_kernel(device, body, arrays, expected):
    """`body` takes the builder and a tile of each array, and gives the tile to store."""
    block = Block(arg_types=[buffer_type(each.shape, each.dtype) for each in (*arrays, expected)])
    b = TileBuilder(block)
    *sources, destination = (b.emit_iotas(layout_for(each.shape), each.ndim) for each in (*arrays, expected))
    b.emit_store(block.args[-1], destination, body(b, *map(b.emit_load, block.args, sources)))
    kernel = domain.FuncOp.of(regions=[Region(block)], sym_name="layer", grid=[1], group=[THREADS], outputs=1)
    host = Block(arg_types=[tensor_type(each.shape, each.dtype) for each in arrays])
    call = domain.CallOp.of(*host.args, to=tensor_type(expected.shape, expected.dtype), callee=SymbolRefAttr("layer"))
    host.add_ops([call, func.ReturnOp(call)])
    module = ModuleOp([kernel, func.FuncOp("main", (host.arg_types, call.result_types), Region(host))])
    assert_matches(run_module(device, parse_module(print_module(module)), *arrays)[0], expected)


def check_layer(device, cls, arrays, expected, **fields):
    type_ = tile_type(layout_for(expected.shape), element_type(expected.dtype))
    check_kernel(
        device,
        lambda b, *tiles: b.wrap_value(b.add_op(cls.of(*map(to_ssa, tiles), to=type_, **fields)).result),
        arrays,
        expected,
    )


@pytest.mark.parametrize("dtype", [I32, F32], ids=str)
@pytest.mark.parametrize(("rows", "columns"), [(3, 8), (1, 4), (1, 1)])
def test_matmul(device, rows, columns, dtype):
    a, b = make_random_operand((rows, 12), dtype), make_random_operand((12, columns), dtype)
    check_layer(device, neural.MatMulOp, [a.T, b], a @ b, transpose_a=True)
    check_layer(device, neural.NeuralOp, [a, b.T], a @ b, kind="matmul", transpose_b=True)


def test_batch_matmul(device):
    a, b = make_random_operand((2, 4, 5)), make_random_operand((1, 3, 5))
    check_layer(device, neural.NeuralOp, [a, b], a @ b.mT, kind="batch_matmul", transpose_b=True)


def test_convolution(device):
    torch = pytest.importorskip("torch")
    arrays, fields = (
        [make_random_operand((1, 4, 5, 6)), make_random_operand((6, 2, 3, 2))],
        {"stride": [2, 1], "padding": [1, 0], "dilation": [1, 2], "groups": 2},
    )
    expected = torch.nn.functional.conv2d(*map(torch.from_numpy, arrays), **fields).numpy()
    check_layer(device, neural.Conv2DOp, arrays, expected, **fields)
    check_layer(device, neural.NeuralOp, arrays, expected, kind="convolution", **fields)


@pytest.mark.parametrize("mask_dtype", [BOOL, F32], ids=str)
def test_flash_attention(device, mask_dtype):
    torch = pytest.importorskip("torch")
    arrays = [
        make_random_operand((2, 3, 4)),
        make_random_operand((2, 20, 4)),
        make_random_operand((2, 20, 8)),
        make_random_operand((3, 20), mask_dtype),
    ]
    arrays[3][0] = arrays[3][1, :17] = 0 if mask_dtype == BOOL else -np.inf
    expected = torch.nn.functional.scaled_dot_product_attention(*map(torch.from_numpy, arrays), scale=0.3).numpy()
    check_layer(device, neural.NeuralOp, arrays, expected, kind="flash_attention", scale=0.3)


def test_multi_head_attention(device):
    torch = pytest.importorskip("torch")
    arrays = [make_random_operand((3, 8)), make_random_operand((5, 8)), make_random_operand((5, 12))]
    heads = (torch.from_numpy(each).unflatten(1, (2, -1)).transpose(0, 1) for each in arrays)
    expected = torch.nn.functional.scaled_dot_product_attention(*heads).transpose(0, 1).flatten(1).numpy()
    check_layer(device, neural.NeuralOp, arrays, expected, kind="multi_head_attention", heads=2)


def test_threads_that_diverge_keep_their_own_state(device):
    def body(b, x):
        thread = b.emit_iota(Layout.of([thread_digit(THREADS)]), -1)
        doubled = b.emit_loop(thread, [x], lambda _, state: [state[0] * 2])
        return b.emit_if([less_than(thread, 2)], doubled, lambda state: [-state[0]])[0]

    x = make_random_operand((8,))
    check_kernel(device, body, [x], x * np.array([-1, -2, 4, 8] * 2, F32))


def test_kernel_written_as_text_knows_its_threads(device):
    text = """
    domain.func @ids grid = [1] group = [4, 2] outputs = 1 (%out: memref<2x4xi64>) {
      %x = domain.thread_id dimension = 0 : !domain.tile<4x!opnode.below<4>, "t4:1">
      %y = domain.thread_id dimension = 1 : !domain.tile<2x1x!opnode.below<2>, "t2:4, 1">
      %width = domain.group_size dimension = 0 : i64
      %row = domain.index [%y]
      %column = domain.index [%x]
      %number = domain.elementwise fma %row, %width, %column
      domain.barrier
      domain.store %number, %out[%y, %x]
    }
    func.func @main() -> tensor<2x4xi64> {
      %numbers = domain.call @ids : tensor<2x4xi64>
      return %numbers : tensor<2x4xi64>
    }"""
    assert_matches(run_module(device, parse_module(text))[0], np.arange(8).reshape(2, 4))
