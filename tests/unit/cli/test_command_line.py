"""`gaia` and `gaia-opt`: files in, files out, and a message in place of each traceback."""

import os
import re
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from paths import EXAMPLES

import gaia
from gaia.cli import main, opt
from gaia.files import write_atomically
from gaia.runtime.comparison import count_mismatches

AXPY = """func.func @main(%a: f32, %x: tensor<2x3xf32>, %y: tensor<2x3xf32>) -> (tensor<2x3xf32>, tensor<2x3xf32>)
    attributes {gaia.updates = array<i64: 2>} {
  %s = tensorop.splat %a
  %ax = tensorop.binary mul %s, %x
  %sum = tensorop.binary add %ax, %y
  return %ax, %sum : tensor<2x3xf32>, tensor<2x3xf32>
}
"""
X = np.arange(6, dtype=np.float32).reshape(2, 3)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("axpy.mlir").write_text(AXPY)
    np.save("x.npy", X)


def test_run_takes_crlf_a_byte_order_mark_fortran_order_and_big_endian(device):
    Path("axpy.mlir").write_bytes(AXPY.replace("\n", "\r\n").encode("utf-8-sig"))
    np.save("y.npy", np.asfortranarray(X + 1).astype(">f4"))
    assert main.main(["run", "axpy.mlir", "-2e0", "x.npy", "y.npy", "-d", device, "--check", "-o", "out.npz"]) == 0
    with np.load("out.npz") as saved:
        assert {name: array.tolist() for name, array in saved.items()} == {
            "result0": (-2 * X).tolist(),
            "argument2": (1 - X).tolist(),
        }


def test_number_needs_no_point_before_its_exponent():
    type_ = "tensor<3xf64>"
    constant = f"tensorop.constant dense [1e-05, -2E3, 0x1e5] : {type_}"
    text = f"func.func @f() -> {type_} {{ %y = {constant} return %y : {type_} }}"
    assert gaia.compile(text, "interpreter")().tolist() == [1e-5, -2000, 485]


def test_run_reads_what_it_wrote_in_bf16():
    type_ = "tensor<3xbf16>"
    Path("neg.mlir").write_text(
        f"func.func @f(%x: {type_}) -> {type_} {{ %y = tensorop.unary neg %x return %y : {type_} }}"
    )
    np.save("in.npy", np.array([1, -2, 3], ml_dtypes.bfloat16))
    for source, destination in (("in.npy", "once.npz"), ("once.npz", "out.npy")):
        assert main.main(["run", "neg.mlir", source, "-d", "interpreter", "-o", destination]) == 0
    assert np.load("out.npy").view(ml_dtypes.bfloat16).tolist() == [1, -2, 3]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("missing.mlir", "cannot read missing.mlir: No such file"),
        ("x.npy", "x.npy is not UTF-8 text"),
        ("axpy.mlir 1 x.npy", "the program takes 3 arguments"),
        ("axpy.mlir 1 x.npy missing.npy", "missing.npy: No such file"),
        ("axpy.mlir {[]} x.npy x.npy", r"\{\[\]\}: No such file"),
        ("axpy.mlir 1 x.npy axpy.mlir", "axpy.mlir is not a .npy or .npz file"),
        ("axpy.mlir 1 x.npy pickled.npy", "pickled objects, which are refused"),
        ("axpy.mlir 1 x.npy short.npy", "cannot read short.npy"),
        ("axpy.mlir 1 x.npy wide.npy", r"axpy.mlir:1: argument 2: expected float32\[2, 3\], not float64\[2, 3\]"),
        ("axpy.mlir 1 x.npy x.npy -o out.npy", "a .npy file holds one array"),
        ("axpy.mlir 1 x.npy x.npy -o nowhere/out.npz", "nowhere/out.npz: No such file"),
        ("axpy.mlir -d cuda:99", "device 'cuda:99' is not present"),
        ("axpy.mlir --target sm_1", "unknown target 'sm_1'"),
    ],
)
def test_run_names_the_cause(capsys, monkeypatch, words, message):
    monkeypatch.setenv("GAIA_DEVICE", "interpreter")
    np.save("pickled.npy", X.astype(object))
    np.save("wide.npy", X.astype(np.float64))
    Path("short.npy").write_bytes(Path("x.npy").read_bytes()[:-4])
    assert main.main(["run", *words.split()]) == 1
    assert re.match(f"gaia: error: .*{message}", capsys.readouterr().err)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (" \n", "there is no IR here"),
        ("func.func private @f(%x: tensor<4xf32>)", "has no body"),
        ("func.func @f(%x: tensor<4xf32>) { %y = arith.addf %x, %x : tensor<4xf32> return }", "no pass lowers arith"),
    ],
)
def test_opt_prints_no_source_for_what_is_not_a_program(capsys, text, message):
    Path("odd.mlir").write_text(text)
    assert opt.main(["odd.mlir", "-p", "overlap-launches{target=sm_90a}", "-t", "cuda"]) == 1
    assert re.match(f"gaia-opt: error: odd.mlir:1: .*{message}", capsys.readouterr().err)


