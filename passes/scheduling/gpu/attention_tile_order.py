"""The order in which workgroups take query tiles, to balance the load when a mask makes their costs unequal."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from gaia.dialects.rounding import ceil_divide


@dataclass(frozen=True)
class QueryTileOrder:
    """The cost of a tile rises and falls evenly along the order, so reversing alternate waves balances the load.

    The methods accept index expressions or arrays.
    """

    batch_size: int
    tiles_per_batch: int
    """The query tiles of one batch element."""
    concurrent_batches: int
    """The number of batch elements in progress at a time. Their keys should stay in the L2 cache."""
    workgroup_count: int
    is_reversed: bool
    """Whether later query tiles cost more. The last batch elements take the costly tiles first."""

    @property
    def tile_count(self) -> int:
        return self.batch_size * self.tiles_per_batch

    @property
    def wave_count(self) -> int:
        return ceil_divide(self.tile_count, self.workgroup_count)

    def compute_tile_index(self, wave: Any, workgroup_id: Any) -> Any:
        """Return the position in the order that a workgroup takes in `wave`. In the last it may be out of bounds."""
        return wave * self.workgroup_count + _mirror_index(workgroup_id, self.workgroup_count, wave % 2)

    def compute_tile_coordinates(self, tile_index: Any) -> tuple[Any, Any]:
        """Return the batch index and the query tile at position `tile_index` of the order."""
        section = tile_index // (self.tiles_per_batch * self.concurrent_batches)
        query_tile = tile_index // self.concurrent_batches % self.tiles_per_batch
        is_descending = (section + self.batch_size // self.concurrent_batches + self.is_reversed + 1) % 2
        batch_index = section * self.concurrent_batches + tile_index % self.concurrent_batches
        return batch_index, _mirror_index(query_tile, self.tiles_per_batch, is_descending)

    def compute_makespan(self, tile_costs: np.ndarray[Any, Any]) -> float:
        """Return the largest total cost of any workgroup, given the cost of each query tile of a batch element."""
        tile_indices = self.compute_tile_index(np.arange(self.wave_count)[:, None], np.arange(self.workgroup_count))
        costs = np.where(tile_indices < self.tile_count, tile_costs[self.compute_tile_coordinates(tile_indices)[1]], 0)
        return float(costs.sum(0).max())


def _mirror_index(position: Any, length: int, is_mirrored: Any) -> Any:
    return position + is_mirrored * (length - 1 - position * 2)
