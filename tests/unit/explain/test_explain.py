"""The report on a program's kernels, against figures that can be worked out on paper."""

import inspect
import re
import subprocess
import sysconfig
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from ml_dtypes import bfloat16
from paths import EXAMPLES

import gaia
from gaia import ops
from gaia.cli.main import main
from gaia.explain import timing
from gaia.passes.pipeline import TIERS

SOFTMAX = EXAMPLES / "softmax.mlir"


def lowered(function, *shapes, dtype=np.float32, target="opencl-gpu"):
    return gaia.jit(function).lower(*(np.empty(shape, dtype) for shape in shapes), target=target)


def lines_of(kernel, function):
    return [number - inspect.getsourcelines(function)[1] for _, number in kernel.lines]


def test_kernels_are_those_launched_with_their_lines_and_cuts():
    def program(a, b):
        product = a @ b
        return np.abs(product).sum()

    low = lowered(program, (2048, 64), (64, 2048))
    product, parts, total = kernels = low.report().kernels
    assert [each.name for each in kernels] == [each.name for each in low.kernels]
    assert 1 in lines_of(product, program) and lines_of(parts, program) == lines_of(total, program) == [2]
    assert not product.cuts
    (stored,), (split,) = parts.cuts, total.cuts
    assert (stored.producer, stored.spec.shape) == (product.name, (2048, 2048)) and "not joined" in stored.reason
    assert split.producer == parts.name and split.reason.startswith("split-reductions")


def test_shared_kernel_has_the_lines_of_each_launch():
    def program(x, w):
        y = x @ w
        return y @ w

    (kernel,) = lowered(program, (64, 64), (64, 64)).report().kernels
    assert (kernel.launch_count, lines_of(kernel, program)) == (2, [1, 2])
    assert [cut.producer for cut in kernel.cuts] == [kernel.name]


def test_tensors_are_followed_through_a_loop():
    def program(x):
        return np.exp(ops.while_loop(lambda y: y.max() > 1, lambda y: y / 2, np.sin(x)))

    first, *_, last = kernels = lowered(program, (64,)).report().kernels
    (halving,) = (each for each in kernels if "div" in each.name or "scale" in each.name)
    assert {cut.producer for cut in last.cuts} == {first.name, halving.name}
    assert all("loop" in cut.reason for cut in last.cuts)


@pytest.mark.parametrize("target", ["opencl-gpu", "opencl-cpu"])
def test_bytes_and_operations_of_a_map(target):
    low = lowered(lambda x, row: np.sqrt(x[:256]) - row, (1024, 512), (512,), target=target)
    work = low.report().kernels[0].work
    assert (work.bytes_read, work.bytes_written, work.operation_count) == (4 * 257 * 512, 4 * 256 * 512, 2 * 256 * 512)
    assert not work.depends_on_data


def test_product_on_tensor_cores():
    (kernel,) = lowered(lambda a, b: a @ b, (2048, 512), (512, 1024), dtype=bfloat16, target="sm_90a").report().kernels
    assert kernel.work.total_bytes == 2 * (2048 * 512 + 512 * 1024 + 2048 * 1024)
    assert kernel.work.operation_count == pytest.approx(2 * 2048 * 512 * 1024, rel=0.01)
    assert kernel.work.dtype == bfloat16 and kernel.shared_bytes > 0


def through_shared(stride):
    """One warp loads every `stride`th float, and stores it to shared memory as far apart."""
    return f"""
    domain.func @strided grid = [1] group = [32] outputs = 1 (%x: memref<2048xf32>, %y: memref<32xf32>) {{
      %shared = domain.shared : memref<2048xf32>
      %i = domain.iota : !domain.tile<32x!opnode.below<32>, "t32:1">
      %loaded = domain.load %x[%i * {stride}]
      domain.store %loaded, %shared[%i * {stride}]
      domain.barrier
      %first = domain.load %shared[0]
      domain.store %first, %y[%i]
    }}
    func.func @main(%x: tensor<2048xf32>) -> tensor<32xf32> {{
      %y = domain.call @strided %x : tensor<32xf32>
      func.return %y : tensor<32xf32>
    }}"""


@pytest.mark.parametrize(("stride", "sectors", "passes"), [(1, 4, 1), (2, 8, 2), (8, 32, 8), (32, 32, 32), (33, 32, 1)])
def test_sectors_and_banks_of_strided_accesses(stride, sectors, passes):
    (kernel,) = gaia.lower(through_shared(stride), "opencl-gpu").report().kernels
    assert [(each.ideal_transactions, each.actual_transactions) for each in kernel.traffic] == [
        (4, sectors),
        (1, passes),
        (1, 1),
        (4, 4),
    ]
    assert (kernel.coalescing, kernel.bank_conflicts) == pytest.approx((8 / (sectors + 4), (passes + 1) / 2))


