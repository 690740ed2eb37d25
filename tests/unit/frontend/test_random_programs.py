import numpy as np
import pytest
from random_programs import compare_with_numpy, generate_random_program

import gaia

BATCH = 20


@pytest.mark.sampled(one_in=4)
@pytest.mark.parametrize("batch", range(15))
def test_random_programs_match_numpy(batch, device):
    first = 0 if device == "interpreter" else 1000
    for seed in range(first + batch * BATCH, first + (batch + 1) * BATCH):
        program = generate_random_program(seed)
        try:
            compare_with_numpy(program, device)
        except Exception as error:
            error.add_note(f"seed {seed}:\n{program.source()}")
            raise


@pytest.mark.parametrize("seed", [20690, 20860])
def test_programs_that_once_failed(seed):
    compare_with_numpy(generate_random_program(seed), "interpreter")


def test_narrowing_wide_integers_that_are_spread_over_lanes(device):
    def function(table, at):
        return table[[-5, 7]], np.broadcast_to(at[:, None], (2, 5)).astype(np.int32), np.tile(at, 5).astype(np.uint16)

    table, at = np.arange(88, dtype=np.uint16).reshape(8, 11)[:, :0:-2], np.array([3, 7])
    for number, expected in enumerate(function(table, at)):
        found = gaia.jit(lambda *arguments, number=number: function(*arguments)[number], device)(table, at)
        np.testing.assert_array_equal(found, expected, strict=True)
