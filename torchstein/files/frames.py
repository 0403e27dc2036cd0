"""Files whose columns have names and types: Parquet, Feather and JSON."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from torchstein._support import limits
from torchstein.data.containers import as_seen
from torchstein.data.conventions import Labels
from torchstein.data.states import plain, show
from torchstein.data.table import Data, code_dtype, site_names
from torchstein.files.interpretation import finish
from torchstein.files.labels import parse
from torchstein.files.layout import Values
from torchstein.files.options import Options
from torchstein.files.roles import HELD_FIXED, assign_roles
from torchstein.files.source import Source

_SPACE = re.compile(r"\s*")


def read_parquet(source: Source, options: Options) -> Data:
    """A Parquet table, one column at a time."""
    import pyarrow.parquet as pq

    with pq.ParquetFile(source.path) as file:
        about, names = file.metadata, file.schema_arrow.names
        limits.check_size(about.num_rows, len(names))
        groups = map(about.row_group, range(about.num_row_groups))
        limits.check_unpacked(sum(group.total_byte_size for group in groups))
        limits.check_unpacked(8 * about.num_rows)
        return from_frame(_ArrowColumns(names, file.read), options)


def read_feather(source: Source, options: Options) -> Data:
    """A Feather or Arrow IPC table, one column at a time."""
    from pyarrow import dataset

    file = dataset.dataset(source.path, format="feather")
    n_rows = file.count_rows()
    limits.check_size(n_rows, len(file.schema.names))
    limits.check_unpacked(8 * n_rows)
    return from_frame(_ArrowColumns(file.schema.names, file.to_table), options)


class _ArrowColumns:
    """The part of a DataFrame that ``from_frame`` needs, without holding the whole table."""

    def __init__(self, names: list[str], read: Callable[[list[str]], Any]) -> None:
        self.columns, self.read = names, read

    def __getitem__(self, name: str) -> Any:
        table = self.read([name])
        return table.to_pandas(ignore_metadata=True, strings_to_categorical=True).iloc[:, 0]


def read_json(source: Source, options: Options) -> Data:
    """A JSON table of rows or of columns, or JSON lines with a row on each."""
    limits.check_unpacked(source.path.stat().st_size)
    with source.text(options.encoding) as file:
        text = file.read()
    decoder, documents, end = json.JSONDecoder(), [], 0
    while (start := _SPACE.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        try:
            document, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise ValueError(f"it is not JSON: {error}") from None
        documents.append(document)
    whole = len(documents) == 1 and any(map(_is_nested, _members(documents[0])))
    frame = _json_frame(documents[0] if whole else documents, options.variable)
    data = from_frame(frame.map(lambda v: json.dumps(v) if _is_nested(v) else v), options)
    for name in set(data.names).intersection(frame.columns):
        if any(map(_is_nested, frame[name])):
            raise ValueError(f"{name!r} holds lists, not single values; leave it out by exclude=")
    return data


def _is_nested(value: Any) -> bool:
    return isinstance(value, list | dict)


def _members(value: Any) -> list[Any]:
    return list(value.values()) if isinstance(value, dict) else value if _is_nested(value) else []


def _json_frame(table: Any, variable: str | None) -> Any:
    """A DataFrame from any of the layouts that pandas writes, or from rows under some key."""
    import pandas as pd

    names = None
    if isinstance(table, dict):
        held = [k for k, v in table.items() if isinstance(v, list) and any(map(_is_nested, v))]
        if variable is not None or held:
            found = held if variable is None else [k for k in table if k == variable]
            if len(found) != 1:
                raise ValueError(f"choose the rows by variable=, of {show(held or list(table))}")
            names, table = table.get("columns"), table[found[0]]
    if isinstance(table, dict):
        if len(set(map(type, table.values()))) != 1 or not all(map(_is_nested, table.values())):
            raise ValueError(f"choose the rows by variable=, of {show(list(table))}")
        limits.check_size(max(map(len, table.values())), len(table))
        frame = pd.DataFrame(table, dtype=object)
        by_row, by_column = (all(str(k).isdecimal() for k in axis) for axis in frame.axes)
        if not (by_row or by_column):
            raise ValueError("it is unclear which keys are the rows; save it as a list of rows")
        return frame.T if not by_row else frame
    if not _members(table):
        raise ValueError("the table has no rows")
    if all(isinstance(row, dict) for row in table):
        limits.check_size(len(table), len(set().union(*table)))
        return pd.json_normalize(table)
    if not all(isinstance(row, list) and len(row) == len(table[0]) for row in table):
        raise ValueError("its rows are neither all objects, nor all lists of one length")
    if names is None and all(isinstance(v, str) for v in table[0]):
        # Unlike labels, names never come again.
        later = {v for row in table[1:] for v in row if isinstance(v, str)}
        if later.isdisjoint(table[0]):
            names, *table = table
    return pd.DataFrame(table, columns=site_names(names, len(table[0])), dtype=object)


def from_frame(frame: Any, options: Options, labels: Mapping[str, Labels] | None = None) -> Data:
    """The data in a DataFrame whose names are text, with the value labels of some columns."""
    names, labels = list(site_names(frame.columns, len(frame.columns))), labels or {}
    sample = [first_values(frame[name][:1000]) for name in names]
    if not names or not sample[0]:
        raise ValueError("the table has no rows")
    roles = assign_roles(names, len(names), sample, options)
    parts = [as_seen(frame[names[site]].to_frame()) for site in roles.sites]
    dtype = code_dtype(max(len(part.states[0]) for part in parts))
    cells = Data(
        torch.cat([part.codes.to(dtype) for part in parts], 1),
        roles.site_names,
        tuple(part.states[0] for part in parts),
        tuple(part.ordered[0] for part in parts),
    )
    extras: dict[str, Sequence[Any]] = {
        role: frame[names[k]].tolist() for role, k in roles.extras.items()
    }
    for role, values in extras.items():
        items = labels.get(names[roles.extras[role]]) or {}
        # A number with a label for only some values, such as 99 for "99 or more", stays a number.
        if role == "site" or (role.startswith(HELD_FIXED) and items.keys() >= set(values)):
            extras[role] = [items.get(value, value) for value in values]
    own = [labels.get(names[site], {}) for site in roles.sites]
    return finish(cells, roles, extras, options, own if any(own) else None)


def first_values(column: Any) -> Values:
    """The start of a typed column, as a text file would show it."""
    return [None if value is None else parse(str(plain(value))) for value in column.tolist()]
