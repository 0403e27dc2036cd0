"""The containers that rows come in, from tensors to Arrow tables, as codes of their values."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchstein._support.limits import MAX_STATES, check_size, rows_per_piece
from torchstein.data.counts import OCCURRENCES, without_counts
from torchstein.data.recoding import without_unseen
from torchstein.data.states import check_discrete, plain
from torchstein.data.table import MISSING, Data, code_dtype, site_names


def is_sample_set(table: Any) -> bool:
    """Whether it is dimod's ``SampleSet``, which can be iterated but is one table."""
    return hasattr(table, "to_pandas_dataframe") and hasattr(table, "record")


def unwrap(table: Any, sites: Sequence[str] = ()) -> tuple[Any, np.ndarray | None]:
    """Any table with named columns as a DataFrame, and the counts that came with its rows.

    ``sites`` are the names that the caller expects, if it has any.
    """
    if isinstance(table, Data | Tensor | np.ndarray) or hasattr(table, "toarray"):
        return table, None
    import pandas as pd

    counts = None
    if is_sample_set(table):
        counts = table.record[OCCURRENCES]
        table = pd.DataFrame(table.record.sample, columns=list(map(str, table.variables)))
    elif isinstance(table, Mapping):
        table = pd.DataFrame(dict(table))
    elif isinstance(table, Sequence) and len(table) and isinstance(table[0], Mapping):
        if not all(isinstance(row, Mapping) for row in table):
            raise ValueError("some rows are dicts, and others are not")
        table = pd.DataFrame(list(map(dict, table)))
    elif hasattr(table, "__arrow_c_stream__") and not hasattr(table, "iloc"):
        import pyarrow as pa

        table = pa.table(table).to_pandas()
    if isinstance(table, pd.DataFrame) and counts is None:
        table, counts = without_counts(table, sites)
    return table, None if counts is None or (counts == 1).all() else counts


def check_shape(shape: tuple[int, ...]) -> None:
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
        check_shape(table.shape)
        return table
    if not hasattr(table, "shape"):
        table = _from_rows(table)
    check_shape(table.shape)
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
