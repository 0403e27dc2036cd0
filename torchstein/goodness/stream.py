"""One process's share of a stream: rows wait in a piece of bounded size, and then become sums."""

import copy
import math
from dataclasses import replace
from typing import NamedTuple, Self

import torch
from torch import Generator

from torchstein._support.limits import rows_per_piece
from torchstein._support.ranks import Ranks
from torchstein.data.fingerprints import parameter_fingerprint, row_fingerprint
from torchstein.data.history import History, longest
from torchstein.data.lags import FURTHER_LAGS, continued
from torchstein.data.table import Data, joined
from torchstein.data.units import N_BUCKETS, Units
from torchstein.goodness.diagnosis import rows_needed
from torchstein.goodness.rows import Rows, independent_given, informative, left_out, units_for
from torchstein.goodness.tally import SIGN_VERSIONS, Tally
from torchstein.model import Model
from torchstein.sampling.imputation import complete

MOST_WAITING = 2**16
#: Fewer rows than this may be the same on two ranks by chance.
FEWEST_REPEATED = 16
REPEATED = "Some ranks held the same rows as others, which were counted once."


class Share(NamedTuple):
    """What a rank tells the others about its rows."""

    n_given: int
    fingerprint: int
    n_missing: int
    units: Units
    n_blocks: int
    weight: float
    size: float
    labels: list[int]


