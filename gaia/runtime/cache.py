"""The disk cache of built programs. Any error in reading or writing an entry counts as a miss."""

from __future__ import annotations

import hashlib
import os
import pickle
import sys
import time
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

import gaia
from gaia.files import PARTIAL_SUFFIX, write_atomically

MAX_BYTES = 1 << 30
MAX_ENTRIES = 4096
SUFFIX = ".gaia"

_DIGEST_BYTES = hashlib.sha256().digest_size
_PRUNE_INTERVAL = 16
"""Listing the directory is slow, so only one in this many small entries triggers pruning."""
_LARGE_ENTRY_BYTES = 1 << 20
_PARTIAL_FILE_TIMEOUT_SECONDS = 3600


def get_cache_directory() -> Path:
    if directory := os.environ.get("GAIA_CACHE_DIR"):
        return Path(directory)
    import platformdirs

    return platformdirs.user_cache_path("gaia")


@cache
def hash_compiler_source() -> str:
    """Hash Gaia's source files, so that editing a pass invalidates every entry."""
    digest = hashlib.sha256(f"{sys.version} {np.__version__} {gaia.__version__}".encode())
    roots = {os.path.realpath(package.__path__[0]) for package in (gaia, gaia.dialects, gaia.passes)}
    for path in sorted(path for root in roots for path in Path(root).rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def make_key(*parts: str) -> str:
    digest = hashlib.sha256()
    for part in (hash_compiler_source(), *parts):
        data = part.encode(errors="surrogatepass")
        digest.update(len(data).to_bytes(8) + data)
    return digest.hexdigest()


def _compute_checksum(key: str, payload: bytes) -> bytes:
    return hashlib.sha256(key.encode() + payload).digest()


def load_entry(key: str) -> Any:
    """Return the value stored under `key`, or None."""
    path = get_cache_directory() / f"{key}{SUFFIX}"
    try:
        with open(path, "rb") as stream:
            # An entry is code that this process will run, so its owner must be this user or root.
            if hasattr(os, "getuid") and os.fstat(stream.fileno()).st_uid not in (0, os.getuid()):
                return None
            checksum = stream.read(_DIGEST_BYTES)
            payload = stream.read()
    except OSError:
        return None
    if checksum != _compute_checksum(key, payload):
        return None
    with suppress(OSError):
        os.utime(path)
    return pickle.loads(payload)


def store_entry(key: str, value: object) -> None:
    payload = pickle.dumps(value)
    with suppress(OSError):
        get_cache_directory().mkdir(mode=0o700, parents=True, exist_ok=True)
        with write_atomically(get_cache_directory() / f"{key}{SUFFIX}") as stream:
            stream.write(_compute_checksum(key, payload) + payload)
        if len(payload) > _LARGE_ENTRY_BYTES or int(key, 16) % _PRUNE_INTERVAL == 0:
            prune_entries(MAX_BYTES, MAX_ENTRIES)


def list_entries(pattern: str = f"*{SUFFIX}") -> list[tuple[Path, os.stat_result]]:
    """Return the path and status of each file that matches `pattern`, most recently used first."""
    entries = []
    for path in get_cache_directory().glob(pattern):
        with suppress(OSError):
            entries.append((path, path.stat()))
    return sorted(entries, key=lambda entry: -entry[1].st_mtime)


def prune_entries(max_bytes: int, max_entries: int) -> None:
    """Evict the least recently used entries beyond the limits, and delete stale partial files."""
    total_bytes = 0
    for index, (path, status) in enumerate(list_entries()):
        total_bytes += status.st_size
        if total_bytes > max_bytes or index >= max_entries:
            path.unlink(missing_ok=True)
    for path, status in list_entries(f".{'[0-9a-f]' * 16}{PARTIAL_SUFFIX}"):
        if status.st_mtime < time.time() - _PARTIAL_FILE_TIMEOUT_SECONDS:
            path.unlink(missing_ok=True)
