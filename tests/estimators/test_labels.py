import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from sklearn.exceptions import DataConversionWarning

from jinforeg.estimators.labels import encode_labels

SETS = np.array([[1, 0, 0], [0, 1, 1], [0, 0, 0], [1, 1, 1], [1, 0, 1]])
SETS_EVIDENCE = [[1, 0, 0], [0, 0.5, 0.5], [0, 0, 0], [0, 0, 0], [0.5, 0, 0.5]]


@pytest.mark.parametrize("marker", [None, np.nan, pd.NA, "", -1, "-1"])
@pytest.mark.parametrize("container", [list, np.array, pd.Series, pd.Categorical])
def test_every_marker_among_strings_means_unlabelled(marker, container):
    classes, evidence = encode_labels(container(["b", marker, "a"]), 3)
    assert classes.tolist() == ["a", "b"]
    assert evidence.tolist() == [[0, 1], [0, 0], [1, 0]]


@pytest.mark.parametrize(
    "y",
    [
        [7, -1, 3],
        [7, None, 3],
        np.array([7, np.nan, 3]),
        pd.Series([7, pd.NA, 3], dtype="Int64", index=[5, 1, 9]),
        pd.Categorical([7, None, 3]),
    ],
)
def test_class_ids_are_kept(y):
    classes, evidence = encode_labels(y, 3)
    assert classes.tolist() == [3, 7]
    assert evidence.tolist() == [[0, 1], [0, 0], [1, 0]]


@pytest.mark.parametrize(
    "y",
    [
        SETS,
        SETS.tolist(),
        SETS.astype(bool),
        3 * SETS,
        scipy.sparse.csr_matrix(SETS),
        pd.DataFrame(SETS)[[2, 0, 1]],
        [{0}, {1, 2}, set(), {0, 1, 2}, {0, 2}],
        [0, [1, 2], None, (0, 1, 2), np.array([0, 2])],
        pd.Series([{0: 2}, {1: 4, 2: 4}, {}, -1, frozenset({0, 2})]),
    ],
)
def test_every_form_of_candidate_sets_agrees(y):
    classes, evidence = encode_labels(y, 5)
    assert classes.tolist() == [0, 1, 2]
    np.testing.assert_allclose(evidence, SETS_EVIDENCE)


def test_a_column_is_a_label_vector():
    with pytest.warns(DataConversionWarning):
        assert encode_labels(np.array([[7], [3]]), 2)[0].tolist() == [3, 7]
    assert encode_labels(pd.DataFrame({"y": ["b", "a"]}), 2)[0].tolist() == ["a", "b"]


def test_classes_keeps_unused_columns_and_names_a_matrix():
    classes, evidence = encode_labels(["c", "a"], 2, classes=["c", "b", "a"])
    assert (classes.tolist(), evidence.tolist()) == (["a", "b", "c"], [[0, 0, 1], [1, 0, 0]])
    classes, evidence = encode_labels([[3, 1], [0, 1]], 2, classes=["z", "a"])
    assert (classes.tolist(), evidence.tolist()) == (["a", "z"], [[0.25, 0.75], [1, 0]])


def test_another_marker_frees_minus_one():
    assert encode_labels([-1, 1, 0], 3, unlabelled=0)[0].tolist() == [-1, 1]
    assert encode_labels([-1, 1], 2, unlabelled=None)[0].tolist() == [-1, 1]


@pytest.mark.parametrize(
    ("y", "options", "message"),
    [
        ([-1, 1, 1], {}, "-1 means unlabelled.*another marker"),
        ([-1, 1, 1], {"classes": [-1, 1]}, "-1 means unlabelled"),
        ([-1, -1, -1], {}, "no labels"),
        ([None, None, None], {"classes": [0, 1]}, "no labels"),
        ([{0, 1}] * 3, {}, "no labels"),
        (np.zeros((3, 2)), {}, "no labels"),
        (["a", "a", "a"], {}, "one class"),
        ([0, 1], {}, "Lengths differ"),
        (np.eye(2, 3), {}, "transposed"),
        ([[1, 0], [1, -1], [0, 1]], {}, r"negative.*\(1\)"),
        ([{0: 1}, {0: 1, 1: -2}, 1], {}, r"negative.*\(1\)"),
        ([0, 0.5, 1], {}, r"continuous.*\(1\)"),
        ([None, 0.5, 1], {}, r"continuous.*\(1\)"),
        ([0, 1, np.inf], {}, r"infinite.*\(2\)"),
        ([0, "a", 1], {}, "mixes"),
        ([0, 1, 2], {"classes": [0, 1]}, r"not in classes.*\(2\)"),
        (np.eye(3), {"classes": [0, 1]}, "3 columns"),
        (None, {}, "y is None"),
    ],
)
def test_errors_name_the_cause(y, options, message):
    with pytest.raises(ValueError, match=message):
        encode_labels(y, 3, **options)


def test_too_many_classes_are_refused_before_the_matrix_is_made():
    with pytest.raises(ValueError, match="100000 classes, past the limit"):
        encode_labels(np.arange(100_000), 100_000)
