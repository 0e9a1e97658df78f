"""`InfoRegClassifier`'s fit as pure functions: the cover, mixed with models of the features.

They run in NumPy around the cover's compiled steps on a CPU, and as one program on an accelerator.
"""

from typing import Any, NamedTuple

from jinforeg.few_labels.classify import Classification
from jinforeg.loops import over_blocks, repeat, where_needed
from jinforeg.mixture.cover_member import cover_folds, run_cover
from jinforeg.mixture.folds import Labels
from jinforeg.mixture.members import Fitted, mixed_proba
from jinforeg.mixture.scene import Scene
from jinforeg.mixture.stacking import Outsider, fit_stack, hidden_probs
from jinforeg.mixture.training import Trainer
from jinforeg.numerics import matmul, namespace, normalised, ratio
from jinforeg.settings import TUNED

BALANCING_STEPS = 30


class Plan(NamedTuple):
    """What is known of a fit on the host, and fixes its program."""

    ambiguous: bool  # some evidence is not a single label
    true_distances: bool  # the features share a unit, so a gap in the cover is one in the data


class Result(NamedTuple):
    """A fit on the points of a scene, before any point's own evidence counts."""

    probs: Any  # (points, K)
    cover: Classification
    fitted: dict[str, Fitted]
    cover_weight: Any
    multiplier: Any  # (K,): what brings the mixture to a given class prior
    reached: Any  # (points,): connected to evidence, or placed by the features
    hidden_probs: Any  # as in `Stack`, or `None` for a cover alone
    held_out: Any  # whether the cover's part of `hidden_probs` is from folds
    converged: Any


def fit_scene(scene: Scene, labels: Labels, class_prior: Any, plan: Plan) -> Result:
    """Mix the cover's answer with the members', by how each predicts hidden labels."""
    xp, n_classes = namespace(labels.weight), labels.evidence.shape[1]
    cover, conductance = run_cover(scene.links, labels, labels.weight, class_prior)
    size = len(scene.row)
    cover = cover._replace(probs=cover.probs[:size], reached=cover.reached[:size])
    one, no = xp.ones(n_classes, labels.weight.dtype), xp.asarray(False)
    if not scene.views:
        return Result(cover.probs, cover, {}, one[0], one, cover.reached, None, no, cover.converged)

    odds = 1 / sum(member.prior for member in scene.members)
    if plan.true_distances:
        margin = TUNED.sheet_conductance / (conductance + 1e-6)
        odds += xp.minimum(margin**4, 1 / TUNED.negligible)
    # On sheets, a label among many points hardly moves what its neighbours say of it. So that
    # stands in for the folds, which would take most of the time.
    sparse_labels = (scene.mass > 0).sum() >= TUNED.points_per_label * len(labels.point)
    all_reached = (scene.mass * ~cover.reached).sum() < TUNED.negligible
    held_out = xp.asarray(~((odds >= 1) & sparse_labels & all_reached))
    hidden = labels.hidden()
    probs = where_needed(
        held_out,
        lambda: cover_folds(scene.links, labels, hidden, class_prior)[0],
        cover.probs[labels.point],
    )
    outsider = Outsider(probs, xp.asarray(odds, one.dtype))
    stack = fit_stack(_trainer(scene, labels, class_prior, plan), scene.members, outsider)

    def mixed(rows: Any) -> Any:
        return stack.outsider_weight * cover.probs[rows] + mixed_proba(
            stack.fitted, scene.sources, rows
        )

    probs = over_blocks(mixed, xp.arange(len(cover.probs)))
    reached = cover.reached | ((stack.outsider_weight < 0.5) & _among(scene, cover.reached))
    multiplier = one
    if class_prior is not None:
        multiplier = _balanced(probs[scene.sample], reached[scene.sample], class_prior)
        multiplier **= 1 - stack.outsider_weight  # The cover has held the prior already.
        probs = normalised(probs * multiplier[None, :])
    hidden = normalised(stack.hidden_probs * multiplier[None, :])
    parts = stack.fitted, stack.outsider_weight, multiplier, reached, hidden, held_out
    return Result(probs, cover, *parts, cover.converged & stack.converged)  # type: ignore[call-arg]


def refit_folds(
    scene: Scene, labels: Labels, class_prior: Any, result: Result, plan: Plan
) -> tuple[Any, Any]:
    """The mixture's probabilities for each labelled row while hidden, and if it was reached."""
    probs, reached = cover_folds(scene.links, labels, labels.hidden(every_fold=True), class_prior)
    trainer = _trainer(scene, labels, class_prior, plan)
    probs = result.cover_weight * probs + hidden_probs(trainer, scene.members, result.fitted)
    return normalised(probs * result.multiplier[None, :]), reached | (result.cover_weight < 0.5)


def _trainer(scene: Scene, labels: Labels, class_prior: Any, plan: Plan) -> Trainer:
    options = {"unlabelled": scene.sample, "class_prior": class_prior}
    return Trainer(scene.sources, scene.views, labels, plan.ambiguous, **options)


def _among(scene: Scene, reached: Any) -> Any:
    """Which points lie near enough to the `reached` ones for a model of the features to judge."""
    features, mass = scene.sources["base"], scene.mass
    centre = matmul(normalised(mass * reached), features)
    squared = ((features - centre[None, :]) ** 2).sum(axis=1)
    return (mass > 0) & (squared <= TUNED.far**2 * (squared * reached).max())


def _balanced(probs: Any, counted: Any, class_prior: Any) -> Any:
    """Factors on the classes under which the `counted` rows have the shares `class_prior`."""
    xp, weight = namespace(probs), normalised(counted.astype(probs.dtype))

    def step(_: Any, multiplier: Any) -> Any:
        shares = matmul(weight, normalised(probs * multiplier[None, :]))
        return xp.clip(multiplier * ratio(class_prior, shares), 1e-3, 1e3)

    return repeat(BALANCING_STEPS, step, xp.ones_like(class_prior))
