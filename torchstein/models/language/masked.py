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
from torchstein.model import Model, Versions
from torchstein.models.language.probes import TokenProbes
from torchstein.models.language.sentences import LENGTH, MARK, SentenceCoder, tested_positions

_TOKENS_PER_BATCH = 2048
_ROWS_PER_BATCH = 64


class MaskedLM(Model):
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

    def __init__(self, network: Any, tokenizer: Any, *, window: int | None = None) -> None:
        if tokenizer.mask_token_id is None:
            raise ValueError("tokenizer has no mask token, so this is not a masked language model")
        if network.get_output_embeddings() is None:
            raise ValueError(
                f"network is a {type(network).__name__}, which has no head that predicts tokens; "
                "load it with AutoModelForMaskedLM"
            )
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
        try:
            from transformers import AutoModelForMaskedLM, AutoTokenizer
        except ImportError:
            raise ImportError("MaskedLM needs transformers: pip install transformers") from None
        safely: dict[str, Any] = {"revision": revision, "trust_remote_code": False}
        network, loaded = AutoModelForMaskedLM.from_pretrained(
            name, use_safetensors=True, output_loading_info=True, **safely
        )
        if loaded["missing_keys"]:
            raise ValueError(
                f"{str(name)!r} has no weights for {min(loaded['missing_keys'])}, so it is not "
                "a trained masked language model"
            )
        return cls(network, AutoTokenizer.from_pretrained(name, **safely), window=window)

    @torch.no_grad()
    def redraw(self, sentences: Any, *, rng: Rng = None, temperature: float = 1.0) -> Data:
        """The sentences with one token of each drawn by the model, and marked for the test.

        At temperature 1 they are data on which the model is right by construction.
        ``decode(data.codes)`` shows them as text.
        """
        if not 0 < temperature < float("inf"):
            raise ValueError(f"temperature must be a positive number, not {temperature}")
        generator = make_generator(rng, "redraw", self.device)
        data = self.encode(sentences)
        codes, positions = data.codes.clone(), tested_positions(data.codes, generator)
        for rows, log_chances in self._predictions(data.codes, positions):
            tokens = _draw(log_chances / temperature, 1, generator)[:, 0]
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
        hook = self.network.base_model.register_forward_hook(keep_masked)
        training = [module for module in self.network.modules() if module.training]
        try:
            self.network.eval()
            output = self.network(
                input_ids=ids, attention_mask=torch.ones_like(ids), return_dict=True
            )
        finally:
            hook.remove()
            for module in training:
                module.training = True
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
            tokens = torch.cat([seen[:, None], _draw(log_chances, n_copies, generator)], 1)
            measured = probes.measure(log_chances, tokens, positions[rows], codes[rows, LENGTH])
            for kind, values in measured.items():
                summaries[kind][:, rows] = values.transpose(0, 1)
            most, favourite = log_chances.max(1)
            conditionals[rows] = torch.stack([most.exp(), favourite == seen], 1)
        return Versions(codes[None], summaries, conditionals)

    def summary_name(self, kind: str, index: int) -> str:
        return self._probes.names[kind][index]

    @classmethod
    def tabular(cls) -> bool:
        return False

    def check_joint(self, task: str) -> NoReturn:
        raise ValueError(
            f"the conditionals of {type(self).__name__} come from no joint law, which {task} "
            "needs; gof_test can test them with its default options"
        )

    def describe_rows(self, n_rows: int) -> str:
        return f"{count(n_rows, 'sentence')}, each tested at one token"

    @classmethod
    def training_data(cls, x: Any, **options: Any) -> NoReturn:
        raise ValueError(_NOT_FITTED)

    def estimators(self) -> NoReturn:
        raise ValueError(_NOT_FITTED)

    def config(self) -> NoReturn:
        raise ValueError(
            "MaskedLM is saved by transformers: call model.network.save_pretrained(folder) and "
            "model.tokenizer.save_pretrained(folder), then MaskedLM.from_pretrained(folder)"
        )

    def _predictions(self, codes: Tensor, positions: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Batches of rows, with their log-probabilities."""
        for rows in progress(_batches(codes), "Reading sentences"):
            log_chances = self._forward(codes[rows], positions[rows]).log_softmax(1)
            if log_chances.isnan().any():
                raise ValueError("the network gives logits that are not numbers")
            yield rows, log_chances

    @cached_property
    def _probes(self) -> TokenProbes:
        embeddings = self.network.get_input_embeddings().weight.detach()[: self.n_states].float()
        known = range(min(len(self.tokenizer), self.n_states))
        texts = self.tokenizer.batch_decode([[k] for k in known], skip_special_tokens=True)
        words = [text.strip() for text in texts]
        words += [""] * (self.n_states - len(words))
        return TokenProbes(words, embeddings)


_NOT_FITTED = (
    "MaskedLM is trained with transformers, not by fit; wrap the result as "
    "MaskedLM(network, tokenizer), and test it on sentences that it has not seen"
)


def _batches(codes: Tensor) -> list[Tensor]:
    """Rows of one length each, as padding leaks into some networks. Empty rows are in none."""
    ordered, order = codes[:, LENGTH].sort(descending=True, stable=True)
    lengths, counts = ordered.unique_consecutive(return_counts=True)
    return [
        batch
        for length, rows in zip(lengths.tolist(), order.split(counts.tolist()), strict=True)
        if length
        for batch in rows.split(min(max(_TOKENS_PER_BATCH // length, 1), _ROWS_PER_BATCH))
    ]


def _draw(logits: Tensor, n_draws: int, generator: Generator) -> Tensor:
    """(rows, draws) tokens. Sums are float64, where the vocabulary's long tail survives."""
    cumulative = logits.softmax(1).cumsum(1, dtype=torch.float64)
    shape = (len(logits), n_draws)
    chance = torch.rand(shape, generator=generator, device=logits.device, dtype=torch.float64)
    return torch.searchsorted(cumulative, chance * cumulative[:, -1:], right=True)
