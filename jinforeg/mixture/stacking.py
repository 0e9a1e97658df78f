"""Choose, fit and mix models for candidate labels without seeing a true label."""

from collections.abc import Callable
from functools import cache, partial

import numpy as np
import scipy.sparse
from threadpoolctl import threadpool_limits

from jinforeg.candidates.design import Design, Rotation, Targets, make_design, make_targets
from jinforeg.candidates.gaussian import fit_gaussians
from jinforeg.candidates.maxent import MAX_ITER, UNCONVERGED
from jinforeg.candidates.maxent_steps import anneal
from jinforeg.devices import padded_size
from jinforeg.features.maps import LANDMARKS, WIDE_COLUMNS, FeatureMap, Kernel, Ranks, Standardised
from jinforeg.features.rows import Features
from jinforeg.mixture.candidate_folds import FIRST_L2, Folds, canonical_order, choose_l2
from jinforeg.mixture.members import LINEAR, Member, Mixture
from jinforeg.numerics import normalised
from jinforeg.progress import progress_bar, report_convergence

# Choices are made on at most this many rows. The L2 weight is a prior, so it carries over to more.
SELECTION_ROWS = 10_000
# Folds are fitted until this many held-out rows have been scored. Mixing has more to estimate.
ROWS_FOR_L2, ROWS_FOR_MIXING = 750, 2000
# Kernel members are fitted on at most this many rows, which is 100 MB of features.
KERNEL_ROWS = 100 * LANDMARKS
# Held-out scores settle long before the coefficients do.
SELECTION_TOL, FINAL_TOL = 1e-4, 1e-8
# A class found in many sets is often there as a distractor, so its prior is scaled by its count to
# this power. Picked with the true labels of lost, msrcv2 and birdsong.
RARITY_EXPONENT = -0.25
# A member with a smaller share is not worth its prediction time.
LEAST_WEIGHT = 0.02
MIXING_STEPS = 300


def fit_stack(
    X: Features, evidence: np.ndarray, *, beta: float, linear_only: bool, l2: float | None
) -> Mixture:
    """The mixture for rows that all have evidence. `beta` is 0 for Naive and 1 for EM."""
    # BLAS threads that spin beside XLA's made a fit four times slower on a busy machine.
    with threadpool_limits(1, user_api="blas"):
        standardised = Standardised.fit(X)
        order, class_order = canonical_order(X, standardised, evidence)
        prior = evidence[:, class_order]
        linear_only = linear_only or X.shape[1] > WIDE_COLUMNS or scipy.sparse.issparse(X)
        if beta and not linear_only:
            prior = normalised(prior * (1 + np.count_nonzero(prior, axis=0)) ** RARITY_EXPONENT)

        sample, folds = X[order[:SELECTION_ROWS]], Folds.of(prior[order[:SELECTION_ROWS]])
        views = {LINEAR: standardised} if linear_only else _views(sample, standardised)
        sample_design = cache(lambda view: make_design(sample, views[view]))
        choices = _choose(folds, sample_design, list(views), beta, l2)

        if len(order) > SELECTION_ROWS:
            sample_design.cache_clear()  # The full designs need the room.

        members = []
        with progress_bar(len(choices), "Fitting") as bar:
            for choice in choices:
                view = views[choice.view]
                if len(order) <= SELECTION_ROWS:
                    (design, rotation), targets = sample_design(choice.view), folds.targets
                else:
                    rows = order[:KERNEL_ROWS] if isinstance(view, Kernel) else slice(None)
                    design, rotation = make_design(X[rows], view)
                    targets = make_targets(prior[rows], padded_size(len(prior[rows])))
                coefficients = _fit(design, targets, beta, choice.l2, final=True)
                del design, targets  # Before the next are made.
                model = rotation.model(coefficients[np.argsort(class_order)])
                members.append(choice._replace(model=model))
                bar.update()
        return Mixture.of(members, views, X, evidence.mean(axis=0))


def mixture_weights(likelihoods: np.ndarray) -> np.ndarray:
    """Weights on the simplex that maximise `sum_i log (weights @ likelihoods)_i`, by EM."""
    weights = np.full(len(likelihoods), 1 / len(likelihoods))
    for _ in range(MIXING_STEPS):
        weights *= (likelihoods / (weights @ likelihoods)).mean(axis=1)
    return weights


def _views(sample: np.ndarray, standardised: Standardised) -> dict[str, FeatureMap]:
    ranks = Ranks.fit(sample, standardised.scale > 0)
    return {
        LINEAR: standardised,
        "ranks": ranks,
        "rbf": Kernel.fit(sample, standardised, "sqeuclidean"),
        "laplace": Kernel.fit(sample, ranks, "cityblock"),
    }


def _fit(
    design: Design, targets: Targets, beta: float, l2: float | None, final: bool = False
) -> np.ndarray:
    if l2 is None:
        return np.asarray(fit_gaussians(design, targets, beta))
    descent = anneal(design, targets, l2, beta, FINAL_TOL if final else SELECTION_TOL, MAX_ITER)
    report_convergence(descent.converged | (not final), UNCONVERGED)
    return np.asarray(descent.coefficients)


def _choose(
    folds: Folds,
    design_of: Callable[[str], tuple[Design, Rotation]],
    views: list[str],
    beta: float,
    l2: float | None,
) -> list[Member]:
    """Score a maximum-entropy model on each view, and Gaussians too if there are several."""
    if not folds.scored:
        return [Member(LINEAR, l2 or FIRST_L2)]

    @cache
    def on_fold(fold: int, view: str, l2: float | None) -> np.ndarray:
        design = design_of(view)[0]
        return folds.likelihoods(fold, design, partial(_fit, design, beta=beta, l2=l2))

    def score(n_rows: int, view: str, l2: float | None) -> np.ndarray:
        return np.concatenate([on_fold(fold, view, l2) for fold in folds.first(n_rows)])

    scores = {}
    with progress_bar(len(views), "Comparing models") as bar:
        for view in views:
            best_l2 = l2 or choose_l2(partial(score, ROWS_FOR_L2, view))
            if len(views) == 1:
                return [Member(view, best_l2)]
            for setting in best_l2, None:
                scores[Member(view, setting)] = score(ROWS_FOR_MIXING, view, setting)
            bar.update()
    weights = _weights_or_first(np.array(list(scores.values()))).tolist()
    return [choice._replace(weight=w) for choice, w in zip(scores, weights, strict=True) if w]


def _weights_or_first(likelihoods: np.ndarray) -> np.ndarray:
    """Mixture weights, all on the first, linear, model unless mixing gains a standard error."""
    weights = mixture_weights(likelihoods)
    weights = normalised(np.where(weights >= LEAST_WEIGHT, weights, 0))
    gain = np.log(weights @ likelihoods / likelihoods[0])
    return weights if gain.mean() > gain.std() / np.sqrt(len(gain)) else np.eye(len(weights))[0]
