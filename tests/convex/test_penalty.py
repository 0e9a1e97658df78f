"""Own terms, warm starts, the jaxopt solver and stepping."""

import cvxpy as cp
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import scipy.sparse

import jinforeg as jr
from experiments.examples import own_term
from experiments.reference import ReferenceCover, objective, solve_with_cvxpy
from jinforeg.convex import chunks
from jinforeg.convex.closures import as_closure
from tests.problems import random_cover, random_evidence

SHARES = np.array([0.2, 0.3, 0.5])
PRICES = np.random.default_rng(0).normal(size=(20, 3)) / 20


def terms(on_shares, on_prices):
    """A term of low rank and a linear one, which may be negative: for JAX and for CVXPY."""
    return (
        lambda p: on_shares * ((p.mean(0) - SHARES) ** 2).sum() + on_prices * (PRICES * p).sum(),
        lambda p: (
            on_shares * cp.sum_squares(cp.mean(p, axis=0) - SHARES)
            + on_prices * cp.sum(cp.multiply(PRICES, p))
        ),
    )


def cases():
    """Evidence, noise and weights. With one class named, the labels alone would settle it."""
    labels = random_evidence(0, "labels")
    yield random_evidence(0, "sets"), 0.05, (3.0, 0.0)
    yield labels, 0.45, (0.0, 8.0)
    yield labels * [1, 1, 0], 0.0, (500.0, 0.0)
    yield labels * [1, 0, 0], 0.45, (0.3, 0.1)


@pytest.mark.parametrize(
    ("criterion", "constraint", "solver"),
    [
        ("average", "fixed", "newton"),
        ("average", "expected", "newton"),
        ("average", "expected", "jaxopt"),
        ("average", "likelihood", "jaxopt"),
        ("minimax", "likelihood", "newton"),
    ],
)
def test_agrees_with_cvxpy_from_any_start(criterion, constraint, solver):
    form = {"criterion": criterion, "constraint": constraint}
    for seed, (y, b, weights) in enumerate(cases()):
        (cover, reference), (ours, theirs) = random_cover(seed), terms(*weights)
        exact = solve_with_cvxpy(reference, y, b=b, own_term=theirs, **form)
        optimum = objective(reference, exact, y, **form) + ours(exact)
        for start in (None, np.eye(3)[[seed % 3] * 20], exact):
            found = jr.solve(cover, y, b=b, penalty=ours, solver=solver, start=start, **form)
            probs = np.float64(found.probs)
            assert found.converged
            reached = objective(reference, probs, y, **form) + ours(probs)
            assert found.objective == pytest.approx(reached, rel=1e-4)
            assert reached == pytest.approx(optimum, rel=1e-3)
            assert reached - optimum <= found.gap
            if criterion == "average":
                np.testing.assert_allclose(probs, exact, atol=1e-3)
                assert start is not exact or exact.min() < 1e-6 or found.n_iter <= 2


def test_a_budget_may_be_left_unspent():
    (cover, reference), y = random_cover(0), random_evidence(0, "labels") * [0, 0, 1]
    (ours, theirs), options = terms(3.0, 0.5), {"constraint": "expected", "b": 0.499}
    exact = solve_with_cvxpy(reference, y, own_term=theirs, **options)
    assert exact[y > 0].mean() > 0.51
    for solver in ("newton", "jaxopt"):
        probs = jr.solve(cover, y, penalty=ours, solver=solver, **options).probs
        np.testing.assert_allclose(probs, exact, atol=1e-3)


def test_the_penalty_moves_rows_that_no_label_reaches():
    chain = np.eye(8, 9) + np.eye(8, 9, 1)
    membership = scipy.linalg.block_diag(chain, chain, np.eye(2))  # The last two rows lie alone.
    reference = ReferenceCover(scipy.sparse.csr_array(membership), np.full(20, 0.05), np.ones(18))
    cover, y = jr.region_cover(membership, variance=np.ones(18)), random_evidence(0, "labels")
    ours, theirs = terms(1.0, 0.3)
    with pytest.warns(jr.UnreachedWarning, match="11 of 20 rows .* only the penalty"):
        found = jr.solve(cover, y, b=0.05, penalty=ours)
    exact = solve_with_cvxpy(reference, y, b=0.05, own_term=theirs)
    np.testing.assert_allclose(found.probs, exact, atol=1e-3)
    assert abs(exact[9:] - 1 / 3).max() > 0.3


