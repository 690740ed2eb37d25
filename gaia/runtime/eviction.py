"""Bounded in-memory caches."""

from collections.abc import Hashable
from typing import Any


def insert_with_eviction[Value](cache: dict[Any, Value], key: Hashable, value: Value, max_entries: int = 64) -> Value:
    """Return `cache[key]`, first setting it to `value` if it is missing. A full cache evicts its oldest entry."""
    if key not in cache and len(cache) >= max_entries:
        del cache[next(iter(cache))]
    return cache.setdefault(key, value)
