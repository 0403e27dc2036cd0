"""How long a family test will take, from sizes alone: the answer never depends on a clock."""

import torch

from torchstein._support.randomness import make_generator
from torchstein._support.wording import duration
from torchstein.data.table import Data
from torchstein.fitting.flat import n_parameters
from torchstein.goodness.rows import examine, thinned
from torchstein.model import Model

N_RESAMPLES = 199
#: The default has half as many draws where the whole would take longer than this, in seconds.
LEISURELY = 60
#: The longest test that starts by default, with a user's own ``n_resamples``, and unasked.
LONGEST, LONGEST_ASKED, LONGEST_UNASKED = 20 * 60, 2 * 3600, 60

#: The seconds of one draw on two cores: for each row, per parameter and per indicator.
_PER_PARAMETER, _PER_INDICATOR = 2e-9, 1e-7
#: How much slower a fit is without a family's own gradients, and with costly conditionals.
_CATEGORICAL, _COSTLY = 3, 1000
_ACCELERATOR = 10


class TooSlowError(ValueError):
    """A family test would take too long.

    Attributes:
        seconds: About how long.
    """

    def __init__(self, message: str, seconds: float = 0.0) -> None:
        super().__init__(message)
        self.seconds = seconds


@torch.no_grad()
def check_family_cost(model: Model, data: Data, n_resamples: int | None = None) -> None:
    """Raise ``TooSlowError`` where the family test would take hours. The model may be unfitted."""
    rows = examine(model, model.encode(data), None)
    if rows.enough:
        generator = make_generator(0, "cost", model.device)
        draws_within_reach(model, len(thinned(rows, generator, model).data), n_resamples)


def draws_within_reach(
    model: Model, n_rows: int, n_resamples: int | None, longest: float | None = None
) -> int:
    """The number of draws for a family test on independent rows, unless it would be too slow."""
    each = _seconds_per_draw(model, n_rows)
    n_draws = n_resamples or (N_RESAMPLES if each * N_RESAMPLES <= LEISURELY else N_RESAMPLES // 2)
    if (seconds := each * n_draws) > (longest or (LONGEST_ASKED if n_resamples else LONGEST)):
        raise TooSlowError(
            f"the family test would refit {n_parameters(model):,} parameters to {n_rows:,} rows "
            f"{n_draws:,} times, which takes about {duration(seconds)}. Fit the model to some of "
            "the rows and test it on the held-out rest, or set a smaller n_resamples.",
            seconds,
        )
    return n_draws


def _seconds_per_draw(model: Model, n_rows: int) -> float:
    width = model.n_sites * (1 if model.n_states == 2 else model.n_states)
    slowness = _COSTLY if model.costly else 1 if model.n_states == 2 else _CATEGORICAL
    seconds = n_rows * (slowness * _PER_PARAMETER * n_parameters(model) + _PER_INDICATOR * width)
    return seconds if model.device.type == "cpu" else seconds / _ACCELERATOR
