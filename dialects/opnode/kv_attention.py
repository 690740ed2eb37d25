"""Attention to a partly filled KV cache."""

from xdsl.dialects.builtin import IntegerAttr, TensorType
from xdsl.irdl import irdl_op_definition, operand_def, opt_prop_def, traits_def, var_result_def
from xdsl.traits import Pure

from gaia.dialects.elements import BF16, F16, F32, dtype_of, shape_of, tensor_type
from gaia.dialects.errors import require
from gaia.dialects.operation import Types
from gaia.dialects.opnode.base import Barrier, NamedOp, require_count, require_dtype, require_rank


@irdl_op_definition
class AttendOp(NamedOp):
    """KV cache attention: queries [n, heads, d] to keys and values [capacity, groups, d], scaled by 1 / sqrt(d).

    Query i attends to the entries from 0 to `positions[i]`, which is clamped to the capacity, and reads no others. With
    several `parts` (split-KV), the entries are partitioned in any way. The results are then each part's attention
    [parts, n, heads, d] in f32, and the log-sum-exp of its scores [parts, n, heads].
    """

    name = "opnode.attend"

    queries = operand_def(TensorType)
    keys = operand_def(TensorType)
    values = operand_def(TensorType)
    positions = operand_def(TensorType)
    parts = opt_prop_def(IntegerAttr)
    outputs = var_result_def(TensorType)
    traits = traits_def(Pure(), Barrier())

    def infer(self) -> Types:
        query_count, heads, head_size = shape = require_rank(self.queries, 3, "queries")
        capacity, groups, key_size = require_rank(self.keys, 3, "keys")
        for dtype in (dtype_of(self.queries), require_dtype("f", self.keys, self.values)):
            require(dtype in (F16, BF16, F32), f"attention to a cache takes f16, bf16 or f32, not {dtype}")
        require(
            shape_of(self.values) == shape_of(self.keys),
            "the keys and the values must have one shape",
            keys=self.keys,
            values=self.values,
        )
        require(key_size == head_size, f"a query of {head_size} cannot meet a key of {key_size}")
        require(capacity > 0, "the cache must have room for an entry", keys=self.keys)
        require(groups > 0 and heads % groups == 0, f"{heads} query heads do not divide among {groups} key heads")
        require_dtype("iu", self.positions)
        require(
            shape_of(self.positions) == (query_count,),
            f"each of {query_count} queries needs one position",
            positions=self.positions,
        )
        if (parts := require_count(self.parts, "parts", 1)) == 1:
            return self.queries.type
        return [tensor_type((parts, *shape), F32), tensor_type((parts, query_count, heads), F32)]
