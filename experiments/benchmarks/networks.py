"""`fit_em` on a network with state, and its penalties at their default strength.

python -m experiments.benchmarks.networks FOLDER

FOLDER holds `fashion_pca.npz`, and text embeddings in `embeddings/`.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from experiments.common import (
    Data,
    accuracy_elsewhere,
    draw_per_class,
    folder_parser,
    load_sets,
    only_labelled,
    print_rows,
    print_table,
)
from jinforeg.candidates.em import fit_em
from jinforeg.covers.knn import knn_cover

TEXTS = ["agnews", "banking77", "biomedical", "clinc150", "emotion", "snippets", "stackoverflow"]
N_TRAIN, N_STEPS = 10_000, 2000
DECAYING_ADAM = optax.adam(optax.cosine_decay_schedule(3e-3, N_STEPS))


def network(n_features: int, n_classes: int, rngs: nnx.Rngs) -> nnx.Module:
    layers = []
    for width in n_features, 128:
        layers += [nnx.Linear(width, 128, rngs=rngs), nnx.BatchNorm(128, rngs=rngs)]
        layers += [nnx.relu, nnx.Dropout(0.3, rngs=rngs)]
    return nnx.Sequential(*layers, nnx.Linear(128, n_classes, rngs=rngs))


def sets_against_labels(data: Data, seed: int) -> dict[str, float]:
    """Accuracy on the other rows, with each wrong class a candidate half the time."""
    rng = np.random.default_rng(seed)
    X, truth, n_classes = data["X"], data["y"], int(data["y"].max()) + 1
    rows = rng.permutation(len(X))[:N_TRAIN]
    sets = np.eye(n_classes, dtype=bool)[truth[rows]] | (rng.random((len(rows), n_classes)) < 0.5)
    some = np.arange(len(rows)) < 0.4 * len(rows)
    model = network(X.shape[1], n_classes, nnx.Rngs(seed))

    def accuracy(y: np.ndarray, **options: object) -> float:
        trained = fit_em(None, model, X[rows], y, DECAYING_ADAM, n_steps=N_STEPS, **options).params
        trained.eval()
        return accuracy_elsewhere(np.argmax(trained(X), axis=1), truth, rows)

    return {
        "true labels": accuracy(truth[rows]),
        "true labels on 40% of the rows": accuracy(np.where(some, truth[rows], -1)),
        "sets, EM": accuracy(sets),
        "sets, Naive": accuracy(sets, method="naive"),
    }


def head(params: tuple, x: jax.Array) -> jax.Array:
    """A linear head that knows its features' scale, so that only the penalty could feel it."""
    weights, bias, scale = params
    return x / jax.lax.stop_gradient(scale) @ weights + bias


def drop_features(key: jax.Array, x: jax.Array) -> jax.Array:
    return jnp.where(jax.random.bernoulli(key, 0.5, x.shape), 2 * x, 0)


def penalties(data: Data, optimizer: optax.GradientTransformation, draws: int) -> dict[str, float]:
    """Accuracy of a linear head on embeddings of unit length, with five labels per class."""
    X, truth = data["X"] / np.linalg.norm(data["X"], axis=1, keepdims=True), data["y"]
    zeros = np.zeros((X.shape[1], truth.max() + 1)), np.zeros(truth.max() + 1)

    def accuracy(seed: int, scale: float, **options: object) -> float:
        rows = draw_per_class(truth, 5, seed)
        y = only_labelled(truth, rows)
        weights, bias, _ = fit_em(head, (*zeros, scale), scale * X, y, optimizer, **options).params
        return accuracy_elsewhere((X @ weights + bias).argmax(axis=1), truth, rows)

    def mean(scale: float = 1.0, **options: object) -> float:
        return float(np.mean([accuracy(seed, scale, **options) for seed in range(draws)]))

    found = {"none": mean(), "augmented": mean(augment=drop_features)}
    for scale, suffix in (1.0, ""), (100.0, ", x100"):
        found["cover" + suffix] = mean(scale, penalty=knn_cover(scale * X))
        found["fisher" + suffix] = mean(scale, penalty="fisher")
        found["views" + suffix] = mean(scale, penalty="views", augment=drop_features)
    return found


def averaged(results: list[dict[str, float]]) -> dict[str, str]:
    return {name: f"{np.mean([result[name] for result in results]):.1f}" for name in results[0]}


def main() -> None:
    parser = folder_parser(__doc__, ["fashion_pca", *TEXTS])
    parser.add_argument("--draws", type=int, default=1)
    parser.add_argument("--rate", type=float, default=0.01, help="Adam's, for the linear head")
    arguments = parser.parse_args()
    embeddings = [name for name in arguments.sets if name != "fashion_pca"]
    if "fashion_pca" in arguments.sets:
        for name, data in load_sets(arguments.folder, ["fashion_pca"]):
            results = list(map(partial(sets_against_labels, data), range(arguments.draws)))
            print_table("test accuracy, %", {name: averaged(results)})
    optimizer = optax.adam(arguments.rate)
    sets = load_sets(arguments.folder / "embeddings", embeddings) if embeddings else []
    found = {name: penalties(data, optimizer, arguments.draws) for name, data in sets}
    if found:
        rows = {name: averaged([result]) for name, result in found.items()}
        print_rows("accuracy, %", rows | {"mean": averaged(list(found.values()))})


if __name__ == "__main__":
    main()
