"""Watching a model while it trains: does it fit yet, and has it stopped improving?"""

import secrets
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Generator, nn
from torch.utils.data import DistributedSampler

from torchstein._support.modes import plain_modes
from torchstein._support.randomness import Rng, draw_seed, make_generator
from torchstein._support.ranks import Ranks
from torchstein.data.batches import encode_batch, marked, own_rows
from torchstein.goodness.anytime.ledger import Ledger
from torchstein.goodness.entry import judge
from torchstein.goodness.options import N_RESAMPLES, Options
from torchstein.goodness.reading import open_stream
from torchstein.goodness.snapshot import Snapshot, unwrapped
from torchstein.goodness.stream import Stream
from torchstein.likelihood.scores import quick_likelihood
from torchstein.results.types import Result
from torchstein.sampling.vetting import vet


class Monitor:
    """``gof_test(model, rows, refit=False)`` for rows that come in batches, in bounded memory.

    Batches may be of any size, and give the same result however the rows are cut. The monitor
    changes nothing in the run that it watches: no gradient, mode or global generator.

    Args:
        model: The model, also inside ``DistributedDataParallel``. It is tested with the
            parameters that it has at the first ``update``.
        anytime: Whether the p-value must hold however often it is read. It then only falls, and
            takes up to twice the rows. They must be independent, with no groups or weights.
        likelihood: Whether a result also has the rows' ``log_likelihood``, where a fraction of a
            second can find it. By default it has, unless ``anytime``.
        rng: A seed or a generator. A seed is used afresh after each ``reset``, so that two
            epochs differ by their parameters and not by chance.
        n_resamples: The number of bootstrap draws.
        independent: As in ``gof_test``. Pass True for rows that are sorted, say by class.
            With ``anytime``, they may be sorted only within each batch.
        distributed: Whether ``compute`` tests the rows of all ranks, each of which must then call
            it. By default it does if ``torch.distributed`` is running.
        sampler: The ``DistributedSampler`` behind the batches, so that its padding is left out.

    >>> import torchstein as ts
    >>> monitor = Monitor(ts.Ising.lattice((4, 4), coupling=0.2), rng=0)
    >>> for batch in ts.sample(ts.Ising.lattice((4, 4), coupling=0.3), 1000, rng=0).split(50):
    ...     monitor.update(batch)
    >>> result = monitor.compute()
    >>> result.pvalue, result.effect_size > 2 * result.effect_error
    (0.001, True)
    """

    def __init__(
        self,
        model: nn.Module,
        *,
        anytime: bool = False,
        likelihood: bool | None = None,
        rng: Rng = None,
        n_resamples: int = N_RESAMPLES,
        independent: bool | None = None,
        distributed: bool | None = None,
        sampler: DistributedSampler | None = None,
    ) -> None:
        self.model = unwrapped(model)
        self._options = Options.checked(
            self.model, refit=False, n_resamples=n_resamples, independent=independent
        )
        if sampler is not None and not isinstance(sampler, DistributedSampler):
            raise ValueError(f"sampler must be a DistributedSampler, not {type(sampler).__name__}")
        if anytime not in (True, False):
            raise ValueError(f"anytime must be True or False, not {anytime!r}")
        self.anytime, self.distributed, self.sampler = bool(anytime), distributed, sampler
        if likelihood not in (None, True, False):
            raise ValueError(f"likelihood must be True, False or None, not {likelihood!r}")
        self.likelihood = not anytime if likelihood is None else likelihood
        if sampler is not None and self.model.lags:
            raise ValueError("lags need rows in their order, which a DistributedSampler breaks up")
        if not (rng is None or isinstance(rng, Generator)):
            make_generator(rng, "monitor")
        # None must not draw on the global generator, as it does elsewhere.
        self._rng = make_generator(secrets.randbits(62), "monitor") if rng is None else rng
        self.reset()

    @property
    def n_rows(self) -> int:
        """The number of rows that this process has given since the last ``reset``."""
        return self._stream.n_given if self._stream else 0

    def reset(self) -> None:
        """Forget the rows, and the parameters that they were tested with."""
        self._seed = draw_seed(self._rng) if isinstance(self._rng, Generator) else self._rng
        self._stream: Stream | None = None
        self._snapshot: Snapshot | None = None

    def update(
        self,
        batch: Any,
        *,
        groups: Any = None,
        weights: Any = None,
        covariates: Any = None,
        prompts: Any = None,
    ) -> None:
        """Add rows: a table, a batch of images, or a DataLoader's ``[x, y]``. NaN is missing.

        Args:
            batch: The rows.
            groups: For each row, its independent unit, such as its chain. A label means the same
                in every batch.
            weights: The share of each row in the population, on one scale for all batches.
            covariates: For each row, numbers or labels that are held fixed, as in ``gof_test``.
            prompts: For sequences, what was given rather than drawn, as in ``gof_test``.

        Raises:
            ValueError: If the parameters have changed since the first batch.
        """
        with plain_modes(), torch.no_grad():
            if self._snapshot and not self._snapshot.is_current():
                raise ValueError(
                    "the model's parameters have changed since the first batch, and one "
                    "test cannot mix two models; call reset() before each pass over the rows"
                )
            batch = batch if prompts is None else self.model.prompted(batch, prompts)
            if (data := encode_batch(self.model, batch, self.n_rows)) is None:
                return
            data = marked(data, groups, weights, covariates)
            if self.sampler is not None:
                data = data.take(slice(own_rows(self.sampler) - self.n_rows))
            if len(data):
                stream = self._stream or self._new_stream()
                stream.add(data)
                self._stream, self._snapshot = stream, self._snapshot or Snapshot(self.model)

    def compute(self) -> Result:
        """The test of the rows so far, even if the optimiser has stepped since.

        More batches may follow. A look changes nothing, but with ``anytime`` it gives later rows
        other random copies.

        Raises:
            ValueError: If there are no rows, or with ``anytime`` if they depend on each other.
        """
        stream = self._stream or self._new_stream()
        if not any(stream.ranks.gather(stream.n_given)):
            raise ValueError("the monitor has no rows yet; call update(batch) before compute()")
        as_tested = self._snapshot.restored() if self._snapshot else nullcontext()
        with plain_modes(), torch.no_grad(), as_tested:
            rows, generator = stream.finished()
            result = judge(self.model, rows, replace(self._options, ranks=stream.ranks), generator)
            if not self.likelihood:
                return result
            found = quick_likelihood(self.model, rows.data) if rows else None
            value, error = next(filter(None, stream.ranks.gather(found)), (None, None))
            return replace(result, log_likelihood=value, likelihood_error=error)

    def _new_stream(self) -> Stream:
        vet(self.model)
        options = replace(self._options, ranks=Ranks(self.distributed))
        generator = make_generator(self._seed, "test", self.model.device)
        return open_stream(self.model, options, generator, Ledger if self.anytime else Stream)
