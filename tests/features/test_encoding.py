import datetime

import numpy as np
import pandas as pd
import polars as pl
import pytest

import jinforeg as jr
from jinforeg.features.encoding import Encoder
from tests.problems import few_labels

COLUMNS = {
    "size": [1.0, None, 5.0, 3.0, 2.0],
    "colour": ["red", "blue", "red", None, "blue"],
    "flag": [True, False, None, True, True],
}
ENCODED = [[1, 1, 0, 1, 0], [3, 0, 1, 0, 0], [5, 1, 0, 1, 0], [3, 1, 0, 0, 1], [2, 1, 1, 0, 0]]


def customers(n_rows, seed):
    """The class needs a category and a skewed number. Names and a day say nothing."""
    rng = np.random.default_rng(seed)
    plan, spend = rng.choice(["free", "team", "firm"], n_rows), rng.lognormal(0, 2, n_rows)
    truth = ((plan == "firm") | (spend > 3)).astype(int)
    frame = pd.DataFrame({"plan": plan, "spend": spend, "age": rng.normal(40, 9, n_rows)})
    frame["name"] = [f"user {seed} {row}" for row in range(n_rows)]
    frame["day"] = pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(99, size=n_rows), "D")
    frame.loc[::7, "age"] = np.nan
    return frame, truth


@pytest.mark.parametrize(
    "table",
    [
        pd.DataFrame(COLUMNS),
        pd.DataFrame(COLUMNS).convert_dtypes(),
        pd.DataFrame(COLUMNS).astype({"colour": "category"}),
        pd.DataFrame(COLUMNS).assign(size=["1", "?", "5.0", " 3", "2"]),
        pd.DataFrame(COLUMNS).to_numpy(),
        pl.DataFrame(COLUMNS),
        pl.DataFrame(COLUMNS).cast({"colour": pl.Categorical}),
        [list(row) for row in zip(*COLUMNS.values(), strict=True)],
    ],
)
def test_every_container_gives_numbers_then_indicators(table):
    encoder, encoded = Encoder.fit(table)
    assert encoded.tolist() == ENCODED
    assert encoder(table).tolist() == ENCODED


def test_gaps_in_arrays_are_the_median():
    X = np.array([[1, 7], [2, 8], [9, 9], [0, 0]])
    gaps = np.arange(8).reshape(4, 2) > 5
    for table in np.where(gaps, np.nan, X), np.ma.array(X, mask=gaps):
        assert Encoder.fit(table)[1][-1].tolist() == [2, 8]


def test_dates_count_as_time():
    days = [datetime.date(2020, 1, 1), None, datetime.date(2020, 1, 3), datetime.date(2020, 1, 9)]
    for table in (
        pd.DataFrame({"a": days}),
        pd.DataFrame({"a": pd.to_datetime(days)}),
        pl.DataFrame({"a": days}),
    ):
        time = Encoder.fit(table)[1][:, 0]
        assert ((time - time[0]) / 86_400e6).tolist() == [0, 2, 2, 8]


def test_binned_numbers_are_categories():
    frame = pd.DataFrame({"age": pd.cut([5, 50, 7, 60], [0, 18, 99])})
    assert Encoder.fit(frame)[1].tolist() == [[1, 0], [0, 1], [1, 0], [0, 1]]


def test_categories_keep_their_meaning_at_predict():
    encoder = Encoder.fit(pd.DataFrame({"zip": pd.Categorical([10, 20, 10, 20])}))[0]
    assert encoder(pd.DataFrame({"zip": [20.0, np.nan, 30]})).tolist() == [[0, 1], [0, 0], [0, 0]]


@pytest.mark.parametrize("make", [jr.InfoRegClassifier, jr.PartialLabelClassifier])
def test_both_classifiers_learn_from_a_frame(make):
    (frame, truth), (new, new_truth) = customers(250, 0), customers(200, 1)
    model = make().fit(frame, few_labels(truth, 40))
    assert model.score(new, new_truth) > 0.9
    assert model.feature_names_in_.tolist() == list(frame)
    assert np.isfinite(model.predict_proba(new.assign(plan="unheard of", spend=np.nan))).all()
    with pytest.raises(ValueError, match="spend"):
        model.predict(new.drop(columns="spend"))


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([[1], [2]] * 20, "Column 'odd' cannot be used"),
        ([{"a": 1}] * 40, "Column 'odd' cannot be used"),
        ([1j] * 40, "Column 'odd' cannot be used"),
        ([np.inf] + [1.0] * 39, r"Column 'odd' contains infinity in 1 row \(0"),
        (["1,200", *map(str, range(39))], "Column 'odd' holds numbers, but has text like '1,200'"),
    ],
)
def test_an_unusable_column_is_named(values, message):
    with pytest.raises(ValueError, match=message):
        Encoder.fit(pd.DataFrame({"fine": range(40), "odd": values}))
