"""The paper's problems written out for CVXPY, sharing no code with the library."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass

import cvxpy as cp
import numpy as np
import scipy.sparse
from scipy.special import rel_entr


@dataclass
class ReferenceCover:
    """A cover from its definition: a `(regions, points)` matrix, masses and variances."""

    membership: scipy.sparse.csr_array
    mass: np.ndarray
    variance: np.ndarray

    @classmethod
    def around(cls, X: np.ndarray, membership: np.ndarray) -> "ReferenceCover":
        """Equal masses, and the trace of each region's covariance as its variance."""
        W = membership / membership.sum(axis=1, keepdims=True)
        X = X - X.mean(axis=0)
        variance = W @ (X**2).sum(axis=1) - ((W @ X) ** 2).sum(axis=1)
        variance[(membership > 0).sum(axis=1) < 2] = 1
        return cls(scipy.sparse.csr_array(membership * 1.0), np.full(len(X), 1 / len(X)), variance)

    @property
    def weights(self) -> scipy.sparse.coo_array:
        """`P(i|Q)`."""
        held = self.membership * self.mass[None, :]
        return scipy.sparse.coo_array(held * (1 / held.sum(axis=1))[:, None])

    def coefficient(self, criterion: str) -> np.ndarray:
        """`M*/V` for the average and `M/V` for the maximum."""
        overlap = self.membership.sum(axis=0) if criterion == "average" else 1
        return self.membership @ (self.mass / overlap) / self.variance

    def information(self, p: np.ndarray) -> np.ndarray:
        """`I_Q` for each region."""
        W = self.weights
        divergences = rel_entr(p[W.col], (W @ p)[W.row]).sum(axis=1)
        return np.bincount(W.row, W.data * divergences, W.shape[0])


def objective(
    cover: ReferenceCover,
    p: np.ndarray,
    evidence: np.ndarray,
    criterion: str = "average",
    constraint: str = "fixed",
    strength: float = 1.0,
) -> float:
    """The objective at `p`, in float64."""
    p = np.asarray(p, float)
    terms = cover.coefficient(criterion) * cover.information(p)
    penalty = terms.sum() if criterion == "average" else terms.max()
    if constraint != "likelihood":
        return penalty
    rows = evidence.any(axis=1)
    prior = evidence[rows] / evidence[rows].sum(axis=1, keepdims=True)
    return strength * penalty - np.log((prior * p[rows]).sum(axis=1)).mean()


def solve_with_cvxpy(
    cover: ReferenceCover,
    evidence: np.ndarray,
    criterion: str = "average",
    constraint: str = "fixed",
    b: float = 0.0,
    strength: float = 1.0,
    tie_break: float = 0.0,
    own_term: Callable[[cp.Variable], cp.Expression] | None = None,
) -> np.ndarray:
    """Clarabel's minimiser. `tie_break` mixes the scaled average into the maximum.

    `own_term` is the `penalty` of `solve`, written for CVXPY.
    """
    W = cover.weights
    p = cp.Variable(evidence.shape, nonneg=True)
    q = cp.Variable((W.shape[0], evidence.shape[1]))
    by_region = scipy.sparse.csr_array((W.data, (W.row, np.arange(W.nnz))), (W.shape[0], W.nnz))
    information = by_region @ cp.sum(cp.rel_entr(p[W.col], q[W.row]), axis=1)
    coefficient = cover.coefficient(criterion)
    unit = coefficient.mean()  # Clarabel is more accurate with numbers near one.
    terms = cp.multiply(coefficient / unit, information)
    prior = cover.coefficient("average") / cover.coefficient("minimax")
    penalty = cp.sum(terms) if criterion == "average" else cp.max(terms)
    if tie_break:
        penalty = (1 - tie_break) * penalty + tie_break * (prior / prior.sum()) @ terms

    rows = np.flatnonzero(evidence.any(axis=1))
    inside = evidence[rows] > 0
    conditions = [cp.sum(p, axis=1) == 1, q == W.tocsr() @ p]
    if constraint == "fixed":
        row, column = np.nonzero(~inside)
        conditions.append(p[rows[row], column] == b / (~inside).sum(axis=1)[row])
    elif constraint == "expected":
        conditions.append(cp.sum(cp.multiply(inside, p[rows])) >= (1 - b) * len(rows))
    else:
        chance = cp.sum(cp.multiply(evidence[rows], p[rows]), axis=1)
        penalty = strength * unit * penalty - cp.mean(cp.log(chance))
    if own_term is not None:
        penalty += own_term(p) / (1 if constraint == "likelihood" else unit)
    with warnings.catch_warnings(action="ignore"):  # Callers judge the point, not its status.
        cp.Problem(cp.Minimize(penalty), conditions).solve(cp.CLARABEL, accept_unknown=True)
    solution = np.maximum(p.value, 0)
    return solution / solution.sum(axis=1, keepdims=True)
