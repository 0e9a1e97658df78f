"""Classify scikit-learn's 1,797 digits from three labels per class.

python -m experiments.digits
"""

import numpy as np
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression

from experiments.common import accuracy_elsewhere, draw_per_class, only_labelled, print_rows, timed
from experiments.peers import label_spreading
from jinforeg import InfoRegClassifier

METHODS = {
    "InfoRegClassifier": lambda X, y: InfoRegClassifier().fit_predict(X, y),
    "LabelSpreading": lambda X, y: label_spreading().fit(X, y).transduction_,
    "logistic regression on the labelled rows": lambda X, y: (
        LogisticRegression(max_iter=1000).fit(X[y >= 0], y[y >= 0]).predict(X)
    ),
}


def main() -> None:
    X, truth = load_digits(return_X_y=True)
    draws = [draw_per_class(truth, 3, seed) for seed in range(10)]
    table = {}
    for name, method in METHODS.items():
        runs = [timed(lambda m=method, r=rows: m(X, only_labelled(truth, r))) for rows in draws]
        seconds, found = zip(*runs, strict=True)
        scores = [accuracy_elsewhere(f, truth, rows) for f, rows in zip(found, draws, strict=True)]
        table[name] = {
            "accuracy, %": f"{np.mean(scores):.1f}",
            "first fit, s": f"{seconds[0]:.3f}",
            "later fits, s": f"{np.median(seconds[1:]):.3f}",
        }
    print_rows("30 labels, mean of 10 draws", table)


if __name__ == "__main__":
    main()
