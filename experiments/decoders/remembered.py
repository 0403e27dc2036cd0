"""A pool's tokens and copies from one forward pass, for many tests of parts of the pool."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Generator, Tensor

import torchstein as ts
from experiments.decoders.pools import FOLDER, N_TOKENS, pool
from torchstein._support.randomness import make_generator
from torchstein.data.table import Data
from torchstein.models.language.sequence_probes import SequenceProbes, Tokens
from torchstein.models.language.stepwise import Reading, Stepwise

N_COPIES = 199


class Remembered(Stepwise):
    """``model`` on the first completions of a pool. A row holds a completion's number and length.

    Attributes:
        known: Every token, with ``N_COPIES`` copies, of which each test takes some at random.
        places: (completions, tokens) where each is in ``known``, and -1 past a completion's end.
    """

    def __init__(self, model: ts.CausalLM, decoder: str, n_rows: int | None = None) -> None:
        super().__init__(2, model.decoding, states=model.states[0])
        path = FOLDER / f"{decoder}, read with {model.decoding}.pt"
        if not path.exists():
            prompts, rows = (ids[:n_rows] for ids in pool(decoder, model.network, model.tokenizer))
            with torch.no_grad():
                codes, generator = model.prompted(rows, prompts).codes, make_generator(0, decoder)
                parts = [
                    (*r.tokens, r.impossible) for r in model.readings(codes, N_COPIES, generator)
                ]
            torch.save([torch.cat(field) for field in zip(*parts, strict=True)], path)
        *fields, self.impossible = torch.load(path, weights_only=True)
        self.known, self.probes = Tokens(*fields), model._probes
        self.places = torch.full((int(self.known.rows.max()) + 1, N_TOKENS), -1)
        self.places[self.known.rows, self.known.steps] = torch.arange(len(self.known.rows))

    def prompted(self, x: Any, prompts: Any) -> Data:
        return self._roles.data([([], row, 0) for row in x])

    def readings(self, codes: Tensor, n_copies: int, generator: Generator) -> Iterator[Reading]:
        places = self.places[codes[:, 0].long(), : int(codes[0, 1])]
        rows, places = (places >= 0).nonzero()[:, 0], places[places >= 0]
        copies = 1 + torch.randperm(N_COPIES, generator=generator)[:n_copies]
        versions = torch.cat([copies.new_zeros(1), copies])
        where = (field[places] for field in self.known[1:4])
        what = (field[places[:, None], versions] for field in self.known[4:])
        conditionals = torch.zeros(1, 2)
        yield Reading(
            Tokens(rows, *where, *what), conditionals, self.impossible[places], torch.zeros(())
        )

    def _new_probes(self) -> SequenceProbes:
        return self.probes

    def _predictions(self, tokens: Tensor, wanted: Tensor) -> Iterator[tuple[Tensor, ...]]:
        raise NotImplementedError
