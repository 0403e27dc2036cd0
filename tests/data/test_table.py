import numpy as np
import pytest
import torch

import torchstein as ts

DATA = ts.as_data([[0, 1, None], [1, 1, 0]], names="abc", groups=["x", "y"], weights=[1, 3])


def test_select_and_take_keep_the_rest():
    data = DATA.select(["c", np.int64(0)]).take([1])
    assert (data.names, data.codes.tolist()) == (("c", "a"), [[0, 1]])
    assert (data.groups.tolist(), data.weights.tolist()) == ([1], [3])
    assert DATA.select(slice(1, None)).names == ("b", "c")
    assert DATA.select(np.array([True, False, True])).names == ("a", "c")
    assert (DATA.n_missing, DATA.take(slice(0)).n_missing) == (1, 0)


def test_counts_repeat_rows_and_make_them_independent():
    data = ts.as_data([[0], [1]], counts=[2, 1])
    assert (data.codes.tolist(), data.independent) == ([[0], [0], [1]], True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": [1, -1]}, "row 1 has -1"),
        ({"weights": [1, None]}, "row 1 has nan"),
        ({"weights": [0, 0]}, "all zero"),
        ({"weights": ["a", "b"]}, "must be numbers"),
        ({"counts": [1, 0.5]}, "whole numbers"),
        ({"counts": [1, 1e300]}, "limit"),
        ({"groups": [1]}, "each of the 2 rows"),
        ({"groups": ["a", None]}, "no value for row 1"),
    ],
)
def test_bad_annotations(options, message):
    with pytest.raises(ValueError, match=message):
        DATA.annotate(**options)


@pytest.mark.parametrize("sites", [["d"], [3], []])
def test_selecting_what_is_not_there(sites):
    with pytest.raises(ValueError, match="no column"):
        DATA.select(sites)


@pytest.mark.parametrize("states", [(0.1, 0.7), (0.1, 0.2, 0.7), (20240101, 20240103)])
def test_a_model_reads_its_own_rows_in_states_that_float32_rounds(states, device):
    model = ts.Independent(torch.zeros(1, len(states)), states=states).to(device)
    codes = torch.arange(len(states), device=device)[:, None]
    assert model.encode(model.decode(codes)).codes.tolist() == codes.tolist()


def test_printing_shows_the_last_columns_and_what_the_rows_now_carry():
    rows = [[0] * 8, [1] * 7 + [None], [1] * 8, [0] * 8]
    data = ts.as_data(rows, names=[*"abcdefg", "sex"])
    data = data.annotate(groups=[1, 1, 2, 3], covariates={"age": [30, 40, 50, 60]})
    assert repr(data.take(slice(3))) == (
        "Data(3 rows in 2 groups, 8 sites: 'a', 'b', 'c', …, 'f', 'g', 'sex'; 1 missing value; "
        "covariates: 'age')"
    )
