"""What ``generate`` was given and what it returned, as rows of codes."""

from collections.abc import Mapping
from itertools import takewhile
from numbers import Integral
from typing import Any

from torchstein._support.checks import check_count
from torchstein.data.table import Data
from torchstein.models.language.sentences import listed, token_ids
from torchstein.models.language.sequences import DRAWN, SPELT, Roles, for_each_row

Row = str | list[int]


class CompletionCoder:
    """Turns texts or token ids, with or without their prompts and padding, into ``Data``.

    Attributes:
        start: The token that stands before a sequence with no prompt, if there is one.
        ends: The tokens that end a sequence.
        fillers: The tokens that may stand for padding.
    """

    def __init__(self, network: Any, tokenizer: Any, roles: Roles, longest: int) -> None:
        self.tokenizer, self.roles, self.longest = tokenizer, roles, longest

        def special(name: str) -> list[int]:
            sources = (tokenizer, getattr(network, "generation_config", None))
            values = [getattr(source, f"{name}_token_id", None) for source in sources]
            found = [k for v in values for k in (v if isinstance(v, list) else [v])]
            return [token for token in found if token is not None and 0 <= token < roles.size]

        self.start, self.ends = special("bos")[:1], special("eos")
        self.fillers = {*special("pad"), *self.ends}

    def encode(self, x: Any, prompts: Any) -> Data:
        """One row for each sequence: its prompt, and then the tokens to test."""
        rows, masked = self._rows(getattr(x, "sequences", x))
        if isinstance(prompts, Integral):
            n_given = check_count(prompts, "prompts", 0)
            if any(isinstance(row, str) for row in rows):
                raise ValueError("prompts can count tokens only of token ids; give the prompts")
            given = self._unpadded([row[:n_given] for row in rows], masked)
            rows = [row[n_given:] for row in rows]
        else:
            if prompts is None:
                rows, given = self._unpadded(rows, masked), [self.start] * len(rows)
            else:
                given = for_each_row(self._unpadded(*self._rows(prompts)), len(rows))
            rows = self._without(given, rows, strict=prompts is not None)
        parts = [self._parts(*pair) for pair in zip(given, rows, strict=True)]
        for number, (prompt, tokens, _) in enumerate(parts):
            # The last token is never fed to the network.
            if (length := len(prompt) + len(tokens)) > self.longest + 1:
                raise ValueError(
                    f"row {number} has {length:,} tokens with its prompt, but the network reads "
                    f"at most {self.longest:,}; cut it into shorter sequences"
                )
        return self.roles.data(parts)

    def _rows(self, x: Any) -> tuple[list[Row], bool]:
        """Texts and lists of ids, and whether an attention mask has removed their padding."""
        rows = listed(x)
        if rows and (isinstance(rows[0], Integral) or getattr(rows[0], "ndim", None) == 0):
            rows = [[token.item() if hasattr(token, "item") else token for token in rows]]
        masked = all(isinstance(row, Mapping) and "attention_mask" in row for row in rows)
        return [
            row if isinstance(row, str) else token_ids(row, number, self.roles.size)
            for number, row in enumerate(rows)
        ], masked

    def _n_leading(self, row: list[int]) -> int:
        return len(list(takewhile(self.fillers.__contains__, row)))

    def _unpadded(self, rows: list[Row], masked: bool) -> list[Row]:
        """Without padding on the left. The longest row has none, so what all have is a start."""
        ids = [row for row in rows if not isinstance(row, str) and self._n_leading(row) < len(row)]
        if masked or not ids:
            return rows
        started = all(row[: self._n_leading(row)][-1:] == self.start != [] for row in ids)
        return [
            row
            if isinstance(row, str) or (n := self._n_leading(row)) == len(row)
            else row[n - started :]
            for row in rows
        ]

    def _without(self, prompts: list[Row], rows: list[Row], *, strict: bool) -> list[Row]:
        """The rows without their prompts, if all of them begin with those."""
        rests = [self._rest(*pair) for pair in zip(prompts, rows, strict=True)]
        lacking = [number for number, rest in enumerate(rests) if rest is None]
        if strict and 0 < 2 * len(lacking) < len(rows):
            raise ValueError(
                f"most sequences begin with their prompts, but row {lacking[0]} does not; give "
                "every sequence with its prompt, and with the prompts in the same order"
            )
        return rows if lacking else [rest for rest in rests if rest is not None]

    def _rest(self, prompt: Row, row: Row) -> Row | None:
        if isinstance(row, str):
            texts = [prompt] if isinstance(prompt, str) else []
            ids = self._ids(prompt)
            texts += [
                self.tokenizer.decode(ids, skip_special_tokens=skip) for skip in (False, True)
            ]
            return next((row[len(text) :] for text in texts if row.startswith(text)), None)
        ids = self._ids(prompt)
        starts = (k for k in range(self._n_leading(row) + 1) if row[k : k + len(ids)] == ids)
        return next((row[k + len(ids) :] for k in starts), None)

    def _ids(self, prompt: Row) -> list[int]:
        return self.tokenizer(prompt)["input_ids"] if isinstance(prompt, str) else prompt

    def _parts(self, prompt: Row, row: Row) -> tuple[list[int], list[int], int]:
        given = self._ids(prompt) or self.start
        if isinstance(row, str):
            tokens, role = self._spelling(row), SPELT
        else:
            stop = len(row) - self._n_leading(row[::-1])
            tokens, role = row[: stop + (stop < len(row) and row[stop] in self.ends)], DRAWN
        # With no start to follow, the first token has no law.
        return (given, tokens, role) if given else (tokens[:1], tokens[1:], role)

    def _spelling(self, text: str) -> list[int]:
        """The tokenizer's own ids, up to where decoding lost a byte or wrote a special token."""
        known = text.partition("\N{REPLACEMENT CHARACTER}")[0]
        # A space before a lost byte most likely belonged to its token.
        known = known if known == text else known.removesuffix(" ")
        ids = self.tokenizer(known, add_special_tokens=False, verbose=False)["input_ids"]
        special = {*self.tokenizer.all_special_ids, *self.fillers}
        return list(takewhile(lambda token: token not in special, ids))
