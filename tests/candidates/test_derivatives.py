import jax
import numpy as np

import jinforeg as jr
from jinforeg.candidates.design import Rotation, make_targets
from jinforeg.candidates.maxent_steps import _evaluate
from tests.problems import random_evidence


def test_the_maximum_entropy_gradient_is_that_of_the_candidate_likelihood(x64):
    rng, evidence = np.random.default_rng(0), jr.as_evidence(random_evidence(0, "priors")[:9])
    design = Rotation(np.zeros(4), None).design(rng.normal(size=(9, 4)))
    coefficients = rng.normal(size=(3, 5))

    def objective(coefficients):
        log_p = jax.nn.log_softmax(design.features @ coefficients.T)
        return 0.35 * (coefficients[:, :-1] ** 2).sum() - jr.candidate_log_likelihood(
            log_p, evidence
        )

    found = jax.jit(_evaluate)(
        design, make_targets(evidence), np.array([0.7] * 4 + [0]), 1.0, coefficients
    )
    value, gradient = jax.jit(jax.value_and_grad(objective))(coefficients)
    np.testing.assert_allclose(found.value, value)
    np.testing.assert_allclose(found.gradient, gradient, atol=1e-12)
