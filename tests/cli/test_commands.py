import inspect
import shlex
import subprocess
import sys
from dataclasses import fields
from html import unescape
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import torchstein as ts
from torchstein.cli.options import Reading

QUICK = ("--n-resamples", 39, "--seed", 0)


def test_help_loads_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "torchstein", "test", "--help"]
    outcome = subprocess.run(command, capture_output=True, text=True, check=True)
    loaded = {line.split("|")[-1].strip() for line in outcome.stderr.splitlines()}
    assert "typer" in loaded
    assert loaded.isdisjoint({"torch", "numpy", "pandas", "matplotlib"})
    assert "Usage" in outcome.stdout


def test_every_option_of_read_is_a_flag():
    options = list(inspect.signature(ts.read).parameters)[1:]
    assert {field.name for field in fields(Reading)} == set(options)


class TestTest:
    def test_it_gives_what_python_gives(self, run):
        data = ts.read("lsat.csv")
        result = ts.gof_test(ts.fit(ts.Ising, data, rng=0), data, n_resamples=39, rng=0)
        assert run.json("test", "lsat.csv", "--fit", "ising", *QUICK) == result.to_dict()
        assert run("test", "lsat.csv", "--fit", "ising", *QUICK).stdout == f"{result}\n"

    def test_a_rejection_is_no_failure_and_json_stays_alone(self, run):
        result = run.json("test", "lsat.csv", "--fit", "independent", "--report", "r.html", *QUICK)
        assert result["pvalue"] <= 0.05
        assert "family is rejected" in Path("r.html").read_text(encoding="utf-8")

    def test_a_saved_fit_still_knows_its_rows(self, run):
        run("fit", "lsat.csv", "--family", "ising", "-o", "m.safetensors")
        words = ("test", "lsat.csv", "--model", "m.safetensors", *QUICK)
        assert run.json(*words)["question"] == "family"
        assert run.json(*words, "--no-refit")["question"] == "model"

    def test_the_report_says_how_to_repeat_an_unseeded_run(self, run, monkeypatch):
        words = ["test", "lsat.csv", "--fit", "ising", "--no-refit", "--report", "a b.html"]
        monkeypatch.setattr(sys, "argv", ["torchstein", *words])
        first = run.json(*words)
        page = Path("a b.html").read_text(encoding="utf-8")
        command = unescape(page.partition("<pre>")[2].partition("</pre>")[0])
        assert run.json(*shlex.split(command)[1:]) == first

    def test_holdout_keeps_groups_whole(self, run):
        table = pd.read_csv("lsat.csv").sample(frac=1, random_state=0)
        table.assign(school=np.arange(1000) % 50).to_csv("schools.csv", index=False)
        flags = ("--groups", "school", "--holdout", 0.31)
        result = run.json("test", "schools.csv", "--fit", "ising", *flags, *QUICK)
        assert (result["question"], result["n_rows"]) == ("model", 320)
        assert "680 other rows" in result["notes"][0]

    def test_holdout_numbers_rows_as_the_file_does(self, run):
        table = np.random.default_rng(0).uniform(size=(2000, 40)) < 0.05
        table[1990:] = True
        np.save("rows.npy", table)
        flags = ("--holdout", 0.5, "--independent", "--seed", 0)
        findings = run.json("test", "rows.npy", "--fit", "independent", *flags)["findings"]
        rows = [row for finding in findings for row in finding["rows"]]
        assert rows
        assert min(rows) >= 1990

    def test_a_slow_family_test_is_refused_before_the_fit(self, run, monkeypatch):
        np.save("wide.npy", np.random.default_rng(0).integers(20, size=(5000, 150)))
        monkeypatch.setattr(ts, "fit", lambda *_, **__: pytest.fail("the fit began"))
        assert "--holdout" in run.error("test", "wide.npy", "--fit", "potts")

    def test_chains_that_stick_get_the_same_offer(self, run, monkeypatch):
        def stuck(*_):
            raise ts.MixingError("stuck")

        monkeypatch.setattr("torchstein.sampling.entry.Sampler.draw", stuck)
        words = ("test", "lsat.csv", "--fit", "ising", "--statistic", "kdsd")
        assert "--holdout" in run.error(*words)


