import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jinforeg as jr
from tests.problems import moons, random_cover, random_evidence, two_bumps


def assert_gradients_match_differences(make_loss, parameters):
    """Along a random direction in each parameter, against central differences in float64."""
    rng = np.random.default_rng(0)
    parameters = {name: np.asarray(value, float) for name, value in parameters.items()}
    single = jax.jit(jax.grad(make_loss()))(parameters)
    with jax.enable_x64(True):
        both = jax.jit(jax.value_and_grad(make_loss()))
        double = both(parameters)[1]
        for name, value in parameters.items():
            step = (
                1e-5 * value * rng.uniform(0.5, 1, value.shape) * rng.choice([-1, 1], value.shape)
            )
            up, down = (both({**parameters, name: value + side * step})[0] for side in (1, -1))
            expected = float(up - down) / 2
            assert abs(expected) > 1e-11, name
            assert np.vdot(double[name], step) == pytest.approx(expected, rel=1e-4, abs=0), name
            assert np.vdot(single[name], step) == pytest.approx(expected, rel=1e-2, abs=0), name


def summary(solution):
    weights = np.random.default_rng(1).normal(size=solution.probs.shape)
    return (weights * solution.probs).sum() + solution.objective


@pytest.mark.parametrize("constraint", ["fixed", "expected", "likelihood"])
def test_gradients_in_every_parameter(constraint):
    X = moons(20)[0]
    y = random_evidence(0, "priors" if constraint == "likelihood" else "sets")
    parameters = {"X": X, "radius": 0.9, "mass": np.linspace(1, 2, 20)}
    parameters |= {"y": y, "strength": 0.5} if constraint == "likelihood" else {"b": 0.1}

    def make_loss():
        built = jr.radius_cover(X, 1.1, soft=True)

        def loss(at):
            cover = built.with_features(at["X"]).with_radius(at["radius"]).with_mass(at["mass"])
            settings = {name: at[name] for name in ("b", "strength") if name in at}
            return summary(jr.solve(cover, at.get("y", y), constraint=constraint, **settings))

        return loss

    assert_gradients_match_differences(make_loss, parameters)


def test_gradients_on_an_ill_conditioned_chain():
    def make_loss():
        cover = jr.density_cover(two_bumps, (-1, 1), 1000)
        y = cover.place_labels([-0.9, 0.6], [0, 1])
        return lambda at: jr.solve(cover.with_mass(at["mass"]), y, b=at["b"]).probs[:, 1].sum()

    mass = two_bumps(np.linspace(-1, 1, 1001))
    assert_gradients_match_differences(make_loss, {"b": 0.05, "mass": mass})


@pytest.mark.parametrize("shape", ["neighbours", "pairs"])
def test_the_gradient_in_a_mass_of_zero_is_the_one_sided_one(shape, x64):
    if shape == "pairs":  # Without its mass, row 9 cuts the chain in two.
        cover, y = jr.region_cover(np.eye(19, 20) + np.eye(19, 20, 1)), np.full(20, -1)
        y[[0, 5, 14, 19]] = 0, 1, 0, 1
    else:
        cover, y = jr.knn_cover(moons(20)[0], 5), random_evidence(0, "sets")
    empty = [7, 9] if shape == "neighbours" else [9]  # Row 7 has a candidate set.
    mass = np.where(np.isin(np.arange(20), empty), 0.0, 1.0)
    both = jax.jit(jax.value_and_grad(lambda m: summary(jr.solve(cover.with_mass(m), y, b=0.1))))
    value, slope = both(mass)
    for row in (*empty, 12):
        nearby = both(mass + 1e-6 * np.eye(20)[row])[0]
        assert float(slope[row]) == pytest.approx(float(nearby - value) / 1e-6, rel=1e-3)


def test_forward_mode_with_an_island_and_memory_that_ignores_the_iteration_count():
    cover, y = jr.knn_cover([[0], [1], [2], [3], [50], [51], [52]], 2), [0, -1, -1, 1, -1, -1, -1]

    def probs(b):
        return jr.solve(cover, y, b=b).probs

    with pytest.warns(jr.UnreachedWarning):
        expected = (probs(0.11) - probs(0.09)) / 0.02
    np.testing.assert_allclose(jax.jit(jax.jacfwd(probs))(0.1), expected, atol=2e-3)

    def saved(max_iter):
        pullback = jax.eval_shape(
            lambda b: jax.vjp(lambda b: jr.solve(cover, y, b=b, max_iter=max_iter).probs, b)[1], 0.1
        )
        return sum(leaf.size for leaf in jax.tree.leaves(pullback))

    assert saved(10) == saved(10_000) > 0


def test_a_missing_gradient_raises():
    cover, y = random_cover(0)[0], random_evidence(0, "labels")
    X = moons(20)[0]
    hard = jr.radius_cover(X, 1.1)
    cases = {
        "Minimax": (lambda b: jr.solve(cover, y, b=b, criterion="minimax"), 0.1),
        "Labels and sets": (lambda y: jr.solve(cover, y), y),
        "in the radius": (lambda r: jr.solve(hard.with_radius(r), y), 1.0),
        "in the features": (lambda X: jr.solve(hard.with_features(X), y), X),
        "infinite at b = 0": (lambda b: jr.solve(cover, y, b=b), 0.0),
    }
    for message, (solved, at) in cases.items():
        with pytest.raises((NotImplementedError, ValueError), match=message):
            jax.grad(lambda x, solved=solved: solved(x).objective)(jnp.asarray(at))
    with pytest.raises(NotImplementedError, match="first derivatives only"):
        jax.make_jaxpr(jax.hessian(lambda b: jr.solve(cover, y, b=b).objective))(0.1)
