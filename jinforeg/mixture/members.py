"""A weighted mixture of linear models, each on its own view of the features."""

import dataclasses
from typing import Any, Literal, NamedTuple, Self

from jinforeg.candidates.linear import LinearModel
from jinforeg.features.maps import Projection
from jinforeg.numerics import matmul
from jinforeg.types import pytree

# Tables of features by name, with a row for each point or query.
Sources = dict[str, Any]


@pytree
class View:
    """Maps applied in turn to one table of features."""

    source: str = dataclasses.field(metadata={"static": True})
    steps: tuple = ()

    def __call__(self, sources: Sources, rows: Any = slice(None)) -> Any:
        features = sources[self.source][rows]
        for step in self.steps:
            features = step(features)
        return features

    def then(self, *steps: Any) -> Self:
        return dataclasses.replace(self, steps=self.steps + steps)


class Member(NamedTuple):
    """The recipe of one model."""

    model: Literal["maxent", "gaussian", "diagonal"]
    view: str
    regularisation: float  # the L2 weight, or the shrinkage of a covariance
    prior: float = 1.0  # its weight before any label is hidden, up to a common factor
    sharpness: float = 1.0  # a factor on its logits

    @property
    def name(self) -> str:
        return f"{self.model}_{self.view}"


class Fitted(NamedTuple):
    """A member's model, and its place in the mixture."""

    view: View
    model: LinearModel
    weight: Any
    regularisation: Any

    @classmethod
    def of(cls, view: View, model: LinearModel, weight: Any, regularisation: Any) -> "Fitted":
        """The same, with a last dense projection folded into the model, which saves a product."""
        last = view.steps[-1] if view.steps else None
        if isinstance(last, Projection) and last.columns is None:
            view = dataclasses.replace(view, steps=view.steps[:-1])
            model = model._replace(weights=matmul(last.basis, model.weights))
        return cls(view, model, weight, regularisation)


def mixed_proba(fitted: dict[str, Fitted], sources: Sources, rows: Any = slice(None)) -> Any:
    """`sum_m weight_m p_m(y | view_m(x))` for these rows; zero if there are no members."""
    return sum(m.weight * m.model.proba(m.view(sources, rows)) for m in fitted.values())


def member_weights(fitted: dict[str, Fitted], **others: Any) -> dict[str, float]:
    """The share of each member that has one, largest first."""
    weights = {name: float(member.weight) for name, member in fitted.items()} | others
    used = sorted(
        ((name, float(w)) for name, w in weights.items() if w > 0), key=lambda item: -item[1]
    )
    return {name: weight / sum(w for _, w in used) for name, weight in used}
