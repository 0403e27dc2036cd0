import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import torchstein as ts
from torchstein.data.encoding import conform

SPINS = ((-1, 1),) * 2
UNNAMED = ("0", "1")
BITS = np.array([[0, 1], [1, 1], [0, 0]])


def tables(values):
    def rows(width):
        return st.lists(st.lists(values, min_size=width, max_size=width), min_size=1, max_size=8)

    return st.integers(1, 4).flatmap(rows).filter(lambda rows: rows[0][0] is not None)


@settings(max_examples=60)
@given(
    tables(st.none() | st.integers(-2, 2) | st.sampled_from([-63, 63, 64, 200, 2**24 + 1, 0.5]))
    | tables(st.sampled_from([None, -1, 1]))
)
def test_numbers_come_back_from_every_container(rows):
    array = np.array(rows, dtype=np.float64)
    expected = ts.as_data(rows)
    for table in (array, torch.from_numpy(array), pd.DataFrame(array), np.ma.masked_invalid(array)):
        data = ts.as_data(table)
        assert (data.states, data.codes.tolist()) == (expected.states, expected.codes.tolist())
    np.testing.assert_array_equal(np.asarray(expected, np.float64), array)


@settings(max_examples=60)
@given(tables(st.sampled_from([None, "no", "yes", "red", "blue", "n/a"])), st.randoms())
def test_labels_come_back_whatever_the_order_of_the_rows(rows, random):
    data = ts.as_data(rows)
    assert [[x if isinstance(x, str) else None for x in row] for row in np.asarray(data)] == rows
    assert ts.as_data(random.sample(rows, len(rows))).states == data.states


@pytest.mark.parametrize(
    "table",
    [
        BITS,
        2.0 * BITS - 1,
        BITS + 1,
        BITS.astype(bool),
        BITS.astype(">i2")[::-1][::-1],
        torch.tensor(BITS, dtype=torch.float16),
        torch.tensor(BITS, dtype=torch.float64, requires_grad=True),
        torch.tensor(BITS).to_sparse(),
        scipy.sparse.csr_array(BITS),
        scipy.sparse.coo_matrix(BITS),
        scipy.sparse.dok_array(BITS),
        pd.DataFrame(BITS).astype("Int8"),
        pd.DataFrame(BITS).astype("boolean"),
        pd.DataFrame(BITS).astype("category"),
        pd.DataFrame(BITS).astype({0: bool}),
        ["01", "11", "00"],
        [["No", "YES"], [" y", "yes"], ["n", "no"]],
        [["F", "T"], ["TRUE", "T"], ["F", "false"]],
    ],
)
def test_a_binary_model_takes_every_usual_coding(table):
    assert conform(table, UNNAMED, SPINS).codes.tolist() == BITS.tolist()
    assert ts.as_data(table).codes.tolist() == BITS.tolist()


def test_the_users_table_is_left_alone(device):
    table = torch.tensor([[-1, 1], [1, 1]], dtype=torch.int8, device=device)
    data = ts.as_data(table)
    assert (table.tolist(), data.codes.device.type) == ([[-1, 1], [1, 1]], device.type)


def test_states_never_depend_on_the_batch():
    assert conform([[1, 1]], UNNAMED, SPINS).codes.tolist() == [[1, 1]]
    assert conform([[1, 1]], UNNAMED, ((1, 2),) * 2).codes.tolist() == [[0, 0]]
    assert conform([[2, 0]], UNNAMED, ((0, 1, 2),) * 2).codes.tolist() == [[2, 0]]


def test_named_columns_are_matched_by_name():
    frame = pd.DataFrame({"age": [31.4], "B ": [1], "a": [0]})
    assert conform(frame, ("a", "b"), SPINS).codes.tolist() == [[0, 1]]
    with pytest.raises(ValueError, match="no column 'c'"):
        conform(frame, ("a", "c"), SPINS)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ([[0, 1], [1, 2]], "column '1' holds .* see 2 in row 1"),
        ([[0, 1], [-1, 1], [1, 1]], "column '0' holds"),
        ([[1, 1], [1, 2]], "column '1' holds"),
        ([[0, -1]], "either 0/1 or -1/\\+1"),
        ([["cat", "dog"]], "column '0' holds"),
        ([[0, float("inf")]], "column '1'"),
        ([[0, 1, 1]], "3 columns, but the model has 2"),
        ([[0, 1], [1]], "row 1 has 1 values"),
        (np.zeros((0, 2)), "no rows"),
        (np.zeros(2), r"shape \(rows, sites\)"),
        (torch.ones(1, 2, dtype=torch.complex64) * (1 + 1j), "column '0'"),
        ("table.csv", "ts.read opens files"),
    ],
)
def test_bad_tables_get_a_message(table, message):
    with pytest.raises(ValueError, match=message):
        conform(table, UNNAMED, SPINS)


def test_only_numbers_usual_pairs_and_declared_states_have_an_order():
    pain = pd.Categorical(["low", "high"], ["low", "mid", "high"], ordered=True)
    data = ts.as_data(pd.DataFrame({"a": ["cat", "dog"], "b": ["y", "n"], "c": [5, 2], "d": pain}))
    assert data.ordered == (False, True, True, True)
    assert data.states[1:] == (("n", "y"), (2, 5), ("low", "mid", "high"))


def test_a_column_shares_the_scale_that_most_columns_show():
    assert ts.as_data([[1, 1, 1], [2, 2, 1], [3, 3, 3]]).states == ((1, 2, 3),) * 3


def test_too_many_states():
    with pytest.raises(ValueError, match="column '0' has 300 different values"):
        ts.as_data(np.arange(300)[:, None])
    with pytest.raises(ValueError, match="column '0' looks continuous"):
        ts.as_data(np.random.default_rng(0).random((300, 2)))
    with pytest.raises(ValueError, match="limit"):
        ts.as_data([[0]], states=10**12)


def test_numbered_columns_in_another_order_are_matched_by_number():
    frame = pd.DataFrame(BITS)
    for table in (frame[[1, 0]], ts.as_data(frame[[1, 0]])):
        assert conform(table, UNNAMED, SPINS).codes.tolist() == BITS.tolist()
    assert conform(frame, ("1", "0"), SPINS).codes.tolist() == BITS[:, ::-1].tolist()
    assert conform(BITS, ("1", "0"), SPINS).codes.tolist() == BITS.tolist()


def test_the_error_points_at_the_stray_value_in_another_coding():
    with pytest.raises(ValueError, match="see 2 in row 3"):
        conform([[0, 1], [1, 1], [0, 0], [2, 0]], UNNAMED, SPINS)


def test_columns_that_skip_rare_states_still_share_them():
    codes = np.random.default_rng(0).integers(0, 21, (30, 8))
    assert ts.as_data(codes).codes.tolist() == codes.tolist()
    scales = ts.as_data([[0, 1, 10], [1, 2, 20], [1, 3, 30]])
    assert scales.states == ((0, 1), (1, 2, 3), (10, 20, 30))


def test_an_empty_column_takes_the_commonest_states():
    data = ts.as_data([[None, "a", 1, 1], [None, "b", 2, 2]])
    assert data.states == ((1, 2), ("a", "b"), (1, 2), (1, 2))
