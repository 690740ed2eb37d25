"""The `opnode` dialect decides which kernels exist: a DAG of named ops, and then of fused nodes."""

from xdsl.ir import Dialect

from gaia.dialects.index import AccessAttr, BoundedType
from gaia.dialects.opnode.axes import (
    ArgsortOp,
    BroadcastOp,
    FftOp,
    ReduceOp,
    RopeOp,
    SliceOp,
    SoftmaxOp,
    SortOp,
    StencilOp,
    TransposeOp,
)
from gaia.dialects.opnode.base import NO_TENSOR_CORES, SPARSE_SOFTMAX, Barrier, Fusible, NamedOp
from gaia.dialects.opnode.elementwise import ElementwiseOp
from gaia.dialects.opnode.fused import BODY_OPS, FusedOp
from gaia.dialects.opnode.images import Conv2dOp, Pool2dOp, Resize2dOp
from gaia.dialects.opnode.kv_attention import AttendOp
from gaia.dialects.opnode.matmul import GatherDequantOp, GemvOp, MatMulOp, RepackOp, UnpackOp
from gaia.dialects.opnode.sparse import NeighborOp, ScatterAccumOp

NAMED_OPS: tuple[type[NamedOp], ...] = (
    ElementwiseOp, MatMulOp, GemvOp, FftOp, ReduceOp, GatherDequantOp, BroadcastOp, SoftmaxOp, StencilOp,
    ScatterAccumOp, NeighborOp, SliceOp, RopeOp, Pool2dOp, Resize2dOp, Conv2dOp, TransposeOp, RepackOp, UnpackOp,
    AttendOp, ArgsortOp, SortOp,
)  # fmt: skip

OpNode = Dialect("opnode", [*NAMED_OPS, FusedOp, *BODY_OPS], [AccessAttr, BoundedType])

__all__ = [
    "NAMED_OPS",
    "NO_TENSOR_CORES",
    "SPARSE_SOFTMAX",
    "ArgsortOp",
    "AttendOp",
    "Barrier",
    "BroadcastOp",
    "Conv2dOp",
    "ElementwiseOp",
    "FftOp",
    "FusedOp",
    "Fusible",
    "GatherDequantOp",
    "GemvOp",
    "MatMulOp",
    "NamedOp",
    "NeighborOp",
    "OpNode",
    "Pool2dOp",
    "ReduceOp",
    "RepackOp",
    "Resize2dOp",
    "RopeOp",
    "ScatterAccumOp",
    "SliceOp",
    "SoftmaxOp",
    "SortOp",
    "StencilOp",
    "TransposeOp",
    "UnpackOp",
]  # fmt: skip
