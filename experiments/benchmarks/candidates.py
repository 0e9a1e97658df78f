"""Accuracy of `PartialLabelClassifier` on real candidate sets, crowd votes and random distractors.

python -m experiments.benchmarks.candidates FOLDER [--sets NAME ...]

A set with only true labels gets two random distractors a row (one if it has three classes).
"""

from functools import partial

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler

from experiments.candidate_sets import random_distractors, ten_fold_accuracy
from experiments.common import folder_parser, load_sets, print_table
from jinforeg.estimators.annotations import evidence_from_votes
from jinforeg.estimators.partial_label import PartialLabelClassifier
from jinforeg.estimators.votes import read_votes

MODELS = {
    "Naive, linear": partial(PartialLabelClassifier, "naive", "linear"),
    "EM, linear": partial(PartialLabelClassifier, "em", "linear"),
    "default": PartialLabelClassifier,
}


def logistic_regression(C: float = 1.0) -> Pipeline:
    return make_pipeline(StandardScaler(), LogisticRegression(C=C, max_iter=1000))


def on_sets(data: dict[str, np.ndarray], max_rows: int) -> dict[str, str]:
    """10-fold accuracy."""
    rng = np.random.default_rng(0)
    rows = np.sort(rng.permutation(len(data["y"]))[:max_rows])
    X, y = data["X"][rows], data["y"][rows]
    given = data["candidates"][rows] if "candidates" in data else None
    given = random_distractors(y, min(2, y.max() - 1), rng) if given is None else given
    scores = {name: ten_fold_accuracy(make, X, given, y) for name, make in MODELS.items()}
    scores["logistic regression on true labels"] = ten_fold_accuracy(logistic_regression, X, y, y)
    return {name: f"{score:.1f}" for name, score in scores.items()}


def on_votes(data: dict[str, np.ndarray]) -> dict[str, str]:
    """Accuracy on the test set."""
    votes = data["votes"]
    smoothed = evidence_from_votes([dict(enumerate(row)) for row in votes], smoothing=0.1)[1]
    regularised = partial(logistic_regression, C=0.1)
    named = read_votes(dict(zip(("task", "worker", "label"), data["annotations"].T, strict=True)))
    fits = {
        "logistic regression on the majority": (regularised, votes.argmax(axis=1)),
        **{f"{name}, votes": (make, votes) for name, make in MODELS.items()},
        **{f"{name}, smoothed votes": (make, smoothed) for name, make in MODELS.items()},
        "default, read_votes": (PartialLabelClassifier, named),
        "logistic regression on true labels": (regularised, data["y"]),
    }
    return {
        name: f"{100 * make().fit(data['X'], given).score(data['X_test'], data['y_test']):.1f}"
        for name, (make, given) in fits.items()
    }


def main() -> None:
    parser = folder_parser(__doc__, ["lost", "msrcv2", "birdsong", "music"])
    parser.add_argument("--max-rows", type=int, default=5000)
    arguments = parser.parse_args()
    for name, data in load_sets(arguments.folder, arguments.sets):
        scores = on_votes(data) if "votes" in data else on_sets(data, arguments.max_rows)
        print_table("accuracy, %", {name: scores})


if __name__ == "__main__":
    main()
