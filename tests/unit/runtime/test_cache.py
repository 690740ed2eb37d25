"""The disk cache skips the passes, and is never the cause of a wrong result or a failure."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gaia
from gaia import compiler
from gaia.runtime import cache, program_cache

X = np.arange(4, dtype=np.float32)
SCRIPT = """
import sys, numpy as np, gaia
K = float(sys.argv[2])
print(gaia.jit(lambda x: x * K, sys.argv[1])(np.arange(4.0)).tolist())
"""


@pytest.fixture(autouse=True)
def directory(tmp_path, monkeypatch):
    monkeypatch.setenv("GAIA_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def call_afresh(device, factor=3, **options):
    """As a new process would, with nothing in memory."""
    program_cache._entries.clear()
    text = f"""func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {{
      %k = tensorop.constant full {factor} : tensor<f32>
      %y = tensorop.binary mul %x, %k
      return %y : tensor<4xf32>
    }}"""
    np.testing.assert_array_equal(gaia.compile(text, device, **options)(X), X * factor)


def test_cache_hit_runs_no_pass(compiled_device, monkeypatch):
    call_afresh(compiled_device)
    monkeypatch.setattr(compiler, "pipeline", None)
    call_afresh(compiled_device)


def test_cache_key_covers_program_options_and_compiler(compiled_device, monkeypatch):
    call_afresh(compiled_device)
    call_afresh(compiled_device, factor=4)
    call_afresh(compiled_device, deterministic=True)
    call_afresh(compiled_device, target="sm_80")
    monkeypatch.setattr(cache, "hash_compiler_source", lambda: "edited")
    call_afresh(compiled_device)
    assert len(cache.list_entries()) == 5


@pytest.mark.parametrize("damage", [lambda d: b"", lambda d: d[: len(d) // 2], lambda d: d[:-99] + bytes(range(99))])
def test_damaged_entry_is_built_again(compiled_device, damage):
    call_afresh(compiled_device)
    ((path, _),) = cache.list_entries()
    path.write_bytes(damage(path.read_bytes()))
    assert cache.load_entry(path.stem) is None
    call_afresh(compiled_device)
    assert cache.load_entry(path.stem) is not None


def test_cache_ignores_unwritable_directory(compiled_device, directory):
    directory.write_text("a file is in the way")
    call_afresh(compiled_device)
    assert directory.read_text() == "a file is in the way"


def test_cache_evicts_least_recently_used_entries(monkeypatch, directory):
    monkeypatch.setattr(cache, "MAX_ENTRIES", 3)
    keys = [f"{number:x}0" for number in range(1, 5)]
    for age, key in enumerate(keys[:3]):
        cache.store_entry(key, key)
        os.utime(directory / f"{key}{cache.SUFFIX}", (age, age))
    (directory / "notes.txt").write_text("not the cache's")
    cache.load_entry(keys[0])
    cache.store_entry(keys[3], keys[3])
    assert [cache.load_entry(key) for key in keys] == [keys[0], None, keys[2], keys[3]]
    cache.prune_entries(0, 0)
    assert [path.name for path in directory.iterdir()] == ["notes.txt"]


def test_processes_share_one_folder_and_see_their_own_globals(compiled_device, directory):
    def run(factor):
        command = [sys.executable, "-c", SCRIPT, compiled_device, str(factor)]
        return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, timeout=300).stdout.strip()

    factors = [2, 5] * 8
    with ThreadPoolExecutor(len(factors)) as threads:
        assert list(threads.map(run, factors)) == [str((np.arange(4.0) * factor).tolist()) for factor in factors]
    assert all(cache.load_entry(path.stem) is not None for path in directory.iterdir())
