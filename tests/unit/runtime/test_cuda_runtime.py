"""The CUDA runtime: its calls to a mock driver, and its coexistence with torch's captures on a GPU."""

import gc
import threading
from collections import OrderedDict

import numpy as np
import pytest
from mock_cuda import cu, install_driver

import gaia
from gaia.runtime import program_cache
from gaia.runtime.cuda import driver, graphs
from gaia.runtime.cuda.resources import ReleaseQueue
from gaia.runtime.discovery import get_device
from gaia.runtime.plan import Launch

PROGRAMMATIC_EDGE = (1, 1)
DEFAULT_EDGE = (0, 0)


@pytest.fixture
def driver_calls(monkeypatch):
    """Mock handles must never reach a real driver, so they have release queues of their own."""
    monkeypatch.setattr(program_cache, "_entries", OrderedDict())
    for owner in (driver.CudaModule, driver.CudaEvent, graphs.CudaGraph):
        monkeypatch.setattr(owner, "_unused", ReleaseQueue(owner._unused._release))
    return install_driver(monkeypatch)


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    if "cuda:0" not in gaia.devices() or not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")
    return torch


def normalize_in_place(x):
    for axis in (0, 1, 0, 1):
        x /= x.sum(axis, keepdims=True)


def create_matrix():
    return np.random.default_rng(0).random((256, 256), np.float32)


def get_edges(driver_calls):
    return [(edge.type, edge.from_port) for _, _, _, (edge,), _ in driver_calls["cuGraphAddDependencies"]]


def test_graph_is_built_without_stream_capture(driver_calls):
    call = gaia.jit(normalize_in_place).bind(gaia.to_device(create_matrix(), "cuda"))
    call()
    launch_count = len(driver_calls["cuLaunchKernelEx"])
    for _ in range(4):
        call()
    assert len(driver_calls["cuLaunchKernelEx"]) == 2 * launch_count
    assert len(driver_calls["cuGraphAddKernelNode"]) == launch_count > 1
    assert get_edges(driver_calls).count(PROGRAMMATIC_EDGE) == launch_count - 1
    assert len(driver_calls["cuGraphLaunch"]) == 3
    assert not driver_calls["cuStreamBeginCapture"]


def test_recorded_call_launches_only_its_graph(driver_calls):
    call = gaia.jit(normalize_in_place).bind(gaia.to_device(create_matrix(), "cuda"))
    get_device("cuda").record_replay(call)()
    assert not driver_calls["cuLaunchKernelEx"]
    assert len(driver_calls["cuGraphLaunch"]) == 1
    call()
    assert len(driver_calls["cuLaunchKernelEx"]) == len(driver_calls["cuGraphAddKernelNode"]) > 1


def test_graph_keeps_clusters_and_has_programmatic_edges_only_between_kernels(driver_calls):
    kernel = driver.CudaKernel(
        Launch("k", (32, 1, 1), (64, 1, 1), (16, 1, 1), 128, True, (), ()), [driver.CudaModule(b"")]
    )

    def add_nodes(builder):
        builder.add_kernel(kernel)
        builder.add_kernel(kernel)
        builder.add_copy(4096, 8192, 64)
        builder.add_kernel(kernel)

    graphs.CudaGraph(add_nodes)
    assert get_edges(driver_calls) == [PROGRAMMATIC_EDGE, DEFAULT_EDGE, DEFAULT_EDGE]
    assert [value.clusterDim.x for _, _, value in driver_calls["cuGraphKernelNodeSetAttribute"]] == [16] * 3


def test_loop_waits_for_earlier_iterations_until_it_has_proved_short(driver_calls, monkeypatch):
    monkeypatch.setattr("gaia.runtime.throttling.WINDOW_SECONDS", 1e6)
    function = gaia.jit(lambda x: gaia.ops.fori_loop(0, 40, lambda _, x: x / x.sum(), x))
    call = function.bind(gaia.to_device(create_matrix(), "cuda"))
    call()
    assert driver_calls.pop("cuEventSynchronize")
    call()
    assert not driver_calls["cuEventSynchronize"]


