"""What all models share that draw one token after another."""

from abc import abstractmethod
from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Generator, Tensor

from torchstein._support.limits import rows_per_piece
from torchstein._support.wording import count
from torchstein.data.table import Data
from torchstein.model import LAW, Model, Versions
from torchstein.models.language.causes import Causes
from torchstein.models.language.decoding import Decoding, Laws, draw_tokens
from torchstein.models.language.sequence_probes import Past, SequenceProbes, Tokens
from torchstein.models.language.sequences import DRAWN, SPELT, Roles

#: About the working numbers of one version of a token, and of a token's causes.
_CELLS_PER_VERSION, _CELLS_OF_CAUSES = 128, 4096
#: About how many parts ``steps`` gives.
_PARTS = 1024


class Reading(NamedTuple):
    """Tested tokens, and their parts of the ``Versions`` fields of the same names."""

    tokens: Tokens
    conditionals: Tensor
    impossible: Tensor
    evidence: Tensor


class Stepwise(Model):
    """μ(x) = Π_t μ(x_t | the tokens before it).

    A token's copies are fresh draws after the same prefix, so one forward pass tests every token.
    Later tokens saw only the original, which makes the level approximate.
    """

    def __init__(self, n_sites: int, decoding: Decoding, **options: Any) -> None:
        super().__init__(n_sites, **options)
        self.decoding, self._roles = decoding, Roles(self.n_states)
        self.costly = True

    def __init_subclass__(cls, **options: Any) -> None:
        if overridden := [
            name for name in LAW if getattr(cls, name) is not getattr(Stepwise, name)
        ]:
            raise ValueError(
                f"{cls.__name__} overrides {overridden[0]}, which the test of a sequence never "
                "reads; give Autoregressive a function with the changed logits of the next token"
            )
        super(Model, cls).__init_subclass__(**options)

    @abstractmethod
    def _predictions(self, tokens: Tensor, wanted: Tensor) -> Iterator[tuple[Tensor, ...]]:
        """In pieces, the rows and sites where ``wanted`` is true, and their (n, q) logits."""

    @abstractmethod
    def _new_probes(self) -> SequenceProbes:
        """The probes that suit these tokens."""

    @abstractmethod
    def prompted(self, x: Any, prompts: Any) -> Data: ...

    def encode(self, x: Any) -> Data:
        return x.to(self.device) if self._roles.holds(x) else self.prompted(x, None)

    @classmethod
    def tabular(cls) -> bool:
        return False

    def exchangeable(self) -> bool:
        return False

    def log_density(self, codes: Tensor) -> Tensor:
        """(m,): the log-probability of each row's own tokens, given its prompt."""
        tokens, roles = self._roles.split(codes)
        total = torch.zeros(len(codes), dtype=torch.float64, device=codes.device)
        for rows, sites, logits in self._predictions(tokens, _is_tested(roles)):
            own = Laws(logits, self.decoding).log_chance(tokens[rows, sites])
            total = total.index_add(0, rows, own.double())
        return total

    def log_z(self) -> float:
        return 0.0

    def logits(self, codes: Tensor, sites: Tensor) -> Tensor:
        self.check_conditionals(codes)
        states = torch.arange(self.n_states, device=codes.device)
        columns = []
        for site in sites.tolist():
            changed = codes.repeat_interleave(self.n_states, 0)
            changed[:, site] = states.repeat(len(codes))
            columns.append(self.log_density(changed).view(len(codes), -1))
        return torch.stack(columns, 1).to(self.dtype)

    def check_conditionals(self, codes: Tensor) -> None:
        """Raise ``ValueError`` unless each site's law given all the others is within reach."""
        if (codes >= self.n_states).any():
            raise ValueError("conditionals given all other sites need whole rows, and no prompts")

    @torch.no_grad()
    def versions(
        self, codes: Tensor, n_copies: int, generator: Generator, *, local: bool = False
    ) -> Versions:
        sums = self._probes.empty(len(codes), n_copies + 1, codes.device)
        impossible, evidence = codes.new_zeros(len(codes), dtype=torch.bool), None
        conditionals = [torch.zeros(0, 2, device=codes.device)]
        for reading in self.readings(codes, n_copies, generator):
            self._probes.add(sums, reading.tokens)
            impossible[reading.tokens.rows[reading.impossible]] = True
            evidence = reading.evidence + (0 if evidence is None else evidence)
            conditionals.append(reading.conditionals)
        summaries = {kind: values.transpose(0, 1) for kind, values in sums.items()}
        return Versions(
            codes[None],
            summaries,
            torch.cat(conditionals),
            impossible=impossible,
            evidence=evidence,
        )

    @torch.no_grad()
    def steps(
        self, codes: Tensor, n_copies: int, generator: Generator
    ) -> tuple[dict[str, Tensor], Tensor]:
        """A part holds some rows' tokens at one step, which are independent given the past."""
        n_groups = max(1, min(len(codes), _PARTS // codes.shape[1]))
        # Tokens that are recovered from a text may be more than its row holds.
        n_steps = 2 * codes.shape[1]
        sums = self._probes.empty(n_groups * n_steps, n_copies + 1, codes.device)
        sizes = codes.new_zeros(n_groups * n_steps, dtype=torch.float64)
        for reading in self.readings(codes, n_copies, generator):
            at = Tokens(*(field[reading.tokens.steps < n_steps] for field in reading.tokens))
            parts = at.rows % n_groups * n_steps + at.steps
            self._probes.add(sums, at._replace(rows=parts))
            sizes += parts.bincount(minlength=len(sizes))
        filled = (sizes > 0).index_fill_(0, sizes.argmax()[None], True)
        return {kind: v[filled].permute(2, 0, 1) for kind, v in sums.items()}, sizes[filled]

    def readings(self, codes: Tensor, n_copies: int, generator: Generator) -> Iterator[Reading]:
        """Every drawn token beside its copies, in pieces of bounded size."""
        sequences, roles = self._roles.split(codes)
        tested = _is_tested(roles)
        steps = tested.cumsum(1) - 1
        per_token = max(self.n_states, 32 * codes.shape[1], _CELLS_OF_CAUSES)
        size = rows_per_piece(max(per_token, _CELLS_PER_VERSION * n_copies))
        for piece in self._predictions(sequences, tested):
            for rows, sites, logits in zip(*(part.split(size) for part in piece), strict=True):
                laws, past = (
                    Laws(logits, self.decoding),
                    Past(sequences[rows], sites, self.n_states),
                )
                seen, role = sequences[rows, sites], roles[rows, sites]
                chances = self._visible(laws.log_chances.exp(), role)
                tokens = torch.cat([seen[:, None], draw_tokens(chances, n_copies, generator)], 1)
                where = rows, sites, steps[rows, sites], past.earlier
                repeats = past.ages(tokens), past.echoes(tokens)
                most, favourite = chances.max(1)
                yield Reading(
                    Tokens(*where, tokens, *laws.places(tokens), *repeats),
                    torch.stack([most / chances.sum(1).clamp(min=1e-30), favourite == seen], 1),
                    # A token that was read from a text may not be the one that was drawn.
                    ~laws.possible(seen) & (role == DRAWN),
                    self._causes.evidence(laws, seen, past.distinct()),
                )

    def _visible(self, chances: Tensor, roles: Tensor) -> Tensor:
        """(n, q) ``chances`` without the tokens that the data could not have shown."""
        return chances

    def summary_name(self, kind: str, index: int) -> str:
        return self._probes.names[kind][index]

    def likely_cause(self, evidence: Tensor, score: float) -> str:
        return self._causes.likeliest(evidence, score)

    def describe_rows(self, n_rows: int) -> str:
        return f"{count(n_rows, 'sequence')}, tested at every drawn token"

    @cached_property
    def _probes(self) -> SequenceProbes:
        return self._new_probes()

    @property
    def _causes(self) -> Causes:
        return Causes(self.decoding, self.n_states)


def _is_tested(roles: Tensor) -> Tensor:
    return (roles == DRAWN) | (roles == SPELT)
