"""The gallery's data reaches the cache, from a server that the test runs on loopback."""

import hashlib
import re
import threading
import zipfile
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import pytest
import rdata

import torchstein as ts
from experiments.gallery import sources
from experiments.gallery.sources import SOURCES, Download, Members, data_file

TABLE = b"a,b\n0,1\n1,1\n"


def sha256(content):
    return hashlib.sha256(content).hexdigest()


@pytest.fixture
def publisher(tmp_path, monkeypatch):
    """A served folder, with its address, the paths that were asked for, and an empty cache."""
    folder, cache, asked = tmp_path / "published", tmp_path / "cache", []
    folder.mkdir()

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            asked.append(self.path)

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(sources.pooch, "os_cache", lambda _: cache)
    monkeypatch.setattr(sources, "SOURCES", {})
    with HTTPServer(("127.0.0.1", 0), partial(Handler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        yield SimpleNamespace(folder=folder, url=url, asked=asked, cache=cache / "gallery")
        server.shutdown()


def fetch(source, folder=Path("nowhere")):
    sources.SOURCES["set/table.csv"] = source
    return data_file(folder, "set/table.csv")


def test_a_file_is_fetched_once_and_again_if_it_is_damaged(publisher):
    (publisher.folder / "t.csv").write_bytes(TABLE)
    source = Download(f"{publisher.url}/t.csv", sha256(TABLE))
    assert fetch(source).read_bytes() == fetch(source).read_bytes() == TABLE
    assert publisher.asked == ["/t.csv"]
    fetch(source).write_bytes(b"damaged")
    assert fetch(source).read_bytes() == TABLE


def test_a_local_copy_needs_no_server(publisher, tmp_path):
    (tmp_path / "set").mkdir()
    (tmp_path / "set" / "table.csv").write_bytes(TABLE)
    assert fetch(Download(f"{publisher.url}/t.csv", None), tmp_path).read_bytes() == TABLE
    assert publisher.asked == []


@pytest.mark.parametrize(("name", "cause"), [("t.csv", "does not match"), ("gone.csv", "404")])
def test_a_changed_or_absent_file_is_explained_and_not_kept(publisher, name, cause):
    (publisher.folder / "t.csv").write_bytes(TABLE + b"0,0\n")
    with pytest.raises(SystemExit, match=rf"(?s){cause}.*--data FOLDER"):
        fetch(Download(f"{publisher.url}/{name}", sha256(TABLE)))
    assert list(publisher.cache.iterdir()) == []


@pytest.mark.filterwarnings("ignore:Unknown encoding")
def test_an_r_file_stands_for_its_table(publisher):
    frame = pd.DataFrame({"group": [0, 1, 1], "avoid": [1, 0, 1], "forget": [0, 0, 1]})
    rdata.write_rda(publisher.folder / "T.rda", {"T": frame})
    data = ts.read(fetch(Download(f"{publisher.url}/T.rda", None)), exclude="group")
    assert data.names == ("avoid", "forget")
    assert data.codes.tolist() == [[1, 0], [0, 0], [1, 1]]


def test_recordings_are_picked_from_their_archive_and_checked(publisher):
    with zipfile.ZipFile(publisher.folder / "all.zip", "w") as archive:
        for name in ("recordings/3_theo_14.wav", "recordings/3_theo_15.wav", "README.md"):
            archive.writestr(f"top/{name}", b"sound")
    members = partial(Members, f"{publisher.url}/all.zip", SOURCES["speech/fsdd.zip"].pattern)
    with pytest.raises(SystemExit, match="checksum"):
        fetch(members(sha256(b"other")))
    assert list(publisher.cache.iterdir()) == []
    for _ in range(2):
        with zipfile.ZipFile(fetch(members(sha256(b"3_theo_14.wavsound")))) as archive:
            assert archive.namelist() == ["3_theo_14.wav"]
    assert len(publisher.asked) == 2


def test_a_packaged_table_is_written_out(publisher):
    data = ts.read(fetch(SOURCES["lsat6/lsat6.csv"]))
    assert data.codes.sum(0).tolist() == [924, 709, 553, 763, 870]


def test_every_download_has_a_checksum_or_a_commit():
    downloads = [source for source in SOURCES.values() if isinstance(source, Download)]
    assert all(s.checksum or re.search("/[0-9a-f]{40}/", s.url) for s in downloads)
