"""Sequences as rows of codes. A code is token + role × vocabulary, so whole rows need no change."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchstein._support.limits import check_size
from torchstein.data.table import Data, code_dtype, site_names

#: A token was drawn, was given in a prompt, was read from a drawn text, or lies past the end.
DRAWN, GIVEN, SPELT, ABSENT = range(4)


@dataclass(frozen=True)
class Roles:
    """The codes of a vocabulary of ``size`` tokens."""

    size: int

    @cached_property
    def states(self) -> tuple[int, ...]:
        """Every code."""
        return tuple(range(ABSENT * self.size + 1))

    def holds(self, x: Any) -> bool:
        """Whether ``x`` is in these codes already."""
        return isinstance(x, Data) and x.states[0] == self.states

    def split(self, codes: Tensor) -> tuple[Tensor, Tensor]:
        """The tokens, which are 0 past a row's end, and their roles."""
        return codes.long() % self.size, codes.long() // self.size

    def joined(self, tokens: Tensor, roles: Tensor) -> Tensor:
        """The codes that ``split`` takes apart."""
        codes = tokens.long() * (roles != ABSENT) + roles * self.size
        return codes.to(code_dtype(len(self.states)))

    def data(self, rows: Sequence[tuple[list[int], list[int], int]]) -> Data:
        """From each row's prompt, its other tokens, and their role."""
        if not any(tokens for _, tokens, _ in rows):
            raise ValueError("the data has no tokens: give a sequence that goes on past its prompt")
        width = max(len(prompt) + len(tokens) for prompt, tokens, _ in rows)
        check_size(len(rows), width)
        codes = np.full((len(rows), width), ABSENT * self.size, np.int32)
        for line, (prompt, tokens, role) in zip(codes, rows, strict=True):
            line[: len(prompt)] = np.add(prompt, GIVEN * self.size)
            line[len(prompt) :][: len(tokens)] = np.add(tokens, role * self.size)
        names, states = site_names(None, width), (self.states,) * width
        return Data(torch.from_numpy(codes), names, states, (False,) * width, independent=True)


def for_each_row(prompts: list[Any], n_rows: int) -> list[Any]:
    """One prompt for each row, from one for all or one for each."""
    if len(prompts) not in (1, n_rows):
        raise ValueError(
            f"prompts has {len(prompts):,} entries for {n_rows:,} sequences; give one prompt for "
            "all of them, or one for each"
        )
    return prompts * n_rows if len(prompts) == 1 else prompts
