"""Small problems that several test files share."""

import jax
import numpy as np
import scipy.sparse
from scipy.spatial.distance import cdist
from sklearn.datasets import make_moons

from experiments.common import draw_per_class, only_labelled
from experiments.reference import ReferenceCover
from jinforeg import region_cover

# scikit-learn's checks that a weight equals as many copies of the row.
NOT_COPIES = dict.fromkeys(
    [f"check_sample_weight_equivalence_on_{kind}_data" for kind in ("dense", "sparse")],
    "Copies fall in different folds, and a row of weight zero is still an unlabelled row.",
)


def random_cover(seed, n=20):
    """A connected cover and its reference. All seeds share one shape, and so one program."""
    rng = np.random.default_rng(seed)
    membership = np.zeros((n, n))
    for region in range(n):
        ring = [region, (region + 1) % n]
        others = rng.choice(np.setdiff1d(np.arange(n), ring), 2, replace=False)
        membership[region, [*ring, *others]] = rng.uniform(0.3, 1, 4)
    mass, variance = rng.uniform(0.2, 1, n), rng.lognormal(size=n)
    reference = ReferenceCover(scipy.sparse.csr_array(membership), mass / mass.sum(), variance)
    return region_cover(membership, mass, variance), reference


def random_evidence(seed, kind, n=20):
    """Three classes. The first six rows have labels; three more may have sets or priors."""
    rng = np.random.default_rng(seed)
    evidence = np.zeros((n, 3))
    evidence[np.arange(6), rng.permutation(6) % 3] = 1
    if kind != "labels":
        evidence[6:9] = 1 - np.eye(3)
    if kind == "priors":
        evidence[6:9] *= rng.uniform(0.2, 1, (3, 3))
    return evidence


def moons(n=200, labels=3, noise=0.1):
    X, truth = make_moons(n, noise=noise, random_state=0)
    y = np.full(n, -1)
    for label in (0, 1):
        y[np.flatnonzero(truth == label)[:labels]] = label
    return X, y, truth


def few_labels(truth, per_class, seed=0):
    return only_labelled(truth, draw_per_class(truth, per_class, seed))


def knn_membership(X, k):
    distances = cdist(X, X)
    return distances <= np.sort(distances, axis=1)[:, [k]]


def two_bumps(x):
    return np.exp(-((x - 0.45) ** 2) / 0.15) + 0.6 * np.exp(-((x + 0.5) ** 2) / 0.1)


def angle_solution(pdf, x, ends, b, power=1.0):
    """`sin^2(theta)` from `b` to `1 - b` between `ends`, with `theta'` as `pdf ** -power`."""
    fine = np.linspace(*ends, 200_001)
    time = np.concatenate([[0], np.cumsum(pdf((fine[1:] + fine[:-1]) / 2) ** -power)])
    low = np.arcsin(np.sqrt(b))
    return np.sin(low + (np.pi / 2 - 2 * low) * np.interp(x, fine, time / time[-1])) ** 2


def two_devices(axis_types=None):
    """The simulated CPU devices, which are there beside an accelerator too."""
    return jax.make_mesh((2,), ("data",), axis_types, devices=jax.devices("cpu"))
