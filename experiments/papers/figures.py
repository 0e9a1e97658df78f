"""Redraw Figs. 1 to 5 of Szummer and Jaakkola (2002), and the manual's other pictures.

python -m experiments.papers.figures [FOLDER]

The paper does not give the parameters of its densities, so these follow its captions.
"""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from scipy.stats import norm
from sklearn.datasets import make_moons

import jinforeg as jr
from experiments.common import draw_per_class, only_labelled
from jinforeg.covers.density import grid_points

NOISE = 0.05


def panels(count: int, width: float = 4.4, height: float = 3.0) -> tuple[Figure, Any]:
    figure = Figure((count * width, height), layout="constrained")
    return figure, figure.subplots(1, count)


def mixture(means: list[float], deviation: float) -> Callable[[np.ndarray], np.ndarray]:
    return lambda x: sum(norm.pdf(x, mean, deviation) for mean in means)


def figure_1() -> Figure:
    figure, axes = panels(4, 2.0, 2.2)
    turns = np.exp(2j * np.pi * np.arange(6) / 6)
    for ax, signs in zip(axes, ["++++++", "+++++-", "+++---", "+-+-+-"], strict=True):
        p = np.eye(2)[[int(sign == "+") for sign in signs]]
        nats = jr.region_information(p, jr.region_cover(np.ones((1, 6))))[0]
        ax.plot(
            *(1.6 * part(np.exp(np.linspace(0, 2j * np.pi))) for part in (np.real, np.imag)), "k"
        )
        for at, sign in zip(turns, signs, strict=True):
            ax.text(
                at.real,
                at.imag,
                sign.replace("-", "\N{EN DASH}"),
                ha="center",
                va="center",
                size=16,
            )
        ax.set(title=f"I(x; y) = {nats / np.log(2):.2f} bits", aspect="equal")
        ax.set_axis_off()
    return figure


def figure_2() -> Figure:
    figure, ax = panels(1, 3.4, 3.2)
    centres = np.array([[-0.6, 0.35], [0.6, 0.35], [0, -0.7]])
    X = grid_points([np.linspace(-1.8, 1.8, 40)] * 2)
    X = np.vstack([centres, X[np.linalg.norm(X[:, None] - centres, axis=2).min(axis=1) < 1]])
    jr.plot.cover(jr.radius_cover(X, 1.0, centres=[0, 1, 2]), X, ax).set_axis_off()
    return figure


def minimax_on_a_line(pdf: Callable, ax: Any) -> None:
    cover, ends = jr.density_cover(pdf, (-1, 1), 40), [-0.8, 0.8]
    probs = jr.solve(cover, cover.place_labels(ends, [0, 1]), criterion="minimax", b=NOISE).probs
    jr.plot.conditional(cover.centres, probs, pdf, ends, ax)


def figure_3() -> Figure:
    figure, (left, right) = panels(2)
    pdf = mixture([-0.5, 0.5], 0.25)
    minimax_on_a_line(pdf, left)
    jr.plot.cover(jr.density_cover(pdf, (-1, 1), 40), ax=right).set(title="regions and atoms")
    return figure


def figure_4() -> Figure:
    figure, (left, right) = panels(2)
    minimax_on_a_line(np.ones_like, left)
    left.plot([-0.8, 0.8], [NOISE, 1 - NOISE], "k:")
    minimax_on_a_line(mixture([-0.65, 0.2], 0.15), right)
    return figure


def figure_5() -> Figure:
    figure, axes = panels(2)
    x = np.linspace(-2, 2, 401)
    cases = (mixture([-1, 1], 0.5), [-1, 2]), (mixture([-1.4, 0, 1.4], 0.33), [-2, 2])
    for ax, (pdf, ends) in zip(axes, cases, strict=True):
        jr.plot.conditional(x, jr.solve_continuum(pdf, x, ends, [0, 1], b=NOISE), pdf, ends, ax)
    return figure


def moons() -> Figure:
    figure, ax = panels(1, 4.6, 2.6)
    X, truth = make_moons(1000, noise=0.1, random_state=0)
    y = only_labelled(truth, draw_per_class(truth, 5))
    jr.plot.decision_map(jr.InfoRegClassifier().fit(X, y).predict_proba, X, y, ax=ax).set_axis_off()
    return figure


def inspection() -> Figure:
    figure, axes = panels(3, 3.9)
    X, truth = make_moons(400, noise=0.12, random_state=0)
    y = only_labelled(truth, draw_per_class(truth, 10))
    cover = jr.radius_cover(X, 0.6)
    local = cover.with_radius(0.3)
    jr.plot.information(local, jr.solve(local, y, b=NOISE).probs, X, axes[0])
    jr.plot.convergence(local, y, axes[1], b=NOISE)
    grid = {"b": np.linspace(0, 0.3, 4), "radius": np.linspace(0.1, 0.6, 6)}
    jr.plot.heat_map(jr.cross_validate_sweep(cover, y, **grid), "log_likelihood", axes[2])
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", default=Path("docs/pictures"))
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    for draw in (figure_1, figure_2, figure_3, figure_4, figure_5, moons, inspection):
        draw().savefig(folder / f"{draw.__name__}.png", dpi=90)


if __name__ == "__main__":
    main()
