import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from sklearn.exceptions import DataConversionWarning

import jinforeg as jr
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


def hidden_by(marker, labels, known):
    return [name if shown else marker for name, shown in zip(labels, known, strict=True)]


FORMS = [
    *(lambda y, known, t=t: np.where(known, y.astype(t), np.array(-1).astype(t)) for t in "BHILbq"),
    lambda y, known: np.where(known, y, 255).tolist(),
    lambda y, known: pd.Series(np.where(known, y, 65535), dtype="UInt16"),
    lambda y, known: np.where(known, y, -100),
    lambda y, known: np.ma.array(y.astype("uint8"), mask=~known),
    lambda y, known: np.ma.array(y.astype(str), mask=~known),
    lambda y, known: np.ma.array(np.eye(3)[y], mask=np.tile(~known[:, None], 3)),
    lambda y, known: pl.Series(hidden_by(None, y.tolist(), known)),
    lambda y, known: pl.Series(hidden_by([], y[:, None].tolist(), known)),
    lambda y, known: np.array(hidden_by(b"", y.astype("S1"), known)),
    lambda y, known: np.array(hidden_by(b"NA", y.astype("S1"), known)),
    lambda y, known: scipy.sparse.csr_array(np.eye(3)[y] * known[:, None]),
    *(
        lambda y, known, marker=marker, box=box: box(
            hidden_by(marker, y.astype(str).tolist(), known)
        )
        for marker in ["NA", "None", "?", "nan", "null", "N/A", " ", "-", "-1.0", "unknown", pd.NaT]
        for box in (list, np.array, pd.Series)
    ),
]


@given(st.integers(0, 999))
def test_every_form_of_the_same_labels_gives_the_same_evidence_or_an_error(seed):
    rng = np.random.default_rng(seed)
    y = np.append([0, 1, 2], rng.integers(3, size=9))
    known, refused = np.append([True] * 3 + [False], rng.random(8) < 0.5), 0
    for form in FORMS:
        try:
            evidence = encode_labels(form(y, known), 12)[1]
        except ValueError as error:
            assert "may be a class" in str(error)
            refused += 1
        else:
            np.testing.assert_array_equal(evidence, np.eye(3)[y] * known[:, None])
    assert 0 < refused < len(FORMS) - 15


@given(st.integers(0, 999), st.integers(2, 4))
def test_candidate_lists_of_one_length_are_never_read_as_counts(seed, size):
    lists = np.random.default_rng(seed).random((30, 6)).argsort(axis=1)[:, :size]
    for form in lists, lists.astype(float), list(map(tuple, lists)), pd.DataFrame(lists):
        with pytest.raises(ValueError, match=r"candidate classes.*counts"):
            encode_labels(form, 30)
        with pytest.raises(ValueError, match="set for each row"):
            encode_labels(form, 30, classes=range(6))
    with pytest.raises(ValueError, match=r"candidate classes.*counts"):
        jr.as_evidence(lists)
    np.testing.assert_allclose(jr.as_evidence(lists, size), lists / lists.sum(axis=1)[:, None])


@pytest.mark.parametrize("y", [np.uint8([1, 255, 2]), ["1", "None", "2"]])
def test_either_reading_of_a_doubtful_name_can_be_chosen(y):
    assert encode_labels(y, 3, unlabelled=y[1])[1].tolist() == [[1, 0], [0, 0], [0, 1]]
    assert encode_labels(y, 3, unlabelled=[y[1], "?"])[1].shape == (3, 2)
    for options in {"unlabelled": None}, {"classes": y}:
        assert encode_labels(y, 3, **options)[0].tolist() == [y[0], y[2], y[1]]


def test_the_functions_read_masks_and_refuse_wrapped_markers():
    masked = np.ma.array([1, 0, 0], mask=[0, 1, 0])
    assert jr.as_evidence(masked).tolist() == [[0, 1], [0, 0], [1, 0]]
    with pytest.raises(ValueError, match="unsigned"):
        jr.as_evidence(np.uint8([0, 1, 255]))
