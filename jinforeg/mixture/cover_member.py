"""The cover as a member of the mixture: `classify` on points, in few and stoppable programs."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jinforeg.covers.sparse import PackedRows, pack_rows
from jinforeg.devices import pad_rows, with_spare_classes
from jinforeg.few_labels.classify import Classification, classify_points
from jinforeg.few_labels.links import Links
from jinforeg.loops import in_jax, stacked
from jinforeg.mixture.folds import Labels
from jinforeg.numerics import namespace, segment_sums
from jinforeg.programs import compiled, in_background, stoppable
from jinforeg.threads import one_blas_thread

# On a CPU a small fit takes far less time than its compilation, so small ones share these sizes.
POINT_SIZES, CLASS_SIZES = (256, 1024, 2048, 4096, 8192), (2, 4, 10, 20)
# Past this many points times classes, a run lasts long enough for Ctrl-C to matter.
LONG_RUN = 1_000_000


def run_cover(links: Links, labels: Labels, weight: Any, prior: Any) -> tuple[Classification, Any]:
    """The cover's answer from labels with this `weight`, and its conductance."""
    n_classes, n_points = labels.evidence.shape[1], len(links.mass)
    votes = segment_sums(weight[:, None] * labels.evidence, labels.point, n_points)
    if in_jax(votes):
        result, conductance = _classified(links, *jax.tree.map(with_spare_classes, (votes, prior)))
    else:
        result, conductance = _from_host(links, votes, prior)
    probs, prior = result.probs[:, :n_classes], result.class_prior[:n_classes]
    return result._replace(probs=probs, class_prior=prior), conductance


def cover_folds(links: Links, labels: Labels, hidden: Any, prior: Any) -> tuple[Any, Any]:
    """The cover's probabilities for each hidden row, and whether other labels reach it."""
    xp = namespace(labels.weight)

    def fold(hidden: Any) -> Any:
        result = run_cover(links, labels, labels.weight * ~hidden, prior)[0]
        at_labels = result.probs[labels.point], result.reached[labels.point]
        return hidden[:, None] * xp.column_stack(at_labels)

    if not len(hidden):
        return 0 * labels.evidence, labels.fold >= 0
    both = stacked(fold, hidden).sum(axis=0)
    return both[:, :-1], both[:, -1] > 0


def shared_size(links: Links) -> Links:
    """Host `links`, padded to the next of `POINT_SIZES` if there is one."""
    size = next((size for size in POINT_SIZES if size >= len(links.mass)), None)
    if size is None or not links.centred:
        return links
    members, weight, region_weight = _resized(
        links.members, size, links.weight, links.region_weight
    )
    holders, holder_weight = _resized(links.holders, size, links.holder_weight)
    degrees = (pad_rows(degree, size, 1) for degree in (links.degree, links.own_degree))
    component = np.append(links.component, np.arange(len(links.mass), size, dtype=np.int32))
    per_point = *degrees, pad_rows(links.closeness, size), pad_rows(links.mass, size), component
    return Links(members, holders, weight, holder_weight, region_weight, *per_point, True)  # type: ignore[call-arg, arg-type]


def _resized(rows: PackedRows, size: int, *values: Any) -> tuple:
    """The same entries in `size` rows, in a layout that depends on little but their number."""
    line, position = np.nonzero(np.any(values, axis=0).T)
    row = rows.per_line(np.arange(rows.n_rows))[line]
    order = np.argsort(row, kind="stable")
    start = np.searchsorted(row[order], np.arange(rows.n_rows + 1))
    entries = position[order], line[order]
    resized, slot = pack_rows(start, rows.index[entries], size, roomy=True)
    empty = np.zeros((len(values), resized.index.size), values[0].dtype)
    empty[:, slot] = [value[entries] for value in values]
    return resized, *empty.reshape(-1, *resized.index.shape)


def _classified(links: Links, votes: jax.Array, prior: Any) -> tuple[Classification, jax.Array]:
    result = classify_points(links, votes, prior)
    return result, links.conductance(result.probs)


def _from_host(links: Links, votes: np.ndarray, prior: Any) -> Any:
    def run(ticket: Any) -> Any:
        arguments = _arguments(links, ticket, votes, prior)
        return jax.device_get(compiled(_classified, *arguments)(*arguments))

    return stoppable(run) if votes.size > LONG_RUN else run(None)


def _arguments(links: Links, ticket: Any, votes: np.ndarray, prior: Any) -> tuple:
    if len(links.mass) <= POINT_SIZES[-1]:
        n_classes = votes.shape[1]
        spare = next((size for size in CLASS_SIZES if size >= n_classes), n_classes) - n_classes
        votes, prior = (
            np.pad(votes, ((0, 0), (0, spare))),
            prior if prior is None else np.pad(prior, (0, spare)),
        )
    return dataclasses.replace(links, ticket=ticket), votes, prior


@contextlib.contextmanager
def compiling_meanwhile(links: Links, n_classes: int, has_prior: bool) -> Iterator[None]:
    """Compile the host's run of the cover in a thread, beside the work in the block."""
    if in_jax(links):
        yield
        return
    votes = np.zeros((len(links.mass), n_classes), links.mass.dtype)
    ticket = np.int32(0) if votes.size > LONG_RUN else None
    arguments = _arguments(links, ticket, votes, votes[0] if has_prior else None)
    program = compiled(_classified, *arguments)
    with in_background(lambda: program.lower(*arguments).compile()), one_blas_thread():  # type: ignore[attr-defined]
        yield
