"""The `device` fixture runs a test on each available kind of device, or on those that `--device NAME` selects."""

import functools
import os
import shutil
import tempfile
import zlib
from unittest import mock

import pytest

SPOT_CHECK_INTERVAL = 16


def pytest_addoption(parser):
    parser.addoption("--device", action="append", help="run device tests here only; may be repeated")
    parser.addoption("--full", action="store_true", help="also run the whole ONNX and OpInfo sweeps, and real weights")
    parser.addoption("--quick", action="store_true", help="run only a seeded share of the cases marked `sampled`")
    parser.addoption("--spot-check", metavar="DEVICE", help=f"also run one device test in {SPOT_CHECK_INTERVAL} there")
    parser.addoption("--nvrtc", action="store_true", help="also compile each program that a test builds for an H100")


def pytest_configure(config):
    directory = os.environ["GAIA_CACHE_DIR"] = tempfile.mkdtemp(prefix="gaia-tests-")
    config.add_cleanup(lambda: shutil.rmtree(directory, ignore_errors=True))
    # A function that falls back to NumPy would match NumPy whatever the compiler does.
    config.addinivalue_line("filterwarnings", "error:.* runs in Python in each call")
    config.addinivalue_line("markers", "full: runs only with --full")
    config.addinivalue_line(
        "markers",
        "sampled(one_in, each=()): --quick keeps that share, and a case for each value of the parameters `each`",
    )


def pytest_collection_modifyitems(config, items):
    """Deselect cases for --quick and --spot-check by a hash of the node id, so that every run selects the same ones."""
    hashes = {item: zlib.crc32(item.nodeid.encode()) for item in items}
    dropped, covered = set(), set()
    for item in sorted(items, key=hashes.get):
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        marker = item.get_closest_marker("sampled") if config.getoption("--quick") else None
        if parameters.get("device", "") == config.getoption("--spot-check"):
            keep = hashes[item] % SPOT_CHECK_INTERVAL == 0
        elif marker is not None:
            values = [str(parameters.get(name)) for name in ("device", *marker.kwargs.get("each", ()))]
            group = (item.function, id(marker), *values)
            keep = group not in covered or hashes[item] % marker.kwargs["one_in"] == 0
            covered.add(group)
        else:
            keep = True
        if not keep:
            dropped.add(item)
    config.hook.pytest_deselected(items=list(dropped))
    items[:] = [item for item in items if item not in dropped]


def pytest_runtest_setup(item):
    if item.get_closest_marker("full") and not item.config.getoption("--full"):
        pytest.skip("needs --full")


@functools.cache
def list_available_devices():
    """The interpreter, the best OpenCL device and the first CUDA device."""
    import gaia

    kinds = {}
    for name in gaia.devices():
        kinds.setdefault(name.partition(":")[0], name)
    return list(reversed(kinds))


def pytest_generate_tests(metafunc):
    if "device" in metafunc.fixturenames:
        devices, extra = metafunc.config.getoption("--device"), metafunc.config.getoption("--spot-check")
        metafunc.parametrize("device", [*(devices or list_available_devices()), *([extra] if extra else [])])


@pytest.fixture
def compiled_device(device):
    """As `device`, for tests of generated kernels."""
    if device == "interpreter":
        pytest.skip("the interpreter runs no kernels")
    return device


@pytest.fixture(scope="session")
def programs_compiled_by_nvrtc():
    return set()


@pytest.fixture(autouse=True)
def compile_with_nvrtc(request, programs_compiled_by_nvrtc):
    """With --nvrtc, each program that a test has scheduled for its device must compile as CUDA too."""
    if not request.config.getoption("--nvrtc"):
        yield
        return
    from gaia.compiler import Executable
    from gaia.runtime.cuda import nvrtc
    from gaia.runtime.device import KernelDevice

    built, build = [], Executable._build_program

    def recording_build(executable, device, *rank):
        program = build(executable, device, *rank)
        unscheduled = not any(op.name == "domain.func" for op in executable._module.ops)
        if isinstance(device, KernelDevice) and executable._target is None and unscheduled and program.plan.launches:
            built.append(executable)
        return program

    with mock.patch.object(Executable, "_build_program", recording_build):
        yield
    for executable in built:
        if (key := hash(executable._ir_text)) not in programs_compiled_by_nvrtc:
            programs_compiled_by_nvrtc.add(key)
            nvrtc.compile_module(executable._options.lower_module(executable._module, "sm_90a"), "sm_90a")


@pytest.fixture
def tile_device(device):
    """A CPU driver takes many seconds to build a kernel with a GPU's tiles, so the interpreter stands in for it."""
    return device if device.startswith("cuda") else "interpreter"
