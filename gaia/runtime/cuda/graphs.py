"""Replays a program's launches as one CUDA graph, when a call has the same addresses and scalars as earlier ones.

Allocators hand out the same addresses again in a steady loop. Keying on them means that a graph does just what the
launches would, on the caller's own memory, so nothing is copied and no result is overwritten.

Graphs are built node by node. A stream capture would make `cuCtxSynchronize` fail on every other thread.
"""

from __future__ import annotations

from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable
from typing import Any

from cuda.bindings import driver as cu

from gaia.dialects.errors import GaiaError
from gaia.runtime.cuda.driver import CudaKernel, check_result
from gaia.runtime.cuda.resources import ReleaseQueue, relax_capture_mode

_MIN_GRAPH_LAUNCHES = 4
_MAX_LAUNCH_BOUND_BYTES = 16 << 20
_MAX_GRAPHS = 64
_MAX_COUNTED_KEYS = 1024


def is_graph_profitable(launch_count: int, nbytes: int) -> bool:
    """On an H100 a graph saves the host 4 us a launch, but costs the device 3 us, as calls no longer overlap."""
    return launch_count >= _MIN_GRAPH_LAUNCHES or (launch_count > 1 and nbytes <= _MAX_LAUNCH_BOUND_BYTES)


class GraphBuilder:
    """Replaces the stream in a launcher, and records its work as a chain of graph nodes."""

    def __init__(self, graph: Any) -> None:
        self._graph = graph
        self._last_node: Any = None
        self._last_is_kernel = False

    def add_kernel(self, kernel: CudaKernel) -> tuple[Any]:
        """Append a node with a copy of `kernel`'s current arguments. Returns a status, as `CudaKernel.enqueue` does."""
        launch = kernel.launch
        parameters = cu.CUDA_KERNEL_NODE_PARAMS()
        parameters.func = kernel.function
        parameters.gridDimX, parameters.gridDimY, parameters.gridDimZ = launch.grid
        parameters.blockDimX, parameters.blockDimY, parameters.blockDimZ = launch.group
        parameters.sharedMemBytes = launch.shared_bytes
        parameters.kernelParams = kernel.parameters_address
        node = check_result(cu.cuGraphAddKernelNode(self._graph, None, 0, parameters), f"add {kernel.name} to a graph")
        if launch.cluster:
            value = cu.CUkernelNodeAttrValue()
            value.clusterDim.x, value.clusterDim.y, value.clusterDim.z = launch.cluster
            key = cu.CUkernelNodeAttrID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
            returned = cu.cuGraphKernelNodeSetAttribute(node, key, value)
            check_result(returned, f"set the cluster dimensions of {kernel.name}")
        # A programmatic edge is valid only between two kernel nodes.
        self._append_node(node, is_programmatic=launch.overlaps and self._last_is_kernel)
        self._last_is_kernel = True
        return (cu.CUresult.CUDA_SUCCESS,)

    def add_copy(self, destination: int, source: int, nbytes: int) -> None:
        parameters = cu.CUDA_MEMCPY3D()
        parameters.srcMemoryType = parameters.dstMemoryType = cu.CUmemorytype.CU_MEMORYTYPE_DEVICE
        parameters.srcDevice = source
        parameters.dstDevice = destination
        parameters.WidthInBytes = nbytes
        parameters.Height = parameters.Depth = 1
        context = check_result(cu.cuCtxGetCurrent(), "get the current context")
        node = check_result(cu.cuGraphAddMemcpyNode(self._graph, None, 0, parameters, context), "add a copy to a graph")
        self._append_node(node, is_programmatic=False)
        self._last_is_kernel = False

    def _append_node(self, node: Any, *, is_programmatic: bool) -> None:
        if self._last_node is not None:
            edge = cu.CUgraphEdgeData()
            if is_programmatic:
                edge.type = int(cu.CUgraphDependencyType.CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC)
                edge.from_port = cu.CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC
            returned = cu.cuGraphAddDependencies(self._graph, [self._last_node], [node], [edge], 1)
            check_result(returned, "add a graph edge")
        self._last_node = node


type Stream = int | GraphBuilder
"""Where a launcher enqueues its work."""


def is_recording(stream: Stream) -> bool:
    """Whether work on `stream` goes into a graph, and does not run."""
    return isinstance(stream, GraphBuilder) or bool(check_result(cu.cuStreamIsCapturing(stream), "query a stream"))


class CudaGraph:
    """An executable graph of all that `enqueue` adds to its argument."""

    _unused = ReleaseQueue(lambda handle: cu.cuGraphExecDestroy(handle))

    def __init__(self, enqueue: Callable[[GraphBuilder], object]) -> None:
        self._unused.flush()
        with relax_capture_mode():
            graph = check_result(cu.cuGraphCreate(0), "create a graph")
            try:
                enqueue(GraphBuilder(graph))
                self._handle = check_result(cu.cuGraphInstantiate(graph, 0), "instantiate a graph")
            finally:
                cu.cuGraphDestroy(graph)
        self._unused.register_handle(self, self._handle)

    def launch(self, stream: int) -> None:
        check_result(cu.cuGraphLaunch(self._handle, stream), "launch a graph")


class GraphCache:
    """An LRU cache of graphs, each built once its key has recurred. The caller holds the program's lock."""

    def __init__(self) -> None:
        self._graphs: OrderedDict[Hashable, CudaGraph] = OrderedDict()
        self._call_counts = Counter[Hashable]()
        self._call_threshold = 3.0

    def run(self, key: Hashable, enqueue: Callable[[Stream], None], stream: Stream) -> None:
        """Call `enqueue(stream)`, or launch its graph. `key` must determine all the work that it enqueues."""
        if stream and is_recording(stream):
            enqueue(stream)  # The caller is making a graph of its own.
        elif (graph := self._graphs.get(key) or self._build_graph(key, enqueue)) is None:
            enqueue(stream)
        else:
            self._graphs.move_to_end(key)
            graph.launch(stream)  # type: ignore[arg-type]

    def _build_graph(self, key: Hashable, enqueue: Callable[[Stream], None]) -> CudaGraph | None:
        if len(self._call_counts) > _MAX_COUNTED_KEYS:
            self._call_counts.clear()
        self._call_counts[key] += 1
        if self._call_counts[key] < self._call_threshold:
            return None
        del self._call_counts[key]
        try:
            self._graphs[key] = CudaGraph(enqueue)
        except (GaiaError, MemoryError):
            # A graph is only an optimization, and the plain launches will report a real error.
            self._call_threshold = float("inf")
            return None
        if len(self._graphs) > _MAX_GRAPHS:
            # Calls that cycle through more keys than this must not build a graph every few calls.
            self._graphs.popitem(last=False)
            self._call_threshold *= 2
        return self._graphs[key]
