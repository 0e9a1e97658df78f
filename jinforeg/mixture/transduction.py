"""One eager fit of `InfoRegClassifier` on a scene, and the reruns with labels hidden that judge it."""

import functools
from typing import Any

import jax
import numpy as np

from jinforeg import devices
from jinforeg.evidence import has_evidence
from jinforeg.mixture.calibration import Calibration, fit_calibration
from jinforeg.mixture.diagnostics import HeldOut, refuted_rows
from jinforeg.mixture.folds import Labels
from jinforeg.mixture.scene import Scene
from jinforeg.mixture.semi_supervised import Plan, fit_scene, refit_folds
from jinforeg.numerics import float_type, namespace, normalised, segment_sums
from jinforeg.objectives.free_energy import posterior
from jinforeg.progress import elapsed_time, report_convergence
from jinforeg.settings import TUNED


def _fit(scene: Scene, rows: Any, evidence: Any, weight: Any, prior: Any, plan: Plan) -> Any:
    # Points come in a canonical order, so nothing below depends on the order of the rows.
    order = namespace(rows).argsort(scene.point[rows], stable=True)
    labels = Labels.dealt(scene.point[rows[order]], evidence[order], weight[order])
    return order, labels, fit_scene(scene, labels, prior, plan)


_fit_on_device = devices.on_default_device(_fit, "plan")
_refit_on_device = devices.on_default_device(refit_folds, "plan")


class Transduction:
    """A fit, on the host. What takes more runs is computed when first needed, and kept."""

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
            found = _fit_on_device(scene, *given, self.given_prior, plan=self.plan)
            found = jax.device_get((*found, scene.point, scene.links.mass))
        order, self.labels, self.result, self.point, self.mass = found
        self.rows = rows[order]
        report_convergence(self.result.converged, "The fit did not converge.")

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

    def pooled(self, shown: Any = 1) -> np.ndarray:
        """The weight that the `shown` labels give to each class, at each labelled point."""
        weighted = (shown * self.labels.weight)[:, None] * self.posteriors
        return segment_sums(weighted, self._place, len(self.labelled_points))

    def transduction(self) -> np.ndarray:
        """The index of each row's likeliest class."""
        winners = self.winners(self.probs)[self.point]
        winners[self.rows] = self.winners(self.pooled())[self._place]
        return winners

    def winners(self, probs: np.ndarray) -> np.ndarray:
        """The likeliest class of each row. Ties do not depend on how the classes are numbered."""
        evidence = self.labels.evidence
        favoured = evidence == evidence.max(axis=1, keepdims=True)
        first_named = np.vstack([favoured, np.ones_like(favoured[0])]).argmax(axis=0)
        order = np.argsort(first_named, kind="stable")
        return order[probs[:, order].argmax(axis=1)]

    @functools.cached_property
    def held_out(self) -> HeldOut:
        """What the mixture says of each label while it is hidden, with all rows kept."""
        result, tested = self.result, self.labels.fold >= 0
        kept = result.held_out and result.hidden_probs.any(axis=1).sum() == tested.sum()
        if (
            kept
            and len(result.hidden_probs) == len(tested)
            and result.cover.reached[self.point].all()
        ):
            return self._held_out(result.hidden_probs, tested, 1)
        return self._hidden_in_turn(1)

    @functools.cached_property
    def cross_examined(self) -> HeldOut:
        """`held_out`, averaged with a rerun without the labels that it refutes.

        A wrong label casts doubt on the right ones near it, but a refuted one may be right.
        """
        first = self.held_out
        refuted = np.isin(self.rows, refuted_rows(first))
        if not refuted.any():
            return first
        return first._replace(probs=np.sqrt(first.probs * self._hidden_in_turn(~refuted).probs))

    def _hidden_in_turn(self, trusted: Any) -> HeldOut:
        labels = self.labels._replace(weight=self.labels.weight * trusted)
        with elapsed_time("held-out labels"):
            found = _refit_on_device(
                self.scene, labels, self.given_prior, self.result, plan=self.plan
            )
            return self._held_out(*jax.device_get(found), trusted)

    def _held_out(self, probs: np.ndarray, reached: np.ndarray, trusted: Any) -> HeldOut:
        labels, probs, reached = self.labels, probs.astype(float), reached.copy()
        for hidden in labels.hidden(every_fold=True):
            copies = self.pooled(trusted * ~hidden)[self._place[hidden]]
            probs[hidden] = normalised(copies + TUNED.prior_rows * probs[hidden])
        tested = labels.fold >= 0
        weight = labels.importance(self.class_prior)[tested] + np.finfo(np.float32).tiny
        weight *= len(weight) / (weight.sum() or 1)
        return HeldOut(
            self.rows[tested], labels.evidence[tested], probs[tested], reached[tested], weight
        )

    @functools.cached_property
    def calibration(self) -> Calibration:
        _, evidence, probs, reached, weight = self.held_out
        return fit_calibration(probs[reached], evidence[reached], weight[reached])

    @functools.cached_property
    def calibrated(self) -> np.ndarray:
        """Calibrated `probs`, for an unlabelled row at each point. Islands keep the prior."""
        return np.where(
            self.result.reached[:, None], self.calibration(self.probs), self.class_prior
        )

    @functools.cached_property
    def calibrated_labels(self) -> np.ndarray:
        """The same for the rows with evidence, at each labelled point. Evidence excludes classes."""
        own = normalised(self.pooled())
        return self.calibration(own, own > 0)

    def label_distributions(self) -> np.ndarray:
        """Calibrated probabilities for each row."""
        probs = self.calibrated[self.point]
        probs[self.rows] = self.calibrated_labels[self._place]
        return probs
