"""The files of SPSS, Stata, SAS and R, with their value labels and declared missing codes."""

import importlib
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from torchstein._support import limits
from torchstein.data.conventions import Labels
from torchstein.data.states import plain
from torchstein.data.table import Data
from torchstein.files.arrays import choose
from torchstein.files.frames import from_frame
from torchstein.files.options import Options
from torchstein.files.source import Source


def read_spss(source: Source, options: Options) -> Data:
    """An SPSS system or portable file."""
    portable = source.suffix == ".por"
    return _read_with("read_por" if portable else "read_sav", "SPSS", source, options)


def read_stata(source: Source, options: Options) -> Data:
    """A Stata data set."""
    return _read_with("read_dta", "Stata", source, options)


def read_sas(source: Source, options: Options) -> Data:
    """A SAS transport file or data set."""
    transport = source.head(6) == b"HEADER"
    return _read_with("read_xport" if transport else "read_sas7bdat", "SAS", source, options)


def _library(name: str, program: str) -> Any:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError:
        raise ModuleNotFoundError(
            f"reading {program} files needs {name}: pip install 'torchstein[formats]'"
        ) from None


def _read_with(function: str, program: str, source: Source, options: Options) -> Data:
    """pyreadstat itself makes the declared missing codes NaN."""
    read = getattr(_library("pyreadstat", program), function)
    given = {} if options.encoding is None else {"encoding": options.encoding}
    _, about = read(str(source.path), metadataonly=True, **given)
    limits.check_unpacked(8 * (about.number_rows or 0) * about.number_columns)
    frame, about = read(str(source.path), **given)
    labels = {name: _plain(table) for name, table in about.variable_value_labels.items()}
    return from_frame(frame, options, labels)


def _plain(table: Mapping[Any, Any]) -> Labels:
    """Stata also labels its missing values, which it calls by letters."""
    labels: Labels = {plain(value): str(label).strip() for value, label in table.items()}
    numbers: Labels = {v: text for v, text in labels.items() if not isinstance(v, str) and v == v}
    return numbers or labels


class _Labelled(NamedTuple):
    """A column or a data frame of R, and the labels that the haven package gave its values."""

    values: Any
    labels: Any


def read_r(source: Source, options: Options) -> Data:
    """One data frame, matrix or contingency table of an RDS or RData file."""
    rdata = _library("rdata", "R")
    usual = rdata.conversion.DEFAULT_CLASS_MAP

    def data_frame(columns: Any, about: Mapping[str, Any]) -> _Labelled:
        columns = columns or {}
        marked = {k: v for k, v in columns.items() if isinstance(v, _Labelled)}
        values = {**columns, **{name: column.values for name, column in marked.items()}}
        labels = {str(name): column.labels for name, column in marked.items()}
        return _Labelled(usual["data.frame"](values, about), labels)

    classes = {"data.frame": data_frame, "table": _contingency_table}
    classes |= dict.fromkeys(["haven_labelled", "labelled"], _haven_column)
    with warnings.catch_warnings():
        # It warns of each class, such as a tibble, that it reads as the class beneath.
        warnings.filterwarnings("ignore", module="rdata")
        content = rdata.read_rds(
            source.path, constructor_dict={**usual, **classes}, default_encoding=options.encoding
        )
    tables = dict(_tables_in(content, ""))
    frame, labels = tables[choose({k: t.values.shape for k, t in tables.items()}, options.variable)]
    return from_frame(frame.rename(columns=str).reset_index(drop=True), options, labels)


def _haven_column(values: Any, about: Mapping[str, Any]) -> _Labelled:
    import pandas as pd

    column = pd.Series(values)
    absent = column.isin(np.asarray(about.get("na_values", [])))
    if "na_range" in about:
        absent |= column.between(*about["na_range"])
    # rdata drops the names of text, so only numbers keep their labels.
    named = about["labels"].to_series() if hasattr(about.get("labels"), "to_series") else {}
    labels = _plain({value: label for label, value in named.items()})
    return _Labelled(column.mask(absent).to_numpy(), labels)


def _contingency_table(counts: Any, _: Mapping[str, Any]) -> Any:
    if not hasattr(counts, "to_series"):
        return None
    return _Labelled(counts.to_series().reset_index(name="Freq"), {})


def _tables_in(value: Any, name: str) -> Iterator[tuple[str, _Labelled]]:
    """The tables in an object, also within its lists, named as R would reach them."""
    import pandas as pd

    if isinstance(value, dict):
        for key, member in value.items():
            yield from _tables_in(member, f"{name}${key}" if name else str(key))
    elif isinstance(value, _Labelled):
        if isinstance(value.values, pd.DataFrame):
            yield name, value
    elif getattr(value, "ndim", 0) == 2:
        frame = value.to_pandas() if hasattr(value, "to_pandas") else pd.DataFrame(value)
        yield name, _Labelled(frame, {})
