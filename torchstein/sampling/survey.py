"""Which moves a model needs, found by trial chains from widely spread rows.

The trial never sees the data, so a test that uses its moves stays exact.
"""

from dataclasses import dataclass, field, replace
from weakref import WeakKeyDictionary

import torch
from torch import Generator, Tensor

from torchstein._support.progress import progress
from torchstein._support.randomness import make_generator
from torchstein.model import Model, Versions, has_joint
from torchstein.sampling import annealing
from torchstein.sampling.memory import Modes, find_modes, memory
from torchstein.sampling.mixing import MixingError, spread_starts
from torchstein.sampling.moves import (
    MOST_EXCHANGES,
    Around,
    Exchange,
    Jump,
    Move,
    Repeated,
    Short,
    TemperedTransition,
    needs_exchanges,
)

N_CHAINS = 128
#: Chains have forgotten their start below the first ``memory``, and are stuck above the second.
FORGOTTEN, STUCK = 0.4, 0.75
#: The nanoseconds, by ``Model.sweep_work``, that one row may spend on a near and on a far move.
NEAR_WORK, FAR_WORK = 6e4, 2e7
#: A family's short move counts as the first number of sweeps, and its leap as the second.
MOVE_SWEEPS, LEAP_SWEEPS = 4, 16
MOST_SWEEPS = 4096


@dataclass(frozen=True)
class Survey:
    """The moves for one model.

    Attributes:
        step: A short local move.
        times: How often the test repeats it on every row.
        rows: The last rows of the trial chains. None if there was no trial.
        far: Where those repeats do not forget their start, the move that forgets most.
        sweeps: What ``far`` costs for one row, or else the repeats.
        connected: False if even ``far`` left the chains stuck, or if no chain could start.
        ladder: The inverse temperatures, if ``far`` tempers.
        modes: The regions that local moves do not leave, if there are several.
    """

    step: Move = field(default_factory=Short)
    times: int = 1
    rows: Tensor | None = None
    far: Move | None = None
    sweeps: int = MOVE_SWEEPS
    connected: bool = True
    ladder: tuple[float, ...] | None = None
    modes: Modes | None = None

    @property
    def near(self) -> Move:
        """The move of every row: the repeats, with a jump at each end."""
        return Around(Jump(), Repeated(self.step, self.times))

    @property
    def exchanges(self) -> bool:
        """Whether each step has exchanges, which makes it several times dearer."""
        return self.step != Short()

    def versions(
        self, model: Model, codes: Tensor, n_copies: int, generator: Generator, local: bool = False
    ) -> Versions:
        """``model.versions``, by the near move. ``local`` leaves out the jumps."""
        if not self.exchanges and self.times == 1:
            return model.versions(codes, n_copies, generator, local=local)
        move = Repeated(self.step, self.times) if local else self.near
        return model.versions_by(lambda rows: move(model, rows, generator), codes, n_copies)


_known: WeakKeyDictionary[Model, tuple[Survey, Tensor, Tensor]] = WeakKeyDictionary()


@torch.no_grad()
def survey(model: Model) -> Survey:
    """The moves for ``model``. They are kept for as long as its law seems unchanged.

    >>> import torchstein as ts
    >>> survey(ts.Ising.lattice((4, 4), 0.1)).modes is None
    True
    >>> survey(ts.Ising.lattice((4, 4), 1.0)).modes.examples.sum(1).sort().values
    tensor([ 0, 16])
    """
    if not model.tabular() or model.costly or not has_joint(model):
        return Survey()
    if (model := model.typical()) in _known:
        found, rows, density = _known[model]
        if rows.device == model.device and torch.equal(_signature(model, rows), density):
            return found
    if (budget := min(MOST_SWEEPS, int(FAR_WORK / model.sweep_work()))) < 2 * LEAP_SWEEPS:
        return Survey()
    generator = make_generator(0, "survey", model.device)
    try:
        starts = spread_starts(model, N_CHAINS, generator)
    except ValueError:  # Hard zeros allow so few rows that no search finds one.
        step = _with_exchanges(model)
        return Survey(step, far=Repeated(step, 32), sweeps=32 * LEAP_SWEEPS, connected=False)
    found = _explore(model, starts, budget, generator)
    assert found.rows is not None
    rows = torch.cat([starts[::8], found.rows[::8]])
    _known[model] = found, rows, _signature(model, rows)
    return found


def _signature(model: Model, rows: Tensor) -> Tensor:
    return model.log_density(rows).double().nan_to_num()


