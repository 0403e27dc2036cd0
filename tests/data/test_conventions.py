import numpy as np
import pandas as pd
import pytest

import torchstein as ts
from torchstein.data.encoding import conform

RANDOM = np.random.default_rng(0)
ANSWERS = RANDOM.integers(1, 6, (400, 4))
BITS = RANDOM.integers(0, 2, (400, 4))
ABSENT = RANDOM.random((400, 4)) < 0.04


@pytest.mark.parametrize(
    ("answers", "code"),
    [(ANSWERS, code) for code in (-9, -1, -99, 8, 9, 77, 98, 99, 999, 9999)]
    + [(BITS, 9), (BITS, -9), (2 * BITS - 1, 9), (6 * ANSWERS, 99)],
)
def test_a_code_for_no_answer_is_a_question(answers, code):
    table = np.where(ABSENT, code, answers)
    for given in (table, pd.DataFrame(table).astype(str)):
        with pytest.raises(ValueError, match=rf"missing=\[{code}\].*keep=\[{code}\]"):
            ts.fit(ts.Potts, given)
        data = ts.as_data(given, missing=code)
        np.testing.assert_array_equal(np.asarray(data), np.where(ABSENT, np.nan, answers))
    assert code in ts.as_data(table, keep=code).states[0]
    assert ts.as_data(table, states=np.unique(table)).n_missing == 0


def test_all_codes_are_named_and_one_is_enough():
    table = np.where(ABSENT, [-9, 98, 99, 9], ANSWERS)
    with pytest.raises(ValueError, match=r"missing=\[-9, 9, 98, 99\]"):
        ts.as_data(table)
    with pytest.raises(ValueError, match=r"missing=\[99\]"):
        ts.as_data(np.vstack([ANSWERS, [[1, 99, 2, 3]]]))


def test_a_code_in_one_column_may_be_an_answer_in_another():
    frame = pd.DataFrame({"a": np.where(ABSENT[:, 0], 9, BITS[:, 0]), "b": np.arange(400) % 11})
    with pytest.raises(ValueError, match="column 'a' holds 9"):
        ts.as_data(frame)
    data = ts.as_data(frame, missing={"a": 9})
    assert data.states == ((0, 1), tuple(range(11)))
    with pytest.raises(ValueError, match="missing= names 'c'"):
        ts.as_data(frame, missing={"c": 9})


@pytest.mark.parametrize(
    "scale",
    [
        (1, 3, 5, 7, 9),
        (0, 1, 3, 9),
        (1, 2, 3, 8, 9),
        (-2, -1, 1, 2),
        (-1, 0, 1),
        (0, 1, 2, 10),
        (0, 33, 66, 99),
        (70, 71, 77, 88),
        range(-9, 10),
    ],
)
def test_ratings_with_gaps_are_answers(scale):
    assert ts.as_data(np.random.default_rng(0).choice(scale, (300, 3))).states[0] == tuple(scale)


def test_counts_are_answers():
    random = np.random.default_rng(0)
    for mean in np.geomspace(0.3, 20, 100):
        for size in (0.5, 20):
            counts = random.negative_binomial(size, size / (size + mean), (100, 5))
            assert ts.as_data(counts).n_missing == 0


def test_a_model_that_lacks_the_code_names_the_option():
    with pytest.raises(ValueError, match=r"see 99 in row.*missing="):
        ts.gof_test(ts.Ising.lattice((2, 2)), np.where(ABSENT, 99, BITS))


@pytest.mark.parametrize("tick", [1, "x", "Checked", ["tea", "milk", "rum", "gin"]])
def test_tick_boxes(tick):
    frame = pd.DataFrame(np.where(BITS, np.array(tick, object), None))
    with pytest.raises(ValueError, match=r"never show a second value.*ticks=True"):
        ts.as_data(frame)
    data = ts.as_data(frame, ticks=True)
    assert (data.codes.tolist(), data.states[0]) == (BITS.tolist(), (0, 1))
    assert ts.as_data(frame, ticks=False).n_missing == (BITS == 0).sum()


def test_a_tick_box_among_other_items_and_a_unanimous_vote():
    table = np.where(ABSENT, np.nan, ANSWERS)
    table[:, 0] = np.where(ABSENT[:, 0], np.nan, 1)
    assert ts.as_data(table).n_missing == ABSENT.sum()
    table[:, 0] = np.where(BITS[:, 0], 1, np.nan)
    with pytest.raises(ValueError, match="columns '0' never"):
        ts.as_data(table)
    data = ts.as_data(table, ticks=True)
    assert (data.codes[:, 0].tolist(), data.n_missing) == (BITS[:, 0].tolist(), ABSENT[:, 1:].sum())


@pytest.mark.parametrize("states", [("yes", "no"), ("True", "False"), (1, -1)])
def test_numbers_are_unclear_where_the_high_state_comes_first(states):
    model = (tuple("0123"), (states,) * 4)
    for table in (BITS, BITS + 1, ts.as_data(BITS)):
        with pytest.raises(ValueError, match="labels="):
            conform(table, *model)
    assert conform(ts.as_data(BITS, labels=states), *model).codes.tolist() == BITS.tolist()
    for table in (BITS == 0, pd.DataFrame(BITS == 0), 1 - 2 * BITS):
        assert conform(table, *model).codes.tolist() == BITS.tolist()


def test_labels_by_column():
    frame = pd.DataFrame({"a": [0, 2], "b": [0, 1], "c": [5, 6]})
    data = ts.as_data(frame, labels={"a": ["low", "mid", "high"], "b": ["yes", "no"], "z": ["x"]})
    assert np.asarray(data).tolist() == [["low", "yes", 5], ["high", "no", 6]]
    assert data.states[:2] == (("low", "mid", "high"), ("no", "yes"))
    with pytest.raises(ValueError, match="column 'a' holds 2"):
        ts.as_data(frame, labels=["yes", "no"])


def test_numerals_and_numbers_are_alike():
    names = tuple("0123")
    assert conform(BITS.astype(str), names, ((-1, 1),) * 4).codes.tolist() == BITS.tolist()
    assert conform(BITS, names, (("0", "1"),) * 4).codes.tolist() == BITS.tolist()
    data = ts.as_data([["10", "01"], ["9", "02"], ["nan", "01"]])
    assert (data.states, data.n_missing) == (((9, 10), ("01", "02")), 1)
