"""Trains a logistic regression with a parameter server and workers that each keep a shard.

Run it with `python examples/parameter_server.py`. One worker is killed on the way. It is restarted
with its shard, and the result is the same as that of one process.
"""

import brokerd
import numpy as np

SHARDS, SAMPLES, FEATURES, STEPS, RATE = 3, 6000, 200, 100, 2.0


@brokerd.remote
class ParameterServer:
    def __init__(self, features: int) -> None:
        self.weights = np.zeros(features)

    def apply(self, *gradients: np.ndarray) -> np.ndarray:
        if gradients:
            self.weights -= RATE * np.mean(gradients, axis=0)
        return self.weights


@brokerd.remote(max_restarts=-1, max_task_retries=-1)
class Shard:
    def __init__(self, samples: np.ndarray, labels: np.ndarray) -> None:
        self.samples, self.labels = samples, labels

    def gradient(self, weights: np.ndarray) -> np.ndarray:
        errors = 1 / (1 + np.exp(-self.samples @ weights)) - self.labels
        return np.asarray(self.samples.T @ errors / len(errors))


def main() -> None:
    random = np.random.default_rng(0)
    samples = random.standard_normal((SAMPLES, FEATURES))
    labels = samples @ random.standard_normal(FEATURES) > 0

    server = ParameterServer.remote(FEATURES)
    parts = zip(np.split(samples, SHARDS), np.split(labels, SHARDS), strict=True)
    shards = [Shard.remote(*part) for part in parts]
    weights = server.apply.remote()
    for step in range(STEPS):
        weights = server.apply.remote(*(shard.gradient.remote(weights) for shard in shards))
        if step == STEPS // 2:
            brokerd.wait([weights])
            brokerd.kill(shards[0], no_restart=False)
    trained = brokerd.get(weights)

    alone, whole = ParameterServer(FEATURES), Shard(samples, labels)
    for _ in range(STEPS):
        alone.apply(whole.gradient(alone.weights))
    np.testing.assert_allclose(trained, alone.weights)
    print(f"Accuracy {np.mean((samples @ trained > 0) == labels):.3f}, as in one process.")


if __name__ == "__main__":
    main()
