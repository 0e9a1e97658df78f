"""Solves in float32 against float64, on random covers whose density spans three to six orders.

python -m experiments.benchmarks.stiff [--families chains ...] [--seeds FIRST STOP]
"""

import argparse
import functools
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

import jinforeg as jr
from experiments.common import print_rows

N = 120
# Each region holds five rows in line, so that all chains share their programs.
WINDOWS = np.clip(np.arange(N) - 2, 0, N - 5)[:, None] + np.arange(5)
CRITERIA, CONSTRAINTS = ("average", "minimax"), ("fixed", "expected", "likelihood")
PROMISE = 2e-3


class Case(NamedTuple):
    """A problem that can be posed at either precision."""

    build: Callable[[], jr.Cover]
    y: np.ndarray
    options: dict[str, Any]

    def solved(self, x64: bool, **form: Any) -> jr.Solution:
        with jax.enable_x64(x64), warnings.catch_warnings(action="ignore"):
            found = jr.solve(self.build(), self.y, n_classes=3, **self.options, **form)
            return jax.device_get(found)


def line(x: np.ndarray, mass: np.ndarray | None = None) -> jr.Cover:
    membership = np.zeros((N, N))
    np.put_along_axis(membership, WINDOWS, 1, axis=1)
    return jr.region_cover(membership, mass, x[WINDOWS].var(axis=1))


def chain(seed: int) -> Case:
    """A density that is graded, bent or stepped, in the spacing of the rows or in their masses."""
    rng, t, kind = np.random.default_rng(seed), np.linspace(0, 1, N), seed % 4
    span = _orders(rng)
    if kind == 0:
        level = t
    elif kind == 1:
        level = np.interp(t, np.linspace(0, 1, 6), rng.random(6))
    else:
        level = rng.random(5)[np.searchsorted(np.sort(rng.random(4)), t)]
    density = 10 ** (span * (level - level.min()) / np.ptp(level))
    x = np.cumsum(1 / density if kind < 3 else np.ones(N))
    build = functools.partial(line, x / x[-1], density if kind == 3 else None)
    return _labelled(build, np.arange(N), rng)


def plane(seed: int) -> Case:
    """The default cover of four Gaussian clusters, each narrower and inside the widest."""
    rng = np.random.default_rng(seed)
    widths = 10 ** (-_orders(rng) / 2 * np.r_[0, rng.random(2), 1])
    clusters = [rng.normal(rng.normal(0, 0.5, 2), width, (60, 2)) for width in widths]
    build = functools.partial(jr.knn_cover, np.float32(np.vstack(clusters)))
    return _labelled(build, np.asarray(build().rows.point), rng)


def _orders(rng: np.random.Generator) -> int:
    return rng.choice([3, 4, 5, 6, 6, 6])


def _labelled(build: Callable[[], jr.Cover], point: np.ndarray, rng: np.random.Generator) -> Case:
    y, n_labels = np.full(len(point), -1), rng.integers(2, 7)
    # Rows that were merged into one point get one label at most.
    rows = np.sort(np.unique(point, return_index=True)[1])
    y[rng.choice(rows, n_labels, replace=False)] = np.arange(n_labels) % 3
    return Case(build, y, {"b": rng.choice([0, 0.05, 0.2]), "strength": 10 ** rng.uniform(-2, 1)})


FAMILIES = {"chains": chain, "planes": plane}


def tally(family: str, criterion: str, seeds: range) -> dict[str, str]:
    """One row of the table. Each solve that fails is named as it ends."""
    errors, unconverged = [], np.zeros(2, int)
    for constraint in CONSTRAINTS:
        for seed in seeds:
            case, form = FAMILIES[family](seed), {"criterion": criterion, "constraint": constraint}
            single, double = case.solved(False, **form), case.solved(True, **form)
            error = abs(single.probs - double.probs).max()
            unconverged += [not single.converged, not double.converged]
            errors += [error] * bool(single.converged)
            if not (single.converged and double.converged and error <= PROMISE):
                print(
                    f"{family} {seed}, {criterion}, {constraint}: off by {error:.1e}, "
                    f"converged {single.converged} in float32 and {double.converged} in float64",
                    flush=True,
                )
    return {
        "Converged": f"{len(errors):,}",
        "Of those, over 2e-3 off": str(sum(not error <= PROMISE for error in errors)),
        "Largest difference": f"{np.max(errors):.1e}",
        "Warned": str(unconverged[0]),
        "Warned in float64": str(unconverged[1]),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=list(FAMILIES))
    parser.add_argument("--criteria", nargs="+", choices=CRITERIA, default=CRITERIA)
    parser.add_argument("--seeds", nargs=2, type=int, default=[20_000, 20_300])
    arguments = parser.parse_args()
    seeds = range(*arguments.seeds)
    rows = {
        f"{family}, {criterion}": tally(family, criterion, seeds)
        for family in arguments.families
        for criterion in arguments.criteria
    }
    print_rows(f"Of {len(CONSTRAINTS) * len(seeds):,} solves", rows)


if __name__ == "__main__":
    main()
