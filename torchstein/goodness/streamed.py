"""Where ``gof_test`` takes rows that do not lie in one table in one process."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
from torch import Generator

from torchstein._support.progress import progress
from torchstein._support.randomness import draw_seed
from torchstein._support.ranks import ALONE, Ranks
from torchstein.data.batches import group_numbers, hold, is_stream, read_batches
from torchstein.data.fingerprints import parameter_fingerprint, row_fingerprint
from torchstein.data.table import Data
from torchstein.goodness.given import N_RESAMPLES
from torchstein.goodness.pooled import pooled_test
from torchstein.goodness.question import choose_question
from torchstein.goodness.shared_family import shared_family_test
from torchstein.goodness.stream import Stream
from torchstein.model import Model, has_joint
from torchstein.results.types import LEVEL, Result

#: A stream of up to this many values is read into one table, for which every route is open.
HELD_CELLS = 2**26

NO_FAMILY = (
    "Estimation error alone can get a fitted model rejected on other rows. "
    "Its family was not tested, because the rows were streamed."
)


def table_or_test(
    model: Model,
    source: Any,
    generator: Generator,
    *,
    needs_table: bool,
    refit: Any,
    groups: Any,
    n_resamples: int | None,
    independent: bool | None,
) -> Data | Result:
    """A stream as one table if it is small or must be, and else the result of its test."""
    if (needs_table or refit) and isinstance(source, np.memmap):
        # Its size is known, so one that is too large is refused before it is read.
        return model.encode(source)
    batches = read_batches(model, source)
    most_rows: float = HELD_CELLS // model.n_sites
    if refit is None and model.recipe:
        # Rows that could be fitted can be held, and only then can they be told from fresh ones.
        most_rows = max(most_rows, 2 * model.recipe.n_rows)
    if needs_table or refit:
        most_rows = math.inf
    elif not has_joint(model):
        most_rows = 0
    head, whole = hold(batches, most_rows)
    if head is None:
        raise ValueError("the data has no rows")
    if whole:
        return head
    question, notes = choose_question(model, head, refit, generator)
    if question == "family":
        raise ValueError(
            "the stream begins with rows that the model was fitted to; pass refit=True to read "
            "it into memory and test the family, or leave those rows out"
        )
    stream = Stream(model, draw_seed(generator), ALONE, n_resamples or N_RESAMPLES, independent)
    batches, head = chain(iter([head]), batches), None
    result = _test(stream, _with_groups(batches, groups))
    notes += [NO_FAMILY] * (question == "held out" and result.pvalue <= LEVEL)
    return replace(result, notes=(*result.notes, *notes))


def many_process_test(
    model: Model,
    source: Any,
    generator: Generator,
    *,
    refit: bool | None,
    groups: Any,
    n_resamples: int | None,
    independent: bool | None,
) -> Result:
    """The test of all ranks' rows. ``source`` holds this rank's, and may be None or empty."""
    ranks, seed = Ranks(True), draw_seed(generator)
    if not is_stream(model, source):
        source = iter([model.encode(source)] if source is not None and len(source) else [])
    batches = _with_groups(read_batches(model, source), groups)
    recipe = model.recipe
    if refit is None and recipe and recipe.parameters == parameter_fingerprint(model):
        table = hold(batches, recipe.n_rows)[0]
        prints = ranks.gather(int(row_fingerprint(table.codes), 16) if table else 0)
        if f"{sum(prints) % 2**64:016x}" != recipe.rows:
            raise ValueError(
                "these are not exactly the rows that the model was fitted to, and no rank can tell "
                "whether they overlap them; pass refit=True if they do, and refit=False if not"
            )
        batches, refit = iter([table] if table else []), True
    if not refit:
        return _test(Stream(model, seed, ranks, n_resamples or N_RESAMPLES, independent), batches)
    table = hold(batches, math.inf)[0]
    if any(ranks.gather(table is not None and table.weights is not None)):
        raise ValueError("distributed=True cannot go with weights")
    choose_question(model, table, True, generator)  # type: ignore[arg-type]
    return shared_family_test(model, table, ranks, seed, n_resamples, independent)


def _test(stream: Stream, batches: Iterator[Data]) -> Result:
    for batch in progress(batches, "Reading batches"):
        stream.add(batch)
    return pooled_test(stream)


def _with_groups(batches: Iterator[Data], groups: Any) -> Iterator[Data]:
    """The batches, each with its slice of ``groups``."""
    if groups is None:
        yield from batches
        return
    start = 0
    for batch in batches:
        own, start = groups[start : start + len(batch)], start + len(batch)
        yield replace(batch, groups=group_numbers(own, batch))
    if start != len(groups):
        raise ValueError(f"groups has {len(groups):,} entries, but there are {start:,} rows")
