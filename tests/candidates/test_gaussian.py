import numpy as np
import pytest
from scipy.special import softmax
from scipy.stats import norm
from sklearn.datasets import make_blobs

from experiments.candidate_sets import random_distractors
from jinforeg.candidates.design import Rotation, make_targets
from jinforeg.candidates.gaussian import diagonal_covariances, fit_gaussians, shared_covariance
from jinforeg.settings import TUNED

X, Y = make_blobs(120, n_features=3, centers=4, cluster_std=2.0, random_state=0)
X -= X.mean(axis=0)
SETS = random_distractors(Y, 1, np.random.default_rng(0))


def shared_logits(q, means):
    gaps = X[:, None] - means
    covariance = np.einsum("nk,nki,nkj->ij", q, gaps, gaps) / len(X)
    covariance += 0.1 * X.var(axis=0).mean() * np.eye(3)
    return -np.einsum("nki,ij,nkj->nk", gaps, np.linalg.inv(covariance), gaps) / 2


def diagonal_logits(q, means):
    scatter = np.einsum("nk,nki->ki", q, (X[:, None] - means) ** 2)
    pooled = TUNED.prior_rows * scatter.sum(axis=0) / len(X)
    variance = (scatter + pooled) / (q.sum(axis=0)[:, None] + TUNED.prior_rows)
    return norm.logpdf(X[:, None], means, np.sqrt(0.9 * variance + 0.1 * X.var(axis=0))).sum(axis=2)


@pytest.mark.parametrize("n_labelled", [120, 40])
@pytest.mark.parametrize("shared", [True, False])
def test_gaussians_reach_the_fixed_point_of_a_plain_em_loop(monkeypatch, shared, n_labelled):
    monkeypatch.setattr("jinforeg.candidates.gaussian.LEAST_SHIFT", 1e-6)
    labelled = np.arange(120)[:, None] < n_labelled
    sets = np.where(labelled, SETS, True)
    q = sets / sets.sum(axis=1, keepdims=True)
    for _ in range(100):
        logits = (shared_logits if shared else diagonal_logits)(q, q.T @ X / q.sum(axis=0)[:, None])
        p = softmax(np.log((q * labelled).sum(axis=0)) + logits, axis=1)
        q = p * sets / (p * sets).sum(axis=1, keepdims=True)

    features = X if shared else np.hstack([X, X**2])
    rotation = Rotation.of(X) if shared else Rotation(np.zeros(6), None)
    design, targets = rotation.design(features), make_targets(SETS / 2 * labelled, np.ones(120))
    m_step = (shared_covariance if shared else diagonal_covariances)(design, targets, 0.1)
    coefficients = fit_gaussians(design, targets, m_step, 1.0, 8, 100)
    np.testing.assert_allclose(rotation.model(coefficients).proba(features), p, atol=5e-3)
