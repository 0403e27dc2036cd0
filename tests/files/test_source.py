import gzip
import os
import threading
import tracemalloc
import zipfile

import pytest

import torchstein as ts
from torchstein._support import limits
from torchstein.files.atomic import atomic_write


@pytest.mark.parametrize("name", ["x.csv.gz", "x.npz", "x.xlsx"])
def test_a_compressed_file_is_refused_before_it_is_unpacked(tmp_path, monkeypatch, name):
    import openpyxl  # noqa: F401

    monkeypatch.setattr(limits, "MAX_UNPACKED_BYTES", 2**24)
    path, content, read = tmp_path / name, b"0,1\n" * 2**23, ts.read
    if name.endswith(".gz"):
        # The last member declares a small size.
        path.write_bytes(gzip.compress(content, 1) + gzip.compress(b"0,1\n"))
    else:
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
            archive.writestr("x.npy", content)
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="unpacks to more than the limit"):
            read(path)
        assert tracemalloc.get_traced_memory()[1] < 2**23
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("limit", "message"),
    [
        ("MAX_FILE_BYTES", "bytes are more than the limit"),
        ("MAX_LINE", "line is longer"),
        ("MAX_SITES", "sites are more than the limit"),
        ("MAX_CELLS", "values in memory"),
    ],
)
def test_limits(read, monkeypatch, limit, message):
    monkeypatch.setattr(limits, limit, 5)
    with pytest.raises(ValueError, match=message):
        read("0,1,0,1,0,1\n" * 3)


def test_a_truncated_gzip_file(read):
    with pytest.raises(ValueError, match="damaged or cut short"):
        read(gzip.compress(b"0,1\n" * 1000)[:-12])


def test_a_folder_and_an_absent_file(tmp_path):
    with pytest.raises(ValueError, match="is a folder"):
        ts.read(tmp_path)
    with pytest.raises(FileNotFoundError):
        ts.read(tmp_path / "absent.csv")


def test_a_character_on_the_edge_of_the_first_block(read):
    line = "é" * 500 + "," + "ü" * 500 + "\n"
    assert read("a,b\n" + line * 600).states[0] == ("é" * 500, "ü" * 500)
    assert read("a,bc\n" + line * 600).states[0] == ("é" * 500, "ü" * 500)


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_pipes_are_read_and_written(tmp_path):
    os.mkfifo(path := tmp_path / "pipe")

    def send():
        with atomic_write(path) as file:
            file.write(b"a,b\n0,1\n")

    threading.Thread(target=send, daemon=True).start()
    assert ts.read(path).codes.tolist() == [[0, 1]]
    assert path.is_fifo()


def test_a_failed_write_leaves_the_old_file_alone(write, tmp_path):
    path = write("old")
    with pytest.raises(KeyboardInterrupt), atomic_write(path) as file:  # noqa: PT012
        file.write(b"new")
        raise KeyboardInterrupt
    assert (path.read_text(), list(tmp_path.iterdir())) == ("old", [path])
    with pytest.raises(ValueError, match="cannot write"), atomic_write(tmp_path / "no/folder"):
        pass
