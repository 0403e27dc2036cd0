"""Samples in every form become tables with the same columns and states."""

import numpy as np
import pandas as pd
import pytest
import torch

import torchstein as ts
from torchstein.goodness.difference.samples import read_samples


def read(samples, by=None, paired=False, groups=None, weights=None):
    return read_samples(samples, by, {"groups": groups, "weights": weights}, paired)


def values(samples):
    return [np.asarray(table).tolist() for table in samples.tables]


def test_columns_are_matched_by_name_and_states_are_united():
    first = pd.DataFrame({"mood": ["low", "mid"], "kids": [1, 2]})
    second = pd.DataFrame({"Kids": [3, 1], "mood": ["High", "LOW"]})
    samples = read({"a": first, "b": second})
    assert [set(map(str.lower, samples.tables[1].states[0])), samples.tables[0].states[1]] == [
        {"low", "mid", "high"},
        (1, 2, 3),
    ]
    assert samples.tables[0].codes[0].tolist() == samples.tables[1].codes[1].tolist()
    assert samples.tables[1].ordered == (False, True)


def test_any_two_binary_codings_agree():
    bits = np.array([[0, 1], [1, 1], [1, 0]])
    words = pd.DataFrame(np.where(bits, "yes", "no"), columns=["u", "v"])
    samples = read([bits, torch.tensor(2.0 * bits - 1), words, bits.astype(bool).tolist()])
    assert all(table.codes.tolist() == bits.tolist() for table in samples.tables)
    assert samples.tables[0].names == ("u", "v")


def test_a_declared_order_survives_a_sample_of_plain_text():
    order = ["never", "sometimes", "always"]
    declared = pd.DataFrame({"q": pd.Categorical(order[:2], order, ordered=True)})
    samples = read([pd.DataFrame({"q": ["always", "never"]}), declared])
    assert (samples.tables[0].states[0], samples.tables[0].ordered) == (tuple(order), (True,))


def test_one_table_is_split_by_a_column_or_by_labels():
    frame = pd.DataFrame({"arm": [2, 1, None, 2], "id": list("abca"), "x": [0, 1, 1, 1]})
    samples = read(frame, by="arm", groups="id")
    assert (samples.names, values(samples)) == (("arm 1", "arm 2"), [[[1]], [[0], [1]]])
    assert samples.notes == ("Left out 1 row of no known sample.",)
    assert len(samples.tables[1].groups.unique()) == 1
    assert read(frame[["x"]].to_numpy(), by=list("uvuv")).names == ("u", "v")
    assert read(ts.as_data(frame[["arm", "x"]]), by="arm").n_given == (1, 2)


def test_pairs_follow_the_groups_and_else_the_index():
    before = pd.DataFrame({"x": [0, 1, 2]}, index=list("abc"))
    assert values(read([before, before[::-1]], paired=True))[1] == [[0], [1], [2]]
    marked = [frame.reset_index() for frame in (before, before[:0:-1])]
    first, second = read(marked, paired=True, groups="index").tables
    assert second.groups.tolist() == first.groups.flip(0)[:2].tolist()


def test_a_column_that_one_sample_lacks_is_left_out_and_the_others_keep_their_names():
    rows = np.array([[0, 1, 0], [1, 0, 1.0]])
    samples = read([rows, rows * [1, np.nan, 1]])
    assert samples.tables[0].names == ("0", "2")
    assert "'1'" in samples.notes[0]


X = pd.DataFrame({"a": [0, 1, 1], "b": [1, 0, 1]})


@pytest.mark.parametrize(
    ("samples", "options", "message"),
    [
        (X, {}, "with by="),
        (X.to_numpy().tolist(), {}, "with by="),
        ({"only": X}, {}, "from 2 to 64 samples"),
        ([X, X.assign(c=1)], {}, "only one of .* has the column 'c'"),
        ([X.to_numpy(), np.ones((3, 3))], {}, "has 2 columns, but 'sample 2' has 3"),
        ({"u": X, "v": X[:0]}, {}, "in the sample 'v', the data has no rows"),
        ([X, X.assign(a=["red", "green", "blue"])], {}, "column 'a' holds 0, 1 in one sample"),
        ([X, X[:2]], {"paired": True}, "as many rows"),
        ([X, X], {"paired": [0, 1, 2]}, "paired must be True or False"),
        ([X, X[:2]], {"groups": [0, 0, 1]}, "'sample 2', groups must have one entry"),
        ({"u": X, "v": X}, {"groups": {"w": [0, 0, 1]}}, "'w', which is not among the samples"),
        (X, {"by": "c"}, "no column 'c'"),
        (X, {"by": [0, 1]}, "a label for each of the 3 rows"),
        (np.ones((100, 2)), {"by": np.arange(100)}, "100 labels, more than the limit"),
        ([X, ts.as_data(X, covariates=[1, 2, 3])], {}, "covariates, for which this test cannot"),
        ([X, X], {"n_resamples": 0}, "n_resamples"),
    ],
)
def test_bad_input_is_refused_with_its_cause(samples, options, message):
    with pytest.raises(ValueError, match=message):
        ts.difference_test(samples, **options)
