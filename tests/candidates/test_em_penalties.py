"""The penalties of `fit_em`, and their default strength."""

import jax
import numpy as np
import optax
import pytest
from scipy.spatial.distance import jensenshannon
from scipy.special import softmax

from experiments.common import draw_per_class, only_labelled
from experiments.examples import candidate_images
from jinforeg.candidates.em import fit_em
from jinforeg.candidates.em_penalties import sampled_fisher, view_information
from jinforeg.covers.knn import knn_cover

RNG = np.random.default_rng(0)
TRUTH = np.arange(600) % 4
X = np.float32(0.3 * np.eye(4, 40)[TRUTH] + 0.1 * RNG.normal(size=(600, 40)) + 0.1)
Y = only_labelled(TRUTH, draw_per_class(TRUTH, 2))
ADAM = optax.adam(0.03)


def head(params, x):
    weights, bias, scale = params
    return x / jax.lax.stop_gradient(scale) @ weights + bias


def jitter(key, x):
    return x + x.std() * jax.random.normal(key, x.shape)


@pytest.mark.parametrize("kind", ["cover", "fisher", "views"])
def test_the_default_strength_helps_at_any_scale(kind):
    def probs(scale, strength=None):
        options = {"strength": strength}
        options["penalty"] = knn_cover(scale * X) if kind == "cover" else kind
        options["augment"] = jitter if kind == "views" else None
        start = np.zeros((40, 4)), np.zeros(4), scale
        weights, bias, _ = fit_em(head, start, scale * X, Y, ADAM, n_steps=300, **options).params
        return softmax(X @ weights + bias, axis=1)

    found = probs(1.0)
    np.testing.assert_allclose(probs(100.0), found, atol=0.01)
    accuracy, without = (np.mean(p.argmax(axis=1) == TRUTH) for p in (found, probs(1.0, 0.0)))
    assert accuracy > without + 0.05


def test_two_views_give_the_jensen_shannon_divergence():
    p = softmax(RNG.normal(size=(7, 2, 4)), axis=2)
    expected = np.mean(jensenshannon(p[:, 0], p[:, 1], axis=1) ** 2)
    assert jax.jit(view_information)(p) == pytest.approx(expected, rel=1e-5)


def test_sampled_fisher_information_against_the_closed_form():
    weights, rows = np.float32(RNG.normal(size=(40, 4))), np.tile(X, (20, 1))
    p = softmax(X @ weights, axis=1)
    expected = np.mean(p @ (weights**2).sum(axis=0) - ((p @ weights.T) ** 2).sum(axis=1))

    @jax.jit
    def estimate(rows, key):
        return sampled_fisher(lambda X: (X @ weights, None), rows, rows[:, 0] ** 0, key)[0]

    assert estimate(rows, jax.random.key(0)) == pytest.approx(expected, rel=0.03)


@pytest.fixture
def optimised():
    """Without XLA's optimisations, convolutions take far longer to run than to compile."""
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", True)


@pytest.mark.parametrize("method", ["fit_em, augmented, views as regions", "PRODEN"])
def test_the_image_example_learns_from_candidate_sets(optimised, method):
    assert candidate_images.accuracy(method, 600, 0.3, 80) > 85
