import dimod
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import torchstein as ts

BQM = dimod.BQM({"a": 1.5, "b": -1.5, "c": 1.0}, {("a", "b"): 0.5, ("b", "c"): -0.5}, 0, "SPIN")
MODEL = ts.convert.from_dimod(BQM)


@pytest.fixture(scope="module")
def frame():
    return pd.DataFrame(ts.sample(MODEL, 500, rng=0).numpy().astype(int), columns=MODEL.names)


def test_other_tables_are_matched_by_name(frame):
    turned = frame[["c", "a", "b"]]
    reads = dimod.SampleSet.from_samples_bqm(turned.to_dict("records"), BQM)
    for table in (
        pa.Table.from_pandas(turned),
        pa.RecordBatch.from_pandas(turned),
        turned.to_dict("list"),
        turned.to_dict("records"),
        reads,
        reads.to_pandas_dataframe(),
        list(reads.samples(sorted_by=None)),
    ):
        for data in (MODEL.encode(table), ts.as_data(table).select(MODEL.names)):
            assert np.asarray(data).tolist() == frame.to_numpy().tolist()
            assert not data.independent


def test_aggregated_reads_count_as_their_rows(frame, tmp_path):
    reads = dimod.SampleSet.from_samples_bqm(frame.to_dict("records"), BQM).aggregate()
    table = reads.to_pandas_dataframe()
    counts, sites = table["num_occurrences"], table[list(MODEL.names)]
    table.to_csv(tmp_path / "reads.csv")
    right = ts.gof_test(MODEL, sites, counts=counts, rng=0)
    for rows, options in [
        (reads, {}),
        (table, {}),
        (table, {"counts": counts}),
        (ts.read(tmp_path / "reads.csv"), {}),
    ]:
        result = ts.gof_test(MODEL, rows, rng=0, **options)
        assert (result.n_rows, result.pvalue) == (500, right.pvalue)
    assert ts.as_data(table).shape == ts.as_data(table, counts=counts).shape == (500, 3)
    assert len(ts.as_data(table, weights=counts)) == len(table)
    assert len(ts.as_data(table, groups=range(len(table))).groups) == 500
