"""`solve` and `sweep` beside CVXPY with Clarabel, and the sparse product beside its floor.

python -m experiments.benchmarks.solver_speed FOLDER [--parts cvxpy minimax sweep large bandwidth]
"""

import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy.spatial.distance import cdist
from sklearn.datasets import make_moons

import jinforeg as jr
from experiments.common import (
    draw_per_class,
    folder_parser,
    in_new_process,
    load_sets,
    only_labelled,
    peak_gigabytes,
    timed,
    usual_time,
)
from experiments.reference import ReferenceCover, objective, solve_with_cvxpy
from jinforeg.covers.assemble import membership_matrix

NOISE = 0.05


def moons(n_rows: int) -> tuple[np.ndarray, np.ndarray]:
    X, truth = make_moons(n_rows, noise=0.1, random_state=0)
    return X, only_labelled(truth, draw_per_class(truth, 5))


def solved(cover: jr.Cover, y: Any, **options: Any) -> jr.Solution:
    return jax.block_until_ready(jr.solve(cover, y, **{"b": NOISE, **options}))


def cvxpy(_: Path) -> None:
    X, y = moons(1000)
    distances = cdist(X, X)
    balls = ReferenceCover.around(X, distances <= np.sort(distances, axis=1)[:, [10]])
    chain = jr.density_cover(lambda x: 1.2 + np.cos(6 * x), (-1, 1), 4000)
    regions, atoms = jax.device_get((chain.rows.region, chain.rows.point))
    mass, variance = np.float64(chain.mass)[atoms], np.float64(chain.variance)[regions]
    links = ReferenceCover(membership_matrix(chain)[regions][:, atoms], mass, variance)
    cases = {
        "1,000 moons, average": (jr.knn_cover(X), balls, jr.as_evidence(y), "average"),
        "1,000 moons, minimax": (jr.knn_cover(X), balls, jr.as_evidence(y), "minimax"),
        "chain of 4,000": (chain, links, chain.place_labels([-0.8, 0.8], [0, 1]), "average"),
    }

    def compare(name: str, cover: jr.Cover, reference: Any, y: np.ndarray, criterion: str) -> None:
        first, solution = timed(lambda: solved(cover, y, criterion=criterion))
        ours = usual_time(lambda: solved(cover, y, criterion=criterion))
        theirs, exact = timed(lambda: solve_with_cvxpy(reference, y, criterion, b=NOISE))
        value, optimum = (objective(reference, p, y, criterion) for p in (solution.probs, exact))
        print(
            f"{name}: first {first:.2f} s, compiled {ours:.4f} s, CVXPY {theirs:.2f} s "
            f"({theirs / ours:.0f}x); objective over CVXPY's, less one: {value / optimum - 1:.0e}"
        )

    for name, case in cases.items():
        compare(name, *case)


def minimax(folder: Path) -> None:
    for name, data in load_sets(folder, ["optdigits"]):
        cover, y = jr.knn_cover(data["X"]), only_labelled(data["y"], data["train_5"][0])
        seconds, found = timed(lambda c=cover, y=y: solved(c, y, criterion="minimax"))
        print(f"{name}, minimax: {seconds:.1f} s, relative gap {found.gap / found.objective:.1e}")


def sweep(_: Path) -> None:
    for widest in (1.5, 2.5):
        firsts = [in_new_process(first_sweep, widest) for _ in range(7)]
        print(f"first sweeps took {min(firsts):.2f} to {max(firsts):.2f} s")
        in_new_process(sweep_up_to, widest, float(np.median(firsts)))


def sweep_problem(widest: float) -> tuple[np.ndarray, ...]:
    X, y = moons(400)
    return X, y, np.linspace(0.01, 0.3, 16), jr.connecting_radius(X) * np.linspace(1, widest, 16)


def first_sweep(widest: float) -> float:
    X, y, b, radii = sweep_problem(widest)
    return timed(lambda: jr.sweep(X, y, b=b, radius=radii))[0]


