"""Samples a token on the device."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from gaia import ops
from gaia.dialects.errors import GaiaError


@dataclass(frozen=True)
class Sampling:
    """As in `transformers`: the temperature applies first, then `top_k`, then `top_p`."""

    temperature: float = 0.0
    """0 selects greedy decoding."""
    top_k: int = 0
    """0 disables the filter."""
    top_p: float = 1.0
    seed: int | None = None

    def __post_init__(self) -> None:
        if not 0 <= self.temperature < float("inf"):
            raise GaiaError(f"the temperature must be 0 or more, not {self.temperature}")
        if self.top_k < 0:
            raise GaiaError(f"top-k must be 0 or more, not {self.top_k}")
        if not 0 < self.top_p <= 1:
            raise GaiaError(f"top-p must be above 0 and at most 1, not {self.top_p}")
        if self.seed is not None and self.seed < 0:
            raise GaiaError(f"the seed must be 0 or more, not {self.seed}")

    def count_candidates(self, vocabulary_size: int) -> int:
        """Return the number of highest logits that must be sorted: 0 if neither `top_k` nor `top_p` applies."""
        return min(self.top_k or (vocabulary_size if self.top_p < 1 else 0), vocabulary_size)


def sample_token(logits: Any, token: Any, position: Any, uniforms: Any, settings: Any, candidate_count: int) -> None:
    """Set `token`. `uniforms` has a sample of [0, 1) for each position, and `settings` the temperature and top-p."""
    scores, tokens = ops.top_k(logits, candidate_count) if candidate_count else (logits, np.arange(len(logits)))
    weights = np.exp((scores - scores.max()) / settings[0])
    cumulative = np.cumsum(weights)
    is_eligible = weights > 0
    if candidate_count:
        is_eligible &= cumulative - weights < settings[1] * cumulative[-1]
    threshold = uniforms[np.clip(position[0], 0, len(uniforms) - 1)] * np.where(is_eligible, cumulative, 0).max()
    token[0] = tokens[np.argmax(is_eligible & (cumulative >= threshold))]
