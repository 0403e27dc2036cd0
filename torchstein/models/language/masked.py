"""A Hugging Face masked language model, as conditionals that need no joint law."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from os import PathLike
from typing import Any, NoReturn, Self

import numpy as np
import torch
from torch import Generator, Tensor

from torchstein._support.progress import progress
from torchstein._support.randomness import Rng, make_generator
from torchstein._support.wording import count
from torchstein.data.table import Data
from torchstein.model import Versions
from torchstein.models.black_box import evaluation_mode
from torchstein.models.language.decoding import check_temperature, draw_tokens
from torchstein.models.language.pretrained import TOKENS_PER_BATCH, Pretrained
from torchstein.models.language.probes import TokenProbes
from torchstein.models.language.sentences import LENGTH, MARK, SentenceCoder, tested_positions

_ROWS_PER_BATCH = 64


class MaskedLM(Pretrained):
    """μ_i(a | rest) = the network's probability of token a, with position i masked.

    These conditionals come from no joint law, so ``gof_test`` picks one token of each sentence
    and compares it with tokens drawn from μ_i. That is exact, and takes one forward pass a
    sentence. Data is a list of strings, or of lists of token ids.

    Args:
        network: A transformers model with a masked language modelling head.
        tokenizer: Its tokenizer.
        window: The most tokens that the network sees at once. By default, as many as it can.

    >>> model = MaskedLM.from_pretrained("distilbert/distilbert-base-uncased")  # doctest: +SKIP
    >>> ts.gof_test(model, sentences, rng=0).pvalue  # doctest: +SKIP
    """

    _kind = "masked"

    def __init__(self, network: Any, tokenizer: Any, *, window: int | None = None) -> None:
        if tokenizer.mask_token_id is None:
            raise ValueError("tokenizer has no mask token, so this is not a masked language model")
        self._check_head(network)
        # RoBERTa spends two of its positions on padding.
        positions = getattr(network.config, "max_position_embeddings", 514) - 2
        longest = min(tokenizer.model_max_length, positions)
        coder = SentenceCoder(tokenizer, tuple(range(network.config.vocab_size)), longest)
        if window is not None:
            if not 1 <= window <= coder.window:
                raise ValueError(f"window must be from 1 to {coder.window}, not {window}")
            coder.window = window
        super().__init__(coder.window, states=coder.states)
        self.network, self.tokenizer, self._coder = network, tokenizer, coder
        self.costly = True

    @classmethod
    def from_pretrained(
        cls, name: str | PathLike[str], *, revision: str = "main", window: int | None = None
    ) -> Self:
        """Load from the Hugging Face hub or a folder: safetensors only, and none of its code."""
        return cls(*cls._loaded(name, revision), window=window)

    @torch.no_grad()
    def redraw(self, sentences: Any, *, rng: Rng = None, temperature: float = 1.0) -> Data:
        """The sentences with one token of each drawn by the model, and marked for the test.

        At temperature 1 they are data on which the model is right by construction.
        ``decode(data.codes)`` shows them as text.
        """
        check_temperature(temperature)
        generator = make_generator(rng, "redraw", self.device)
        data = self.encode(sentences)
        codes, positions = data.codes.clone(), tested_positions(data.codes, generator)
        for rows, log_chances in self._predictions(data.codes, positions):
            tokens = draw_tokens((log_chances / temperature).softmax(1), 1, generator)[:, 0]
            codes[rows, positions[rows]] = tokens.to(codes.dtype)
            codes[rows, MARK] = positions[rows].to(codes.dtype) + 1
        return replace(data, codes=codes)

    def encode(self, x: Any) -> Data:
        return self._coder.encode(x).to(self.device)

    def decode(self, codes: Tensor) -> np.ndarray:
        return np.array(self._coder.decode(codes), dtype=object)

    def masked_logits(self, codes: Tensor, positions: Tensor) -> Tensor:
        """(m, vocabulary): the logits at one position of each row, from one forward pass."""
        if (short := positions >= codes[:, LENGTH]).any():
            row = int(short.nonzero()[0])
            raise ValueError(f"row {row} ends before site {int(positions[row])}")
        batches = _batches(codes)
        logits = torch.cat([self._forward(codes[rows], positions[rows]) for rows in batches])
        return logits[torch.cat(batches).argsort()]

    def _forward(self, codes: Tensor, positions: Tensor) -> Tensor:
        """``masked_logits`` for one of the ``_batches``."""
        ids = self._coder.masked(codes[:, : int(codes[0, LENGTH])], positions)
        rows = torch.arange(len(ids), device=ids.device)
        columns = positions + len(self._coder.opening)

        def keep_masked(module: Any, inputs: Any, output: Any) -> None:
            output.last_hidden_state = output.last_hidden_state[rows, columns, None]

        # The hook stands between the encoder and the head, which then sees one position a row.
        encoder = self.network.base_model
        with evaluation_mode(self.network), encoder.register_forward_hook(keep_masked):
            output = self.network(
                input_ids=ids, attention_mask=torch.ones_like(ids), return_dict=True
            )
        return output.logits.squeeze(1).float()

    def logits(self, codes: Tensor, sites: Tensor) -> Tensor:
        return torch.stack([self.masked_logits(codes, i.expand(len(codes))) for i in sites], 1)

    def all_logits(self, codes: Tensor) -> NoReturn:
        raise ValueError(
            "MaskedLM never holds conditionals for all tokens of all sentences, which would take "
            "a forward pass and a whole vocabulary for each; use gof_test, or masked_logits"
        )

    @torch.no_grad()
    def versions(
        self, codes: Tensor, n_copies: int, generator: Generator, *, local: bool = False
    ) -> Versions:
        positions, probes = tested_positions(codes, generator), self._probes
        summaries = {
            kind: torch.zeros(n_copies + 1, len(codes), len(names), device=codes.device)
            for kind, names in probes.names.items()
        }
        conditionals = torch.zeros(len(codes), 2, device=codes.device)
        for rows, log_chances in self._predictions(codes, positions):
            seen = codes[rows, positions[rows]].long()
            copies = draw_tokens(log_chances.exp(), n_copies, generator)
            tokens = torch.cat([seen[:, None], copies], 1)
            measured = probes.measure(log_chances, tokens, positions[rows], codes[rows, LENGTH])
            for kind, values in measured.items():
                summaries[kind][:, rows] = values.transpose(0, 1)
            most, favourite = log_chances.max(1)
            conditionals[rows] = torch.stack([most.exp(), favourite == seen], 1)
        return Versions(codes[None], summaries, conditionals)

    def summary_name(self, kind: str, index: int) -> str:
        return self._probes.names[kind][index]

    def check_joint(self, task: str) -> NoReturn:
        raise ValueError(
            f"the conditionals of {type(self).__name__} come from no joint law, which {task} "
            "needs; gof_test can test them with its default options"
        )

    def describe_rows(self, n_rows: int) -> str:
        return f"{count(n_rows, 'sentence')}, each tested at one token"

    def _predictions(self, codes: Tensor, positions: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Batches of rows, with their log-probabilities."""
        for rows in progress(_batches(codes), "Reading sentences"):
            log_chances = self._tested_logits(codes[rows], positions[rows]).log_softmax(1)
            if log_chances.isnan().any():
                raise ValueError("the network gives logits that are not numbers")
            yield rows, log_chances

    def _tested_logits(self, codes: Tensor, positions: Tensor) -> Tensor:
        """``masked_logits``, or a subclass's own ``logits``, which takes one position a call."""
        if type(self).logits is MaskedLM.logits:
            return self.masked_logits(codes, positions)
        logits = torch.empty(len(codes), self.n_states, device=codes.device)
        for site in positions.unique():
            rows = positions == site
            logits[rows] = self.logits(codes[rows].long(), site[None])[:, 0].float()
        return logits

    @cached_property
    def _probes(self) -> TokenProbes:
        return TokenProbes(self._vocabulary())


def _batches(codes: Tensor) -> list[Tensor]:
    """Rows of one length each, as padding leaks into some networks. Empty rows are in none."""
    ordered, order = codes[:, LENGTH].sort(descending=True, stable=True)
    lengths, counts = ordered.unique_consecutive(return_counts=True)
    return [
        batch
        for length, rows in zip(lengths.tolist(), order.split(counts.tolist()), strict=True)
        if length
        for batch in rows.split(min(max(TOKENS_PER_BATCH // length, 1), _ROWS_PER_BATCH))
    ]
