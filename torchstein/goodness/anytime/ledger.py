"""A stream whose rows are bet on as they come, in buckets whose ends are fixed in advance."""

import math
from dataclasses import replace
from itertools import pairwise

import torch
from torch import Generator, Tensor

from torchstein._support.limits import rows_per_piece
from torchstein._support.ranks import Ranks
from torchstein._support.wording import count
from torchstein.data.fingerprints import row_fingerprint
from torchstein.data.history import History
from torchstein.data.succession import FEWEST_ROWS, Succession
from torchstein.data.table import Data, joined
from torchstein.data.units import Units
from torchstein.goodness.anytime.bets import Bets, pooled_evidence
from torchstein.goodness.anytime.far import FAR_SHARE, FarBets
from torchstein.goodness.diagnosis import rows_needed
from torchstein.goodness.rows import Evidence, Rows, informative
from torchstein.goodness.stream import MOST_WAITING, Stream, counted_once
from torchstein.goodness.tails.outliers import LEVEL_SHARE
from torchstein.goodness.tally import Tally
from torchstein.model import Model
from torchstein.results.types import LEVEL
from torchstein.sampling.survey import survey

#: A bucket holds this share of the rows before it, within which the bets learn nothing.
GROWTH = 1 / 32
MOST_BUCKETS = 128
#: Rows that are this alike hold an alarm back, and at the second chance they are refused.
DOUBTFUL, CHAINED = 0.01, 1e-6
SERIAL = (
    "the rows depend on each other, as the consecutive states of one chain do, and this test "
    "needs independent rows. Give one row from each of many independent chains, with a new seed "
    "for each batch; gof_test takes a single chain. If the rows of a batch were only sorted, "
    "pass independent=True"
)
HELD_BACK = (
    "the rows differ from the model's, but may be the consecutive states of one chain. More rows "
    "will tell, or pass independent=True if they are not"
)


