"""The feed-forward block of a transformer: RMS norm, a gated layer, and the residual."""

import numpy as np

import gaia


def rms_norm(x, gain):
    return x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + 1e-5) * gain


@gaia.jit
def feed_forward(x, weights):
    h = rms_norm(x, weights["gain"])
    gate = h @ weights["gate"].T
    hidden = gate / (1 + np.exp(-gate)) * (h @ weights["up"].T)
    return x + hidden @ weights["down"].T


def make_inputs(large=False):
    rng, (tokens, width, hidden) = np.random.default_rng(0), (1024, 1024, 4096) if large else (10, 32, 80)
    shapes = {"gain": (width,), "gate": (hidden, width), "up": (hidden, width), "down": (width, hidden)}
    weights = {name: rng.standard_normal(shape, np.float32) / shape[-1] ** 0.5 for name, shape in shapes.items()}
    weights["gain"] += 1
    return rng.standard_normal((tokens, width), np.float32), weights


program = feed_forward

if __name__ == "__main__":
    print(feed_forward(*make_inputs())[0, :4])
