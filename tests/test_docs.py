"""The manual's examples print what it shows, and its site builds."""

import re
import subprocess
import sys
from pathlib import Path

import matplotlib
import pytest
from matplotlib import pyplot

import torchstein as ts
from tests import examples
from torchstein.goodness.tails.parities import searched_orders
from torchstein.probes.terms import widest_order

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if examples.EXAMPLE.search(page.read_text(encoding="utf-8"))],
    ids=lambda page: page.relative_to(ROOT).as_posix().removeprefix("docs/"),
)
def test_examples_print_what_is_shown(page, tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    matplotlib.use("agg")
    (examples.rewrite if request.config.getoption("--rewrite") else examples.check)(page)
    pyplot.close("all")


def test_a_broken_example_is_caught_at_its_line(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("```python\nx = 0\n```\n\n```py\nskipped\n```\n\n```python\n1 / x\n```\n")
    with pytest.raises(ZeroDivisionError) as caught:
        examples.check(page)
    assert caught.traceback[-1].lineno + 1 == 10


def test_stale_output_is_caught_and_rewritten(tmp_path):
    page = tmp_path / "page.md"
    text = "```python\nprint(2)\n```\n\n```text\n{}```\n\nA formula:\n\n```text\na + b\n```\n"
    page.write_text(text.format("3\n"))
    with pytest.raises(AssertionError, match=r"page\.md:5 shows"):
        examples.check(page)
    examples.rewrite(page)
    assert page.read_text() == text.format("2\n")
    examples.check(page)


@pytest.mark.parametrize(
    ("shown", "printed", "same"),
    [
        ("observed 0.0593,\n   expected 8.2", "observed 0.06, expected 8.3", True),
        ("1,500 rows, p = 1.1e-05", "1,500 rows, p = 1.2e-05", True),
        ("× 230 (48 to 940)", "× 240 (47 to 950)", True),
        ("is rejected", "is not rejected", False),
        ("pair (3, 16)", "pair (3, 17)", False),
        ("p = 0.04", "p = 0.4", False),
        ("at least 0.03", "at least 0", False),
        ("expected -0.4", "expected 0.4", False),
        ("0.5", "0.5 0.5", False),
    ],
)
def test_output_may_differ_only_by_rounding(shown, printed, same):
    assert examples.agree(shown, printed) == same


def test_the_reference_lists_every_public_name():
    text = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
    listed = {path.rpartition(".")[2] for path in re.findall(r"^::: (\S+)", text, re.MULTILINE)}
    assert set(ts.__all__) - listed == set()


def test_the_site_builds_without_a_broken_link(tmp_path):
    command = [sys.executable, "-m", "mkdocs", "build", "--site-dir", str(tmp_path)]
    built = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert built.returncode == 0, built.stderr
    assert "gof_test" in (tmp_path / "api" / "index.html").read_text(encoding="utf-8")
    assert (tmp_path / "index.html").exists()


def test_the_method_says_how_far_the_search_reaches():
    text = (ROOT / "docs" / "method" / "test.md").read_text(encoding="utf-8")
    table = text.partition("### How far the search reaches")[2].partition("Categorical")[0]
    lasts = [int(n.replace(",", "")) for n in re.findall(r"to ([\d,]+) \| every", table)]
    assert [widest_order(n) for n in lasts] == [12, 5, 4, 3, 2]
    assert all(widest_order(n + 1) < widest_order(n) for n in (lasts[0], *lasts[2:]))
    beyond = [int(n.replace(",", "")) for n in re.findall(r"up to ([\d,]+) sites \|", table)]
    assert [(list(searched_orders(n)), len(searched_orders(n + 1))) for n in beyond] == [
        ([order], 0) for order in (4, 3, 2)
    ]
