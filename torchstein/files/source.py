"""Opening a file: compression, the limits on size, and bytes to text."""

import bz2
import gzip
import lzma
import os
import re
import shutil
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from io import BufferedIOBase
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TextIO

from torchstein._support import limits

_BLOCK = 2**20
_NOT_ASCII = bytes(range(128, 256))
# Likeliest first. A table is not prose, so the library's own ranking says little about it.
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252", "utf_16_le", "utf_16_be"]
_PACKINGS: dict[bytes, Any] = {rb"\x1f\x8b\x08": gzip, rb"BZh\d1AY&SY": bz2, rb"\xfd7zXZ\0": lzma}


@dataclass(frozen=True)
class Source:
    """An unpacked file of an accepted size.

    Attributes:
        path: Where its bytes lie.
        suffix: The end of the user's name for it, in lower case and less any ``.gz``.
        scratch: A folder that lasts as long as the source.
    """

    path: Path
    suffix: str
    scratch: Path

    def head(self, n_bytes: int) -> bytes:
        """The first bytes."""
        with self.path.open("rb") as file:
            return file.read(n_bytes)

    def text(self, encoding: str | None = None) -> TextIO:
        """The file as text, without a byte-order mark and with every line ending in a newline."""
        from charset_normalizer import from_bytes

        if encoding is None:
            head = self.head(_BLOCK)
            if len(head) == _BLOCK and b"\0" not in head:
                head = head.rstrip(_NOT_ASCII)  # Half a character would rule out UTF-8.
            matches = from_bytes(head, cp_isolation=_ENCODINGS, threshold=100)
            # Any bytes pass for UTF-16, but then their lines run together.
            fits = [
                match.encoding
                for match in matches
                if "\0" not in str(match) and ("\n" in str(match) or b"\n" not in head)
            ]
            if not fits:
                raise ValueError("it is not text in a usual encoding; give format= or encoding=")
            encoding = min(fits, key=_ENCODINGS.index)
        try:
            file = self.path.open(encoding=encoding)
        except LookupError:
            raise ValueError(f"encoding={encoding!r} is not a text encoding") from None
        if file.read(1) != "\ufeff":
            file.seek(0)
        return file

    def archive(self) -> zipfile.ZipFile:
        """The file as a zip archive, which never yields more bytes than it declares."""
        archive = zipfile.ZipFile(self.path)
        limits.check_unpacked(sum(member.file_size for member in archive.infolist()))
        return archive


@contextmanager
def opened(path: str | os.PathLike[str]) -> Iterator[Source]:
    """The file at ``path``. Whatever goes wrong in reading it is one ValueError that names it."""
    given = Path(path).expanduser()
    if given.is_dir():
        raise ValueError(f"{given} is a folder, not a file")
    suffix = suffix_of(Path(re.sub(r"(?i)\.(bz2|xz)$", "", given.name)))
    with given.open("rb") as file, TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        try:
            yield Source(_unpack(given, file, Path(folder)), suffix, Path(folder))
        except UnicodeError as error:
            raise ValueError(f"{given}: {error}; give its encoding=") from None
        except ValueError as error:
            raise ValueError(f"{given}: {error}") from error.__cause__
        except ImportError:
            raise
        except Exception as error:
            # Each format's library has errors of its own for a damaged file.
            reason = str(error).strip().partition("\n")[0] or type(error).__name__
            raise ValueError(f"{given} is damaged or cut short: {reason}") from error


def suffix_of(path: Path) -> str:
    """The suffix that tells a file's format: in lower case, and less any ``.gz``."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _unpack(path: Path, file: BufferedIOBase, folder: Path) -> Path:
    if not path.is_file():  # A pipe can be read only once.
        path = folder / "piped"
        with path.open("wb") as copy:
            while block := file.read(_BLOCK):
                copy.write(block)
                limits.check_unpacked(copy.tell())
    limits.check_file(size := path.stat().st_size)
    with path.open("rb") as packed:
        head = packed.read(10)
    for start, library in _PACKINGS.items():
        if re.match(start, head):
            with library.open(path) as stream:
                # The size that a file declares cannot be trusted, so count before keeping a byte.
                while stream.read(_BLOCK):
                    limits.check_unpacked(size := stream.tell())
                stream.seek(0)
                path = folder / "unpacked"
                with path.open("wb") as copy:
                    shutil.copyfileobj(stream, copy)
    if size == 0 or path.stat().st_size == 0:
        raise ValueError("the file is empty")
    return path
