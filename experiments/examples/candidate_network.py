"""A small neural network trained by `fit_em` on `optdigits` with two random distractors.

python -m experiments.examples.candidate_network FOLDER
"""

from itertools import pairwise

import jax
import numpy as np
import optax

from experiments.candidate_sets import random_distractors
from experiments.common import folder_parser, load_sets, print_table
from jinforeg.candidates.em import fit_em
from jinforeg.covers.knn import knn_cover

N_TEST, N_FEW = 1000, 200
Layers = list[tuple[np.ndarray, np.ndarray]]


def network(layers: Layers, x: jax.Array) -> jax.Array:
    for weights, bias in layers[:-1]:
        x = jax.nn.gelu(x @ weights + bias)
    return x @ layers[-1][0] + layers[-1][1]


def measure(X: np.ndarray, y: np.ndarray) -> dict[str, str]:
    rng = np.random.default_rng(0)
    order = rng.permutation(len(X))
    X, y = (X[order] - X.mean(axis=0)) / X.std(), y[order]
    X, X_test, y, y_test = X[N_TEST:], X[:N_TEST], y[N_TEST:], y[:N_TEST]
    sets = random_distractors(y, 2, rng)
    few = sets * (np.arange(len(sets)) < N_FEW)[:, None]
    sizes = pairwise([X.shape[1], 64, sets.shape[1]])
    layers = [(rng.normal(0, m**-0.5, (m, n)), np.zeros(n)) for m, n in sizes]
    optimizer = optax.adam(optax.cosine_decay_schedule(0.01, 1000))

    def accuracy(given: np.ndarray, **options: object) -> str:
        trained = fit_em(network, layers, X, given, optimizer, l2=1.0, **options).params
        return f"{100 * np.mean(network(trained, X_test).argmax(axis=1) == y_test):.1f}"

    return {
        "true labels": accuracy(y),
        "all sets, Naive": accuracy(sets, method="naive"),
        "all sets, EM": accuracy(sets),
        f"{N_FEW} sets, EM": accuracy(few),
        f"{N_FEW} sets, EM and Fisher penalty": accuracy(few, penalty="fisher"),
        "the same, Fisher at strength 1": accuracy(few, penalty="fisher", strength=1.0),
        f"{N_FEW} sets, EM and region penalty": accuracy(few, penalty=knn_cover(X)),
        "the same, regions at strength 10": accuracy(few, penalty=knn_cover(X), strength=10.0),
    }


def main() -> None:
    arguments = folder_parser(__doc__, ["optdigits"]).parse_args()
    for name, data in load_sets(arguments.folder, arguments.sets):
        print_table("test accuracy, %", {name: measure(data["X"], data["y"])})


if __name__ == "__main__":
    main()
