"""Bucket sums of every probe on every version of the rows. A table is a stream of one batch."""

import copy
import math
from typing import Self

import torch
from torch import Generator, Tensor

from torchstein._support.limits import rows_per_piece
from torchstein._support.progress import progress
from torchstein._support.randomness import make_generator
from torchstein._support.ranks import Ranks
from torchstein.data.covariates import Covariates
from torchstein.data.table import Data
from torchstein.data.units import N_BUCKETS, Units, as_repeats
from torchstein.goodness.tails.outliers import Outliers
from torchstein.goodness.tails.parities import Parities
from torchstein.model import Model, Versions
from torchstein.probes.base import Batch, Probes
from torchstein.probes.portfolio import PILOT_VERSIONS, portfolio
from torchstein.sampling.survey import survey

#: The exact test keeps this many sums of each probe, over all buckets and versions.
N_SLOTS = 256
#: Sign flips need the copies only for their mean and spread.
SIGN_VERSIONS = 6
#: Data of up to this many values gets twice the versions, which is worth 5% more rows.
SMALL_DATA = 2**16
#: Beyond this many rows, rounding in float32 would begin to blur the sums.
SINGLE_PRECISION_ROWS = 2**24


class Tally:
    """For each probe, bucket and version, the sum over the bucket's rows.

    Its memory does not grow with the rows.

    Args:
        model: The model that makes the copies.
        units: They decide which rows share a bucket.
        shape: The numbers of buckets, and of versions of each row, itself included.
        probes: By default, those that the first rows choose. Tallies that merge need the same.

    Attributes:
        sums: By family, (probes, buckets, versions).
        sizes: The weight of each bucket's rows, in multiples of ``unit``.
        n_rows: How many rows have come, and ``n_used`` how many are in the sums.
        block: The rows in each bucket of blocks, which doubles whenever the buckets run out.
        conditionals: The first few ``Versions.conditionals``, from a model that gives them.
        evidence: The sum of its ``Versions.evidence``.
        mixed: False if the chains that drew some missing values were seen not to mix.
    """

    def __init__(
        self, model: Model, units: Units, shape: tuple[int, int], probes: list[Probes] | None = None
    ) -> None:
        self.model, self.units, self.probes = model, units, probes or []
        self.n_buckets, self.n_versions = shape
        self.sums: dict[str, Tensor] = {}
        self.sizes = torch.zeros(self.n_buckets, dtype=torch.float64, device=model.device)
        self.n_rows = self.n_used = self.block = 0
        self.unit, self.mixed = 0.0, True
        self.outliers, self.parities = Outliers(), Parities()
        self.conditionals = torch.zeros(0, 2, device=model.device)
        self.evidence = torch.zeros((), dtype=torch.float64, device="cpu")

    @classmethod
    def start(
        cls,
        model: Model,
        units: Units,
        n_rows: int | None,
        n_resamples: int,
        shared: bool = False,
        covariates: Covariates | None = None,
    ) -> Self:
        """An empty tally for ``n_rows`` rows, if that is known. A ``shared`` one can be merged."""
        # Centres from the rows would differ among ranks, and tie together buckets that are flipped.
        needs_pilot = model.tabular() and (shared or not units.plain)
        pilot = _pilot(model.typical()) if needs_pilot else None
        probes = portfolio(model, pilot, covariates, n_rows) if pilot else None
        if not units.plain:
            return cls(model, units, (N_BUCKETS, SIGN_VERSIONS), probes)
        if n_rows == 1:
            return cls(model, units, (1, n_resamples + 1), probes)
        # Where copies are dear there are fewer, in more buckets.
        dear = model.costly or (model.tabular() and model.n_sites * model.n_states > 2**10)
        dear = dear or survey(model).exchanges
        small = not dear and n_rows and n_rows * model.n_sites <= SMALL_DATA
        n_buckets = min(32 if dear else 16, n_rows or N_SLOTS)
        return cls(model, units, (n_buckets, (2 if small else 1) * N_SLOTS // n_buckets), probes)

    @torch.no_grad()
    def update(
        self,
        data: Data,
        positions: Tensor,
        generator: Generator,
        part: bool = False,
        buckets: Tensor | None = None,
    ) -> None:
        """Add complete rows, which the user knows by ``positions``.

        ``part`` says that other rows will be added to these, or merged with them.
        ``buckets`` gives each row its bucket, which is otherwise dealt.
        """
        order = torch.randperm(len(data), generator=generator, device=positions.device)
        buckets = self._deal(data, order, generator, part) if buckets is None else buckets
        unit = 1.0
        self.n_rows += len(data)
        if data.weights is not None:
            repeats, unit = as_repeats(data.weights, generator)
            order = repeats[torch.randperm(len(repeats), generator=generator, device=order.device)]
        self.n_used += len(order) if data.weights is None else len(order.unique())
        self.unit = self.unit or unit
        most = min(2**13, 8 * rows_per_piece(self.n_versions * data.codes.shape[1]))
        pieces = order.tensor_split(math.ceil(len(order) / most)) if len(order) else ()
        moves = survey(self.model)
        for rows in progress(pieces, "testing") if len(pieces) > 1 else pieces:
            model = self.model.given(z := data.covariates and data.covariates[rows])
            # A chain that dwells in one mode cannot weigh the others.
            versions = moves.versions(
                model,
                data.codes[rows],
                self.n_versions - 1,
                generator,
                local=bool(self.units.serial),
            )
            batch = Batch(model, versions, buckets[rows], self.n_buckets, z)
            self.probes = self.probes or portfolio(
                self.model, versions, data.covariates, None if part else len(data)
            )
            sums = {probes.name: probes.measure(batch) for probes in self.probes}
            self._add(sums, batch.buckets.bincount(minlength=self.n_buckets), unit)
            self.outliers.update(batch, positions[rows], generator)
            if self.units.plain and self.model.tabular() and self.model.n_states == 2:
                self.parities.update(versions.codes)
            if versions.evidence is not None:
                self.evidence = self.evidence + versions.evidence.cpu()
            if versions.conditionals is not None and len(self.conditionals) < rows_per_piece(32):
                self.conditionals = torch.cat([self.conditionals, versions.conditionals.float()])

    def merge(self, other: Self, offset: int = 0) -> None:
        """Add the rows of another tally, whose positions count on from ``offset``."""
        self.probes, self.unit = self.probes or other.probes, self.unit or other.unit
        self.n_rows, self.n_used = self.n_rows + other.n_rows, self.n_used + other.n_used
        self.mixed &= other.mixed
        self.outliers.merge(other.outliers, offset)
        self.parities.merge(other.parities)
        self.evidence = self.evidence + other.evidence
        self._add(
            {name: sums.clone() for name, sums in other.sums.items()}, other.sizes, other.unit
        )
        self.conditionals = torch.cat([self.conditionals, other.conditionals.to(self.sizes.device)])

    def copy(self) -> Self:
        """A tally that can go on by itself."""
        twin = type(self)(self.model, self.units, (self.n_buckets, self.n_versions))
        twin.block = self.block
        twin.merge(self)
        return twin

    def regroup(self, labels: Tensor, n_buckets: int, n_versions: int) -> None:
        """Add up the buckets that share a label, and keep only the first versions."""
        self.n_buckets, self.n_versions = n_buckets, n_versions
        self.sizes = self.sizes.new_zeros(n_buckets).index_add_(0, labels, self.sizes)
        for name, sums in self.sums.items():
            empty = sums.new_zeros(len(sums), n_buckets, n_versions)
            self.sums[name] = empty.index_add_(1, labels, sums[..., :n_versions])

    @classmethod
    def reduced(
        cls, own: Self | None, offset: int, ranks: Ranks, leader: int, device: torch.device
    ) -> Self | None:
        """On the leader, the tally of all ranks. Each gives its own, which is used up, or None."""
        if ranks.size == 1:
            return own
        n_rows = sum(ranks.gather(own.n_rows if own else 0))
        layout = own and (own.unit, {name: (s.shape, s.dtype) for name, s in own.sums.items()})
        (unit, shapes), totals = ranks.share(layout, leader), {}
        for name, (shape, dtype) in shapes.items():
            sums = torch.zeros(shape, dtype=_precision(dtype, n_rows), device=device)
            totals[name] = ranks.total(
                sums.add_(own.sums[name], alpha=own.unit / unit) if own else sums
            )
        parts = ranks.gather((own._without_sums(), offset) if own else None)
        if ranks.rank != leader or not own:
            return None
        whole = cls(own.model, own.units, (own.n_buckets, own.n_versions), own.probes)
        whole.unit, whole.block = unit, own.block
        for part, start in filter(None, parts):
            whole.merge(part, start)
        whole.sums = totals
        return whole

    def _without_sums(self) -> Self:
        """What is small enough to send to another rank as an object."""
        rest = copy.copy(self)
        vars(rest).update(model=None, probes=[], sums={}, parities=self.parities.on_host())
        rest.sizes, rest.conditionals = self.sizes.cpu(), self.conditionals.cpu()
        return rest

    def _deal(self, data: Data, order: Tensor, generator: Generator, part: bool) -> Tensor:
        if self.units.kind == "rows":
            # Dealing every batch of a sorted stream evenly would make the buckets too alike.
            dealt = torch.empty_like(order)
            if part:
                return dealt.random_(self.n_buckets, generator=generator)
            return dealt.index_put_(
                (order,), torch.arange(len(order), device=order.device) % self.n_buckets
            )
        if self.units.serial:
            self.block = self.block or -(-len(data) // N_BUCKETS)
            while self.n_rows + len(data) > N_BUCKETS * self.block:
                pairs = torch.arange(N_BUCKETS, device=order.device) // 2
                self.regroup(pairs, N_BUCKETS, self.n_versions)
                self.block *= 2
        return self.units.buckets(data, generator, self.n_rows, self.block)

    def _add(self, sums: dict[str, Tensor], sizes: Tensor, unit: float) -> None:
        factor = unit / self.unit if self.unit else 1.0
        self.sizes += factor * sizes.to(self.sizes)
        for name, values in sums.items():
            if name in self.sums:
                total = self.sums[name].to(_precision(self.sums[name].dtype, self.n_rows))
                self.sums[name] = total.add_(values, alpha=factor)
            else:
                self.sums[name] = values if factor == 1 else values * factor


def _precision(dtype: torch.dtype, n_rows: int) -> torch.dtype:
    return torch.float64 if n_rows > SINGLE_PRECISION_ROWS else dtype


def _pilot(model: Model) -> Versions:
    """Rows that every rank can draw for itself. They choose probes, so need not have mixed."""
    generator, n_rows = make_generator(0, "pilot", model.device), PILOT_VERSIONS // 16
    codes = model.draw(n_rows, generator)
    if codes is None:
        codes = model.initial_codes(n_rows, generator)
        codes = model.advance(codes, 2 if model.costly else 32, generator)
    return model.versions(codes, 3 if model.costly else 15, generator)
