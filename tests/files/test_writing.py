import csv

import numpy as np
import pytest

import torchstein as ts
from torchstein.files.alignments import PROTEIN
from torchstein.files.writing import write_rows

RANDOM = np.random.default_rng(0)
TABLES = {
    "spins": ts.as_data(RANDOM.choice([-1, 1], (20, 3))),
    "missing": ts.as_data(RANDOM.choice([1, 2, 3, np.nan], (20, 2))),
    "labels": ts.as_data(RANDOM.choice(["a, b", "=c", "-d"], (20, 2)), names=["é;x", "y"]),
    "protein": ts.as_data(["-AC", "NA-", "YWC"] * 7, names=["24", "25", "27"]),
}


@pytest.mark.parametrize("suffix", ["csv", "tsv.gz", "xlsx", "npy", "parquet"])
@pytest.mark.parametrize("data", TABLES.values(), ids=TABLES)
def test_rows_read_back(tmp_path, data, suffix):
    write_rows(path := tmp_path / f"rows.{suffix}", data)
    again = ts.read(path)
    assert (again.states, again.codes.tolist()) == (data.states, data.codes.tolist())
    assert suffix == "npy" or again.names == data.names


def test_fasta(tmp_path):
    data = ts.as_data([["-", "W"], ["E", None]], states=PROTEIN)
    write_rows(path := tmp_path / "rows.fasta", data)
    assert ts.read(path).codes.tolist() == data.codes.tolist()
    with pytest.raises(ValueError, match="single letters"):
        write_rows(path, TABLES["spins"])


def test_names_stay_text_in_a_spreadsheet(tmp_path):
    names = ("=1+1", "+a", "-b", "@SUM(A1)", "'=quoted")
    write_rows(path := tmp_path / "rows.csv", ts.as_data([[-1, 1, 1, 1, 1]], names=names))
    header, row = csv.reader(path.read_text().splitlines())
    assert all(cell.startswith("'") for cell in header)
    assert row[0] == "-1"
    assert ts.read(path).names == names


def test_an_unknown_suffix(tmp_path):
    with pytest.raises(ValueError, match=r"written as \.csv"):
        write_rows(tmp_path / "rows.docx", TABLES["spins"])


def test_a_state_called_na_is_not_written_like_a_missing_value(tmp_path):
    data = ts.as_data([["EU", 0], ["NA", 1], [None, 1]], names=["region", "buys"])
    write_rows(tmp_path / "rows.csv", data)
    assert ts.read(tmp_path / "rows.csv", keep="NA").codes.tolist() == data.codes.tolist()
