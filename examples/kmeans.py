"""Lloyd's algorithm for k-means clustering."""

import numpy as np

import gaia


@gaia.jit
def cluster(points, centres, iterations):
    for _ in range(iterations):
        distances = np.sum((points[:, None, :] - centres[None, :, :]) ** 2, axis=2)
        labels = np.argmin(distances, axis=1)
        centres = np.array([points[labels == k].mean(axis=0) for k in range(len(centres))])
    return centres, labels


def make_inputs(large=False):
    rng, (count, dimensions, clusters) = np.random.default_rng(0), (500_000, 16, 8) if large else (200, 2, 3)
    centres = 8 * rng.standard_normal((clusters, dimensions), np.float32)
    points = centres[rng.integers(clusters, size=count)] + rng.standard_normal((count, dimensions), np.float32)
    return points, centres + 0.5, 5 if large else 2


program = cluster

if __name__ == "__main__":
    print(cluster(*make_inputs())[0])
