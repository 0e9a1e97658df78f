"""Features and evidence laid out for the linear fits: rotated, and with classes before rows.

Coefficients are `(..., K, columns)`. Leading axes are lanes: fits to the same rows with different
weights, such as folds, which share each matrix product.
"""

from typing import Any, NamedTuple

import jax
import numpy as np
import scipy.sparse

from jinforeg.candidates.linear import LinearModel
from jinforeg.devices import pad_rows, padded_size
from jinforeg.evidence import has_evidence
from jinforeg.features.maps import WIDE_COLUMNS, principal_axes
from jinforeg.features.rows import Features, squared_norms
from jinforeg.loops import over_blocks
from jinforeg.numerics import float_type, matmul, namespace, segment_sums
from jinforeg.objectives.free_energy import annealed_e_step


class Entries(NamedTuple):
    """The entries of a sparse matrix, padded with zeros, for JAX."""

    row: Any
    column: Any
    value: Any


class Design(NamedTuple):
    """Nearly uncorrelated features, then a column of ones."""

    features: Any  # (rows, columns): an array, a SciPy matrix or Entries
    mean_square: Any  # (columns,)

    def logits(self, coefficients: Any, n_rows: int) -> Any:
        """`(..., K, rows)`: reductions over few classes vectorise only when classes come first."""
        flat = coefficients.reshape(-1, coefficients.shape[-1])
        if isinstance(self.features, Entries):
            row, column, value = self.features
            logits = segment_sums(flat.T[column] * value[:, None], row, n_rows).T
        else:
            logits = matmul(flat, self.features.T)
        return logits.reshape(*coefficients.shape[:-1], n_rows)

    def feature_sums(self, per_row: Any) -> Any:
        """The transpose of `logits`."""
        flat = per_row.reshape(-1, per_row.shape[-1])
        if isinstance(self.features, Entries):
            row, column, value = self.features
            sums = segment_sums(flat.T[row] * value[:, None], column, len(self.mean_square)).T
        else:
            sums = matmul(flat, self.features)
        return sums.reshape(*per_row.shape[:-1], -1)

    def on_device(self, n_rows: int) -> "Design":
        """This host design for a compiled program, padded to `n_rows`."""
        if not scipy.sparse.issparse(self.features):
            return jax.device_put(self._replace(features=pad_rows(self.features, n_rows)))
        matrix = self.features.tocoo()
        size = padded_size(matrix.nnz, steps_per_doubling=4)
        entries = Entries(*(pad_rows(part, size) for part in (matrix.row, matrix.col, matrix.data)))
        return jax.device_put(self._replace(features=entries))


class Rotation(NamedTuple):
    """How a design is made from features. An L2 penalty is the same in both."""

    centre: Any
    basis: Any  # (features, columns - 1): orthonormal or zero columns, or None to keep the axes
    column: Any = None  # for sparse features, each one's column of the design

    @classmethod
    def of(cls, X: Features) -> "Rotation":
        """Whiten `X` up to a scale per column, which the solver's preconditioner supplies."""
        if scipy.sparse.issparse(X):
            # Empty columns, of which hashed text has millions, share one column of the design.
            used = X.count_nonzero(axis=0) > 0
            column = np.where(used, np.cumsum(used) - 1, used.sum())
            return cls(np.zeros(X.shape[1], float_type()), None, column)
        xp = namespace(X)
        centre = X.mean(axis=0, dtype=float) if xp is np else X.mean(axis=0)
        if min(X.shape) > WIDE_COLUMNS:
            return cls(centre, None)
        return cls(centre, principal_axes(_centred(X, centre)))

    def design(self, X: Features) -> Design:
        """The design of the rows of `X`."""
        if scipy.sparse.issparse(X):
            shape = X.shape[0], padded_size(self.column.max() + 1, steps_per_doubling=2)
            packed = scipy.sparse.csr_array((X.data, self.column[X.indices], X.indptr), shape)
            parts = packed, np.ones((X.shape[0], 1))
            matrix = scipy.sparse.hstack(parts, format="csr", dtype=float_type())
            return Design(matrix, matrix.power(2).mean(axis=0))
        xp = namespace(X)

        def rotated(rows: Any) -> Any:
            block = _centred(X[rows], self.centre)
            block = block if self.basis is None else matmul(block, self.basis)
            return xp.concatenate([block, xp.ones_like(block, shape=(len(block), 1))], axis=1)

        features = over_blocks(rotated, xp.arange(len(X)))
        squares = squared_norms(features.T) if xp is np else (features**2).sum(axis=0)
        return Design(features, squares / len(X))

    def model(self, coefficients: Any) -> LinearModel:
        """The model of the original features that has these coefficients on the design."""
        slopes = coefficients[:, slice(-1) if self.column is None else self.column]
        slopes = slopes if self.basis is None else matmul(slopes, self.basis.T)
        return LinearModel(slopes.T, coefficients[:, -1] - matmul(slopes, self.centre))


class Targets(NamedTuple):
    """The evidence of each row of a design."""

    log_prior: Any  # (K, rows); zero on rows without evidence
    weight: Any  # (..., rows); zero on padding and on held-out rows
    log_tilt: Any = None  # (K, rows): factors on the model's probabilities, annealed with them

    def e_step(self, log_p: Any, beta: Any) -> tuple[Any, Any]:
        """`annealed_e_step` for each lane."""
        if self.log_tilt is not None:
            log_p = log_p + self.log_tilt[(None,) * (self.weight.ndim - 1)]
        return annealed_e_step(log_p, self.log_priors, beta, axis=-2)

    @property
    def log_priors(self) -> Any:
        """`log_prior`, with an axis for each of the lanes'."""
        return self.log_prior[(None,) * (self.weight.ndim - 1)]


def make_targets(evidence: Any, weight: Any = None) -> Targets:
    """Targets that weigh the rows by `weight`; by default, those with evidence by one."""
    xp, labelled = namespace(evidence), has_evidence(evidence)
    with np.errstate(divide="ignore"):
        log_prior = xp.log(evidence + ~labelled[:, None]).astype(float_type())
    weight = labelled if weight is None else weight
    return Targets(log_prior.T.copy(), weight.astype(float_type()))


def _centred(X: Any, centre: Any) -> Any:
    """Centred before it is narrowed, so that a large offset costs no digits."""
    if X.dtype != float_type():
        return (X - centre[None, :]).astype(float_type())
    rounded = centre.astype(X.dtype)
    return X - rounded[None, :] - (centre - rounded).astype(X.dtype)[None, :]