def test_duplicates_count_once_each_and_gradients_reach_what_the_penalty_closes_over():
    # Three copies and a neighbour, beside an island that the penalty ignores.
    cover, y = (
        jr.knn_cover([[0.0], [0.0], [0.0], [1.0], [50.0], [51.0]], 1),
        [-1, -1, -1, 0, -1, -1],
    )

    def first(at):
        def penalty(p):
            return at["weight"] * (p[np.arange(3), 1].sum() - at["total"]) ** 2

        found = jr.solve(cover, y, b=0.2, n_classes=2, penalty=penalty)
        return found.probs[0, 1] + found.probs[5, 1], found

    at = np.array([0.5, 2.0]) + 0.01 * np.array([[0, 0], [1, 0], [-1, 0], [0, 1], [0, -1]])
    both = jax.jit(jax.vmap(jax.value_and_grad(first, has_aux=True)))
    (value, found), slope = jax.device_get(both({"weight": at[:, 0], "total": at[:, 1]}))
    assert found.converged.all()
    np.testing.assert_allclose(found.probs[0, 4:], 0.5, atol=1e-5)

    grid = np.linspace(0.01, 0.99, 981)
    rows = np.stack([grid, grid, grid, 0.2 + 0 * grid], axis=1)
    pair = ReferenceCover.around(np.array([[0.0], [0.0], [0.0], [1.0]]), np.ones((2, 4)))
    values = [objective(pair, np.stack([1 - row, row], axis=1), None) for row in rows]
    values = 4 / 6 * np.array(values) + 0.5 * (3 * grid - 2) ** 2
    assert found.probs[0, 0, 1] == pytest.approx(grid[values.argmin()], abs=1e-3)
    assert slope["weight"][0] == pytest.approx((value[1] - value[2]) / 0.02, rel=0.01)
    assert slope["total"][0] == pytest.approx((value[3] - value[4]) / 0.02, rel=0.01)


def test_new_weights_and_new_lambdas_compile_nothing(compilations):
    cover, y, weight = random_cover(0)[0], random_evidence(0, "labels"), np.array(1.0)

    def shares(weights):
        return jr.solve(cover, y, penalty=terms(*weights)[0]).probs.mean(axis=0)

    def same(p):
        return weight * ((p.mean(0) - SHARES) ** 2).sum() + 0.0 * (PRICES * p).sum()

    def general(weight):
        return jr.minimize_on_simplices(lambda p: weight * jr.average_information(p, cover), y)

    weak, once = shares((1.0, 0.0)), general(1.0)
    compilations.clear()
    assert general(2.0).objective == pytest.approx(2 * float(once.objective), rel=1e-4)
    strong = shares((1e4, 0.0))
    assert not compilations
    assert abs(np.array(strong) - SHARES).max() < 1e-3 < abs(np.array(weak) - SHARES).max()
    for value, expected in ((1.0, weak), (1e4, strong)):
        weight[...] = value
        np.testing.assert_allclose(jr.solve(cover, y, penalty=same).probs.mean(0), expected, 1e-4)


def test_closures_share_a_program_only_if_they_compute_the_same():
    def program(function):
        return jax.tree.structure(as_closure("f", function, (20, 3), np.float32))

    def hidden(prices):
        return jax.jit(lambda p: jax.nn.relu(prices * p).sum())

    assert program(hidden(PRICES)) == program(hidden(PRICES + 0))
    assert program(lambda p: p[0, 1]) != program(lambda p: p[1, 0])
    assert program(lambda p: (p**2).sum()) != program(lambda p: (p**3).sum())
    one, other = (as_closure("f", hidden(sign * PRICES), (20, 3), np.float32) for sign in (1, -1))
    call = jax.jit(lambda closure: closure(jnp.ones((20, 3))))
    assert call(one) - call(other) == pytest.approx(PRICES.sum(), rel=1e-4)


@pytest.mark.parametrize("criterion", ["average", "minimax"])
def test_steps_and_chunks_retrace_the_solve(criterion, monkeypatch):
    cover, y = random_cover(0)[0], random_evidence(0, "sets")
    options = {"criterion": criterion, "b": 0.1}
    whole, steps = jr.solve(cover, y, **options), jr.stepper(cover, y, **options)
    state = steps.init_state()
    for count in range(1, whole.n_iter + 1):
        assert not state.converged
        probs, state = steps.update(state.probs, state)
        assert state.n_iter == count
    assert state.converged
    np.testing.assert_array_equal(probs, whole.probs)
    _, moved = steps.update(probs[::-1], state)
    assert moved.n_iter == 1
    assert moved.objective > state.objective

    # Ctrl-C is noticed between calls. Even a linear solve is spread over several.
    calls, compiled = [], chunks.compiled
    monkeypatch.setattr(chunks, "iterations_per_call", lambda *_: np.int32(2))
    monkeypatch.setattr(
        chunks, "compiled", lambda *a: lambda *b: calls.append(0) or compiled(*a)(*b)
    )
    np.testing.assert_array_equal(jr.solve(cover, y, **options).probs, whole.probs)
    assert len(calls) > 1.5 * whole.n_iter


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"solver": "lbfgs"}, "solver must be"),
        ({"solver": "jaxopt", "criterion": "minimax"}, "kinks"),
        ({"penalty": lambda p: p.sum(axis=0)}, "one real number"),
        ({"penalty": 0.1}, "must be a function"),
        ({"start": np.ones((20, 2))}, r"shape \(20, 3\)"),
        ({"start": -np.ones((20, 3))}, "not a distribution"),
    ],
)
def test_bad_arguments_name_their_cause(change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jr.solve(random_cover(0)[0], random_evidence(0, "labels"), **change)


def test_the_example_mends_its_boundary(monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["", "--rows", "150"])
    own_term.main()
    *lines, last = capsys.readouterr().out.splitlines()
    accuracy = [float(line.split()[3].rstrip("%,")) for line in lines]
    assert accuracy[0] < 85 < 93 < accuracy[-1]
    assert float(last.split()[7]) > 0
