"""``assert_follows``: a sampler's test, for a test suite."""

import math
import numbers
import warnings
from collections.abc import Callable, Iterator, Sized
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from torchstein._support.checks import check_count
from torchstein._support.limits import rows_per_piece
from torchstein._support.modes import plain_modes
from torchstein._support.progress import progress
from torchstein._support.randomness import Rng, make_generator
from torchstein._support.wording import count
from torchstein.data import ordering
from torchstein.data.batches import encode_batch, is_stream, read_batches
from torchstein.data.table import Data
from torchstein.goodness.anytime.ledger import SERIAL, Ledger
from torchstein.goodness.entry import judge
from torchstein.goodness.options import Options
from torchstein.goodness.snapshot import unwrapped
from torchstein.model import Model
from torchstein.results.types import Result
from torchstein.sampling.vetting import vet

MAX_ROWS = 20_000
#: A sampler is first asked for this many rows, and then for as many as it has given.
FIRST_ROWS = 256
#: The share of the false alarms that may be a refusal of the rows as dependent.
REFUSALS = 0.01


def assert_follows(
    model: nn.Module,
    rows_or_sampler: Any,
    *,
    prompts: Any = None,
    false_alarm: float = 1e-6,
    max_rows: int | None = None,
    independent: bool | None = None,
    rng: Rng = None,
) -> Result:
    """Fail if the rows show that they do not follow ``model``.

    A sampler is called for more rows until the evidence decides or ``max_rows`` are spent. A right
    one makes this raise an error, of either kind, with chance at most ``false_alarm``.

    Args:
        model: The law that the rows should follow.
        rows_or_sampler: Independent rows, as a table or in batches, or a function from a number
            of rows to that many new ones. Each must come from a chain of its own.
        prompts: As in ``gof_test``. Those of a sampler must suit each batch that it returns.
        false_alarm: The chance of failing a right sampler.
        max_rows: No more rows are asked for after so many. By default, all rows of a source that
            has a length, and else 20,000.
        independent: True declares the rows independent, in whatever order each batch has them.
        rng: A seed or a generator, for the test's own random numbers.

    Returns:
        The result for all rows, if they passed.

    Raises:
        AssertionError: With the verdict and its findings.
        ValueError: If the rows depend on each other, as the consecutive states of a chain do.

    >>> import torchstein as ts
    >>> model, seeds = ts.Ising.lattice((4, 4), coupling=0.2), iter(range(99))
    >>> hot = ts.Ising.lattice((4, 4), coupling=0.15)
    >>> assert_follows(model, lambda n: ts.sample(hot, n, rng=next(seeds)), rng=0)
    ... # doctest: +ELLIPSIS
    Traceback (most recent call last):
    AssertionError: The rows do not follow the model...
    """
    __tracebackhide__ = True  # pytest then points at the caller
    if not (isinstance(false_alarm, numbers.Real) and 0 < false_alarm < 1):
        raise ValueError(f"false_alarm must be a chance between 0 and 1, not {false_alarm!r}")
    budget: float = math.inf if isinstance(rows_or_sampler, Sized) else MAX_ROWS
    budget = budget if max_rows is None else check_count(max_rows, "max_rows")
    model, level = unwrapped(model), false_alarm * (1 - REFUSALS)
    vet(model)
    if prompts is not None:
        rows_or_sampler = _prompted(model, rows_or_sampler, prompts)
    options = Options.checked(model, refit=False, n_resamples=None, independent=independent)
    generator = make_generator(rng, "test", model.device)
    with plain_modes(), torch.no_grad():
        ledger = Ledger(model, generator, options.ranks, options.n_draws, options.independent)
    ledger.level, ledger.chained = level, false_alarm * REFUSALS
    # The sampler runs in its caller's modes, since it may need gradients.
    for data in progress(_batches(model, rows_or_sampler, budget), "Testing the sampler"):
        with plain_modes(), torch.no_grad():
            data = data.take(slice(min(len(data), budget - ledger.n_given)))
            ledger.add(_in_no_order(model, data), shuffled=True)
            if ledger.look().pvalue <= level or ledger.n_given >= budget:
                break
    if not ledger.n_given:
        raise ValueError("the data has no rows")
    with plain_modes(), torch.no_grad():
        ledger.settle(rest=True)
        ledger.fewest = 0
        if ledger.look().obstacle:
            raise ValueError(SERIAL)
        result = judge(model, ledger.finished()[0], options, generator)
    if result.pvalue <= level:
        raise AssertionError(
            f"The rows do not follow the model, at a false-alarm rate of {false_alarm:g}.\n{result}"
        )
    if not result.decided:
        warnings.warn(f"The rows passed, but {result.obstacle}.", stacklevel=2)
    elif ledger.n_given < FIRST_ROWS:
        few = count(ledger.n_given, "row")
        warnings.warn(f"The rows passed, but {few} can show only a gross error.", stacklevel=2)
    return result


def _prompted(model: Model, source: Any, prompts: Any) -> Any:
    if callable(source):
        return lambda n_rows: model.prompted(source(n_rows), prompts)
    return model.prompted(source, prompts)


def _batches(model: Model, source: Any, budget: float) -> Iterator[Data]:
    if callable(source):
        yield from _drawn(model, source, int(min(budget, 2**62)))
    elif is_stream(model, source):
        yield from read_batches(model, source)
    elif len(table := model.encode(source)):
        yield table


def _drawn(model: Model, sampler: Callable[[int], Any], budget: int) -> Iterator[Data]:
    n_rows = 0
    while n_rows < budget:
        wanted = min(max(FIRST_ROWS, n_rows), rows_per_piece(model.n_sites), budget - n_rows)
        rows = sampler(wanted)
        if rows is None or (data := encode_batch(model, rows, n_rows)) is None:
            raise ValueError(f"the sampler was asked for {wanted:,} rows, and returned none")
        n_rows += len(data)
        yield data


def _in_no_order(model: Model, data: Data) -> Data:
    """Sorted rows look like a chain's, but their order says nothing."""
    sorted_ = model.tabular() and len(data) >= FIRST_ROWS and ordering.is_sorted(data.codes)
    return replace(data, independent=True) if sorted_ else data
