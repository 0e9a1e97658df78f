"""`solve` and `sweep` beside CVXPY with Clarabel, and the sparse product beside its floor.

python -m experiments.benchmarks.solver_speed FOLDER [--parts cvxpy penalty ...]
"""

import os
import signal
import threading
import time
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import cvxpy as cp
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


def penalty(_: Path) -> None:
    (X, y), shares, weight = moons(300), np.array([0.7, 0.3]), 10.0
    cover, evidence, distances = jr.knn_cover(X), jr.as_evidence(y), cdist(X, X)
    reference = ReferenceCover.around(X, distances <= np.sort(distances, axis=1)[:, [10]])

    def off_shares(p: Any) -> Any:
        return weight * ((p.mean(axis=0) - shares) ** 2).sum()

    def for_cvxpy(p: cp.Variable) -> cp.Expression:
        return weight * cp.sum_squares(cp.mean(p, axis=0) - shares)

    def compare(constraint: str, solver: str) -> None:
        options = {"constraint": constraint, "b": NOISE}
        exact = solve_with_cvxpy(reference, evidence, own_term=for_cvxpy, **options)
        theirs = usual_time(
            lambda: solve_with_cvxpy(reference, evidence, own_term=for_cvxpy, **options), 1.0
        )
        options |= {"penalty": off_shares, "solver": solver}
        first, found = timed(lambda: solved(cover, y, **options))
        eager = usual_time(lambda: solved(cover, y, **options), 1.0)
        jitted, placed = jax.jit(lambda c: jr.solve(c, y, **options)), jax.device_put(cover)
        jitted(placed)
        ours = usual_time(lambda: jax.block_until_ready(jitted(placed)), 1.0)
        value, optimum = (
            objective(reference, p, evidence, constraint=constraint) + off_shares(np.float64(p))
            for p in (found.probs, exact)
        )
        print(
            f"{constraint}, {solver}: first {first:.2f} s, again {1e3 * eager:.1f} ms "
            f"({theirs / eager:.0f}x), under jit {1e3 * ours:.1f} ms ({theirs / ours:.0f}x), "
            f"CVXPY {1e3 * theirs:.0f} ms; probs within {abs(found.probs - exact).max():.0e}, "
            f"objective within {abs(value / optimum - 1):.0e}; {found.n_iter} steps, and "
            f"{solved(cover, y, start=exact, **options).n_iter} from CVXPY's optimum"
        )

    for solver in ("newton", "jaxopt"):
        compare("fixed", solver)


def first_call(_: Path) -> None:
    for criterion in ("average", "minimax"):
        for constraint in ("fixed", "expected", "likelihood"):
            in_new_process(first_solve, {"criterion": criterion, "constraint": constraint})


def first_solve(options: dict[str, str]) -> None:
    X, y = moons(1000)
    cover = jr.knn_cover(X)
    first = timed(lambda: solved(cover, y, **options))[0]
    again = usual_time(lambda: solved(cover, y, **options), 0.5)
    print(f"{', '.join(options.values())}: first {first:.2f} s, again {1e3 * again:.1f} ms")


def interrupt(_: Path) -> None:
    """This process sends itself Ctrl-C one second into a long call."""
    X, y = moons(70_000)
    cover, options = jr.knn_cover(X), {"b": NOISE, "criterion": "minimax", "tol": 0.0}
    for run in (jr.solve, jr.sweep):
        with warnings.catch_warnings(action="ignore"):
            run(cover, y, max_iter=0, **options)
            sent = time.perf_counter() + 1
            threading.Timer(1, os.kill, (os.getpid(), signal.SIGINT)).start()
            try:
                run(cover, y, **options)
            except KeyboardInterrupt:
                stopped = time.perf_counter() - sent
            jax.block_until_ready(run(cover, y, max_iter=0, **options))
        ready = time.perf_counter() - sent
        print(
            f"{run.__name__}: stopped after {stopped:.2f} s; the next call ended at {ready:.2f} s"
        )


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


PARTS = {
    part.__name__: part
    for part in (cvxpy, penalty, first_call, interrupt, minimax, sweep, large, bandwidth)
}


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
