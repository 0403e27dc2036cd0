"""A Hugging Face causal language model, as it decodes."""

from collections.abc import Iterator
from functools import cached_property
from os import PathLike
from typing import Any, NoReturn, Self

import numpy as np
import torch
from torch import Generator, Tensor

from torchstein._support.checks import check_count
from torchstein._support.limits import rows_per_piece
from torchstein._support.progress import progress
from torchstein._support.randomness import draw_seed
from torchstein.data.table import Data
from torchstein.models.black_box import evaluation_mode
from torchstein.models.language import spelling
from torchstein.models.language.completions import CompletionCoder
from torchstein.models.language.decoding import Decoding, Laws, draw_tokens
from torchstein.models.language.pretrained import TOKENS_PER_BATCH, Pretrained
from torchstein.models.language.sequence_probes import SequenceProbes
from torchstein.models.language.sequences import ABSENT, DRAWN, GIVEN, SPELT
from torchstein.models.language.stepwise import Reading, Stepwise

#: The window of a network that names none.
_LONGEST = 2**16
#: In a spelling, the log of the factor by which a token that is cut off counts less.
_CUT_OFF = -10.0


class CausalLM(Pretrained, Stepwise):
    """μ(x_t | the tokens before it) = the network's law after a temperature, top-k and top-p.

    Data is token ids, such as what ``generate`` returns, or strings. ``prompts=`` holds what was
    given rather than drawn: one text or list of ids for all sequences, one for each, a tokenizer's
    output, or a number of leading ids. The sequences may begin with their prompts, or leave them
    out. The network's own ``generation_config`` sets no temperature and no cut here.

    Args:
        network: A transformers model with a causal language modelling head.
        tokenizer: Its tokenizer.
        temperature: What the logits are divided by.
        top_k: How many of the likeliest tokens are kept. None or 0 keeps all.
        top_p: How much of the mass is then kept, from the likeliest token down.
        max_new_tokens: The most tokens that ``sample`` draws. Data may be longer.

    >>> model = CausalLM.from_pretrained("distilbert/distilgpt2", top_p=0.95)  # doctest: +SKIP
    >>> ts.gof_test(model, completions, prompts=prompts, rng=0).pvalue  # doctest: +SKIP
    """

    _kind = "causal"

    def __init__(
        self,
        network: Any,
        tokenizer: Any,
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float | None = None,
        *,
        max_new_tokens: int = 64,
    ) -> None:
        self._check_head(network)
        config = network.config.get_text_config()
        # Encoders such as BERT load with a causal head too, and would see the token to predict.
        encoder = tokenizer.mask_token_id is not None and not getattr(config, "is_decoder", True)
        if encoder or not network.can_generate():
            raise ValueError(f"{type(network).__name__} is not causal; use MaskedLM")
        if getattr(config, "is_encoder_decoder", False):
            raise ValueError(f"{type(network).__name__} has an encoder, so it is not causal")
        self.window = getattr(config, "max_position_embeddings", None) or _LONGEST
        n_sites = 1 + min(check_count(max_new_tokens, "max_new_tokens"), self.window)
        decoding = Decoding(temperature, top_k, top_p)
        super().__init__(n_sites, decoding, states=tuple(range(config.vocab_size)))
        self.network, self.tokenizer = network, tokenizer
        self._coder = CompletionCoder(network, tokenizer, self._roles, self.window)

    @classmethod
    def from_pretrained(
        cls,
        name: str | PathLike[str],
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float | None = None,
        *,
        revision: str = "main",
        max_new_tokens: int = 64,
    ) -> Self:
        """Load from the Hugging Face hub or a folder: safetensors only, and none of its code."""
        Decoding(temperature, top_k, top_p)  # Wrong settings are refused before a long download.
        parts = cls._loaded(name, revision)
        return cls(*parts, temperature, top_k, top_p, max_new_tokens=max_new_tokens)

    def prompted(self, x: Any, prompts: Any) -> Data:
        return self._coder.encode(x, prompts).to(self.device)

    def decode(self, codes: Tensor) -> Tensor:
        """Token ids, padded as ``generate`` pads them. Text would lose which tokens were drawn."""
        tokens, roles = self._roles.split(codes)
        return tokens.where(roles != ABSENT, [*self._coder.ends, 0][0])

    @torch.no_grad()
    def draw(self, n_rows: int, generator: Generator) -> Tensor:
        if not self._coder.start:
            raise ValueError("the tokenizer has no token to start from; draw with generate instead")
        codes = torch.full((n_rows, self.n_sites), self._coder.start[0], device=self.device)
        ends = codes.new_tensor(self._coder.ends)
        batches = codes.split(min(rows_per_piece(self.n_states), self._batch_size(self.n_sites)))
        with evaluation_mode(self.network):
            for rows in progress(batches, "Drawing sequences"):
                cache, ended = None, torch.zeros_like(rows[:, 0], dtype=torch.bool)
                for site in range(1, self.n_sites):
                    output = self.network(
                        input_ids=rows[:, 0 if cache is None else site - 1 : site],
                        attention_mask=torch.ones_like(rows[:, :site]),
                        cache=cache,
                        use_cache=True,
                        return_dict=True,
                    )
                    cache = output.get("cache")
                    chances = Laws(output.logits[:, -1], self.decoding).log_chances.exp()
                    drawn = draw_tokens(chances, 1, generator)[:, 0]
                    rows[:, site] = rows[:, site - 1].where(ended, drawn)
                    ended |= torch.isin(drawn, ends)
        return codes

    def check_conditionals(self, codes: Tensor) -> NoReturn:
        raise ValueError(
            "CausalLM gives no token's law given the later ones, which would take a forward pass "
            "for each token of the vocabulary; use gof_test, log_likelihood or sample"
        )

    def readings(self, codes: Tensor, n_copies: int, generator: Generator) -> Iterator[Reading]:
        tokens, roles = self._roles.split(self.respelt(codes, generator))
        padding = (roles == DRAWN) & torch.isin(tokens, tokens.new_tensor(self._padding))
        codes = self._roles.joined(tokens, roles.masked_fill(padding, GIVEN))
        return super().readings(codes, n_copies, generator)

    @torch.no_grad()
    def respelt(self, codes: Tensor, generator: Generator) -> Tensor:
        """The codes, with the tokens of each text drawn from those that could have written it."""
        tokens, roles = self._roles.split(codes)
        if not (roles == SPELT).any():
            return codes
        rows = [
            (row[role == GIVEN].tolist(), row[(role == DRAWN) | (role == SPELT)].tolist(), kind)
            for row, role in zip(tokens.cpu(), roles.cpu(), strict=True)
            for kind in [SPELT if SPELT in role else DRAWN]
        ]
        texts = [number for number, row in enumerate(rows) if row[2] == SPELT]
        rng, longest = np.random.default_rng(draw_seed(generator)), max(map(len, self._pieces))
        step = min(rows_per_piece(self.n_states), self._batch_size(codes.shape[1]))
        for first in progress(range(0, len(texts), step), "Recovering tokens"):
            batch, searches = texts[first : first + step], []
            for prompt, own, _ in (rows[number] for number in batch):
                letters = "".join(self.tokenizer.convert_ids_to_tokens(own))
                searches.append(spelling.search(prompt, letters, self._pieces, longest, rng))
            with evaluation_mode(self.network):
                spellings = spelling.run(searches, self.network, self._weights, self.window)
            for number, found in zip(batch, spellings, strict=True):
                prompt, own, _ = rows[number]
                # The letters of a piece such as "<0x0A>" are not those of its text.
                if found and self.tokenizer.decode(found) == self.tokenizer.decode(own):
                    rows[number] = prompt, found[: self.window + 1 - len(prompt)], SPELT
        return self._roles.data(rows).codes.to(codes.device)

    def _weights(self, logits: Tensor, tokens: Tensor) -> Tensor:
        laws = Laws(logits, self.decoding)
        lesser = laws.uncut.gather(1, tokens).clamp(min=-1e4) + _CUT_OFF
        return laws.log_chances.gather(1, tokens).maximum(lesser)

    def _visible(self, chances: Tensor, roles: Tensor) -> Tensor:
        # Text shows no special token, and no data tells a drawn padding token from padding.
        chances[:, self._padding] = 0
        chances[:, self._special] *= (roles != SPELT)[:, None]
        return chances

    @cached_property
    def _padding(self) -> list[int]:
        return sorted(self._coder.fillers - set(self._coder.ends))

    @cached_property
    def _special(self) -> list[int]:
        special = {*self.tokenizer.all_special_ids, *self._coder.fillers}
        special.update(range(len(self.tokenizer), self.n_states))
        return sorted(token for token in special if token < self.n_states)

    @cached_property
    def _pieces(self) -> dict[str, int]:
        pieces, special = self.tokenizer.get_vocab().items(), set(self._special)
        return {piece: k for piece, k in pieces if k < self.n_states and k not in special}

    def _new_probes(self) -> SequenceProbes:
        vocabulary = self._vocabulary()
        vocabulary.commonest.sort(key=lambda token: token not in self._coder.ends)
        return SequenceProbes(list(map(repr, self._texts(special=True))), (), vocabulary)

    def _batch_size(self, length: int) -> int:
        return max(1, TOKENS_PER_BATCH // length)

    def _predictions(self, tokens: Tensor, wanted: Tensor) -> Iterator[tuple[Tensor, ...]]:
        places = torch.arange(tokens.shape[1], device=tokens.device)
        lengths, order = (wanted * places).amax(1).sort(descending=True, stable=True)
        batches, first, sizes = [], 0, lengths.tolist()
        while first < len(sizes) and sizes[first]:
            batches.append((order[first : first + self._batch_size(sizes[first])], sizes[first]))
            first += len(batches[-1][0])
        for rows, length in progress(batches, "Reading sequences"):
            # Padding on the right is harmless, since no token sees a later one.
            within, sites = wanted[rows, 1:].nonzero().T
            hidden = self._swapped(tokens[rows, :length], None)[0][within, sites]
            pieces = (
                part.split(4 * rows_per_piece(self.n_states)) for part in (within, sites, hidden)
            )
            for inside, before, states in zip(*pieces, strict=True):
                logits = self._swapped(tokens[:1, :1], states[None])[1][0]
                yield rows[inside], before + 1, logits

    def _swapped(self, ids: Tensor, states: Tensor | None) -> tuple[Tensor, Tensor]:
        """Run the network, but give its head ``states``: what the head would have got, and logits.

        So the vocabulary is held for a few tokens at a time, and a network that caps or scales its
        logits after the head still does.
        """
        got = []

        def swap(module: Any, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            got.append(inputs[0])
            return (inputs[0][:1, :1] if states is None else states, *inputs[1:])

        head = self.network.get_output_embeddings()
        with evaluation_mode(self.network), head.register_forward_pre_hook(swap):
            output = self.network(
                input_ids=ids,
                attention_mask=torch.ones_like(ids),
                use_cache=False,
                return_dict=True,
            )
        return got[0], output.logits
