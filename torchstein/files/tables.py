"""Tables as people save them: delimited text, undelimited digits and spreadsheets."""

import csv
import re
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, count, islice
from operator import itemgetter
from typing import Any, TextIO

import numpy as np
import torch

from torchstein._support import limits
from torchstein._support.progress import progress
from torchstein.data.recoding import without_unseen
from torchstein.data.states import check_discrete, fold, show
from torchstein.data.table import Data
from torchstein.files.interpretation import finish
from torchstein.files.layout import Row, columns_of, find_layout, usual_width
from torchstein.files.options import Options
from torchstein.files.roles import Roles, assign_roles
from torchstein.files.source import Source

# Rows with their line numbers.
Rows = Iterator[tuple[int, Row]]

_SEPARATOR_NAMES = {"tab": "\t", "\\t": "\t", "space": " ", "none": ""}
_UNDELIMITED = re.compile(r"[0-9?]{2,}|[A-Z-]{6,}")


def read_table(source: Source, options: Options) -> Data:
    """A text file with a row on each line."""
    with source.text(options.encoding) as text:
        return _from_rows(text_rows(text, options.separator), options)


def read_workbook(source: Source, options: Options) -> Data:
    """One sheet of an Excel workbook."""
    from openpyxl import load_workbook

    source.archive().close()
    with source.path.open("rb") as file:
        book = load_workbook(file, read_only=True, data_only=True)
        shown = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
        if options.variable is not None:
            shown = [sheet for sheet in book.worksheets if sheet.title == options.variable]
        starts = {sheet: list(islice(_sheet_rows(sheet), 10)) for sheet in shown}
        filled = [sheet for sheet, rows in starts.items() if rows]
        # A sheet of notes has one column.
        filled = [sheet for sheet in filled if len(starts[sheet][-1][1]) > 1] or filled
        if len(filled) != 1:
            raise ValueError(f"choose a sheet with data by variable=, of {show(book.sheetnames)}")
        return _from_rows(_sheet_rows(filled[0]), options)


def _sheet_rows(sheet: Any) -> Rows:
    sheet.reset_dimensions()  # Programs often declare them wrongly.
    width = 0
    for number, values in enumerate(sheet.iter_rows(values_only=True), 1):
        cells = ["" if value is None else str(value) for value in values]
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            width = max(width, len(cells))
            yield number, cells + [""] * (width - len(cells))


def text_rows(text: TextIO, separator: str | None) -> Rows:
    """The cells on each line that is not blank."""
    lines = _lines(text)
    head = list(_first(lines, 200))
    if separator is None:
        separator = _find_separator([line for line in head if line.strip()])
    separator = _SEPARATOR_NAMES.get(separator, separator)
    if len(separator) > 1 or separator in ('"', "\n", "\r"):
        raise ValueError(f"separator= must be one character, 'tab' or 'none', not {separator!r}")
    return _split(chain(head, lines), separator)


def _lines(text: TextIO) -> Iterator[str]:
    while line := text.readline(limits.MAX_LINE + 1):
        if len(line) > limits.MAX_LINE:
            raise ValueError(f"a line is longer than the limit of {limits.MAX_LINE:,} characters")
        yield line


def _first(rows: Iterator[Any], most: int, size: Any = len) -> Iterator[Any]:
    """Enough rows to judge a table by: fewer if they are wide."""
    total = 0
    for k, row in enumerate(islice(rows, most)):
        yield row
        total += size(row)
        if total > 200_000 + 5_000_000 * (k < 20):
            return


def _split(lines: Iterable[str], separator: str) -> Rows:
    if separator == "":
        for number, line in enumerate(map(str.strip, lines), 1):
            if line:  # A title stays in one piece.
                yield number, [line] if " " in line else list(line)
        return
    if separator == " ":
        lines = (line.replace("\t", " ").strip() for line in lines)
    # A blank line at the end comes out as a row of its own, unless an open quote swallows it.
    reader = csv.reader(chain(lines, ["\n"]), delimiter=separator, skipinitialspace=True)
    number = 0
    try:
        for row in reader:
            previous, number = number, reader.line_num
            if len(row) > 1 or "".join(row).strip():
                yield number, row
    except csv.Error as error:
        raise ValueError(f"line {number + 1}: {error}; is a quote left open?") from None
    if row:
        raise ValueError(f"a quote on line {previous + 1} is never closed")


def _find_separator(lines: list[str]) -> str:
    """The separator that gives most lines one width. Labels may hold spaces, so they come last."""
    if not lines:
        raise ValueError("the file has only blank lines")
    for candidates in ("\t;,|", " "):
        best = max(candidates, key=lambda separator: _regularity(lines, separator))
        if _regularity(lines, best):
            return best
    patterns = sum(bool(_UNDELIMITED.fullmatch(line.strip())) for line in lines)
    return "" if 2 * patterns > len(lines) else ","


