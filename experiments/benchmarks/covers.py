"""Time the cover builders beside their peers, and classify noisy copies of `mnist_vae`'s rows.

python -m experiments.benchmarks.covers data
python -m experiments.benchmarks.covers data --copies 14000:1000 100000:70000 1000000:70000
"""

import warnings
from functools import partial
from pathlib import Path

import numpy as np
import scipy.sparse
from sklearn.datasets import make_moons
from sklearn.neighbors import NearestNeighbors, radius_neighbors_graph

import jinforeg as jr
from experiments.common import (
    accuracy_elsewhere,
    clusters,
    draw_per_class,
    folder_parser,
    in_new_process,
    load_sets,
    only_labelled,
    peak_gigabytes,
    print_rows,
    timed,
    usual_time,
)
from jinforeg.covers.neighbours import NeighbourSearch


def neighbour_cells(X: np.ndarray) -> dict[str, str]:
    """The cover's time, and the search's recall on rows that it was not tuned on."""
    rows = np.random.default_rng(0).choice(len(X), 1000, replace=False)
    true = NearestNeighbors(n_neighbors=11).fit(X).kneighbors(X[rows])[0][:, -1:]
    found = NeighbourSearch(X).among_points(10).squared_distances[rows, 1:]
    recall = (found <= true**2 * (1 + 1e-4)).mean()
    return {"s": f"{usual_time(lambda: jr.knn_cover(X)):.3f}", "Recall": f"{100 * recall:.1f}%"}


def copy_cells(folder: Path, n_rows: int, n_sources: int) -> dict[str, str]:
    """Copies with noise 0.1 of the first rows, and 10 labels for each class."""
    data, rng = dict(load_sets(folder, ["mnist_vae"]))["mnist_vae"], np.random.default_rng(0)
    source = rng.integers(n_sources, size=n_rows)
    X = data["X"][source] + 0.1 * rng.standard_normal((n_rows, data["X"].shape[1]), np.float32)
    truth = data["y"][source]
    rows = draw_per_class(truth, 10)
    building, cover = timed(lambda: jr.knn_cover(X))
    solving, probs = timed(lambda: np.asarray(jr.classify(cover, only_labelled(truth, rows)).probs))
    return {
        "Points": f"{len(np.unique(cover.rows.point)):,}",
        "Accuracy": f"{accuracy_elsewhere(probs.argmax(axis=1), truth, rows):.1f}",
        "Cover, s": f"{building:.1f}",
        "First classify, s": f"{solving:.1f}",
        "GB": f"{peak_gigabytes():.2f}",
    }


def main() -> None:
    parser = folder_parser(__doc__, ["optdigits", "mnist_vae", "fashion_pca"])
    parser.add_argument("--copies", nargs="+", metavar="ROWS:SOURCES")
    arguments = parser.parse_args()
    if arguments.copies:
        rows = {
            case: in_new_process(copy_cells, arguments.folder, *map(int, case.split(":")))
            for case in arguments.copies
        }
        print_rows("Rows:sources", rows)
        return

    sets = {name: data["X"] for name, data in load_sets(arguments.folder, arguments.sets)}
    sets["60,000 x 768"] = clusters(60_000, 768)[0]
    rows = {f"knn_cover, {name}": neighbour_cells(X) for name, X in sets.items()}
    warnings.simplefilter("ignore", jr.UnreachedWarning)
    moons, source = make_moons(50_000, noise=0.1, random_state=0)[0], np.arange(100_000).repeat(5)
    hub = (100_000 * np.random.default_rng(0).random(len(source)) ** 4).astype(int)
    edges = scipy.sparse.csr_array((np.ones(len(source)), (source, hub)), (100_000, 100_000))
    calls = {
        "radius_cover, 50,000 x 2": partial(jr.radius_cover, moons, 0.015),
        "radius_neighbors_graph, the same": partial(
            radius_neighbors_graph, moons, 0.015, n_jobs=-1
        ),
        "graph_cover, 100,000 nodes with hubs": partial(jr.graph_cover, edges),
    }
    print_rows("Call", rows | {name: {"s": f"{usual_time(f):.3f}"} for name, f in calls.items()})


if __name__ == "__main__":
    main()
