"""Candidate sets made from true labels, as in section 5 of Jin and Ghahramani (2002)."""

from collections.abc import Callable

import numpy as np
from sklearn.model_selection import KFold
from sklearn.naive_bayes import GaussianNB


def random_distractors(y: np.ndarray, n_extra: int, rng: np.random.Generator) -> np.ndarray:
    """Each true label and `n_extra` other classes drawn at random, as a multi-hot matrix."""
    draws = rng.random((len(y), y.max() + 1))
    draws[np.arange(len(y)), y] = -1
    return draws <= np.sort(draws, axis=1)[:, [n_extra]]


def naive_bayes_distractor(X: np.ndarray, y: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Each true label and naive Bayes's prediction where that is wrong, else a random class."""
    guess = GaussianNB().fit(X, y).predict(X)
    one_hot = np.eye(y.max() + 1, dtype=bool)
    mistaken = one_hot[y] | one_hot[guess]
    return np.where((guess != y)[:, None], mistaken, random_distractors(y, 1, rng))


def guided_prior(
    sets: np.ndarray, y: np.ndarray, reliability: float, rng: np.random.Generator
) -> np.ndarray:
    """Double one candidate's weight: the true one with probability `reliability`, else another."""
    draws = rng.random(sets.shape) * sets
    draws[np.arange(len(y)), y] = np.where(rng.random(len(y)) < reliability, 2, 0)
    return sets + np.eye(sets.shape[1])[draws.argmax(axis=1)]


def ten_fold_accuracy(
    make: Callable, X: np.ndarray, given: np.ndarray, y: np.ndarray, seed: int = 0
) -> float:
    """Percent of true labels `y` predicted by `make()` fitted on the other folds of `given`."""
    right = 0
    for train, test in KFold(10, shuffle=True, random_state=seed).split(X):
        right += np.sum(make().fit(X[train], given[train]).predict(X[test]) == y[test])
    return 100 * right / len(y)
