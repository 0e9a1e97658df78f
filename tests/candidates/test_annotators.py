import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy.special import softmax
from sklearn.datasets import make_blobs

import jinforeg as jr
from jinforeg.candidates.annotators import annotator_em
from tests.problems import few_labels

X, TRUTH = make_blobs(240, centers=[[0, 0], [3, 0], [0, 3]], random_state=0)
RIGHT = 0.7 * np.eye(3) + 0.1
SWAPS, SPAMS, REPEATS = RIGHT[[1, 0, 2]], np.full((3, 3), 1 / 3), np.eye(3)[[0, 0, 0]]


def answers(confusions, truth=TRUTH, seed=0):
    """A wide table, with a column for each annotator's matrix."""
    rng = np.random.default_rng(seed)
    return np.column_stack([rng.multinomial(1, c[truth]).argmax(axis=1) for c in confusions])


def long(table):
    task, worker = np.indices(table.shape).reshape(2, -1)
    return pd.DataFrame({"task": task, "worker": worker, "label": table.ravel()})


def accuracy(probs, truth=TRUTH):
    return np.mean(np.argmax(probs, axis=1) == truth)


def test_confusions_and_posteriors_approach_those_of_the_true_annotators():
    confusions, truth = np.array([RIGHT, RIGHT, RIGHT, SWAPS, SPAMS]), np.arange(3000) % 3
    table = answers(confusions, truth)
    fit = jr.fit_annotators(jr.read_votes(table))
    bayes = softmax(np.log(confusions[np.arange(5), :, table]).sum(axis=1), axis=1)
    assert fit.converged and abs(fit.probs - bayes).mean() < 0.01
    np.testing.assert_allclose(fit.confusions, confusions, atol=0.05)
    np.testing.assert_allclose(fit.accuracy, (table == truth[:, None]).mean(axis=0), atol=0.02)


def test_spammers_cost_nothing_and_one_right_annotator_beats_two_who_repeat_themselves():
    few, more = (answers([RIGHT] * 3 + [SPAMS] * n) for n in (0, 3))
    without, among = (accuracy(jr.fit_annotators(jr.read_votes(t)).probs) for t in (few, more))
    assert among > without - 0.01
    votes = jr.read_votes(answers([np.eye(3), REPEATS, REPEATS]))
    assert accuracy(jr.fit_annotators(votes).probs) == 1


def test_gold_labels_hold_and_overrule_a_majority_that_swaps_classes():
    table, gold = answers([RIGHT, SWAPS, SWAPS]), dict(enumerate(TRUTH[:60]))
    assert accuracy(jr.fit_annotators(jr.read_votes(table)).probs) < 0.5
    fit = jr.fit_annotators(jr.read_votes(table, gold=gold))
    np.testing.assert_array_equal(fit.probs[:60], np.eye(3)[TRUTH[:60]])
    assert accuracy(fit.probs[60:], TRUTH[60:]) > 0.8


def test_with_a_model_it_is_the_e_step_and_runs_under_jit():
    votes, log_p = (
        jr.read_votes(answers([RIGHT] * 2)),
        -((X[:, None] - [[0, 0], [3, 0], [0, 3]]) ** 2).sum(axis=2) / 2,
    )
    fit = jax.jit(jr.fit_annotators)(votes, log_p)
    np.testing.assert_allclose(fit.probs, jr.e_step(log_p, fit.evidence), atol=1e-5)
    assert accuracy(fit.probs) > accuracy(log_p)


def test_every_form_of_the_same_votes_gives_the_same_posteriors():
    table = answers([RIGHT] * 4)
    table[::3, 0] = -1
    frame = long(table).query("label >= 0")
    forms = [
        frame.sample(frac=1, random_state=0),
        pl.DataFrame(frame.to_dict("list")),
        frame.assign(
            task=frame.task.map("t{:03}".format), label=frame.label.map("abc".__getitem__)
        ),
        pd.DataFrame(table).replace(-1, np.nan),
        np.ma.masked_less(table, 0),
    ]
    expected = jr.fit_annotators(jr.read_votes(table)).probs
    for form in forms:
        np.testing.assert_allclose(
            jr.fit_annotators(jr.read_votes(form)).probs, expected, atol=2e-3
        )
    with pytest.raises(ValueError, match="task, worker and label"):
        jr.read_votes(frame.to_numpy())


