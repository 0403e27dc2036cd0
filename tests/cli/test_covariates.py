import numpy as np
import pandas as pd
import pytest

import torchstein as ts


@pytest.fixture
def table(run):
    random = np.random.default_rng(0)
    z = pd.DataFrame(
        {"age": random.uniform(20, 70, 600).round(1), "clinic": random.integers(1, 4, 600)}
    )
    odds = np.outer(z["age"] - 45, [0.1, 0, 0])
    answers = pd.DataFrame((random.logistic(size=(600, 3)) < odds) * 1, columns=["a", "b", "c"])
    answers.join(z).to_csv("survey.csv", index=False)
    return answers.join(z)


def test_covariates_go_from_a_file_through_every_command(run, table):
    flags = ("--covariates", "age", "--factors", "clinic")
    run("fit", "survey.csv", "--fit", "ising", "--exclude", "age,clinic", "-o", "plain.model")
    run("fit", "survey.csv", "--fit", "ising", *flags, "-o", "full.model")
    assert list(ts.load("full.model").effects.index) == ["age", "clinic = 2", "clinic = 3"]
    finding = run.json("test", "survey.csv", "--model", "plain.model", *flags, "--seed", 0)[
        "findings"
    ][0]
    assert (finding["covariates"], finding["names"]) == (["age"], ["a"])
    models = ("--model", "plain.model", "--model", "full.model")
    assert run.json("compare", "survey.csv", *models, *flags, "--seed", 0)["best"] == "full.model"
    assert run.json("likelihood", "survey.csv", "--model", "full.model", *flags)["exact"]
    run("sample", "full.model", "--covariates", "survey.csv", "-o", "drawn.csv", "--seed", 0)
    assert pd.read_csv("drawn.csv")["a"].corr(table["age"]) > 0.4
    assert "--covariates" in run.error("sample", "full.model", "-n", 5, "-o", "none.csv")


def test_held_out_rows_keep_their_own_history(run):
    flips = np.random.default_rng(0).random((2000, 2)) < 0.1
    np.save("series.npy", flips.cumsum(0) % 2)
    result = run.json(
        "test", "series.npy", "--fit", "independent", "--lags", 1, "--holdout", 0.2, "--seed", 0
    )
    # Lags taken after the split would leave the first held-out row without its past.
    assert result["rows_used"] == result["n_rows"]


def test_a_long_table_has_one_covariate_for_each_row(table):
    table.reset_index().melt(["index", "age", "clinic"]).to_csv("long.csv", index=False)
    data = ts.read("long.csv", long=["index", "variable", "value"], covariates="age")
    assert data.covariates.values[:, 0].tolist() == table["age"].tolist()


@pytest.mark.parametrize(
    ("cell", "message"), [("NA", "missing"), ("-99", "missing"), ("old", "'old' among numbers")]
)
def test_a_covariate_that_is_not_known_is_refused(table, cell, message):
    table.assign(age=[cell, *table["age"][1:]]).to_csv("holed.csv", index=False)
    with pytest.raises(ValueError, match=f"'age'.*{message}"):
        ts.read("holed.csv", covariates=["age", "clinic"], missing=-99)