def test_hopper_schedules_run_on_any_device(compiled_device):
    if compiled_device.startswith("cuda"):
        pytest.skip("this is for devices without CUDA")
    assert (
        main.main(["run", str(EXAMPLES / "softmax.mlir"), "-d", compiled_device, "--target", "sm_90a", "--check"]) == 0
    )


def test_onnx_models_run_and_print(capsys, device):
    onnx = pytest.importorskip("onnx")
    header = '<ir_version: 9, opset_import: ["" : 18]> graph (float[rows, 3] x) => (float[rows, 3] y)'
    onnx.save(onnx.parser.parse_model(header + " { y = Neg(x) }"), "neg.onnx")
    assert main.main(["run", "neg.onnx", "x.npy", "-d", device, "--check", "-o", "out.npy"]) == 0
    np.testing.assert_array_equal(np.load("out.npy"), -X)
    assert main.main(["run", "neg.onnx", "--size", "rows=5", "-d", device]) == 0
    assert opt.main(["neg.onnx", "--size", "rows=7"]) == 0
    assert re.search(r"float32\[5, 3\].*tensor<7x3xf32>", capsys.readouterr().out, re.DOTALL)


def test_check_tells_rounding_from_wrong_values():
    expected = np.array([1e-3, 2e-3, np.nan, np.inf], np.float32)
    assert count_mismatches(expected * np.float32(1 + 1e-6), expected) == 0
    assert count_mismatches(np.array([1.1e-3, 2e-3, 0, -np.inf], np.float32), expected) == 3


def test_interrupted_write_leaves_the_old_file():
    before = sorted(Path().iterdir())
    with pytest.raises(KeyboardInterrupt), write_atomically("axpy.mlir") as stream:
        stream.write(b"half")
        stream.flush()
        assert Path("axpy.mlir").read_text() == AXPY
        raise KeyboardInterrupt
    assert Path("axpy.mlir").read_text() == AXPY and sorted(Path().iterdir()) == before


