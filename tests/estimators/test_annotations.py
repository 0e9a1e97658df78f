import numpy as np
import pandas as pd
import pytest

from jinforeg.estimators.annotations import evidence_from_hierarchy, evidence_from_votes

ANSWERS = np.array([[3, 3, 7, 3], [7, -1, -1, -1], [-1, -1, -1, -1]])
TREE = {"animal": ["pet", "bird"], "pet": ["cat", "finch"], "bird": ["finch", "owl"]}


@pytest.mark.parametrize(
    "votes",
    [
        ANSWERS,
        ANSWERS.tolist(),
        pd.DataFrame(ANSWERS).replace(-1, np.nan),
        [[3, 7, 3, 3], 7, None],
        [{3: 3, 7: 1}, {7: 1}, {}],
    ],
)
def test_votes_become_smoothed_shares(votes):
    classes, evidence = evidence_from_votes(votes, smoothing=0.2)
    assert classes.tolist() == [3, 7]
    np.testing.assert_allclose(evidence, [[0.7, 0.3], [0.1, 0.9], [0, 0]])


def test_nodes_become_the_sets_of_their_leaves():
    classes, evidence = evidence_from_hierarchy(["bird", {"cat", "owl"}, "animal", None], TREE)
    assert classes.tolist() == ["cat", "finch", "owl"]
    assert evidence.tolist() == [[0, 0.5, 0.5], [0.5, 0, 0.5], [0, 0, 0], [0, 0, 0]]


def test_bad_annotations_raise():
    with pytest.raises(ValueError, match="smoothing"):
        evidence_from_votes(ANSWERS, smoothing=1)
    with pytest.raises(ValueError, match=r"not a node.*\(1\)"):
        evidence_from_hierarchy(["cat", "eel"], TREE)
    with pytest.raises(ValueError, match="cycle"):
        evidence_from_hierarchy(["cat"], {**TREE, "cat": ["animal"]})


def test_a_frame_of_votes_is_read_and_a_matrix_of_counts_is_refused():
    frame = pd.DataFrame({"task": [2, 0, 0, 2], "worker": list("abac"), "label": list("zxyz")})
    classes, evidence = evidence_from_votes(frame)
    assert classes.tolist() == ["x", "y", "z"]
    assert evidence.tolist() == [[0.5, 0.5, 0], [0, 0, 0], [0, 0, 1]]
    rng = np.random.default_rng(0)
    counts = rng.multinomial(rng.integers(3, 9, 50), rng.dirichlet([0.3] * 4, 50))
    ids = np.column_stack([np.arange(90) // 3, np.arange(90) % 7, rng.integers(3, size=90)])
    for table in counts, counts.tolist(), pd.DataFrame(counts), ids:
        with pytest.raises(ValueError, match="may be counts"):
            evidence_from_votes(table)
