"""Reading data files. A format is one function in ``READERS``."""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torchstein.data.conventions import listed
from torchstein.data.states import State
from torchstein.data.table import Data
from torchstein.files import alignments, arrays, frames, graphs, labelled, networks, tables
from torchstein.files.options import Column, Options
from torchstein.files.source import Source, opened

_ARRAY = "groups counts weights covariates factors missing_by_column keep ticks labels"
_TABLE = f"{_ARRAY} long"
_TEXT = f"{_TABLE} header separator encoding"
_ALIGNMENT = "reweight gap encoding"

# For each format: its reader, its suffixes, and which of the special options it has a use for.
READERS: dict[str, tuple[Callable[[Source, Options], Data], str, str]] = {
    "table": (tables.read_table, "", _TEXT),
    "xlsx": (tables.read_workbook, ".xlsx .xlsm", f"{_TABLE} header variable"),
    "parquet": (frames.read_parquet, ".parquet .pq", _TABLE),
    "feather": (frames.read_feather, ".feather .arrow .ipc", _TABLE),
    "json": (frames.read_json, ".json .jsonl .ndjson", f"{_TABLE} variable encoding"),
    "spss": (labelled.read_spss, ".sav .zsav .por", f"{_TABLE} encoding"),
    "stata": (labelled.read_stata, ".dta", f"{_TABLE} encoding"),
    "sas": (labelled.read_sas, ".xpt .sas7bdat", f"{_TABLE} encoding"),
    "r": (labelled.read_r, ".rds .rda .rdata", f"{_TABLE} variable encoding"),
    "npy": (arrays.read_npy, ".npy", f"{_ARRAY} site_axis"),
    "npz": (arrays.read_npz, ".npz", f"{_ARRAY} site_axis variable"),
    "mat": (arrays.read_matlab, ".mat", f"{_ARRAY} site_axis variable"),
    "fasta": (alignments.read_fasta, ".fasta .fa .faa .fna .fas .afa .mfa", f"{_ALIGNMENT} focus"),
    "a2m": (alignments.read_fasta, ".a2m .a3m", f"{_ALIGNMENT} focus"),
    "aln": (alignments.read_aln, ".aln .psicov .clustal .clw", _ALIGNMENT),
    "stockholm": (alignments.read_stockholm, ".sto .stk .sth .stockholm", _ALIGNMENT),
    "adjacency": (networks.read_adjacency, ".adj", "header separator encoding ticks symmetrise"),
    "edges": (networks.read_edges, ".edges .edgelist", "header separator encoding symmetrise"),
    **{k: (networks.read_graph, f[1], "encoding symmetrise") for k, f in graphs.FORMATS.items()},
}
_EDGE_HEADER = "|".join(rf"{first}\W+{second}" for first, second in networks.EDGE_HEADERS)
_SIGNATURES = {
    "npy": rb"\x93NUMPY",
    "parquet": rb"PAR1\x15",
    "feather": rb"ARROW1\0",
    "json": rb'(\xef\xbb\xbf)?\s*(\[\s*[\[{]|\{\s*"|\[[-\d, ]+\]\s)',
    "spss": rb"\$FL[23]@",
    "stata": rb"<stata_dta>",
    "sas": rb"HEADER RECORD\*{7}LIB",
    "r": rb"RD[XA][23]\n|X\n\0\0\0[\2\3]",
    "mat": rb"MATLAB \d",
    "fasta": rb"(\xef\xbb\xbf)?\s*>[^\n]*\n[A-Za-z.*-]+\s",
    "stockholm": rb"# STOCKHOLM",
    "aln": rb"CLUSTAL ",
    **{name: start for name, (_, _, start) in graphs.FORMATS.items() if start},
    "edges": rb"(?i)(\xef\xbb\xbf)?([#%%][^\n]*\n)*([^\n]*\n){0,%d}\W*(%s)"
    rb"(\W+(weight|value|type|id|label|timeset))*\W*?[\r\n]"
    % (networks.MOST_TITLES, _EDGE_HEADER.encode()),
}
_NOT_DATA = {
    rb"\xd0\xcf\x11\xe0": "it is an old or encrypted Excel file; save it as xlsx or CSV",
    rb"PK\x03\x04": "it is a zip archive; unpack it, or give format='xlsx' or format='npz'",
    rb".{4}\0{4}\{|(MARKOV|BAYES)\s+\d+\s": "it holds a model, not data; ts.load opens it",
    rb"network\s+\S+\s*\{": "it holds a Bayesian network, not data; ts.load opens it",
}


