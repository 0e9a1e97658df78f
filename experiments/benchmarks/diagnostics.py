"""What the default knows about itself, and how it does on candidate sets and on graphs.

python -m experiments.benchmarks.diagnostics FOLDER [--sets NAME ...]
"""

import warnings

import numpy as np
import scipy.sparse

from experiments import peers
from experiments.candidate_sets import random_distractors
from experiments.common import (
    Data,
    accuracy_elsewhere,
    folder_parser,
    load_sets,
    only_labelled,
    print_rows,
)
from jinforeg import InfoRegClassifier, graph_cover

SETS = ["coil", "digit1", "usps", "optdigits", "pendigits", "mnist_vae", "fashion_pca"]
N_DRAWS = 3


def calibration_error(probs: np.ndarray, truth: np.ndarray) -> float:
    """Expected calibration error of the likeliest class, in 15 equal bins."""
    confidence = probs.max(axis=1)
    excess = confidence - (probs.argmax(axis=1) == truth)
    return np.abs(np.bincount((confidence * 14.999).astype(int), excess)).sum() / len(truth)


def on_features(data: Data) -> dict[str, str]:
    truth = data["y"].astype(int)

    def fitted(y: np.ndarray) -> InfoRegClassifier:
        return InfoRegClassifier().fit(data["X"], y)

    def accuracy(rows: np.ndarray, y: np.ndarray | None = None) -> float:
        y = only_labelled(truth, rows) if y is None else y
        return accuracy_elsewhere(fitted(y).transduction_, truth, rows)

    def one_draw(seed: int) -> dict[str, float]:
        rng, many, few = np.random.default_rng(seed), data["train_50"][seed], data["train_1"][seed]
        y = only_labelled(truth, many)
        model, hidden = fitted(y), y < 0
        real = np.mean((model.transduction_ == truth)[hidden])

        flipped = rng.choice(many, len(many) // 10, replace=False)
        y[flipped] = (y[flipped] + rng.integers(1, truth.max() + 1, len(flipped))) % (
            truth.max() + 1
        )
        suspects = fitted(y).suspect_labels().rows[: len(flipped)]

        chosen = fitted(only_labelled(truth, few)).rows_to_label(50)
        others = rng.permutation(np.delete(np.arange(len(truth)), few))
        figures = {
            "calibration error": calibration_error(
                model.label_distributions_[hidden], truth[hidden]
            ),
            "error of the accuracy estimate": abs(model.estimate_accuracy().accuracy - real),
            "flipped among the most suspect": np.isin(suspects, flipped).mean(),
            "accuracy, 50 chosen labels": accuracy(np.append(few, chosen)) / 100,
            "accuracy, 50 random labels": accuracy(np.append(few, others[:50])) / 100,
        }
        if truth.max() > 2:
            sets = random_distractors(truth, 2, rng)
            sets[np.delete(np.arange(len(truth)), others[:200])] = 0
            figures["accuracy, 200 sets of three"] = accuracy(others[:200], sets) / 100
        return figures

    draws = [one_draw(seed) for seed in range(N_DRAWS)]
    return {name: f"{np.mean([draw[name] for draw in draws]):.3f}" for name in draws[0]}


def on_graph(data: Data) -> dict[str, str]:
    truth, edges = data["y"].astype(int), data["edges"]
    ends = tuple(edges if len(edges) == 2 else edges.T)
    adjacency = scipy.sparse.csr_matrix((np.ones(len(ends[0])), ends), (len(truth),) * 2)
    adjacency, y = adjacency.maximum(adjacency.T), only_labelled(truth, data["train"])
    found = {"edges": InfoRegClassifier().fit_predict(None, y, graph_cover(adjacency))}
    if "X" in data:
        found["edges and words"] = InfoRegClassifier().fit_predict(
            data["X"], y, graph_cover(adjacency)
        )
        found["logistic, words"] = peers.supervised("logistic")(data["X"], y)
    # Poisson learning's default solver fails on a graph in several parts.
    found["poisson"] = peers.on_graph("poisson", adjacency, solver="gradient_descent")(y)
    found["laplace"] = peers.on_graph("laplace", adjacency)(y)
    return {name: f"{100 * np.mean((f == truth)[data['test']]):.1f}" for name, f in found.items()}


def main() -> None:
    arguments = folder_parser(__doc__, [*SETS, "cora", "citeseer", "pubmed"]).parse_args()
    warnings.simplefilter("ignore")
    sets = dict(load_sets(arguments.folder, arguments.sets))
    for title, measure, key in (
        ("set", on_features, "train_50"),
        ("test accuracy, %", on_graph, "edges"),
    ):
        if rows := {name: measure(data) for name, data in sets.items() if key in data}:
            print_rows(title, rows)


if __name__ == "__main__":
    main()
