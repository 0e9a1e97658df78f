import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.spatial.distance import cdist

import jinforeg as jr
from jinforeg import devices
from jinforeg.covers import device_search
from jinforeg.covers.device_search import nearest

# Every case has one shape, and so one program.
N, D = 320, 12
RNG = np.random.default_rng(0)
PLAIN = RNG.normal(size=(N, D))
SHELL = PLAIN * (RNG.uniform(1, 1.1, N) / np.linalg.norm(PLAIN, axis=1))[:, None]
P = np.float32(RNG.dirichlet(np.ones(3), N))
Y = np.where(np.arange(N) < 30, np.arange(N) % 3, -1)
CASES = {
    "plain": PLAIN,
    "duplicates": PLAIN[RNG.integers(100, size=N)],
    "noisy copies": PLAIN[np.arange(N) % 64] + 0.01 * RNG.normal(size=(N, D)),
    "one tight clump": np.vstack([PLAIN[:-30], PLAIN[0] + 1e-4 * RNG.normal(size=(30, D))]),
    "ties": RNG.integers(3, size=(N, D)),
    "a hub": np.vstack([np.zeros(D), SHELL[1:]]),
    "two parts": PLAIN + 50 * (np.arange(N) % 2)[:, None],
    "fewer points than k": PLAIN[np.arange(N) % 4],
    "one point": np.ones((N, D)),
}
CASES = {name: np.float32(X) for name, X in CASES.items()}


@pytest.fixture
def accelerator(monkeypatch):
    monkeypatch.setattr(devices, "on_cpu", lambda mesh=None: False)


@jax.jit
def summary(cover):
    objectives = jr.average_information(P, cover), jr.max_information(P, cover)
    per_row = cover.to_rows(cover.point_sums(cover.region_mass))
    return (*objectives, jr.region_information(P, cover), per_row)


def together(labels):
    return np.asarray(labels)[:, None] == np.asarray(labels)[None, :]


def assert_same(cover, host):
    for found, expected in zip(summary(cover), summary(host), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-7)
    np.testing.assert_array_equal(together(cover.rows.point), together(host.rows.point))
    parts = (np.asarray(c.component)[np.asarray(c.rows.point)] for c in (cover, host))
    np.testing.assert_array_equal(*map(together, parts))


@pytest.mark.parametrize("name", CASES)
def test_the_accelerator_s_cover_is_the_host_s_and_needs_no_transfer(name, request):
    host, X = jr.knn_cover(CASES[name]), jax.device_put(CASES[name])
    request.getfixturevalue("accelerator")
    request.getfixturevalue("monkeypatch").delattr("jinforeg.covers.knn.host_features")
    request.getfixturevalue("monkeypatch").delattr("jinforeg.covers.knn.metric_points")
    with jax.transfer_guard("disallow"):
        cover = jr.knn_cover(X)
    assert_same(cover, host)


def test_on_an_accelerator_float64_and_masses_are_kept_and_errors_named(request):
    mass, far = RNG.uniform(0.5, 2, N), PLAIN + 1e9 * (np.arange(N) % 3 == 0)[:, None]
    hosts = jr.knn_cover(PLAIN, mass=mass), jr.knn_cover(far)
    request.getfixturevalue("accelerator")
    assert_same(jr.knn_cover(PLAIN + 1e9, mass=mass), hosts[0])
    assert_same(jr.knn_cover(far), hosts[1])
    with pytest.raises(ValueError, match=r"NaN or infinity in 1 row \(7\)"):
        jr.knn_cover(jnp.asarray(CASES["plain"]).at[7, 0].set(np.nan))
    for scale in (1e30, 1e-30):
        with pytest.raises(ValueError, match="Rescale"):
            jr.knn_cover(CASES["plain"] * np.float32(scale))


def test_a_traced_cover_under_vmap_is_the_host_s_and_bad_lanes_are_nan():
    lanes = np.stack([CASES[name] for name in ("plain", "duplicates", "noisy copies", "plain")])
    lanes[-1, 0, 0] = np.inf

    def objective(X):
        return jr.average_information(P, jr.knn_cover(X, soft=True, metric="cosine"))

    found = jax.jit(jax.vmap(objective))(lanes)
    np.testing.assert_allclose(found[:-1], [objective(X) for X in lanes[:-1]], rtol=1e-4)
    assert np.isnan(found[-1])


def test_gradients_in_the_features_match_finite_differences_of_the_host_cover(x64):
    rows = np.arange(40) % 35  # Equal rows move together.

    def objective(X):
        return jr.average_information(np.float64(P[:40]), jr.knn_cover(X[rows], 4, soft=True))

    X, step = PLAIN[:35, :3], 1e-6 * PLAIN[35:70, :3]
    expected = float(objective(X + step) - objective(X - step)) / 2
    assert np.vdot(jax.jit(jax.grad(objective))(X), step) == pytest.approx(expected, rel=1e-5)
    with pytest.raises(NotImplementedError, match="soft=True"):
        jax.grad(lambda X: jr.knn_cover(X).variance.sum())(X)


def test_the_solvers_run_on_the_device_s_cover(request):
    host = jr.knn_cover(CASES["duplicates"])
    request.getfixturevalue("accelerator")
    cover = jr.knn_cover(CASES["duplicates"])
    request.getfixturevalue("monkeypatch").undo()
    np.testing.assert_allclose(jr.solve(cover, Y).probs, jr.solve(host, Y).probs, atol=2e-3)
    np.testing.assert_allclose(jr.classify(cover, Y).probs, jr.classify(host, Y).probs, atol=2e-3)


def test_a_traced_cover_lowers_for_accelerators_without_host_calls():
    program = jax.jit(lambda X: jax.tree.leaves(jr.knn_cover(X)))
    X = jax.ShapeDtypeStruct((200_000, 64), np.float32)
    lines = jax.export.export(program, platforms=["cuda", "tpu"])(X).mlir_module().splitlines()
    assert not [line for line in lines if "f64" in line or "callback" in line.split(" loc(")[0]]


@pytest.mark.parametrize("case", ["plain", "ties", "outliers", "tight clusters", "few valid"])
def test_the_search_by_half_precision_products_is_exact(case, monkeypatch):
    for name, value in (("BLOCK_GAPS", 1 << 20), ("BLOCK_QUERIES", 128), ("TOP_K_COLUMNS", 0)):
        monkeypatch.setattr(device_search, name, value)
    rng = np.random.default_rng(0)
    X = rng.integers(2, size=(1800, D)) if case == "ties" else rng.normal(size=(1800, D))
    if case == "outliers":
        X[::50] *= 1e12
    if case == "tight clusters":
        X += 1e4 * rng.normal(size=(9, D))[np.arange(1800) % 9]
    queries, points = np.float32(X[:300]), np.float32(X[300:])
    valid = np.arange(1500) < 3 if case == "few valid" else rng.random(1500) < 0.9
    indices, squared = nearest(queries, points, valid, 5)
    distances = np.where(valid, cdist(queries, points, "sqeuclidean"), np.inf)
    np.testing.assert_allclose(squared, np.sort(distances, axis=1)[:, :5], rtol=1e-5)
    np.testing.assert_allclose(squared, np.take_along_axis(distances, indices, axis=1), rtol=1e-5)
    if case == "ties":
        np.testing.assert_array_equal(indices, np.argsort(distances, axis=1, kind="stable")[:, :5])
