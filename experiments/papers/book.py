"""The plain convex method on the twelve splits of Chapelle, Schoelkopf and Zien (2006).

python -m experiments.papers.book FOLDER

`k` is chosen in each split by hiding its own labels.
"""

import warnings

import numpy as np

from experiments.common import (
    Data,
    accuracy_elsewhere,
    folder_parser,
    load_sets,
    only_labelled,
    print_table,
)
from jinforeg import InfoRegClassifier, cross_validate_sweep, knn_cover, solve

# Information regularization with 100 labels, as quoted by Erkan and Altun (2010).
PUBLISHED = {"digit1": "2.44", "usps": "5.10", "coil": "11.46"}
SIZES = [2, 3, 4, 5, 7, 10]


def errors(data: Data) -> dict[str, str]:
    cover, truth = knn_cover(data["X"], max(SIZES)), data["y"].astype(int)

    def chosen(y: np.ndarray) -> np.ndarray:
        k = cross_validate_sweep(cover, y, k=SIZES).best["k"]
        return solve(cover.with_k(k), y).probs.argmax(axis=1)

    methods = {
        "solve, k = 10": lambda y: solve(cover, y).probs.argmax(axis=1),
        "solve, k chosen": chosen,
        "InfoRegClassifier": lambda y: InfoRegClassifier().fit_predict(None, y, cover),
    }
    column = {}
    for name, method in methods.items():
        found = [(method(only_labelled(truth, rows)), truth, rows) for rows in data["book_100"]]
        column[name] = f"{100 - np.mean([accuracy_elsewhere(*split) for split in found]):.2f}"
    return column


def main() -> None:
    arguments = folder_parser(__doc__, list(PUBLISHED)).parse_args()
    warnings.simplefilter("ignore")
    sets = load_sets(arguments.folder, arguments.sets)
    columns = {name: errors(data) | {"published": PUBLISHED.get(name, "")} for name, data in sets}
    print_table("error with 100 labels, %", columns)


if __name__ == "__main__":
    main()
