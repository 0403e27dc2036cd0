"""The pseudolikelihood near a model, as a regression of each site on the slopes of its logits."""

import torch
from torch import Tensor

from torchstein._support.limits import WORKING_CELLS
from torchstein._support.pieces import in_pieces
from torchstein.exact.enumeration import in_double
from torchstein.fitting.family import bare_copy
from torchstein.fitting.flat import assign, flatten, n_parameters, slopes
from torchstein.model import Model


def plane_logits(model: Model, codes: Tensor) -> Tensor:
    """(rows, sites, planes): the log odds, or for more than two states the log chances."""
    cells = model.n_sites * model.n_states
    if model.n_states == 2:
        return in_pieces(model.log_odds, codes, cells)[..., None]
    return in_pieces(model.all_logits, codes, cells).log_softmax(2)


def logit_slopes(model: Model, codes: Tensor) -> Tensor | None:
    """(rows, sites, planes, parameters), or None if there are none or too many to hold."""
    planes = model.n_states if model.n_states > 2 else 1
    if not 0 < n_parameters(model) * codes.numel() * planes <= 4 * WORKING_CELLS:
        return None
    scratch = bare_copy(in_double(model))

    def logits_at(point: Tensor) -> Tensor:
        assign(scratch, point)
        return plane_logits(scratch, codes).nan_to_num(0, 0, 0)[None]

    point = flatten(scratch)
    return slopes(logits_at, point, point[0].isfinite()).float().movedim(0, 3)


def site_moments(
    logits: Tensor, codes: Tensor, design: Tensor, shares: Tensor
) -> tuple[Tensor, Tensor]:
    """One site's (rows, k) gradients and (k, k) Hessian, for (rows, planes, k) slopes."""
    binary = logits.shape[1] == 1
    chances = (logits.sigmoid() if binary else logits.softmax(1)).nan_to_num_()
    shown = codes[:, None] == torch.arange(logits.shape[1], device=codes.device) + binary
    gradients = ((chances - shown.float())[..., None] * design).sum(1)
    if binary:
        chances = chances * (1 - chances)
    else:
        design = design - (chances[..., None] * design).sum(1, keepdim=True)
    scaled = ((chances * shares[:, None]).sqrt()[..., None] * design).flatten(0, 1)
    return gradients, scaled.T @ scaled
