"""Independent rows from a model, by Glauber chains that are checked to have mixed."""

from collections.abc import Callable
from typing import Any, Self

import numpy as np
import torch
from torch import Generator, Tensor

from torchstein._support.checks import check_count
from torchstein._support.limits import check_size, rows_per_piece
from torchstein._support.modes import plain_modes
from torchstein._support.pieces import pieces_of
from torchstein._support.progress import progress
from torchstein._support.randomness import Rng, categorical, make_generator
from torchstein.data.covariates import as_covariates
from torchstein.data.table import code_dtype
from torchstein.model import Model
from torchstein.sampling.chains import (
    STRETCH,
    Chains,
    ExchangingChains,
    JumpingChains,
    run_rows,
    stretches,
)
from torchstein.sampling.mixing import MixingError as MixingError
from torchstein.sampling.mixing import Snapshot, snapshot, spread_starts, unmixed
from torchstein.sampling.moves import needs_exchanges
from torchstein.sampling.series import series
from torchstein.sampling.tempering import Ladders, find_ladder
from torchstein.sampling.vetting import vet

MAX_SWEEPS = 8192
_SHORTEST_LAG = 4
# Plain chains that need a longer lag than this give way to tempering.
_PLAIN_LAG = 1024
# Chains that fail at this lag try whether exchanges move them.
_EXCHANGE_LAG = 16
# The check cannot see a correlation below about 0.2 over one lag, so rows are run for several.
_LAGS_PER_ROW = 4
# The fewest and most trial chains, and the number for a model that is large or costly.
_FEWEST, _MOST, _SCARCE = 512, 4096, 64


@plain_modes()
def sample(
    model: Model,
    m: int | None = None,
    *,
    covariates: Any = None,
    rng: Rng = None,
    sweeps: int | None = None,
    tempering: bool | None = None,
    max_sweeps: int = MAX_SWEEPS,
) -> Tensor | np.ndarray:
    """x_1 … x_m ~ μ, each from a chain of its own, in the model's own states.

    Left alone, it finds out how long to run from trial chains with widely spread starts, and
    turns to parallel tempering where plain chains stay stuck.

    Args:
        model: The law μ.
        m: The number of rows. With ``lags``, they are one series.
        covariates: For a ``Conditional`` model, a row of them for each row, or one for all.
        rng: A seed or a generator.
        sweeps: Run exactly this many single-site sweeps from random starts, with no check.
        tempering: True always tempers, and False never does.
        max_sweeps: The sweeps within which the trial chains must forget their state.

    Raises:
        MixingError: If the chains do not mix.

    >>> import torchstein as ts
    >>> cold = ts.Ising.lattice((6, 6), coupling=1.0)
    >>> magnetisation = sample(cold, 1000, rng=0).mean(1)
    >>> bool(magnetisation.abs().mean() > 0.99), bool(magnetisation.mean().abs() < 0.15)
    (True, True)
    """
    vet(model)
    generator = make_generator(rng, "sample", model.device)
    options: dict[str, Any] = {"sweeps": sweeps, "tempering": tempering, "max_sweeps": max_sweeps}
    model, covariates = model.placed(covariates)
    if covariates is not None:
        covariates = as_covariates(covariates)
        m = len(covariates.values) if m is None else m
        as_covariates(covariates, None if len(covariates.values) == 1 else m)
    m = check_count(m, "m", 1)
    check_size(m, model.n_sites)
    with torch.no_grad():
        if model.lags:
            return model.decode(series(model, m, covariates, _one_by_one(generator, **options)))
        return model.decode(sample_codes(model.given(covariates), m, generator, **options))


def _one_by_one(
    generator: Generator, sweeps: int | None, **options: Any
) -> Callable[[Model], Tensor]:
    """Draws of one row from each of many like models. The first finds how long chains must run."""
    samplers: list[Sampler] = []

    def draw(model: Model) -> Tensor:
        if sweeps is not None:
            return sample_codes(model, 1, generator, sweeps=sweeps, **options)
        if (codes := model.draw(1, generator)) is not None:
            return codes
        samplers[:] = samplers or [Sampler(model, generator, **options).prepared()]
        return samplers[0].run(model, 1)

    return draw


@torch.no_grad()
def sample_codes(
    model: Model,
    m: int,
    generator: Generator,
    *,
    sweeps: int | None = None,
    tempering: bool | None = None,
    max_sweeps: int = MAX_SWEEPS,
) -> Tensor:
    """The (m, d) codes behind ``sample``."""
    model.check_joint("sampling")
    m = check_count(m, "m", 1)
    check_size(m, model.n_sites)
    if tempering and model.typical() is not model:
        raise ValueError("tempering=True needs one row of covariates; leave it out for many")
    if sweeps is None:
        return Sampler(model, generator, tempering=tempering, max_sweeps=max_sweeps).draw(m)
    if tempering:
        raise ValueError("sweeps= runs plain single-site sweeps, so it cannot go with tempering=")

    pieces = iter(
        torch.arange(m, device=model.device).split(stretches(m, rows_per_piece(model.n_sites)))
    )

    def start(n_rows: int) -> Chains:
        return Chains(model.at(next(pieces)), model.initial_codes(n_rows, generator), generator)

    return run_rows(start, m, model.n_sites, stretches(check_count(sweeps, "sweeps", 0)))


