"""One eager fit of `PartialLabelClassifier`, and the reruns with hidden labels."""

import functools
from typing import Any

import jax
import numpy as np
import scipy.sparse

from jinforeg.candidates.maxent import UNCONVERGED
from jinforeg.evidence import has_evidence
from jinforeg.features.rows import Features
from jinforeg.loops import over_blocks
from jinforeg.mixture.folds import MOST_HIDDEN, Labels
from jinforeg.mixture.judged import Judged
from jinforeg.mixture.supervised import Plan, fit_rows, predict_rows, refit_folds
from jinforeg.mixture.training import tilted
from jinforeg.numerics import dense, float_type, normalised, ratio
from jinforeg.objectives.free_energy import posterior
from jinforeg.programs import on_default_device
from jinforeg.progress import elapsed_time, report_convergence


class Induction(Judged):
    """A mixture fitted to the rows of `X` that have evidence. It keeps `X`, for the folds."""

    def __init__(
        self,
        X: Features,
        evidence: np.ndarray,
        weight: np.ndarray,
        beta: float,
        linear_only: bool,
        l2: float | None,
    ) -> None:
        rows, dtype = np.flatnonzero(has_evidence(evidence) & (weight > 0)), float_type()
        self.X, self.rows = X, rows[_canonical_order(X[rows], evidence[rows])].astype(np.int32)
        evidence = evidence[self.rows]
        self.plan = Plan(bool(np.count_nonzero(evidence) > len(rows)), beta, linear_only, l2)
        self.labels = Labels.dealt(
            self.rows, evidence.astype(dtype), weight[self.rows].astype(dtype)
        )
        with elapsed_time("fit"):
            self.result = jax.device_get(
                on_default_device(fit_rows, X, self.labels, plan=self.plan)
            )
        report_convergence(self.result.stack.converged, UNCONVERGED)
        self.class_prior = normalised(self.result.class_prior.astype(float))

    def proba(self, X: Features) -> np.ndarray:
        """Class probabilities for the rows of `X`."""
        with elapsed_time("predict"):
            return normalised(
                jax.device_get(on_default_device(predict_rows, X, self.result)).astype(float)
            )

    def best_classes(self, rows: np.ndarray) -> np.ndarray:
        return self.proba(self.X[rows]).argmax(axis=1)

    def hidden_probs(self, trusted: Any = None) -> tuple[np.ndarray, np.ndarray]:
        labels, probs = self.labels, self.result.stack.hidden_probs
        if trusted is not None or len(self.rows) > MOST_HIDDEN or not probs.any():
            shown = labels if trusted is None else labels._replace(weight=labels.weight * trusted)
            with elapsed_time("held-out labels"):
                probs = jax.device_get(
                    on_default_device(refit_folds, self.X, shown, self.result, plan=self.plan)
                )
        return probs, np.ones(len(probs), bool)

    @functools.cached_property
    def _distributions(self) -> np.ndarray:
        probs, evidence = (
            self.proba(self.X),
            tilted(self.labels.evidence.astype(float), self.result.tilt),
        )
        if self.judged is not None:
            probs[self.rows] = self.judged
            return probs
        if self.plan.beta and self.plan.ambiguous:
            probs[self.held_out.rows] = self.calibration(self.held_out.probs)
        probs[self.rows] = posterior(probs[self.rows] ** self.plan.beta, evidence)
        return probs

    def label_distributions(self) -> np.ndarray:
        """Each row's posterior, from a fit that did not see it, or else its prediction."""
        return self._distributions.copy()


def _canonical_order(X: Features, evidence: np.ndarray) -> np.ndarray:
    """A random order of the rows that ignores the given one, the columns' units and class names."""
    rng = np.random.default_rng(0)
    if isinstance(X, jax.Array):
        return rng.permutation(len(evidence))
    centre = 0 if scipy.sparse.issparse(X) else X.min(axis=0)
    direction = rng.normal(size=X.shape[1]) * ratio(
        1, dense(X.max(axis=0)).astype(float) - dense(X.min(axis=0))
    )
    place = over_blocks(lambda rows: (X[rows] - centre) @ direction, np.arange(X.shape[0]))
    class_place = np.cos(place + 1) @ evidence
    # Rounding lets the evidence, not the last digit, order rows with equal features.
    return np.lexsort([evidence @ class_place, place.round(9)])[rng.permutation(len(evidence))]
