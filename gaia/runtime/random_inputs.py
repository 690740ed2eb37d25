"""Seeded random inputs, for running or timing a program without user data."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gaia.dialects.elements import Array, kind
from gaia.runtime.plan import ValueSpec


def make_random_inputs(specs: Sequence[ValueSpec]) -> list[Any]:
    """Return normally distributed floats, and integers that are 0 or 1 so that they are valid indices."""
    generator = np.random.default_rng(0)

    def sample_array(spec: ValueSpec) -> Array:
        if kind(spec.dtype) not in "fc":
            return np.asarray(generator.integers(0, 2, spec.shape, np.int8))
        real = np.asarray(generator.standard_normal(spec.shape, np.float32))
        return real + 1j * generator.standard_normal(spec.shape, np.float32) if kind(spec.dtype) == "c" else real

    return [np.asarray(sample_array(spec), spec.dtype) for spec in specs]