@torch.no_grad()
def glauber_step(model: Model, x: Any, *, rng: Rng = None) -> Tensor | np.ndarray:
    """One step of P: in each row, pick a site i at random and redraw it from μ_i(· | rest).

    >>> import torchstein as ts
    >>> glauber_step(ts.Independent([20.0, 20.0]), [[-1, -1]] * 3, rng=0).sum(1)
    tensor([0., 0., 0.])
    """
    vet(model, trial=False)
    model.check_joint("sampling")
    generator = make_generator(rng, "glauber step", model.device)
    codes = model.complete_codes(x).to(torch.long, copy=True)
    picked = torch.randint(model.n_sites, (len(codes),), generator=generator, device=codes.device)
    # Rows that share a site go together, so that each call asks for few sites.
    for rows in picked.argsort(stable=True).split(16 if model.costly else 256):
        sites, which = picked[rows].unique(return_inverse=True)
        logits = model.logits(codes[rows], sites)[
            torch.arange(len(rows), device=rows.device), which
        ]
        if len(stuck := rows[~logits.amax(1).isfinite()]):
            raise ValueError(f"row {int(stuck[0])} is impossible under the model")
        codes[rows, picked[rows]] = categorical(logits, generator)
    return model.decode(codes)


class Sampler:
    """Many sets of rows from one model, which must not change meanwhile.

    The first ``draw`` finds how long chains must run, and later ones reuse that.

    Attributes:
        lag: The sweeps in which the trial chains forgot their state, once it is known.
        ladder: The inverse temperatures, where tempering is used.
    """

    def __init__(
        self,
        model: Model,
        generator: Generator,
        *,
        tempering: bool | None = None,
        max_sweeps: int = MAX_SWEEPS,
    ) -> None:
        model.check_joint("sampling")
        self.model, self.generator, self.tempering = model, generator, tempering
        self.max_sweeps = check_count(max_sweeps, "max_sweeps", _SHORTEST_LAG)
        self.lag: int | None = None
        self.ladder: Tensor | None = None
        self._saw_impossible = False
        self._plain: type[Chains] = JumpingChains

    @torch.no_grad()
    def draw(self, m: int) -> Tensor:
        """(m, d) codes of independent rows."""
        model, generator = self.model, self.generator
        if not self.tempering and (codes := model.draw(m, generator)) is not None:
            return codes.to(code_dtype(model.n_states))
        return self.prepared(m).run(model, m)

    def prepared(self, m: int = 1) -> Self:
        """This sampler, once it knows how long the chains of ``m`` rows must run."""
        self.lag = self.lag or self._find_lag(m)
        return self

    def run(self, model: Model, m: int) -> Tensor:
        """Rows of ``model``, by chains that are as long as this sampler's own model needs."""
        assert self.lag

        def start(n_rows: int) -> Chains:
            return self._chains(model.initial_codes(n_rows, self.generator), model)

        codes = run_rows(start, m, self._cells_per_row(), _lengths(self.lag) * _LAGS_PER_ROW)
        if self._saw_impossible:
            _refuse_impossible(model.typical(), codes)
        return codes

    def _chains(self, starts: Tensor, model: Model | None = None) -> Chains:
        if self.ladder is None:
            return self._plain(model or self.model, starts, self.generator)
        return Ladders(model or self.model, starts, self.generator, self.ladder)

    def _cells_per_row(self) -> int:
        return self.model.n_sites * (1 if self.ladder is None else len(self.ladder))

    def _find_lag(self, m: int) -> int:
        self.ladder = None
        if not self.tempering:
            longest = self.max_sweeps if self.tempering is False else _PLAIN_LAG
            lag, obstacle = self._try_lags(
                min(max(m, _FEWEST), _MOST), min(longest, self.max_sweeps)
            )
        if self.tempering or (obstacle and self.tempering is None):
            self.ladder = find_ladder(self.model, self.generator)
            lag, obstacle = self._try_lags(_FEWEST // 2, self.max_sweeps)
        if obstacle:
            tried = "without tempering" if self.ladder is None else "even with tempering"
            raise MixingError(
                f"the chains did not mix within {lag:,} sweeps, {tried}: {obstacle}. "
                "Raise max_sweeps=, or pass sweeps=n for rows that are not checked"
            )
        return lag

    def _try_lags(self, n_chains: int, longest: int) -> tuple[int, str | None]:
        """Double the lag until trial chains mix within it. Otherwise, say what stood in the way."""
        model, generator = self.model, self.generator
        room = 0 if model.costly else rows_per_piece(self._cells_per_row() * model.n_states)
        starts = spread_starts(model, max(_SCARCE, min(n_chains, room)), generator)
        self._saw_impossible |= not model.log_density(starts).isfinite().all()
        chains, lag = self._chains(starts), _SHORTEST_LAG

        def run() -> Snapshot:
            chains.mark()
            for length in progress(_lengths(lag), f"trying {lag:,} sweeps"):
                chains.run(length)
            return snapshot(model, chains.codes)

        before = run()
        while True:
            after = run()
            obstacle = chains.obstacle() or unmixed(model, before, after, generator)
            if obstacle is None or 2 * lag > longest:
                return lag, obstacle
            stuck = lag == _EXCHANGE_LAG and type(chains) is JumpingChains
            if stuck and needs_exchanges(model, chains.codes, generator):
                self._plain = ExchangingChains
                chains, lag = self._chains(chains.codes), _SHORTEST_LAG
                after = run()
            before, lag = after, 2 * lag


def _lengths(lag: int) -> list[int]:
    """A lag in at least two stretches, so that it holds at least two jumps."""
    return stretches(lag, min(lag // 2, STRETCH))


def _refuse_impossible(model: Model, codes: Tensor) -> None:
    for piece in pieces_of(codes, model):
        own = model.all_logits(piece).gather(2, piece[..., None].long())
        if not own.isfinite().all() or model.log_density(piece).isneginf().any():
            raise MixingError(
                "the chains did not mix: some never left the rows that the model makes "
                "impossible. Give the model an initial_codes method that returns possible rows"
            )
