"""A small convolutional network on digit images, from candidate sets and augmentation.

python -m experiments.examples.candidate_images

Beside it is the loss of PRODEN (Lv et al., ICML 2020), on the same network, optimiser and views.
"""

import argparse
from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.scipy.ndimage import map_coordinates
from sklearn.datasets import load_digits

from experiments.common import print_table
from jinforeg.candidates.em import fit_em

N_TEST, BATCH_SIZE = 600, 64


class ConvNet(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.first = nnx.Conv(1, 16, (3, 3), padding="VALID", rngs=rngs)
        self.second = nnx.Conv(16, 32, (3, 3), padding="VALID", rngs=rngs)
        self.norm = nnx.BatchNorm(32, momentum=0.9, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)
        self.head = nnx.Linear(4 * 4 * 32, 10, rngs=rngs)

    def __call__(self, images: jax.Array) -> jax.Array:
        maps = nnx.relu(self.first(images[..., None]))
        maps = nnx.relu(self.norm(self.second(maps)))
        return self.head(self.dropout(maps.reshape(len(maps), -1)))


def distort(key: jax.Array, image: jax.Array) -> jax.Array:
    """A random view of one image: slightly turned, stretched and shifted."""
    noise = jax.random.normal(key, (2, 3))
    grid = jnp.indices(image.shape).reshape(2, -1) - 3.5
    moved = grid + 0.1 * noise[:, :2] @ grid + 0.4 * noise[:, 2:]
    return map_coordinates(image, list(moved + 3.5), order=1).reshape(image.shape)


@cache  # Equal optimisers share a compiled program.
def adam(n_steps: int) -> optax.GradientTransformation:
    return optax.adam(optax.cosine_decay_schedule(0.01, n_steps))


def train(model: ConvNet, images: np.ndarray, sets: np.ndarray, n_steps: int, **options) -> ConvNet:
    options |= {"n_steps": n_steps, "batch_size": BATCH_SIZE}
    return fit_em(None, model, images, sets, adam(n_steps), **options).params


def train_proden(
    model: ConvNet, images: np.ndarray, sets: np.ndarray, n_steps: int, augment=None
) -> ConvNet:
    """Each row keeps weights over its candidates, renewed from the model at each visit."""
    graph, weights, state = nnx.split(model, nnx.Param, ...)
    images, sets = images[sets.any(axis=1)], np.float32(sets[sets.any(axis=1)])
    return nnx.merge(graph, *_proden(graph, n_steps, augment, weights, state, images, sets))


@partial(jax.jit, static_argnums=(0, 1, 2))
def _proden(graph, n_steps, augment, weights, state, images, sets):
    def loss(weights, state, X, targets):
        model = nnx.merge(graph, weights, state, copy=True)
        log_p = jax.nn.log_softmax(model(X))
        return -(targets * log_p).sum(axis=1).mean(), (log_p, nnx.split(model, nnx.Param, ...)[2])

    def step(carry, key):
        weights, state, moments, targets = carry
        keys = jax.random.split(key, BATCH_SIZE + 1)
        rows = jax.random.choice(keys[0], len(sets), (BATCH_SIZE,), replace=False)
        X = images[rows] if augment is None else jax.vmap(augment)(keys[1:], images[rows])
        gradient, (log_p, state) = jax.grad(loss, has_aux=True)(weights, state, X, targets[rows])
        updates, moments = adam(n_steps).update(gradient, moments)
        targets = targets.at[rows].set(jax.nn.softmax(log_p, where=sets[rows] > 0))
        return (optax.apply_updates(weights, updates), state, moments, targets), None

    carry = weights, state, adam(n_steps).init(weights), sets / sets.sum(axis=1, keepdims=True)
    return jax.lax.scan(step, carry, jax.random.split(jax.random.key(0), n_steps))[0][:2]


METHODS = {
    "PRODEN": train_proden,
    "PRODEN, augmented": partial(train_proden, augment=distort),
    # The penalty doubles the images that a step sees.
    "PRODEN, augmented, twice the steps": lambda model, images, sets, n_steps: train_proden(
        model, images, sets, 2 * n_steps, distort
    ),
    "fit_em": train,
    "fit_em, augmented": partial(train, augment=distort),
    "fit_em, augmented, views as regions": partial(train, augment=distort, penalty="views"),
}


def accuracy(method: str, n_sets: int, wrong_share: float, n_steps: int, seed: int = 0) -> float:
    """Percent right on test images, when only `n_sets` training images have candidates."""
    digits, rng = load_digits(), np.random.default_rng(seed)
    order = rng.permutation(len(digits.target))
    images, truth = np.float32(digits.images[order] / 16), digits.target[order]
    sets = np.eye(10, dtype=bool)[truth] | (rng.random((len(truth), 10)) < wrong_share)
    sets[N_TEST + n_sets :] = False
    model = METHODS[method](ConvNet(nnx.Rngs(seed)), images[N_TEST:], sets[N_TEST:], n_steps)
    model.eval()
    logits = nnx.jit(ConvNet.__call__)(model, images[:N_TEST])
    return 100 * float(np.mean(np.argmax(np.asarray(logits), axis=1) == truth[:N_TEST]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--draws", type=int, default=1)
    arguments = parser.parse_args()

    def cell(*setting: object) -> str:
        found = [accuracy(*setting, arguments.steps, seed) for seed in range(arguments.draws)]
        return f"{np.mean(found):.1f}"

    columns = {
        f"{n_sets} sets, {share:.0%} of wrong classes": {m: cell(m, n_sets, share) for m in METHODS}
        for n_sets, share in [(1197, 0.7), (150, 0.3)]
    }
    print_table("test accuracy, %", columns)


if __name__ == "__main__":
    main()
