"""Conway's game of life on a board with dead edges."""

import numpy as np

import gaia


@gaia.jit
def evolve(board, generations):
    rows, columns = board.shape
    for _ in range(generations):
        padded = np.pad(board, 1)
        neighbours = sum(padded[i : i + rows, j : j + columns] for i in range(3) for j in range(3)) - board
        board = ((neighbours == 3) | ((board == 1) & (neighbours == 2))).astype(np.uint8)
    return board


def make_inputs(large=False):
    size = 4096 if large else 31
    return np.random.default_rng(0).integers(2, size=(size, size), dtype=np.uint8), 10 if large else 3


program = evolve

if __name__ == "__main__":
    print("live cells:", evolve(*make_inputs()).sum())
