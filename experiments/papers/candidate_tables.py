"""Tables 1 to 3 of Jin and Ghahramani (2002): 10-fold error of the maximum-entropy models.

python -m experiments.papers.candidate_tables FOLDER
"""

from functools import partial

import numpy as np
from sklearn.naive_bayes import GaussianNB

from experiments.candidate_sets import (
    guided_prior,
    naive_bayes_distractor,
    random_distractors,
    ten_fold_accuracy,
)
from experiments.common import folder_parser, load_sets, print_table
from jinforeg.estimators.partial_label import PartialLabelClassifier

SETS = ["ecoli5", "wine", "pendigits", "iris", "glass5"]
TITLES = ["Table 1: the data", "Table 2: Naive and EM, error %", "Table 3: EM+Prior, error %"]


def measure(X: np.ndarray, y: np.ndarray) -> list[dict[str, str]]:
    """One data set's column of each table."""

    def error(given: np.ndarray, method: str = "em") -> str:
        make = partial(PartialLabelClassifier, method, "linear", l2=1.0)
        return f"{100 - ten_fold_accuracy(make, X, given, y):.1f}"

    rng = np.random.default_rng(0)
    data = {
        "rows": str(len(X)),
        "classes": str(y.max() + 1),
        "features": str(X.shape[1]),
        "naive Bayes wrong, %": f"{100 - 100 * GaussianNB().fit(X, y).score(X, y):.1f}",
        "error on true labels, %": error(y),
    }
    sets = {f"{n} random": random_distractors(y, n, rng) for n in (1, 2, 3) if n < y.max()}
    sets["1 naive Bayes"] = naive_bayes_distractor(X, y, rng)
    plain, guided = {}, {}
    for name, given in sets.items():
        plain[f"{name}, Naive"] = error(given, "naive")
        plain[f"{name}, EM"] = error(given)
        guided[f"{name}, perfect prior"] = error(guided_prior(given, y, 1.0, rng))
        guided[f"{name}, noisy prior"] = error(guided_prior(given, y, 0.7, rng))
    return [data, plain, guided]


def main() -> None:
    arguments = folder_parser(__doc__, SETS).parse_args()
    sets = load_sets(arguments.folder, arguments.sets)
    columns = {name: measure(data["X"], data["y"]) for name, data in sets}
    for index, title in enumerate(TITLES):
        print_table(title, {name: tables[index] for name, tables in columns.items()})


if __name__ == "__main__":
    main()
