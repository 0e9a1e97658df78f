"""Annotators' votes, laid out for passes over them. It runs in NumPy or in JAX."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal

import numpy as np
import scipy.sparse

from jinforeg.loops import repeat
from jinforeg.numerics import float_type, namespace, segment_sums, take
from jinforeg.types import pytree

# Wider lines gain nothing. Beside its slots, a line costs a pass as much as this many more.
MAX_WIDTH, LINE_COST = 16, 3


@dataclasses.dataclass(frozen=True, eq=False)
class Names:
    """What the indices of `Votes` stand for."""

    tasks: np.ndarray
    workers: np.ndarray
    classes: np.ndarray
    task_is: Literal["position", "index", "either", "row"]  # "row" is a row of a wide table


@pytree
class Votes:
    """Who gave which label to which task. Build it with `read_votes`.

    An answer is a worker and a label that it gave at least once. Counts are kept per answer, so
    memory follows the votes however many workers and classes there are. A task's votes lie in one
    or more lines of equal width, so that a pass takes one slot of all lines at a time.

    Attributes:
        tasks: The name of each task `(n,)`.
        workers: The sorted names of the annotators `(W,)`.
        classes: The sorted classes `(K,)`.
    """

    task: Any  # per line
    answer: Any  # (width, lines); an empty slot has the index after the last answer
    worker: Any  # per answer
    label: Any  # per answer
    gold_task: Any
    gold_label: Any
    shape: tuple[int, int, int] = dataclasses.field(metadata={"static": True})  # n, W, K
    names: Any = dataclasses.field(metadata={"static": True})

    @property
    def tasks(self) -> np.ndarray:
        return self.names.tasks

    @property
    def workers(self) -> np.ndarray:
        return self.names.workers

    @property
    def classes(self) -> np.ndarray:
        return self.names.classes

    def per_answer(self, term: Callable[[Any], Any], shape: tuple[int, ...] = ()) -> Any:
        """For each answer, the sum over its votes of `term(answer of each line)`."""
        size = len(self.worker) + 1
        return self._over_slots(lambda a: segment_sums(term(a), a, size), (size, *shape))[:-1]

    def per_task(self, term: Callable[[Any], Any]) -> Any:
        """For each task, the sum over its slots of `term(answer of each line)`, `(n, K)`."""
        n_tasks, _, n_classes = self.shape
        return segment_sums(self._over_slots(term, (len(self.task), n_classes)), self.task, n_tasks)

    def tally(self, weight: Any) -> Any:
        """Each task's votes for each class `(n, K)`, given a `weight` for each answer."""
        identity = namespace(self.task).eye(self.shape[2], dtype=float_type())
        table = with_empty(weight[:, None] * take(identity, self.label))
        return self.per_task(lambda answer: take(table, answer))

    def _over_slots(self, term: Callable[[Any], Any], shape: tuple[int, ...]) -> Any:
        zeros = namespace(self.task).zeros(shape, float_type())
        return repeat(len(self.answer), lambda slot, total: total + term(self.answer[slot]), zeros)


def with_empty(per_answer: Any, value: float = 0) -> Any:
    """A table `(answers, columns)`, with a last row of `value` for the empty slots."""
    return namespace(per_answer).pad(per_answer, ((0, 1), (0, 0)), constant_values=value)


def in_lines(task: np.ndarray, answer: np.ndarray, n_answers: int) -> tuple[np.ndarray, np.ndarray]:
    """The `task` and `answer` of `Votes`, from those of each vote."""
    by_task = scipy.sparse.csr_array((answer, (task, np.arange(len(task)))))  # A counting sort.
    lengths = np.diff(by_task.indptr)
    tasks_of_length, widths = np.bincount(lengths), np.arange(1, MAX_WIDTH + 1)
    all_lines = -(-np.arange(len(tasks_of_length)) // widths[:, None]) @ tasks_of_length
    width = widths[(all_lines * (widths + LINE_COST)).argmin()]
    n_lines = -(-lengths // width)
    slots = np.full(width * n_lines.sum(), n_answers, np.int32)
    shift = width * (n_lines.cumsum() - n_lines) - by_task.indptr[:-1]
    slots[shift.repeat(lengths) + np.arange(len(task))] = by_task.data
    return np.arange(len(lengths)).repeat(n_lines), slots.reshape(-1, width).T.copy()
