"""Judge a fit by the candidate likelihood of held-out rows, which needs no true label."""

from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np
from scipy.sparse import csr_array
from scipy.special import softmax

from jinforeg.candidates.design import Design, Entries, Targets, make_targets
from jinforeg.devices import pad_rows, padded_size
from jinforeg.features.maps import Standardised
from jinforeg.features.rows import Features, row_blocks
from jinforeg.mixture.folds import N_FOLDS, deal

# Added to each likelihood, so that one row whose set misses the truth decides nothing.
LIKELIHOOD_FLOOR = 1e-4
# The search for the L2 weight starts here and moves by this factor, at most this often.
FIRST_L2, L2_FACTOR, L2_STEPS = 3.0, 3.0, 7
# Weaker regularisation costs iterations, so it must gain this many nats a row.
LEAST_GAIN = 2e-3


def canonical_order(
    X: Features, standardised: Standardised, evidence: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """A random order of the rows, and an order of the classes, that ignore the given ones."""
    rng = np.random.default_rng(0)
    direction = rng.normal(size=X.shape[1])
    place = np.concatenate([standardised(X[rows]) @ direction for rows in row_blocks(X)])
    class_place = np.cos(place + 1) @ evidence
    # Rounding lets the evidence, not the last digit, order rows with equal features.
    rows = np.lexsort([evidence @ class_place, place.round(9)])
    return rows[rng.permutation(len(rows))], np.argsort(class_place)


class Folds(NamedTuple):
    """Stratified folds as row weights, so that every fold runs the same compiled program."""

    evidence: np.ndarray
    targets: Targets
    training: list[np.ndarray]
    scored: list[np.ndarray]

    @classmethod
    def of(cls, evidence: np.ndarray) -> Self:
        """Folds of rows that all have evidence and are in random order."""
        n_rows, n_classes = evidence.shape
        targets = make_targets(evidence, padded_size(n_rows))
        fold = deal(((evidence > 0) @ np.sqrt(np.arange(n_classes) + np.pi)).round(9), N_FOLDS)
        training: list[np.ndarray] = []
        scored: list[np.ndarray] = []
        for held_out in fold == np.arange(N_FOLDS)[:, None]:
            # No model can be judged on a row whose classes it has never seen.
            seen = evidence[~held_out].any(axis=0)
            rows = np.flatnonzero(held_out & evidence[:, seen].any(axis=1))
            if rows.size:
                training.append(targets.weight * pad_rows(~held_out, len(targets.weight)))
                scored.append(rows)
        return cls(evidence, targets, training, scored)

    def first(self, n_rows: int) -> range:
        """The fewest folds that score `n_rows` rows, or all of them."""
        before = np.cumsum([0, *map(len, self.scored)])[:-1]
        return range(np.count_nonzero(before < n_rows))

    def likelihoods(
        self, fold: int, design: Design, fit: Callable[[Targets], np.ndarray]
    ) -> np.ndarray:
        """`sum_y prior p` for the rows of a fold, under the coefficients fitted without them."""
        coefficients = fit(self.targets._replace(weight=self.training[fold])).astype(float)
        rows = self.scored[fold]
        logits = _on_host(design, len(self.targets.weight))[rows] @ coefficients.T
        return np.sum(softmax(logits, axis=1) * self.evidence[rows], axis=1) + LIKELIHOOD_FLOOR


def choose_l2(likelihoods: Callable[[float], np.ndarray]) -> float:
    """Climb to the L2 weight with the best held-out likelihoods."""
    l2, best = FIRST_L2, likelihoods(FIRST_L2)
    for factor, least_gain in (1 / L2_FACTOR, LEAST_GAIN), (L2_FACTOR, 0.0):
        for _ in range(L2_STEPS):
            trial = likelihoods(l2 * factor)
            if not np.log(trial / best).mean() > least_gain:
                break
            l2, best = l2 * factor, trial
        if l2 != FIRST_L2:
            break
    return l2


def _on_host(design: Design, n_rows: int) -> Features:
    if isinstance(design.features, Entries):
        row, column, value = map(np.asarray, design.features)
        return csr_array((value, (row, column)), (n_rows, len(design.mean_square)))
    return np.asarray(design.features)
