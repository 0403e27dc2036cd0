"""Earlier rows as covariates."""

from dataclasses import replace

import torch

from torchstein._support.limits import check_size
from torchstein.data.covariates import Column, Covariates
from torchstein.data.states import States
from torchstein.data.table import Data, joined

#: A test probes this many lags beyond a model's own.
FURTHER_LAGS = 3


def history_columns(
    names: tuple[str, ...], states: tuple[States, ...], lags: int
) -> tuple[Column, ...]:
    """Each site at lag 1, then at lag 2, and so on. A binary site is the number 0 or 1."""
    return tuple(
        Column(name, kind if len(kind) > 2 else (), lag)
        for lag in range(1, lags + 1)
        for name, kind in zip(names, states, strict=True)
    )


def with_history(data: Data, lags: int) -> Data:
    """The rows with those before them in their group, unless they have their history already.

    >>> from torchstein import as_data
    >>> data = as_data([[0], [1], [1], [0]], groups=list("abab"))
    >>> with_history(data, 1).covariates.values.flatten().tolist()
    [nan, nan, 0.0, 1.0]
    """
    own = data.covariates
    if not lags or (own and own.lags):
        return data
    if data.independent:
        raise ValueError("lags need rows in their order in time, not counted or independent ones")
    check_size(len(data), lags * data.n_sites)
    groups = torch.zeros_like(data.codes[:, 0]) if data.groups is None else data.groups
    order = groups.argsort(stable=True)
    values = data.codes.new_full((len(data), lags, data.n_sites), torch.nan, dtype=torch.float64)
    for lag in range(1, lags + 1):
        same = groups[order[lag:]] == groups[order[:-lag]]
        values[order[lag:][same], lag - 1] = data.codes[order[:-lag][same]].double()
    values = values.masked_fill_(values < 0, torch.nan).flatten(1)
    columns = history_columns(data.names, data.states, lags)
    if own:
        values, columns = torch.cat([own.values, values], 1), own.columns + columns
    return replace(data, covariates=Covariates(values, columns))


def continued(past: Data | None, batch: Data, lags: int) -> tuple[Data, Data]:
    """A batch of a stream with its history, and the rows that the next batch needs as ``past``."""
    whole = joined([past, batch]) if past else batch
    return with_history(whole, lags).take(slice(-len(batch), None)), whole.take(slice(-lags, None))


def with_known_history(data: Data) -> Data:
    """The rows whose law the model can give: all but the first of each group, as a rule."""
    if not data.covariates or (known := data.covariates.known).all():
        return data
    if not known.any():
        raise ValueError(
            "no row has all the earlier rows that the lags need, with no missing value"
        )
    return data.take(known)
