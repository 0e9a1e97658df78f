"""The calls that `experiments.benchmarks.interfaces` times, and what each is compared with."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
import pandas as pd
import scipy.sparse
from scipy.special import logsumexp, rel_entr, softmax
from sklearn.datasets import make_moons
from sklearn.neighbors import kneighbors_graph, radius_neighbors_graph
from sklearn.neural_network import MLPClassifier
from sklearn.preprocessing import normalize

import jinforeg as jr
from experiments import peers
from experiments.benchmarks.candidate_speed import scikit_learn_em
from experiments.candidate_sets import random_distractors
from experiments.common import clusters, draw_per_class, only_labelled
from experiments.examples.candidate_network import network


class Case(NamedTuple):
    ours: Callable[[], Any]
    against: str = ""
    baseline: Callable[[], Any] | None = None


def few(truth: np.ndarray) -> np.ndarray:
    return only_labelled(truth, draw_per_class(truth, 5))


def fit(n_rows: int, n_features: int, n_classes: int, k: int = 10) -> Case:
    X, truth = clusters(n_rows, n_features, n_classes)
    y = few(truth)
    ours = partial(jr.InfoRegClassifier(k=k).fit_predict, X, y)
    if n_rows <= 5000:  # Where each peer is the faster.
        return Case(ours, "LabelSpreading", lambda: peers.label_spreading(k).fit(X, y))
    return Case(ours, "graphlearning", lambda: peers.poisson_from_features(X, y, k))


def fit_text() -> Case:
    rng = np.random.default_rng(0)
    topic = rng.integers(10, size=10_000)
    ranks = rng.zipf(1.2, (len(topic), 80))
    words = (ranks + 3000 * topic[:, None] * (rng.random(ranks.shape) < 0.3)) % 50_000
    where = np.repeat(np.arange(len(topic)), 80), words.ravel()
    X, y = normalize(scipy.sparse.csr_matrix((np.ones(words.size), where)).sign()), few(topic)
    ours = partial(jr.InfoRegClassifier(metric="cosine").fit_predict, X, y)
    return Case(ours, "LabelSpreading", lambda: peers.label_spreading().fit(X, y))


def fit_frame() -> Case:
    X, truth = clusters(20_000, 12, 4)
    frame, y = pd.DataFrame(np.exp(3 * X)), few(truth)
    frame[[0, 1, 2]] = np.array(list("abcde"))[np.digitize(X[:, :3], [-0.6, -0.2, 0.2, 0.6])]
    frame = frame.rename(columns=str)
    ours, theirs = jr.InfoRegClassifier().fit_predict, peers.supervised("forest")
    return Case(partial(ours, frame, y), "a forest on the labelled rows", partial(theirs, frame, y))


def fit_graph() -> Case:
    rng, n_nodes = np.random.default_rng(0), 100_000
    source = np.repeat(np.arange(n_nodes), 5)
    group = np.where(rng.random(len(source)) < 0.9, source, rng.integers(5, size=len(source))) % 5
    target = (n_nodes / 5 * rng.random(len(source)) ** 4).astype(
        int
    ) * 5 + group  # Low ids are hubs.
    edges = scipy.sparse.csr_matrix((np.ones(len(source)), (source, target)), (n_nodes,) * 2)
    edges, y = edges.maximum(edges.T), few(np.arange(n_nodes) % 5)
    return Case(
        lambda: jr.InfoRegClassifier().fit_predict(None, y, jr.graph_cover(edges)),
        "graphlearning",
        lambda: peers.on_graph("poisson", edges)(y),
    )


def predict(n_queries: int) -> Case:
    X, truth = clusters(20_000 + n_queries)
    (X, queries), y = np.split(X, [20_000]), few(truth[:20_000])
    ours, theirs = jr.InfoRegClassifier().fit(X, y), peers.label_spreading().fit(X, y)
    return Case(
        partial(ours.predict_proba, queries),
        "LabelSpreading",
        partial(theirs.predict_proba, queries),
    )


def diagnose(method: Callable) -> Case:
    X, truth = clusters(20_000)
    y = few(truth)
    return Case(lambda: method(jr.InfoRegClassifier().fit(X, y)))


def neighbours() -> Case:
    X = clusters(30_000, 100)[0]
    return Case(
        lambda: jr.knn_cover(X), "kneighbors_graph", lambda: kneighbors_graph(X, 10, n_jobs=-1)
    )


def balls() -> Case:
    X = make_moons(50_000, noise=0.1, random_state=0)[0]
    baseline = partial(radius_neighbors_graph, X, 0.015, n_jobs=-1)
    return Case(lambda: jr.radius_cover(X, 0.015), "radius_neighbors_graph", baseline)


def on_moons(call: Callable, n_rows: int = 20_000) -> Case:
    X, truth = make_moons(n_rows, noise=0.1, random_state=0)
    return Case(partial(call, X, jr.knn_cover(X), few(truth)))


def information(objective: Callable) -> Case:
    X = clusters(50_000, 4)[0]
    cover, graph = jr.knn_cover(X), kneighbors_graph(X, 11, include_self=True).tocoo() / 11
    p = softmax(np.random.default_rng(0).normal(size=(len(X), 10)), axis=1).astype(np.float32)
    means = graph.tocsr().astype(np.float32)

    def plain() -> np.ndarray:
        return np.bincount(graph.row, rel_entr(p[graph.col], (means @ p)[graph.row]).sum(axis=1))

    return Case(partial(objective, jax.device_put(p), cover), "SciPy", plain)


def candidate_objective(name: str) -> Case:
    rng = np.random.default_rng(0)
    q, p, prior = softmax(rng.standard_normal((3, 1_000_000, 10), np.float32), axis=2)
    log_p = np.log(p)
    arguments, plain = {
        "free_energy": ((q, log_p, prior), lambda: (rel_entr(q, prior) - q * log_p).sum()),
        "e_step": ((log_p, prior), lambda: softmax(log_p + np.log(prior), axis=1)),
        "candidate_log_likelihood": ((log_p, prior), lambda: logsumexp(log_p, 1, prior).sum()),
    }[name]
    return Case(partial(jax.jit(getattr(jr, name)), *jax.device_put(arguments)), "SciPy", plain)


def fisher() -> Case:
    X, weights = (
        clusters(100_000)[0],
        np.random.default_rng(0).standard_normal((20, 10), np.float32),
    )

    def closed_form() -> float:
        p = softmax(X @ weights, axis=1)
        return np.mean(p @ (weights**2).sum(axis=0) - ((p @ weights.T) ** 2).sum(axis=1))

    ours = jax.jit(partial(jr.fisher_information, lambda x: jax.nn.softmax(x @ weights)))
    return Case(partial(ours, jax.device_put(X)), "NumPy, closed form", closed_form)


def candidates(make: Callable, n_rows: int, n_features: int = 50, n_classes: int = 10) -> Case:
    X, truth = clusters(n_rows, n_features, n_classes)
    sets = random_distractors(truth, 2, np.random.default_rng(0))
    return Case(partial(make, X, sets), "EM around scikit-learn", lambda: scikit_learn_em(X, sets))


def predict_from_candidates(n_queries: int) -> Case:
    X, truth = clusters(2000 + n_queries, 50)
    sets = random_distractors(truth[:2000], 2, np.random.default_rng(0))
    models = jr.PartialLabelClassifier().fit(X[:2000], sets), scikit_learn_em(X[:2000], sets)
    ours, theirs = (partial(model.predict_proba, X[2000:]) for model in models)
    return Case(ours, "LogisticRegression", theirs)


def train_network() -> Case:
    (X, truth), rng = clusters(51_200, 50), np.random.default_rng(0)
    layers = [(rng.normal(0, m**-0.5, (m, n)), np.zeros(n)) for m, n in ((50, 64), (64, 10))]
    same_steps = MLPClassifier(64, batch_size=256, max_iter=5)
    ours = partial(jr.fit_em, network, layers, X, truth, optax.adam(1e-3))
    return Case(ours, "MLPClassifier", lambda: same_steps.fit(X, truth))


def bump(x: np.ndarray) -> np.ndarray:
    return np.exp(-(x.reshape(len(x), -1) ** 2).sum(axis=1))


def custom(X: np.ndarray, cover: jr.Cover, y: np.ndarray) -> jr.CustomSolution:
    return jr.minimize_on_simplices(lambda p: jr.average_information(p, cover), y, b=0.05)


def solving(n_rows: int = 20_000, **options: Any) -> Case:
    return on_moons(lambda X, cover, y: jr.solve(cover, y, b=0.05, **options), n_rows)


LINE = np.linspace(-1, 1, 100)
SLOPE = jax.jit(jax.grad(lambda b, cover, y: jr.solve(cover, y, b=b, n_classes=2).objective))
CASES: dict[str, Callable[[], Case]] = {
    "InfoRegClassifier, 200 x 2, 2 classes": partial(fit, 200, 2, 2),
    "InfoRegClassifier, 3,000 x 30, 5 classes, k = 5": partial(fit, 3000, 30, 5, 5),
    "InfoRegClassifier, 20,000 x 30, 10 classes, k = 50": partial(fit, 20_000, 30, 10, 50),
    "InfoRegClassifier, 20,000 x 768, 20 classes": partial(fit, 20_000, 768, 20),
    "InfoRegClassifier, 30,000 x 64, 100 classes": partial(fit, 30_000, 64, 100),
    "InfoRegClassifier, 100,000 x 2, 3 classes": partial(fit, 100_000, 2, 3),
    "InfoRegClassifier, sparse text, 10,000 x 50,000": fit_text,
    "InfoRegClassifier, graph_cover, 100,000 nodes with hubs": fit_graph,
    "InfoRegClassifier, a frame of 20,000 x 12": fit_frame,
    "predict_proba, 1 query on 20,000 rows": partial(predict, 1),
    "predict_proba, 100,000 queries": partial(predict, 100_000),
    "fit and estimate_accuracy, 20,000 rows": partial(
        diagnose, lambda fit: fit.estimate_accuracy()
    ),
    "fit and suspect_labels": partial(diagnose, lambda fit: fit.suspect_labels()),
    "fit and rows_to_label": partial(diagnose, lambda fit: fit.rows_to_label()),
    "fit and novelty_": partial(diagnose, lambda fit: fit.novelty_),
    "fit and with_labels": partial(diagnose, lambda fit: fit.with_labels([7], [0])),
    "knn_cover, 30,000 x 100": neighbours,
    "radius_cover, 50,000 x 2": balls,
    "connecting_radius, 20,000 moons": partial(on_moons, lambda X, c, y: jr.connecting_radius(X)),
    "spaced_centres": partial(on_moons, lambda X, c, y: jr.spaced_centres(X, 0.05)),
    "merge_atoms": partial(on_moons, lambda X, c, y: jr.merge_atoms(c, y)),
    "region_cover": partial(on_moons, lambda X, c, y: jr.region_cover(kneighbors_graph(X, 10))),
    "density_cover, 200 x 200": lambda: Case(lambda: jr.density_cover(bump, [(-1, 1)] * 2, 200)),
    "region_information, 50,000 x 10": partial(information, jr.region_information),
    "average_information": partial(information, jr.average_information),
    "max_information": partial(information, jr.max_information),
    "fisher_information, 100,000 x 20": fisher,
    "free_energy, 1,000,000 x 10": partial(candidate_objective, "free_energy"),
    "e_step": partial(candidate_objective, "e_step"),
    "candidate_log_likelihood": partial(candidate_objective, "candidate_log_likelihood"),
    "solve, 20,000 moons": solving,
    "solve, expected": partial(solving, constraint="expected"),
    "solve, likelihood": partial(solving, constraint="likelihood"),
    "solve, gradient in b": partial(on_moons, lambda X, c, y: SLOPE(0.05, c, y)),
    "solve, minimax, 2,000 moons": partial(solving, 2000, criterion="minimax"),
    "minimize_on_simplices, 200 moons": partial(on_moons, custom, 200),
    "propagate, 20,000 moons": partial(on_moons, lambda X, c, y: jr.propagate(c, y)),
    "sharpen": partial(on_moons, lambda X, c, y: jr.sharpen(c, X, y, [0.5, 0.5])),
    "classify": partial(on_moons, lambda X, c, y: jr.classify(c, y)),
    "cross_validate_sweep, 3 x 3, 2,000 moons": partial(
        on_moons, lambda X, c, y: jr.cross_validate_sweep(c, y, b=[0, 0.1, 0.2], k=[6, 8, 10]), 2000
    ),
    "solve_continuum, line": lambda: Case(partial(jr.solve_continuum, bump, LINE, [-1, 1], [0, 1])),
    "solve_continuum, 100 x 100": lambda: Case(
        partial(jr.solve_continuum, bump, (LINE, LINE), np.eye(2) / 2, [0, 1], radius=0.1)
    ),
    "fit_maxent, 200 x 50": partial(candidates, jr.fit_maxent, 200),
    "fit_maxent, 50,000 x 50": partial(candidates, jr.fit_maxent, 50_000),
    "fit_maxent, 5,000 x 768, 100 classes": partial(candidates, jr.fit_maxent, 5000, 768, 100),
    "PartialLabelClassifier, linear, 5,000 x 50": partial(
        candidates, jr.PartialLabelClassifier(model="linear").fit, 5000
    ),
    "PartialLabelClassifier, 5,000 x 50": partial(
        candidates, jr.PartialLabelClassifier().fit, 5000
    ),
    "PartialLabelClassifier, 1 query": partial(predict_from_candidates, 1),
    "PartialLabelClassifier, 100,000 queries": partial(predict_from_candidates, 100_000),
    "fit_em, 1,000 steps of a network": train_network,
}
