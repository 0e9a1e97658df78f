"""Fit a member to labelled rows: once for each fold of hidden labels, and once to them all."""

import dataclasses
from typing import Any, NamedTuple

from jinforeg.candidates.design import Design, Rotation, make_targets
from jinforeg.candidates.gaussian import diagonal_covariances, fit_gaussians, shared_covariance
from jinforeg.candidates.linear import LinearModel
from jinforeg.candidates.maxent import MAX_ITER
from jinforeg.candidates.maxent_steps import anneal, before_any_step, descend
from jinforeg.loops import chosen, over_blocks, while_loop
from jinforeg.mixture.folds import Labels
from jinforeg.mixture.members import Member, Sources, View
from jinforeg.numerics import namespace, normalised, ratio, softmax
from jinforeg.settings import TUNED

# Held-out scores settle long before the coefficients do.
FOLD_TOL = 4e-4
# The search for an L2 weight moves by this factor, at most this often.
L2_FACTOR, L2_STEPS = 3.0, 8
# A move must gain this many nats a row: weaker costs iterations, and stronger costs rare classes.
LEAST_GAIN = 2e-3
# Steps of the Gaussians' EM: those over which it anneals candidate sets, and the most.
ANNEALING_STEPS, MAX_STEPS = 8, 50


class Trial(NamedTuple):
    """A member fitted once for each fold."""

    probs: Any  # (m, K): each hidden row's, from the fit that did not see it; else zero
    regularisation: Any
    rotation: Rotation
    coefficients: Any  # (folds, K, columns)


