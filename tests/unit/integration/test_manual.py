"""The code in the README and the manual works as it stands, and their links lead somewhere."""

import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from paths import ROOT

import gaia

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
NOT_RUN = ("models.load(", "@translates(")
"""The first downloads a model, and the second is an excerpt of Gaia's source."""


def blocks_of(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def pages_with(language):
    return pytest.mark.parametrize("page", [each for each in PAGES if blocks_of(each, language)], ids=lambda p: p.stem)


def names_for(page):
    """What a page takes for granted."""
    if page.stem == "torch":
        torch = pytest.importorskip("torch")
        if "gaia" not in torch.compiler.list_backends():
            torch._dynamo.register_backend(gaia.torch.backend, "gaia")
        return {"torch": torch, "model": torch.nn.Linear(4, 2), "x": torch.ones(3, 4)}
    if page.stem == "onnx":
        onnx, ids = pytest.importorskip("onnx"), np.ones((1, 5), np.int64)
        header = '<ir_version: 9, opset_import: ["" : 18]> g (int64[1, n] input_ids, int64[1, n] attention_mask)'
        body = " => (int64[1, n] y) { y = Mul(input_ids, attention_mask) }"
        onnx.save(onnx.parser.parse_model(header + body), "model.onnx")
        return {"ids": ids, "mask": ids}
    if page.stem == "language-models":
        pytest.importorskip("gguf")
        return {"matrix": np.ones((16, 64), np.float32)}
    return {}


@pages_with("python")
def test_python_blocks_run(page, tmp_path, monkeypatch):
    """On the best device present."""
    monkeypatch.chdir(tmp_path)
    blocks = [block for block in blocks_of(page, "python") if not any(mark in block for mark in NOT_RUN)]
    Path("page.py").write_text("\n".join(blocks))
    runpy.run_path("page.py", {"np": np, "gaia": gaia, **names_for(page)})


@pages_with("sh")
def test_commands_on_the_examples_run(page, tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    mlir_opt = shutil.which("mlir-opt") or shutil.which("mlir-opt-22")
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "PYTHONPATH": str(ROOT)}
    for command in "".join(blocks_of(page, "sh")).replace("|\n", "|").splitlines():
        is_ours = re.match(r"(gaia \w+|gaia-opt|xdsl-opt) (examples/)?\w+\.mlir", command)
        if is_ours and (mlir_opt or "mlir-opt" not in command):
            command = ["bash", "-o", "pipefail", "-c", command.replace(" mlir-opt", f" {mlir_opt}")]
            subprocess.run(command, cwd=tmp_path, env=environment, check=True, stdout=subprocess.DEVNULL)


def test_tiers_are_shown_as_they_are(tmp_path, capsys):
    """But for the names of values, and for types and properties that the page leaves out."""
    page = ROOT / "docs" / "architecture.md"
    (tmp_path / "page.py").write_text(blocks_of(page, "python")[0])
    runpy.run_path(str(tmp_path / "page.py"))

    def words(line):
        return re.findall(r"[\w.]+", re.sub(r"%\w+|\bv\d+|\.\.\.", "", line))

    printed = [words(line) for line in capsys.readouterr().out.splitlines()]
    for line in "".join(blocks_of(page, "mlir") + blocks_of(page, "c")).splitlines():
        assert any(all(word in rest for word in words(line)) for rest in map(iter, printed)), line


def test_links_lead_to_files_and_headings():
    for page in PAGES:
        for path, heading in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
            text = (page.parent / path if path else page).read_text(errors="ignore")
            titles = re.findall(r"^#+ (.*)", text.lower(), re.MULTILINE)
            assert heading in ["", *(re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in titles)], (page, path)


def test_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name}" not in PAGES[0].read_text()] == []
