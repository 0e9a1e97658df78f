import jax
import numpy as np
import pytest
import scipy.sparse
from sklearn.datasets import make_blobs
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression

from experiments.candidate_sets import guided_prior, random_distractors
from jinforeg.candidates.maxent import fit_maxent
from jinforeg.objectives.free_energy import candidate_log_likelihood

X, Y = make_blobs(120, n_features=3, centers=4, cluster_std=3.0, random_state=0)
SETS = random_distractors(Y, 1, np.random.default_rng(0))
PRIOR = guided_prior(SETS, Y, 0.7, np.random.default_rng(1))


def soft_label_regression(q, l2=1.0):
    rows, labels = np.nonzero(q)
    model = LogisticRegression(C=1 / l2, solver="newton-cholesky", tol=1e-10)
    return model.fit(X[rows], labels, sample_weight=q[rows, labels])


def shares(weights):
    return weights / weights.sum(axis=1, keepdims=True)


@pytest.mark.parametrize("l2", [0.01, 1.0, 100.0])
def test_single_labels_give_logistic_regression(l2):
    fit, oracle = fit_maxent(X, Y, l2=l2), soft_label_regression(np.eye(4)[Y], l2)
    np.testing.assert_allclose(fit.model.proba(X), oracle.predict_proba(X), atol=5e-4)
    np.testing.assert_allclose(fit.model.weights, oracle.coef_.T, atol=1e-3)


def test_naive_trains_on_the_evidence_as_soft_labels():
    p = fit_maxent(X, PRIOR, method="naive").model.proba(X)
    np.testing.assert_allclose(p, soft_label_regression(shares(PRIOR)).predict_proba(X), atol=5e-4)


@pytest.mark.parametrize(
    ("given", "prior"), [(0.37 * SETS, SETS), (PRIOR, PRIOR)], ids=["uniform", "guided"]
)
def test_em_follows_a_plain_loop_and_a_uniform_prior_gives_plain_em(given, prior):
    q, trace = shares(prior), []
    for _ in range(120):
        oracle = soft_label_regression(q)
        joint = shares(prior) * oracle.predict_proba(X)
        trace.append(np.sum(oracle.coef_**2) / 2 - np.log(joint.sum(axis=1)).sum())
        q = shares(joint)
    true_em = fit_maxent(X, given, algorithm="alternate")
    np.testing.assert_allclose(true_em.trace[:8], trace[:8], rtol=1e-4)
    for fit in true_em, fit_maxent(X, given):
        np.testing.assert_allclose(fit.model.proba(X), oracle.predict_proba(X), atol=2e-3)


@pytest.mark.parametrize("seed", range(3))
def test_em_never_raises_the_free_energy(x64, seed):
    rng = np.random.default_rng(seed)
    prior = random_distractors(Y, 2, rng) * rng.uniform(0.5, 1, SETS.shape)
    fit = fit_maxent(X, prior, algorithm="alternate", tol=1e-12)
    assert len(fit.trace) > 10
    assert np.diff(fit.trace).max() < 1e-11
    penalty = np.sum(fit.model.weights**2) / 2
    value = penalty - candidate_log_likelihood(fit.model.log_proba(X), prior)
    assert fit.free_energy == pytest.approx(float(value), rel=1e-10)


def test_em_and_the_direct_fit_reach_the_same_value_on_separated_classes():
    separated, y = make_blobs(120, n_features=3, centers=4, cluster_std=0.5, random_state=1)
    sets = random_distractors(y, 2, np.random.default_rng(0))
    direct, true_em = (fit_maxent(separated, sets, algorithm=a) for a in ("direct", "alternate"))
    assert direct.free_energy == pytest.approx(true_em.free_energy, rel=1e-5)
    assert (direct.model.proba(separated).argmax(axis=1) == y).all()


def test_offsets_sparse_storage_and_unlabelled_rows_change_nothing():
    expected = fit_maxent(X, SETS).model.proba(X)
    np.testing.assert_allclose(fit_maxent(X + 1e6, SETS).model.proba(X + 1e6), expected, atol=1e-3)
    sparse = scipy.sparse.csr_array(np.pad(X, ((0, 0), (2000, 0))))
    np.testing.assert_allclose(fit_maxent(sparse, SETS).model.proba(sparse), expected, atol=1e-3)
    more = fit_maxent(np.vstack([X, 5 * X[:4]]), np.vstack([SETS, np.ones((4, 4))]))
    np.testing.assert_allclose(more.model.proba(X), expected, atol=1e-3)


@pytest.mark.parametrize("algorithm", ["direct", "alternate"])
def test_vmap_compiles_once_and_a_bad_lane_spoils_no_other(compilations, algorithm):
    def fit(y, l2):
        return fit_maxent(X, y, l2=l2, algorithm=algorithm)

    ys, l2s = np.stack([SETS, PRIOR, PRIOR, -PRIOR]), np.array([0.1, 10.0, -1.0, 1.0])
    with jax.numpy_rank_promotion("raise"):
        lanes = jax.device_get(jax.vmap(fit)(ys, l2s))
    assert len(compilations) == 1
    assert lanes.converged.tolist() == [True, True, False, False]
    for lane in 0, 1:
        alone = fit(ys[lane], l2s[lane]).model.weights
        np.testing.assert_allclose(lanes.model.weights[lane], alone, atol=2e-3)


def test_traced_features_give_the_eager_fit():
    traced = jax.jit(lambda X, y: fit_maxent(X, y, n_classes=4).model.proba(X))(X, Y)
    np.testing.assert_allclose(traced, fit_maxent(X, Y).model.proba(X), atol=1e-3)


def test_there_is_no_silent_gradient_or_early_stop():
    with pytest.raises(NotImplementedError, match="no gradient"):
        jax.grad(lambda l2: fit_maxent(X, SETS, l2=l2).free_energy)(1.0)
    with pytest.warns(ConvergenceWarning):
        assert not fit_maxent(X, SETS, max_iter=2).converged


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"l2": 0}, "l2"),
        ({"method": "prior"}, "method"),
        ({"algorithm": "newton"}, "algorithm"),
        ({"y": SETS.T}, "transposed"),
        ({"y": np.ones(SETS.shape)}, "no labels"),
        ({"X": X * np.nan}, "NaN"),
    ],
)
def test_bad_arguments_raise(options, message):
    with pytest.raises(ValueError, match=message):
        fit_maxent(**{"X": X, "y": SETS, **options})