class TestFit:
    def test_flags_reach_read_and_fit(self, run):
        Path("graph.csv").write_text("Q3,Q1,Q2\n0,1,0\n1,0,0\n0,0,0\n")
        flags = "--columns Q1,Q2 --columns Q3 --graph graph.csv --l2 0.01 --method exact"
        summary = run.json("fit", "lsat.csv", "--family", "Ising", "-o", "m", *flags.split())
        model = ts.load("m")
        assert model.names == ("Q1", "Q2", "Q3")
        assert model.couplings.nonzero().tolist() == [[0, 2], [2, 0]]
        assert (model.recipe.options["method"], summary["report"]["l2"]) == ("exact", 0.01)

    def test_states_give_labels_their_order(self, run):
        Path("t.csv").write_text("pain,mood\nlow,mid\nhigh,high\nmid,low\nlow,low\n")
        run(
            "fit", "t.csv", "--family", "ordinal", "--states", "low,mid,high", "--header", "-o", "m"
        )
        assert ts.load("m").states[0] == ("low", "mid", "high")

    def test_a_network_takes_terms_and_attributes(self, run):
        Path("ties.edges").write_text("a b\nb c\nc d\nd e\nd f\n")
        Path("nodes.csv").write_text("node,club\nd,y\ne,y\nf,y\na,x\nb,x\nc,x\n")
        flags = ("--terms", "edges,nodematch(club)", "--attributes", "nodes.csv")
        run("fit", "ties.edges", "--family", "ergm", "-o", "m", *flags)
        between, match = ts.load("m").theta.tolist()
        # One of 9 dyads between the clubs is tied, and 4 of the 6 within them.
        assert between == pytest.approx(np.log(1 / 8), abs=0.3)
        assert between + match == pytest.approx(np.log(4 / 2), abs=0.3)

    def test_a_warning_is_one_line_about_flags(self, run):
        outcome = run("fit", "lsat.csv", "--family", "ising", "-o", "m", "--max-iter", 1)
        assert outcome.stderr.startswith("Warning: the fit of Ising stopped")
        assert len(outcome.stderr.splitlines()) == 1


def test_each_latent_family_gets_its_own_flag(run):
    words = ("compare", "lsat.csv", "--fit", "latent-trait", "--fit", "latent-class")
    assert len(run.json(*words, "--equal-slopes", "--n-classes", 3, "--n-folds", 2)["table"]) == 2
    run.json("fit", "lsat.csv", "--fit", "latenttrait", "--equal-slopes", "-o", "rasch")
    assert ts.load("rasch").equal_slopes


def test_compare_takes_families_and_files(run):
    ts.save(ts.Ising(np.zeros((5, 5))), "coins")
    words = ("compare", "lsat.csv", "--fit", "ising", "--fit", "rbm", "--model", "coins")
    result = run.json(*words, "--n-hidden", 1, "--n-folds", 2, "--seed", 0, "--report", "r.html")
    last = result["table"][-1]
    assert (last["model"], last["loss"]) == ("coins", pytest.approx(5 * np.log(2)))
    assert "coins" in Path("r.html").read_text(encoding="utf-8")


def test_a_sample_reads_back_and_its_names_are_no_formulas(run):
    model = ts.Ising(np.zeros((2, 2)), [1.0, -1.0], names=["=1+1", "@b"])
    ts.save(model, "m")
    run("sample", "m", "-n", 50, "-o", "rows.csv", "--seed", 3)
    assert model.encode(ts.read("rows.csv")).codes.equal(
        model.encode(ts.sample(model, 50, rng=3)).codes
    )
    assert not any(name.startswith(("=", "@")) for name in pd.read_csv("rows.csv").columns)


