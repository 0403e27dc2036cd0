import json

import pytest
from typer.testing import CliRunner

from torchstein.cli.commands import app
from torchstein.cli.demo import lsat6
from torchstein.files.writing import write_rows


class Command:
    """The command line, run in this process."""

    def __call__(self, *words, status=0):
        outcome = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
        assert outcome.exit_code == status, outcome.output
        return outcome

    def json(self, *words):
        return json.loads(self(*words, "--json").stdout, parse_constant=pytest.fail)

    def error(self, *words):
        """The one message of a refusal."""
        outcome = self(*words, status=2)
        (message,) = [line for line in outcome.stderr.splitlines() if not line.startswith("Note:")]
        assert outcome.stdout == ""
        return message


@pytest.fixture
def run(tmp_path, monkeypatch):
    """The command, in a folder that holds the LSAT answers as lsat.csv."""
    monkeypatch.chdir(tmp_path)
    write_rows("lsat.csv", lsat6())
    return Command()