def read(
    path: str | os.PathLike[str],
    *,
    columns: Iterable[Column] | Column | slice | None = None,
    exclude: Iterable[Column] | Column | slice | None = (),
    groups: Column | None = None,
    counts: Column | None = None,
    weights: Column | None = None,
    covariates: Iterable[Column] | Column | slice | None = None,
    factors: Iterable[Column] | Column | slice | None = None,
    states: Any = None,
    missing: Iterable[State] | Mapping[str, Any] | State | None = (),
    keep: Iterable[State] | State | None = (),
    ticks: bool | None = None,
    labels: Any = None,
    long: Iterable[Column] | None = None,
    header: bool | None = None,
    separator: str | None = None,
    encoding: str | None = None,
    variable: str | None = None,
    site_axis: int | None = None,
    reweight: float | None = None,
    gap: bool = True,
    focus: str | None = None,
    symmetrise: str | None = None,
    format: str | None = None,
) -> Data:
    """The table, array, alignment or network in a file, which may be compressed.

    The separator, titles, header, ID columns and marks for missing values are worked out, and
    the result's ``notes`` say what was decided. A column is given by its name, by its position
    from 0, by a slice such as ``"3:10"``, or by a run of names such as ``"A1..A5"``.

    Args:
        path: The file.
        columns: The columns that are sites, in this order. By default, all but the IDs.
        exclude: Columns that are not sites.
        groups: The column that labels independent units, such as subjects or trials.
        counts: The column that says how many times each row was seen.
        weights: The column of the rows' shares in the population.
        covariates: Columns of numbers or labels, which fits and tests then hold fixed.
        factors: More covariates, whose numbers are only labels, such as a clinic's.
        states: The values in their order, for all sites or for each. By default, those seen.
        missing: Marks for a missing value besides the usual ones, such as -99, or a dict of
            them by column.
        keep: Values that are answers, although they look like marks for a missing one.
        ticks: Whether columns that show only one value are tick boxes, where a blank means 0.
        labels: What the numbers 0, 1, … stand for, or a dict of such lists by column.
        long: For a table with a line for each answer, the columns that hold the row, the site
            and the answer. Several columns may name the row.
        header: Whether the first row holds names.
        separator: The character between values, or ``"none"`` for a site in each character.
        encoding: The encoding of a text file.
        variable: Which array, sheet or data frame to read, if the file holds several.
        site_axis: The axis of an array that runs over the sites. With more than two axes, the
            first of the others runs over independent groups.
        reweight: The identity at which the sequences of an alignment share their weight, or 0
            for no weights. By default 0.8, if there are 30 columns or more.
        gap: Whether the gap of an alignment is a state. If not, it is a missing value.
        focus: The start of the title of the sequence that numbers the sites, as for ``plmc -f``.
        symmetrise: Whether a tie of a directed network takes an arc "either" way, or "both".
        format: Such as table, xlsx, spss or fasta. By default, the suffix or first bytes tell.

    >>> import pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = pathlib.Path(folder, "symptoms.csv")
    ...     _ = path.write_text("id;cough;fever\\n1;yes;no\\n2;No;?\\n")
    ...     data = read(path)
    >>> data.names, data.codes.tolist()
    (('cough', 'fever'), [[1, 0], [0, -1]])
    """
    special: dict[str, Any] = {
        "groups": groups,
        "counts": counts,
        "weights": weights,
        "covariates": None if covariates is None else _listed(covariates),
        "factors": None if factors is None else _listed(factors),
        "ticks": ticks,
        "labels": labels,
        "long": None if long is None else listed(long),
        "header": header,
        "separator": separator,
        "encoding": encoding,
        "variable": variable,
        "site_axis": site_axis,
        "reweight": reweight,
        "focus": focus,
        "symmetrise": symmetrise,
    }
    by_column = {k: listed(v) for k, v in missing.items()} if isinstance(missing, Mapping) else {}
    others: dict[str, Any] = {"gap": None if gap else False, "keep": listed(keep) or None}
    others["missing_by_column"] = by_column or None
    with opened(path) as source:
        format = _find_format(source) if format is None else format.lower()
        format = "table" if format in ("csv", "tsv") else format
        format = format if format in READERS else _with_suffix(f".{format}") or format
        if format not in READERS:
            raise ValueError(f"format= must be one of {', '.join(READERS)}, not {format!r}")
        reader, _, useful = READERS[format]
        for name, value in (special | others).items():
            if value is not None and name not in useful.split():
                option = "a dict as missing" if name == "missing_by_column" else name
                raise ValueError(f"{option}= has no meaning for the format {format!r}")
        options = Options(
            columns=None if columns is None else _listed(columns),
            exclude=_listed(exclude),
            missing=[] if by_column else listed(missing),
            missing_by_column=by_column,
            keep=listed(keep),
            states=states,
            gap=gap,
            format=format,
            **special,
        )
        return reader(source, options)


def _listed(given: Any) -> list[Any]:
    if isinstance(given, slice):
        if given.step is not None:
            raise ValueError("a slice of columns cannot have a step; give a range")
        return [":".join("" if end is None else str(end) for end in (given.start, given.stop))]
    return listed(given)


def _with_suffix(suffix: str) -> str | None:
    return next((name for name, entry in READERS.items() if suffix in entry[1].split()), None)


def _find_format(source: Source) -> str:
    if name := _with_suffix(source.suffix):
        return name
    head = source.head(2**12)
    for start, reason in _NOT_DATA.items():
        if re.match(start, head, re.S):
            raise ValueError(reason)
    return next((name for name, start in _SIGNATURES.items() if re.match(start, head)), "table")
