import sys

import numpy as np
import pandas as pd
import pyreadstat
import pytest
import rdata
from rdata.conversion import to_r

import torchstein as ts

SURVEY = pd.DataFrame(
    {
        "id": np.arange(1.0, 61),
        "smokes": [1.0, 2, 2] * 20,
        "often": [1.0, 2, 3, 2, 1, 3, 2, 1, 3, 9] * 6,
        "likes": [1.0, 2, 3, 4] * 15,
    }
)
LABELS = {
    "smokes": {1: "Yes", 2: "No"},
    "often": {1: "never", 2: "at times", 3: "always", 9: "refused"},
    "likes": {1: "not at all", 4: "a lot"},
}
STATES = (("No", "Yes"), ("never", "at times", "always"), (1, 2, 3, 4))


def check(data, states=STATES):
    assert (data.names, data.states) == (("smokes", "often", "likes"), states)
    assert data.codes[:, 1].tolist() == [0, 1, 2, 1, 0, 2, 1, 0, 2, -1] * 6
    assert data.codes[:3, 0].tolist() == ([1, 0, 0] if states[0] == STATES[0] else [0, 1, 1])
    assert all(data.ordered)


@pytest.mark.parametrize("name", ["survey.sav", "survey"])
def test_spss_labels_and_declared_codes(tmp_path, name):
    path = tmp_path / name
    pyreadstat.write_sav(SURVEY, path, variable_value_labels=LABELS, missing_ranges={"often": [9]})
    check(ts.read(path))
    assert ts.read(path, columns="often", states=[1, 2, 3]).states == ((1, 2, 3),)


def test_a_code_that_stata_labels_but_does_not_declare(tmp_path):
    path = tmp_path / "survey.dta"
    SURVEY.astype(int).to_stata(path, write_index=False, value_labels=LABELS)
    with pytest.raises(ValueError, match=r"missing=\[9\]"):
        ts.read(path)
    for missing in (9, "Refused", {"often": "9"}):
        check(ts.read(path, missing=missing))
    assert ts.read(path, keep=9).states[1][-1] == "refused"


def test_stata_missing_values_with_letters(tmp_path):
    frame = SURVEY.astype({"often": object}).replace({"often": {9: "a"}})
    labels = LABELS | {"often": {1: "never", 2: "at times", 3: "always", "a": "refused"}}
    path = tmp_path / "survey.dta"
    pyreadstat.write_dta(
        frame, path, variable_value_labels=labels, missing_user_values={"often": ["a"]}
    )
    check(ts.read(path))


def test_sas_transport(tmp_path):
    pyreadstat.write_xport(SURVEY, tmp_path / "survey.xpt")
    check(ts.read(tmp_path / "survey.xpt", missing=9), ((1, 2), (1, 2, 3), (1, 2, 3, 4)))


@pytest.mark.parametrize("compression", ["gzip", "bzip2", "xz"])
def test_r_factors(tmp_path, compression):
    frame = SURVEY.assign(
        smokes=pd.Categorical(SURVEY["smokes"].map(LABELS["smokes"])),
        often=SURVEY["often"]
        .map(LABELS["often"])
        .astype("string[python]")
        .replace("refused", None),
    )
    rdata.write_rds(tmp_path / "one.rds", frame, compression=compression)
    assert ts.read(tmp_path / "one.rds").n_missing == 6
    path = tmp_path / "two.RData"
    rdata.write_rda(path, {"survey": frame, "s": {"votes": np.eye(3)}}, compression=compression)
    with pytest.raises(ValueError, match=r"variable=.*'survey'.*'s\$votes'"):
        ts.read(path)
    assert np.asarray(ts.read(path, variable="survey"))[1].tolist() == ["No", "at times", 2]
    assert ts.read(path, variable="s$votes").codes.tolist() == np.eye(3).tolist()


def with_attributes(value, **attributes):
    """An R object that rdata cannot write by itself."""
    made = to_r.convert_python_to_r_object(value)
    convert = to_r.ConverterFromPythonToR()
    members = [
        (convert.convert_to_r_sym(k), v if hasattr(v, "info") else convert.convert_to_r_object(v))
        for k, v in attributes.items()
    ]
    made.attributes = to_r.build_r_list(members)
    made.info.attributes, made.info.object = True, "class" in attributes
    return made


def test_r_columns_that_haven_labelled(tmp_path):
    content = to_r.convert_python_to_r_data(SURVEY)
    for k, (name, table) in enumerate(LABELS.items(), 1):
        content.object.value[k] = with_attributes(
            SURVEY[name].to_numpy(),
            labels=with_attributes(np.array(list(table), float), names=np.array([*table.values()])),
            na_values=np.array([9.0]),
            **{"class": np.array(["haven_labelled_spss", "haven_labelled", "vctrs_vctr"])},
        )
    rdata.unparser.unparse_file(tmp_path / "survey.rds", content)
    check(ts.read(tmp_path / "survey.rds"))


def test_an_r_contingency_table_gives_its_rows(tmp_path):
    content = to_r.convert_python_to_r_data(0)
    content.object = with_attributes(
        np.array([3.0, 1, 0, 2]),
        dim=np.array([2, 2], np.int32),
        dimnames={"a": np.array(["no", "yes"]), "b": np.array(["no", "yes"])},
        **{"class": np.array(["table"])},
    )
    rdata.unparser.unparse_file(tmp_path / "table.rds", content)
    assert ts.read(tmp_path / "table.rds").codes.tolist() == [[0, 0]] * 3 + [[1, 0]] + [[1, 1]] * 2


@pytest.mark.parametrize("name", ["x.sav", "x.dta", "x.xpt", "x.rds"])
def test_a_damaged_file_and_an_absent_library(read, monkeypatch, name):
    with pytest.raises(ValueError, match="damaged"):
        read(b"\1\2" * 200, name)
    for library in ("pyreadstat", "rdata"):
        monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(ImportError, match=r"torchstein\[formats\]"):
        read(b"\1\2" * 200, name)