class TestBound:
    @pytest.fixture(autouse=True)
    def rings(self, run):
        ring = np.roll(np.eye(8), 1, 0) + np.roll(np.eye(8), -1, 0)
        for name, coupling in (("a", 0.2), ("b", 0.25), ("cold", 2.0)):
            ts.save(ts.Ising(coupling * ring), name)

    @pytest.mark.parametrize("constants", ["0.5", ",".join(["0.5"] * 8)])
    def test_it_gives_the_known_values(self, run, constants):
        methods = run.json("bound", "a", "b", "--lipschitz", constants)["by_method"]
        assert methods["dobrushin"] == pytest.approx(0.143932, abs=1e-6)
        assert methods["spectral"] == pytest.approx(1 / 3)

    def test_a_failed_condition_is_a_result(self, run):
        result = run.json("bound", "cold", "cold", "--lipschitz", "magnetisation")
        assert result["by_method"]["spectral"] is None
        assert result["reasons"]["spectral"]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("test lsat.csv", "either --fit FAMILY or --model FILE"),
        ("test lsat.csv --fit ising --model m", "either --fit FAMILY or --model FILE"),
        ("test lsat.csv --fit isling", "no family 'isling'"),
        ("test lsat.csv --fit energymodel", "fitted in Python"),
        ("test absent.csv --fit ising", "absent.csv: No such file"),
        ("test . --fit ising", "folder"),
        ("test lsat.csv --fit ising --columns Q9", "'Q9'"),
        ("test lsat.csv --fit ising --site-axis 1", "--site-axis has no meaning"),
        ("test lsat.csv --fit ising --holdout 1", "--holdout must lie between"),
        ("test lsat.csv --fit ising --holdout 0.5 --refit", "give one of them"),
        ("test lsat.csv --fit ising --l1 much", "l1 must be a number"),
        ("test lsat.csv --fit ising --n-hidden 2", "n_hidden"),
        ("test lsat.csv --fit ising --statistic best", "statistic"),
        ("test lsat.csv --fit ising --device abacus", "--device abacus is not available"),
        ("test lsat.csv --fit ising --groups Q1 --independent", "contradict"),
        ("test lsat.csv --model m --l1 0.1", "--l1 needs --fit"),
        ("test lsat.csv --model m", "5 columns, but the model has 4"),
        ("test lsat.csv --model cut", "cut"),
        ("test empty.csv --fit ising", "empty.csv"),
        ("test three.csv --fit ising", "'b'"),
        ("compare lsat.csv --fit ising", "two or more"),
        ("compare lsat.csv --fit ising --fit ising", "two or more different"),
        ("compare lsat.csv --fit ising --fit potts --n-hidden 2", "--n-hidden applies to none"),
        ("sample m -n 5 -o rows.docx", "cannot write rows.docx"),
        ("sample m -n 100000000000 -o rows.csv", "limit"),
        ("bound m lsat.csv", "lsat.csv"),
        ("bound m m --lipschitz 1,x,1,1", "lipschitz"),
    ],
)
def test_bad_input_gets_one_message(run, command, message):
    ts.save(ts.Ising.lattice((2, 2), coupling=0.1, periodic=False), "m")
    Path("cut").write_bytes(Path("m").read_bytes()[:-5])
    Path("empty.csv").touch()
    Path("three.csv").write_text("a,b\n0,0\n1,1\n0,2\n1,0\n")
    assert message in run.error(*command.split())


@pytest.mark.parametrize(
    "command",
    [
        "fit lsat.csv --family ising -o",
        "test lsat.csv --fit ising --report",
        "compare lsat.csv --fit ising --fit potts --report",
        "sample lsat.csv -n 5 -o",
    ],
)
@pytest.mark.parametrize("output", ["./lsat.csv", "link.csv", "absent/out.csv", "."])
def test_an_output_is_checked_before_anything_is_read(run, monkeypatch, command, output):
    before = Path("lsat.csv").read_bytes()
    Path("link.csv").symlink_to("lsat.csv")
    for name in ("read", "load"):
        monkeypatch.setattr(ts, name, lambda *_, **__: pytest.fail("the work began"))
    assert "cannot write" in run.error(*command.split(), output)
    assert Path("lsat.csv").read_bytes() == before


def test_the_graph_that_a_lasso_kept_can_be_tested(run):
    words = ("test", "lsat.csv", "--fit", "ising", "--l1", 0.05, "--own-graph", "--seed", 0)
    assert "of 10 edges" in run.json(*words)["hypothesis"]
    assert "--own-graph" in run.error(*words, "--no-refit")
