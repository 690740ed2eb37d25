"""`tune=True` tries other tilings, keeps only right ones, changes no argument twice, and remembers."""

import numpy as np
import pytest

import gaia
from gaia.runtime import tuning
from gaia.runtime.discovery import get_device

A, B = np.random.default_rng(0).standard_normal((2, 64, 64), np.float32)


def accumulate(total, a, b):
    total += a @ b


def test_winner_is_right_and_remembered(compiled_device, tmp_path, monkeypatch):
    monkeypatch.setenv("GAIA_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(tuning, "CANDIDATE_COUNT", 3)
    searches, times = [], tuning._CandidateRunner.time_candidates

    def last_is_fastest(trial, launchers):
        searches.append(times(trial, launchers))
        return {rank: 1 / (rank + 1) for rank in launchers}

    monkeypatch.setattr(tuning._CandidateRunner, "time_candidates", last_is_fastest)
    target = "opencl-gpu" if compiled_device.startswith("opencl") else None
    for _ in range(2):
        total = np.ones((64, 64), np.float32)
        gaia.jit(accumulate, compiled_device, target=target, tune=True)(total, A, B)
        np.testing.assert_allclose(total, 1 + A @ B, atol=1e-4)
    assert [list(search) for search in searches] == [[0, 1, 2]]


def test_build_that_is_wrong_or_does_not_fit_is_dropped(compiled_device, monkeypatch):
    monkeypatch.setattr(
        tuning._CandidateRunner, "time_candidates", lambda _, launchers: {rank: 1 / (rank + 1) for rank in launchers}
    )
    programs = [gaia.compile(gaia.jit(f).lower(A).module("tensorop")) for f in (np.abs, np.abs, np.negative)]
    device = get_device(compiled_device)

    def build(rank):
        if rank == 3:
            raise gaia.GaiaError("too much shared memory")
        return programs[rank]._build_program(device)

    with pytest.warns(RuntimeWarning, match="dropped choice 2"):
        assert tuning.find_fastest_candidate(range(4), build, programs[0].interface, device, [A]) == 1


def test_program_with_nothing_to_tune_just_runs(device):
    double = gaia.jit(lambda x: 2 * x, device, tune=True)
    np.testing.assert_array_equal(double(A), 2 * A)
    assert len(double.lower(A).kernels) == 1
