"""Today's tools, at the settings where they do best. Each imports its library when it is called."""

from collections.abc import Callable
from typing import Any

import numpy as np

Classifier = Callable[[np.ndarray], np.ndarray]


def label_spreading(k: int = 10) -> Any:
    """scikit-learn's `LabelSpreading`, run to convergence. Its neighbours include the row."""
    from sklearn.semi_supervised import LabelSpreading

    return LabelSpreading("knn", n_neighbors=k + 1, alpha=0.99, max_iter=10_000, n_jobs=-1)


def exact_weights(X: np.ndarray, k: int = 10) -> Any:
    """graphlearning's weight matrix, on exact neighbours."""
    import graphlearning
    from sklearn.neighbors import NearestNeighbors

    distances, indices = NearestNeighbors().fit(X).kneighbors(X, k + 1)
    return graphlearning.weightmatrix.knn(None, k, knn_data=(indices, distances))


def on_graph(method: str, weights: Any, **options: Any) -> Classifier:
    """One of graphlearning's methods, as a map from a label vector to classes."""
    import graphlearning

    model = getattr(graphlearning.ssl, method)(weights, **options)
    return lambda y: model.fit_predict(np.flatnonzero(y >= 0), y[y >= 0])


def poisson_from_features(X: np.ndarray, y: np.ndarray, k: int = 10) -> np.ndarray:
    """graphlearning end to end: its own approximate neighbours, then Poisson learning."""
    import graphlearning

    return on_graph("poisson", graphlearning.weightmatrix.knn(X, k))(y)
