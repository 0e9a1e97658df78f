import jax
import numpy as np
import pytest

import jinforeg as jr
from experiments.examples import embedding
from tests.problems import moons

X, Y, TRUTH = moons(60)


def test_gradients_in_the_features_and_the_evidence_match_finite_differences(x64):
    rng, labelled = np.random.default_rng(0), (Y >= 0)[:, None]
    evidence, weights = 0.8 * jr.as_evidence(Y) + 0.1, rng.normal(size=(2, 60, 2))

    def outputs(X, evidence):
        cover, evidence = jr.knn_cover(X, 6, soft=True), labelled * evidence
        found = jr.propagate(cover, evidence).scores, jr.classify(cover, evidence).probs
        return (weights * jax.numpy.stack(found)).sum(axis=(1, 2))

    value_and_slopes = jax.jit(lambda *at: (outputs(*at), jax.jacrev(outputs, (0, 1))(*at)))
    slopes = value_and_slopes(X, evidence)[1]
    for slope, moves in zip(slopes, np.eye(2), strict=True):
        step = 1e-6 * rng.normal(size=(60, 2))
        ahead, behind = (
            value_and_slopes(X + s * moves[0] * step, evidence + s * moves[1] * step)[0]
            for s in (1, -1)
        )
        assert abs(ahead - behind).min() > 1e-9
        np.testing.assert_allclose((slope * step).sum(axis=(1, 2)), (ahead - behind) / 2, rtol=1e-3)


def test_an_embedding_trained_through_classify_ignores_the_noise():
    before, after = embedding.train(n_rows=60, n_steps=60)
    assert after > max(before + 0.1, 0.8)


def test_what_an_eager_call_refuses_does_not_converge_under_jit():
    cover = jr.knn_cover(X, 6)
    converged = jax.jit(lambda k, y: jr.classify(cover.with_k(k), y).converged)
    evidence = jr.as_evidence(Y)
    assert [converged(*given) for given in ((5, evidence), (9, evidence), (5, 0 * evidence))] == [
        True,
        False,
        False,
    ]
    for y in np.full(60, -1), 0 * evidence:
        with pytest.raises(ValueError, match="no labels"):
            jr.classify(cover, y, n_classes=2)
