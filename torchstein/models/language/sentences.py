"""Sentences as rows of codes: token ids, then padding, then two columns of bookkeeping."""

import re
from collections.abc import Iterable, Mapping, Sequence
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
        self._special = set(tokenizer.all_special_ids)
        # The place before the last letter of each special token's spelling.
        self._inside_special = re.compile(
            "|".join(
                f"(?<={re.escape(text[:-1])})(?={re.escape(text[-1:])})"
                for text in tokenizer.all_special_tokens
            )
        )

    def encode(self, x: Any) -> Data:
        """One row for each sentence. A long one is cut to a window around a marked token."""
        if isinstance(x, Data) and x.names[LENGTH:] == _BOOKKEEPING:
            return x
        sentences = listed(x)
        rows = [self._windowed(self._tokens(text, row), row) for row, text in enumerate(sentences)]
        width = max((len(tokens) for tokens, _ in rows), default=0)
        if not width:
            raise ValueError("the data has no tokens: give at least one sentence that is not empty")
        check_size(len(rows), width)
        self._check_known(
            [row[0] for row, x in zip(rows, sentences, strict=True) if isinstance(x, str)]
        )
        codes = np.full((len(rows), width + 2), self.padding, np.int32)
        for line, (tokens, mark) in zip(codes, rows, strict=True):
            line[: len(tokens)], line[LENGTH], line[MARK] = tokens, len(tokens), mark
        names = site_names(None, width) + _BOOKKEEPING
        states = (self.states,) * width + (tuple(range(width + 1)),) * 2
        return Data(torch.from_numpy(codes), names, states, (False,) * len(names))

    def decode(self, codes: Tensor) -> list[str]:
        """The text of each row."""
        return [self.tokenizer.decode(row[: row[LENGTH]]) for row in codes.tolist()]

    def masked(self, tokens: Tensor, positions: Tensor) -> Tensor:
        """The network's input ids for sentences of one length, with each row's position masked."""
        tokens = tokens.long().scatter(1, positions[:, None], self.tokenizer.mask_token_id)
        opening, closing = (
            tokens.new_tensor(part).expand(len(tokens), -1) for part in (self.opening, self.closing)
        )
        return torch.cat([opening, tokens, closing], 1)

    def _check_known(self, texts: list[list[int]]) -> None:
        n_unknown = sum(tokens.count(self.tokenizer.unk_token_id) for tokens in texts)
        if n_unknown > 0.9 * (n_tokens := sum(map(len, texts))):
            raise ValueError(
                f"the tokenizer does not know {n_unknown:,} of the text's {n_tokens:,} tokens; it "
                "may need another letter case, or spaces between a protein's letters. To test "
                "the unknown tokens themselves, give token ids"
            )

    def _of_text(self, text: str) -> list[int]:
        """The tokenizer's own ids, but a literal "[MASK]" is text, and so is read in two parts.

        ``split_special_tokens`` will not do: under it ESM knows no letter, and XLM-R still masks.
        """
        parts = self._inside_special.split(text)
        ids = self.tokenizer(parts, add_special_tokens=False, verbose=False)["input_ids"]
        unknown = self.tokenizer.unk_token_id
        # The tokenizer may yet have normalised other letters into a special spelling.
        tokens = (unknown if token in self._special else token for part in ids for token in part)
        return [token for token in tokens if token is not None]

    def _tokens(self, sentence: Any, row: int) -> list[int]:
        if isinstance(sentence, str):
            return self._of_text(sentence)
        return self._unframed(token_ids(sentence, row, len(self.states)))

    def _unframed(self, tokens: list[int]) -> list[int]:
        """The tokens without the padding and the frame that a tokenizer may have added."""
        filled = [k for k, token in enumerate(tokens) if token != self.tokenizer.pad_token_id]
        tokens = tokens[filled[0] : filled[-1] + 1] if filled else []
        if tokens[: len(self.opening)] == self.opening:
            tokens = tokens[len(self.opening) :]
        stop = len(tokens) - len(self.closing)
        return tokens[:stop] if tokens[stop:] == self.closing else tokens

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


def token_ids(sentence: Any, row: int, size: int) -> list[int]:
    """The checked ids of one sentence, without those that its attention mask hides."""
    attended = None
    if isinstance(sentence, Mapping) and "input_ids" in sentence:
        sentence, attended = sentence["input_ids"], sentence.get("attention_mask")
    tokens = sentence.tolist() if hasattr(sentence, "tolist") else sentence
    if not isinstance(tokens, Sequence) or isinstance(tokens, bytes):
        raise ValueError(f"row {row} must be a string or a list of token ids, not {sentence!r}")
    if attended is not None:
        attended = attended.tolist() if hasattr(attended, "tolist") else attended
        tokens = [token for token, seen in zip(tokens, attended, strict=True) if seen]
    for token in tokens:
        if not isinstance(token, Integral) or not 0 <= int(token) < size:
            raise ValueError(
                f"row {row} holds {token!r}, but token ids are whole numbers from 0 to {size - 1}"
            )
    return list(tokens)


def listed(x: Any) -> list[Any]:
    """The sentences of a list, a column, or a tokenizer's output."""
    if isinstance(x, str):
        return [x]
    if hasattr(x, "keys") and "input_ids" in x:
        keys = [key for key in ("input_ids", "attention_mask") if key in x]
        # A tokenizer that was given one sentence returns one flat list.
        if np.shape(next(iter(x["input_ids"]), [])) == ():
            return [{key: x[key] for key in keys}]
        return [
            dict(zip(keys, row, strict=True)) for row in zip(*(x[key] for key in keys), strict=True)
        ]
    if hasattr(x, "columns"):
        if x.shape[1] != 1:
            raise ValueError(f"the table has {x.shape[1]} columns; give the one with the sentences")
        return list(x.iloc[:, 0])
    if not isinstance(x, Iterable) or isinstance(x, Data | dict):
        raise ValueError(
            f"data must be a list of strings, or of lists of token ids, not {type(x).__name__}"
        )
    return list(x)
