"""Writing rows to a file that ``ts.read`` and other programs can open."""

import csv
import gzip
import io
import os
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch

from torchstein._support.limits import rows_per_piece
from torchstein.data.states import State
from torchstein.data.table import Data, are_named, decode
from torchstein.files.atomic import atomic_write
from torchstein.files.labels import as_text
from torchstein.files.source import suffix_of

_SHEET_ROWS, _SHEET_COLUMNS = 2**20 - 1, 2**14


def write_rows(path: str | os.PathLike[str], data: Data) -> None:
    """Write the sites' values in the format of the suffix, gzipped if it ends in ``.gz``."""
    write = writer_for(path)
    with atomic_write(path) as file:
        packed = Path(path).suffix.lower() == ".gz"
        with gzip.GzipFile("", "wb", 6, file, 0) if packed else nullcontext(file) as stream:
            write(stream, data.to("cpu"))


def writer_for(path: str | os.PathLike[str]) -> Callable[[Any, Data], None]:
    """The function that writes this kind of file."""
    if (suffix := suffix_of(Path(path))) not in _WRITERS:
        raise ValueError(f"cannot write {path}: rows are written as {' '.join(_WRITERS).strip()}")
    return _WRITERS[suffix]


def _rows(data: Data, spell: Callable[[State], Any], missing: Any) -> Iterator[list[Any]]:
    kinds = {kind: k for k, kind in enumerate(dict.fromkeys(data.states))}
    table = np.full((len(kinds), max(map(len, kinds)) + 1), missing, dtype=object)
    for kind, k in kinds.items():
        table[k, : len(kind)] = list(map(spell, kind))
    columns = [kinds[kind] for kind in data.states]
    for piece in data.codes.split(rows_per_piece(8 * data.n_sites)):
        yield from table[columns, piece.numpy()].tolist()


def _mark(data: Data) -> str:
    """The mark for a missing value, which must not be a state too."""
    return "" if any("NA" in kind for kind in set(data.states)) else "NA"


def _cell(state: State) -> State:
    return as_text(state) if isinstance(state, str) else state


def _write_delimited(separator: str, file: BinaryIO, data: Data) -> None:
    text = io.TextIOWrapper(file, "utf-8", newline="")
    writer = csv.writer(text, delimiter=separator, lineterminator="\n")
    if are_named(data.names):
        # Quotes keep a name whole in a spreadsheet that splits at another separator.
        risky = any(mark in name for name in data.names for mark in ",;\t|\r")
        quoting: Any = csv.QUOTE_ALL if risky else csv.QUOTE_MINIMAL
        csv.writer(text, writer.dialect, quoting=quoting).writerow(map(as_text, data.names))
    writer.writerows(_rows(data, lambda state: str(_cell(state)), _mark(data)))
    text.detach()


def _write_workbook(file: BinaryIO, data: Data) -> None:
    from openpyxl import Workbook

    if len(data) > _SHEET_ROWS or data.n_sites > _SHEET_COLUMNS:
        raise ValueError(f"a table of shape {data.shape} is too large for a sheet; write CSV")
    book = Workbook(write_only=True)
    sheet = book.create_sheet()
    if are_named(data.names):
        sheet.append(list(map(as_text, data.names)))
    for row in _rows(data, _cell, _mark(data)):
        sheet.append(row)
    book.save(content := io.BytesIO())
    file.write(content.getbuffer())


def _write_npy(file: BinaryIO, data: Data) -> None:
    states = set().union(*set(data.states))
    values: Any
    if any(isinstance(state, str) for state in states):
        values = np.array(list(_rows(data, str, _mark(data))))
    else:
        small = not data.n_missing and states <= set(range(-128, 128))
        values = decode(data.codes, data.states, torch.int8 if small else torch.float64)
    np.save(file, np.asarray(values), allow_pickle=False)


def _write_parquet(file: BinaryIO, data: Data) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    columns = []
    for codes, states in zip(data.codes.numpy().T, data.states, strict=True):
        text = any(isinstance(state, str) for state in states)
        values = pa.array(list(map(str, states)) if text else states)
        columns.append(values.take(pa.array(codes, mask=codes < 0)))
    pq.write_table(pa.table(columns, names=data.names), file)


def _write_fasta(file: BinaryIO, data: Data) -> None:
    states = set().union(*set(data.states))
    if not all(str(state).isalpha() or state == "-" for state in states) or any(
        len(str(state)) != 1 for state in states
    ):
        raise ValueError("FASTA needs states that are single letters; write CSV")
    for number, row in enumerate(_rows(data, str, "X")):
        file.write(f">sequence_{number}\n{''.join(row)}\n".encode())


_WRITERS: dict[str, Callable[[Any, Data], None]] = {
    **dict.fromkeys(["", ".csv", ".txt", ".dat", ".data"], partial(_write_delimited, ",")),
    ".tsv": partial(_write_delimited, "\t"),
    ".xlsx": _write_workbook,
    ".npy": _write_npy,
    ".parquet": _write_parquet,
    **dict.fromkeys([".fasta", ".fa"], _write_fasta),
}
