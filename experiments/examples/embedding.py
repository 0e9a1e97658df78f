"""Train an embedding through `classify`: the loss rebuilds its cover from each batch.

python -m experiments.examples.embedding

Two moons lie beside six features of noise. Each step embeds a batch, shows a quarter of its labels
to `classify`, and scores the others. Every batch is new, so the scores are held out.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.datasets import make_moons

import jinforeg as jr


def noisy_moons(n_rows: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    X, truth = make_moons(n_rows, noise=0.08, random_state=seed)
    noise = np.random.default_rng(seed).normal(0, 0.8, (n_rows, 6))
    return np.hstack([X, noise], dtype=np.float32), truth


def loss(weights: jax.Array, X: jax.Array, truth: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The log loss and the accuracy on the rows whose labels are hidden."""
    shown = jnp.arange(len(X)) < len(X) // 4
    cover = jr.knn_cover(X @ weights, k=6, soft=True)
    probs = jr.classify(cover, jnp.where(shown, truth, -1), n_classes=2).probs
    right = jnp.take_along_axis(probs, truth[:, None], axis=1)[:, 0]
    return -jnp.log(right + 0.05).mean(where=~shown), (right > 0.5).mean(where=~shown)


def train(n_rows: int = 200, n_steps: int = 200) -> tuple[float, float]:
    """The accuracy on new batches before and after training."""
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(0.03))

    @jax.jit
    def step(weights: jax.Array, state: optax.OptState, X: jax.Array, truth: jax.Array) -> tuple:
        gradient, accuracy = jax.grad(loss, has_aux=True)(weights, X, truth)
        updates, state = optimizer.update(gradient, state)
        return optax.apply_updates(weights, updates), state, accuracy

    weights = jnp.eye(8)
    state, accuracies = optimizer.init(weights), []
    for seed in range(n_steps):
        weights, state, accuracy = step(weights, state, *noisy_moons(n_rows, seed))
        accuracies.append(accuracy)
    return float(np.mean(accuracies[:5])), float(np.mean(accuracies[-10:]))


if __name__ == "__main__":
    print("accuracy on hidden labels: {:.1%} before, {:.1%} after".format(*train()))
