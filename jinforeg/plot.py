"""Pictures of covers, conditionals and sweeps. They need matplotlib, from the `plot` extra.

Each function draws on `ax`, or on a new figure, and returns the axes.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.spatial import ConvexHull

from jinforeg.candidates.annotators import Annotators
from jinforeg.convex.stepping import stepper
from jinforeg.covers.assemble import membership_matrix
from jinforeg.covers.atoms import merge_atoms
from jinforeg.covers.cover import Cover
from jinforeg.covers.density import DensityCover, grid_points
from jinforeg.evidence import as_evidence, has_evidence
from jinforeg.objectives.information import region_information
from jinforeg.sweeps.selection import Selection
from jinforeg.types import MatrixLike

# More outlines than this hide each other, so an even sample of the regions is drawn.
MAX_OUTLINES = 100


def cover(cover: Cover, X: MatrixLike | None = None, ax: Any = None) -> Any:
    """Outline the regions, and colour the rows by atomic subregion.

    Args:
        cover: The regions over `n` rows, such as `knn_cover(X)`.
        X: The place of each row `(n,)` or `(n, 2)`. A density cover needs none.
        ax: The matplotlib axes to draw on. By default, those of a new figure.

    Returns:
        The axes.
    """
    from matplotlib.patches import Circle, Polygon

    ax, X = _axes(ax), _positions(cover, X)
    atoms = np.asarray(merge_atoms(cover, np.full(cover.n_rows, -1), 2).rows.point)
    members = _members(cover)
    regions = np.unique(np.linspace(0, cover.n_regions - 1, MAX_OUTLINES).astype(int))
    radius = None if cover.geometry is None else cover.geometry.radius
    style: dict[str, Any] = {"fill": False, "color": "0.4", "linewidth": 0.7}
    for count, region in enumerate(regions):
        inside = X[members[[region]].indices]
        if X.shape[1] == 1:
            ax.plot([inside.min(), inside.max()], [1 + count % 4] * 2, "|-", color="0.4")
        elif radius is not None:
            centre = np.asarray(cover.members.index)[0, cover.rows.region[region]]
            row = np.argmax(np.asarray(cover.rows.point) == centre)
            ax.add_patch(Circle(tuple(X[row]), float(radius), **style))
        elif len(inside):
            ring = np.exp(2j * np.pi * np.arange(12) / 12) * np.ptp(X) / 80
            padded = (inside[:, None] + np.stack([ring.real, ring.imag], axis=1)).reshape(-1, 2)
            ax.add_patch(Polygon(padded[ConvexHull(padded).vertices], **style))
    ax.scatter(*_plane(X).T, c=atoms % 20, cmap="tab20", vmin=0, vmax=19, s=14)
    ax.set(yticks=[]) if X.shape[1] == 1 else ax.set_aspect("equal")
    return ax


def conditional(
    x: ArrayLike,
    probs: ArrayLike,
    pdf: Callable[[np.ndarray], Any] | None = None,
    x_labeled: ArrayLike | None = None,
    ax: Any = None,
) -> Any:
    """`P(y|x)` along a line, over its density. Of two classes, only the second is drawn.

    Args:
        x: Points on the line `(m,)`.
        probs: Their probabilities `(m, K)`.
        pdf: Maps `m` points, `(m,)` or `(m, 2)`, to `m` densities, which need not be normalised.
        x_labeled: Points to mark as labelled.
        ax: The matplotlib axes to draw on. By default, those of a new figure.

    Returns:
        The axes.
    """
    ax, x, probs = _axes(ax), np.ravel(x), np.asarray(probs)
    order = np.argsort(x)
    x, probs = x[order], probs[order]
    if pdf is not None:
        density = np.broadcast_to(pdf(x), x.shape)
        ax.fill_between(x, 0.9 * density / density.max(), color="0.88", label="P(x), scaled")
    for label in range(probs.shape[1] == 2, probs.shape[1]):
        ax.plot(x, probs[:, label], label=f"P(y={label}|x)")
        if x_labeled is not None:
            ax.plot(x_labeled, np.interp(np.ravel(x_labeled), x, probs[:, label]), "kx", ms=8)
    ax.set(xlabel="x", ylim=(-0.03, 1.03))
    ax.legend(fontsize="small")
    return ax


def decision_map(
    predict_proba: Callable[[np.ndarray], Any],
    X: MatrixLike,
    y: MatrixLike | None = None,
    resolution: int = 200,
    ax: Any = None,
) -> Any:
    """Colour the box around `X` by the likeliest class, paler where it is less sure.

    Args:
        predict_proba: Maps points `(m, 2)` to probabilities `(m, K)`.
        X: Rows to draw `(n, 2)`.
        y: Class indices `(n,)` with -1 for unlabelled, or an evidence matrix `(n, K)`.
        resolution: Pixels along each axis.
        ax: The matplotlib axes to draw on. By default, those of a new figure.

    Returns:
        The axes.
    """
    from matplotlib import colormaps

    ax, X = _axes(ax), np.asarray(X, float)
    if X.ndim != 2 or X.shape[1] != 2:
        raise ValueError(f"A decision map needs two features, not shape {X.shape}.")
    low, high = X.min(axis=0), X.max(axis=0)
    probs = np.asarray(predict_proba(grid_points(list(np.linspace(low, high, resolution).T))))
    n_classes = probs.shape[1]
    colours = colormaps["tab10"](np.arange(n_classes) % 10)
    image = colours[probs.argmax(axis=1)]
    image[:, 3] = 0.1 + 0.5 * np.clip((n_classes * probs.max(axis=1) - 1) / (n_classes - 1), 0, 1)
    extent = low[0], high[0], low[1], high[1]
    ax.imshow(
        image.reshape(resolution, resolution, 4).swapaxes(0, 1), origin="lower", extent=extent
    )
    ax.scatter(*X.T, s=3, color="0.3", linewidths=0)
    if y is not None:
        evidence = as_evidence(y, n_classes, n_rows=len(X))
        rows = has_evidence(evidence)
        ax.scatter(*X[rows].T, c=colours[evidence[rows].argmax(axis=1)], s=70, edgecolors="k")
    return ax


def information(cover: Cover, probs: ArrayLike, X: MatrixLike | None = None, ax: Any = None) -> Any:
    """`(M_Q / V_Q) I_Q` at the middle of each region.

    Args:
        cover: The regions over `n` rows, such as `knn_cover(X)`.
        probs: One distribution over the classes for each row `(n, K)`.
        X: The place of each row `(n,)` or `(n, 2)`. A density cover needs none.
        ax: The matplotlib axes to draw on. By default, those of a new figure.

    Returns:
        The axes.
    """
    ax, X, members = _axes(ax), _positions(cover, X), _members(cover)
    middles = members @ X / np.maximum(members.sum(axis=1), 1e-30)[:, None]
    values = region_information(np.asarray(probs), cover) * cover.max_coefficient[cover.rows.region]
    name = "(M/V) I"
    if X.shape[1] == 1:
        ax.plot(middles[:, 0], values, ".")
        ax.set(xlabel="x", ylabel=name)
    else:
        ax.figure.colorbar(ax.scatter(*middles.T, c=values, s=10), ax=ax, label=name)
        ax.set_aspect("equal")
    return ax


def convergence(cover: Cover, y: MatrixLike, ax: Any = None, **options: Any) -> Any:
    """The objective and the gap of `solve(cover, y, **options)` after each step.

    Args:
        cover: The regions over `n` rows, such as `knn_cover(X)`.
        y: Class indices `(n,)` with -1 for unlabelled, or an evidence matrix `(n, K)`.
        ax: The matplotlib axes to draw on. By default, those of a new figure.
        options: Arguments of `solve`.

    Returns:
        The axes.
    """
    start, max_iter = options.pop("start", None), options.pop("max_iter", None)
    ax, steps = _axes(ax), stepper(cover, y, **options)
    state, limit = steps.init_state(start), steps.inputs.max_iter if max_iter is None else max_iter
    history = [(state.n_iter, state.objective, state.gap)]
    while not state.converged and state.n_iter < limit and np.isfinite(state.objective):
        _, state = steps.update(state.probs, state)
        history.append((state.n_iter, state.objective, state.gap))
    counts, objective, gap = np.array(history).T
    ax.semilogy(counts, objective, ".-", label="objective")
    ax.semilogy(counts, gap, ".-", label="certified gap")
    if (objective < 0).any():  # A penalty can be negative.
        ax.set_yscale("symlog", linthresh=gap.min())
    ax.set(xlabel="iterations")
    ax.legend(fontsize="small")
    return ax


def heat_map(selection: Selection, score: str = "accuracy", ax: Any = None) -> Any:
    """A score over the two longest axes of a selection, through its best setting (starred).

    Args:
        selection: The result of `cross_validate_sweep`.
        score: The field of `selection` to draw.
        ax: The matplotlib axes to draw on. By default, those of a new figure.

    Returns:
        The axes.
    """
    ax, axes = _axes(ax), selection.axes
    best = {name: int(np.argmax(axes[name] == value)) for name, value in selection.best.items()}
    shown = [name for name in axes if name in sorted(axes, key=lambda n: -len(axes[n]))[:2]]
    values = getattr(selection, score)[tuple(slice(None) if n in shown else best[n] for n in axes)]
    image = ax.imshow(np.atleast_2d(values), origin="lower", aspect="auto")
    ax.figure.colorbar(image, ax=ax, label=f"held-out {score.replace('_', ' ')}")
    for axis, name in zip((ax.xaxis, ax.yaxis), reversed(shown), strict=False):
        ticks = np.arange(0, len(axes[name]), -(-len(axes[name]) // 8))
        axis.set_ticks(ticks, [f"{value:.2g}" for value in axes[name][ticks]])
        axis.set_label_text(name)
    ax.plot(best[shown[-1]], best[shown[0]] if len(shown) > 1 else 0, "r*", markersize=14)
    return ax


def annotators(annotators: Annotators, n_shown: int = 12, ax: Any = None) -> Any:
    """The confusion matrices of the annotators with the most votes, side by side.

    Args:
        annotators: The result of `fit_annotators`, or a classifier's `annotators_`.
        n_shown: How many to draw.
        ax: The matplotlib axes to draw on. By default, those of a new figure.

    Returns:
        The axes.
    """
    ax, classes = _axes(ax), annotators.votes.classes
    shown = np.argsort(-np.asarray(annotators.n_votes), kind="stable")[:n_shown]
    matrices = np.pad(
        np.asarray(annotators.confusions)[shown], ((0, 0), (0, 0), (0, 1)), constant_values=np.nan
    )
    image = ax.imshow(
        np.hstack(list(matrices))[:, :-1], vmin=0, vmax=1, cmap="Blues", aspect="auto"
    )
    ax.figure.colorbar(image, ax=ax, label="P(answer | true class)")
    names = [f"{annotators.workers[w]}\n{annotators.accuracy[w]:.0%}" for w in shown]
    ax.set_xticks(np.arange(len(shown)) * (len(classes) + 1) + (len(classes) - 1) / 2, names)
    ax.set_yticks(range(len(classes)), classes)
    ax.set(
        xlabel="annotator and accuracy; answers in the order of the classes", ylabel="true class"
    )
    return ax


def _axes(ax: Any) -> Any:
    import matplotlib.pyplot as plt

    return plt.subplots(layout="constrained")[1] if ax is None else ax


def _positions(cover: Cover, X: Any) -> np.ndarray:
    X = np.asarray(cover.centres if X is None and isinstance(cover, DensityCover) else X, float)
    if X.shape not in ((cover.n_rows,), (cover.n_rows, 1), (cover.n_rows, 2)):
        raise ValueError(f"X must place the {cover.n_rows} rows in one or two dimensions.")
    return X.reshape(cover.n_rows, -1)


def _plane(X: np.ndarray) -> np.ndarray:
    return np.pad(X, ((0, 0), (0, 2 - X.shape[1])))


def _members(cover: Cover) -> Any:
    """Memberships by the caller's regions and rows."""
    return membership_matrix(cover)[np.asarray(cover.rows.region)][:, np.asarray(cover.rows.point)]
