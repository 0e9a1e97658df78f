"""Learn a metric through the solver: optax scales features so that hidden labels come out right.

python -m experiments.examples.metric_learning
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.datasets import make_moons

import jinforeg as jr
from experiments.common import accuracy_elsewhere, draw_per_class, only_labelled

N_STEPS = 60


def main() -> None:
    moons, truth = make_moons(400, noise=0.08, random_state=0)
    rng = np.random.default_rng(0)
    X = np.hstack([moons, rng.normal(0, 0.7, (400, 4))])
    labelled = draw_per_class(truth, 20)

    @jax.jit
    @jax.grad
    def gradient(
        log_scale: jax.Array, cover: jr.Cover, shown: jax.Array, hidden: jax.Array
    ) -> jax.Array:
        moved = cover.with_features(X * jnp.exp(log_scale)[None, :])
        probs = jr.solve(moved, shown, b=0.02, n_classes=2).probs
        return -jnp.log(probs[hidden, jnp.asarray(truth)[hidden]]).mean()

    optimizer, log_scale = optax.adam(0.05), jnp.zeros(X.shape[1])
    state = optimizer.init(log_scale)
    for step in range(N_STEPS + 1):
        if step % 20 == 0:  # Gradients reweigh the members of a region; a new search replaces them.
            cover = jr.knn_cover(X * np.exp(log_scale), 20, soft=True)
            found = jr.solve(cover, only_labelled(truth, labelled), b=0.02).probs.argmax(axis=1)
            score = accuracy_elsewhere(found, truth, labelled)
            print(f"step {step}: accuracy {score:.1f}%, scales {np.exp(log_scale).round(2)}")
        shown, hidden = np.split(rng.permutation(labelled), 2)
        slope = gradient(log_scale, cover, only_labelled(truth, shown), hidden)
        updates, state = optimizer.update(slope, state)
        log_scale = optax.apply_updates(log_scale, updates)


if __name__ == "__main__":
    main()
