import base64
import os
import shutil
import subprocess
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest

import torchstein as ts
from tests.results.examples import AWKWARD_NAMES, make_result
from torchstein.cli.demo import lsat6
from torchstein.report import write_report
from torchstein.results import pages


class Page(HTMLParser):
    """The tags, links and text of a page."""

    def __init__(self, html):
        super().__init__()
        self.tags, self.links, self.text = [], [], ""
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.links += [value for name, value in attrs if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data

    def figure_text(self):
        (link,) = self.links
        kind, content = link.split(",")
        assert kind == "data:image/svg+xml;base64"
        return " ".join(ElementTree.fromstring(base64.b64decode(content)).itertext())


@pytest.fixture(scope="module")
def awkward_report(tmp_path_factory):
    path = tmp_path_factory.mktemp("report") / "report.html"
    result = make_result(names=AWKWARD_NAMES, notes=("<i>note</i>",))
    write_report(result, path, title="</title><script>", command="torchstein '<i>'")
    return path


def test_the_page_is_self_contained_and_names_stay_text(awkward_report):
    page = Page(awkward_report.read_text(encoding="utf-8"))
    assert {"script", "link", "i"}.isdisjoint(page.tags)
    assert "This model is rejected" in page.text
    assert AWKWARD_NAMES[0] in page.text
    assert "$x^$" in page.figure_text()
    assert "症状 {{ 7 * 7 }}" in page.figure_text()


@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not installed")
def test_a_browser_reads_names_as_text(awkward_report, tmp_path):
    flags = (
        "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
        "--disable-component-update --disable-sync --dump-dom"
    )
    command = ["chromium", *flags.split(), f"--user-data-dir={tmp_path}", awkward_report.as_uri()]
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        command.append("--no-sandbox")
    page = Page(subprocess.run(command, capture_output=True, timeout=120).stdout.decode())
    assert AWKWARD_NAMES[0] in page.text
    assert "script" not in page.tags
    assert page.tags.count("img") == 1


def test_a_comparison_shows_every_candidate(tmp_path):
    comparison = ts.compare({"<b>$^$": "independent", "pairs": "ising"}, lsat6(), rng=0)
    write_report(comparison, tmp_path / "report.html")
    page = Page((tmp_path / "report.html").read_text(encoding="utf-8"))
    assert "b" not in page.tags
    assert comparison.headline in page.text
    for name, loss in comparison.table["loss"].items():
        assert f"{name}{loss:.4f}" in page.text
        assert name in page.figure_text()


def test_a_failure_leaves_the_old_page(tmp_path, monkeypatch):
    path = tmp_path / "report.html"
    path.write_text("old")
    # A lone surrogate cannot be encoded, so the write fails once the file is open.
    monkeypatch.setattr(pages, "render", lambda *_, **__: "\ud800")
    with pytest.raises(UnicodeEncodeError):
        write_report(make_result(), path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_other_objects_are_refused(tmp_path):
    with pytest.raises(ValueError, match="gof_test or compare, not dict"):
        write_report({}, tmp_path / "report.html")
