"""The door: users' tables become checked ``Data``, in their own states or in a model's."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchstein._support.limits import MAX_STATES, check_size, rows_per_piece
from torchstein.data.states import (
    GAP,
    State,
    States,
    check_discrete,
    fold,
    infer,
    is_ordered,
    per_site,
    plain,
    positions,
    show,
    usual_pair,
)
from torchstein.data.table import MISSING, Data, are_named, code_dtype, site_names


def as_data(
    table: Any,
    *,
    names: Iterable[str] | None = None,
    states: Any = None,
    weights: Any = None,
    groups: Any = None,
    counts: Any = None,
) -> Data:
    """``Data`` from a (rows, sites) tensor, array, DataFrame or list. NaN and None are missing.

    Args:
        table: The values. A list of strings is read as one site for each character.
        names: The sites' names, in place of a DataFrame's own.
        states: The values in their order, for all sites or for each. By default, those seen.
        weights: The share of each row in the population.
        groups: For each row, a label of the independent unit that it belongs to.
        counts: How many times each row was seen.

    >>> data = as_data([["no", "yes"], ["yes", None]], names=["cough", "fever"])
    >>> data.states[0], data.codes.tolist()
    (('no', 'yes'), [[0, 1], [1, -1]])
    """
    data = as_seen(table)
    if names is not None:
        data = replace(data, names=site_names(names, data.n_sites))
    if states is not None or not isinstance(table, Data):
        data = settle(data, states)
    return data.annotate(weights=weights, groups=groups, counts=counts)


def settle(seen: Data, states: Any = None) -> Data:
    """Data whose columns have only the values that they show, in the states given or inferred."""
    if states is not None:
        return _recode(seen, per_site(states, seen.n_sites), "states=")
    if not any(seen.states):
        raise ValueError("every value in the data is missing")
    # An ordered Categorical brings its own states.
    columns = list(zip(seen.states, infer(seen.states, seen.names), seen.ordered, strict=True))
    target = tuple(own if declared else inferred for own, inferred, declared in columns)
    known = {kind: is_ordered(kind) for kind in set(target)}
    ordered = tuple(declared or known[inferred] for _, inferred, declared in columns)
    return replace(_recode(seen, target, "the table"), ordered=ordered)


def relabel(data: Data, labels: Sequence[Sequence[State | None]]) -> Data:
    """``data`` with a new value for each state. Equal values merge, and None is missing."""
    states, lookups = {}, {}
    for kind in set(map(tuple, labels)):
        states[kind] = tuple(dict.fromkeys(value for value in kind if value is not None))
        index = {value: k for k, value in enumerate(states[kind])}
        lookups[kind] = [MISSING if value is None else index[value] for value in kind]
    kinds = list(map(tuple, labels))
    n_states = max(map(len, states.values()))
    codes = _translate(data.codes, [lookups[kind] for kind in kinds], n_states)
    return replace(data, codes=codes, states=tuple(states[kind] for kind in kinds))


def conform(table: Any, names: tuple[str, ...], states: tuple[States, ...]) -> Data:
    """``table`` in a model's column order and states. Named columns are matched by name."""
    if isinstance(table, Data) and table.names == names and table.states == states:
        _check_shape(table.shape)
        return table
    if hasattr(table, "columns") and _go_by_name(columns := list(map(str, table.columns)), names):
        table = table.iloc[:, _match(columns, names)]
    data = as_seen(table)
    if are_named(data.names) and _go_by_name(data.names, names):
        data = data.select(_match(data.names, names))
    if data.n_sites != len(names):
        raise ValueError(
            f"the data has {data.n_sites} columns, but the model has {len(names)} sites"
        )
    if are_named(names):
        data = replace(data, names=names)
    return _recode(data, states, "the model")


def _go_by_name(columns: Sequence[str], names: Sequence[str]) -> bool:
    """Whether both sides have names, or the same numbers in some order."""
    return (are_named(columns) and are_named(names)) or set(columns) == set(names)


def _match(columns: Sequence[str], names: Sequence[str]) -> list[int]:
    site_names(columns, len(columns))
    index = {fold(name): k for k, name in enumerate(columns)}
    index |= {name: k for k, name in enumerate(columns)}
    if absent := [name for name in names if name not in index and fold(name) not in index]:
        if _are_residue_numbers(columns, names) or _are_residue_numbers(names, columns):
            return list(range(len(names)))
        raise ValueError(
            f"the data has no column {show(absent)}, which the model needs; it has {show(columns)}"
        )
    return [index[name if name in index else fold(name)] for name in names]


def _are_residue_numbers(places: Sequence[str], numbers: Sequence[str]) -> bool:
    """Whether one side counts an alignment's columns from 1, and the other in its protein."""
    if list(places) != [str(k + 1) for k in range(len(numbers))]:
        return False
    return all(map(str.isdecimal, numbers)) and list(numbers) == sorted(numbers, key=int)


