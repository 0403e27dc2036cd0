"""How long a family test will take, from sizes alone: the answer never depends on a clock."""

from torchstein._support.wording import duration
from torchstein.fitting.flat import n_parameters
from torchstein.model import Model

#: The default number of draws, where each needs a fit or a statistic of the user's.
N_RESAMPLES = 199
#: In seconds: the longest test that starts unasked, by default, and with a user's ``n_resamples``.
LONGEST_UNASKED, LONGEST, LONGEST_INSISTED = 60, 20 * 60, 2 * 3600

#: The seconds of one fit on two cores: for each row, per parameter and per indicator.
_PER_PARAMETER, _PER_INDICATOR = 2e-9, 1e-7
#: How much slower a fit is with tables of couplings, and with costly conditionals.
_CATEGORICAL, _COSTLY = 3, 1000


class TooSlowError(ValueError):
    """A family test would take too long.

    Attributes:
        seconds: About how long.
    """

    def __init__(self, message: str, seconds: float = 0.0) -> None:
        super().__init__(message)
        self.seconds = seconds


def fits_within_reach(
    model: Model, n_rows: int, n_fits: int | None, *, asked: bool, insisted: bool
) -> int:
    """``n_fits``, or by default as many as the time allows, unless that would be too slow."""
    width = model.n_sites * (1 if model.n_states == 2 else model.n_states)
    slowness = _COSTLY if model.costly else 1 if model.n_states == 2 else _CATEGORICAL
    each = n_rows * (slowness * _PER_PARAMETER * n_parameters(model) + _PER_INDICATOR * width)
    n_fits = n_fits or N_RESAMPLES // (1 if each * N_RESAMPLES <= LONGEST_UNASKED else 2)
    longest = LONGEST_UNASKED if not asked else LONGEST_INSISTED if insisted else LONGEST
    if (seconds := each * n_fits) > longest:
        raise TooSlowError(
            f"the family test would refit {n_parameters(model):,} parameters to {n_rows:,} rows "
            f"{n_fits:,} times, which takes about {duration(seconds)}. Fit the model to some of "
            "the rows and test it on the held-out rest, or set n_resamples to allow up to "
            f"{duration(LONGEST_INSISTED)}.",
            seconds,
        )
    return n_fits