class Ledger(Stream):
    """One process's share of the rows. As a ``Stream``, it knows only those that were bet on.

    Attributes:
        waiting: The rows whose bucket is not yet full, with the numbers that the user has for them.
        peak: The log of a value that ever reaches 1 / α with chance at most α.
        shown: The part of ``peak`` that is not held back.
        level: The p-value that counts as an alarm.
        chained: The chance that independent rows are refused, other than in place of an alarm.
        fewest: An alarm waits for this many rows, which can show whether they are a chain's.
    """

    level, chained, fewest = LEVEL, CHAINED, FEWEST_ROWS

    def __init__(
        self,
        model: Model,
        generator: Generator,
        ranks: Ranks,
        n_resamples: int,
        independent: bool | None,
    ) -> None:
        if independent is False:
            raise ValueError("this test needs independent rows, so independent cannot be False")
        if model.lags:
            raise ValueError("this test needs independent rows, and with lags they are not")
        super().__init__(model, generator, ranks, n_resamples, True)
        self.declared, self.succession = bool(independent), Succession()
        self.waiting: list[tuple[Data, Tensor]] = []
        self.bets: Bets | None = None
        moves = survey(model)
        self.far = FarBets(model, moves) if moves.far and model.typical() is model else None
        self.n_buckets, self.peak, self.shown = 0, 0.0, 0.0

    @property
    def n_given(self) -> int:
        return self.n_rows + self.n_waiting

    def add(self, data: Data, *, shuffled: bool = False) -> None:
        """Take the next rows. Bets would learn their order, so sorted ones must be ``shuffled``."""
        if data.groups is not None or data.weights is not None:
            raise ValueError(
                "this test needs independent rows of equal weight, so it takes no groups or "
                "weights; give one row from each chain or group, or use gof_test"
            )
        data = self.model.with_inputs(data)
        places = torch.arange(len(data), device=data.codes.device)
        if self.history and self.history.n_rows and (known := self.history.sample.covariates):
            data = replace(data, covariates=known.like(data.covariates))
        tabular, declared = self.model.tabular(), self.declared or data.independent
        # Covariates that change slowly make independent rows alike.
        if tabular and not (declared or data.covariates):
            self.succession.update(data.codes)
        if shuffled or declared:
            places = torch.randperm(len(data), generator=self.generator, device=places.device)
        self.waiting.append((data.take(places), self.n_given + places))
        self.n_waiting += len(data)
        if len(self.waiting) > 256:
            self.waiting = [self._joined()]
        # Batches of sentences differ in width, so none of them waits for the next.
        self.settle(rounds=tabular, rest=not tabular)

    def settle(self, *, rounds: bool = False, rest: bool = False) -> None:
        """Bet on the full buckets: only in whole ``rounds`` of them, or on the ``rest`` too."""
        # The rows before the first bet give the covariates their scales.
        z = self._joined()[0].covariates if self.waiting and not self.n_rows else None
        if not self.tally or z:
            units, shared = Units("rows", 1.0), True
            self.tally = Tally.start(self.model, units, None, self.n_resamples, shared, z)
            self.history = History(rows_needed(self.model) if self.model.has_columns() else 0)
        tally, room = self.tally, min(MOST_WAITING, rows_per_piece(self.model.n_sites))
        largest = room // tally.n_buckets
        while self.n_waiting:
            # A round's sums take no more memory than the tally's, or than a working piece.
            n_sums = sum(len(sums) for sums in tally.sums.values()) * tally.n_versions
            most = min(MOST_BUCKETS, rows_per_piece(n_sums)) if n_sums else 0
            ends = [self.n_rows]
            while len(ends) <= max(most, tally.n_buckets) and ends[-1] - self.n_rows < room:
                ends.append(ends[-1] + max(1, min(largest, int(GROWTH * ends[-1]))))
            if rest:
                ends = sorted({min(end, self.n_given) for end in ends})
            elif ends[-1 if rounds else 1] > self.n_given:
                return
            sizes = [end - start for start, end in pairwise(ends) if end <= self.n_given]
            (data, places), size = self._joined(), sum(sizes)
            self._bet(data.take(slice(size)), places[:size], sizes)
            left = (data.take(slice(size, None)), places[size:])
            self.n_rows, self.n_waiting = self.n_rows + size, self.n_waiting - size
            self.waiting = [left] if self.n_waiting else []
        if self.far and rest:
            self.far.settle(self.generator, rest=True)

    def finished(self) -> tuple[Rows | None, Generator]:
        """A look at the rows of all ranks.

        Raises:
            ValueError: If they depend on each other.
        """
        evidence, done = self.look(), self._twin()
        done.tally = self.tally.copy() if self.tally and self.tally.n_rows else None
        done.history = self.history if done.tally else None
        rows = done._pooled()
        shares = self.ranks.gather((self.n_rows, self.fingerprint, self.n_waiting))
        n_waiting = sum(shares[rank][2] for rank in counted_once([s[:2] for s in shares]))
        if rows:
            notes = (f"{count(n_waiting, 'row')} will count once more have come.",) * (
                n_waiting > 0
            )
            n_given = rows.n_given + n_waiting
            units = replace(rows.units, worth=rows.units.worth + n_waiting)
            rows = replace(
                rows, units=units, n_given=n_given, notes=rows.notes + notes, evidence=evidence
            )
        return rows, done.generator

    def look(self) -> Evidence:
        """The evidence of all ranks. Rows of a chain would raise it, so they hold it back."""
        self.settle()
        ranks = self.ranks
        found = self.peak = max(self.peak, self._evidence())
        bound = min(ranks.gather(self.succession.bound)) * ranks.size
        if found < math.inf and bound <= self.chained:
            raise ValueError(SERIAL)
        if self.shown < -math.log(self.level) <= found < math.inf:
            suspicion = min(ranks.gather(self.succession.suspicion()))
            if suspicion <= CHAINED:
                raise ValueError(SERIAL)
            if suspicion <= DOUBTFUL or 0 < max(ranks.gather(self.succession.n_rows)) < self.fewest:
                return Evidence(self.shown, HELD_BACK)
        self.shown = max(self.shown, found)
        return Evidence(self.shown)

    def _evidence(self) -> float:
        """The most that any kind of bet has won, allowing for its share of the false alarms."""
        assert self.tally
        ranks, far_share = self.ranks, FAR_SHARE if self.far else 0
        counted = counted_once(ranks.gather((self.n_rows, self.fingerprint)))
        found = [pooled_evidence(self.bets, ranks, counted) + math.log1p(-LEVEL_SHARE - far_share)]
        if self.far:
            found.append(pooled_evidence(self.far.bets, ranks, counted) + math.log(far_share))
        # Row i, counted from 1, has 1 / (i (i + 1)) of the share of single rows.
        for evidence, row, _ in self.tally.outliers.rows:
            found.append(evidence + math.log(LEVEL_SHARE / (ranks.size * (row + 1) * (row + 2))))
        return max(ranks.gather(max(found)))

    def _joined(self) -> tuple[Data, Tensor]:
        tables, places = zip(*self.waiting, strict=True)
        return self.waiting[0] if len(tables) == 1 else (joined(tables), torch.cat(places))

    def _bet(self, data: Data, places: Tensor, sizes: list[int]) -> None:
        """Bet on buckets of these sizes, each of which is then added to a bucket of the tally."""
        tally, model, generator = self.tally, self.model, self.generator
        assert tally
        assert self.history
        turns = torch.arange(len(sizes), device=places.device)
        buckets = turns.repeat_interleave(turns.new_tensor(sizes))
        fingerprint, n_missing = int(row_fingerprint(data.codes), 16), data.n_missing
        if len(kept := informative(data)):
            data = self._completed(data.take(kept), tally)
            part = Tally(model, tally.units, (len(sizes), tally.n_versions), tally.probes)
            # The p-values of parities hold for one look only.
            part.parities.n_searched = 0
            part.update(data, places[kept], generator, buckets=buckets[kept])
            self.bets = self.bets or Bets(part.probes, model.device)
            if model.exchangeable():
                self.bets.place(part.sums, part.sizes)
            else:
                self.bets.place(*model.steps(data.codes, tally.n_versions - 1, generator))
            if self.far:
                self.far.add(data.codes, buckets[kept])
                self.far.settle(generator, rest=False)
            labels = (self.n_buckets + turns) % tally.n_buckets
            part.regroup(labels, tally.n_buckets, tally.n_versions)
            tally.merge(part)
            self.history.update(data, generator)
        self.fingerprint = (self.fingerprint + fingerprint) % 2**64
        self.n_missing, self.n_buckets = self.n_missing + n_missing, self.n_buckets + len(sizes)
