"""One eager run of the default on a cover, and the reruns with labels hidden that judge it."""

import functools

import jax
import numpy as np

from jinforeg.covers.cover import Cover
from jinforeg.devices import on_cpu
from jinforeg.evidence import has_evidence
from jinforeg.few_labels.classify import Classification, classify_points
from jinforeg.few_labels.links import link_points
from jinforeg.mixture.calibration import Calibration, fit_calibration
from jinforeg.mixture.diagnostics import HeldOut, refuted_rows
from jinforeg.mixture.folds import N_FOLDS, label_folds
from jinforeg.objectives.free_energy import posterior
from jinforeg.progress import progress_bar, report_convergence

# A GPU adds scattered terms in any order unless told not to, and equal fits should be equal.
_repeatable = functools.partial(jax.jit, compiler_options={"xla_gpu_deterministic_ops": True})
_classify_points, _link_points = _repeatable(classify_points), _repeatable(link_points)


class Transduction:
    """The default's result on the points of a cover.

    Rows are mapped to points on the host, so that no compiled program depends on their number.
    Held-out evidence costs `N_FOLDS` more runs: it is gathered when first needed, and kept.
    """

    def __init__(self, cover: Cover, evidence: np.ndarray, class_prior: np.ndarray | None) -> None:
        if on_cpu():  # NumPy has finished before this would have compiled.
            self.links = jax.device_put(link_points(jax.device_get(cover)))
        else:
            self.links = _link_points(cover.without_rows())
        self.point = np.asarray(cover.rows.point)
        rows = np.flatnonzero(has_evidence(evidence))
        # Points come in a canonical order, so nothing below depends on the order of the rows.
        self.labelled_rows = rows[np.argsort(self.point[rows], kind="stable")]
        self.labelled_points = self.point[self.labelled_rows]
        self.evidence = evidence[self.labelled_rows]
        self.given_prior = class_prior

        self.result = self._run(np.ones(len(rows), bool))
        self.probs = np.array(self.result.probs)
        posteriors = posterior(self.probs[self.labelled_points], self.evidence)
        points, first, copies = np.unique(
            self.labelled_points, return_index=True, return_counts=True
        )
        self.probs[points] = np.add.reduceat(posteriors, first) / copies[:, None]

    def winners(self, probs: np.ndarray) -> np.ndarray:
        """The likeliest class of each row. Ties do not depend on how the classes are numbered."""
        favoured = self.evidence == self.evidence.max(axis=1, keepdims=True)
        first_named = np.vstack([favoured, np.ones_like(favoured[0])]).argmax(axis=0)
        order = np.argsort(first_named, kind="stable")
        return order[probs[:, order].argmax(axis=1)]

    @functools.cached_property
    def held_out(self) -> HeldOut:
        """What the default says of each label while it is hidden, with all rows kept."""
        return self._hidden_in_turn(np.ones(len(self.evidence), bool))

    @functools.cached_property
    def cross_examined(self) -> HeldOut:
        """`held_out`, averaged with a rerun without the labels that it refutes.

        A wrong label casts doubt on the right ones near it, but a refuted one may be right.
        """
        first = self.held_out
        refuted = np.isin(self.labelled_rows, refuted_rows(first))
        if not refuted.any():
            return first
        return first._replace(probs=np.sqrt(first.probs * self._hidden_in_turn(~refuted).probs))

    def _hidden_in_turn(self, trusted: np.ndarray) -> HeldOut:
        fold = label_folds(self.labelled_points, self.evidence, N_FOLDS)
        probs, tested = np.zeros(self.evidence.shape), fold >= 0
        reached = tested.copy()
        with progress_bar(N_FOLDS, "held-out labels") as bar:
            for index in np.unique(fold[tested]):
                hidden = fold == index
                result, points = self._run(trusted & ~hidden), self.labelled_points[hidden]
                probs[hidden], reached[hidden] = result.probs[points], result.reached[points]
                bar.update()
        # Labels are often drawn equally per class; the rows that they stand for are not.
        evidence = self.evidence[tested]
        per_class = self.result.class_prior / np.maximum(evidence.sum(axis=0), 1)
        weight = evidence @ per_class + np.finfo(np.float32).tiny
        weight *= len(weight) / (weight.sum() or 1)
        return HeldOut(self.labelled_rows[tested], evidence, probs[tested], reached[tested], weight)

    @functools.cached_property
    def calibration(self) -> Calibration:
        _, evidence, probs, reached, weight = self.held_out
        return fit_calibration(probs[reached], evidence[reached], weight[reached])

    @functools.cached_property
    def calibrated(self) -> np.ndarray:
        """Calibrated `probs`. Evidence still excludes classes, and islands keep the prior."""
        probs = self.calibration(self.probs)
        labelled = self.probs[self.labelled_points]
        probs[self.labelled_points] = self.calibration(labelled, labelled > 0)
        probs[~self.result.reached] = self.class_prior
        return probs

    @property
    def class_prior(self) -> np.ndarray:
        prior = self.result.class_prior if self.given_prior is None else self.given_prior
        return np.divide(prior, np.sum(prior, dtype=float))

    def _run(self, shown: np.ndarray) -> Classification:
        votes = np.zeros((len(self.links.mass), self.evidence.shape[1]), self.links.mass.dtype)
        np.add.at(votes, self.labelled_points[shown], self.evidence[shown])
        estimate = self.given_prior is None
        prior = np.asarray(votes[0] if estimate else self.given_prior, votes.dtype)
        result = _classify_points(self.links, votes, prior, estimate)
        report_convergence(result.converged, f"Propagation took over {result.n_iter} steps.")
        return jax.device_get(result)
