"""Mistakes in a model that would otherwise give an answer, and a wrong one."""

import torch

from torchstein._support.randomness import make_generator
from torchstein.model import Model

TRIAL_ROWS = 16
#: Far above the rounding of a conditional probability, even where energies are large.
TOLERANCE = 0.01


def vet(model: Model, *, trial: bool = True) -> None:
    """Refuse diverged parameters, and by a ``trial`` a user's logits that are no conditionals."""
    if not isinstance(model, Model):
        hint = "; fit the family first, with fit(family, data)" if isinstance(model, type) else ""
        raise ValueError(f"model must be a torchstein Model, not {type(model).__name__}{hint}")
    for name, value in model.named_parameters():
        if value.numel() and not value.detach().max() < torch.inf:
            raise ValueError(f"the model's {name} holds NaN or +inf: training has diverged")
    if trial and not str(getattr(model.logits, "__module__", "")).startswith("torchstein."):
        _try_logits(model)


@torch.no_grad()
def _try_logits(model: Model) -> None:
    name, size = f"{type(model).__name__}.logits", min(model.cardinalities)
    site = model.cardinalities.index(size)
    sites = torch.tensor([site], device=model.device)
    codes = Model.initial_codes(model, TRIAL_ROWS, make_generator(0, "trial rows", model.device))
    changed = codes[: TRIAL_ROWS // 2].clone()
    changed[:, site] = (changed[:, site] + 1) % size
    logits, shape = model.logits(codes, sites), (TRIAL_ROWS, 1, model.n_states)
    if (found := tuple(getattr(logits, "shape", ()))) != shape:
        raise ValueError(
            f"{name} must return a tensor of shape (rows, len(sites), states), "
            f"which for {TRIAL_ROWS} rows and one site is {shape}, not {found}"
        )
    chances = logits.softmax(-1)
    if (chances[..., size:] > 0).any():
        raise ValueError(
            f"{name} must be -inf beyond the {size} states of site {model.names[site]!r}"
        )
    moved = chances[: len(changed)] - model.logits(changed, sites).softmax(-1)
    if (moved.abs() > TOLERANCE).any():
        raise ValueError(
            f"{name} at site {model.names[site]!r} must depend on the row's other sites alone; "
            "look for a coupling of the site with itself, or call eval() to switch off dropout "
            "and batch statistics"
        )
