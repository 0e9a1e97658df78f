import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType
from scipy.special import softmax
from scipy.stats import norm
from sklearn.datasets import make_blobs

from experiments.candidate_sets import random_distractors
from jinforeg.candidates import em_loop
from jinforeg.candidates.em import fit_em
from jinforeg.candidates.em_penalties import listed_information
from jinforeg.candidates.em_regions import draw_regions, region_table
from jinforeg.candidates.maxent import fit_maxent
from jinforeg.covers.knn import knn_cover
from jinforeg.covers.radius import radius_cover
from jinforeg.objectives.fisher import fisher_information
from jinforeg.objectives.information import average_information
from tests.problems import two_devices

X, Y = make_blobs(121, n_features=3, centers=4, cluster_std=3.0, random_state=0)
X = (X - X.mean(axis=0)) / X.std(axis=0)
SETS = random_distractors(Y, 1, np.random.default_rng(0))
ZEROS = np.zeros((3, 4)), np.zeros(4)
ADAM = optax.adam(optax.cosine_decay_schedule(0.1, 1000))


def linear(params, x):
    return x @ params[0] + params[1]


def proba(params, X=X):
    return softmax(linear(params, X), axis=1)


@pytest.mark.parametrize("method", ["em", "naive"])
@pytest.mark.parametrize(("batch_size", "error"), [(None, 1e-3), (256, 0.03)])
def test_a_linear_model_reaches_the_maximum_entropy_fit(method, batch_size, error):
    fit = fit_em(linear, ZEROS, X, SETS, ADAM, l2=1.0, method=method, batch_size=batch_size)
    exact = fit_maxent(X, SETS, method=method)
    np.testing.assert_allclose(proba(fit.params), exact.model.proba(X), atol=error)
    assert fit.trace[-100:].mean() == pytest.approx(exact.free_energy / len(X), abs=error)


def test_an_optimiser_with_a_line_search_works():
    fit = fit_em(linear, ZEROS, X, Y, optax.lbfgs(), l2=1.0, batch_size=None, n_steps=40)
    np.testing.assert_allclose(proba(fit.params), fit_maxent(X, Y).model.proba(X), atol=2e-3)


@pytest.mark.parametrize("batch_size", [None, 64])
@pytest.mark.parametrize("kind", ["regions", "fisher"])
def test_a_penalty_moves_the_boundary_into_the_gap(kind, batch_size):
    # The labels are the leftmost row of each cluster, so their midpoint lies in the left one.
    bell = norm.ppf(np.linspace(0.01, 0.99, 60), scale=0.35)
    x = np.concatenate([bell - 1, bell + 1])[:, None]
    y = np.full(120, -1)
    y[[0, 60]] = 0, 1
    penalty = knn_cover(x, 4) if kind == "regions" else "fisher"

    def accuracy(strength):
        options = {"penalty": penalty, "strength": strength, "batch_size": batch_size}
        fit = fit_em(linear, (np.zeros((1, 2)), np.zeros(2)), x, y, ADAM, **options)
        return np.mean(proba(fit.params, x).argmax(axis=1) == (x[:, 0] > 0))

    assert accuracy(0.0) < 0.9
    assert accuracy(0.2) == 1


@pytest.mark.parametrize(("radius", "error"), [(1.6, 0.01), (2.5, 0.03)], ids=["small", "large"])
def test_sampled_regions_estimate_the_average_information(radius, error):
    with_copies = np.vstack([X, X[:5]])
    cover = radius_cover(with_copies, radius)
    p = jnp.asarray(softmax(2 * with_copies, axis=1))

    @jax.jit
    def estimate(table, key):
        rows, weight = draw_regions(table, 40_000, key)
        return listed_information(p[rows], weight, table.cumulative[-1]).value

    exact = float(average_information(p, cover))
    assert estimate(region_table(cover), jax.random.key(0)) == pytest.approx(exact, rel=error)


def test_vmap_over_evidence_and_weights_compiles_once(compilations):
    def fit(y, l2):
        return fit_em(linear, ZEROS, X, y, ADAM, l2=l2, batch_size=None).params

    ys, l2s = np.stack([SETS, np.eye(4)[Y], SETS]), np.array([0.3, 3.0, -1.0])
    with jax.numpy_rank_promotion("raise"):
        weights, _ = jax.device_get(jax.vmap(fit)(ys, l2s))
    assert len(compilations) == 1
    assert np.isnan(weights[2]).all()
    for lane in 0, 1:
        np.testing.assert_allclose(weights[lane], fit(ys[lane], l2s[lane])[0], atol=1e-3)


