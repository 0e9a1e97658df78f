"""True labels recovered from real votes, and the time for a million, beside crowd-kit.

python -m experiments.benchmarks.annotators FOLDER [--sets NAME ...]

A file needs `X`, `y` and `annotations`, which has a line of row, annotator and label for each vote.
"""

import warnings

import jax
import numpy as np
import pandas as pd

import jinforeg as jr
from experiments.common import Data, folder_parser, load_sets, print_table, timed, usual_time

COLUMNS = ["task", "worker", "label"]
PEERS = ["MajorityVote", "DawidSkene", "OneCoinDawidSkene", "GLAD"]


def crowd_kit(name: str, frame: pd.DataFrame) -> np.ndarray:
    from crowdkit import aggregation

    return getattr(aggregation, name)().fit_predict(frame).sort_index().to_numpy()


def recovered(data: Data, n_spammers: int) -> dict[str, str]:
    truth, rng = data["y"], np.random.default_rng(0)
    rows = np.arange(len(truth))
    spam = [
        np.c_[rows, 0 * rows - n - 2, rng.integers(truth.max() + 1, size=len(rows))]
        for n in range(n_spammers)
    ]
    frame = pd.DataFrame(np.vstack([data["annotations"].astype(int), *spam]), columns=COLUMNS)
    votes = jr.read_votes(frame)
    found = {name: crowd_kit(name, frame) for name in PEERS}
    ours = {"fit_annotators": np.asarray(jr.fit_annotators(votes).probs)}
    for make in jr.InfoRegClassifier, jr.PartialLabelClassifier:
        ours[make.__name__] = make().fit(data["X"], votes).label_distributions_
    found |= {name: probs.argmax(axis=1) for name, probs in ours.items()}
    table = {name: f"{100 * np.mean(labels == truth):.1f}" for name, labels in found.items()}
    sure = ours["PartialLabelClassifier"].max(axis=1).mean()
    return table | {"its mean confidence": f"{100 * sure:.1f}"}


def million_votes(n_classes: int = 5, n_workers: int = 1000) -> dict[str, dict[str, str]]:
    rng = np.random.default_rng(0)
    truth, task = rng.integers(n_classes, size=200_000), np.arange(1_000_000) // 5
    worker = (
        rng.integers(n_workers, size=len(truth))[task] + 37 * np.arange(len(task))
    ) % n_workers
    knows = rng.random(len(task)) < rng.uniform(0.1, 0.9, n_workers)[worker]
    label = np.where(knows, truth[task], rng.integers(n_classes, size=len(task)))
    frame = pd.DataFrame(np.c_[task, worker, label], columns=COLUMNS)

    def ours() -> np.ndarray:
        return jax.device_get(jr.fit_annotators(jr.read_votes(frame)).probs).argmax(axis=1)

    fits = {
        "read_votes and fit_annotators": ours,
        "DawidSkene": lambda: crowd_kit("DawidSkene", frame),
    }
    table = {}
    for name, fit in fits.items():
        first, found = timed(fit)
        table[name] = {
            "first, s": f"{first:.2f}",
            "again, s": f"{usual_time(fit):.2f}",
            "right, %": f"{100 * np.mean(found == truth):.1f}",
        }
    return table


def main() -> None:
    arguments = folder_parser(__doc__, ["music", "labelme", "leaves"]).parse_args()
    warnings.simplefilter("ignore")
    sets = dict(load_sets(arguments.folder, arguments.sets))
    cases = {
        f"{name}{title}": (data, n)
        for name, data in sets.items()
        for title, n in (("", 0), (", 3 spammers", 3))
    }
    print_table(
        "true labels recovered, %", {name: recovered(*case) for name, case in cases.items()}
    )
    print_table("a million votes", million_votes())


if __name__ == "__main__":
    main()
