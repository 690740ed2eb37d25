"""The interpreter reports what would hang or race between a loader, its group and the tensor cores."""

import numpy as np
import pytest

import gaia

KERNEL = """
domain.func @k grid = [1] group = [128] outputs = 1 (%x: memref<192x64xf16>, %out: memref<64x64xf32>) {{
  %ring = domain.shared swizzle = 128 : memref<{slots}x64x64xf16>
  %row = domain.iota : !domain.tile<64x1x!opnode.below<64>, "t4:32 r2 t8:4, 1">
  %column = domain.iota : !domain.tile<64x!opnode.below<64>, "r8 t4:1 r2">
  %zero = domain.literal 0.0 : f32
  %zeros = domain.broadcast %zero : {tile}
  {body}
  domain.store %result, %out[%row, %column]
}}
func.func @main(%x: tensor<192x64xf16>) -> tensor<64x64xf32> {{
  %0 = domain.call @k %x : tensor<64x64xf32>
  func.return %0 : tensor<64x64xf32>
}}
"""
TILE = '!domain.tile<64x64xf32, "t4:32 r2 t8:4, r8 t4:1 r2">'
RELEASE = "domain.release %ring"
X = np.random.default_rng(0).integers(-3, 4, (192, 64)).astype(np.float16)


def copy(slot, row):
    return f"domain.copy %x, %ring[{slot}, {row}, 0] offset = 0 sizes = [192, 64] strides = [64, 1] box = [64, 64]"


def fill(name, row, slots=2):
    return f"{name} = domain.fill %ring (%into: !opnode.below<{slots}>) {{ {copy('%into', row)} domain.yield }}"


def product(name, onto, slot):
    return f"{name} = domain.mma {onto}, %ring, %ring[{slot}, {slot}] transpose_right = true"


def wait(name, value, pending=0):
    return f"{name} = domain.mma_wait {value} pending = {pending}"


def pipeline(*step, slots=2):
    counters, own = f"%step: !opnode.below<3>, %slot: !opnode.below<{slots}>", "%slot" if slots > 1 else 0
    loader = f"({counters}) {{ {copy(own, '%step * 64')} domain.yield }}"
    return f"%last = domain.pipeline %zeros[3] {loader} ({counters}, %sums: {TILE}) {{ {' '.join(step)} }}"


def run(*body, slots=2, device="interpreter"):
    return gaia.compile(KERNEL.format(slots=slots, tile=TILE, body="\n".join(body)), device)(X)


def squares(*blocks):
    return sum(block @ block.T for block in X.reshape(3, 64, 64).astype(np.float32)[list(blocks)])


def test_slots_are_filled_and_released_in_turn(device):
    result = run(
        fill("%a", 0), fill("%b", 64), product("%p", "%zeros", "%a"), product("%q", "%p", "%b"),
        wait("%one", "%q", 1), RELEASE, fill("%c", 128), product("%r", "%one", "%c"), wait("%result", "%r"),
        device=device,
    )  # fmt: skip
    np.testing.assert_array_equal(result, squares(0, 1, 2))


def test_product_may_be_pending_at_the_end_of_a_step(device):
    steps = pipeline(product("%p", "%sums", "%slot"), wait("%q", "%p", 1), "domain.yield %q")
    np.testing.assert_array_equal(run(steps, wait("%result", "%last"), device=device), squares(0, 1, 2))


STARTED = [fill("%a", 0), product("%p", "%zeros", "%a")]
DONE = wait("%result", "%p")
FAULTS = {
    "domain.fill deadlocks": [*STARTED, DONE, fill("%b", 64), fill("%c", 128)],
    "releases a stage that has not been filled": [*STARTED, DONE, RELEASE, RELEASE],
    "releases stage 0 before the wait": [*STARTED, RELEASE, DONE],
    "overwrites stage 0 before the wait": [*STARTED, "domain.store %zeros, %ring[0, %row, %column]", DONE],
    "domain.mma reads stage 1 before it is filled": [fill("%a", 0), product("%p", "%zeros", 1), DONE],
    "domain.load reads stage 0 .* after it is released": [
        fill("%a", 0), RELEASE, "%result = domain.load %ring[%a, %row, %column]",
    ],
    "domain.elementwise uses the result of an MMA before": [*STARTED, "%result = domain.elementwise neg %p"],
    "domain.store uses the result of an MMA before": [*STARTED, wait("%result", "%p", 1)],
    "domain.mma uses the result of an MMA before": [
        *STARTED, "%q = domain.mma %zeros, %p, %ring[0, %a]", wait("%result", "%q"),
    ],
    "its step needs a domain.mma_wait": [
        pipeline(product("%p", "%sums", "%slot"), "domain.yield %p"), wait("%result", "%last"),
    ],
    "reads stage 1 before it is filled": [
        pipeline(product("%p", "%sums", "1 - %slot"), wait("%q", "%p"), "domain.yield %q"), wait("%result", "%last"),
    ],
}  # fmt: skip


@pytest.mark.parametrize("message", FAULTS)
def test_fault_is_reported(message):
    with pytest.raises(gaia.GaiaError, match=message):
        run(*FAULTS[message])


def test_pending_product_deadlocks_a_pipeline_of_one_slot():
    steps = pipeline(product("%p", "%sums", 0), wait("%q", "%p", 1), "domain.yield %q", slots=1)
    with pytest.raises(gaia.GaiaError, match="pipeline deadlocks"):
        run(steps, wait("%result", "%last"), slots=1)
