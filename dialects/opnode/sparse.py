"""Named ops with data-dependent memory accesses."""

from typing import ClassVar

from xdsl.dialects.builtin import FloatAttr, IntegerAttr, StringAttr, TensorType
from xdsl.irdl import irdl_op_definition, operand_def, opt_prop_def, prop_def, result_def, traits_def
from xdsl.traits import Pure

from gaia.dialects.elements import I64, shape_of, tensor_type
from gaia.dialects.errors import require
from gaia.dialects.operation import Types
from gaia.dialects.opnode.base import Barrier, NamedOp, require_count, require_dtype, require_rank


@irdl_op_definition
class ScatterAccumOp(NamedOp):
    """Scatters values [P, ...] to indices [P] of [size, ...]: by `add` from 0, or by `max` from the lowest value."""

    name = "opnode.scatter_accum"
    MNEMONIC: ClassVar = "kind"
    CHOICES: ClassVar = {"kind": ["add", "max"]}

    values = operand_def(TensorType)
    indices = operand_def(TensorType)
    kind = prop_def(StringAttr)
    size = prop_def(IntegerAttr)
    result = result_def(TensorType)
    traits = traits_def(Pure(), Barrier())

    def infer(self) -> Types:
        require_dtype("iu", self.indices)
        (count,) = require_rank(self.indices, 1, "indices")
        shape = shape_of(self.values)
        require(shape[:1] == (count,), f"{count} indices cannot place values of shape {list(shape)}")
        dtype = require_dtype("biufc" if self.kind.data == "add" else "biuf", self.values)
        return tensor_type((require_count(self.size, "size", 0), *shape[1:]), dtype)


@irdl_op_definition
class NeighborOp(NamedOp):
    """Neighbour search: finds points [N, D] near each of the queries [Q, D].

    `knn` gives the indices and distances [Q, k] of the k nearest, nearest first, with ties to the lower index. `frnn`
    gives those within a distance r, in index order, as [Q, capacity] padded with -1, and the true counts [Q]. `range`
    does the same for a box of half-width r. `enc` is a hint for the search, and never changes the answer.
    """

    name = "opnode.neighbor"
    MNEMONIC: ClassVar = "kind"
    CHOICES: ClassVar = {"kind": ["knn", "frnn", "range"], "enc": ["native3d", "project"]}

    points = operand_def(TensorType)
    queries = operand_def(TensorType)
    kind = prop_def(StringAttr)
    k_or_r = prop_def(FloatAttr)
    capacity = opt_prop_def(IntegerAttr)
    enc = opt_prop_def(StringAttr)
    indices = result_def(TensorType)
    measures = result_def(TensorType)
    traits = traits_def(Pure(), Barrier())

    @property
    def label(self) -> str:
        return self.kind.data

    def infer(self) -> Types:
        point_count, dims = require_rank(self.points, 2, "points")
        query_count, query_dims = require_rank(self.queries, 2, "queries")
        require(dims == query_dims, f"the points have {dims} coordinates, and the queries {query_dims}")
        require(dims <= 3 or self.enc != StringAttr("native3d"), f"native3d takes up to 3 coordinates, not {dims}")
        dtype = require_dtype("f", self.points, self.queries)
        k_or_r = self.k_or_r.value.data
        require(
            (self.capacity is None) == (self.kind.data == "knn"),
            "frnn and range, but not knn, need a capacity",
            kind=self.kind.data,
            capacity=self.capacity,
        )
        if self.kind.data == "knn":
            require(
                k_or_r.is_integer() and 0 <= k_or_r <= point_count,
                f"cannot find the {k_or_r:g} nearest of {point_count} points",
            )
            return tensor_type((query_count, int(k_or_r)), I64), tensor_type((query_count, int(k_or_r)), dtype)
        require(k_or_r >= 0, f"a radius cannot be {k_or_r}")
        capacity = require_count(self.capacity, "capacity", 0)
        return tensor_type((query_count, capacity), I64), tensor_type((query_count,), I64)
