"""What the estimators promise of their settings, and assume of their libraries."""

import sys
import tomllib
import tracemalloc
from pathlib import Path

import jax
import numpy as np
import pytest
from packaging.requirements import Requirement
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_predict, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, Normalizer, StandardScaler

import jinforeg as jr
from jinforeg import InfoRegClassifier, PartialLabelClassifier, devices, programs, progress
from jinforeg.mixture.transduction import Transduction
from tests.problems import few_labels, moons

X, _, TRUTH = moons(200)
Y = few_labels(TRUTH, 6)


def test_labels_of_one_class_are_refused_whatever_the_prior():
    with pytest.raises(ValueError, match="only one class"):
        InfoRegClassifier([0.8, 0.2], classes=[0, 1]).fit(X, np.where(Y == 1, 1, -1))
    with pytest.raises(ValueError, match="class that has no label"):
        InfoRegClassifier([0.4, 0.4, 0.2], classes=[0, 1, 2]).fit(X, Y)
    with pytest.raises(ValueError, match="class that has no label"):
        jr.classify(jr.knn_cover(X), np.where(Y == 1, 1, -1), [0.8, 0.2], n_classes=2)


def test_a_prior_whose_order_has_two_readings_is_refused():
    y, classes = np.array(["normal", "fraud", None])[Y], ["normal", "fraud"]
    with pytest.raises(ValueError, match="mapping"):
        InfoRegClassifier([0.55, 0.45], classes=classes).fit(X, y)
    model = InfoRegClassifier({"normal": 0.55, "fraud": 0.45}, classes=classes).fit(X, y)
    np.testing.assert_allclose(model.class_prior_, [0.45, 0.55])


class Stateless(TransformerMixin, BaseEstimator):
    def fit(self, X, y=None):
        return self

    def transform(self, X):
        return -X


@pytest.mark.parametrize("last", [Stateless(), FunctionTransformer(np.negative), "passthrough"])
def test_hidden_labels_score_a_pipeline_that_ends_in_a_stateless_step(last):
    pipeline = make_pipeline(StandardScaler(), Normalizer(), last, InfoRegClassifier())
    wide = np.pad(X, ((0, 0), (0, 1)), constant_values=1)
    pipeline.set_params(standardscaler__with_mean=False)
    folds = {"cv": jr.LabelledKFold(2), "scoring": jr.hidden_label_score, "error_score": "raise"}
    assert cross_val_score(pipeline, wide, Y, **folds).mean() > 0.8


@pytest.mark.parametrize("make", [InfoRegClassifier, PartialLabelClassifier])
def test_cross_val_predict_cannot_make_a_class_of_the_marker(make):
    with pytest.raises(ValueError, match="renumbers"):
        cross_val_predict(make(), X, Y, cv=2, method="predict_proba")
    assert cross_val_predict(make(), X, TRUTH, cv=2, method="predict_proba").shape == (200, 2)


def test_showing_a_model_in_a_notebook_runs_no_fit(monkeypatch):
    model = InfoRegClassifier().fit(X, Y)
    monkeypatch.setattr(Transduction, "held_out", property(lambda _: pytest.fail("Ran the folds.")))
    assert "InfoRegClassifier" in model._repr_mimebundle_()["text/html"]


def test_a_notebook_gets_progress_as_text(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "ipykernel", object())
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    with progress.progress_bar(2, "counting") as bar:
        bar.update()
    assert "counting" in capsys.readouterr().err


@pytest.mark.parametrize("platform", ["cpu", "gpu", "tpu"])
def test_only_a_gpu_is_passed_its_compiler_option(platform, monkeypatch):
    monkeypatch.setattr(devices, "platform", lambda: platform)
    monkeypatch.setattr(jax, "jit", lambda _, compiler_options: compiler_options)
    options = programs.compiled(lambda: None)
    assert options == ({"xla_gpu_deterministic_ops": True} if platform == "gpu" else None)


def test_too_many_entries_are_refused_before_any_is_made():
    tracemalloc.start()
    with pytest.raises(ValueError, match="past the limit"):
        InfoRegClassifier().fit(np.zeros((210_000, 1)), np.arange(210_000) % 500)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 30e6


def test_requirements_exclude_what_cannot_be_imported_and_include_what_is_used():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    required = {r.name: r.specifier for r in map(Requirement, project["dependencies"])}
    assert "0.2.7" not in required["optax"]
    assert "pandas" in {Requirement(r).name for r in project["optional-dependencies"]["bench"]}


def test_two_classes_are_logistic_regression_at_the_documented_strength():
    assert "C = 2 / l2" in jr.fit_maxent.__doc__
    oracle = LogisticRegression(C=2 / 5, tol=1e-10).fit(X, TRUTH).predict_proba(X)
    np.testing.assert_allclose(jr.fit_maxent(X, TRUTH, l2=5.0).model.proba(X), oracle, atol=1e-3)


def test_a_weight_counts_as_that_many_rows():
    weight = np.random.default_rng(0).integers(4, size=200)
    model = PartialLabelClassifier(model="linear", l2=3.0)
    copies = model.fit(X.repeat(weight, axis=0), TRUTH.repeat(weight)).predict_proba(X)
    np.testing.assert_allclose(model.fit(X, TRUTH, weight).predict_proba(X), copies, atol=1e-3)


def test_a_label_of_weight_zero_is_no_label():
    wrong = np.where(Y < 0, 1 - TRUTH, Y)
    found = InfoRegClassifier().fit(X, wrong, sample_weight=Y >= 0).label_distributions_
    np.testing.assert_allclose(found, InfoRegClassifier().fit(X, Y).label_distributions_)


@pytest.mark.parametrize("make", [InfoRegClassifier, PartialLabelClassifier])
def test_seven_votes_count_for_more_than_one(make):
    counts = np.zeros((200, 2), int)
    counts[np.arange(200), TRUTH] = 7
    both = np.vstack([counts, counts[:, ::-1] // 7])
    model = make(classes=[0, 1]).fit(np.vstack([X, X]), both)
    assert model.score(X + 0.01, TRUTH) > 0.95
