"""Whether the copies could go wherever the model does. If not, a pass says nothing."""

import torch
from torch import Generator, Tensor

from torchstein.fitting.losses import row_losses
from torchstein.goodness.plan import Plan
from torchstein.goodness.rows import Rows
from torchstein.goodness.tails.crossings import Crossings
from torchstein.model import Model
from torchstein.sampling.memory import memory
from torchstein.sampling.moves import Repeated
from torchstein.sampling.survey import N_CHAINS, STUCK, Survey, survey

OUT_OF_REACH = (
    "the model has regions that no move joins, so the copies of the rows could not go where the "
    "model does. Nothing was found wrong within the rows' own regions, but their weights "
    "are unchecked"
)
UNMIXED = (
    "the chains that drew the missing values did not reach all that the model allows, so the "
    "completed rows need not follow it. Test the complete rows alone"
)
#: A region counts unless it seems this many nats lighter than the lightest of the data's.
NEGLIGIBLE = 5.0


def weighs_modes(plan: Plan, rows: Rows) -> bool:
    """Whether the rows say anything of the model's modes.

    A chain that dwells in one mode cannot weigh the others, and a family can give them any weight.
    """
    given = plan.question.word == "model" and plan.route != "kdsd"
    return given and not (rows.units.serial or plan.refuted or plan.obstacle)


def crossings(plan: Plan, rows: Rows, generator: Generator) -> Crossings | None:
    """The far moves of a few independent rows, if the model needs any."""
    if (
        plan.options.statistic
        or not weighs_modes(plan, rows)
        or not (found := survey(plan.model)).far
    ):
        return None
    data = rows.data.take(rows.units.independent_rows(rows.data, generator))
    return Crossings(plan.model.given(data.covariates), found, data.codes, generator)


def obstacle(plan: Plan, rows: Rows, generator: Generator) -> str | None:
    """Compare chains from the data with chains from widely spread rows. Why, if they stay apart."""
    if not weighs_modes(plan, rows):
        return None
    model, codes, found = plan.model.typical(), rows.data.codes, survey(plan.model)
    if found.rows is None and found.connected:
        return None
    own = codes[torch.randint(len(codes), (N_CHAINS,), generator=generator, device=codes.device)]
    stuck = not found.connected and _has_rivals(model, found, own, generator)
    return OUT_OF_REACH if stuck or _is_hidden(model, found, own, generator) else None


def _has_rivals(model: Model, found: Survey, own: Tensor, generator: Generator) -> bool:
    """Whether the far move cannot mix the data with those trial rows whose regions have weight."""
    assert found.far
    chains = own
    if found.rows is not None:
        least = _log_mass(model, own).quantile(0.05) - NEGLIGIBLE
        chains = torch.cat([own, found.rows[_log_mass(model, found.rows) >= least].to(own.dtype)])
    after = found.far(model, chains, generator)
    frozen = found.rows is None and torch.equal(chains, after)
    return frozen or memory(model, chains, after, jumps=True) >= STUCK


def _log_mass(model: Model, codes: Tensor) -> Tensor:
    """Roughly the log of the mass around each row: its density, and its conditionals' entropy."""
    return (model.log_density(codes) + row_losses(model, codes)).double()


def _is_hidden(model: Model, found: Survey, own: Tensor, generator: Generator) -> bool:
    """Whether much of the data lies, and stays, at densities that no trial chain comes to."""
    if found.rows is None:
        return False

    def apart(chains: Tensor) -> bool:
        data, trial = model.log_density(chains).tensor_split([len(own)])
        return bool(((data < trial.min() - 1) | (data > trial.max() + 1)).sum() > len(data) // 4)

    chains = torch.cat([own, found.rows.to(own.dtype)])
    move = Repeated(found.far, 2) if found.far else Repeated(found.near, 32)
    return apart(chains) and apart(move(model, chains, generator))
