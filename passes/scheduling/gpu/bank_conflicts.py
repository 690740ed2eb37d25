"""Pads a tensor in shared memory to minimize the bank conflicts among the threads of a subgroup."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gaia.dialects.elements import Array
from gaia.dialects.index import Index
from gaia.dialects.target import CACHE_LINE_BYTES


@dataclass(frozen=True)
class BankPadding:
    """One padding element follows every `period` elements, and batch elements are `pitch` elements apart."""

    period: int
    pitch: int

    def compute_address[Position: (Index, Array)](self, batch_index: Position, element: Position) -> Position:
        address: Position = batch_index * self.pitch + element + element // self.period
        return address


def choose_bank_padding(
    size: int, itemsize: int, max_size: int, accesses: Sequence[tuple[Array, Array]]
) -> BankPadding:
    """Return the padding with the fewest conflicts for batch elements of `size`, which may grow to `max_size`.

    Each of `accesses` is a pair of arrays: every thread's batch index and its element index.
    """
    bank_count = CACHE_LINE_BYTES // max(itemsize, 4)
    unpadded = BankPadding(size, size)
    if not accesses:
        return unpadded
    batch_indices, elements = (np.stack(arrays) for arrays in zip(*accesses, strict=True))
    lane_count = min(bank_count, batch_indices.shape[1])

    def count_conflicts(padding: BankPadding) -> int:
        thread_count = batch_indices.shape[1] // lane_count * lane_count
        words = padding.compute_address(batch_indices, elements)[:, :thread_count] * min(itemsize, 4) // 4
        words = np.sort(words.reshape(-1, lane_count))
        is_distinct = np.diff(words, prepend=words[:, :1] - 1) != 0
        bank_indices = words % bank_count + bank_count * np.arange(len(words))[:, None]
        counts = np.bincount(bank_indices[is_distinct], None, len(words) * bank_count)
        return int(counts.reshape(-1, bank_count).max(1).sum())

    strides = {int(stride) for stride in np.unique(np.diff(elements)) if 4 <= stride <= bank_count}
    candidates = [unpadded]
    for period in sorted({size, bank_count, *strides}, reverse=True):
        min_pitch = size + (size - 1) // period
        extra_sizes = range(bank_count if batch_indices.any() else 1)
        candidates += [
            BankPadding(period, min_pitch + extra_size)
            for extra_size in extra_sizes
            if min_pitch + extra_size <= max_size
        ]
    return min(candidates, key=count_conflicts)
