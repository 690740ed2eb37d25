"""Logistic regression, fitted by gradient descent."""

import numpy as np

import gaia


@gaia.jit
def train(features, labels, rate, epochs):
    features = (features - features.mean(axis=0)) / features.std(axis=0)
    weights, bias = np.zeros(features.shape[1], features.dtype), 0.0
    for _ in range(epochs):
        probabilities = 1 / (1 + np.exp(-(features @ weights + bias)))
        errors = probabilities - labels
        weights -= rate * (features.T @ errors) / len(labels)
        bias -= rate * errors.mean()
    loss = -np.mean(labels * np.log(probabilities) + (1 - labels) * np.log1p(-probabilities))
    return {"weights": weights, "bias": bias, "loss": loss}


def make_inputs(large=False):
    rng, shape = np.random.default_rng(0), (200_000, 128) if large else (300, 4)
    features = rng.standard_normal(shape, np.float32)
    labels = features @ rng.standard_normal(shape[1]) + rng.standard_normal(shape[0]) > 0.5
    return features, labels.astype(np.float32), 0.5, 10 if large else 3


program = train

if __name__ == "__main__":
    print(train(*make_inputs()))