def _check_shape(shape: tuple[int, ...]) -> None:
    if shape[:1] == (0,):
        raise ValueError("the data has no rows")
    if len(shape) != 2:
        raise ValueError(f"data must have shape (rows, sites), not {tuple(shape)}")
    if shape[1] == 0:
        raise ValueError("the data has no columns")
    check_size(*shape)


def as_seen(table: Any) -> Data:
    """Codes into the values that each column shows, which may be fewer than its states."""
    if isinstance(table, Data):
        _check_shape(table.shape)
        return table
    if not hasattr(table, "shape"):
        table = _from_rows(table)
    _check_shape(table.shape)
    names = site_names(getattr(table, "columns", None), table.shape[1])
    if hasattr(table, "columns") and all(_is_numeric(kind) for kind in table.dtypes):
        table = table.to_numpy(None if table.dtypes.nunique() == 1 else np.float64)
    if isinstance(table, Tensor) or hasattr(table, "toarray"):
        table = table.detach().to_dense() if isinstance(table, Tensor) else table.toarray()
    if isinstance(table, np.ma.MaskedArray):
        table = np.ma.filled(table.astype(object), np.nan)
    real = isinstance(table, Tensor) and not table.is_complex()
    if real or _is_numeric(getattr(table, "dtype", None)):
        data = _from_small_integers(table, names)
        if data is not None:
            return data
    return _from_columns(table, names)


def _is_numeric(dtype: Any) -> bool:
    return isinstance(dtype, np.dtype) and dtype.kind in "biuf"


def _from_rows(rows: Any) -> np.ndarray:
    if isinstance(rows, str) or not isinstance(rows, Sequence):
        raise ValueError(
            f"data must be a tensor, array, DataFrame, list or Data, not {type(rows).__name__}; "
            "ts.read opens files"
        )
    if not all(isinstance(row, Iterable) for row in rows):
        raise ValueError("data must have shape (rows, sites): a list of rows, each a list")
    if all(isinstance(row, str) and row.isdecimal() for row in rows):
        rows = [list(map(int, row)) for row in rows]
    lists = [row.tolist() if hasattr(row, "tolist") else list(row) for row in rows]
    for k, row in enumerate(lists):
        if len(row) != len(lists[0]):
            raise ValueError(f"row {k} has {len(row)} values, but row 0 has {len(lists[0])}")
    return np.array(lists, dtype=object)


def _from_small_integers(table: Tensor | np.ndarray, names: tuple[str, ...]) -> Data | None:
    """The usual case, on the table's own device: whole numbers in a short range."""
    device = table.device if isinstance(table, Tensor) else "cpu"
    codes = torch.empty(table.shape, dtype=torch.int8, device=device)
    step, absent = rows_per_piece(len(names)), -128
    low, high, complete = 63, -63, True
    for start in range(0, len(codes), step):
        piece = table[start : start + step]
        if isinstance(piece, np.ndarray):
            piece = torch.from_numpy(piece.astype(np.float64 if piece.itemsize > 4 else np.float32))
        piece = piece if piece.is_floating_point() else piece.float()
        gaps = piece.isnan() if piece.sum().isnan() else None
        present = piece if gaps is None else piece[~gaps]
        if present.numel():
            least, most = present.aminmax()
            if not -63 <= least <= most <= 63 or present.frac().abs_().max() > 0:
                return None
            low, high = min(low, int(least)), max(high, int(most))
        complete &= gaps is None
        codes[start : start + step] = piece if gaps is None else piece.masked_fill(gaps, absent)
    gaps = None if complete else codes == absent
    codes -= low
    if gaps is not None:
        codes.masked_fill_(gaps, MISSING)
    every = Data(codes, names, (tuple(range(low, high + 1)),) * len(names), (False,) * len(names))
    return without_unseen(every)


def without_unseen(data: Data) -> Data:
    """Each column keeps only the states that it shows."""
    n_states = max(map(len, data.states))
    if not n_states:
        return data
    if n_states > 32:
        return _without_unseen_of_many(data)
    shown = torch.stack([(data.codes == k).view(torch.uint8).amax(0) for k in range(n_states)], 1)
    columns = list(zip(data.states, map(tuple, shown.tolist()), strict=True))
    seen, lookups = {}, {}
    for column in set(columns):
        kind, flags = column
        seen[column] = tuple(state for state, flag in zip(kind, flags, strict=False) if flag)
        lookups[column] = [sum(flags[:k]) if flags[k] else None for k in range(len(kind))]
    codes = _translate(data.codes, [lookups[column] for column in columns], n_states)
    return replace(data, codes=codes, states=tuple(seen[column] for column in columns))


def _without_unseen_of_many(data: Data) -> Data:
    """A column at a time, so that the work does not grow with the number of states."""
    columns, seen = [], []
    for column, kind in zip(data.codes.T, data.states, strict=True):
        shown, codes = column.unique(return_inverse=True)
        seen.append(tuple(kind[code] for code in shown.tolist() if code != MISSING))
        columns.append((codes - (len(shown) - len(seen[-1]))).to(code_dtype(len(seen[-1]))))
    return replace(data, codes=torch.stack(columns, 1), states=tuple(seen))


