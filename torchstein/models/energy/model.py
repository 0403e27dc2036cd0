"""A model around any network or function that gives each row an energy."""

import math
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Generator, Tensor, nn

from torchstein._support.limits import MAX_STATES, rows_per_piece
from torchstein._support.pieces import in_pieces
from torchstein._support.progress import progress
from torchstein._support.randomness import make_generator
from torchstein.model import Model, Versions
from torchstein.models.black_box import (
    Cost,
    Energy,
    evaluate,
    evaluation_mode,
    examine,
    number_type,
)
from torchstein.models.energy.moves import Schedule, Walk, choose_schedule, random_sites
from torchstein.models.factor_graph.constraints import FEWEST_SEARCHES, possible_rows

# Multiply-adds that one move may spend on one row, and the least that a site is taken to cost.
MOVE_WORK = 80_000_000
SITE_WORK = 256
FEWEST_UPDATES = 16
# With a large vocabulary, the most energies that one call for conditionals may take.
MOST_ENERGIES = 2**22
SEARCH_SWEEPS = 20
TRIAL_ROWS = 32


class EnergyModel(Model):
    """p(x) ∝ exp(−energy(x)), where an energy of +inf is a hard zero.

    The energy always runs in evaluation mode, and its modules are left as they were found.

    Args:
        energy: A module or function from (m, d) floats to (m,) or (m, 1).
        n_sites: d.
        states: The values that the energy expects: one list for all sites, or a list for each.
        names: The names of the sites.
        costly: Whether the test works on a random subset of each row's sites. By default it
            does if trying every change to a row would take over 40 million multiply-adds.

    >>> model = EnergyModel(lambda x: -x[:, 0] * x[:, 1], 2, states=(-1, 1))
    >>> model.prob_one([[1, -1]])
    tensor([[0.1192, 0.8808]])
    """

    _values: Tensor
    _sizes: Tensor

    def __init__(
        self,
        energy: Energy,
        n_sites: int,
        *,
        states: Any,
        names: Iterable[str] | None = None,
        costly: bool | None = None,
    ) -> None:
        super().__init__(n_sites, states=states, names=names)
        if not callable(energy):
            raise ValueError(f"energy must be a module or a function, not {type(energy).__name__}")
        if any(isinstance(state, str) for kind in set(self.states) for state in kind):
            raise ValueError("states must be the numbers that the energy expects, not text")
        self.energy = energy
        # A method's module is not made a child, because it may hold this model as its own.
        if isinstance(owner := getattr(energy, "__self__", None), nn.Module):
            self._anchor = next(owner.parameters(), self._anchor).new_empty(0)
        self._costly = costly
        self._types: dict[torch.dtype, torch.dtype] = {}
        padded = [kind + kind[-1:] * (self.n_states - len(kind)) for kind in self.states]
        values = torch.tensor(padded, dtype=torch.float64, device=self.device)
        self.register_buffer("_values", values, persistent=False)
        sizes = torch.tensor(self.cardinalities, device=self.device)
        self.register_buffer("_sizes", sizes, persistent=False)

    @property
    def dtype(self) -> torch.dtype:
        """The type of the energy's own numbers, or else the model's, which ``.to()`` sets."""
        own = (part for child in self.children() for part in child.state_dict().values())
        if found := next((part.dtype for part in own if part.is_floating_point()), None):
            return found
        if (asked := self._anchor.dtype) not in self._types:
            self._types[asked] = number_type(self.energy, self._values[:, 0].to(asked).repeat(2, 1))
        return self._types[asked]

    @cached_property
    def _cost(self) -> Cost:
        generator = make_generator(0, "trial rows", self.device)
        with evaluation_mode(self.energy):
            work, cells = examine(self.energy, self._floats(super().initial_codes(8, generator)))
        size = sum(parameter.numel() for parameter in self.parameters())
        return Cost(max(work, size, SITE_WORK * self.n_sites), cells + 2 * self.n_sites)

    @property
    def costly(self) -> bool:
        """Whether the test works on a random subset of each row's sites."""
        if self._costly is not None:
            return self._costly
        return 2 * self.n_sites * (self.n_states - 1) * self._cost.work > MOVE_WORK

    @costly.setter
    def costly(self, value: bool) -> None:
        self._costly = value

    # Energies

    def _floats(self, codes: Tensor) -> Tensor:
        return self._values.to(self.dtype).T.gather(0, codes.long())

    def _energies(self, x: Tensor) -> Tensor:
        with evaluation_mode(self.energy):
            return evaluate(self.energy, x)

    def _energies_after(self, x: Tensor, rows: Tensor, sites: Tensor, states: Tensor) -> Tensor:
        """The energy of each ``x[row]`` once its site has taken its state."""
        values = self._values[sites, states].to(x.dtype)
        return self._energies(x[rows].scatter_(1, sites[:, None], values[:, None]))

    def log_density(self, codes: Tensor) -> Tensor:
        return -in_pieces(lambda rows: self._energies(self._floats(rows)), codes, self._cost.cells)

    def logits(self, codes: Tensor, sites: Tensor) -> Tensor:
        needed = len(codes) * len(sites) * (self.n_states - 1)
        if self.n_states > MAX_STATES and needed > MOST_ENERGIES:
            raise ValueError(
                f"conditionals over {self.n_states:,} states at {len(sites):,} sites of "
                f"{len(codes):,} rows would take {needed:,} energies, more than the limit of "
                f"{MOST_ENERGIES:,} at once; give fewer rows, or a smaller batch_size"
            )

        def piece(rows: Tensor) -> Tensor:
            x = self._floats(rows)
            return -self._alternatives(x, self._energies(x), rows, sites)

        return in_pieces(piece, codes, self._cost.cells + 8 * len(sites) * self.n_states)

    def _alternatives(self, x: Tensor, energies: Tensor, codes: Tensor, sites: Tensor) -> Tensor:
        """(m, len(sites), q) energies after each single change. The present ones are reused."""
        states = torch.arange(self.n_states, device=codes.device)
        absent = states >= self._sizes[sites, None]
        changes = ((states != codes[:, sites, None]) & ~absent).nonzero()
        result = energies[:, None, None].masked_fill(absent, torch.inf).expand(len(x), -1, -1)

        def piece(part: Tensor) -> Tensor:
            return self._energies_after(x, part[:, 0], sites[part[:, 1]], part[:, 2])

        if not len(changes):
            return result
        return result.index_put(tuple(changes.T), in_pieces(piece, changes, self._cost.cells))

    # Moves

    @torch.no_grad()
    def resample(
        self,
        codes: Tensor,
        classes: Sequence[Tensor],
        generator: Generator,
        beta: Tensor | None = None,
    ) -> Tensor:
        """Gibbs's rule, or one offer at each site where that is the same or the only way."""
        if not classes or (self.n_states > 2 and not (self.costly and self.n_states > MAX_STATES)):
            return super().resample(codes, classes, generator, beta)
        return self._offer(codes, torch.cat(tuple(classes)), generator, beta)

    def _offer(
        self, codes: Tensor, sites: Tensor, generator: Generator, beta: Tensor | None = None
    ) -> Tensor:
        result, step = codes.clone(), rows_per_piece(self._cost.cells)
        for k, piece in enumerate(result.split(step)):
            cold = 1.0 if beta is None else beta[k * step : (k + 1) * step, None]
            order = sites[None, :, None].expand(len(piece), -1, -1)
            piece.copy_(self._walk(piece).single_sites(order, generator, cold))
        return result

    @torch.no_grad()
    def initial_codes(self, n_rows: int, generator: Generator) -> Tensor:
        """Uniform rows, of which the impossible ones wander until they are possible."""
        codes = super().initial_codes(max(n_rows, FEWEST_SEARCHES), generator)
        for _ in range(SEARCH_SWEEPS):
            impossible = self.log_density(codes).isinf()
            if not impossible[:n_rows].any():
                return codes[:n_rows]
            sites = torch.arange(self.n_sites, device=self.device)
            offers = min(self.n_states, MAX_STATES) - 1
            codes[impossible] = self._offer(codes[impossible], sites.repeat(offers), generator)
        return possible_rows(self, codes, generator)[:n_rows]

    def sweep_work(self) -> float:
        """Where gradients serve, a sweep of ``anneal`` is one update of a block."""
        evaluation = 500 + self._cost.work / 50
        return evaluation * (5 if self._has_slopes else self.n_sites * (self.n_states - 1))

    @cached_property
    def _has_slopes(self) -> bool:
        """Whether sweeps are dear, and the energy has a gradient that can replace them."""
        generator = make_generator(0, "trial rows", self.device)
        return self.costly and self._walk(super().initial_codes(8, generator)).has_slopes()

    def anneal(
        self,
        codes: Tensor,
        betas: Sequence[float],
        generator: Generator,
        free: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        if not self._has_slopes:
            return super().anneal(codes, betas, generator, free)
        walk = self._walk(codes)
        weights = walk.anneal(betas, generator, free)
        return walk.codes.to(codes.dtype), weights

    def advance(self, codes: Tensor, sweeps: int, generator: Generator) -> Tensor:
        if not self.costly or (width := self._schedule.width) == 1:
            return super().advance(codes, sweeps, generator)
        for _ in range(sweeps):
            codes = self._follow(codes, Schedule(math.ceil(self.n_sites / width), width), generator)
        return codes

    def move(self, codes: Tensor, generator: Generator) -> Tensor:
        if not self.costly:
            return super().move(codes, generator)
        return self._follow(codes, self._schedule, generator)

    def _follow(self, codes: Tensor, schedule: Schedule, generator: Generator) -> Tensor:
        result = codes.clone()
        for piece in result.split(rows_per_piece(self._cost.cells)):
            sites = random_sites(len(piece), self.n_sites, schedule, generator)
            piece.copy_(self._walk(piece).run(sites, generator))
        return result

    def versions(
        self, codes: Tensor, n_copies: int, generator: Generator, *, local: bool = False
    ) -> Versions:
        """When costly, a row's copies visit the sites that led to its hub, in the opposite order.

        The way back is then the time reversal of the way out, which makes the row one more copy.
        """
        if not self.costly:
            return super().versions(codes, n_copies, generator, local=local)

        def jump(rows: Tensor) -> Tensor:
            return rows.clone() if local else self.jump(rows, generator)

        schedule, result = self._schedule, codes.repeat(n_copies + 1, 1, 1)
        step = rows_per_piece(self._cost.cells)
        for piece in result.split(step, 1):
            sites = random_sites(piece.shape[1], self.n_sites, schedule, generator)
            hubs = self._walk(jump(piece[0])).run(sites, generator)
            batches = piece[1:].split(max(1, step // len(hubs)))
            for copies in progress(batches, "Drawing copies"):
                back = sites.flip(1).repeat(len(copies), 1, 1)
                moved = self._walk(hubs.repeat(len(copies), 1)).run(back, generator)
                copies.copy_(jump(moved).view(copies.shape))
        return Versions(result, {})

    @property
    def _schedule(self) -> Schedule:
        """It depends on the model alone, never on the rows that are tested."""
        generator = make_generator(0, "trial rows", self.device)
        trial = self._walk(super().initial_codes(TRIAL_ROWS, generator))
        evaluations = max(FEWEST_UPDATES, MOVE_WORK // self._cost.work)
        return choose_schedule(trial, evaluations, generator)

    def _walk(self, codes: Tensor) -> Walk:
        rows = codes.to(torch.long, copy=True)
        return Walk(self._energies, self._values.to(self.dtype), self._sizes, rows)

    def config(self) -> dict[str, Any]:
        raise ValueError(
            "an EnergyModel's energy is code, which a model file never holds; save the network's "
            "state_dict(), and wrap the network again after loading it"
        )
