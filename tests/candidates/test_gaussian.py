import numpy as np
from scipy.special import softmax
from sklearn.datasets import make_blobs

from experiments.candidate_sets import random_distractors
from jinforeg.candidates.design import make_design, make_targets
from jinforeg.candidates.gaussian import SHRINKAGE, fit_gaussians


def test_gaussians_reach_the_fixed_point_of_a_plain_em_loop():
    X, y = make_blobs(120, n_features=3, centers=4, cluster_std=2.0, random_state=0)
    sets = random_distractors(y, 1, np.random.default_rng(0))
    q = sets / 2
    for _ in range(100):
        means = q.T @ X / q.sum(axis=0)[:, None]
        gaps = X[:, None] - means
        covariance = np.einsum("nk,nki,nkj->ij", q, gaps, gaps) / len(X) + SHRINKAGE * np.eye(3)
        distances = np.einsum("nki,ij,nkj->nk", gaps, np.linalg.inv(covariance), gaps)
        p = softmax(np.log(q.sum(axis=0)) - distances / 2, axis=1)
        q = p * sets / (p * sets).sum(axis=1, keepdims=True)

    design, rotation = make_design(X)
    coefficients = fit_gaussians(design, make_targets(sets / 2, len(design.features)), 1.0)
    np.testing.assert_allclose(rotation.model(np.asarray(coefficients)).proba(X), p, atol=5e-3)