def test_similar_data_does_not_recompile(compilations):
    fit_em(linear, ZEROS, X, SETS, ADAM)
    compilations.clear()
    fit_em(linear, ZEROS, X[:110], SETS[:110], ADAM, l2=2.0, seed=1)
    assert compilations == []


@pytest.mark.parametrize(
    ("axis_types", "batch_size"), [(None, None), (None, 256), ((AxisType.Auto,), 256)]
)
def test_a_mesh_spreads_the_rows_and_changes_no_result(monkeypatch, axis_types, batch_size):
    alone = fit_em(linear, ZEROS, X, SETS, ADAM, l2=1.0, batch_size=batch_size)
    shards, advance = [], em_loop.advance

    def spy(plan, settings, rows, *rest):
        shards.append([len(shard.data) for shard in rows.X.addressable_shards])
        return advance(plan, settings, rows, *rest)

    monkeypatch.setattr(em_loop, "advance", spy)
    mesh = two_devices(axis_types)
    with jax.set_mesh(mesh):
        spread = fit_em(linear, ZEROS, X, SETS, ADAM, l2=1.0, batch_size=batch_size, mesh=mesh)
    assert shards[0] == [64, 64]
    np.testing.assert_allclose(spread.params[0], alone.params[0], atol=1e-3)


def test_a_mesh_works_under_jit():
    def trace(mesh):
        return fit_em(linear, ZEROS, X, SETS, ADAM, mesh=mesh).trace

    mesh = two_devices()
    np.testing.assert_allclose(jax.jit(lambda: trace(mesh))(), trace(None), atol=1e-3)


@pytest.mark.parametrize("axis_types", [None, (AxisType.Auto,)], ids=["explicit", "auto"])
def test_a_mesh_works_under_jit_inside_set_mesh(axis_types):
    mesh = two_devices(axis_types)
    alone = fit_em(linear, ZEROS, X[:120], SETS[:120], ADAM).trace
    with jax.set_mesh(mesh):
        rows = jax.device_put(X[:120], jax.P("data"))
        spread = jax.jit(lambda X: fit_em(linear, ZEROS, X, SETS[:120], ADAM, mesh=mesh))(rows)
    np.testing.assert_allclose(spread.trace, alone, atol=1e-3)


def from_timestamps(params, x):
    return linear(params, (x - 3e12) / 1e11)


@pytest.mark.parametrize("dtype", [np.int64, np.uint64])
def test_integers_too_large_for_jax_give_the_result_for_floats(dtype):
    stamps = (3e12 + 1e11 * X).astype(dtype)
    fit = fit_em(from_timestamps, ZEROS, stamps, SETS, ADAM)
    np.testing.assert_allclose(fit.params[0], fit_em(linear, ZEROS, X, SETS, ADAM)[0][0], atol=1e-3)


def test_fisher_information_of_large_integers():
    stamps = np.array([[3 * 10**12]])
    found = fisher_information(lambda x: jax.nn.softmax(jnp.append((x - 3e12) / 1e3, 0)), stamps)
    assert found == pytest.approx(0.25e-6)


def test_integer_ids_reach_an_embedding_as_integers():
    ids = 2**24 + Y  # float32 would merge them.
    fit = fit_em(lambda table, id: table[id - 2**24], np.zeros((4, 4)), ids, Y, ADAM, n_steps=20)
    assert fit.params.argmax(axis=1).tolist() == [0, 1, 2, 3]


def test_divergence_raises():
    with pytest.raises(FloatingPointError, match="diverged"):
        fit_em(linear, ZEROS, X, SETS, optax.sgd(1e3), l2=100.0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"y": SETS.T}, "transposed"),
        ({"y": SETS[:, :3]}, "3 columns"),
        ({"X": np.where(Y[:, None] == 0, np.nan, X)}, "NaN"),
        ({"penalty": "entropy"}, "penalty"),
        ({"strength": -1.0}, "strength"),
        ({"batch_size": 0}, "positive"),
        ({"apply": lambda params, x: x.sum()}, "K logits"),
    ],
)
def test_bad_arguments_raise(options, message):
    arguments = {"apply": linear, "params": ZEROS, "X": X, "y": SETS, "optimizer": ADAM}
    with pytest.raises(ValueError, match=message):
        fit_em(**{**arguments, **options})
