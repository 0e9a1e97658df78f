"""Accuracy and time beside graphlearning and scikit-learn, on a folder of `.npz` files.

python -m experiments.benchmarks.few_labels FOLDER [--sets NAME ...] [--labels 1 5 50] [--draws 10]

A file needs features `X` and true classes `y`. Labelled rows come from its `train_1`, `train_5`
and so on, or are drawn here. Times are medians. "cover alone" and graphlearning's methods start
from a built cover or graph, and the others from the features.
"""

import warnings
from collections import defaultdict
from functools import partial
from typing import Any

import numpy as np

from experiments import peers
from experiments.common import (
    Data,
    accuracy_elsewhere,
    draw_per_class,
    folder_parser,
    load_sets,
    only_labelled,
    print_rows,
    timed,
)
from jinforeg import InfoRegClassifier, knn_cover

METHODS = [
    "default",
    "cover alone",
    "logistic",
    "poisson",
    "laplace",
    "spreading",
    "given prior",
    "poisson_mbo",
]


def classifier(method: str, X: np.ndarray, prior: np.ndarray, built: dict) -> peers.Classifier:
    """The named method. `built` keeps the graph for the next."""
    if method == "spreading":
        return lambda y: peers.label_spreading().fit(X, y).transduction_
    if method == "logistic":
        return partial(peers.supervised(method), X)
    if method in ("default", "given prior"):
        return partial(InfoRegClassifier(None if method == "default" else prior).fit_predict, X)
    if method == "cover alone":
        cover = knn_cover(X)
        return lambda y: InfoRegClassifier().fit_predict(None, y, cover)
    if "graph" not in built:
        built["graph"] = peers.exact_weights(X)
    options = {"class_priors": prior} if method == "poisson_mbo" else {}
    return peers.on_graph(method, built["graph"], **options)


def labelled_draws(data: Data, per_class: int, arguments: Any) -> list[np.ndarray]:
    truth, seeds = data["y"], range(arguments.draws)
    if arguments.random:
        size = per_class * (truth.max() + 1)
        draws = (np.random.default_rng(seed).permutation(len(truth))[:size] for seed in range(999))
        return [rows for rows in draws if len(set(truth[rows])) > truth.max()][: arguments.draws]
    if f"train_{per_class}" in data:
        return list(data[f"train_{per_class}"][: arguments.draws])
    too_few = np.bincount(truth).min() <= per_class
    return [] if too_few else [draw_per_class(truth, per_class, seed) for seed in seeds]


def main() -> None:
    parser = folder_parser(__doc__)
    parser.add_argument("--labels", nargs="+", type=int, default=[1, 5, 50], help="per class")
    parser.add_argument("--draws", type=int, default=10)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--budget", type=float, default=np.inf, help="seconds for a cell's draws")
    parser.add_argument("--random", action="store_true", help="draw from all classes at once")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")

    accuracy, seconds, scores = defaultdict(dict), defaultdict(dict), defaultdict(list)
    for name, data in load_sets(arguments.folder, arguments.sets):
        if "X" not in data or "candidates" in data or "votes" in data:
            continue
        truth, built = data["y"].astype(int), {}
        for method in arguments.methods:
            fit = classifier(method, data["X"], np.bincount(truth) / len(truth), built)
            for per_class in arguments.labels:
                times, right = [], []
                for rows in labelled_draws(data, per_class, arguments):
                    time, found = timed(lambda f=fit, r=rows, t=truth: f(only_labelled(t, r)))
                    times.append(time)
                    right.append(accuracy_elsewhere(found, truth, rows))
                    if sum(times) > arguments.budget:
                        break
                if right:
                    scores[method].append(np.mean(right))
                    accuracy[f"{name}, {per_class}"][method] = f"{np.mean(right):.2f}"
                    seconds[f"{name}, {per_class}"][method] = f"{np.median(times):.3f}"
    accuracy["mean"] = {method: f"{np.mean(cells):.2f}" for method, cells in scores.items()}
    print_rows("accuracy, %, by labels per class", accuracy)
    print_rows("seconds", seconds)


if __name__ == "__main__":
    main()