@pytest.mark.skipif(sys.platform != "linux", reason="other systems have no nameless files")
def test_killed_write_leaves_the_old_file_and_nothing_else():
    before = sorted(Path().iterdir())
    code = """import os, gaia.files
with gaia.files.write_atomically("axpy.mlir") as stream:
    stream.write(bytes(1 << 20))
    os.kill(os.getpid(), 9)"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == -9
    left = [each for each in sorted(Path().iterdir()) if each not in before]
    assert Path("axpy.mlir").read_text() == AXPY and not (left and has_nameless_files())


def has_nameless_files():
    with suppress(OSError):
        return os.close(os.open(".", os.O_TMPFILE | os.O_WRONLY)) is None
    return False


def test_devices_and_cache(capsys, monkeypatch, compiled_device):
    monkeypatch.setenv("GAIA_CACHE_DIR", "cache")
    for words in (
        ["devices"],
        ["run", str(Path("axpy.mlir").resolve()), "-d", compiled_device],
        ["cache"],
        ["cache", "clear"],
    ):
        assert main.main(words) == 0
    assert re.search("interpreter.*default: .*cache: 1 entries.*cache: 0 entries", capsys.readouterr().out, re.DOTALL)


SUBTRACT = """// func.func @main(%x_1: f32)
func.func @main(%x_0: tensor<2x3xf32>, %x_1: tensor<2x3xf32>) -> tensor<2x3xf32> {
  %r = tensorop.binary sub %x_0, %x_1
  return %r : tensor<2x3xf32>
}
"""


@pytest.mark.parametrize(
    ("arrays", "words"),
    [
        ({"x_1": 3 * X, "x_0": X}, ["in.npz"]),
        ({"x_1": 3 * X}, ["in.npz", "x.npy"]),
        ({"b": X, "a": 3 * X}, ["in.npz"]),
    ],
)
@pytest.mark.parametrize("text", [SUBTRACT, SUBTRACT.replace("2x3x", "?x3x")], ids=["static", "dynamic"])
def test_run_binds_npz_arrays_by_name_and_the_rest_in_order(text, arrays, words):
    Path("subtract.mlir").write_text(text)
    np.savez("in.npz", **arrays)
    assert main.main(["run", "subtract.mlir", *words, "-d", "interpreter", "-o", "out.npy"]) == 0
    np.testing.assert_array_equal(np.load("out.npy"), X - 3 * X)


def test_run_binds_npz_arrays_by_name_in_generic_form():
    assert opt.main(["axpy.mlir", "--print-op-generic", "-o", "generic.mlir"]) == 0
    np.savez("in.npz", y=X + 1, x=X, a=np.float32(2))
    assert main.main(["run", "generic.mlir", "in.npz", "-d", "interpreter", "-o", "out.npz"]) == 0
    with np.load("out.npz") as saved:
        np.testing.assert_array_equal(saved["result0"], 2 * X)


def test_run_binds_onnx_inputs_by_name_and_keeps_external_data(capsys):
    onnx = pytest.importorskip("onnx")
    model = onnx.parser.parse_model(
        """<ir_version: 10, opset_import: ["" : 21]>
        g (float[2,3] x, float[2,3] y, float[2,3] w) => (float[2,3] z) { d = Sub(x, y) z = Mul(d, w) }"""
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(X, "w"))
    onnx.save(model, "m.onnx", save_as_external_data=True, location="m.data", size_threshold=0)
    np.savez("in.npz", w=X + 1, y=3 * X, x=X)
    assert main.main(["run", "m.onnx", "in.npz", "-d", "interpreter", "-o", "out.npy"]) == 0
    np.testing.assert_array_equal(np.load("out.npy"), (X - 3 * X) * (X + 1))
    assert main.main(["run", "m.onnx", "in.npz", "-o", "m.data"]) == 1
    assert "would overwrite m.data" in capsys.readouterr().err


@pytest.mark.parametrize("link", [None, os.symlink, os.link])
@pytest.mark.parametrize(
    ("command", "words", "path"),
    [
        (main, "run axpy.mlir -o", "axpy.mlir"),
        (main, "run axpy.mlir 1 x.npy x.npy -o", "x.npy"),
        (main, "explain axpy.mlir --html", "axpy.mlir"),
        (opt, "axpy.mlir -o", "axpy.mlir"),
        (opt, "-o", "axpy.mlir"),
    ],
)
def test_output_never_overwrites_the_program_or_an_input(capsys, monkeypatch, command, words, path, link):
    contents = Path(path).read_bytes()
    if link is not None:
        link(path, "link")
    with open("axpy.mlir") as stream:
        monkeypatch.setattr(sys, "stdin", stream)
        assert command.main([*words.split(), "link" if link else f"./{path}"]) == 1
    assert "would overwrite" in capsys.readouterr().err
    assert Path(path).read_bytes() == contents
