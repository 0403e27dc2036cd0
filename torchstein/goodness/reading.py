"""From whatever holds the user's rows, on one process or on many, to ``Rows``."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Generator

from torchstein._support.progress import progress
from torchstein._support.randomness import draw_seed, make_generator
from torchstein.data.batches import annotated, hold, is_stream, read_batches
from torchstein.data.conventions import refuse_tick_boxes
from torchstein.data.fingerprints import row_fingerprint
from torchstein.data.table import Data, joined
from torchstein.fitting.overlap import overlaps_training
from torchstein.goodness.options import Options
from torchstein.goodness.rows import Rows
from torchstein.goodness.stream import REPEATED, Stream, check_same_model, counted_once
from torchstein.model import Model

#: A stream of up to this many values is read into one table, for which every route is open.
HELD_CELLS = 2**26


def read(
    model: Model, source: Any, marks: dict[str, Any], options: Options, generator: Generator
) -> tuple[Rows | None, Generator]:
    """The rows, and a generator to go on with. Only one rank gets the rows of a shared stream.

    ``marks`` holds the user's ``groups``, ``weights``, ``counts`` and ``covariates``.
    """
    ranks, counts = options.ranks, marks["counts"]
    needs_table = bool(options.refit or options.statistic) or counts is not None
    # A mapped array's size is known, so one that is too large is refused before it is read.
    in_one = not is_stream(model, source) or (needs_table and isinstance(source, np.memmap))
    if in_one and ranks.size == 1:
        table = model.encode(source)
        if table.n_missing and model.tabular() and not isinstance(source, Data):
            refuse_tick_boxes(table)
        return _table(model, table, marks, options), generator
    if in_one:
        source = iter([model.encode(source)] if source is not None and len(source) else [])
    batches = annotated(
        read_batches(model, source), marks["groups"], marks["weights"], marks["covariates"]
    )
    most_rows: float = HELD_CELLS // model.n_sites if model.has_columns() and ranks.size == 1 else 0
    if may_be_fitted := options.refit is None and model.recipe:
        # Rows that could be fitted can be held, and only then can they be told from fresh ones.
        most_rows = max(most_rows, 2 * may_be_fitted.n_rows)
    head, whole = hold(batches, math.inf if needs_table else most_rows)
    if all(ranks.gather(whole)):
        if ranks.size > 1:
            return _gathered(model, head and head.annotate(counts=counts), options, generator)
        if head is None:
            raise ValueError("the data has no rows")
        return _table(model, head, {"counts": counts}, options), generator
    if any(
        ranks.gather(bool(may_be_fitted and head and overlaps_training(model, head, generator)))
    ):
        raise ValueError(
            "the stream begins with rows that the model was fitted to; pass refit=True to read "
            "it into memory and test the family, or leave those rows out"
        )
    stream = open_stream(model, options, generator)
    rest: Iterator[Data] = chain(iter([head] if head else []), batches)
    del head
    for batch in progress(rest, "Reading batches"):
        stream.add(batch)
    return stream.finished()


def open_stream(
    model: Model, options: Options, generator: Generator, kind: type[Stream] = Stream
) -> Stream:
    """An empty stream. The same seed gives each rank its own random numbers."""
    ranks = options.ranks
    if ranks.size > 1:
        generator = make_generator(generator, f"rank {ranks.rank}", model.device)
    return kind(model, generator, ranks, options.n_draws, options.independent)


def _table(model: Model, given: Data, marks: dict[str, Any], options: Options) -> Rows:
    table, positions = given.annotate(**marks), None
    if marks["counts"] is not None:
        positions = torch.repeat_interleave(given.amounts(marks["counts"], "counts").long())
    return Rows.of(model, table, options.independent, positions)


def _gathered(
    model: Model, own: Data | None, options: Options, generator: Generator
) -> tuple[Rows, Generator]:
    """All ranks' rows as one table on each of them, with the same random numbers."""
    ranks = options.ranks
    check_same_model(model, ranks)
    parts = ranks.gather(own and own.to("cpu"))
    prints = [
        (len(part), int(row_fingerprint(part.codes), 16)) if part else (0, 0) for part in parts
    ]
    kept = [part for rank in counted_once(prints) if (part := parts[rank])]
    rows = Rows.of(model, joined(kept).to(model.device), options.independent)
    notes = (REPEATED,) * (len(kept) < sum(map(bool, parts))) + rows.notes
    seed = ranks.share(draw_seed(generator), 0)
    return replace(rows, notes=notes), make_generator(seed, "test", model.device)
