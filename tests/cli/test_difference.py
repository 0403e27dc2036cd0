from pathlib import Path

import numpy as np
import pandas as pd
import pytest


@pytest.fixture
def trial(run):
    """Subjects before and after, in one file with the second visits in reverse, and in two."""
    rng = np.random.default_rng(0)
    before = pd.DataFrame(1 * (rng.random((200, 3)) < 0.25), columns=list("abc"))
    after = before.assign(b=before.b | (rng.random(200) < 0.2), c=rng.permutation(before.c))
    visits = [before.assign(visit="before"), after[::-1].assign(visit="after")]
    pd.concat(visits).to_csv("trial.csv", index_label="subject")
    before.to_csv("before.csv", index=False)
    after[list("cab")].to_csv("after.csv", index=False)
    return run


def test_files_or_a_column_give_the_samples(trial):
    apart = trial.json("difference", "after.csv", "before.csv", "--paired", "--seed", 0)
    within = trial.json("difference", "trial.csv", "--by", "visit", "--paired", "--seed", 0)
    for result in (apart, within):
        first = result["findings"][0]
        assert (result["samples"], result["route"]) == (["after", "before"], "permutation")
        assert (first["names"], first["sample"], first["direction"]) == (["b"], "after", 1)


def test_the_report_names_the_samples(trial):
    trial("difference", "before.csv", "after.csv", "--report", "page.html")
    assert "Do before and after differ?" in Path("page.html").read_text(encoding="utf-8")


def test_refusals_speak_of_flags(trial):
    assert "--by COLUMN" in trial.error("difference", "trial.csv")
    assert "--by names the column 'arm'" in trial.error("difference", "trial.csv", "--by", "arm")
    assert "given twice" in trial.error("difference", "after.csv", "after.csv")
    assert "has the column" in trial.error("difference", "after.csv", "lsat.csv")


def test_a_family_asks_only_about_interactions(trial):
    trial("fit", "before.csv", "--family", "ising", "-o", "model.safetensors")
    for flags in (("--fit", "ising"), ("--model", "model.safetensors")):
        result = trial.json("difference", "before.csv", "after.csv", *flags, "--seed", 0)
        assert (result["question"], result["decided"]) == ("interactions", True)


def test_marks_for_missing_values_suit_the_column_of_samples(run):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.integers(1, 4, (120, 2)), columns=list("ab"))
    table.assign(a=table.a.where(table.index > 5, -9), arm=[1, 2, 99] * 40).to_csv("t.csv")
    flags = ("difference", "t.csv", "--by", "arm", "--keep", 99)
    assert "give --missing -9 to" in run.error(*flags)
    assert run.json(*flags, "--missing", "a=-9")["n_missing"] == 6


def test_a_table_of_counts_is_split_by_its_column(run):
    lines = (f"{arm},{a},{b},{20 + a}\n" for arm in "xy" for a in (0, 1) for b in (0, 1))
    Path("t.csv").write_text("arm,a,b,Freq\n" + "".join(lines))
    assert run.json("difference", "t.csv", "--by", "arm")["n_rows"] == 164