@dataclasses.dataclass
class Trainer:
    """What the fits of all members share."""

    sources: Sources
    views: dict[str, View]
    labels: Labels
    ambiguous: bool  # some evidence is not a single label
    beta: float = 1.0  # 0 for Naive, 1 for EM
    unlabelled: Any = None  # a sample of the points, for the Gaussians
    class_prior: Any = None
    tilt: Any = None  # (K,): factors on the classes within a candidate set
    tol: float = 1e-6
    _designs: dict = dataclasses.field(default_factory=dict, init=False)

    @property
    def evidence(self) -> Any:
        """The labels' evidence, with the tilt."""
        return tilted(self.labels.evidence, self.tilt)

    def with_tilt(self, tilt: Any) -> "Trainer":
        """A trainer with another tilt, which shares this one's designs."""
        trainer = dataclasses.replace(self, tilt=tilt)
        trainer._designs = self._designs
        return trainer

    def trial(self, member: Member, hidden: Any, search: bool = False) -> Trial:
        """Fit without each row of `hidden` in turn. `search` climbs to the best L2 weight."""
        design, rotation = self._design(member)
        shown, xp = self.labels.weight[None, :] * ~hidden, namespace(hidden)

        def tried(regularisation: Any, start: Any) -> Trial:
            coefficients = self._fit(member, design, shown, regularisation, start, FOLD_TOL)[0]
            logits = design.logits(coefficients, design.features.shape[0])[..., : hidden.shape[1]]
            logits = (logits * hidden[:, None, :]).sum(axis=0).T
            probs = softmax(member.sharpness * logits + self._shift(member)[None, :])
            return Trial(
                probs * hidden.any(axis=0)[:, None], regularisation, rotation, coefficients
            )

        first = tried(xp.asarray(member.regularisation, shown.dtype), None)
        if not search or member.model != "maxent":
            return first

        def score(trial: Trial) -> Any:
            weight = normalised(self.labels.weight * hidden.any(axis=0))
            return (weight * xp.log(likelihoods(trial.probs, self.evidence))).sum()

        def climb(state: tuple[Trial, Any, Any]) -> tuple[Trial, Any, Any]:
            best, factor, step = state
            new = tried(best.regularisation * factor, best.coefficients)
            better = score(new) > score(best) + LEAST_GAIN
            turn = ~better & (step == 0)  # Weaker is tried first, then stronger.
            step = chosen(better | turn, step + 1, xp.int32(L2_STEPS))
            return chosen(better, new, best), chosen(turn, 1 / factor, factor), step

        start = first, xp.asarray(1 / L2_FACTOR, shown.dtype), xp.int32(0)
        return while_loop(lambda state: state[2] < L2_STEPS, climb, start)[0]

    def model(self, member: Member, trial: Trial | None) -> tuple[LinearModel, Any]:
        """The member fitted to all rows, from where its `trial` ended, and whether it converged."""
        design, rotation = self._design(member, trial and trial.rotation)
        regularisation = member.regularisation if trial is None else trial.regularisation
        start = None if trial is None else trial.coefficients.mean(axis=0)
        found, converged = self._fit(
            member, design, self.labels.weight, regularisation, start, self.tol
        )
        weights, bias = rotation.model(member.sharpness * found)
        return LinearModel(weights, (bias + self._shift(member)).astype(found.dtype)), converged

    def _with_unlabelled(self, member: Member) -> bool:
        return member.model != "maxent" and self.unlabelled is not None

    def _design(self, member: Member, rotation: Rotation | None = None) -> tuple[Design, Rotation]:
        key, rows = (member.view, self._with_unlabelled(member)), self.labels.point
        if key not in self._designs:
            xp = namespace(rows)
            rows = xp.concatenate([rows, self.unlabelled]) if key[1] else rows
            features = over_blocks(lambda rows: self.views[member.view](self.sources, rows), rows)
            if member.model == "diagonal":
                rotation = Rotation(xp.zeros(features.shape[1], features.dtype), None)
            rotation = rotation or Rotation.of(features)
            self._designs[key] = rotation.design(features), rotation
        return self._designs[key]

    def _fit(
        self,
        member: Member,
        design: Design,
        weight: Any,
        regularisation: Any,
        start: Any,
        tol: float,
    ) -> tuple[Any, Any]:
        xp, evidence = namespace(weight), self.labels.evidence
        if self._with_unlabelled(member):
            size = len(self.unlabelled)
            each = xp.minimum(
                TUNED.unlabelled_weight * weight.sum(axis=-1, keepdims=True) / size, 1
            )
            weight = xp.concatenate([weight, xp.repeat(each, size, axis=-1)], axis=-1)
            evidence = xp.pad(evidence, ((0, size), (0, 0)))
        targets = make_targets(evidence, weight)
        if self.tilt is not None:
            targets = targets._replace(log_tilt=xp.log(tilts(evidence, self.tilt)).T.copy())
        if member.model != "maxent":
            covariance = shared_covariance if member.model == "gaussian" else diagonal_covariances
            steps = TUNED.steps_with_unlabelled if self._with_unlabelled(member) else MAX_STEPS
            schedule = self.beta, ANNEALING_STEPS if self.ambiguous else 1, steps, self.class_prior
            m_step = covariance(design, targets, member.regularisation)
            return fit_gaussians(design, targets, m_step, *schedule), True
        if start is None and self.ambiguous and self.beta:
            descent = anneal(design, targets, regularisation, self.beta, tol, MAX_ITER)
            return descent.coefficients, descent.converged
        start = before_any_step(design, targets).coefficients if start is None else start
        found = descend(design, targets, regularisation, self.beta, start, tol, MAX_ITER)
        return found.point, found.converged

    def _shift(self, member: Member) -> Any:
        """What takes a conditional model's logits from the labels' class shares to the prior."""
        xp, counts = namespace(self.labels.weight), self.labels.counts
        if self.class_prior is None or member.model != "maxent":
            return xp.zeros_like(counts)
        return xp.log(ratio(self.class_prior, counts) + 1e-20)


def likelihoods(probs: Any, evidence: Any) -> Any:
    """`sum_y evidence p` for each row, with some left to chance so that no row decides alone."""
    agreement = (probs * evidence).sum(axis=1)
    return (1 - TUNED.negligible) * agreement + TUNED.negligible / evidence.shape[1]


def is_set(evidence: Any) -> Any:
    """Which rows weigh all their classes alike `(m, 1)`."""
    largest = evidence.max(axis=1, keepdims=True)
    return ((evidence == 0) | (evidence == largest)).all(axis=1, keepdims=True)


def tilts(evidence: Any, tilt: Any) -> Any:
    """Each class's factor, at most one, in the rows that are sets. Priors and votes keep theirs."""
    return namespace(evidence).where(is_set(evidence), tilt[None, :] / tilt.max(), 1)


def tilted(evidence: Any, tilt: Any) -> Any:
    """`evidence` with the `tilts`, if there are any."""
    return evidence if tilt is None else normalised(evidence * tilts(evidence, tilt))
