"""Evidence from annotators' votes and from class hierarchies: the paper's motivating cases."""

from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Mapping
from graphlib import TopologicalSorter
from itertools import combinations
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from jinforeg.checks import refuse_rows
from jinforeg.estimators.labels import encode_labels, read_labels
from jinforeg.estimators.votes import is_long, read_votes
from jinforeg.evidence import UNLABELLED, as_evidence, has_evidence

# Columns that agree less than this beyond chance are not taken for annotators unasked.
LEAST_KAPPA, MAX_COMPARED = 0.02, 20


def evidence_from_votes(
    votes: Collection,
    *,
    smoothing: float = 0.0,
    classes: ArrayLike | None = None,
    unlabelled: Hashable = UNLABELLED,
) -> tuple[np.ndarray, np.ndarray]:
    """`(1 - smoothing) * shares + smoothing / K` for each row with votes.

    Args:
        votes: Each row's answers: a list per row, a table with one column per annotator and the
            usual markers for no answer, or a frame of `task`, `worker` and `label`, whose rows
            come in the order of `read_votes(votes).tasks`. For counts, pass `{class: count}`
            mappings. All annotators count alike; `read_votes` lets a fit weigh them.
        smoothing: In `[0, 1)`. It lets a model overrule annotators who all missed the truth (Jin
            and Ghahramani, sections 1 and 4).
        classes: All the classes, if some have no vote.
        unlabelled: The marker for no label, besides `None`, NaN and `""`.

    Returns:
        The sorted classes `(K,)` and the evidence `(n, K)`.

    >>> classes, evidence = evidence_from_votes([["a", "a", "b", "a"], ["b"], []])
    >>> classes.tolist(), evidence.tolist()
    (['a', 'b'], [[0.75, 0.25], [0.0, 1.0], [0.0, 0.0]])
    """
    if not 0 <= smoothing < 1:
        raise ValueError(f"smoothing must lie in [0, 1), not {smoothing}.")
    if is_long(votes):
        read = read_votes(votes, classes=classes, unlabelled=unlabelled)  # type: ignore[arg-type]
        counts = read.tally(np.ones(len(read.label)))
        classes, shares = read.classes, as_evidence(counts, len(read.classes))
    else:
        if np.ma.isMaskedArray(votes):
            votes = np.ma.filled(np.ma.array(votes, dtype=object), np.nan)
        rows = list(np.asarray(votes, object) if hasattr(votes, "shape") else votes)
        _refuse_counts(rows, classes)
        rows = [_counted(row) for row in rows]
        classes, shares = encode_labels(rows, len(rows), classes=classes, unlabelled=unlabelled)
    smoothed = (1 - smoothing) * shares + smoothing / shares.shape[1]
    return np.asarray(classes), smoothed * has_evidence(shares)[:, None]


def evidence_from_hierarchy(
    y: Collection,
    children: Mapping[Hashable, Iterable[Hashable]],
    *,
    unlabelled: Hashable = UNLABELLED,
) -> tuple[np.ndarray, np.ndarray]:
    """For each row, the set of leaves below its node (Jin and Ghahramani, section 1).

    Args:
        y: A node, or a set of nodes, for each row.
        children: The nodes directly below each inner node. A node may have several parents.
        unlabelled: The marker for no label, besides `None`, NaN and `""`.

    Returns:
        The sorted leaves `(K,)` and the evidence `(n, K)`.

    >>> tree = {"animal": ["pet", "owl"], "pet": ["cat", "dog"]}
    >>> classes, evidence = evidence_from_hierarchy(["pet", "owl", "animal"], tree)
    >>> classes.tolist(), evidence.tolist()
    (['cat', 'dog', 'owl'], [[0.5, 0.5, 0.0], [0.0, 0.0, 1.0], [0.0, 0.0, 0.0]])
    """
    below = {node: list(nodes) for node, nodes in children.items()}
    leaves: dict[Any, set[Any]] = {}
    for node in TopologicalSorter(below).static_order():
        leaves[node] = set().union(*(leaves[child] for child in below.get(node, []))) or {node}
    nodes, named = read_labels(y, len(y), unlabelled=unlabelled)
    unknown = [node not in leaves for node in nodes]
    refuse_rows(named[:, unknown].any(axis=1), "The label is not a node of the hierarchy")
    classes = sorted(set().union(*leaves.values()))
    holds = np.array([[leaf in leaves.get(node, ()) for leaf in classes] for node in nodes], bool)
    sets = (named > 0) @ holds.reshape(len(nodes), len(classes))
    return np.array(classes), as_evidence(sets)


def _counted(answers: Any) -> Any:
    """A row of answers as a mapping, so that a table of numbers is not read as evidence."""
    is_row = isinstance(answers, Iterable) and not isinstance(answers, str)
    return Counter(answers) if is_row else answers


def _refuse_counts(rows: list[Any], classes: Any) -> None:
    """Annotators tend to agree. Columns of counts or of ids do not, and so give themselves away."""
    try:
        table = np.array(rows, float)
    except (TypeError, ValueError):
        return
    if table.ndim != 2 or min(table.shape) < 2 or not (table >= 0).all():
        return
    if classes is not None and len(classes) != table.shape[1]:
        return
    pairs = combinations(table.T[:MAX_COMPARED], 2)
    # Cohen's kappa, pooled: agreement beyond what the columns' own frequencies give.
    seen, expected = np.mean([_agreement(*pair) for pair in pairs], axis=0)
    # Counts also agree by their zeros, but then a large one leaves little for the others.
    opposed = table.sum(axis=1).var() < table.var(axis=0).sum()
    if expected < 1 and (opposed or seen - expected <= LEAST_KAPPA * (1 - expected)):
        raise ValueError(
            "The columns of votes do not agree as annotators would: they may be counts for each "
            "class, or ids. For counts, pass a {class: count} mapping for each row; for a line per "
            "vote, name the columns task, worker and label; for annotators, use read_votes."
        )


def _agreement(a: np.ndarray, b: np.ndarray) -> tuple[float, float]:
    shuffled = np.searchsorted(np.sort(b), a, "right") - np.searchsorted(np.sort(b), a)
    return np.mean(a == b), shuffled.mean() / len(b)
