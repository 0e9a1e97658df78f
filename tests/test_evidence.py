import jax
import numpy as np
import pytest
import scipy.sparse

from jinforeg.evidence import as_evidence, has_evidence

VOTES = np.array([[2, 0, 0], [1, 3, 0], [0, 0, 0], [5, 5, 5]])


@pytest.mark.parametrize("y", [VOTES, VOTES / 7, VOTES.tolist(), scipy.sparse.csr_array(VOTES)])
def test_rows_become_shares_and_equal_rows_say_nothing(y):
    evidence = as_evidence(y)
    np.testing.assert_allclose(evidence, [[1, 0, 0], [0.25, 0.75, 0], [0, 0, 0], [0, 0, 0]])
    assert has_evidence(evidence).tolist() == [True, True, False, False]


@pytest.mark.parametrize("y", [[1, -1, 0], [[1], [-1], [0]], [1.0, np.nan, 0.0]])
def test_label_vectors_agree_eagerly_and_under_jit(y):
    expected = [[0, 1, 0], [0, 0, 0], [1, 0, 0]]
    assert as_evidence(y, 3).tolist() == expected
    assert jax.jit(lambda y: as_evidence(y, 3))(np.array(y)).tolist() == expected


def test_a_bad_traced_row_is_nan_and_spoils_no_other():
    evidence = jax.jit(as_evidence)(np.array([[1.0, -1.0], [1.0, 3.0]]))
    np.testing.assert_allclose(evidence, [[np.nan, np.nan], [0.25, 0.75]])
    with pytest.raises(ValueError, match="static n_classes"):
        jax.jit(as_evidence)(np.array([0, 1]))


@pytest.mark.parametrize(
    ("y", "options", "message"),
    [
        ([[1, 0], [1, -1]], {}, r"negative.*\(1\)"),
        (VOTES.T, {"n_rows": 4}, "transposed"),
        ([0, 1], {"n_rows": 3}, "Lengths differ"),
        ([0, 0.5], {}, "not a class index"),
        ([0, 3], {"n_classes": 3}, "not below"),
        ([-1, -1], {}, "no labels"),
        ([-1, 1], {}, "-1 means unlabelled"),
        (["a", "b"], {}, "estimators take class names"),
    ],
)
def test_errors_name_the_cause(y, options, message):
    with pytest.raises(ValueError, match=message):
        as_evidence(y, **options)
