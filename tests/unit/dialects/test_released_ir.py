"""IR and kernel JSON that a release wrote must load in every later version, and mean the same.

A file in tests/released/VERSION is named PROGRAM.TIER.TARGET, and is never written again.
"""

import numpy as np
import pytest
from against_numpy import assert_matches, make_random_array
from paths import ROOT
from scheduled import run_tiles

import gaia
from gaia import ops
from gaia.runtime.discovery import get_device

FILES = sorted((ROOT / "tests" / "released").glob("*/*"))


def softmax(x):
    e = np.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def layer(x, w, bias):
    return np.maximum(x @ w + bias, 0)


def tally(counts, index, table, weight):
    np.add.at(counts, index % 5, index)
    return np.cumsum(table[index] * weight), table.argmax()


def relax(u):
    u = ops.fori_loop(0, 3, lambda _, u: (np.roll(u, 1) + np.pad(u, 1)[2:]) / 2, u)
    return ops.cond(u.sum() > 0, np.sin, np.negative, u)


def spectrum(x):
    powers = np.concatenate([abs(np.fft.rfft(x)) * np.float32([1, 2, 3, 4, 5]), x.T[::2, :1].T.repeat(2, 0)], 1)
    return np.sort(np.where(powers > 1, powers, np.arange(9, dtype=np.float32)))


PROGRAMS = {
    "softmax": (softmax, [make_random_array((6, 40))]),
    "layer": (
        layer,
        [
            make_random_array((128, 64), np.float16),
            make_random_array((64, 64), np.float16, 1),
            make_random_array(64, np.float16, 2),
        ],
    ),
    "tally": (
        tally,
        [make_random_array(5, np.int32), make_random_array(12, np.int32, 1), make_random_array(10), np.float32(0.5)],
    ),
    "relax": (relax, [make_random_array(16)]),
    "spectrum": (spectrum, [make_random_array((2, 8))]),
}


def runs_code_for(device, target):
    return device.startswith("opencl") if target.startswith("opencl") else get_device(device).target == target


@pytest.mark.parametrize("path", FILES, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_released_ir_gives_numpys_result(device, path):
    program, tier, target = path.stem.split(".")
    text, (function, inputs) = path.read_text(), PROGRAMS[program]
    theirs, ours = ([each.copy() for each in inputs] for _ in range(2))
    if tier == "domain":
        found = run_tiles(text, ours, device, target)
    elif tier not in ("kernel", "gpu") or runs_code_for(device, target):
        found = gaia.compile(text, device)(*ours)
    else:
        assert gaia.lower(text, target).source
        return
    expected = function(*theirs)
    assert_matches(found, tuple(map(np.asarray, expected)) if isinstance(expected, tuple) else expected)
    assert_matches(ours, theirs)