def _regularity(lines: list[str], separator: str) -> float:
    """The share of lines with the usual number of cells, or 0 if that number is one."""
    rows: list[Row] = []
    with suppress(ValueError):  # The lines may end inside a quote.
        for _, row in _split(lines, separator):
            rows.append(row)
    width, share = usual_width(rows or [[]])
    return share if width > 1 else 0


def _from_rows(rows: Rows, options: Options) -> Data:
    head = list(_first(rows, 1000, lambda row: len(row[1])))
    filled = [(number, row) for number, row in head if not _is_blank(row)]
    if not filled:
        raise ValueError("the table has no rows")
    limits.check_size(1, max(len(row) for _, row in filled))
    named = options.header
    if named is None and options.long and not all(str(k).isdecimal() for k in options.long):
        named = True
    start, width, header, n_described = find_layout([row for _, row in filled], named)
    if start == len(filled):
        raise ValueError(f"the table has no rows under its header ({show(header or [])})")
    sample = columns_of([row for _, row in filled[start:]], width)
    roles = assign_roles(header, width, sample, options)
    for number, _ in filled[start - n_described : start]:
        roles.notes.append(f"line {number} describes the columns, and is not a row")
    if options.columns is None and header is None and not options.long:
        # A separator at the end of every line, or a margin in a sheet, makes an empty column.
        ends = [k for k in (0, width - 1) if not any("".join(r[k : k + 1]) for _, r in filled)]
        roles.sites = [k for k in roles.sites if k not in ends]
    if options.states is None:
        for name, site in zip(roles.site_names, roles.sites, strict=True):
            check_discrete([v for v in dict.fromkeys(sample[site]) if v is not None], name)
    last = filled[start - 1][0] if start else 0
    body = chain(((number, row) for number, row in head if number > last), rows)
    cells, extras = _collect(body, width, roles, bool(options.ticks))
    return finish(cells, roles, extras, options)


def _is_blank(row: Row) -> bool:
    return not (row[0].strip() or "".join(row).strip())


def _collect(
    rows: Rows, width: int, roles: Roles, ticks: bool
) -> tuple[Data, dict[str, Sequence[Any]]]:
    """The sites' cells as codes of their text, and the text of the other columns that matter."""
    vocabulary: dict[str, int] = defaultdict(count().__next__)
    code_of, n_sites = vocabulary.__getitem__, len(roles.sites)
    pick = None if roles.sites == list(range(width)) else itemgetter(*roles.sites, 0)
    codes: Any = bytearray()
    extras: dict[str, Any] = {role: [] for role in roles.extras}
    blanks: list[int] = []
    totals = None
    for number, row in progress(rows, "reading"):
        if _is_blank(row):
            blanks.append(len(codes) // n_sites)
            continue
        if len(row) != width and (len(row) < width or "".join(row[width:]).strip()):
            raise ValueError(
                f"line {number} has {len(row)} values ({show(row, 3)}), but the others have {width}"
            )
        cells = row[:width] if pick is None else pick(row)[:-1]
        try:
            codes.extend(map(code_of, cells))
        except ValueError:  # There are more labels than a byte can count.
            codes = array("i", iter(codes))
            codes.extend(map(code_of, cells))
        for role, column in roles.extras.items():
            extras[role].append(row[column])
        totals = (number, row[0])
        if len(codes) > limits.MAX_CELLS:
            limits.check_size(len(codes) // n_sites, n_sites)
        if len(vocabulary) > limits.MAX_STATES * n_sites + 2**16:
            site = max(range(n_sites), key=lambda k: len(set(codes[k::n_sites])))
            raise ValueError(
                f"column {roles.site_names[site]!r} has more different values than the limit of "
                f"{limits.MAX_STATES} states; bin it or leave it out"
            )
    may_be_summed = 0 not in roles.sites or "counts" in roles.extras
    if totals and may_be_summed and fold(totals[1]) in ("total", "totals", "sum", "mean"):
        raise ValueError(f"line {totals[0]} holds {totals[1]!r}, which is not a row; remove it")
    table = np.asarray(codes).reshape(-1, n_sites)
    small = table.dtype == np.uint8 and len(vocabulary) < 128
    table = table.view(np.int8) if small else table.astype(np.int32, copy=False)
    # Separators alone are a spreadsheet's blank row, unless this table leaves missing cells empty.
    # Among tick boxes, they are someone who ticked none.
    inner = [row for row in blanks if ticks or 0 < row < len(table)]
    if inner and "" in vocabulary and (n_sites == width or (ticks and not extras)):
        table = np.insert(table, inner, vocabulary[""], axis=0)
    states = (tuple(vocabulary),) * n_sites
    data = Data(torch.from_numpy(table), roles.site_names, states, (False,) * n_sites)
    return without_unseen(data), extras
