"""Rows that arrive in batches: from a DataLoader, any iterable, or a memory-mapped array."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from os import PathLike
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor
from torch.utils import data as loading

from torchstein._support.limits import check_size, rows_per_piece
from torchstein.data.containers import is_sample_set
from torchstein.data.covariates import as_covariates
from torchstein.data.table import Data, joined

if TYPE_CHECKING:
    from torchstein.model import Model


def is_stream(model: "Model", data: Any) -> bool:
    """Whether ``data`` yields batches. Networks and sentences do so only from a DataLoader."""
    if isinstance(data, loading.DataLoader):
        return True
    if not model.tabular():
        return False
    if isinstance(data, np.memmap):
        return data.ndim == 2
    if isinstance(data, list | tuple):
        return bool(data) and _holds_rows(model, _inputs(model, data[0]))
    table = hasattr(data, "shape") or isinstance(data, Sequence | Mapping | PathLike)
    return isinstance(data, Iterable | loading.Dataset) and not (table or is_sample_set(data))


def read_batches(model: "Model", source: Any) -> Iterator[Data]:
    """The rows of a stream in the model's codes, batch by batch."""
    step = rows_per_piece(model.n_sites)
    if isinstance(source, np.memmap):
        batches: Iterable[Any] = (source[at : at + step] for at in range(0, len(source), step))
    elif isinstance(source, loading.DataLoader):
        batches = _in_order(source)
    elif isinstance(source, Iterable):
        batches = source
    else:
        batches = _in_order(loading.DataLoader(source, min(step, 1024)))
    n_rows = 0
    for batch in batches:
        if (data := encode_batch(model, batch, n_rows)) is not None:
            n_rows += len(data)
            yield data


def encode_batch(model: "Model", batch: Any, first_row: int) -> Data | None:
    """A batch as ``Data``, or None if it is empty. Labels are dropped, and images flattened."""
    batch = _inputs(model, batch)
    if isinstance(batch, Sequence | Tensor | np.ndarray | Data) and not len(batch):
        return None
    if model.tabular() and isinstance(batch, Tensor | np.ndarray):
        fits = model.n_sites in (math.prod(batch.shape), math.prod(batch.shape[1:]))
        batch = batch.reshape(-1, model.n_sites) if fits and batch.ndim != 2 else batch
    try:
        return model.encode(batch)
    except ValueError as error:
        raise ValueError(f"in the batch that starts at row {first_row:,}: {error}") from None


def hold(batches: Iterator[Data], most_rows: float) -> tuple[Data | None, bool]:
    """The first rows as one table, up to a batch past ``most_rows``, and whether that is all."""
    tables: list[Data] = []
    recent: list[Data] = []
    n_rows = 0
    for batch in batches:
        recent.append(batch)
        n_rows += len(batch)
        check_size(n_rows, batch.n_sites)
        if n_rows > most_rows:
            break
        # Each batch weighs far more as an object than a few rows do.
        if len(recent) == 1024:
            tables, recent = [*tables, joined(recent)], []
    return joined(tables + recent) if n_rows else None, n_rows <= most_rows


def marked(batch: Data, groups: Any, weights: Any, covariates: Any = None) -> Data:
    """The batch with these marks. A group's label means the same in every batch and rank."""
    if batch.tabulated and any(map(batch.is_for_table, (groups, weights))):
        table, counts = batch.tabulated
        table = marked(table, groups, weights, covariates)
        return table.annotate(counts=counts) if weights is None else table
    batch = batch.annotate(covariates=covariates)
    if weights is not None:
        # One batch of a stream may well weigh nothing.
        batch = replace(batch, weights=batch.amounts(weights, "weights", may_be_zero=True))
    if groups is None:
        return batch
    batch.annotate(groups=groups)
    labels = np.asarray(groups.detach().cpu() if isinstance(groups, Tensor) else groups)
    if labels.dtype.kind not in "biuf" or (labels % 1).any():
        import pandas as pd

        labels = pd.util.hash_array(labels.astype(object)).view(np.int64)
    return replace(batch, groups=torch.tensor(labels).to(batch.codes.device, torch.long))


def annotated(
    batches: Iterator[Data], groups: Any, weights: Any, covariates: Any = None
) -> Iterator[Data]:
    """The batches, each with its slice of those marks that are given."""
    start, covariates = 0, None if covariates is None else as_covariates(covariates)
    for batch in batches:
        span, start = slice(start, start + len(batch)), start + len(batch)
        yield marked(
            batch,
            *(None if values is None else values[span] for values in (groups, weights, covariates)),
        )
    if covariates:
        as_covariates(covariates, start)
    for name, values in (("groups", groups), ("weights", weights)):
        if values is not None and len(values) != start:
            raise ValueError(f"{name} has {len(values):,} entries, but there are {start:,} rows")


def own_rows(sampler: loading.DistributedSampler) -> int:
    """How many rows a rank gets before the repeats that pad all ranks to one length."""
    return len(range(sampler.rank, len(sampler.dataset), sampler.num_replicas))  # type: ignore[arg-type]


def _inputs(model: "Model", batch: Any) -> Any:
    """The x of a DataLoader's [x] or [x, y]."""
    if isinstance(batch, list | tuple) and batch and _holds_rows(model, batch[0]):
        return batch[0]
    return batch


def _holds_rows(model: "Model", value: Any) -> bool:
    return len(getattr(value, "shape", ())) >= (2 if model.tabular() else 3)


def _in_order(loader: loading.DataLoader) -> Iterator[Any]:
    """The loader's rows once each, in the data set's order, which shuffling would hide.

    A rank gets a contiguous share, with no padding.
    """
    sampler, order = loader.sampler, None
    if isinstance(sampler, loading.WeightedRandomSampler):
        raise ValueError(
            "a WeightedRandomSampler repeats rows, which are then not independent; "
            "pass the rows themselves, with weights="
        )
    if isinstance(sampler, loading.DistributedSampler):
        n_rows, rank, size = len(loader.dataset), sampler.rank, sampler.num_replicas  # type: ignore[arg-type]
        order = range(n_rows * rank // size, n_rows * (rank + 1) // size)
    elif isinstance(sampler, loading.RandomSampler):
        order = range(len(sampler.data_source))
    elif isinstance(sampler, loading.SubsetRandomSampler):
        order = sorted(sampler.indices)  # type: ignore[assignment]
    if order is not None:
        options = ("batch_size", "num_workers", "collate_fn", "worker_init_fn")
        kept = {name: getattr(loader, name) for name in options}
        loader = loading.DataLoader(loader.dataset, sampler=order, **kept)
    # Every pass over a DataLoader draws a seed from the global generator.
    with torch.random.fork_rng([]):
        batches = iter(loader)
    return batches