def test_vectors_and_gathers():
    x, indices = np.empty(1 << 20, np.float32), np.empty(1 << 20, np.int32)
    (kernel,) = gaia.jit(lambda x, i: x[i]).lower(x, indices, target="opencl-gpu").report().kernels
    dense, gathered, stored = kernel.traffic
    assert all(
        each.actual_transactions == each.ideal_transactions and not each.depends_on_data for each in (dense, stored)
    )
    assert gathered.depends_on_data and gathered.actual_transactions == pytest.approx(
        8 * gathered.ideal_transactions, rel=0.05
    )
    (kernel,) = lowered(lambda x: -x, x.shape).report().kernels
    assert [each.vector_bytes for each in kernel.traffic] == [16, 16] and kernel.coalescing == 1


def test_registers_and_line_information_agree_with_the_disassembler(tmp_path, monkeypatch):
    nvrtc = pytest.importorskip("gaia.runtime.cuda.nvrtc")
    if (disassembler := next(Path(sysconfig.get_path("purelib")).glob("nvidia/*/bin/nvdisasm"), None)) is None:
        pytest.skip("needs nvidia-cuda-nvdisasm")
    low, listings = gaia.lower(SOFTMAX, "sm_90a"), []
    for line_info in (False, True):
        monkeypatch.setattr(nvrtc, "LINE_INFO", line_info)
        (cubin := tmp_path / "kernel.cubin").write_bytes(*nvrtc.compile_module(low.module(), "sm_90a"))
        listings.append(subprocess.check_output([disassembler, "--print-code", "--print-line-info", cubin], text=True))
    plain, located = (re.findall(r"/\*[0-9a-f]{4}\*/\s+(.*?);", each) for each in listings)
    assert plain and plain == located
    assert 'softmax.mlir", line 10' in listings[1] and "softmax.mlir" not in listings[0]
    highest = max(map(int, re.findall(r"\bR(\d+)", listings[0])))
    registers = low.report().kernels[0].registers
    assert highest < registers.count <= highest + 8 and registers.spilled_bytes == 0


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.elements, self.text = [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def count(self, name):
        return sum(tag == name for tag, _ in self.elements)


def test_command_writes_a_page_in_which_text_stays_text(tmp_path, capsys):
    comment = '// </div><script>alert("&lt;")</script><img src=x>'
    path, output = tmp_path / 'a"<i>.mlir', tmp_path / "page.html"
    path.write_text(SOFTMAX.read_text().replace("exp %shifted", f"exp %shifted {comment}"))
    assert main(["explain", str(path), "--target", "opencl-gpu", "--html", str(output)]) == 0
    table = capsys.readouterr().out
    assert table.startswith("1 kernel for opencl-gpu") and "512 kB" in table and comment in table
    page = Page(output.read_text())
    assert comment in page.text and "__kernel" in page.text
    assert (page.count("script"), page.count("img"), page.count("i"), page.count("rect")) == (1, 0, 0, 1)
    assert all("src" not in each and each.get("href", "#").startswith("#") for _, each in page.elements)
    assert [each["data-tier"] for tag, each in page.elements if tag == "button"] == list(TIERS)
    rows = re.findall(r'data-line="(\d+)">(?:<span.*?</span>)?([^<]*)', output.read_text())
    linked = [number for number, text in rows if re.search(r"(unary|apply|elementwise) exp|= exp2?\(", text)]
    assert len(linked) > len(TIERS) and len(set(linked)) == 1


def test_report_quotes_only_source_files(tmp_path):
    (notes := tmp_path / "notes.txt").write_text("not a program\n")
    text = SOFTMAX.read_text().replace("exp %shifted", f'exp %shifted loc("{notes}":1:1)')
    report = gaia.lower(text, "opencl-gpu").report()
    assert "notes.txt:1" in str(report) and "not a program" not in str(report) + report.html()


def test_programs_with_no_tiles_or_no_kernels():
    (kernel,) = gaia.lower(gaia.lower(SOFTMAX, "opencl-gpu").ir(locations=True)).report().kernels
    assert kernel.work is None and kernel.coalescing is None and (str(SOFTMAX), 10) in kernel.lines
    report = lowered(lambda x: x + 1, (0,)).report()
    assert str(report) == "0 kernels for opencl-gpu" and "0 kernels" in report.html()


def test_timing_leaves_the_inputs_alone(compiled_device, monkeypatch):
    monkeypatch.setattr(
        timing.RooflinePeaks, "_measure_matmul_rate", lambda roofs, dtype: 1e11
    )  # A product is slow to build.

    def program(x):
        x *= 2

    x, target = np.ones(4096, np.float32), gaia.lower(SOFTMAX, device=compiled_device).target
    report = gaia.jit(program).lower(x, target=target).report(compiled_device, [x])
    (kernel,) = report.kernels
    assert kernel.timing.seconds > 0 and kernel.timing.bytes_per_second > 0 and (x == 1).all()
    assert re.search(r"\d+% of (memory|arithmetic)", str(report)) and Page(report.html()).count("circle") == 1


def test_interpreter_cannot_time(capsys):
    assert main(["explain", str(SOFTMAX), "-d", "interpreter"]) == 1
    assert "runs no kernels" in capsys.readouterr().err
