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


def supervised(name: str) -> Callable[[Any, np.ndarray], np.ndarray]:
    """What a user tries first: a model of the labelled rows, on one-hot, imputed z-scores.

    Arrays are taken for embeddings, and only centred and given one common scale.
    """
    from sklearn.compose import make_column_selector, make_column_transformer
    from sklearn.ensemble import RandomForestClassifier
    from sklearn.impute import SimpleImputer
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder, StandardScaler
    from sklearn.svm import SVC

    make = {
        "logistic": lambda: LogisticRegression(max_iter=1000),
        "forest": lambda: RandomForestClassifier(random_state=0),
        "svm": SVC,
    }[name]
    numbers = make_pipeline(SimpleImputer(strategy="median"), StandardScaler())
    encoder = make_column_transformer(
        (numbers, make_column_selector(dtype_include="number")),
        remainder=OneHotEncoder(sparse_output=False),
    )

    def fit(X: Any, y: np.ndarray) -> np.ndarray:
        X = (
            (X - X.mean(axis=0)) / X.var(axis=0).mean() ** 0.5
            if isinstance(X, np.ndarray)
            else encoder.fit_transform(X)
        )
        return make().fit(X[y >= 0], y[y >= 0]).predict(X)

    return fit
