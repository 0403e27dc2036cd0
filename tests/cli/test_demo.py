from typer.testing import CliRunner

import torchstein as ts
from torchstein.cli.commands import app
from torchstein.cli.demo import lsat6


def test_the_demo_shows_its_three_outcomes():
    outcome = CliRunner().invoke(app, ["demo"], catch_exceptions=False)
    _, independent, ising, lattice = outcome.stdout.split(">>> ")
    assert outcome.exit_code == 0
    assert "The model family is rejected" in independent
    assert "The model family is not rejected" in ising
    assert "This model is rejected" in lattice
    assert "1. pair (0, 55)" in lattice


def test_the_counts_are_those_of_the_published_rows(shared):
    published = ts.read(shared / "data" / "lsat6" / "lsat6.csv")
    assert lsat6().codes.equal(published.codes)
