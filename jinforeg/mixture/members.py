"""A weighted mixture of linear models, each on its own view of the features."""

import dataclasses
from typing import Any, NamedTuple, Self

import numpy as np

from jinforeg.features.maps import WIDE_COLUMNS, FeatureMap, Kernel
from jinforeg.features.rows import Features, row_blocks, squared_norms
from jinforeg.numerics import dense
from jinforeg.progress import progress_bar

# The name of the standardised view, which every mixture has.
LINEAR = "linear"
# A query is far once it lies this many times further out than any training row.
FAR_RATIO = 3.0


class Member(NamedTuple):
    """One fitted model. Gaussians have no `l2`."""

    view: str
    l2: float | None
    weight: float = 1.0
    model: Any = None  # a `LinearModel`, once it is fitted

    @property
    def name(self) -> str:
        return f"{'gaussian' if self.l2 is None else 'maxent'}_{self.view}"


class Mixture(NamedTuple):
    """`p(y|x) = sum_m weight_m p_m(y | view_m(x))`, fading to `class_prior` far from the data."""

    members: list[Member]
    views: dict[str, FeatureMap]
    squared_reach: float
    class_prior: np.ndarray

    @classmethod
    def of(
        cls, members: list[Member], views: dict[str, Any], X: Features, class_prior: np.ndarray
    ) -> Self:
        """The mixture of members trained on `X`, with only the views that it needs."""
        used, merged = {LINEAR: views[LINEAR]}, []
        for member in members:
            view, model = views[member.view], member.model
            if isinstance(view, Kernel):  # One product at prediction instead of two.
                model = model._replace(weights=view.projection @ model.weights)
                view = dataclasses.replace(view, projection=None)
            used[member.view] = view
            merged.append(member._replace(model=model))
        reach = max(squared_norms(views[LINEAR](X[rows])).max() for rows in row_blocks(X))
        return cls(merged, used, reach, class_prior)

    def proba(self, X: Features) -> np.ndarray:
        """Class probabilities for the rows of `X`."""
        result = np.empty((X.shape[0], len(self.class_prior)))
        with progress_bar(len(result), "Predicting") as bar:
            for rows in row_blocks(X):
                result[rows] = self._block_proba(X[rows])
                bar.update(len(result[rows]))
        return result

    def _block_proba(self, X: Features) -> np.ndarray:
        X = dense(X) if X.shape[1] <= WIDE_COLUMNS else X
        features = {name: view(X) for name, view in self.views.items()}
        p = sum(m.weight * m.model.proba(features[m.view]) for m in self.members)
        limit = FAR_RATIO**2 * self.squared_reach or 1.0
        trust = limit / np.maximum(squared_norms(features[LINEAR]), limit)[:, None]
        return trust * p + (1 - trust) * self.class_prior
