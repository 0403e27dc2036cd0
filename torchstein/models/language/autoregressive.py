"""Any model that gives each site's law from the sites before it."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Generator, Tensor

from torchstein._support.checks import check_count
from torchstein._support.limits import rows_per_piece
from torchstein._support.progress import progress
from torchstein._support.randomness import make_generator
from torchstein.data.table import MISSING, Data
from torchstein.fitting import minibatches
from torchstein.model import Model
from torchstein.models.black_box import evaluation_mode
from torchstein.models.language.decoding import Decoding, Laws, draw_tokens
from torchstein.models.language.sequence_probes import SequenceProbes
from torchstein.models.language.sequences import ABSENT, DRAWN, GIVEN, for_each_row
from torchstein.models.language.stepwise import Stepwise
from torchstein.sampling.vetting import TOLERANCE

#: A network holds at least this many numbers for each site, however few its states.
_CELLS_PER_SITE = 256
_TRIAL_CUTS = 6


class Autoregressive(Stepwise):
    """μ(x) = Π_i softmax(next_logits(x)[i])[x_i], where site i sees only the sites before it.

    Data is a table, or a list of sequences that may stop short. ``prompts=`` holds the sites that
    were given rather than drawn: their number, one prompt for all rows, or one for each.

    Args:
        next_logits: A module or function from (m, d) int64 codes to (m, d, q) logits. Codes are
            positions in ``states``, and are 0 past a sequence's end.
        n_sites: The length d of the longest sequence.
        states: The values of a site, or their number.
        names: The names of the sites.
        temperature: What the logits are divided by.
        top_k: How many of the likeliest states are kept.
        top_p: How much of the mass is then kept, from the likeliest state down.

    >>> import torchstein as ts
    >>> def sticky(codes):
    ...     logits = 2.0 * torch.nn.functional.one_hot(codes, 3)
    ...     return torch.cat([torch.zeros(len(codes), 1, 3), logits[:, :-1]], 1)
    >>> rows = ts.sample(Autoregressive(sticky, 50, states=3, temperature=0.8), 200, rng=0)
    >>> ts.gof_test(Autoregressive(sticky, 50, states=3), rows, rng=0).findings[0].description
    'the log-probability of the tokens; the likely cause is a temperature near 0.8'
    """

    def __init__(
        self,
        next_logits: Callable[[Tensor], Tensor],
        n_sites: int,
        states: Any = (0, 1),
        *,
        names: Iterable[str] | None = None,
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float | None = None,
    ) -> None:
        if not callable(next_logits):
            raise ValueError(f"next_logits must be a module or a function, not {next_logits!r}")
        super().__init__(n_sites, Decoding(temperature, top_k, top_p), states=states, names=names)
        self.next_logits = next_logits

    def prompted(self, x: Any, prompts: Any) -> Data:
        data = self._table(x)
        tokens = data.codes.long()
        n_given: Tensor | int = 0
        if isinstance(prompts, Integral):
            n_given = check_count(prompts, "prompts", 0)
        elif prompts is not None:
            given = self._table(prompts).codes.long()
            given = given[for_each_row(list(range(len(given))), len(data))]
            tokens, n_given = _after(given, tokens), (given != MISSING).sum(1, keepdim=True)
        sites = torch.arange(self.n_sites, device=tokens.device)
        roles = torch.where(sites < n_given, GIVEN, DRAWN).where(tokens != MISSING, ABSENT)
        if not (roles == DRAWN).any():
            raise ValueError("the data has no tokens: give a sequence that goes on past its prompt")
        self._check_order()
        return replace(
            data,
            codes=self._roles.joined(tokens, roles),
            states=(self._roles.states,) * self.n_sites if roles.any() else data.states,
            # Neighbours that share a prompt are not thereby dependent.
            independent=data.independent or prompts is not None,
            marks=None,
        )

    @torch.no_grad()
    def draw(self, n_rows: int, generator: Generator) -> Tensor:
        self._check_order()
        codes = torch.zeros(n_rows, self.n_sites, dtype=torch.long, device=self.device)
        for rows in progress(codes.split(self._batch_size), "Drawing sequences"):
            for site in range(self.n_sites):
                laws = Laws(self._forward(rows)[:, site], self.decoding)
                if laws.dead.any():
                    raise ValueError(f"next_logits allows no state at site {self.names[site]!r}")
                rows[:, site] = draw_tokens(laws.log_chances.exp(), 1, generator)[:, 0]
        return codes

    def initial_codes(self, n_rows: int, generator: Generator) -> Tensor:
        return self.draw(n_rows, generator)

    def estimators(self) -> Mapping[str, Callable[..., Any]]:
        return {"likelihood": self._maximise}

    def _maximise(
        self,
        data: Data,
        *,
        generator: Generator,
        l1: float | str = 0.0,
        l2: float | None = None,
        epochs: int | None = None,
        batch_size: int | None = None,
        lr: float | None = None,
    ) -> dict[str, Any]:
        """Minimise the mean over rows of −log μ(x), plus the penalties, on minibatches."""
        if self.decoding != Decoding(self.decoding.temperature):
            raise ValueError("a cut leaves the likelihood no slope; fit without top_k and top_p")

        def loss(law: Model, codes: Tensor) -> Tensor:
            return -law.log_density(codes).mean()

        report = minibatches.train(self, data, loss, generator, l1, l2, epochs, batch_size, lr)
        self._check_order()  # A start of zeros sees nothing, and so hides a look ahead.
        return report

    def _predictions(self, tokens: Tensor, wanted: Tensor) -> Iterator[tuple[Tensor, ...]]:
        for rows in torch.arange(len(tokens), device=tokens.device).split(self._batch_size):
            within, sites = wanted[rows].nonzero().T
            if len(sites):
                yield rows[within], sites, self._forward(tokens[rows])[within, sites]

    def _new_probes(self) -> SequenceProbes:
        shared = all(states == self.states[0] for states in self.states)
        labels = (
            map(repr, self.states[0]) if shared else map("state {}".format, range(self.n_states))
        )
        return SequenceProbes(list(labels), self.names)

    @property
    def _batch_size(self) -> int:
        return rows_per_piece(self.n_sites * max(self.n_states, _CELLS_PER_SITE))

    def _forward(self, codes: Tensor) -> Tensor:
        with evaluation_mode(self.next_logits):
            logits = self.next_logits(codes.clone())
        shape = (*codes.shape, self.n_states)
        if not isinstance(logits, Tensor) or logits.shape != shape:
            found = tuple(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
            raise ValueError(f"next_logits must return a tensor of shape {shape}, not {found}")
        logits = logits if logits.is_floating_point() else logits.float()
        if min(self.cardinalities) == self.n_states:
            return logits
        sizes = codes.new_tensor(self.cardinalities)[:, None]
        return logits.where(torch.arange(self.n_states, device=codes.device) < sizes, -torch.inf)

    @torch.no_grad()
    def _check_order(self) -> None:
        """Change a row from some site on, which must leave the laws up to there as they were."""
        row = Model.initial_codes(self, 1, make_generator(0, "trial rows", self.device))
        sites = torch.arange(self.n_sites, device=row.device)
        cuts = torch.linspace(0, self.n_sites - 1, _TRIAL_CUTS, device=row.device).long()[:, None]
        changed = (row + (sites >= cuts)) % row.new_tensor(self.cardinalities)
        pieces = torch.cat([row, changed]).split(self._batch_size)
        laws = torch.cat([self._forward(rows).softmax(2) for rows in pieces])
        moved = ((laws[1:] - laws[:1]).abs().sum(2) > 2 * TOLERANCE) & (sites <= cuts)
        if moved.any():
            raise ValueError(
                f"next_logits at site {self.names[int(moved.nonzero()[0, 1])]!r} must depend on "
                "earlier sites alone. If the output at each site predicts the next one, as in "
                "transformers, shift it right by one site; look also for a missing mask, or noise"
            )

    def _table(self, x: Any) -> Data:
        """Sequences in the model's own states, with missing values past their ends."""
        if isinstance(x, list | tuple) and x and getattr(x[0], "ndim", 0) == 2:
            x = x[0]  # A DataLoader's [x] or [x, y].
        if isinstance(x, list | tuple | np.ndarray | Tensor) and len(x):
            if not np.ndim(x[0].cpu() if isinstance(x[0], Tensor) else x[0]) and not self._spelt(x):
                x = x[None] if isinstance(x, np.ndarray | Tensor) else [x]
            if any(
                len(row) < self.n_sites for row in (x if isinstance(x, list | tuple) else x[:1])
            ):
                rows = [row.tolist() if hasattr(row, "tolist") else list(row) for row in x]
                x = [row + [None] * (self.n_sites - len(row)) for row in rows]
            elif self._spelt(x):
                x = [list(row) for row in x]
        data = Model.encode(self, x)
        if len(holes := (data.missing[:, :-1] & ~data.missing[:, 1:]).nonzero()):
            row, site = holes[0].tolist()
            raise ValueError(
                f"row {row} goes on after a missing value in column {data.names[site]!r}, so its "
                "later values have no known prefix; cut it off there"
            )
        return data

    def _spelt(self, x: Any) -> bool:
        """Whether the rows are strings of one-letter states, as DNA is."""
        return isinstance(x[0], str) and any(row not in self.states[0] for row in x)


def _after(prompts: Tensor, tokens: Tensor) -> Tensor:
    """Rows that begin with their prompts. Unless all of them do already, the prompts are added."""
    given = prompts != MISSING
    if (tokens == prompts)[given].all():
        return tokens
    lengths = given.sum(1, keepdim=True)
    if len(long := (lengths[:, 0] + (tokens != MISSING).sum(1) > tokens.shape[1]).nonzero()):
        raise ValueError(
            f"not every row begins with its prompt, and row {int(long[0])} is too long to follow it"
        )
    sites = torch.arange(tokens.shape[1], device=tokens.device)
    return prompts.where(given, tokens.gather(1, (sites - lengths).relu()))
