"""Time the linear fit against EM around scikit-learn, and measure memory at a million rows.

python -m experiments.benchmarks.candidate_speed FOLDER [--million fit_maxent|linear|auto]
"""

import itertools

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import StandardScaler
from threadpoolctl import threadpool_limits

from experiments.candidate_sets import random_distractors
from experiments.common import clusters, folder_parser, load_sets, peak_gigabytes, timed, usual_time
from jinforeg.candidates.maxent import fit_maxent
from jinforeg.estimators.partial_label import PartialLabelClassifier

# The baseline stops once an iteration gains less than this many nats a row.
BASELINE_TOL = 1e-4


def scikit_learn_em(
    X: np.ndarray, sets: np.ndarray, n_rounds: int | None = None
) -> LogisticRegression:
    """Warm-started EM, with a weighted row per candidate, for `n_rounds` or until settled."""
    rows, labels = np.nonzero(sets)
    repeated, q, last = X[rows], sets / sets.sum(axis=1, keepdims=True), -np.inf
    model = LogisticRegression(warm_start=True, max_iter=1000)
    with threadpool_limits(1):  # Its fastest setting at this size.
        for done in itertools.count(1):
            joint = sets * model.fit(repeated, labels, q[rows, labels]).predict_proba(X)
            likelihood = np.log(joint.sum(axis=1)).mean()
            if done == n_rounds or (n_rounds is None and likelihood - last < BASELINE_TOL):
                break
            q, last = joint / joint.sum(axis=1, keepdims=True), likelihood
    return model


def compare(X: np.ndarray, y: np.ndarray) -> None:
    X = StandardScaler().fit_transform(X)
    sets = random_distractors(y, 2, np.random.default_rng(0))
    X, X_test, sets, _, _, y_test = train_test_split(X, sets, y, test_size=0.1, random_state=0)
    fits = {
        "fit_maxent": lambda: fit_maxent(X, sets).model.proba,
        "fit_maxent, true EM": lambda: fit_maxent(X, sets, algorithm="alternate").model.proba,
        "linear classifier, choosing l2": lambda: (
            PartialLabelClassifier(model="linear").fit(X, sets).predict_proba
        ),
        "default classifier": lambda: PartialLabelClassifier().fit(X, sets).predict_proba,
        "EM around scikit-learn": lambda: scikit_learn_em(X, sets).predict_proba,
        "twenty rounds of it": lambda: scikit_learn_em(X, sets, 20).predict_proba,
    }
    for name, fit in fits.items():
        first, proba = timed(fit)
        again = usual_time(fit)
        accuracy = 100 * np.mean(proba(X_test).argmax(axis=1) == y_test)
        print(f"{name}: first {first:.2f} s, again {again:.3f} s, accuracy {accuracy:.1f}%")


def million_rows(route: str) -> None:
    rng = np.random.default_rng(0)
    y = rng.integers(10, size=1_000_000)
    X = rng.standard_normal((len(y), 50), np.float32)
    X += rng.normal(0, 0.4, (10, 50)).astype(np.float32)[y]
    sets = random_distractors(y, 2, rng)
    if route == "fit_maxent":
        seconds, proba = timed(lambda: fit_maxent(X, sets).model.proba)
    else:
        model = PartialLabelClassifier(model=route)
        seconds, proba = timed(lambda: model.fit(X, sets).predict_proba)
    accuracy = 100 * np.mean(proba(X[:10_000]).argmax(axis=1) == y[:10_000])
    peak = peak_gigabytes()
    print(f"{route}: {seconds:.1f} s, process peak {peak:.2f} GB, accuracy {accuracy:.1f}%")


def main() -> None:
    parser = folder_parser(__doc__, ["pendigits"])
    parser.add_argument("--million", choices=["fit_maxent", "linear", "auto"])
    arguments = parser.parse_args()
    if arguments.million:
        return million_rows(arguments.million)
    for _, data in load_sets(arguments.folder, arguments.sets):
        compare(data["X"], data["y"])
    print("22,222 generated rows, 16 features, 26 classes; a tenth are held out")
    compare(*clusters(22_222, 16, 26))


if __name__ == "__main__":
    main()
