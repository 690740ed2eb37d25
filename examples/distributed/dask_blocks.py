"""Compiled functions on the blocks of a Dask array. Each worker builds its own kernels, once for each block shape."""

import dask.array as da
import numpy as np
from dask.distributed import Client

import gaia

STEPS = 3


@gaia.jit
def standardize(x):
    return (x - x.mean(1, keepdims=True)) / x.std(1, keepdims=True)


@gaia.jit
def diffuse(u):
    for _ in range(STEPS):
        u = u + 0.2 * (np.roll(u, 1, 0) + np.roll(u, -1, 0) + np.roll(u, 1, 1) + np.roll(u, -1, 1) - 4 * u)
    return u


def main():
    x = np.random.default_rng(0).standard_normal((512, 256), np.float32)
    # Without `meta`, Dask would call each function on an empty block, and so compile it for that shape too.
    meta = x[:0, :0]
    rows = da.from_array(x, chunks=(128, -1)).map_blocks(standardize, meta=meta)
    # What wraps around a block's edge spoils one cell for each step, and so much overlap is trimmed.
    smooth = da.from_array(x, chunks=128).map_overlap(diffuse, depth=STEPS, boundary="periodic", meta=meta)
    with Client(n_workers=2, threads_per_worker=2, host="127.0.0.1", dashboard_address=None) as client:
        found = client.gather(client.compute([rows, smooth]))
    for function, result in zip((standardize, diffuse), found, strict=True):
        np.testing.assert_allclose(result, function.__wrapped__(x), atol=1e-5)
        print(f"{function.__name__} matches NumPy")


if __name__ == "__main__":
    main()
