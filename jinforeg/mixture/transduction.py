"""One eager fit of `InfoRegClassifier` on a scene, and the reruns with hidden labels."""

import functools
from typing import Any

import jax
import numpy as np

from jinforeg.covers.neighbours import NeighbourSearch
from jinforeg.evidence import has_evidence
from jinforeg.mixture.folds import MOST_HIDDEN, Labels
from jinforeg.mixture.judged import Judged
from jinforeg.mixture.scene import Scene
from jinforeg.mixture.semi_supervised import Plan, fit_scene, refit_folds
from jinforeg.mixture.stacking import SELECTION_ROWS
from jinforeg.numerics import float_type, is_largest, namespace, normalised, segment_sums
from jinforeg.objectives.free_energy import posterior
from jinforeg.programs import on_default_device
from jinforeg.progress import elapsed_time, report_convergence
from jinforeg.settings import TUNED

# The least relative change that float32 is sure to keep.
TIE_BREAK = 5e-7


def _fit(scene: Scene, rows: Any, evidence: Any, weight: Any, prior: Any, plan: Plan) -> Any:
    # Points come in a canonical order, so nothing below depends on the order of the rows.
    order = namespace(rows).argsort(scene.point[rows], stable=True)
    labels = Labels.dealt(scene.point[rows[order]], evidence[order], weight[order])
    return order, labels, fit_scene(scene, labels, prior, plan)


class Transduction(Judged):
    """The result of a fit, on the host, for each point."""

    def __init__(
        self,
        scene: Scene,
        evidence: np.ndarray,
        weight: np.ndarray,
        class_prior: np.ndarray | None,
        true_distances: bool,
    ) -> None:
        rows, dtype = np.flatnonzero(has_evidence(evidence) & (weight > 0)), float_type()
        self.scene = scene
        self.given_prior = None if class_prior is None else class_prior.astype(dtype)
        self.plan = Plan(bool(np.count_nonzero(evidence[rows]) > len(rows)), true_distances)
        given = rows.astype(np.int32), evidence[rows].astype(dtype), weight[rows].astype(dtype)
        with elapsed_time("fit"):
            found = on_default_device(_fit, scene, *given, self.given_prior, plan=self.plan)
            found = jax.device_get((*found, scene.point, scene.links.mass))
        order, self.labels, self.result, self.point, mass = found
        self.mass = mass[: len(scene.row)]
        self.rows = rows[order]
        report_convergence(self.result.converged, "The fit did not converge.")

        self.result = self.result._replace(reached=self.result.reached & (self.mass > 0))
        result, labels = self.result, self.labels
        share = (
            (self.mass * result.reached) @ result.probs
            if result.fitted
            else result.cover.class_prior
        )
        self.class_prior = normalised(
            np.asarray(share if class_prior is None else class_prior, float)
        )
        self.probs = np.where(result.reached[:, None], result.probs, self.class_prior.astype(dtype))
        # Evidence at one point is pooled: equal rows with different labels share an answer.
        self.labelled_points, self._place = np.unique(labels.point, return_inverse=True)
        self.posteriors = posterior(self.probs[labels.point], labels.evidence)
        # Labels can be noisy, so they are not certain for an unlabelled copy of their row.
        copies = self.pooled() + TUNED.prior_rows * self.probs[self.labelled_points]
        self.probs[self.labelled_points] = normalised(copies)
        islands = np.flatnonzero(~result.reached & (self.mass > 0))
        if islands.size and scene.views:
            self._break_ties(islands)

    def _break_ties(self, islands: np.ndarray) -> None:
        """Where the prior favours several classes alike, lean to that of the nearest label."""
        features = jax.device_get(self.scene.sources["base"])
        nearest = NeighbourSearch(features[self.labels.point]).query(features[islands], 1).indices
        self.probs[islands] *= 1 + TIE_BREAK * self.posteriors[nearest[:, 0]]

    def pooled(self, shown: Any = 1) -> np.ndarray:
        """The weight that the `shown` labels give to each class, at each labelled point."""
        posteriors = self.posteriors if self.judged is None else self.judged
        weighted = (shown * self.labels.weight)[:, None] * posteriors
        return segment_sums(weighted, self._place, len(self.labelled_points))

    def winners(self, probs: np.ndarray) -> np.ndarray:
        """The likeliest class of each row. Ties do not depend on how the classes are numbered."""
        favoured = is_largest(self.labels.evidence)
        first_named = np.vstack([favoured, np.ones_like(favoured[0])]).argmax(axis=0)
        order = np.argsort(first_named, kind="stable")
        return order[probs[:, order].argmax(axis=1)]

    @functools.cached_property
    def calibrated(self) -> np.ndarray:
        """Calibrated `probs`, for an unlabelled row at each point. Islands keep the prior."""
        return np.where(
            self.result.reached[:, None], self.calibration(self.probs), self.class_prior
        )

    def best_classes(self, rows: Any = slice(None)) -> np.ndarray:
        winners = self.winners(self.probs)[self.point]
        winners[self.rows] = self.winners(self.pooled())[self._place]
        return winners[rows]

    def own_probs(self) -> np.ndarray:
        """For the rows with evidence at each labelled point: calibrated, within what it allows."""
        own = normalised(self.pooled())
        return self.calibration(own, own > 0) if self.judged is None else own

    def label_distributions(self) -> np.ndarray:
        """Calibrated probabilities for each row."""
        probs = self.calibrated[self.point]
        probs[self.rows] = self.own_probs()[self._place]
        return probs

    def hidden_probs(self, trusted: Any = None) -> tuple[np.ndarray, np.ndarray]:
        result, labels = self.result, self.labels
        complete = result.held_out and len(labels.fold) <= MOST_HIDDEN
        if trusted is None and complete and result.cover.reached[self.point].all():
            probs, reached = result.hidden_probs.copy(), np.ones(len(labels.fold), bool)
        else:
            shown = labels if trusted is None else labels._replace(weight=labels.weight * trusted)
            with elapsed_time("held-out labels"):
                found = on_default_device(
                    refit_folds, self.scene, shown, self.given_prior, result, plan=self.plan
                )
                probs, reached = (np.array(part) for part in jax.device_get(found))
        for hidden in labels.hidden(every_fold=True):
            copies = self.pooled(~hidden if trusted is None else trusted & ~hidden)
            probs[hidden] = normalised(
                copies[self._place[hidden]] + TUNED.prior_rows * probs[hidden]
            )
        return probs, reached

    def refutes_prior(self) -> bool:
        """Whether the labels contradict the given class prior.

        If the prior is right, the hidden labels' rates of confusion, weighted by it, add up to the
        shares of the predicted classes. That holds however good the classifier is.
        """
        result, labels = self.result, self.labels
        if result.hidden_probs is None:
            probs = result.cover.probs[labels.point]
        else:
            probs, labels = result.hidden_probs, labels.thinned(SELECTION_ROWS)
        identity, prior = np.eye(probs.shape[1]), self.class_prior
        truth = posterior(probs, labels.evidence) * probs.any(axis=1, keepdims=True)
        counts = truth.T @ identity[probs.argmax(axis=1)]
        size = counts.sum(axis=1, keepdims=True)
        actual = normalised(self.mass * result.reached) @ identity[result.probs.argmax(axis=1)]
        cautious = (counts + 1) / (size + 2)
        variance = prior**2 @ (cautious * (1 - cautious) / (size + 1))
        variance += actual * (1 - actual) / len(self.point)
        return bool(
            (abs(prior @ normalised(counts) - actual) > TUNED.refuting_errors * variance**0.5).any()
        )
