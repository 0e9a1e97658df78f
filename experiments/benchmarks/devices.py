"""Check the main paths on JAX's default device against the CPU, and time them on both.

python -m experiments.benchmarks.devices [--rows 20000]

It exits with an error if any result differs by more than its tolerance.
"""

import argparse
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.neighbors import NearestNeighbors

import jinforeg as jr
from experiments.candidate_sets import random_distractors
from experiments.common import (
    clusters,
    draw_per_class,
    only_labelled,
    print_rows,
    timed,
    usual_time,
)
from jinforeg.covers.device_search import nearest

# Mean absolute difference over mean size. TF32 or bfloat16 products would be well above it.
TOLERANCE = 2e-3
ADAM = optax.adam(0.05)


def linear(weights: jax.Array, x: jax.Array) -> jax.Array:
    return jnp.matmul(x, weights, precision="highest")


def paths(n_rows: int) -> dict[str, Callable[[], Any]]:
    """Each main path, with its cover on the default device."""
    X, truth = clusters(n_rows)
    y = only_labelled(truth, draw_per_class(truth, 50))
    sets = random_distractors(truth, 2, np.random.default_rng(0))
    cover, small = jr.knn_cover(X, exact=True), jr.knn_cover(X[:500])
    few = only_labelled(truth[:500], draw_per_class(truth[:500], 5))
    slope = jax.jit(jax.grad(lambda b, cover: jr.solve(cover, y, b=b).objective))
    return {
        "exact neighbours": lambda: mean_distances(
            X, np.asarray(nearest(X, X, np.ones(len(X), bool), 11)[0])
        ),
        "solve": lambda: jr.solve(cover, y, b=0.05).probs,
        "its gradient": lambda: slope(0.05, cover),
        "minimax, 500 rows": lambda: jr.solve(small, few, b=0.05, criterion="minimax").objective,
        "4 x 4 sweep, 500 rows": lambda: (
            jr.sweep(small, few, b=[0, 0.1, 0.2, 0.3], k=[4, 6, 8, 10]).probs
        ),
        "classify": lambda: jr.classify(cover, y).probs,
        "fit_maxent": lambda: jr.fit_maxent(X, sets).model.proba(X),
        "fit_em": lambda: jr.fit_em(linear, np.zeros((20, 10)), X, sets, ADAM).trace,
    }


def mean_distances(X: np.ndarray, neighbours: np.ndarray) -> np.ndarray:
    return np.linalg.norm(X[neighbours] - X[:, None], axis=2).mean(axis=1)


def measure(device: Any, n_rows: int) -> dict[str, tuple[float, float, np.ndarray]]:
    """The first time, the compiled time and the result of each path."""
    jax.config.update("jax_default_device", device)
    results = {}
    for name, path in paths(n_rows).items():
        first, result = timed(lambda path=path: np.asarray(path()))
        results[name] = first, usual_time(lambda path=path: np.asarray(path())), result
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=20_000)
    n_rows, device = parser.parse_args().rows, jax.devices()[-1]
    found, expected = measure(device, n_rows), measure(jax.devices("cpu")[0], n_rows)
    X = clusters(n_rows)[0].astype(float)
    exact = NearestNeighbors().fit(X).kneighbors(X, 11)[0].mean(axis=1)

    table, failed = {}, []
    for name, (first, compiled, result) in found.items():
        right = exact if name == "exact neighbours" else expected[name][2]
        difference = np.abs(result - right).mean() / np.abs(right).mean()
        failed += [] if difference <= TOLERANCE else [name]
        table[name] = {
            "first, s": f"{first:.2f}",
            "compiled, s": f"{compiled:.4f}",
            "on the CPU, s": f"{expected[name][1]:.4f}",
            "difference": f"{difference:.0e}",
        }
    print_rows(device.device_kind, table)
    if device.platform == "cpu":
        print("\nNo accelerator is present: the CPU was compared with itself.")
    if failed:
        raise SystemExit(f"These differ from the CPU: {', '.join(failed)}")


if __name__ == "__main__":
    main()
