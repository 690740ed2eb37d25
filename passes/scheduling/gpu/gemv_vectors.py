"""The right operand of a GEMV on tensor cores.

Each vector is split into bf16 terms that sum to it exactly, and each term is a column of the operand, so f32 vectors
lose no precision.
"""

from __future__ import annotations

from dataclasses import dataclass
from math import prod

from xdsl.ir import SSAValue

from gaia.dialects import opnode
from gaia.dialects.elements import BF16, F32, U32, DType, Shape, dtype_of, shape_of, size_of
from gaia.dialects.index import Index, delinearize, less_than
from gaia.dialects.opnode.builder import NodeBuilder
from gaia.dialects.opnode.half_precision import cast_register
from gaia.dialects.rounding import ceil_divide
from gaia.dialects.scalars import Scalar
from gaia.dialects.target import Target
from gaia.passes.decomposition.llm_decode import BF16_TERM_COUNTS
from gaia.passes.scheduling.gpu.gemv_pipeline import OperandStream

_K_BLOCK_SIZE = 32


@dataclass(frozen=True)
class GemvVectors:
    """The vectors as a warp reads them: bf16 of shape [blocks of 32 along K, terms of all vectors, 32]."""

    vector_count: int
    k_size: int
    dtype: DType

    @staticmethod
    def from_op(op: opnode.GemvOp) -> GemvVectors:
        k_size = op.matrix_shape[1]
        return GemvVectors(size_of(op.vector) // k_size, k_size, dtype_of(op.vector))

    @property
    def column_count(self) -> int:
        return self.vector_count * BF16_TERM_COUNTS[self.dtype]

    @property
    def shape(self) -> Shape:
        return ceil_divide(self.k_size, _K_BLOCK_SIZE), self.column_count, _K_BLOCK_SIZE

    @property
    def byte_count(self) -> int:
        return prod(self.shape) * BF16.itemsize

    @property
    def needs_splitting(self) -> bool:
        """Whether the vectors must be converted. If not, a strided copy produces this form."""
        return self.dtype != BF16 or self.k_size % _K_BLOCK_SIZE != 0

    def can_fit_in_shared(self, target: Target) -> bool:
        return self.byte_count <= target.shared_bytes // 3

    def make_stream(self, k_step: int) -> OperandStream:
        """Return a single-row stream of `k_step` elements a step, for vectors that do not fit in shared memory."""
        strides = (
            (self.column_count * _K_BLOCK_SIZE, _K_BLOCK_SIZE) if self.needs_splitting else (_K_BLOCK_SIZE, self.k_size)
        )
        box = 1, k_step // _K_BLOCK_SIZE, *self.shape[1:]
        return OperandStream(BF16, 0, (1, *self.shape), (prod(self.shape), *strides, 1), box)

    @staticmethod
    def get_indices(column: Index, k: Index) -> list[Index]:
        return [k // _K_BLOCK_SIZE, column, k % _K_BLOCK_SIZE]

    def split_to_bf16(self, vector: Index, k: Index, value: Scalar) -> list[tuple[list[Index], Scalar]]:
        """Return the indices and value of each term of one element. All but the last truncate, so none can overflow."""
        remainder = value if self.dtype == BF16 else cast_register(value, self.dtype)
        terms = []
        for term_index in range(BF16_TERM_COUNTS[self.dtype]):
            is_last = term_index + 1 == BF16_TERM_COUNTS[self.dtype]
            term = remainder if is_last else (remainder.bitcast(U32) & 0xFFFF0000).bitcast(F32)
            terms.append((self.get_indices(term_index * self.vector_count + vector, k), term))
            remainder -= term
        return terms

    def build_copy_node(self, tensor: SSAValue, builder: NodeBuilder, should_split: bool) -> opnode.FusedOp:
        """Return a node that copies `tensor`; if `should_split`, as bf16 terms that are zero-padded to whole blocks."""
        k_extent = self.shape[0] * _K_BLOCK_SIZE if should_split else self.k_size
        vector, k = builder.add_parallel_axes([self.vector_count, k_extent])
        indices = [*delinearize(vector, shape_of(tensor)[:-1]), k]
        value = builder.emit_load(tensor, indices, [less_than(k, self.k_size)])
        output = builder.add_output(*((self.shape, BF16) if should_split else (shape_of(tensor), self.dtype)))
        for term_indices, term in self.split_to_bf16(vector, k, value) if should_split else [(indices, value)]:
            builder.emit_store(output, term_indices, term)
        return builder.build_node(["pieces"])
