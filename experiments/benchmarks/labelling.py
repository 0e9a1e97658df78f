"""The labelling loop on embeddings: chosen rows, the estimate, novelty and weak priors.

python -m experiments.benchmarks.labelling FOLDER [--sets NAME ...] [--draws 3]

It reads `FOLDER/embeddings/*.npz`. The loop starts from one label per class, and adds 100 in four
rounds. The weak priors come from class means that are each half another class's.
"""

import warnings

import numpy as np
from scipy.special import softmax
from sklearn.metrics import pairwise_distances_argmin_min, roc_auc_score

from experiments.common import (
    accuracy_elsewhere,
    draw_per_class,
    folder_parser,
    load_sets,
    only_labelled,
    print_rows,
)
from jinforeg import InfoRegClassifier, as_evidence


def one_draw(X: np.ndarray, truth: np.ndarray, seed: int) -> dict[str, float]:
    rng, rows = np.random.default_rng(seed), draw_per_class(truth, 1, seed)
    model = start = InfoRegClassifier().fit(X, only_labelled(truth, rows))
    random = rng.permutation(np.delete(np.arange(len(X)), rows))[:100]
    at_random = start.with_labels(random, truth[random]).transduction_
    figures = {"random, %": accuracy_elsewhere(at_random, truth, np.append(rows, random))}
    for _ in range(4):
        chosen = model.rows_to_label(25)
        model, rows = model.with_labels(chosen, truth[chosen]), np.append(rows, chosen)
    figures["chosen, %"] = real = accuracy_elsewhere(model.transduction_, truth, rows)
    estimate = model.estimate_accuracy()
    figures["interval covers, %"] = 100 * (estimate.low <= real / 100 <= estimate.high)

    y = only_labelled(truth, rows := draw_per_class(truth, 5, seed))
    is_new = truth == rng.integers(truth.max() + 1)
    known = (y >= 0) & ~is_new
    novelty = InfoRegClassifier().fit(X, np.where(known, y, -1)).novelty_
    for name, score in (
        ("novelty_", novelty),
        ("distance", pairwise_distances_argmin_min(X, X[known])[1]),
    ):
        figures[f"{name}, AUROC %"] = 100 * roc_auc_score(is_new[~known], score[~known])

    means = np.stack([X[truth == c].mean(axis=0) for c in range(truth.max() + 1)]) - X.mean(axis=0)
    logits = X @ (means + means[rng.permutation(len(means))]).T
    evidence = np.where(y[:, None] < 0, softmax(logits / logits.std(), axis=1), as_evidence(y))
    for name, given in ("5 each, %", y), ("with weak priors, %", evidence):
        figures[name] = accuracy_elsewhere(InfoRegClassifier().fit_predict(X, given), truth, rows)
    return figures


def main() -> None:
    parser = folder_parser(__doc__)
    parser.add_argument("--draws", type=int, default=3)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    runs = {
        name: [one_draw(data["X"], data["y"].astype(int), seed) for seed in range(arguments.draws)]
        for name, data in load_sets(arguments.folder / "embeddings", arguments.sets)
    }
    runs["mean"] = [run for draws in runs.values() for run in draws]
    print_rows(
        "set",
        {
            name: {key: f"{np.mean([d[key] for d in draws]):.1f}" for key in draws[0]}
            for name, draws in runs.items()
        },
    )


if __name__ == "__main__":
    main()