def test_module_is_unloaded_by_the_next_load_and_not_by_the_collector(driver_calls):
    module = driver.CudaModule(b"")
    handle = module.handle
    driver_calls.clear()
    del module
    assert not driver_calls
    driver.CudaModule(b"")
    assert driver_calls["cuModuleUnload"] == [(handle,)]
    assert not driver_calls["cuCtxSynchronize"]


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (lambda x, w: ((x @ w).T @ w).T @ w, [(512, 512), (512, 512)]),
        (lambda x: (x / (x * x).sum(1, keepdims=True), x.max(0)), [(64, 1 << 19)]),
        (lambda x, w: np.tanh(x @ w) @ w.T, [(16, 8192), (8192, 256)]),
        (lambda x: (x, x.sum(0).cumsum(), x.sum(1)), [(512, 512)]),
    ],
)
def test_graph_on_gpu_equals_its_launches(torch, monkeypatch, function, shapes):
    """A `GraphCache` falls back to launches in silence, so this one builds its graph on the first call, or fails."""
    torch.manual_seed(0)
    arguments = [torch.randn(shape, device="cuda", dtype=torch.float16) / 8 for shape in shapes]
    expected = gaia.jit(function)(*arguments)
    built = []

    def launch_graph(self, key, enqueue, stream):
        built.append(graphs.CudaGraph(enqueue))
        built[-1].launch(stream)

    monkeypatch.setattr(graphs.GraphCache, "run", launch_graph)
    monkeypatch.setattr("gaia.runtime.cuda.program.is_graph_profitable", lambda *_: True)
    torch.testing.assert_close(gaia.jit(function)(*arguments), expected, rtol=0, atol=0)
    assert built


def test_graph_on_gpu_copies(torch):
    source = torch.arange(1000, device="cuda")
    destination = torch.zeros_like(source)
    with get_device("cuda").make_current():
        graph = graphs.CudaGraph(
            lambda builder: builder.add_copy(destination.data_ptr(), source.data_ptr(), source.nbytes)
        )
        graph.launch(0)
    assert destination.tolist() == list(range(1000))


def test_graph_on_gpu_allows_another_thread_to_synchronize(torch):
    statuses = set()
    stop = threading.Event()

    def synchronize_context():
        with get_device("cuda").make_current():
            while not stop.is_set():
                statuses.add(cu.cuCtxSynchronize()[0])

    function = gaia.jit(normalize_in_place)
    matrices = [torch.ones(256, 256, device="cuda") for _ in range(16)]
    function(matrices[0])
    thread = threading.Thread(target=synchronize_context)
    thread.start()
    try:
        for matrix in matrices:
            for _ in range(5):
                function(matrix)
    finally:
        stop.set()
        thread.join()
    assert statuses == {cu.CUresult.CUDA_SUCCESS}
    assert all((matrix == 1 / 256).all() for matrix in matrices)


@pytest.mark.parametrize("unloads", [False, True])
def test_capture_on_gpu_survives_a_collected_program(torch, unloads):
    x = torch.ones(256, 256, device="cuda")
    functions = [gaia.jit(normalize_in_place)]
    for _ in range(5):
        functions[0](x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = x * 256
        functions.clear()
        program_cache._entries.clear()
        gc.collect()
        if unloads:
            driver.CudaModule._unused.flush()
            graphs.CudaGraph._unused.flush()
        y += 2
    graph.replay()
    assert (y == 3).all()


def test_unload_on_gpu_waits_for_queued_kernels(torch):
    x = torch.ones(1024, device="cuda")
    function = gaia.jit(lambda x: x * 5 + 2)
    function(x)
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(2 * 10**9)
        y = function(x)
        del function
        program_cache._entries.clear()
        gc.collect()
        driver.CudaModule._unused.flush()
        assert (y == 7).all()


def test_capture_on_gpu_holds_a_loop(torch):
    function = gaia.jit(lambda x: gaia.ops.fori_loop(0, 40, lambda _, x: x + x.max(), x))
    x = torch.ones(4096, device="cuda")
    call = function.bind(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = call()
    graph.replay()
    assert (y == 2.0**40).all()


def test_results_are_allocated_on_the_arguments_gpu(torch):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    function = gaia.jit(lambda x: x + 1)
    for name in ("cuda:1", "cuda:0", "cuda:1"):
        result = function(torch.ones(4, device=name))
        assert (str(result.device), result.tolist()) == (name, [2] * 4)
