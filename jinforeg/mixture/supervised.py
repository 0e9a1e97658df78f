"""`PartialLabelClassifier`'s fit as pure functions, on rows that all have evidence."""

from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from jinforeg.features.maps import WIDE_COLUMNS, Projection, Ranks, Scaled, Standardised, nystrom
from jinforeg.features.rows import Features
from jinforeg.loops import in_jax, over_blocks
from jinforeg.mixture.folds import Labels
from jinforeg.mixture.members import Member, View, mixed_proba
from jinforeg.mixture.stacking import SELECTION_ROWS, Stack, fit_stack, hidden_probs
from jinforeg.mixture.training import LEAST_GAIN, Trainer, is_set, likelihoods, tilted
from jinforeg.numerics import namespace, normalised
from jinforeg.objectives.free_energy import posterior
from jinforeg.settings import TUNED

# Where the search for an L2 weight starts. Kernel and wide features are scaled to a total variance
# of 100, which puts their best weight near that of z-scores.
FIRST_L2, DEVIATION = 3.0, 10.0
# The shrinkage of the Gaussians on each view. Three times more or less did as well.
SHRINKAGE = {"linear": 0.1, "ranks": 0.1, "rbf": 0.5, "laplace": 0.5}
# Twice as many gained nothing on the design sets.
LANDMARKS = 512
# The powers of a class's count of sets that may divide its prior within a set. Real distractors are
# not independent, so the likelihood would ask for larger ones than serve the true labels.
RARITY_POWERS = (0.0, 0.15, 0.3)


class Plan(NamedTuple):
    """What is known of a fit on the host, and fixes its program."""

    ambiguous: bool  # some evidence is not a single label
    beta: float  # 0 for Naive, 1 for EM
    linear_only: bool
    l2: float | None


class Result(NamedTuple):
    """A mixture that fades to `class_prior` far from the rows that it was fitted to."""

    stack: Stack
    views: dict[str, View]
    tilt: Any
    squared_reach: Any
    class_prior: Any


def fit_rows(X: Features, labels: Labels, plan: Plan) -> Result:
    """Choose, fit and mix the models. `labels` are in random order."""
    xp, sample = namespace(labels.point), labels.thinned(SELECTION_ROWS)
    if X.shape[1] > WIDE_COLUMNS or scipy.sparse.issparse(X):
        scale = Scaled.by_range(X[labels.point]).scale
        views = {"linear": View("X", (Scaled(DEVIATION * scale),))}
    else:
        z_scores = Standardised.fit(X[sample.point], weight=sample.weight)
        views = {"linear": View("X", (z_scores,))}
        views |= {} if plan.linear_only else _nonlinear(views["linear"], X[sample.point])
    tilt = (
        _tilt(X, views, sample, plan)
        if plan.beta and plan.ambiguous and not plan.linear_only
        else None
    )
    trainer, members = _trainer(X, views, labels, tilt, plan)
    stack = fit_stack(trainer, members, search=plan.l2 is None, prefer_first=True)
    reach = over_blocks(lambda rows: _squared_norms(views["linear"]({"X": X}, rows)), labels.point)
    return Result(stack, views, tilt, xp.max(reach), normalised(labels.counts))


def refit_folds(X: Features, labels: Labels, result: Result, plan: Plan) -> Any:
    """The mixture's probabilities for each row that can be hidden, while it is."""
    return hidden_probs(*_trainer(X, result.views, labels, result.tilt, plan), result.stack.fitted)


def predict_rows(X: Features, result: Result) -> Any:
    """Class probabilities for the rows of `X`."""
    xp, (step,) = namespace(result.class_prior), result.views["linear"].steps
    unfenced = step.unfenced() if isinstance(step, Standardised) else step
    limit = TUNED.far**2 * result.squared_reach + (result.squared_reach == 0)

    def block(rows: Any) -> Any:
        features = X[rows]
        with np.errstate(over="ignore", invalid="ignore"):
            trust = xp.nan_to_num(limit / xp.maximum(_squared_norms(unfenced(features)), limit))[
                :, None
            ]
            probs = xp.nan_to_num(mixed_proba(result.stack.fitted, {"X": features}))
        return trust * probs + (1 - trust) * result.class_prior[None, :]

    return over_blocks(block, xp.arange(X.shape[0]))


def _squared_norms(X: Features) -> Any:
    return (X * X).sum(axis=1)


def _nonlinear(linear: View, sample: Any) -> dict[str, View]:
    def with_kernel(view: View, metric: Any) -> View:
        kernel, projection = nystrom(view({"X": sample}), LANDMARKS, metric)
        return view.then(kernel, Projection(DEVIATION * projection.basis))

    ranks = linear.then(Ranks.fit(linear({"X": sample})))
    views = {"ranks": ranks, "rbf": with_kernel(linear, "sqeuclidean")}
    # Distances by city blocks are no matrix product, and in many columns say nothing new.
    narrow = sample.shape[1] <= TUNED.components
    return views | ({"laplace": with_kernel(ranks, "cityblock")} if narrow else {})


def _trainer(
    X: Features, views: dict[str, View], labels: Labels, tilt: Any, plan: Plan
) -> tuple[Trainer, list[Member]]:
    names = [name for name in SHRINKAGE if name in views]
    members = [Member("maxent", name, plan.l2 or FIRST_L2) for name in names]
    members += [Member("gaussian", name, SHRINKAGE[name]) for name in names if len(names) > 1]
    tol = 1e-8 if len(members) == 1 else 1e-5
    return Trainer({"X": X}, views, labels, plan.ambiguous, plan.beta, tilt=tilt, tol=tol), members


def _tilt(X: Features, views: dict[str, View], labels: Labels, plan: Plan) -> Any:
    """Factors against the classes that are in many sets, as far as hidden rows ask for them.

    If class `c` joins a set as a distractor at the rate `r_c`, the set's likelihood is in
    proportion to `sum_y p(y|x) / r_y`. That judges a linear model under each power of the counts.
    """
    xp, member = namespace(labels.point), Member("maxent", "linear", plan.l2 or FIRST_L2)
    evidence, hidden = labels.evidence, labels.hidden()
    in_set = (evidence > 0) & is_set(evidence)
    if not len(hidden) or not (in_jax(in_set) or (in_set.sum(axis=1) > 1).any()):
        return None
    counts = in_set.sum(axis=0, dtype=evidence.dtype) + 1
    options = xp.stack([counts**-power for power in RARITY_POWERS])
    trainer = Trainer({"X": X}, views, labels, plan.ambiguous, plan.beta)
    probs = [trainer.with_tilt(tilt).trial(member, hidden).probs for tilt in options]

    own = posterior(probs[0], evidence)
    rates = ((in_set * (1 - own)).sum(axis=0) + 1) / ((1 - own).sum(axis=0) + 2)
    scores = xp.log(xp.stack([likelihoods(p, tilted(evidence, 1 / rates)) for p in probs]))
    share = normalised(labels.weight * hidden.any(axis=0))[None, :]
    # Where a model can learn its rows by heart, even a faint tilt decides them, so it must gain.
    cost = LEAST_GAIN * (xp.asarray(RARITY_POWERS) > 0)
    return options[((share * scores).sum(axis=1) - cost).argmax()]
