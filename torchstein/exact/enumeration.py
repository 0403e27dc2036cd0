"""All the states of one model, and their probabilities."""

import copy
import math

import numpy as np
import torch
from torch import Tensor

from torchstein._support.checks import check_count
from torchstein._support.limits import check_size
from torchstein._support.pieces import in_pieces
from torchstein._support.randomness import Rng, make_generator
from torchstein.model import Model, has_joint

MAX_ENUMERATED = 2**21


def can_enumerate(model: Model) -> bool:
    """Whether the model has a joint law on at most ``MAX_ENUMERATED`` states."""
    return has_joint(model) and _bits(model) <= math.log2(MAX_ENUMERATED)


def _bits(model: Model) -> float:
    return float(np.log2(model.cardinalities).sum())


def states(model: Model) -> Tensor:
    """(N, d) int64 codes of all the model's states, with the last site changing fastest.

    >>> import torchstein as ts
    >>> states(ts.Ising(torch.zeros(2, 2))).tolist()
    [[0, 0], [0, 1], [1, 0], [1, 1]]
    """
    model.check_joint("enumeration")
    if not can_enumerate(model):
        raise ValueError(
            f"the model has about 2^{_bits(model):.1f} states, more than the limit of "
            f"{MAX_ENUMERATED:,} that can be enumerated"
        )
    index = torch.arange(math.prod(model.cardinalities), device=model.device)
    sizes = torch.tensor(model.cardinalities, device=model.device)
    return (index[:, None] // strides(model)).remainder_(sizes)


def strides(model: Model) -> Tensor:
    """(d,): a state's position in ``states(model)`` is its codes times these."""
    sizes = torch.tensor(model.cardinalities, device=model.device)
    return sizes.prod() // sizes.cumprod(0)


def along(site: int, values: Tensor, model: Model) -> Tensor:
    """(N, ...) values viewed as (earlier sites, this site, later sites, ...)."""
    sizes = model.cardinalities
    return values.unflatten(0, (math.prod(sizes[:site]), sizes[site], -1))


@torch.no_grad()
def in_double(model: Model) -> Model:
    """A float64 copy of the model, or the model itself if its own code insists on float32."""
    if model.dtype == torch.float64:
        return model
    try:
        double = copy.deepcopy(model).double()
        double.typical().all_logits(
            torch.zeros(1, model.n_sites, dtype=torch.long, device=model.device)
        )
    except (RuntimeError, TypeError):
        return model
    return double


@torch.no_grad()
def log_probabilities(model: Model) -> Tensor:
    """(N,) log μ(x) in float64, with -inf for impossible states.

    >>> import torchstein as ts
    >>> log_probabilities(ts.Ising(torch.zeros(1, 1)))
    tensor([-0.6931, -0.6931], dtype=torch.float64)
    """
    codes, model = states(model), in_double(model)
    density = in_pieces(model.log_density, codes, model.n_sites * model.n_states).double()
    if density.isnan().any():
        density = _around_hard_zeros(model, codes)
    if not density.max().isfinite():
        raise ValueError("the model has no law: every state is impossible, or one is infinite")
    return density.log_softmax(0)


def _around_hard_zeros(model: Model, codes: Tensor) -> Tensor:
    """The log density from conditional odds, spread outwards through possible states only."""

    def own_logits(rows: Tensor) -> Tensor:
        return model.all_logits(rows).double().log_softmax(-1).gather(2, rows[..., None])[..., 0]

    own = in_pieces(own_logits, codes, model.n_sites * model.n_states)
    possible = own.isfinite().all(1)
    density = own.new_full((len(own),), -torch.inf)
    density[possible.nonzero()[:1]] = 0
    while (unknown := possible & density.isinf()).any():
        for site in range(model.n_sites):
            # Along one site, log μ(x) - log μ_i(x_i | x) is constant.
            known = (density - own[:, site]).masked_fill(density.isinf(), -torch.inf)
            rest = along(site, known, model).amax(1, keepdim=True)
            spread = (rest + along(site, own[:, site], model)).flatten()
            density = torch.where(unknown & density.isinf(), spread, density)
        if density[unknown].isinf().all():
            raise ValueError(
                "hard zeros split the model's states into sets that no single-site change joins, "
                "so its conditionals do not fix its law; give it a log_density method"
            )
    return density


def probabilities(model: Model) -> Tensor:
    """(N,) μ(x) in float64, in the order of ``states(model)``.

    >>> import torchstein as ts
    >>> probabilities(ts.Ising([[0, 0.5], [0.5, 0]]))
    tensor([0.3655, 0.1345, 0.1345, 0.3655], dtype=torch.float64)
    """
    return log_probabilities(model).exp()


def sample(model: Model, m: int, *, rng: Rng = None) -> Tensor | np.ndarray:
    """(m, d) exact, independent draws from μ, in the model's own states.

    >>> import torchstein as ts
    >>> sample(ts.Ising(torch.zeros(2, 2), [20, -20]), 1, rng=0)
    tensor([[ 1., -1.]])
    """
    m = check_count(m, "m")
    check_size(m, model.n_sites)
    generator = make_generator(rng, "exact sample", model.device)
    drawn = torch.multinomial(probabilities(model), m, replacement=True, generator=generator)
    return model.decode(states(model)[drawn])
