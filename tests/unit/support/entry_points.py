"""Runs one script that replays and retraces from a file, the REPL, notebook cells, `exec` and several threads."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import gaia

TIMEOUT_SECONDS = 300
SUCCESS_MARKER = "all checks passed"

DEFINITION_CELLS = (
    """
import warnings
import numpy as np, scipy.ndimage
import gaia
scale = 2.0
log = []
""",
    """
class Model:
    offset = 1.0
    def apply(self, x):
        return x * scale + self.offset
""",
    """
model = Model()
""",
    """
def compute_pure(x):
    for _ in range(2):
        x = model.apply(x)
    return x - x.sum()
""",
    """
def compute_mixed(x, generator):
    y = scipy.ndimage.maximum_filter(x * scale + generator.integers(0, 9, x.shape), 2)
    if type(y) is np.ndarray and y.sum() % 2 < 1:
        y = y + 1
    log.append(y.max())
    return y * 2
""",
    """
replayed = gaia.jit(compute_pure, device=DEVICE, strict=True)
retraced = gaia.jit(compute_mixed, device=DEVICE)
warnings.simplefilter("ignore", gaia.FallbackWarning)
passed_seeds = []
""",
    """
def check_calls(seed):
    expected_generator = np.random.default_rng(seed)
    actual_generator = np.random.default_rng(seed)
    for step in range(3):
        x = np.arange(4.0) * step + seed
        np.testing.assert_array_equal(replayed(x), compute_pure(x), strict=True)
        np.testing.assert_array_equal(retraced(x, actual_generator), compute_mixed(x, expected_generator), strict=True)
    passed_seeds.append(seed)
""",
)
SEQUENTIAL_CELLS = (
    "check_calls(0)",
    "scale = 3.0\ncheck_calls(1)",
    "Model.offset = 4.0\ncheck_calls(2)",
    "Model.apply = lambda self, x: x - scale\ncheck_calls(3)",
)
THREADED_CELLS = (
    """
import sys, threading
from concurrent.futures import ThreadPoolExecutor
sys.setswitchinterval(1e-5)
barrier = threading.Barrier(4)
def check_concurrently(seed):
    barrier.wait()
    check_calls(seed)
with ThreadPoolExecutor(4) as executor:
    list(executor.map(check_concurrently, range(4)))
""",
)
# The REPL continues after an exception, so the last cell verifies that every check completed.
FINAL_CELL = f"""
assert sorted(passed_seeds) == [0, 1, 2, 3] and len(log) == 24, (passed_seeds, log); print({SUCCESS_MARKER!r})
"""

NOTEBOOK_DRIVER = """
import json, linecache, sys
cells = json.load(sys.stdin)
try:
    from IPython.core.interactiveshell import InteractiveShell
except ImportError:
    namespace = {"__name__": "__main__"}
    for index, cell in enumerate(cells):
        filename = f"<cell-{index}>"
        linecache.cache[filename] = (len(cell), None, cell.splitlines(keepends=True), filename)
        exec(compile(cell, filename, "exec"), namespace)
else:
    shell = InteractiveShell.instance()
    for cell in cells:
        shell.run_cell(cell).raise_error()
"""


def list_cells(device, check_cells=SEQUENTIAL_CELLS):
    return [f"DEVICE = {device!r}", *(cell.strip() for cell in (*DEFINITION_CELLS, *check_cells, FINAL_CELL))]


def join_cells(cells):
    return "".join(f"{cell}\n\n" for cell in cells)


def run_python(executable, arguments, standard_input=""):
    """Run `executable` on the Gaia that this process imported, and assert that the script reached its end."""
    search_path = [str(Path(gaia.__file__).parent.parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    with tempfile.TemporaryDirectory() as directory:
        overrides = {
            "PYTHONPATH": os.pathsep.join(search_path),
            "IPYTHONDIR": directory,
            "PYTHON_HISTORY": str(Path(directory) / "history"),
        }
        process = subprocess.run(
            [executable, *arguments],
            input=standard_input,
            capture_output=True,
            text=True,
            timeout=TIMEOUT_SECONDS,
            env=os.environ | overrides,
        )
    has_passed = process.returncode == 0 and SUCCESS_MARKER in process.stdout and "Traceback" not in process.stderr
    assert has_passed, f"exit status {process.returncode}\n{process.stdout}\n{process.stderr}"


def run_from_file(device, executable=sys.executable, check_cells=SEQUENTIAL_CELLS):
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "script.py"
        path.write_text(join_cells(list_cells(device, check_cells)))
        run_python(executable, [path])


def run_from_repl(device, executable=sys.executable):
    run_python(executable, ["-q", "-i"], join_cells(list_cells(device)))


def run_from_notebook(device, executable=sys.executable):
    run_python(executable, ["-c", NOTEBOOK_DRIVER], json.dumps(list_cells(device)))


def run_from_exec(device, executable=sys.executable):
    run_python(executable, ["-c", "import sys; exec(sys.stdin.read(), {})"], join_cells(list_cells(device)))


def run_from_threads(device, executable=sys.executable):
    run_from_file(device, executable, THREADED_CELLS)


ENTRY_POINTS = {
    "file": run_from_file,
    "repl": run_from_repl,
    "notebook": run_from_notebook,
    "exec": run_from_exec,
    "threads": run_from_threads,
}
