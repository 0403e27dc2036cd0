"""Sentences as rows of codes: token ids, then padding, then two columns of bookkeeping."""

from collections.abc import Iterable, Sequence
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Generator, Tensor

from torchstein._support.limits import check_size
from torchstein._support.randomness import uniform
from torchstein.data.table import Data, site_names

#: The column of the number of tokens.
LENGTH = -2
#: The column of the token to test, counted from 1. Zero leaves the choice to the test.
MARK = -1
_BOOKKEEPING = ("length", "tested")


class SentenceCoder:
    """Turns texts or token ids into ``Data``, with at most ``window`` tokens in a row."""

    def __init__(self, tokenizer: Any, states: tuple[int, ...], longest: int) -> None:
        framed = tokenizer(tokenizer.mask_token)["input_ids"]
        middle = framed.index(tokenizer.mask_token_id)
        self.opening: list[int] = framed[:middle]
        self.closing: list[int] = framed[middle + 1 :]
        self.window = longest - len(self.opening) - len(self.closing)
        self.padding: int = tokenizer.pad_token_id or 0
        self.tokenizer, self.states = tokenizer, states

    def encode(self, x: Any) -> Data:
        """One row for each sentence. A long one is cut to a window around a marked token."""
        if isinstance(x, Data) and x.names[LENGTH:] == _BOOKKEEPING:
            return x
        sentences = _listed(x)
        rows = [self._windowed(self._tokens(text, row), row) for row, text in enumerate(sentences)]
        width = max((len(tokens) for tokens, _ in rows), default=0)
        if not width:
            raise ValueError("the data has no tokens: give at least one sentence that is not empty")
        check_size(len(rows), width)
        codes = np.full((len(rows), width + 2), self.padding, np.int32)
        for line, (tokens, mark) in zip(codes, rows, strict=True):
            line[: len(tokens)], line[LENGTH], line[MARK] = tokens, len(tokens), mark
        names = site_names(None, width) + _BOOKKEEPING
        states = (self.states,) * width + (tuple(range(width + 1)),) * 2
        return Data(torch.from_numpy(codes), names, states, (False,) * len(names))

    def decode(self, codes: Tensor) -> list[str]:
        """The text of each row."""
        return [self.tokenizer.decode(row[: row[LENGTH]]) for row in codes.tolist()]

    def masked(self, codes: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """The network's input ids and attention mask, with each row's position masked."""
        device, start = codes.device, len(self.opening)
        ends = codes[:, LENGTH, None].long() + start
        longest = int(ends.max())
        ids = torch.full((len(codes), longest + len(self.closing)), self.padding, device=device)
        ids[:, :start] = ids.new_tensor(self.opening)
        ids[:, start:longest] = codes[:, : longest - start]
        ids.scatter_(1, positions[:, None] + start, self.tokenizer.mask_token_id)
        for offset, token in enumerate(self.closing):
            ids.scatter_(1, ends + offset, token)
        return ids, (torch.arange(ids.shape[1], device=device) < ends + len(self.closing)).long()

    def _tokens(self, sentence: Any, row: int) -> list[int]:
        if isinstance(sentence, str):
            # A literal "[MASK]" in a text is text.
            options = {"add_special_tokens": False, "split_special_tokens": True, "verbose": False}
            return self.tokenizer(sentence, **options)["input_ids"]
        tokens = sentence.tolist() if hasattr(sentence, "tolist") else sentence
        if not isinstance(tokens, Sequence) or isinstance(tokens, bytes):
            raise ValueError(f"row {row} must be a string or a list of token ids, not {sentence!r}")
        for token in tokens:
            if not isinstance(token, Integral) or not 0 <= int(token) < len(self.states):
                raise ValueError(
                    f"row {row} holds {token!r}, but token ids are whole numbers "
                    f"from 0 to {len(self.states) - 1}"
                )
        return self._unframed(list(tokens))

    def _unframed(self, tokens: list[int]) -> list[int]:
        """The tokens without the padding and the frame that a tokenizer may have added."""
        while tokens and tokens[-1] == self.tokenizer.pad_token_id:
            tokens.pop()
        start, stop = len(self.opening), len(tokens) - len(self.closing)
        framed = tokens[:start] == self.opening and tokens[stop:] == self.closing
        return tokens[start:stop] if framed else tokens

    def _windowed(self, tokens: list[int], row: int) -> tuple[list[int], int]:
        if len(tokens) <= self.window:
            return tokens, 0
        # The choice sees the row's number and length, and never a token.
        position = int(np.random.default_rng([row, len(tokens)]).integers(len(tokens)))
        start = min(max(position - self.window // 2, 0), len(tokens) - self.window)
        return tokens[start : start + self.window], position - start + 1


def tested_positions(codes: Tensor, generator: Generator) -> Tensor:
    """Each row's marked position, or else a random one. Empty rows get 0."""
    chosen = (uniform((len(codes),), generator).double() * codes[:, LENGTH]).long()
    return torch.where(codes[:, MARK] > 0, codes[:, MARK] - 1, chosen)


def _listed(x: Any) -> list[Any]:
    if isinstance(x, str):
        return [x]
    if hasattr(x, "keys") and "input_ids" in x:
        return list(x["input_ids"])
    if hasattr(x, "columns"):
        if x.shape[1] != 1:
            raise ValueError(f"the table has {x.shape[1]} columns; give the one with the sentences")
        return list(x.iloc[:, 0])
    if not isinstance(x, Iterable) or isinstance(x, Data | dict):
        raise ValueError(
            f"data must be a list of strings, or of lists of token ids, not {type(x).__name__}"
        )
    return list(x)
