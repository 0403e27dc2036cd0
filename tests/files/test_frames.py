import json

import numpy as np
import pandas as pd
import pytest

import torchstein as ts

BITS = np.random.default_rng(0).integers(0, 2, (30, 3))
FRAME = pd.DataFrame({"id": range(1, 31), "a": BITS[:, 0], "b": BITS[:, 1], "c": BITS[:, 2] > 0})
FRAME.loc[2, "a"] = np.nan
CODES = BITS.copy()
CODES[2, 0] = -1
RECORDS = json.loads(FRAME.to_json(orient="records"))

LAYOUTS = {
    **{o: FRAME.to_json(orient=o) for o in ("records", "columns", "index", "split", "table")},
    "lines": FRAME.to_json(orient="records", lines=True),
    "lists": json.dumps(FRAME.to_dict("list")),
    "header": json.dumps([list(FRAME), *(list(row.values()) for row in RECORDS)]),
    "wrapped": json.dumps({"status": "ok", "results": RECORDS}, indent=2),
    "absent keys": json.dumps([{k: v for k, v in r.items() if v is not None} for r in RECORDS]),
}


@pytest.mark.parametrize("content", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize("name", ["rows.json", "rows.txt"])
def test_every_layout_of_json(read, content, name):
    data = read(content, name)
    assert (data.names, data.codes.tolist()) == (("a", "b", "c"), CODES.tolist())


def test_json_without_names_and_with_nested_keys(read):
    for content in (json.dumps(BITS.tolist()), "\n".join(map(json.dumps, BITS.tolist()))):
        assert read(content, "rows.jsonl").codes.tolist() == BITS.tolist()
    assert read('[{"q": {"a": 0, "b": 1}}, {"q": {"a": 1}}]', "x.json").names == ("q.a", "q.b")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"a": 1}\n{"a": ', "not JSON.*line 2"),
        ('{"x": [{"a": 1}], "y": [{"a": 0}]}', "variable=, of 'x', 'y'"),
        ('[{"a": [1, 2]}, {"a": [0]}]', "'a' holds lists"),
        ("[[0, 1], [0]]", "lists of one length"),
        ('{"x": {"a": 1, "b": 0}, "y": {"a": 0, "b": 0}}', "which keys are the rows"),
    ],
)
def test_bad_json_gets_a_message(read, content, message):
    with pytest.raises(ValueError, match=message):
        read(content, "rows.json")


@pytest.mark.parametrize("name", ["rows.feather", "rows"])
def test_feather(tmp_path, name):
    pain = pd.Categorical.from_codes(BITS[:, 0], ["low", "high"], ordered=True)
    FRAME.assign(pain=pain).to_feather(tmp_path / name)
    data = ts.read(tmp_path / name)
    assert (data.codes[:, :3].tolist(), data.states[3]) == (CODES.tolist(), ("low", "high"))
