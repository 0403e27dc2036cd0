"""Completions by distilgpt2's own ``generate``, made once for each decoder and kept on disk."""

import copy
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

NAME = "distilbert/distilgpt2"
PROMPTS = ["The city council said", "She opened the door", "To cook rice,", "In mathematics, a"]
N_TOKENS, BATCH = 32, 64
FOLDER = Path(tempfile.gettempdir()) / "torchstein-decoders"

#: The number of completions, and the options of ``generate``.
DECODERS: dict[str, tuple[int, dict[str, Any]]] = {
    "plain": (512, {}),
    "temperature 0.95": (256, {"temperature": 0.95}),
    "top-k 50": (192, {"top_k": 50}),
    "top-p 0.95": (192, {"top_p": 0.95}),
    "repetition penalty 1.05": (128, {"repetition_penalty": 1.05}),
    "8-bit weights": (384, {}),
}


@torch.no_grad()
def in_eight_bits(network: Any) -> Any:
    """A copy with every matrix rounded to 255 levels, on a scale for each of its outputs."""
    network = copy.deepcopy(network)
    for name, weight in network.named_parameters():
        if weight.ndim == 2:
            # GPT-2 keeps its linear layers transposed.
            step = weight.abs().amax(0 if ".h." in name else 1, keepdim=True) / 127
            weight.copy_((weight / step).round() * step)
    return network


def pool(decoder: str, network: Any, tokenizer: Any) -> tuple[Tensor, Tensor]:
    """The prompts' ids, and what ``generate`` returned for them."""
    n_rows, options = DECODERS[decoder]
    prompts = tokenizer(PROMPTS * (n_rows // len(PROMPTS)), return_tensors="pt")["input_ids"]
    path = FOLDER / f"{decoder}.pt"
    if not path.exists():
        network = in_eight_bits(network) if decoder == "8-bit weights" else network
        options = {"do_sample": True, "top_k": 0, "max_new_tokens": N_TOKENS} | options
        torch.manual_seed(list(DECODERS).index(decoder))
        outputs = [
            network.generate(
                ids,
                attention_mask=torch.ones_like(ids),
                pad_token_id=tokenizer.eos_token_id,
                **options,
            )
            for ids in prompts.split(BATCH)
        ]
        FOLDER.mkdir(exist_ok=True)
        torch.save(torch.cat(outputs), path)
    return prompts, torch.load(path, weights_only=True)