class Stream:
    """Rows in their order, however they are cut into batches.

    The first piece decides how rows go into buckets: by group, by block, or at random.

    Attributes:
        n_rows: How many rows have been given.
        tally: The sums of the rows that no longer wait, once there are any.
    """

    def __init__(
        self,
        model: Model,
        generator: Generator,
        ranks: Ranks,
        n_resamples: int,
        independent: bool | None,
    ) -> None:
        self.model, self.generator, self.ranks = model, generator, ranks
        self.n_resamples, self.independent = n_resamples, independent_given(model, independent)
        self.past: Data | None = None
        self.n_rows = self.n_missing = self.n_waiting = self.fingerprint = 0
        self.marks: dict[str, bool] = {}
        self.room: Data | None = None
        self.tally: Tally | None = None
        self.history: History | None = None

    @property
    def n_given(self) -> int:
        """``n_rows``, and any rows that a subclass holds back."""
        return self.n_rows

    def add(self, data: Data) -> None:
        """Take the next rows."""
        if self.model.lags:
            data, self.past = continued(self.past, data, self.model.lags + FURTHER_LAGS)
        data = self.model.with_inputs(data)
        for name in ("groups", "weights", "covariates"):
            marked = getattr(data, name) is not None
            if self.marks.setdefault(name, marked) != marked:
                raise ValueError(f"some batches have {name}, and others have none")
        if not self.model.has_columns():
            # Batches of sentences differ in width, and nothing is gained by joining them.
            self.n_rows += len(data)
            self._absorb(data, None)
            return
        if self.room is None:
            size = min(MOST_WAITING, max(64, rows_per_piece(data.n_sites)))
            places = data.codes.new_zeros(size, dtype=torch.long)
            self.room = replace(data.take(places), independent=False, notes=())
        if self.room.covariates and data.covariates and not self.tally:
            self.room = replace(self.room, covariates=self.room.covariates.widened(data.covariates))
        while len(data):
            if self.n_waiting == len(self.room):
                self._absorb(self.room, None)
            size = min(len(data), len(self.room) - self.n_waiting)
            for name in ("codes", *filter(self.marks.get, self.marks)):
                getattr(self.room, name)[self.n_waiting :][:size] = getattr(data, name)[:size]
            self.n_waiting, self.n_rows = self.n_waiting + size, self.n_rows + size
            data = data.take(slice(size, None))

    def finished(self) -> tuple[Rows | None, Generator]:
        """The rows of all ranks on one of them, and a generator to go on with. Nothing changes."""
        done, ranks = self._twin(), self.ranks
        sizes, started = zip(*ranks.gather((self.n_rows, self.tally is not None)), strict=True)
        if not any(sizes):
            raise ValueError("the data has no rows")
        waiting = self.room.take(slice(self.n_waiting)) if self.room and self.n_waiting else None
        if waiting and ranks.size == 1 and not self.tally:
            return Rows.of(self.model, waiting, self.independent), done.generator
        done.tally, done.history = self.tally and self.tally.copy(), copy.copy(self.history)
        if waiting:
            done._absorb(waiting, None if any(started) else sum(sizes))
        return done._pooled(), done.generator

    def _twin(self) -> Self:
        """A shallow copy, whose random numbers leave this stream's as they are."""
        twin = copy.copy(self)
        twin.generator = Generator(self.generator.device).set_state(self.generator.get_state())
        return twin

    def _completed(self, data: Data, tally: Tally) -> Data:
        if not data.n_missing:
            return data
        codes, mixed = complete(self.model.given(data.covariates), data.codes, self.generator)
        tally.mixed &= mixed
        return replace(data, codes=codes)

    def _absorb(self, data: Data, n_rows: int | None) -> None:
        """Add the last rows that were given to the sums. ``n_rows`` is the total, if known."""
        self.fingerprint = (self.fingerprint + int(row_fingerprint(data.codes), 16)) % 2**64
        self.n_missing, self.n_waiting = self.n_missing + data.n_missing, 0
        first, kept = self.n_rows - len(data), informative(data)
        if not len(kept):
            return
        data, model = data if len(kept) == len(data) else data.take(kept), self.model
        if not self.tally:
            units = units_for(model, data, self.independent, whole=False)
            self.tally = Tally.start(
                model, units, n_rows, self.n_resamples, self.ranks.size > 1, data.covariates
            )
            self.history = History(rows_needed(model) if model.has_columns() else 0)
        assert self.history
        data = self._completed(data, self.tally)
        self.tally.update(data, first + kept, self.generator, part=True)
        self.history.update(data, self.generator)

    def _share(self) -> Share | None:
        if not self.tally or not self.history:
            return None
        units, history = self.tally.units, self.history
        if (
            units.kind != "groups"
            and not self.independent
            and history.n_rows > len(self.room or ())
        ):
            # Dependence may be too slow to show in the first piece, or may begin after it.
            serial = longest(units.serial, history.dependence()) if self.room else None
            units = replace(units, serial=serial or units.serial)
        units = units.for_all(history.sample, history.n_rows, history.size)
        n_blocks = -(-self.tally.n_rows // self.tally.block) if self.tally.block else 0
        weight = float(self.tally.sizes.sum()) * self.tally.unit
        groups = history.sample.groups
        labels = groups.unique().tolist() if groups is not None and units.n_groups else []
        return Share(
            self.n_rows,
            self.fingerprint,
            self.n_missing,
            units,
            n_blocks,
            weight,
            history.size,
            labels,
        )

    def _pooled(self) -> Rows | None:
        ranks, everyone = self.ranks, self.ranks.gather(self._share())
        check_same_model(self.model, ranks)
        held = self.history.sample.covariates if self.history else None
        if len(set(filter(None, ranks.gather(held and held.columns)))) > 1:
            raise ValueError(
                "the ranks' covariates differ; list all labels in a pandas Categorical"
            )
        counted = counted_once([share[:2] if share else (0, 0) for share in everyone])
        if not (shares := {rank: share for rank in counted if (share := everyone[rank])}):
            raise ValueError("every value in the data is missing")
        leader, tally = max(shares, key=lambda rank: shares[rank].n_given), self.tally
        units = _common_units(list(shares.values()))
        if ranks.rank not in shares:
            tally = None
        elif tally and not units.plain and ranks.size > 1:
            # Like times meet in like buckets, whether the ranks hold stretches or take turns.
            labels = torch.arange(tally.n_buckets, device=self.model.device)
            if most := max(share.n_blocks for share in shares.values()):
                own = shares[ranks.rank].n_blocks or tally.n_buckets
                labels = (labels * most // own).clamp(max=most - 1)
            tally.regroup(labels % N_BUCKETS, N_BUCKETS, SIGN_VERSIONS)
        offset = sum(share.n_given for rank, share in shares.items() if rank < ranks.rank)
        sample = self._pooled_sample(shares, units)
        if not (tally := Tally.reduced(tally, offset, ranks, leader, self.model.device)):
            return None
        assert sample
        tally.units = units
        n_given = sum(share.n_given for share in shares.values())
        notes = (REPEATED,) * (len(shares) < sum(map(bool, everyone)))
        return Rows(
            sample,
            torch.arange(len(sample), device=sample.codes.device),
            units,
            n_given,
            sum(share.n_missing for share in shares.values()),
            tally,
            notes + left_out(n_given - tally.n_rows, self.model.lags),
            mixed=tally.mixed,
        )

    def _pooled_sample(self, shares: dict[int, Share], units: Units) -> Data | None:
        """A uniform sample of all ranks' rows, since each rank may hold other modes."""
        sample = self.history.sample if self.history and self.ranks.rank in shares else None
        if self.ranks.size == 1 or units.serial or not self.model.has_columns():
            return sample
        if sample:
            part = self.n_rows / sum(share.n_given for share in shares.values())
            order = torch.randperm(len(sample), generator=self.generator, device=self.model.device)
            sample = sample.take(order[: math.ceil(part * rows_needed(self.model))]).to("cpu")
        return joined(list(filter(None, self.ranks.gather(sample)))).to(self.model.device)


def _common_units(shares: list[Share]) -> Units:
    """Blocks if any rank has them, unless another has dealt dependent rows at random."""
    every = [share.units for share in shares]
    if len({(units.kind == "groups", units.weighted) for units in every}) > 1:
        raise ValueError("some ranks have groups or weights, and others have none")
    late = [units for units in every if units.kind == "rows" and units.serial]
    kind = (late or sorted(every, key=lambda units: units.kind == "rows"))[0].kind
    total = sum(share.weight for share in shares) or 1.0
    n_groups = len(set().union(*(share.labels for share in shares)))
    # A group that is spread over several ranks is larger than any of them has seen.
    spread = sum(len(share.labels) for share in shares) / n_groups if n_groups else 1
    variance = sum(
        (share.weight / total) ** 2 * (spread / share.units.worth - (spread - 1) / share.size)
        for share in shares
    )
    return replace(
        every[0],
        kind=kind,
        worth=1 / variance if variance else 1.0,
        n_groups=n_groups,
        serial=longest(*(units.serial for units in every)),
    )


def check_same_model(model: Model, ranks: Ranks) -> None:
    """Refuse ranks whose models differ."""
    if (
        ranks.size > 1
        and len(set(ranks.gather((parameter_fingerprint(model), model.device.type)))) > 1
    ):
        raise ValueError(
            "the ranks hold different models; give all of them the same parameters, "
            "on the same kind of device"
        )


def counted_once(shares: list[tuple[int, int]]) -> list[int]:
    """From each rank's number of rows and their fingerprint, the ranks with rows of their own."""
    return [
        rank
        for rank, share in enumerate(shares)
        if share[0] and (share[0] < FEWEST_REPEATED or share not in shares[:rank])
    ]
