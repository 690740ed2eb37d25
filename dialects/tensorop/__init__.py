"""The `tensorop` dialect says what is computed: pure values with NumPy's meaning."""

from xdsl.ir import Dialect

from gaia.dialects.dense import DenseAttr
from gaia.dialects.operation import collect_op_classes
from gaia.dialects.tensorop import constants, contractions, elementwise, indexing, movement, reductions
from gaia.dialects.tensorop.constants import ConstantOp, ItemOp, SplatOp
from gaia.dialects.tensorop.contractions import BatchMatMulOp, ConvOp, DotOp, MatMulOp, OuterOp
from gaia.dialects.tensorop.elementwise import (
    ELEMENTWISE_OPS,
    BinaryOp,
    ElementwiseOp,
    LiteralOp,
    MapOp,
    RegionBuilder,
    ScalarOp,
    TernaryOp,
    UnaryOp,
    YieldOp,
    ZipWithOp,
)
from gaia.dialects.tensorop.indexing import ArgsortOp, GatherOp, ScatterOp, SearchSortedOp, SortOp, WrapIndexOp
from gaia.dialects.tensorop.movement import (
    BroadcastOp,
    ConcatOp,
    PadOp,
    PlaceOp,
    ReshapeOp,
    RollOp,
    SliceOp,
    SplitOp,
    StridedOp,
    TransposeOp,
    UpdateOp,
)
from gaia.dialects.tensorop.reductions import FoldOp, ReduceAllOp, ReduceOp, ReductionOp, ScanOp

__all__ = [
    "ELEMENTWISE_OPS", "ArgsortOp", "BatchMatMulOp", "BinaryOp", "BroadcastOp", "ConcatOp", "ConstantOp", "ConvOp",
    "DotOp", "ElementwiseOp", "FoldOp", "GatherOp", "ItemOp", "LiteralOp", "MapOp", "MatMulOp", "OuterOp", "PadOp",
    "PlaceOp", "ReduceAllOp", "ReduceOp", "ReductionOp", "RegionBuilder", "ReshapeOp", "RollOp", "ScalarOp", "ScanOp",
    "ScatterOp", "SearchSortedOp", "SliceOp", "SortOp", "SplatOp", "SplitOp", "StridedOp", "TensorOp",
    "TernaryOp", "TransposeOp", "UnaryOp", "UpdateOp", "WrapIndexOp", "YieldOp", "ZipWithOp",
]  # fmt: skip

TensorOp = Dialect(
    "tensorop", collect_op_classes(contractions, elementwise, indexing, movement, reductions, constants), [DenseAttr]
)
