"""Accuracy on tables and embeddings, beside supervised models of the labelled rows.

python -m experiments.benchmarks.wide FOLDER [--sets NAME ...] [--draws 5] [--methods ...]

Tables are `FOLDER/tables/*.csv[.gz]`, with the true class in a column `class`; they reach `fit` as
pandas reads them. Embeddings are `FOLDER/embeddings/*.npz`, with `X` and `y`.
"""

import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from experiments import peers
from experiments.benchmarks.diagnostics import calibration_error
from experiments.common import (
    accuracy_elsewhere,
    folder_parser,
    load_sets,
    only_labelled,
    print_rows,
)
from jinforeg import InfoRegClassifier

METHODS = ["default", "logistic", "forest", "svm"]
# Labels for each class: exactly so many, or one each and the rest wherever they fall.
RATES = {"1 each": 1, "5 each": 5, "10 at random": 10, "50 at random": 50}
MAX_LABELS = 1500


def wide_sets(folder: Path) -> Iterator[tuple[str, str, Any, np.ndarray]]:
    """The kind, name, features and true classes of each set."""
    for path in sorted(folder.glob("tables/*.csv*")):
        X = pd.read_csv(path)
        yield (
            "tables",
            path.name.split(".")[0],
            X,
            np.unique(X.pop("class"), return_inverse=True)[1],
        )
    for name, data in load_sets(folder / "embeddings", None):
        yield "embeddings", name, data["X"], data["y"].astype(int)


def draw(truth: np.ndarray, rate: str, seed: int) -> np.ndarray:
    """The labelled rows of one draw."""
    rng, n_classes = np.random.default_rng(seed), truth.max() + 1
    certain = RATES[rate] if rate.endswith("each") else 1
    rows = np.hstack(
        [rng.permutation(np.flatnonzero(truth == c))[:certain] for c in range(n_classes)]
    )
    others = rng.permutation(np.delete(np.arange(len(truth)), rows))
    return np.append(rows, others)[: RATES[rate] * n_classes]


def scores(X: Any, truth: np.ndarray, rate: str, seed: int, methods: list[str]) -> dict[str, float]:
    rows, found = draw(truth, rate, seed), {}
    y = only_labelled(truth, rows)
    for name in methods:
        model = InfoRegClassifier()
        fit = model.fit_predict if name == "default" else peers.supervised(name)
        found[name] = accuracy_elsewhere(fit(X, y), truth, rows)
        if name == "default" and RATES[rate] == 50:
            error = calibration_error(model.label_distributions_[y < 0], truth[y < 0])
            found["calibration error, %"] = 100 * error
    return found


def main() -> None:
    parser = folder_parser(__doc__)
    parser.add_argument("--draws", type=int, default=5)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    cells = {
        (kind, name, rate, seed): scores(X, truth, rate, seed, arguments.methods)
        for kind, name, X, truth in wide_sets(arguments.folder)
        if {kind, name} & set(arguments.sets or [name])
        for rate, per_class in RATES.items()
        if per_class * (truth.max() + 1) <= min(len(truth) / 2, MAX_LABELS)
        for seed in range(arguments.draws)
    }
    table = pd.DataFrame.from_dict(cells, "index").groupby(level=[0, 1, 2]).mean()
    for levels in [1, 2], [0, 2], [0]:
        means = table.groupby(level=levels).mean().map("{:.1f}".format).replace("nan", "")
        print_rows(
            "accuracy, %",
            {", ".join(np.atleast_1d(key)): row for key, row in means.to_dict("index").items()},
        )


if __name__ == "__main__":
    main()
