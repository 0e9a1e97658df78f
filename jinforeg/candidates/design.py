"""Features and evidence laid out for the linear fits: rotated, padded and class-major."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse

from jinforeg.candidates.linear import LinearModel
from jinforeg.checks import is_traced
from jinforeg.devices import pad_rows, padded_size
from jinforeg.evidence import has_evidence
from jinforeg.features.maps import WIDE_COLUMNS, FeatureMap
from jinforeg.features.rows import Features, row_blocks
from jinforeg.numerics import float_type, matmul


class Entries(NamedTuple):
    """The entries of a sparse matrix, padded with zeros."""

    row: Any
    column: Any
    value: Any


class Design(NamedTuple):
    """Uncorrelated features, then a column of ones. Coefficients are `(K, columns)`."""

    features: Any  # (rows, columns), or Entries
    mean_square: Any  # (columns,)

    def logits(self, coefficients: jax.Array, n_rows: int) -> jax.Array:
        """`(K, rows)`: reductions over few classes vectorise only when classes come first."""
        if isinstance(self.features, Entries):
            row, column, value = self.features
            return jax.ops.segment_sum(coefficients.T[column] * value[:, None], row, n_rows).T
        return matmul(coefficients, self.features.T)

    def feature_sums(self, per_row: jax.Array) -> jax.Array:
        """The transpose of `logits`."""
        if isinstance(self.features, Entries):
            row, column, value = self.features
            terms = per_row.T[row] * value[:, None]
            return jax.ops.segment_sum(terms, column, len(self.mean_square)).T
        return matmul(per_row, self.features)


class Rotation(NamedTuple):
    """How a design was made from the features. An L2 penalty is the same in both."""

    centre: Any
    basis: Any  # None for wide or sparse data, which is not rotated
    column: Any = None  # for sparse data, each feature's column of the design

    def model(self, coefficients: Any) -> LinearModel:
        """The model of the original features that has these coefficients on the design."""
        slopes = coefficients[:, :-1] if self.column is None else coefficients[:, self.column]
        slopes = slopes if self.basis is None else matmul(slopes, self.basis.T)
        return LinearModel(slopes.T, coefficients[:, -1] - matmul(slopes, self.centre))


class Targets(NamedTuple):
    """The evidence of each row of a design."""

    log_prior: Any  # (K, rows); zero on rows without evidence
    weight: Any  # (rows,); zero on rows without evidence, on padding and on held-out rows


def make_design(
    X: Any, view: FeatureMap | None = None, pad: bool = True
) -> tuple[Design, Rotation]:
    """Whiten `view(X)` up to a scale per column, which the solver's preconditioner supplies."""
    if is_traced(X):
        return _traced_design(X)
    if scipy.sparse.issparse(X):
        return _sparse_design(X if view is None else view(X))
    if view is None:
        mean = X.mean(axis=0, dtype=float)  # Centred first, a large offset costs no digits.
        design, rotation = make_design(X, lambda block: block - mean, pad)
        return design, rotation._replace(centre=rotation.centre + mean)

    n_rows, n_columns = len(X), view(X[:1]).shape[1]
    features = np.zeros((padded_size(n_rows) if pad else n_rows, n_columns + 1), float_type())
    body, slices = features[:n_rows, :-1], row_blocks(X)
    for rows in slices:
        body[rows] = view(X[rows])
    centre, basis = body.mean(axis=0, dtype=float), None
    if n_columns <= WIDE_COLUMNS:
        centred = (body[rows] - centre for rows in slices)
        basis = np.linalg.eigh(sum(block.T @ block for block in centred))[1]
    for rows in slices:
        body[rows] = body[rows] - centre if basis is None else (body[rows] - centre) @ basis
    features[:n_rows, -1] = 1
    mean_square = np.einsum("ij,ij->j", features, features) / n_rows
    return Design(jax.device_put(features), mean_square), Rotation(centre, basis)


def make_targets(evidence: Any, size: int) -> Targets:
    """Targets for a design of `size` rows. Traced evidence is never padded."""
    xp: Any = jnp if is_traced(evidence) else np
    if xp is np:
        evidence = pad_rows(evidence.astype(float_type()), size)
    labelled = has_evidence(evidence)
    with np.errstate(divide="ignore"):
        log_prior = xp.log(evidence + ~labelled[:, None]).T
    return Targets(jax.device_put(log_prior), labelled.astype(log_prior.dtype))


def _traced_design(X: jax.Array) -> tuple[Design, Rotation]:
    X = X.astype(float_type())
    centre, basis = X.mean(axis=0), None
    X = X - centre[None, :]
    if X.shape[1] <= WIDE_COLUMNS:
        basis = jnp.linalg.eigh(matmul(X.T, X))[1]
        X = matmul(X, basis)
    features = jnp.pad(X, ((0, 0), (0, 1)), constant_values=1)
    return Design(features, jnp.mean(features**2, axis=0)), Rotation(centre, basis)


def _sparse_design(X: Features) -> tuple[Design, Rotation]:
    """Empty columns, of which hashed text has millions, share one column of the design."""
    used = np.flatnonzero(X.count_nonzero(axis=0))
    column = np.full(X.shape[1], len(used))
    column[used] = np.arange(len(used))
    n_spare = padded_size(len(used) + 1, steps_per_doubling=2) - len(used)
    parts = X[:, used], scipy.sparse.csr_array((X.shape[0], n_spare)), np.ones((X.shape[0], 1))
    matrix = scipy.sparse.hstack(parts, format="coo", dtype=float_type())
    size = padded_size(matrix.nnz, steps_per_doubling=4)
    entries = Entries(*(pad_rows(part, size) for part in (matrix.row, matrix.col, matrix.data)))
    mean_square = np.bincount(matrix.col, matrix.data**2) / X.shape[0]
    design = Design(jax.device_put(entries), mean_square.astype(float_type()))
    return design, Rotation(np.zeros(X.shape[1]), None, column)