def sweep_up_to(widest: float, first: float) -> None:
    X, y, b, radii = sweep_problem(widest)
    found = jr.sweep(X, y, b=b, radius=radii)
    warm = usual_time(lambda: jr.sweep(X, y, b=b, radius=radii))
    covers = [jr.radius_cover(X, radius) for radius in radii]

    def loop(covers: Iterable[jr.Cover]) -> list[jr.Solution]:
        return [solved(cover, y, b=noise) for cover in covers for noise in b]

    loop([*covers, covers[-1].with_radius(radii[0])])
    shrinking = usual_time(lambda: loop(map(covers[-1].with_radius, radii)))
    # One solve at each radius, along the grid's diagonal, stands for the 16 at that radius.
    references = [ReferenceCover.around(X, cdist(X, X) <= radius) for radius in radii]
    pairs, evidence = zip(references, b, strict=True), jr.as_evidence(y)
    theirs = 16 * timed(lambda: [solve_with_cvxpy(r, evidence, b=noise) for r, noise in pairs])[0]
    print(
        f"16 x 16 on 400 points, up to {widest} times the connecting radius: "
        f"first {first:.2f} s, again {warm:.2f} s, a loop over with_radius {shrinking:.2f} s, "
        f"one over built covers {usual_time(lambda: loop(covers)):.2f} s, "
        f"CVXPY {theirs:.0f} s ({theirs / first:.0f}x the first); "
        f"{found.converged.sum()} converged"
    )


def large(_: Path) -> None:
    X, y = moons(70_000)
    radius = np.median(np.sort(cdist(X[:200], X), axis=1)[:, 20])
    grid = {"b": np.linspace(0.01, 0.3, 8), "radius": radius * np.linspace(0.8, 1.2, 8)}
    seconds, found = timed(lambda: jr.sweep(X, y, **grid))
    print(
        f"8 x 8 on 70,000 points: {seconds:.0f} s, peak {peak_gigabytes():.2f} GB, "
        f"{found.converged.sum()} converged"
    )


def bandwidth(folder: Path) -> None:
    """The floor streams each array of a sweep once, at the speed of an in-place pass."""
    big = jnp.ones(1 << 26)
    passes = jax.jit(lambda x, n: jax.lax.fori_loop(0, n, lambda _, x: x * 1.001 + 1, x))
    rate = 2 * big.nbytes / per_step(lambda n: passes(big, n), 10)
    for name, data in load_sets(folder, ["mnist_vae"]):
        measure_sweeps(name, jr.knn_cover(data["X"]), data, rate)


def measure_sweeps(name: str, cover: jr.Cover, data: dict, rate: float) -> None:
    y = only_labelled(data["y"], data["train_1"][0])
    scores, prior = jr.propagate(cover, y).scores, np.bincount(data["y"])
    state = len(cover.mass) * scores.shape[1] * scores.dtype.itemsize
    members, holders = (2 * rows.index.nbytes for rows in (cover.members, cover.holders))
    both = jax.jit(
        lambda cover, u, n: jax.lax.fori_loop(
            0, n, lambda _, u: 0.99 * cover.point_sums(cover.region_means(u)), u
        )
    )
    start = cover.to_points(scores)
    cases = {
        "both products": (lambda n: both(cover, start, n), members + holders + 4 * state),
        "sharpening sweep": (
            lambda n: jr.sharpen(cover, scores, y, prior, n_sweeps=n, n_held=n),
            members + 3 * state,
        ),
    }
    for case, (run, traffic) in cases.items():
        seconds, floor = per_step(run, 100), traffic / rate
        print(
            f"{name}, {case}: {1e3 * seconds:.2f} ms; floor {1e3 * floor:.2f} ms "
            f"({traffic / 1e6:.0f} MB at {rate / 1e9:.0f} GB/s); ratio {seconds / floor:.1f}"
        )


def per_step(run: Any, steps: int) -> float:
    """The time of one loop step, with the loop's fixed costs taken off."""
    jax.block_until_ready(run(1))
    short, long = (usual_time(lambda n=n: jax.block_until_ready(run(n))) for n in (1, 1 + steps))
    return (long - short) / steps


PARTS = {part.__name__: part for part in (cvxpy, minimax, sweep, large, bandwidth)}


def run_part(name: str, folder: Path) -> None:
    warnings.simplefilter("ignore", jr.UnreachedWarning)
    PARTS[name](folder)


def main() -> None:
    parser = folder_parser(__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    arguments = parser.parse_args()
    for name in arguments.parts:
        in_new_process(run_part, name, arguments.folder)


if __name__ == "__main__":
    main()
