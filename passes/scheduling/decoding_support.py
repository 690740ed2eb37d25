"""Decides which ops of an LLM decode step have a schedule of their own, and how to split the KV cache for it."""

from xdsl.ir import Operation

from gaia.dialects import opnode
from gaia.dialects.elements import BF16, dtype_of, shape_of, size_of
from gaia.dialects.operation import get_bool
from gaia.dialects.target import Target
from gaia.passes.decomposition.llm_decode import BF16_TERM_COUNTS, MAX_HEAD_SIZE, count_mma_heads, has_many_vectors

MIN_KEYS_PER_SPLIT = 128
"""KV cache entries for each part of a split-KV attention."""


def has_decoding_schedule(op: Operation, target: Target) -> bool:
    """Whether `schedule-decoding` schedules the named op `op` directly."""
    if not all(map(size_of, (*op.operands, *op.results))):
        return False
    if isinstance(op, opnode.UnpackOp):
        return True
    if isinstance(op, opnode.AttendOp):
        return shape_of(op.queries)[-1] <= MAX_HEAD_SIZE
    if not (isinstance(op, opnode.GemvOp) and op.quantization_scheme and dtype_of(op.vector) in BF16_TERM_COUNTS):
        return False
    if target.is_cpu:
        return op.panel_layout is not None
    can_use_mma = target.has_tensor_cores and (op.tc is None or get_bool(op.tc))
    has_aligned_rows = op.quantization_scheme.storage_dtype == BF16 and op.matrix_shape[1] % 8 == 0
    return can_use_mma and not has_many_vectors(op) and (op.panel_layout is not None or has_aligned_rows)


def choose_kv_split_count(op: opnode.AttendOp, target: Target) -> int:
    """Return enough parts to give each compute unit a workgroup.

    The limit is 8 where that lets the next GEMV merge them in its prologue, or where tensor cores are not used.
    """
    query_count, head_count, head_size = shape_of(op.queries)
    max_by_capacity = shape_of(op.keys)[0] // MIN_KEYS_PER_SPLIT
    if target.is_cpu:
        return max(min(target.compute_unit_count // query_count, max_by_capacity), 1)
    mma_head_count = count_mma_heads(op, target)
    max_by_merge = 16 if mma_head_count and not 1024 < head_count * head_size <= 2048 else 8
    count_to_fill_device = target.compute_unit_count * max(mma_head_count, 1) // (query_count * head_count)
    return max(min(count_to_fill_device, max_by_capacity, max_by_merge), 1)
