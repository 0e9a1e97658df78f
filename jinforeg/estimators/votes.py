"""Tables of votes, as `Votes`."""

import dataclasses
from collections.abc import Collection, Hashable, Mapping
from typing import Any, Literal

import narwhals as nw
import numpy as np

from jinforeg.candidates.votes import Names, Votes, in_lines
from jinforeg.checks import check_choice, refuse_rows
from jinforeg.estimators.labels import class_codes
from jinforeg.evidence import UNLABELLED
from jinforeg.missing import factorised, is_gap, unique_inverse

LONG_COLUMNS = ("task", "worker", "label")
# Integer tasks are positions unless most positions below the largest would be empty.
MAX_ROWS_PER_VOTE = 100


def read_votes(
    table: Any,
    *,
    gold: Mapping | None = None,
    task_is: Literal["position", "index"] | None = None,
    classes: Collection | None = None,
    unlabelled: Hashable = UNLABELLED,
) -> Votes:
    """Votes for `fit_annotators`, or for use as the `y` of either classifier.

    Args:
        table: A long frame with the columns `task`, `worker` and `label`, or a wide table with a
            row for each task, a column for each annotator, and gaps for no answer.
        gold: Labels known to be true, as a mapping or a pandas series from tasks to classes.
        task_is: Whether a task is a row's position, or its label in the index of `X`. It is needed
            only where both readings fit and differ.
        classes: All the classes, if some have no vote.
        unlabelled: The marker for no answer, besides `None`, NaN and `""`.

    Returns:
        The votes, with their `tasks`, `workers` and `classes`.

    >>> votes = read_votes({"task": [0, 0, 2], "worker": ["ann", "bo", "bo"], "label": [7, 3, 3]})
    >>> votes.tasks.tolist(), votes.workers.tolist(), votes.classes.tolist()
    ([0, 1, 2], ['ann', 'bo'], [3, 7])
    """
    check_choice("task_is", task_is, Literal["position", "index", None])
    gold_tasks, gold_labels = (
        (list(part) for part in zip(*gold.items(), strict=True))
        if gold is not None and len(gold)
        else ([], [])
    )
    columns = _columns(table)
    if is_long(table):
        named, worker, label = (columns[name] for name in LONG_COLUMNS)
        tasks, task = _coded(_joined(named, gold_tasks), "task")
        if tasks.dtype.kind in "iu" and 0 <= tasks[0] <= tasks[-1] < MAX_ROWS_PER_VOTE * len(task):
            tasks, task = np.arange(tasks[-1] + 1), tasks[task]
        (workers, worker), task, gold_task = _coded(worker, "worker"), *np.split(task, [len(named)])
    else:
        label, workers = (
            np.concatenate(list(columns.values()), dtype=object),
            np.array(list(columns)),
        )
        tasks = np.asarray(
            table.index if hasattr(table, "iloc") else range(len(label) // len(workers))
        )
        worker, task = np.divmod(np.arange(len(label)), len(tasks))
        gold_task = _places(np.array(gold_tasks), tasks)
        refuse_rows(gold_task < 0, "The gold task is not in the table")
        _refuse_unnamed_long(columns)

    found, code = class_codes(_joined(label, gold_labels), classes, unlabelled)
    code, gold_label = np.split(code, [len(label)])
    given, known = code >= 0, gold_label >= 0
    answers, answer = unique_inverse((worker * len(found) + code)[given])
    arrays = (
        *in_lines(task[given], answer, len(answers)),
        *np.divmod(answers, len(found)),
        gold_task[known],
        gold_label[known],
    )
    names = Names(tasks, workers, found, task_is or ("either" if is_long(table) else "row"))
    shape = len(tasks), len(workers), len(found)
    return Votes(*(array.astype(np.int32, copy=False) for array in arrays), shape, names)  # type: ignore[call-arg, arg-type]


def is_long(table: Any) -> bool:
    """Whether `table` has a line for each vote."""
    header = table if isinstance(table, Mapping) else getattr(table, "columns", ())
    return set(LONG_COLUMNS) <= set(header)


def on_rows(votes: Votes, X: Any, n_rows: int) -> Votes:
    """`votes` with the rows of `X` as its tasks."""
    tasks, kind = votes.tasks, votes.names.task_is
    used = np.unique(np.append(votes.task, votes.gold_task))
    readings = {}
    if kind != "position" and hasattr(X, "iloc") and X.index.is_unique:
        readings["index"] = X.index.get_indexer(tasks)
    if kind == "row" and len(tasks) == n_rows:
        readings["position"] = np.arange(n_rows)
    elif kind in ("position", "either") and tasks.dtype.kind in "iu":
        readings["position"] = np.where(tasks < n_rows, tasks, -1)
    valid = [row for row in readings.values() if (row[used] >= 0).all()]
    if not valid:
        raise ValueError(
            f"The {len(used)} tasks of the votes, such as {tasks[used[-1]]!r}, are neither all "
            f"positions among the {n_rows} rows of X nor all labels in its index."
        )
    # A wide table without an index of its own goes by position.
    unindexed = kind == "row" and np.array_equal(tasks, np.arange(len(tasks)))
    if (kind == "either" or unindexed) and (valid[0][used] != valid[-1][used]).any():
        raise ValueError(
            "The tasks may be positions of rows or labels in the index of X, and those differ. "
            'Pass task_is="position" or task_is="index" to read_votes.'
        )
    row = valid[0].astype(np.int32)
    moved = {"task": row[votes.task], "gold_task": row[votes.gold_task]}
    names = dataclasses.replace(votes.names, tasks=np.arange(n_rows), task_is="position")
    return dataclasses.replace(votes, **moved, shape=(n_rows, *votes.shape[1:]), names=names)


def _columns(table: Any) -> dict[Any, np.ndarray]:
    if nw.dependencies.is_into_dataframe(table):
        table = {name: table[name] for name in table.columns}
    elif not isinstance(table, Mapping):
        table = np.ma.filled(table.astype(object), np.nan) if np.ma.isMaskedArray(table) else table
        array = table if isinstance(table, np.ndarray) else np.array(table, object)
        if array.ndim != 2:
            raise ValueError(
                "Votes must be a frame with the columns task, worker and label, or a table with a "
                "column for each annotator. For anonymous lists of votes, use evidence_from_votes."
            )
        table = dict(enumerate(array.T))
    return {
        name: np.array(c, object) if isinstance(c, list) else np.asarray(c)
        for name, c in table.items()
    }


def _refuse_unnamed_long(columns: dict[Any, np.ndarray]) -> None:
    """Annotators share their classes, but ids have far more values than labels do."""
    if len(columns) == 3:
        values = [
            {value for value in column.tolist() if not is_gap(value)} for column in columns.values()
        ]
        sizes = sorted(map(len, values))
        complete = not any(
            is_gap(value) for column in columns.values() for value in column.tolist()
        )
        if (complete and sizes[-1] > 3 * sizes[0] > 3) or len(set(LONG_COLUMNS) & set(columns)) > 1:
            raise ValueError(
                f"The columns {list(columns)} may be three annotators, or a line for each vote. "
                "For votes, name them task, worker and label; for annotators, add an empty column."
            )


def _joined(values: np.ndarray, more: list) -> np.ndarray:
    return np.concatenate([values.astype(object), np.array(more, object)]) if more else values


def _coded(values: np.ndarray, name: str) -> tuple[np.ndarray, np.ndarray]:
    """The sorted distinct values, and the place of each among them."""
    if values.dtype.kind in "iu":
        return unique_inverse(values)
    distinct, code = factorised(values)
    refuse_rows(np.array([is_gap(value) for value in distinct])[code], f"The {name} is missing")
    if all(isinstance(value, float) and value.is_integer() for value in distinct):
        distinct = list(map(int, distinct))
    names, place = np.unique(distinct, return_inverse=True)
    return names, place[code]


def _places(values: np.ndarray, among: np.ndarray) -> np.ndarray:
    place = {name: index for index, name in enumerate(among.tolist())} if len(values) else {}
    return np.array([place.get(value, -1) for value in values.tolist()], int)