def _from_columns(table: Any, names: tuple[str, ...]) -> Data:
    import pandas as pd

    frame = pd.DataFrame(table.cpu().numpy() if isinstance(table, Tensor) else table)
    columns, seen, declared = [], [], []
    for name, (_, column) in zip(names, frame.items(), strict=True):
        declared.append(isinstance(column.dtype, pd.CategoricalDtype) and column.cat.ordered)
        codes, values = (
            (column.cat.codes.to_numpy(), column.cat.categories)
            if declared[-1]
            else pd.factorize(column)
        )
        if len(values) > MAX_STATES and values.dtype.kind == "f" and (values % 1).any():
            check_discrete(values.tolist(), name)  # Before the next column takes memory too.
        columns.append(torch.tensor(codes, dtype=code_dtype(len(values))))
        seen.append(tuple(map(plain, values)))
    return Data(torch.stack(columns, 1), names, tuple(seen), tuple(map(bool, declared)))


def _recode(data: Data, states: tuple[States, ...], owner: str) -> Data:
    lookups = {pair: positions(*pair) for pair in set(zip(data.states, states, strict=True))}
    if any(None in lookup for lookup in lookups.values()):
        data = _in_other_conventions(without_unseen(data), states)
        lookups = {pair: positions(*pair) for pair in set(zip(data.states, states, strict=True))}
    pairs = list(zip(data.states, states, strict=True))
    for site, (values, target) in enumerate(pairs):
        if None in (lookup := lookups[values, target]):
            column = data.codes[:, site]
            counts = (column.long() + 1).bincount()[1:].tolist()
            # Among 0, 1 and 2, a model on -1 and 1 lacks two values, and the stray is the rarer.
            code = min((k for k, new in enumerate(lookup) if new is None), key=counts.__getitem__)
            row = int((column == code).nonzero()[0])
            raise ValueError(
                f"column {data.names[site]!r} holds the values {show(values)}, but {owner} has "
                f"the states {show(target)} there; see {values[code]!r} in row {row}"
            )
    _refuse_mixed_conventions(data, pairs)
    codes = _translate(data.codes, [lookups[pair] for pair in pairs], max(map(len, set(states))))
    return replace(data, codes=codes, states=states, ordered=(True,) * len(states))


def _in_other_conventions(data: Data, states: tuple[States, ...]) -> Data:
    """A table of only 1 and 2 suits a binary model, and a gap is missing to a model without it."""
    values, targets = set().union(*set(data.states)), set(states)
    # One stray 2 among ones is a mistake, and not a coding.
    twos = 2 * sum(2 in kind for kind in data.states) > data.n_sites
    if values == {1, 2} and twos and all(len(kind) == 2 and usual_pair(kind) for kind in targets):
        return relabel(data, [[int(value == 2) for value in kind] for kind in data.states])
    letters = all(len(kind) > 2 and GAP not in kind and "A" in kind for kind in targets)
    if GAP in values and letters:
        return relabel(data, [[None if v == GAP else v for v in kind] for kind in data.states])
    return data


def _refuse_mixed_conventions(data: Data, pairs: list[tuple[States, States]]) -> None:
    """A 0 among -1 and +1 is a third value, even when it has a column to itself."""
    first: dict[tuple[Any, States], int] = {}
    for site, (values, target) in enumerate(pairs):
        if target in ((0, 1), (-1, 1)):
            for low in {0, -1}.intersection(values):
                first.setdefault((low, target), site)
    for (low, target), site in first.items():
        if low == 0 and (-1, target) in first:
            raise ValueError(
                f"column {data.names[site]!r} holds 0 and column "
                f"{data.names[first[-1, target]]!r} holds -1; binary data is either 0/1 or -1/+1"
            )


def _translate(codes: Tensor, lookups: Sequence[Sequence[int | None]], n_states: int) -> Tensor:
    """Replace each code by its entry in its column's lookup. None marks codes that are absent."""
    dtype = code_dtype(n_states)
    kinds = set(map(tuple, lookups))
    if all(new in (old, None) for kind in kinds for old, new in enumerate(kind)):
        return codes.to(dtype)
    if kinds == {(0, None, 1)}:
        return codes.clamp(max=1).to(dtype)
    width = max(map(len, kinds)) + 1
    padded = [[new or 0 for new in kind] + [MISSING] * (width - len(kind)) for kind in lookups]
    table = torch.tensor(padded, dtype=dtype, device=codes.device)
    sites = torch.arange(len(table), device=codes.device)
    result, step = torch.empty_like(codes, dtype=dtype), rows_per_piece(8 * len(table))
    for part, target in zip(codes.split(step), result.split(step), strict=True):
        target.copy_(table[sites, part.long()])
    return result
