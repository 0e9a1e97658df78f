"""What the experiments share: data files, clocks and tables. It imports no learning library."""

import argparse
import multiprocessing
import resource
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

Data = dict[str, np.ndarray]


def folder_parser(description: str | None, sets: list[str] | None = None) -> Any:
    """Arguments for a folder of `.npz` files, and the names to take from it."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--sets", nargs="+", default=sets)
    return parser


def load_sets(folder: Path, names: list[str] | None) -> Iterator[tuple[str, Data]]:
    """The named `.npz` files of `folder`, or all of them; absent ones are skipped."""
    for name in names or sorted(path.stem for path in folder.glob("*.npz")):
        if (folder / f"{name}.npz").exists():
            data = dict(np.load(folder / f"{name}.npz"))
            yield name, data | ({"X": data["X"].astype(np.float32)} if "X" in data else {})
        else:
            print(f"({name} is not in {folder}: skipped)")


def clusters(
    n_rows: int, n_features: int = 20, n_classes: int = 10
) -> tuple[np.ndarray, np.ndarray]:
    """Overlapping classes on a curved, noisy sheet of up to six dimensions."""
    rng = np.random.default_rng(0)
    centres, mixing = rng.normal(0, 1.5, (n_classes, 6)), rng.normal(0, 0.2, (6, n_features))
    truth = rng.integers(n_classes, size=n_rows)
    X = np.tanh(np.float32(centres[truth] + rng.normal(size=(n_rows, 6))) @ np.float32(mixing))
    return X + 0.02 * rng.standard_normal(X.shape, np.float32), truth


def draw_per_class(truth: np.ndarray, per_class: int, seed: int = 0) -> np.ndarray:
    """Random rows, equally many of each class."""
    order = np.random.default_rng(seed).permutation(len(truth))
    return np.concatenate([order[truth[order] == label][:per_class] for label in np.unique(truth)])


def only_labelled(truth: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """A label vector with -1 outside `rows`."""
    y = np.full(len(truth), -1)
    y[rows] = truth[rows]
    return y


def accuracy_elsewhere(found: np.ndarray, truth: np.ndarray, rows: np.ndarray) -> float:
    """Percent right outside the labelled `rows`."""
    return 100 * float(np.delete(found == truth, rows).mean())


def timed(call: Callable[[], Any]) -> tuple[float, Any]:
    """Seconds and result. `call` must wait for any JAX arrays that it returns."""
    start = time.perf_counter()
    result = call()
    return time.perf_counter() - start, result


def usual_time(call: Callable[[], Any], budget: float = 2.0) -> float:
    """The median of up to 15 calls, stopping once they have taken `budget` seconds."""
    times: list[float] = []
    while len(times) < 15 and sum(times) < budget:
        times.append(timed(call)[0])
    return float(np.median(times))


def peak_gigabytes() -> float:
    """The most memory that this process has held."""
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9


def in_new_process(function: Callable, *arguments: Any) -> Any:
    """Call `function` where nothing is compiled yet."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def print_table(title: str, columns: dict[str, dict[str, str]]) -> None:
    """A Markdown table, from the cells of each column."""
    print(f"\n| {title} | {' | '.join(columns)} |\n|{' --- |' * (len(columns) + 1)}")
    for row in dict.fromkeys(row for column in columns.values() for row in column):
        print(f"| {row} | {' | '.join(column.get(row, '') for column in columns.values())} |")


def print_rows(title: str, rows: dict[str, dict[str, str]]) -> None:
    """A Markdown table, from the cells of each row."""
    names = dict.fromkeys(name for row in rows.values() for name in row)
    print_table(
        title, {name: {key: row.get(name, "") for key, row in rows.items()} for name in names}
    )