def test_memory_follows_the_votes():
    rng = np.random.default_rng(0)
    frame = {
        "task": np.arange(2000) // 2,
        "worker": np.arange(2000),
        "label": rng.integers(200, size=2000),
    }
    program = jax.jit(lambda votes: jr.fit_annotators(votes).probs).lower(jr.read_votes(frame))
    assert program.compile().memory_analysis().temp_size_in_bytes < 2000 * 200**2 * 4 / 10


@pytest.mark.parametrize("make", [jr.InfoRegClassifier, jr.PartialLabelClassifier])
def test_a_classifier_beats_the_votes_alone_and_finds_the_spammer(make):
    frame = long(answers([RIGHT, RIGHT, SPAMS]))
    alone = accuracy(jr.fit_annotators(jr.read_votes(frame)).probs)
    named = pd.DataFrame(X, index=[f"row {n}" for n in range(240)])
    model = make().fit(named, jr.read_votes(frame.assign(task=named.index[frame.task])))
    assert accuracy(model.label_distributions_) > alone + 0.05
    assert model.annotators_.accuracy.argmin() == 2
    roots = np.sqrt(model.annotators_.probs)
    np.testing.assert_allclose(
        model.label_distributions_, roots / roots.sum(axis=1, keepdims=True), atol=1e-5
    )


def test_tasks_that_fit_both_positions_and_the_index_must_be_told_apart():
    order = np.random.default_rng(0).permutation(240)
    frame, shuffled = long(answers([np.eye(3)] * 2)), pd.DataFrame(X).iloc[order]
    model = jr.PartialLabelClassifier(model="linear")
    with pytest.raises(ValueError, match="task_is"):
        model.fit(shuffled, jr.read_votes(frame))
    for task_is, truth in ("index", TRUTH[order]), ("position", TRUTH):
        model.fit(shuffled, jr.read_votes(frame, task_is=task_is))
        assert accuracy(model.label_distributions_, truth) == 1
    with pytest.raises(ValueError, match="neither all positions"):
        model.fit(X[:100], jr.read_votes(frame))


@pytest.mark.parametrize("make", [jr.InfoRegClassifier, jr.PartialLabelClassifier])
@pytest.mark.parametrize("per_class", [1, 3])
def test_a_few_votes_by_one_annotator_are_about_as_good_as_labels(make, per_class):
    losses = []
    for y in (few_labels(TRUTH, per_class, seed) for seed in range(4)):
        votes = jr.read_votes(long(y[:, None]))
        model = make().fit(X, votes)
        losses.append(make().fit(X, y).score(X, TRUTH) - model.score(X, TRUTH))
        assert model.score(X, votes) == model.score(X, y)
    assert np.mean(losses) < 0.05


@pytest.mark.parametrize("seed", range(4))
def test_lines_hold_every_vote_however_uneven_the_tasks(seed):
    rng = np.random.default_rng(seed)
    task = rng.permutation(np.arange(50).repeat(rng.geometric(0.3 / (1 + 3 * seed), 50) - 1))
    worker, label = rng.integers(-3, 4, (2, len(task)))
    votes = jr.read_votes({"task": task, "worker": worker * 10**seed, "label": label + 3})
    expected = np.zeros((task.max() + 1, 7))
    np.add.at(expected, (task, label + 3), worker)
    weight = votes.workers[votes.worker] / 10**seed
    np.testing.assert_array_equal(votes.tally(weight), expected)
    np.testing.assert_array_equal(jr.fit_annotators(votes).n_votes, np.bincount(worker + 3))


def test_numpy_and_the_compiled_fit_agree():
    table = answers([RIGHT, RIGHT, SWAPS, SPAMS, RIGHT])
    table[np.random.default_rng(0).random(table.shape) < 0.4] = -1
    votes = jr.read_votes(table)
    np.testing.assert_allclose(
        annotator_em(votes, None).probs, jr.fit_annotators(votes).probs, atol=1e-4
    )
