import numpy as np
import pandas as pd
import pytest

import torchstein as ts
from torchstein.cli.options import Reading

VOTES = np.random.default_rng(0).integers(-1, 2, (12, 4))
VOTES[0] = VOTES[1, 0] = 1
MEMBERS = ("Ng", "NA", "Ito", "Diaz")
LONG = pd.DataFrame(
    [
        (call + 1, call // 4, member, ("Nay", "Yea")[VOTES[call, k]])
        for k, member in enumerate(MEMBERS)
        for call in reversed(range(12))
        if VOTES[call, k] >= 0
    ],
    columns=["call", "day", "member", "vote"],
)
COLUMNS = ("call", "member", "vote")


@pytest.mark.parametrize("suffix", ["csv", "parquet", "json", "xlsx"])
def test_a_line_for_each_vote(tmp_path, suffix):
    path = tmp_path / f"votes.{suffix}"
    getattr(LONG, "to_excel" if suffix == "xlsx" else f"to_{suffix}")(path)
    data = ts.read(path, long=COLUMNS, groups="day")
    assert (data.names, data.codes.tolist()) == (MEMBERS, VOTES.tolist())
    assert data.groups.tolist() == [0] * 4 + [1] * 4 + [2] * 4


def test_options_refer_to_the_wide_table(read):
    content = LONG.to_csv(index=False)
    turned = read(content, long=("member", "call", "vote"), exclude="12")
    assert turned.codes.tolist() == VOTES.T[:, :11].tolist()
    data = read(LONG.assign(call=(LONG["call"] - 1) % 4).to_csv(), long=("day", *COLUMNS))
    assert data.codes.tolist() == VOTES.tolist()
    flags = Reading(long=["0,2,3"], columns=["Ito,Ng"], missing=["Ng=Nay"]).keywords()
    data = read(LONG.to_csv(index=False, header=False), **flags)
    assert data.codes.T.tolist() == [VOTES[:, 2].tolist(), [v or -1 for v in VOTES[:, 0]]]


@pytest.mark.parametrize(
    ("more", "options", "message"),
    [
        ("1,0,Ng,Nay\n", {}, "'1' has the answers 'Yea', 'Nay' at 'Ng'"),
        (",0,Ng,Nay\n", {}, "column 'call' has no value"),
        ("NaN,0,Ng,Nay\n", {}, "column 'call' has no value"),
        ("1,5,Ng,YEA\n", {"groups": "day"}, "groups= has more than one value for '1'"),
        ("", {"long": ["call", "vote"]}, "three different columns"),
    ],
)
def test_bad_long_tables_get_a_message(read, more, options, message):
    with pytest.raises(ValueError, match=message):
        read(LONG.to_csv(index=False) + more, **{"long": COLUMNS} | options)


def test_a_long_table_is_not_taken_for_a_wide_one(read):
    with pytest.raises(ValueError, match=r"each 'subject' and 'item'.*long="):
        read(LONG.rename(columns={"call": "subject", "member": "item"}).to_csv(index=False))


def test_spellings_of_a_name_are_one_unless_both_answer(read):
    data = read("call,member,vote\n1,Léon,0\n2,LÉON,1\n3,Le\u0301on,1\n", long=COLUMNS)
    assert (data.names, len(data)) == (("Léon",), 3)
    assert len(read("call,member,vote\naB,Ng,0\nAb,Ng,0\n", long=COLUMNS)) == 2