def _explore(model: Model, starts: Tensor, budget: int, generator: Generator) -> Survey:
    before = model.advance(starts, 2 * MOVE_SWEEPS, generator)
    rows = model.advance(before, MOVE_SWEEPS, generator)
    if memory(model, before, rows) < FORGOTTEN:
        return Survey(rows=rows)
    rows = model.advance(rows, LEAP_SWEEPS, generator)
    step = _with_exchanges(model) if needs_exchanges(model, rows, generator) else Short()
    most = min(16, budget // MOVE_SWEEPS)
    moves, left, after = _repeat(model, step, rows, most, generator)
    if left >= FORGOTTEN:
        return _go_far(model, Survey(step, rows=after), budget, generator)
    # The test's two legs share the distance.
    times = max(1, min(moves // 2, int(NEAR_WORK / (MOVE_SWEEPS * model.sweep_work()))))
    if 2 * times >= moves:
        return Survey(step, times, after, sweeps=times * MOVE_SWEEPS)
    return Survey(step, times, after, Repeated(step, moves), moves * MOVE_SWEEPS)


def _repeat(
    model: Model, move: Move, rows: Tensor, most: int, generator: Generator, jumps: bool = False
) -> tuple[int, float, Tensor]:
    """Double the moves until the rows are forgotten: their number, the memory, and the rows."""
    done, after = 1, move(model, rows, generator)
    while (left := memory(model, rows, after, jumps=jumps)) >= FORGOTTEN and 2 * done <= most:
        after, done = Repeated(move, done)(model, after, generator), 2 * done
    return done, left, after


def _with_exchanges(model: Model) -> Move:
    return Around(Short(), Exchange(min(model.n_sites, MOST_EXCHANGES)))


def _go_far(model: Model, local: Survey, budget: int, generator: Generator) -> Survey:
    """Try the family's leaps and jumps, and then ever slower tempered transitions."""
    rows = local.rows
    assert rows is not None
    leap: Move = Around(Jump(), Short(leaps=True))
    leap = Around(local.step, leap) if local.exchanges else leap
    leaps, least, after = _repeat(
        model, leap, rows, min(64, budget // LEAP_SWEEPS), generator, jumps=True
    )
    best = replace(local, rows=after, far=Repeated(leap, leaps), sweeps=leaps * LEAP_SWEEPS)
    if least >= FORGOTTEN:
        blank, hot = annealing.blank_row(model), model.initial_codes(N_CHAINS, generator)
        ladder = annealing.measure_ladder(model, blank, hot[:, None], generator)
        for sweeps in progress([s for s in (64, 256, 1024) if s < budget] + [budget], "surveying"):
            betas = ladder.rungs(sweeps // 2)
            far = Around(Jump(), Around(local.step, TemperedTransition(betas)))
            after = far(model, rows, generator)
            if (left := memory(model, rows, after, jumps=True)) < least:
                best, least = replace(best, rows=after, far=far, sweeps=sweeps, ladder=betas), left
            if least < FORGOTTEN:
                break
    assert best.rows is not None
    path = [torch.cat([rows, best.rows])]
    for _ in range(3):
        path.append(Repeated(local.step, 2)(model, path[-1], generator))
    return replace(best, connected=least < STUCK, modes=find_modes(model, torch.stack(path)))


@torch.no_grad()
def rough_rows(
    model: Model, n_rows: int, generator: Generator, most_chains: int | None = None
) -> Tensor | None:
    """Rows that follow the model well enough to give its means, or None if none can be had.

    They need not be independent. Where rows are dear, there are fewer than ``n_rows``.
    """
    found = survey(model)
    if found.rows is None:
        return None
    try:
        if (exact := model.draw(n_rows, generator)) is not None:
            return exact
    except MixingError:
        return None
    affordable = max(N_CHAINS, int(N_CHAINS * FAR_WORK / found.sweeps / model.sweep_work()))
    n_rows = min(n_rows, affordable, most_chains or n_rows)
    if not found.ladder:
        starts = found.rows[torch.arange(n_rows, device=model.device) % len(found.rows)]
        move = Repeated(found.far, 4) if found.far else Repeated(found.near, 6)
        return move(model, starts, generator) if found.connected else None
    starts = model.initial_codes(n_rows, generator)[:, None]
    cold = annealing.carry(model, annealing.blank_row(model), starts, found.ladder, generator)
    if not cold.log_weights.softmax(0).square().sum() < 1 / 32:
        return None
    return found.near(model, annealing.resampled(cold, n_rows, generator)[:, 0], generator)
