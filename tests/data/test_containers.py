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


@pytest.mark.parametrize("name", ["Freq", "count", "n"])
def test_a_frame_of_patterns_counts_as_its_rows(frame, name):
    table = frame.value_counts().reset_index(name=name).astype({name: float})
    right = ts.gof_test(MODEL, table[list(MODEL.names)], counts=table[name], rng=0)
    for rows, options in [
        (table, {}),
        (table.reset_index(), {}),
        (table, {"counts": table[name]}),
    ]:
        result = ts.gof_test(MODEL, rows, rng=0, **options)
        assert (result.n_rows, result.pvalue) == (500, right.pvalue)
    fitted = ts.fit(ts.Potts, table)
    assert (fitted.names, fitted.recipe.n_rows) == (MODEL.names, 500)
    assert ts.as_data(table, names="abcd").shape == table.shape
    with pytest.raises(ValueError, match="'Freq' may say how often"):
        ts.as_data(table.drop(columns="c").rename(columns={name: "Freq"}))


def test_an_item_with_the_name_of_counts_is_not_taken_for_them():
    rng = np.random.default_rng(0)
    survey = pd.DataFrame(rng.integers(1, 6, (60, 12))).add_prefix("q")
    assert ts.as_data(survey.assign(frequency=survey.q0)).shape == (60, 13)
    assert ts.as_data(survey[["q0"]].assign(n=rng.integers(9, size=60))).shape == (60, 2)
    assert len(ts.as_data(survey.assign(n=[9] + [1] * 59))) == 68
    with pytest.raises(ValueError, match=r"'n' may say how often.*counts="):
        ts.as_data(survey.assign(n=rng.integers(7, size=60)))


def test_a_frame_that_starts_with_its_questions_is_refused():
    answers = np.random.default_rng(0).choice(["agree", "unsure", "disagree"], (30, 3)).tolist()
    questions = ["I sleep well", "I eat well", "I feel well"]
    table = pd.DataFrame([questions, *answers], columns=list("abc"))
    with pytest.raises(ValueError, match=r"'I sleep well'.*second header.*keep="):
        ts.fit(ts.Potts, table)
    assert len(ts.as_data(table, keep=questions)) == len(ts.as_data(table[1:])) + 1


def test_a_frame_of_patterns_takes_marks_for_its_own_lines(frame):
    table = frame.value_counts().reset_index(name="Freq")
    assert ts.difference_test(table, by="a", rng=0).n_rows == 500
    assert ts.difference_test(table, by="a", weights="Freq", rng=0).n_rows == len(table)
    for marks, n_rows in [({"groups": table.index}, 500), ({"weights": table.Freq}, len(table))]:
        monitor = ts.Monitor(MODEL, rng=0, likelihood=False)
        monitor.update(table, **marks)
        assert monitor.compute().n_rows == n_rows
